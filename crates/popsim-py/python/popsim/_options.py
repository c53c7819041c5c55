"""The keyword options. Each means what the command's flag of that name does, but `batch_size` cuts no data."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from ._errors import InvalidError, nearest
from ._target import Target


class DeviceOptions(TypedDict, total=False):
    """The machine, and the types that it works in."""

    target: str | os.PathLike[str] | Target
    tiles: int
    half: bool
    partials: Literal["f16", "f32"]
    memory_proportion: float
    seed: int


class Options(DeviceOptions, total=False):
    """How a model is compiled and run."""

    weights: Literal["fp8", "int8", "int4"]
    fp8: bool
    sparse_weights: bool
    prune: float
    block: int
    dynamic: bool
    ipus: int
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    batch_size: int
    replicas: int
    tensor_parallel: int
    accumulate: int
    pipeline: bool
    recompute: bool
    stream_weights: bool
    stream_optimizer_state: bool
    shard_optimizer_state: bool
    io_tiles: int
    half_overflow: Literal["saturate", "nan", "inf"]
    stochastic_rounding: bool
    trap: bool
    executor: Literal["fast", "strict"]
    threads: int
    instruction_set: Literal["avx512", "avx2", "neon", "portable"]
    allow_out_of_memory: bool
    patterns: Literal["none", "minimal", "default", "all"]
    enable_patterns: Sequence[str]
    disable_patterns: Sequence[str]


class TrainingOptions(Options, total=False):
    """What is trained, and how."""

    loss: str
    labels: str
    optimizer: Literal["sgd", "adam", "adamw", "lamb"]
    lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    loss_scaling: float
    clip_norm: float
    freeze: Sequence[str]
    train: Sequence[str]


class GenerationOptions(TypedDict, total=False):
    """The prompts' sizes, and how to go on from them."""

    prompt_length: int
    batch_size: int
    max_new_tokens: int
    context: int
    prefill_chunk: int
    temperature: float
    top_k: int
    top_p: float
    end_tokens: Sequence[int]
    seed: int
    fit: bool
    find_largest: bool


class SweepOptions(TrainingOptions, total=False):
    """With any of these four, a sweep generates."""

    prompt_length: int
    max_new_tokens: int
    context: int
    prefill_chunk: int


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
    """Options of one of the kinds above, as native code takes them."""
    check_names(options, kind)
    everything = {**options, **more, "target": as_target(options.get("target")).to_dict()}
    try:
        return json.dumps(_plain(everything), allow_nan=False)
    except ValueError as error:
        raise InvalidError("an option is NaN or infinite") from error
