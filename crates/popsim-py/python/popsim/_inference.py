"""Running models."""

import importlib
import os
import time
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from . import _model, _native
from ._errors import DeviceFault
from ._keywords import Options
from ._model import Feed, ModelLike, NodeArg
from ._onnxruntime import PROVIDER, RunOptions, SessionOptions
from ._options import check_names
from ._profile import Profile
from ._session import Session


class InferenceSession(Session):
    """A model on a simulated IPU, in the place of onnxruntime's session of this name.

    It compiles when it is first run, and again whenever an input's shape changes. `path_or_bytes` is onnxruntime's name for
    the model. Its `providers`, `provider_options`, `disabled_optimizers` and `enable_fallback` have no effect.
    """

    def __init__(
        self,
        model: ModelLike | None = None,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        path_or_bytes: ModelLike | None = None,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        example_inputs: object = None,
        **options: Unpack[Options],
    ) -> None:
        given = path_or_bytes if model is None else model
        if given is None or (model is not None and path_or_bytes is not None):
            raise TypeError("a session needs one model")
        self._settings = sess_options if isinstance(sess_options, SessionOptions) else SessionOptions()
        implied = {"threads": self._settings.intra_op_num_threads or None, "dims": self._settings._dims}
        loaded, encoded = _model.prepare(given, example_inputs, {**implied, **options}, Options)
        super().__init__(loaded)
        self._session = _native.Session(loaded, encoded)
        # Programs such as optimum read this from onnxruntime's sessions.
        self._model_path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        if self._settings.optimized_model_filepath:
            self.save(self._settings.optimized_model_filepath)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: object = None
    ) -> list[NDArray[Any]]:
        """The named tensors, or with None, the model's outputs in order. A sequence is a list of arrays.

        Any of `tensor_names` may be named. For others than the last run's, the model is compiled again.
        """
        if isinstance(run_options, RunOptions) and run_options.terminate:
            raise DeviceFault("the run was stopped, since `terminate` is set")
        wanted = self._declared(output_names)
        inner = sorted({each.name for each in wanted} - {output.name for output in self._outputs})
        for name in inner:
            self._check_exists(name)
        arrays = _model.returned(self._session.run(_model.given(input_feed, self._inputs), inner))
        return [_model.output(arrays, each) for each in wanted]

    def io_binding(self) -> "IOBinding":
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: "IOBinding", run_options: object = None) -> None:
        iobinding._results = self.run(iobinding._outputs, iobinding._inputs, run_options)

    def profile(self) -> Profile:
        """The profile of the last run, or before any, the one that the compiler predicts."""
        return Profile(self._session.profile())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as it runs, so with what `prune` has made of it."""
        self._session.save(os.fspath(path))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that may be fed. Before version 4 of the format, a file had to list them all as inputs."""
        return list(self._overridable) if self._metadata.ir_version >= 4 else []

    def get_providers(self) -> list[str]:
        """What onnxruntime would call the device."""
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """It has no effect: the model stays on the simulated IPU."""

    def disable_fallback(self) -> None:
        """It has no effect: nothing ever falls back to the host."""

    def get_session_options(self) -> SessionOptions:
        return self._settings

    def end_profiling(self) -> str:
        """With `enable_profiling`, writes the last run's timeline for Perfetto, and returns the file's name."""
        if not self._settings.enable_profiling:
            return ""
        path = f"{self._settings.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self.profile().save_trace(path)
        return path


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. It binds arrays, and no addresses."""

    def __init__(self, session: InferenceSession) -> None:
        self._inputs: dict[str, ArrayLike] = {}
        self._outputs: list[str] = []
        self._results: list[NDArray[Any]] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        if name not in self._outputs:
            self._outputs.append(name)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()


def replace_onnxruntime(**options: Unpack[Options]) -> None:
    """Makes the sessions of a library that imports onnxruntime popsim's, with these options. Call it before importing that."""
    check_names(options, Options)

    class Replacement(InferenceSession):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**options, **kwargs})

    vars(importlib.import_module("onnxruntime")).update(InferenceSession=Replacement, IOBinding=IOBinding)
