"""The sparse planner."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Unpack

from . import _native
from ._errors import InvalidError
from ._keywords import DeviceOptions
from ._options import encode
from ._profile import Profile


@dataclass(frozen=True)
class SparsePlan:
    """A sparse fully-connected layer beside the dense one."""

    plan: str
    """How the work is split, in words."""
    dense_cycles: int | None
    """None if the dense layer does not fit."""
    profile: Profile

    @property
    def fits(self) -> bool:
        return self.profile.fits

    @property
    def cycles(self) -> int:
        return self.profile.cycles["total"]

    @property
    def speedup(self) -> float | None:
        """Over the dense layer, if that fits."""
        return None if self.dense_cycles is None else self.dense_cycles / self.cycles


def _describe(pattern: Any) -> dict[str, object]:
    if isinstance(pattern, str | os.PathLike):
        return {"file": os.fspath(pattern)}
    if hasattr(pattern, "to_dense") and hasattr(pattern, "detach"):
        # NumPy cannot read a PyTorch tensor that is sparse, has a gradient, or is of a type that NumPy lacks.
        pattern = (pattern.detach().to_dense() != 0).cpu()
    # One of SciPy's sparse matrices is never made dense. Others' `nonzero` may mean something else.
    matrix = pattern if hasattr(pattern, "tocoo") else np.asarray(pattern)
    if len(matrix.shape) != 2:
        raise InvalidError(f"`pattern` must be a matrix, not of the shape {matrix.shape}")
    return {
        "rows": matrix.shape[0],
        "cols": matrix.shape[1],
        "positions": np.unique(np.column_stack(matrix.nonzero()), axis=0),
    }


def plan_sparse(
    rows: int | None = None,
    cols: int | None = None,
    batch: int = 1,
    density: float | None = None,
    *,
    block: int = 1,
    pattern: str | os.PathLike[str] | ArrayLike | None = None,
    dynamic: bool = False,
    train: bool = False,
    **options: Unpack[DeviceOptions],
) -> SparsePlan:
    """Plans and profiles weights of `rows` by `cols` times a dense `cols` by `batch`, as `popsim sparse` does.

    The blocks that are present are a random `density` of all, or those where `pattern` is not zero. That is an array,
    a PyTorch tensor, a SciPy sparse matrix, or a file as `--pattern` takes. A `dynamic` layer is not run, so its cycles
    leave spills out.
    """
    if pattern is not None and (rows, cols, density) != (None, None, None):
        raise InvalidError("`pattern` takes the place of `rows`, `cols` and `density`")
    weights = {"rows": rows, "cols": cols, "density": density} if pattern is None else _describe(pattern)
    encoded = encode(options, DeviceOptions, **weights, batch=batch, block=block, dynamic=dynamic, train=train)
    plan, dense_cycles, profile = _native.plan_sparse(encoded)
    return SparsePlan(plan, dense_cycles, Profile(profile))
