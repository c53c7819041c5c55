"""What smaller number formats lose."""

import json
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from . import _model, _native
from ._model import Feed, ModelLike
from ._options import Options, encode


@dataclass(frozen=True)
class Comparison:
    """What `compare_f32` found. A figure that is not finite is None."""

    outputs: list[dict[str, Any]]
    """For each output: its `name`, its `relative` error, the `largest` difference of an element, and the `cosine`."""
    nodes: list[dict[str, Any]]
    """Where the error grows most: the `node`, its `kind`, and the relative error `before` and `after` it."""


def compare_f32(model: ModelLike, inputs: Feed, **options: Unpack[Options]) -> Comparison:
    """Runs a model with these options, and again without `half`, `weights` and `fp8`."""
    encoded = encode(options, Options)
    return Comparison(**json.loads(_native.compare_f32(_model.load(model), _model.given(inputs), encoded)))
