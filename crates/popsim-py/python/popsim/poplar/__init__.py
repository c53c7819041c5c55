"""Graphs of variables and vertices on the IPU's tiles, and the programs that run them.

Build a `Graph`, say what runs when in a `Program`, and give both to an `Engine`. The code of a vertex is a `Codelet`.
The op libraries `popops`, `poplin`, `popnn` and `popsparse` add vertices of their own through a `Cx`.
"""

from . import poplin, popnn, popops, popsparse
from ._codelet import Codelet, Cost, InOut, Input, Output
from ._context import Cx
from ._engine import Engine
from ._expr import Expr
from ._graph import Graph
from ._program import ComputeSet, Program, Stream
from ._tensor import Tensor, concat

__all__ = [
    "Codelet",
    "ComputeSet",
    "Cost",
    "Cx",
    "Engine",
    "Expr",
    "Graph",
    "InOut",
    "Input",
    "Output",
    "Program",
    "Stream",
    "Tensor",
    "concat",
    "poplin",
    "popnn",
    "popops",
    "popsparse",
]
