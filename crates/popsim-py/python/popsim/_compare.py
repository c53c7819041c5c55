"""What smaller number formats lose."""

import json
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from . import _model, _native
from ._keywords import Options
from ._model import Feed, ModelLike


@dataclass(frozen=True)
class Comparison:
    """What `compare_f32` found. A figure that is not finite is None."""

    outputs: list[dict[str, Any]]
    """For each output: its `name`, its `relative` error, the `largest` difference of an element, and the `cosine`."""
    nodes: list[dict[str, Any]]
    """Where the error grows most: the `node`, its `kind`, and the relative error `before` and `after` it."""


def compare_f32(
    model: ModelLike, inputs: Feed, *, example_inputs: object = None, **options: Unpack[Options]
) -> Comparison:
    """Runs a model with these options, and again without `half`, `weights` and `fp8`."""
    loaded, encoded = _model.prepare(model, example_inputs, options, Options)
    return Comparison(**json.loads(_native.compare_f32(loaded, _model.given(inputs), encoded)))
