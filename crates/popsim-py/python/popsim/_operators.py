"""Operators of one's own, for ONNX models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from . import _model, _native
from .poplar import Cx, Graph, Program, Tensor

_Class = TypeVar("_Class", bound="type[Operator]")


@dataclass(frozen=True)
class TensorType:
    """What is known of a tensor before it is computed."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class GradientOperands:
    """What `Operator.lower_gradient` works from. All of it stays in memory until then."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    output_gradients: list[Tensor]
    wanted: list[bool]
    """For each input, whether its gradient is needed."""


class Operator(ABC):
    """An operator of one's own. One is made for each node, with that node's attributes as keyword arguments.

    Where there is one output or one gradient, a method may return it without a list.
    """

    batched_inputs: Sequence[int] = ()
    """The inputs whose first axis counts examples that do not affect each other, as does that of every output. Replicas
    and micro-batches can then share a batch."""
    takes_half: bool = False
    """Whether `half=True` may hand it float16 in the place of float32."""

    @abstractmethod
    def infer(self, *inputs: Any, **_: Any) -> TensorType | Sequence[TensorType]:
        """The types of the outputs, from a `TensorType` for each input."""

    @abstractmethod
    def lower(self, cx: Cx, *inputs: Any, **_: Any) -> Tensor | Sequence[Tensor]:
        """Adds the vertices that compute the outputs, from a `Tensor` for each input. It must not write to those."""

    def lower_gradient(self, cx: Cx, operands: GradientOperands) -> Tensor | Sequence[Tensor | None]:
        """Adds the vertices that compute a gradient for each input. None stands for zeros, or for one that is not wanted.

        Without this method, training through the operator is refused.
        """
        raise NotImplementedError


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _natives(method: str, results: Any) -> list[_native.Tensor | None]:
    for result in _listed(results):
        if not isinstance(result, Tensor | None):
            raise TypeError(f"`{method}` must return tensors, not {type(result).__name__}")
    return [None if result is None else result._native for result in _listed(results)]


class Adapter:
    """An operator as native code calls it."""

    def __init__(self, kind: type[Operator], attributes: dict[str, Any]) -> None:
        keywords = {key: _model.array_of(each) if isinstance(each, tuple) else each for key, each in attributes.items()}
        self._operator = kind(**keywords)
        self.has_gradient = kind.lower_gradient is not Operator.lower_gradient
        self.batched_inputs = list(self._operator.batched_inputs)
        self.takes_half = self._operator.takes_half

    def infer(self, inputs: list[tuple[str, list[int]]]) -> list[tuple[str, tuple[int, ...]]]:
        outputs = self._operator.infer(*(TensorType(np.dtype(dtype), tuple(shape)) for dtype, shape in inputs))
        return [(np.dtype(output.dtype).name, output.shape) for output in _listed(outputs)]

    def lower(
        self, graph: _native.Graph, program: _native.Program, inputs: list[_native.Tensor]
    ) -> list[_native.Tensor | None]:
        cx = Cx(Graph._of(graph), Program._of(program))
        return _natives("lower", self._operator.lower(cx, *map(Tensor, inputs)))

    def lower_gradient(
        self, graph: _native.Graph, program: _native.Program, given: tuple[list[list[_native.Tensor]], list[bool]]
    ) -> list[_native.Tensor | None]:
        tensors, wanted = given
        inputs, outputs, gradients = ([Tensor(each) for each in group] for group in tensors)
        cx = Cx(Graph._of(graph), Program._of(program))
        results = self._operator.lower_gradient(cx, GradientOperands(inputs, outputs, gradients, wanted))
        return _natives("lower_gradient", results)


def register_operator(domain: str, name: str) -> Callable[[_Class], _Class]:
    """A decorator for a subclass of `Operator`. Models that are loaded from then on may have nodes of this name.

    Registering a name again replaces it in what is compiled afterwards.
    """

    def register(kind: _Class) -> _Class:
        if not (isinstance(kind, type) and issubclass(kind, Operator)):
            raise TypeError("an operator is a subclass of popsim.Operator")
        _native.register_operator(domain, name, lambda attributes: Adapter(kind, attributes))
        return kind

    return register
