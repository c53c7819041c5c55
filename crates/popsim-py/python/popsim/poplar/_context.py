"""What every operation is handed."""

from __future__ import annotations

from .. import _native
from .._errors import InvalidError
from ._codelet import Codelet, Vertex
from ._graph import Graph
from ._program import ComputeSet, Program, step_of
from ._tensor import Tensor, concat


class Cx:
    """A graph, and the program that operations append to. That is a new one unless it is given."""

    def __init__(self, graph: Graph, program: Program | None = None) -> None:
        self.graph = graph
        self.program = Program() if program is None else program
        self._native = _native.Cx(graph._native, self.program._native)

    def scope(self, name: str) -> Cx:
        """The same, within a name scope."""
        return Cx(self.graph.scoped(name), self.program)

    def add(self, *steps: Program | ComputeSet) -> None:
        """Appends steps, which are profiled under this scope."""
        for step in steps:
            self._native.push(step_of(step))

    def elementwise(self, codelet: Codelet, /, **fields: Tensor) -> None:
        """Runs a vertex on each tile that has a part of the first field that is written.

        All fields have one shape, and a vertex sees the same elements of each, as flat arrays.
        """
        whole = Vertex(codelet, fields)
        result = next((fields[name] for name, field in whole.fields.items() if field.is_written), None)
        if result is None or any(tensor.shape != result.shape for tensor in fields.values()):
            raise InvalidError(f"{whole.name}: needs an output, and fields of one shape, but has {fields}")
        flat = {name: tensor.flatten() for name, tensor in fields.items()}
        mapping = self.graph.tile_mapping(result)
        if sum(len(stretch) for stretches in mapping.values() for stretch in stretches) < result.size:
            raise InvalidError(f"{whole.name}: its result is not all on the tiles of this graph")
        compute_set = self.graph.add_compute_set(whole.name)
        for tile, stretches in mapping.items():
            own = {
                name: concat([tensor[each.start : each.stop] for each in stretches]) for name, tensor in flat.items()
            }
            self.graph.add_vertex(compute_set, tile, codelet, **own)
        self.add(compute_set)
