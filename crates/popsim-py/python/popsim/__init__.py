"""Runs ONNX models on a simulated Graphcore IPU: what they compute, whether they fit, and where the cycles go."""

from . import _native
from ._compare import Comparison, compare_f32
from ._errors import DeviceFault, DoesNotFitError, InvalidError, PopsimError, PopsimWarning
from ._fit import Fit, fit
from ._generator import Generation, Generator
from ._model import NodeArg
from ._profile import Profile, profile
from ._sessions import InferenceSession, TrainingSession
from ._sparse import SparsePlan, plan_sparse
from ._sweep import sweep
from ._target import Target

__version__: str = _native.VERSION
__all__ = [
    "Comparison",
    "DeviceFault",
    "DoesNotFitError",
    "Fit",
    "Generation",
    "Generator",
    "InferenceSession",
    "InvalidError",
    "NodeArg",
    "PopsimError",
    "PopsimWarning",
    "Profile",
    "SparsePlan",
    "Target",
    "TrainingSession",
    "compare_f32",
    "fit",
    "plan_sparse",
    "profile",
    "sweep",
]
