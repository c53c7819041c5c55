"""Element-wise expressions."""

from __future__ import annotations

from numbers import Integral
from typing import TypeAlias, Union

import numpy as np
from numpy.typing import DTypeLike

from .. import _native

Operand: TypeAlias = Union["Expr", float]


class Expr:
    """What a function for `popops.map` is given in the place of each tensor.

    The operands of an operation must have one type, which a plain number takes on. Integers wrap, and `/` and `%` divide
    them towards zero.
    """

    # NumPy's scalars then leave their operators to this class.
    __array_ufunc__ = None

    def __init__(self, native: _native.Expr) -> None:
        self._native = native

    def _unary(self, function: str) -> Expr:
        return Expr(self._native.unary(function))

    def sign(self) -> Expr:
        return self._unary("sign")

    def sqrt(self) -> Expr:
        return self._unary("sqrt")

    def exp(self) -> Expr:
        return self._unary("exp")

    def log(self) -> Expr:
        return self._unary("log")

    def log1p(self) -> Expr:
        return self._unary("log1p")

    def expm1(self) -> Expr:
        return self._unary("expm1")

    def sin(self) -> Expr:
        return self._unary("sin")

    def cos(self) -> Expr:
        return self._unary("cos")

    def erf(self) -> Expr:
        return self._unary("erf")

    def tanh(self) -> Expr:
        return self._unary("tanh")

    def sigmoid(self) -> Expr:
        return self._unary("sigmoid")

    def gelu(self) -> Expr:
        return self._unary("gelu")

    def floor(self) -> Expr:
        return self._unary("floor")

    def ceil(self) -> Expr:
        return self._unary("ceil")

    def round(self) -> Expr:
        return self._unary("round")

    def is_nan(self) -> Expr:
        return self._unary("is_nan")

    def max(self, other: Operand) -> Expr:
        return _binary("max", self, other)

    def min(self, other: Operand) -> Expr:
        return _binary("min", self, other)

    def select(self, then: Operand, otherwise: Operand) -> Expr:
        """`then` where this bool is true, and `otherwise` elsewhere."""
        return Expr(self._native.select(native_of(then), native_of(otherwise)))

    def cast(self, dtype: DTypeLike) -> Expr:
        return Expr(self._native.cast(np.dtype(dtype).name))

    def __neg__(self) -> Expr:
        return self._unary("neg")

    def __invert__(self) -> Expr:
        return self._unary("not")

    def __abs__(self) -> Expr:
        return self._unary("abs")

    def __add__(self, other: Operand) -> Expr:
        return _binary("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return _binary("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return _binary("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return _binary("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return _binary("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return _binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return _binary("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return _binary("div", other, self)

    def __mod__(self, other: Operand) -> Expr:
        return _binary("rem", self, other)

    def __pow__(self, other: Operand) -> Expr:
        return _binary("pow", self, other)

    def __rpow__(self, other: float) -> Expr:
        return _binary("pow", other, self)

    def __and__(self, other: Operand) -> Expr:
        return _binary("bitand", self, other)

    def __or__(self, other: Operand) -> Expr:
        return _binary("bitor", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return _binary("bitxor", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return _binary("less", self, other)

    def __le__(self, other: Operand) -> Expr:
        return _binary("less_equal", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return _binary("less", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return _binary("less_equal", other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return _binary("equal", self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return ~_binary("equal", self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet; use its `select`, `max`, `min`, `&` and `|`")


def native_of(operand: Operand) -> _native.Expr:
    if isinstance(operand, Expr):
        return operand._native
    return _native.Expr.integer(int(operand)) if isinstance(operand, Integral) else _native.Expr.real(operand)


def _binary(function: str, first: Operand, second: Operand) -> Expr:
    return Expr(native_of(first).binary(function, native_of(second)))
