"""Layers of neural networks. Activations are expressions, for `popops.map`."""

from typing import Literal

from .._errors import InvalidError
from ._context import Cx
from ._tensor import Shape, Tensor, as_shape, native_of
from ._windows import windows


def softmax(cx: Cx, x: Tensor, axis: int = -1) -> Tensor:
    return Tensor(cx._native.softmax(native_of(x), x._axis(axis), False))


def log_softmax(cx: Cx, x: Tensor, axis: int = -1) -> Tensor:
    return Tensor(cx._native.softmax(native_of(x), x._axis(axis), True))


def layer_norm(
    cx: Cx, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Normalises over `axis` and all that follow it."""
    affine = [None if operand is None else native_of(operand) for operand in (scale, bias)]
    return Tensor(cx._native.layer_norm(native_of(x), affine, x._axis(axis), epsilon))


def pool(
    cx: Cx, x: Tensor, kind: Literal["max", "average"], size: Shape, *, stride: Shape | None = None, padding: Shape = 0
) -> Tensor:
    """Pools `x`, which is [batch, channels, ...]. The stride is the size by default, and padding counts for nothing."""
    if kind not in ("max", "average"):
        raise InvalidError(f"`kind` is `{kind}`, but must be one of max, average")
    sizes = [size] * (x.ndim - 2) if isinstance(size, int) else size
    sliding = windows(as_shape(sizes), size if stride is None else stride, 1, padding)
    return Tensor(cx._native.pool(native_of(x), sliding, kind == "max"))
