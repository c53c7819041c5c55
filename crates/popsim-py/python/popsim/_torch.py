"""PyTorch's modules as models. Nothing here imports torch until it is given one."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidError, nearest
from ._torch_names import name_nodes, name_outputs


class Module(Protocol):
    """A `torch.nn.Module`."""

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]: ...

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]: ...

    def modules(self) -> Iterator[Any]: ...


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class TorchModel:
    """A module, and what to export it with. Only `dynamic_shapes` needs this class; otherwise pass the module itself."""

    module: Module
    example_inputs: Any
    """What `forward` takes: a tensor, a tuple of arguments, or a dict of keyword arguments."""
    dynamic_shapes: Any = None
    """As for `torch.onnx.export`. Without it, every size is that of the example."""

    def export(self, *, trains: bool) -> _native.Model:
        """To train, each layer is exported in the mode that it is in. Otherwise all are in `eval()` mode."""
        from ._torch_losses import SpeltOutCrossEntropy
        from ._torch_omissions import Omissions

        args, kwargs = _arguments(self.example_inputs)
        omissions = Omissions(self.module) if trains else None
        with _in_mode(self.module, trains), _quietly():
            with omissions or nullcontext(), SpeltOutCrossEntropy():
                program = self._to_onnx(args, kwargs)
            if omissions is not None:
                omissions.refuse(program.exported_program, args, kwargs)
        name_nodes(program)
        name_outputs(program)
        # One message cannot hold more than 2 GiB, so the model goes through files.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = os.path.join(folder, "model.onnx")
            program.save(path)
            return _native.Model.load(path, lambda *_: None).with_title(type(self.module).__name__)

    def _to_onnx(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        import torch

        settings = {"dynamic_shapes": self.dynamic_shapes, "dynamo": True, "optimize": False, "verbose": False}
        try:
            with torch.enable_grad():
                return torch.onnx.export(self.module, args, kwargs=kwargs, **settings)
        except ModuleNotFoundError as error:
            raise ImportError("exporting a module needs the extra: pip install 'popsim[torch]'") from error
        except torch.onnx.OnnxExporterError as error:
            if getattr(getattr(self.module, "config", None), "use_cache", False) and "Cache" in str(error):
                raise InvalidError("a key-value cache cannot be exported; set `config.use_cache = False`") from error
            raise

    def frozen(self, exported: _native.Model) -> list[str]:
        """The parameters that need no gradient."""
        present = set(exported.tensor_names())
        parameters = self.module.named_parameters(remove_duplicate=False)
        return [name for name, parameter in parameters if not parameter.requires_grad and name in present]

    def is_training(self) -> bool:
        return any(layer.training for layer in self.module.modules())


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    import torch
    from torch.utils._pytree import tree_map

    def as_tensor(value: Any) -> Any:
        # The exporter takes one tensor that is passed twice for one input.
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    if isinstance(example, Mapping):
        return (), tree_map(as_tensor, dict(example))
    return tree_map(as_tensor, tuple(example if isinstance(example, tuple | list) else [example])), {}


@contextmanager
def _in_mode(module: Module, trains: bool) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    try:
        for layer, is_training in modes:
            layer.training = is_training and trains
        yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode, and of packages that it could also support."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Exporting a model while it is in training mode")
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)


def as_array(value: Any) -> NDArray[Any]:
    """Also a tensor that has a gradient, or whose type NumPy lacks."""
    if "torch" not in sys.modules or not isinstance(value, sys.modules["torch"].Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    if value.dtype == sys.modules["torch"].bfloat16:
        return np.asarray(value.float().numpy().astype("bfloat16"))
    return np.asarray(value.numpy(force=True))


def copy_weights(weights: Mapping[str, NDArray[Any]], module: Module) -> None:
    """If any has no place in the module, none is copied."""
    import torch

    members = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    for name, values in weights.items():
        if name not in members:
            raise InvalidError(f"the module has no parameter or buffer `{name}`{nearest(name, members)}")
        if tuple(members[name].shape) != values.shape:
            raise InvalidError(f"`{name}` has the shape {tuple(members[name].shape)} in the module, not {values.shape}")
    with torch.no_grad():
        for name, values in weights.items():
            members[name].copy_(torch.from_numpy(values if values.dtype.kind == "f" else values.astype(np.float32)))
