"""Matrix products and convolutions."""

import math
from typing import Literal

import numpy as np

from .._errors import InvalidError
from .._keywords import DeviceOptions
from .._options import encode
from ._context import Cx
from ._tensor import Shape, Tensor, native_of
from ._windows import windows


def matmul(
    cx: Cx,
    lhs: Tensor,
    rhs: Tensor,
    *,
    partials: Literal["f16", "f32"] | None = None,
    memory_proportion: float | None = None,
) -> Tensor:
    """As `numpy.matmul`. A planner shares the work among the tiles."""
    options = encode({"partials": partials, "memory_proportion": memory_proportion}, DeviceOptions)
    is_row, is_column = (Tensor(native_of(operand)).ndim == 1 for operand in (lhs, rhs))
    left = lhs[None, :] if is_row else lhs
    right = rhs[:, None] if is_column else rhs
    try:
        stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError as error:
        raise InvalidError(f"matmul: cannot multiply {lhs!r} by {rhs!r}") from error
    left, right = _stacked(left, stack), _stacked(right, stack)
    product = Tensor(cx._native.matmul(native_of(left), native_of(right), options))
    product = product.reshape(*stack, *product.shape[-2:])
    return product[..., 0 if is_row else slice(None), 0 if is_column else slice(None)]


def _stacked(matrices: Tensor, stack: tuple[int, ...]) -> Tensor:
    """With one axis for the whole `stack`."""
    matrix = matrices.shape[-2:]
    return matrices.broadcast_to((*stack, *matrix)).reshape(math.prod(stack), *matrix)


def convolution(
    cx: Cx, x: Tensor, weights: Tensor, *, stride: Shape = 1, padding: Shape = 0, dilation: Shape = 1, groups: int = 1
) -> Tensor:
    """As PyTorch's: `x` is [batch, channels, ...], and `weights` [outputs, channels / groups, ...]."""
    operands = native_of(x), native_of(weights)
    return Tensor(cx._native.convolution(*operands, windows(weights.shape[2:], stride, dilation, padding), groups))
