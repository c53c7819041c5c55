"""The keyword options. Each means what the command's flag of that name does.

This file is written from `crates/popsim-options`, by `UPDATE_EXPECT=1 cargo test -p popsim-options`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from ._target import Target


class TargetOptions(TypedDict, total=False):
    target: str | os.PathLike[str] | Target
    ipus: int
    tiles: int
    io_tiles: int


class EngineOptions(TypedDict, total=False):
    half_overflow: Literal["saturate", "nan", "inf"]
    stochastic_rounding: bool
    trap: bool
    executor: Literal["fast", "strict"]
    threads: int
    instruction_set: Literal["avx512", "avx2", "neon", "portable"]
    seed: int
    allow_out_of_memory: bool


class DeviceOptions(TargetOptions, EngineOptions, total=False):
    half: bool
    weights: Literal["fp8", "int8", "int4"]
    fp8: bool
    partials: Literal["f16", "f32"]
    memory_proportion: float


class Options(DeviceOptions, total=False):
    batch_size: int
    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    replicas: int
    tensor_parallel: int
    accumulate: int
    pipeline: bool
    recompute: bool
    stream_weights: bool
    stream_optimizer_state: bool
    shard_optimizer_state: bool
    sparse_weights: bool
    prune: float
    block: int
    dynamic: bool
    patterns: Literal["none", "minimal", "default", "all"]
    enable_patterns: Sequence[str]
    disable_patterns: Sequence[str]


class TrainingOptions(Options, total=False):
    loss: str
    labels: str
    optimizer: Literal["sgd", "adam", "adamw", "lamb"]
    lr: float
    schedule: Literal["constant", "linear", "cosine"]
    warmup: float
    total_steps: int
    momentum: float
    nesterov: bool
    betas: Sequence[float]
    eps: float
    weight_decay: float
    spare_biases_and_norms: bool
    loss_scaling: float | Literal["auto"]
    clip_norm: float
    freeze: Sequence[str]
    train_only: Sequence[str]
    train: Sequence[str]


class LengthOptions(TypedDict, total=False):
    prompt_length: int
    max_new_tokens: int
    context: int
    prefill_chunk: int


class DecodingOptions(LengthOptions, total=False):
    temperature: float
    top_k: int
    top_p: float
    end_tokens: Sequence[int]
    find_largest: bool
