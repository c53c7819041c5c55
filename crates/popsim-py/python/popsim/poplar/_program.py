"""What runs when."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .. import _native
from ._tensor import Tensor, native_of


@dataclass(frozen=True)
class ComputeSet:
    """Vertices that run at the same time."""

    _handle: _native.ComputeSet


@dataclass(frozen=True)
class Stream:
    """A queue to or from the host."""

    _handle: _native.Stream


class Program:
    """Steps that run one after another. A compute set stands for the step that executes it."""

    def __init__(self, *steps: Program | ComputeSet) -> None:
        self._native = _native.Program()
        self.add(*steps)

    @classmethod
    def _of(cls, native: _native.Program) -> Program:
        program = cls()
        program._native = native
        return program

    def add(self, *steps: Program | ComputeSet) -> None:
        """Appends steps, as they are now."""
        for step in steps:
            self._native.push(step_of(step))

    @classmethod
    def execute(cls, compute_set: ComputeSet) -> Program:
        """Runs every vertex of a compute set."""
        return cls(compute_set)

    @classmethod
    def copy(cls, source: Tensor, to: Tensor) -> Program:
        """Copies between tensors of the same type and size. Everything is read before anything is written."""
        return cls._of(_native.Program.copy(native_of(source), native_of(to)))

    @classmethod
    def copy_from_host(cls, stream: Stream, to: Tensor) -> Program:
        """Copies the next item that `Engine.feed` has given."""
        return cls._of(_native.Program.copy_from_host(stream._handle, native_of(to)))

    @classmethod
    def copy_to_host(cls, source: Tensor, stream: Stream) -> Program:
        """Sends an item for `Engine.drain`."""
        return cls._of(_native.Program.copy_to_host(native_of(source), stream._handle))

    @classmethod
    def repeat(cls, count: int, body: Program | ComputeSet) -> Program:
        return cls._of(_native.Program.repeat(count, step_of(body)))

    @classmethod
    def repeat_while(cls, prepare: Program | ComputeSet, condition: Tensor, body: Program | ComputeSet) -> Program:
        """Runs `prepare`, and for as long as the one element of `condition` is then not zero, `body` and `prepare` again."""
        return cls._of(_native.Program.repeat_while(step_of(prepare), native_of(condition), step_of(body)))

    @classmethod
    def if_else(
        cls, condition: Tensor, then: Program | ComputeSet, otherwise: Program | ComputeSet | None = None
    ) -> Program:
        return cls._of(_native.Program.if_else(native_of(condition), step_of(then), step_of(otherwise or cls())))

    @classmethod
    def switch(
        cls, selector: Tensor, cases: Mapping[int, Program | ComputeSet], default: Program | ComputeSet | None = None
    ) -> Program:
        """Runs the case that the one integer in `selector` names."""
        listed = [(value, step_of(case)) for value, case in cases.items()]
        return cls._of(_native.Program.switch(native_of(selector), listed, step_of(default or cls())))

    @classmethod
    def print_tensor(cls, title: str, tensor: Tensor) -> Program:
        """The values that the tensor has at this point are printed when the run ends."""
        return cls._of(_native.Program.print_tensor(title, native_of(tensor)))


def step_of(step: object) -> _native.Program:
    if isinstance(step, ComputeSet):
        return _native.Program.execute(step._handle)
    if isinstance(step, Program):
        return step._native
    raise TypeError(f"a step is a Program or a ComputeSet, not {type(step).__name__}")
