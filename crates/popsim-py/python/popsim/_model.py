"""Models and arrays on their way to native code, and back."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Protocol, TypeAlias

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of the narrow formats)
import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import InvalidError


class ModelProto(Protocol):
    """A model of the `onnx` package."""

    def SerializeToString(self) -> bytes: ...


ModelLike: TypeAlias = str | os.PathLike[str] | bytes | ModelProto
Feed: TypeAlias = Mapping[str, ArrayLike | None]


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it. A dimension is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None]


def _show_progress(file: str, percent: int, total: int) -> None:
    bar = "#" * (percent // 4)
    sys.stderr.write(f"\r{file} [{bar:25}] {percent}% of {total / 2**20:.1f} MiB" + ("\n" if percent == 100 else ""))
    sys.stderr.flush()


def load(model: ModelLike) -> _native.Model:
    if isinstance(model, str | os.PathLike):
        return _native.Model.load(os.fspath(model), _show_progress)
    if isinstance(model, bytes | bytearray | memoryview):
        return _native.Model.from_bytes(bytes(model), "")
    if hasattr(model, "SerializeToString"):
        return _native.Model.from_bytes(model.SerializeToString(), "")
    raise TypeError(f"a model is a path, hf:OWNER/REPO/PATH, bytes or an onnx.ModelProto, not {type(model).__name__}")


def load_text(model: ModelLike, tokenizer: str | os.PathLike[str] | None = None) -> _native.TextModel:
    """A decoder with the files that go with it."""
    name = None if tokenizer is None else os.fspath(tokenizer)
    if isinstance(model, str | os.PathLike):
        return _native.TextModel.load(os.fspath(model), name, _show_progress)
    return _native.TextModel.of(load(model), name, _show_progress)


def signature(model: _native.Model) -> tuple[list[NodeArg], list[NodeArg]]:
    """The inputs and the outputs."""
    onnx_names = {"float32": "float", "float64": "double", None: "undefined"}
    onnx_names |= {f"float8_{kind}": f"float8{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
    onnx_names |= {"float8_e8m0fnu": "float8e8m0", "float4_e2m1fn": "float4e2m1"}

    def describe(name: str, dtype: str, shape: list[int | str | None], is_sequence: bool, is_optional: bool) -> NodeArg:
        kind = f"tensor({onnx_names.get(dtype, dtype)})"
        kind = f"seq({kind})" if is_sequence else kind
        return NodeArg(name, f"optional({kind})" if is_optional else kind, shape)

    inputs, outputs = ([describe(*end) for end in side] for side in json.loads(model.signature()))
    return inputs, outputs


def given(arrays: Feed, inputs: Sequence[NodeArg] = ()) -> list[tuple[str, str, tuple[int, ...], bytes]]:
    """Copies of the arrays, whatever their strides and byte order. `inputs` says which are lists, or may be None."""
    if not hasattr(arrays, "items"):
        raise TypeError(f"arrays are given by name, as in {{'x': array}}, not as {type(arrays).__name__}")
    tensors: dict[str, Any] = dict(arrays.items())
    for declared in inputs:
        if declared.type.startswith("optional") and tensors.get(declared.name) is None:
            tensors.pop(declared.name, None)
        elif "seq(" in declared.type:
            if declared.name not in tensors:
                raise InvalidError(f"input `{declared.name}`: has no values")
            tensors |= {f"{declared.name}[{at}]": array for at, array in enumerate(tensors.pop(declared.name))}
    converted = ((name, np.asarray(array)) for name, array in tensors.items())
    return [
        (name, array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("="), copy=False).tobytes())
        for name, array in converted
    ]


def returned(arrays: list[tuple[str, str, list[int], bytearray]]) -> dict[str, NDArray[Any]]:
    return {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in arrays}


def output(arrays: Mapping[str, NDArray[Any]], declared: NodeArg) -> Any:
    """An array, a list of them for a sequence, or None for an empty optional."""
    if declared.name in arrays:
        return arrays[declared.name]
    names = takewhile(arrays.__contains__, (f"{declared.name}[{at}]" for at in count()))
    elements = [arrays[name] for name in names]
    return None if not elements and declared.type.startswith("optional") else elements
