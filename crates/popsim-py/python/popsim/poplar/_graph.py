"""Variables and vertices, placed on tiles."""

from __future__ import annotations

import json
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from typing_extensions import Unpack

from .. import _model, _native
from .._errors import InvalidError
from .._keywords import TargetOptions
from .._options import encode
from .._target import Target
from .._torch import as_array
from ._codelet import Codelet, Vertex
from ._program import ComputeSet, Stream
from ._tensor import Shape, Tensor, as_shape, native_of


class Graph:
    """Variables and vertices on the tiles of a target, which is one `ipu2` by default.

    Every element that a program uses needs a tile. A variable or constant is spread over the tiles, until it is mapped
    otherwise.
    """

    def __init__(self, **options: Unpack[TargetOptions]) -> None:
        self._native = _native.Graph(encode(options, TargetOptions))
        # The types to which an engine converts what it is given.
        self._host_types: dict[tuple[str, str], DTypeLike] = {}

    @classmethod
    def _of(cls, native: _native.Graph, whole: Graph | None = None) -> Graph:
        graph = cls.__new__(cls)
        graph._native = native
        graph._host_types = {} if whole is None else whole._host_types
        return graph

    @cached_property
    def target(self) -> Target:
        return Target._of(json.loads(self._native.target()))

    @property
    def tiles(self) -> int:
        """How many tiles this graph may use. They are numbered from 0."""
        return self._native.tiles()

    def worker_cycles(self, items: int, slots: int = 1) -> int:
        """The cycles for `items` that a tile's workers share, if each takes so many of a worker's issue `slots`."""
        return self._native.worker_cycles(items, slots)

    def scoped(self, name: str) -> Graph:
        """The same graph, with `name/` before the names of what it adds. A profile has a row for each outermost scope."""
        return Graph._of(self._native.scoped(name), self)

    def virtual_graph(self, start: int, end: int) -> Graph:
        """The same graph, seeing only the tiles from `start` up to `end`."""
        return Graph._of(self._native.virtual_graph(start, end), self)

    def add_variable(
        self, dtype: DTypeLike, shape: Shape, name: str = "variable", *, tile: int | None = None
    ) -> Tensor:
        return self._placed(Tensor(self._native.add_variable(np.dtype(dtype).name, as_shape(shape), name)), tile)

    def add_variable_like(self, like: Tensor, dtype: DTypeLike | None = None, name: str = "variable") -> Tensor:
        """A variable whose elements are on the same tiles as those of `like`."""
        native = native_of(like)
        return Tensor(self._native.add_variable_like(native, np.dtype(dtype or like.dtype).name, name))

    def add_constant(
        self, values: ArrayLike, name: str = "constant", *, dtype: DTypeLike | None = None, tile: int | None = None
    ) -> Tensor:
        """An array keeps its type. Python's own floats become float32, and its ints int32."""
        array = as_array(values)
        if dtype is None and not hasattr(values, "dtype"):
            dtype = {"f": np.float32, "i": np.int32}.get(array.dtype.kind)
        return self._placed(Tensor(self._native.add_constant(_model.one(name, converted(array, dtype)))), tile)

    def set_initial_value(self, tensor: Tensor, values: ArrayLike) -> None:
        """What a variable holds when an engine is loaded."""
        self._native.set_initial_value(native_of(tensor), _model.one("values", converted(values, tensor.dtype)))

    def set_tile_mapping(self, tensor: Tensor, tile: int) -> None:
        self._native.set_tile_mapping(native_of(tensor), self._checked(tile))

    def map_tensor_linearly(self, tensor: Tensor) -> None:
        """Gives the tiles equal stretches of it, in order."""
        self._native.map_tensor_linearly(native_of(tensor))

    def tile_mapping(self, tensor: Tensor) -> dict[int, list[range]]:
        """For each tile that has some of the elements, their positions in `tensor.flatten()`."""
        mapping = self._native.tile_mapping(native_of(tensor))
        return {tile: [range(start, end) for start, end in ranges] for tile, ranges in mapping}

    def create_host_read(self, name: str, tensor: Tensor) -> None:
        """Lets `Engine.read` have it, between runs."""
        self._native.create_host_read(name, native_of(tensor))

    def create_host_write(self, name: str, tensor: Tensor) -> None:
        """Lets `Engine.write` set it, between runs."""
        self._native.create_host_write(name, native_of(tensor))
        self._host_types["write", name] = tensor.dtype

    def add_input_stream(self, name: str, dtype: DTypeLike, shape: Shape) -> Stream:
        stream = Stream(self._native.add_stream(name, np.dtype(dtype).name, as_shape(shape), True))
        self._host_types["stream", name] = dtype
        return stream

    def add_output_stream(self, name: str, dtype: DTypeLike, shape: Shape) -> Stream:
        return Stream(self._native.add_stream(name, np.dtype(dtype).name, as_shape(shape), False))

    def add_compute_set(self, name: str = "compute set") -> ComputeSet:
        return ComputeSet(self._native.add_compute_set(name))

    def add_vertex(self, compute_set: ComputeSet, tile: int, codelet: Codelet, /, **fields: Tensor) -> None:
        """Adds a vertex with a tensor for each of its codelet's fields. What is on other tiles is exchanged for it."""
        vertex = Vertex(codelet, fields)
        operands = [
            (name, field.is_read, field.is_written, vertex.tensors[name]._native)
            for name, field in vertex.fields.items()
        ]
        code = (vertex.name, codelet.code_bytes, vertex.run)
        self._native.add_vertex(compute_set._handle, self._checked(tile), code, operands, vertex.cost(self))

    def _placed(self, tensor: Tensor, tile: int | None) -> Tensor:
        if tile is None:
            self.map_tensor_linearly(tensor)
        else:
            self.set_tile_mapping(tensor, tile)
        return tensor

    def _checked(self, tile: int) -> int:
        if not 0 <= tile < self.tiles:
            raise InvalidError(f"tile {tile}: does not exist: the graph has {self.tiles} tiles")
        return tile


def converted(values: ArrayLike, dtype: DTypeLike | None) -> ArrayLike:
    """Floats may be rounded, but an integer type must hold the values as they are."""
    array = as_array(values)
    with np.errstate(invalid="ignore"):
        result = array if dtype is None else array.astype(dtype, copy=False)
    if result.dtype.kind in "biu" and not np.array_equal(result, array):
        raise InvalidError(f"the values do not fit {result.dtype}")
    return result
