"""Checks the keyword options, and hands them to native code."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._errors import InvalidError, nearest
from ._keywords import DecodingOptions, LengthOptions, TrainingOptions
from ._target import Target


class GenerationOptions(DecodingOptions, total=False):
    """What may differ from one call of a generator to the next."""

    batch_size: int
    seed: int
    fit: bool


class SweepOptions(TrainingOptions, LengthOptions, total=False):
    """With any of the lengths, a sweep generates."""


def as_target(target: str | os.PathLike[str] | Target | None) -> Target:
    return target if isinstance(target, Target) else Target("ipu2" if target is None else target)


def check_names(options: Mapping[str, Any], kind: type) -> None:
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(f"there is no option `{name}`{nearest(name, kind.__annotations__)}")


def _plain(value: object) -> object:
    """What JSON can hold. A whole float becomes an int, so that it can be a size."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist() if value.dtype.kind != "f" else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def encode(options: Mapping[str, Any], kind: type, **more: object) -> str:
    """Options of one `kind`, as native code takes them."""
    check_names(options, kind)
    everything = {**options, **more, "target": as_target(options.get("target")).to_dict()}
    try:
        return json.dumps(_plain(everything), allow_nan=False)
    except ValueError as error:
        raise InvalidError("an option is NaN or infinite") from error
