"""The code of a vertex."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import InvalidError, nearest
from ._tensor import Tensor, native_of

if TYPE_CHECKING:
    from ._graph import Graph

# What fills an output before `compute`, to find what that has left out. As floats, the first is NaN.
_FILLERS = (0xFF, 0xA5)


@dataclass(frozen=True)
class Field:
    """An operand of a codelet. Without a `dtype`, it takes any."""

    dtype: DTypeLike | None = None
    is_read: ClassVar[bool] = True
    is_written: ClassVar[bool] = True


class Input(Field):
    """An operand that is only read."""

    is_written = False


class Output(Field):
    """An operand of which every element is written, and none is read."""

    is_read = False


class InOut(Field):
    """An operand that is updated in place."""


@dataclass(frozen=True)
class Cost:
    """What a vertex costs."""

    cycles: int
    flops: int = 0


class Codelet(ABC):
    """A kind of vertex. Its fields are class attributes, and its two methods get them by name.

    One vertex stands for all of a tile's workers. Whatever else differs between vertices is the instance's own.
    """

    code_bytes: int = 256
    """The memory that the code takes on each tile that runs it."""

    @abstractmethod
    def compute(self, *args: Any, **fields: Any) -> None:
        """Gets a NumPy array for each field, in the shape of its tensor, and writes the outputs in place.

        Its results must follow from its operands, since the engine may call it more or less often than the vertex runs.
        """

    @abstractmethod
    def estimate(self, graph: Graph, *args: Any, **fields: Any) -> int | Cost:
        """The cycles of one vertex, given a `Tensor` for each field. `graph.worker_cycles` shares work among workers."""


def fields_of(codelet: Codelet) -> dict[str, Field]:
    if not isinstance(codelet, Codelet):
        raise TypeError(f"a vertex needs an instance of a Codelet, not {codelet!r}")
    members = {name: value for kind in reversed(type(codelet).__mro__) for name, value in vars(kind).items()}
    return {name: value for name, value in members.items() if isinstance(value, Field)}


class Vertex:
    """A codelet with a tensor for each field."""

    def __init__(self, codelet: Codelet, tensors: Mapping[str, Tensor]) -> None:
        self.name = type(codelet).__name__
        self._codelet = codelet
        self._is_new = True
        self.fields = fields_of(codelet)
        for name in tensors.keys() - self.fields.keys():
            raise InvalidError(f"{self.name}: has no field `{name}`{nearest(name, self.fields)}")
        for name, field in self.fields.items():
            if name not in tensors:
                raise InvalidError(f"{self.name}: field `{name}` is not connected")
            native_of(tensors[name])
            if field.dtype is not None and np.dtype(field.dtype) != tensors[name].dtype:
                wanted = np.dtype(field.dtype)
                raise InvalidError(f"{self.name}: field `{name}` holds {wanted}, but was given {tensors[name]}")
        self.tensors = {name: tensors[name] for name in self.fields}

    def cost(self, graph: Graph) -> tuple[int, int]:
        estimate = self._codelet.estimate(graph, **self.tensors)
        cost = estimate if isinstance(estimate, Cost) else Cost(estimate)
        counts = (cost.cycles, cost.flops)
        if not all(isinstance(count, int | float | np.number) and 0 <= count < 2**48 for count in counts):
            raise InvalidError(f"{self.name}: `estimate` must return a number of cycles, not {estimate!r}")
        cycles, flops = (math.ceil(count) for count in counts)
        return cycles, flops

    def run(self, read: list[bytes]) -> list[bytes]:
        """Takes the bytes of each field, and gives those of each that is written."""
        arrays = self._compute(read, _FILLERS[0])
        outputs = [name for name, field in self.fields.items() if not field.is_read]
        suspects = {name: _holds(arrays[name], _FILLERS[0]) for name in outputs}
        # It may have written just those bytes, and an integer has no NaN that would show that it was read.
        if any(suspects[name].any() or (self._is_new and arrays[name].dtype.kind != "f") for name in outputs):
            again = self._compute(read, _FILLERS[1])
            for name, suspect in suspects.items():
                if (suspect & _holds(again[name], _FILLERS[1])).any() or again[name].tobytes() != arrays[
                    name
                ].tobytes():
                    raise InvalidError(
                        f"`compute` must write every element of the output `{name}`, as in {name}[...] = value, "
                        "and read none. To update it, make it InOut"
                    )
        self._is_new = False
        return [arrays[name].tobytes() for name, field in self.fields.items() if field.is_written]

    def _compute(self, read: list[bytes], filler: int) -> dict[str, NDArray[Any]]:
        arrays = {}
        for (name, field), given in zip(self.fields.items(), read, strict=True):
            tensor = self.tensors[name]
            data = given if field.is_read else bytes([filler]) * (tensor.size * tensor.dtype.itemsize)
            arrays[name] = np.frombuffer(bytearray(data) if field.is_written else data, tensor.dtype).reshape(
                tensor.shape
            )
        compute: Callable[..., object] = self._codelet.compute
        returned = compute(**arrays)
        if returned is not None and not any(returned is array for array in arrays.values()):
            raise InvalidError("`compute` must write its results in place, as in out[...] = value, and return none")
        return arrays


def _holds(array: NDArray[Any], byte: int) -> NDArray[np.bool_]:
    """For each element, whether it has only this byte."""
    return np.asarray((np.frombuffer(array.tobytes(), np.uint8).reshape(-1, array.itemsize) == byte).all(axis=1))
