"""Views of a graph's variables."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from .. import _native
from .._errors import InvalidError

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None
Shape: TypeAlias = int | Sequence[int]


def as_shape(shape: Shape) -> list[int]:
    sizes = [operator.index(size) for size in (shape if isinstance(shape, Iterable) else [shape])]
    if any(size < 0 for size in sizes):
        raise InvalidError(f"the shape {sizes} has a negative size")
    return sizes


class Tensor:
    """A view of some elements of variables. It is indexed as a NumPy array is, and no view moves any data."""

    def __init__(self, native: _native.Tensor) -> None:
        self._native = native
        self.dtype: np.dtype[Any] = np.dtype(native.dtype())
        self.shape: tuple[int, ...] = tuple(native.shape())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: Shape) -> Tensor:
        """One size may be -1, for what the others leave."""
        sizes = [size for part in shape for size in (part if isinstance(part, Iterable) else [part])]
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = self.size // max(1, -math.prod(sizes))
        return Tensor(self._native.reshape(as_shape(sizes)))

    def flatten(self) -> Tensor:
        return self.reshape(self.size)

    def transpose(self, *axes: Shape) -> Tensor:
        """The axes in this order, or by default back to front."""
        order = [self._axis(axis) for part in axes for axis in (part if isinstance(part, Iterable) else [part])]
        return Tensor(self._native.dim_shuffle(order or list(reversed(range(self.ndim)))))

    def broadcast_to(self, shape: Shape) -> Tensor:
        return Tensor(self._native.broadcast_to(as_shape(shape)))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        view, axis = self._native, 0
        shape: list[int] = []
        for part in self._one_for_each_axis(index if isinstance(index, tuple) else (index,)):
            if part is None:
                shape.append(1)
                continue
            positions = range(self.shape[axis])
            if isinstance(part, slice):
                positions = positions[part]
                shape.append(len(positions))
            elif -len(positions) <= operator.index(part) < len(positions):
                positions = range(positions[part], positions[part] + 1)
            else:
                raise IndexError(f"index {part} is out of range for axis {axis} of {self}")
            rising = (positions if positions.step > 0 else positions[::-1]) or range(0)
            view = view.slice(axis, rising.start, rising[-1] + 1 if rising else 0, rising.step)
            view = view.reverse(axis) if positions.step < 0 else view
            axis += 1
        return Tensor(view.reshape(shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}>"

    def _axis(self, axis: int) -> int:
        """A negative one counts from the end."""
        if not -self.ndim <= axis < self.ndim:
            raise InvalidError(f"axis {axis}: is out of range for {self}")
        return axis % self.ndim

    def _one_for_each_axis(self, parts: tuple[Index, ...]) -> list[SupportsIndex | slice | None]:
        rest = self.ndim - sum(part is not None and part is not ... for part in parts)
        ellipses = sum(part is ... for part in parts)
        if rest < 0 or ellipses > 1:
            raise IndexError(f"too many indices for {self}")
        filled: list[SupportsIndex | slice | None] = []
        for part in parts if ellipses else (*parts, ...):
            filled.extend([slice(None)] * rest if isinstance(part, EllipsisType) else [part])
        return filled


def native_of(tensor: object) -> _native.Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a Tensor is needed, not {type(tensor).__name__}; `add_constant` makes one of an array")
    return tensor._native


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Joins views along an axis."""
    natives = [native_of(tensor) for tensor in tensors]
    return Tensor(_native.Tensor.concat(natives, tensors[0]._axis(axis) if natives else 0))
