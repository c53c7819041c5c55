"""Element-wise operations, reductions, lookups and sorting."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from .. import _native
from . import _expr
from ._context import Cx
from ._expr import Expr
from ._tensor import Shape, Tensor, as_shape, native_of

ReduceOp: TypeAlias = Literal["sum", "mean", "product", "max", "min"]


def _traced(function: Callable[..., Expr | float], count: int) -> _native.Expr:
    return _expr.native_of(function(*(Expr(_native.Expr.arg(position)) for position in range(count))))


def map(cx: Cx, function: Callable[..., Expr | float], *args: Tensor) -> Tensor:
    """`function` of each element, in one step. It is called once, with an `Expr` for each of `args`, which broadcast."""
    return Tensor(cx._native.map(_traced(function, len(args)), [native_of(arg) for arg in args]))


def map_in_place(cx: Cx, function: Callable[..., Expr | float], *args: Tensor) -> None:
    """As `map`, with the result in the place of the first of `args`."""
    cx._native.map_in_place(_traced(function, len(args)), [native_of(arg) for arg in args])


def cast(cx: Cx, x: Tensor, dtype: DTypeLike) -> Tensor:
    return map(cx, lambda element: element.cast(dtype), x)


def zeros(cx: Cx, dtype: DTypeLike, shape: Shape, name: str = "zeros") -> Tensor:
    return Tensor(cx._native.zeros(np.dtype(dtype).name, as_shape(shape), name))


def iota(cx: Cx, dtype: DTypeLike, length: int) -> Tensor:
    """The numbers from 0 up to `length`."""
    return Tensor(cx._native.iota(np.dtype(dtype).name, length))


def reduce(cx: Cx, x: Tensor, axes: int | Sequence[int] | None = None, op: ReduceOp = "sum") -> Tensor:
    """Reduces over some axes, or by default all, and drops them."""
    listed = range(x.ndim) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    return Tensor(cx._native.reduce(native_of(x), sorted(x._axis(axis) for axis in listed), op))


def cumulative(cx: Cx, x: Tensor, axis: int, op: ReduceOp = "sum") -> Tensor:
    return Tensor(cx._native.cumulative(native_of(x), x._axis(axis), op))


def arg_max(cx: Cx, x: Tensor, axis: int = -1) -> Tensor:
    """The position of the first greatest element."""
    return Tensor(cx._native.arg_max(native_of(x), x._axis(axis)))


def top_k(cx: Cx, x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements in order, and their positions."""
    values, positions = cx._native.top_k(native_of(x), x._axis(axis), k, largest)
    return Tensor(values), Tensor(positions)


def sort(cx: Cx, x: Tensor, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The elements in rising order, and their former positions."""
    return top_k(cx, x, x.shape[x._axis(axis)], axis, largest=False)


def gather(cx: Cx, table: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """As `numpy.take`."""
    return Tensor(cx._native.gather(native_of(table), native_of(indices), table._axis(axis)))


def scatter(
    cx: Cx, table: Tensor, indices: Tensor, slices: Tensor, axis: int = 0, op: ReduceOp | None = None
) -> Tensor:
    """A copy of `table` in which `slices` replace what `gather` would take, or with `op`, are combined with that."""
    operands = [native_of(operand) for operand in (table, indices, slices)]
    return Tensor(cx._native.scatter(operands, table._axis(axis), op))
