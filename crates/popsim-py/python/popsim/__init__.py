"""Runs ONNX models on a simulated Graphcore IPU: what they compute, whether they fit, and where the cycles go."""

from . import _native, poplar
from ._compare import Comparison, compare_f32
from ._errors import DeviceFault, DoesNotFitError, InvalidError, PopsimError, PopsimWarning
from ._fit import Fit, fit
from ._generator import Generation, Generator
from ._inference import InferenceSession, IOBinding, replace_onnxruntime
from ._model import NodeArg
from ._onnxruntime import (
    ExecutionMode,
    GraphOptimizationLevel,
    ModelMetadata,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
)
from ._operators import GradientOperands, Operator, TensorType, register_operator
from ._profile import Profile, profile
from ._sparse import SparsePlan, plan_sparse
from ._sweep import sweep
from ._target import Target
from ._torch import TorchModel
from ._training import Evaluation, TrainingSession

__version__: str = _native.VERSION
__all__ = [
    "Comparison",
    "DeviceFault",
    "DoesNotFitError",
    "Evaluation",
    "ExecutionMode",
    "Fit",
    "Generation",
    "Generator",
    "GradientOperands",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidError",
    "ModelMetadata",
    "NodeArg",
    "Operator",
    "PopsimError",
    "PopsimWarning",
    "Profile",
    "RunOptions",
    "SessionOptions",
    "SparsePlan",
    "Target",
    "TensorType",
    "TorchModel",
    "TrainingSession",
    "compare_f32",
    "fit",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "plan_sparse",
    "poplar",
    "preload_dlls",
    "profile",
    "register_operator",
    "replace_onnxruntime",
    "set_default_logger_severity",
    "sweep",
]
