"""Models and arrays on their way to native code, and back."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any, Protocol, TypeAlias, cast

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of the narrow formats)
import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import InvalidError
from ._options import check_names, encode
from ._torch import Module, TorchModel, as_array, is_module


class ModelProto(Protocol):
    """A model of the `onnx` package."""

    def SerializeToString(self) -> bytes: ...


ModelLike: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | Module | TorchModel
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


def with_examples(model: ModelLike, example_inputs: object) -> ModelLike:
    """Puts a module together with its `example_inputs`, which nothing else may have."""
    if is_module(model) and example_inputs is None:
        raise TypeError("a torch.nn.Module needs `example_inputs`, with which it is exported")
    if not is_module(model) and example_inputs is not None:
        raise TypeError("`example_inputs` go with a torch.nn.Module")
    return TorchModel(cast(Module, model), example_inputs) if is_module(model) else model


def load(model: ModelLike, *, trains: bool = False) -> _native.Model:
    if isinstance(model, str | os.PathLike):
        return _native.Model.load(os.fspath(model), _show_progress)
    if isinstance(model, bytes | bytearray | memoryview):
        return _native.Model.from_bytes(bytes(model), "")
    if isinstance(model, TorchModel):
        return model.export(trains=trains)
    if hasattr(model, "SerializeToString"):
        return _native.Model.from_bytes(model.SerializeToString(), "")
    raise TypeError(
        "a model is a path, hf:OWNER/REPO/PATH, bytes, an onnx.ModelProto or a torch.nn.Module, "
        f"not {type(model).__name__}"
    )


def with_frozen(options: Mapping[str, Any], model: ModelLike, loaded: _native.Model) -> Mapping[str, Any]:
    """If a module is trained, what needs no gradient in it is frozen."""
    if not isinstance(model, TorchModel) or options.get("loss") is None:
        return options
    frozen = options.get("freeze") or []
    return {**options, "freeze": [*([frozen] if isinstance(frozen, str) else frozen), *model.frozen(loaded)]}


def prepare(
    model: ModelLike, example_inputs: object, options: Mapping[str, Any], kind: type
) -> tuple[_native.Model, str]:
    """The model and the options of one `kind`, as native code takes them."""
    check_names(options, kind)
    if options.get("train_only") is not None and not options["train_only"]:
        raise InvalidError("`train_only` is empty, so nothing would be trained")
    model = with_examples(model, example_inputs)
    loaded = load(model, trains=options.get("loss") is not None)
    return loaded, encode(with_frozen(options, model, loaded), kind)


def load_text(model: ModelLike, tokenizer: str | os.PathLike[str] | None = None) -> _native.TextModel:
    """A decoder with the files that go with it."""
    name = None if tokenizer is None else os.fspath(tokenizer)
    if isinstance(model, str | os.PathLike):
        return _native.TextModel.load(os.fspath(model), name, _show_progress)
    return _native.TextModel.of(load(model), name, _show_progress)


def signature(model: _native.Model) -> list[list[NodeArg]]:
    """The inputs, the outputs, and the initializers that may be fed."""
    onnx_names = {"float32": "float", "float64": "double", None: "undefined"}
    onnx_names |= {f"float8_{kind}": f"float8{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
    onnx_names |= {"float8_e8m0fnu": "float8e8m0", "float4_e2m1fn": "float4e2m1"}

    def describe(name: str, dtype: str, shape: list[int | str | None], is_sequence: bool, is_optional: bool) -> NodeArg:
        kind = f"tensor({onnx_names.get(dtype, dtype)})"
        kind = f"seq({kind})" if is_sequence else kind
        return NodeArg(name, f"optional({kind})" if is_optional else kind, shape)

    return [[describe(*end) for end in side] for side in json.loads(model.signature())]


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
    converted = ((name, as_array(array)) for name, array in tensors.items())
    return [
        (name, array.dtype.name, array.shape, array.astype(array.dtype.newbyteorder("="), copy=False).tobytes())
        for name, array in converted
    ]


def one(name: str, array: ArrayLike) -> tuple[str, str, tuple[int, ...], bytes]:
    return given({name: array})[0]


def array_of(native: tuple[str, str, list[int], bytearray]) -> NDArray[Any]:
    _, dtype, shape, data = native
    return np.frombuffer(data, dtype).reshape(shape)


def returned(arrays: list[tuple[str, str, list[int], bytearray]]) -> dict[str, NDArray[Any]]:
    return {native[0]: array_of(native) for native in arrays}


def output(arrays: Mapping[str, NDArray[Any]], declared: NodeArg) -> Any:
    """An array, a list of them for a sequence, or None for an empty optional."""
    if declared.name in arrays:
        return arrays[declared.name]
    names = takewhile(arrays.__contains__, (f"{declared.name}[{at}]" for at in count()))
    elements = [arrays[name] for name in names]
    return None if not elements and declared.type.startswith("optional") else elements
