"""What popsim raises. The messages are those of the command."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._profile import Profile


class PopsimError(Exception):
    """The base of popsim's errors."""


class InvalidError(PopsimError, ValueError):
    """A file, model, input or option cannot be used."""


class DeviceFault(PopsimError, RuntimeError):
    """The program went wrong while it ran. The session can still be used."""


class DoesNotFitError(PopsimError, RuntimeError):
    """A tile needs more memory than it has."""

    def __init__(self, message: str, profile_json: str = "") -> None:
        super().__init__(message)
        self._profile_json = profile_json

    @property
    def profile(self) -> Profile:
        """The whole profile, which says what is on the tiles."""
        from ._profile import Profile

        return Profile(self._profile_json)


class PopsimWarning(UserWarning):
    """Something that may make the results other than were meant."""


def warn(message: str) -> None:
    """Called from native code, below one of the package's own functions."""
    warnings.warn(message, PopsimWarning, stacklevel=3)


def locate(error: BaseException, vertex: str, tile: int, step: str) -> None:
    """Called from native code, with what a codelet has raised."""
    notes = [*getattr(error, "__notes__", []), f"in the vertex {vertex} on tile {tile}, in the step `{step}`"]
    vars(error).update(vertex=vertex, tile=tile, __notes__=notes)


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that does not exist."""
    return "".join(f"; the nearest is `{match}`" for match in difflib.get_close_matches(str(name), list(known), 1, 0))
