"""The machine that is simulated."""

from __future__ import annotations

import copy
import json
import numbers
import os
from typing import Any

from . import _native
from ._errors import InvalidError, nearest


class Target:
    """A machine, each of whose figures can be edited. They are the keys of a target file.

    `Target("bow", ipus=4)` starts from a built-in target (ipu1, ipu2, bow or ipu21) or from a file, and changes some.
    """

    name: str
    base: str
    ipus: int
    tiles_per_ipu: int
    tile_bytes: int
    plain_bytes: int
    memory_element_bytes: int
    io_tiles: int
    clock_mhz: float
    workers: int
    vector_bytes: int
    amp_units: int
    amp_units_mixed: int
    amp_units_fp8: int
    launch_cycles: int
    sync_cycles: int
    exchange_latency_cycles: int
    exchange_near_cycles: int
    exchange_pair_speedup: float
    exchange_bytes_per_cycle: float
    copy_call_cycles: int
    copy_bytes_per_cycle: float
    copy_run_cycles: int
    copy_ragged_run_cycles: int
    reduce_bytes_per_cycle: float
    ipus_per_card: int
    link_latency_ns: float
    link_hop_ns: float
    link_packet_bytes: int
    link_gigabytes_per_second: float
    card_gigabytes_per_second: float
    host_latency_ns: float
    host_gigabytes_per_second: float
    remote_capacity_bytes: int
    remote_latency_ns: float
    remote_gigabytes_per_second: float
    stack_bytes: int
    control_code_bytes: int

    def __init__(self, source: str | os.PathLike[str] = "ipu2", /, **changes: str | float) -> None:
        if "base" in changes and source != "ipu2":
            raise InvalidError(f"target: cannot start from both {os.fspath(source)} and a `base`")
        vars(self).update(json.loads(_native.load_target(str(changes.pop("base", os.fspath(source))))))
        self._change(changes)

    @classmethod
    def from_toml(cls, text: str) -> Target:
        """Reads the text of a target file."""
        return cls._of(json.loads(_native.target_from_toml(text)))

    @classmethod
    def _of(cls, keys: dict[str, Any]) -> Target:
        target = cls.__new__(cls)
        vars(target).update(keys)
        return target

    def to_toml(self) -> str:
        """The text of a target file, which the command's `--target` takes too."""
        return _native.target_to_toml(json.dumps(self.to_dict()))

    def to_dict(self) -> dict[str, Any]:
        """Every key."""
        return dict(vars(self))

    def replace(self, **changes: str | float) -> Target:
        """A copy with some figures changed."""
        target = copy.copy(self)
        target._change(changes)
        return target

    def _change(self, changes: dict[str, str | float]) -> None:
        for key, value in changes.items():
            setattr(self, key, value)

    def __setattr__(self, key: str, value: Any) -> None:
        """Checks the type now. The range is checked when the target is used."""
        if key not in vars(self):
            raise AttributeError(f"a target has no key `{key}`{nearest(key, vars(self))}")
        if key == "base" and value != self.base:
            raise InvalidError(f"target: `base` cannot be changed; start from Target({value!r}) instead")
        kind = type(vars(self)[key])
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) < 2**63
        if not (
            isinstance(value, str) if kind is str else is_number and value >= 0 and (kind is float or value % 1 == 0)
        ):
            wanted = {str: "text", float: "a number that is not negative", int: "a whole number that is not negative"}[
                kind
            ]
            raise InvalidError(f"target: `{key}` must be {wanted}, not {value!r}")
        keeps_name = key in ("name", "base", "ipus", "tiles_per_ipu", "io_tiles")
        if not keeps_name and self.name == self.base and value != vars(self)[key]:
            vars(self)["name"] = f"custom {self.base}"
        vars(self)[key] = kind(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and vars(self) == vars(other)

    def __repr__(self) -> str:
        base = json.loads(_native.load_target(self.base)) | {"name": f"custom {self.base}"}
        changes = (f", {key}={value!r}" for key, value in vars(self).items() if value not in (base[key], self.base))
        return f"Target({self.base!r}{''.join(changes)})"
