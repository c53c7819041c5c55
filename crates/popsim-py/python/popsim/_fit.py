"""The search for settings with which a model fits."""

import json
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from . import _model, _native
from ._keywords import TrainingOptions
from ._model import Feed, ModelLike


@dataclass(frozen=True)
class Fit:
    """What `fit` found."""

    found: bool
    """Whether any settings fit. If none do, the others are those that come closest."""
    changes: dict[str, Any]
    """The options that the search has set."""
    options: dict[str, Any]
    """The given options with those changes, ready for `profile` or a session."""
    limits: list[str]
    """Why some remedies were not tried, or not further."""
    streamed: dict[str, Any] | None
    """Where the changes add IPUs, the `changes` that fit without those by streaming, and their `cycles`, if any do."""


def fit(
    model: ModelLike, *, inputs: Feed | None = None, example_inputs: object = None, **options: Unpack[TrainingOptions]
) -> Fit:
    """Searches, by compiling only, for settings that fit on the fewest IPUs. It takes what `profile` does."""
    loaded, encoded = _model.prepare(model, example_inputs, options, TrainingOptions)
    result = json.loads(_native.fit(loaded, _model.given(inputs or {}), encoded))
    changes = result["changes"]
    return Fit(result["found"], changes, {**options, **changes}, result["limits"], result["streamed"])
