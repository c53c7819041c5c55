"""Compiles a graph and runs its programs."""

import sys
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from .. import _model, _native
from .._keywords import EngineOptions
from .._options import encode
from .._profile import Profile
from ._graph import Graph, converted
from ._program import ComputeSet, Program, step_of


class Engine:
    """A compiled graph, and the values on its tiles. After an exception it can still be used."""

    def __init__(
        self, graph: Graph, programs: Program | ComputeSet | Sequence[Program], **options: Unpack[EngineOptions]
    ) -> None:
        listed = [step_of(program) for program in (programs if isinstance(programs, Sequence) else [programs])]
        self._native = _native.Engine(graph._native, listed, encode(options, EngineOptions))
        self._host_types = dict(graph._host_types)

    def run(self, program: int = 0) -> None:
        """What a codelet raises comes back as it is, with a note and the attributes `vertex` and `tile`."""
        try:
            self._native.run(program)
        finally:
            for printed in self._native.take_printed():
                sys.stdout.write(f"{printed[0]}: {_model.array_of(printed)}\n")

    def read(self, name: str) -> NDArray[Any]:
        """A tensor that has a `create_host_read`."""
        return _model.array_of(self._native.read(name))

    def write(self, name: str, values: ArrayLike) -> None:
        """Sets a tensor that has a `create_host_write`."""
        self._native.write(_model.one(name, converted(values, self._host_types.get(("write", name)))))

    def feed(self, stream: str, item: ArrayLike) -> None:
        """Queues an item on an input stream."""
        self._native.feed(_model.one(stream, converted(item, self._host_types.get(("stream", stream)))))

    def drain(self, stream: str) -> list[NDArray[Any]]:
        """Takes the items on an output stream, oldest first."""
        return [_model.array_of(item) for item in self._native.drain(stream)]

    def profile(self) -> Profile:
        """The profile of the last run, or before any, the one that the compiler predicts for the first program."""
        return Profile(self._native.profile())
