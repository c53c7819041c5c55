"""Where a program's memory and cycles go."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from . import _model, _native
from ._errors import InvalidError
from ._keywords import TrainingOptions
from ._model import Feed, ModelLike
from ._target import Target

Record = dict[str, Any]

_MEMORY = ("tile_bytes", "max_tile_bytes", "max_tile_span", "total_bytes", "remote_bytes", "fullest_tile")


def flat_cycles(cycles: dict[str, int]) -> dict[str, int]:
    """The total as `cycles`, and its parts as `cycles_compute` and so on."""
    return {"cycles" if kind == "total" else f"cycles_{kind}": count for kind, count in cycles.items()}


def _sizes(sizes: Iterable[int]) -> NDArray[np.int64]:
    return np.array([min(size, 2**63 - 1) for size in sizes], np.int64)


def _record(row: Record) -> Record:
    return {"name": row["name"], **row, **flat_cycles(row["cycles"])}


class Profile:
    """The memory of a program and the cycles of one run. Jupyter shows it as the report.

    It comes from `popsim.profile`, from a session, or from `Profile.load`.
    """

    fits: bool
    """Whether every tile, and each IPU's Streaming Memory, has the room that it needs."""
    fit_is_close: bool
    """Whether the fullest tile is within popsim's known error of its limit, on either side."""
    cycles: dict[str, int]
    """`total`, and its parts `compute`, `exchange`, `sync`, `link` and `remote` along the critical path.

    `waiting`, which is that of the average IPU, and `host` stand apart.
    """
    device_seconds: float
    """The latency of one run."""
    host_seconds: float
    """What the host's transfers add to that, where I/O tiles do not hide them."""
    memory: dict[str, int]
    """`tile_bytes`, `max_tile_bytes`, `max_tile_span`, `total_bytes`, `remote_bytes` and `fullest_tile`."""
    tiles_used: int
    exchange_bytes: int
    flops: int
    peak_flops_per_second: float
    target: Target
    losses: list[float]
    evaluations: list[Record]
    """For each evaluation, the `step` that it followed, the `loss` and the `accuracy`."""
    notes: list[str]
    """What had to be assumed."""

    def __init__(self, text: str) -> None:
        self._text, self._data = text, json.loads(text)
        for key in (
            "fits",
            "fit_is_close",
            "cycles",
            "device_seconds",
            "host_seconds",
            "tiles_used",
            "exchange_bytes",
            "flops",
            "peak_flops_per_second",
            "losses",
            "evaluations",
            "notes",
        ):
            setattr(self, key, self._data[key])
        self.memory = {key: self._data["memory"][key] for key in _MEMORY}
        self.target = Target._of(self._data["target"])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        """Reads a file that `save` or the command's `--profile` wrote."""
        return cls(_native.read_profile(Path(path).read_text(encoding="utf-8", errors="replace")))

    @property
    def tiles(self) -> dict[str, NDArray[np.int64]]:
        """Each tile's bytes: `total`, `always_live`, `temporaries`, `code`, `exchange_code`, `vertex_state`, `stack`."""
        tiles = self._data["memory"]["tiles"]
        return {part: _sizes(tile[part] for tile in tiles) for part in tiles[0]}

    @property
    def tile_used(self) -> NDArray[np.int64]:
        """The most that each tile has in use at one time: its total without the gaps."""
        return _sizes(self._data["memory"]["tile_used"])

    @property
    def tile_spans(self) -> NDArray[np.int64]:
        """How far into each tile its contents reach."""
        return _sizes(self._data["memory"]["tile_spans"])

    @property
    def ops(self) -> list[Record]:
        """A flat record for each ONNX node, as `pandas.DataFrame` takes them."""
        return [
            {key: value for key, value in _record(op).items() if key != "plans"} | {"plan": "; ".join(op["plans"])}
            for op in self._data["ops"]
        ]

    @property
    def sparse_layers(self) -> list[Record]:
        """With `sparse_weights`, a record for each product and attention: its `density`, `block`, `choice` and `gain`."""
        return [dict(layer) for layer in (self._data["sparsity"] or {}).get("layers", [])]

    @property
    def sparse_speedup(self) -> float | None:
        """With `sparse_weights`, the cycles of the same model with every layer dense, over its own."""
        sparsity, own = self._data["sparsity"], self.cycles["total"]
        return None if sparsity is None else (sparsity["dense_cycles"] or own or 1) / (own or 1)

    @property
    def steps(self) -> list[Record]:
        """A flat record for each step. Its `op` is a position in `ops`."""
        return [_record(step) for step in self._data["steps"]]

    def tensors(self, tile: int | None = None) -> list[Record]:
        """What takes data memory on one tile, or on all: its `name`, its `bytes`, and whether it is `always_live`."""
        memory = self._data["memory"]
        if tile is not None and not 0 <= tile < len(memory["tiles"]):
            raise InvalidError(f"tile {tile}: does not exist: the target has {len(memory['tiles'])} tiles")

        def size(tensor: Record) -> int:
            if tile is None:
                return int(tensor["bytes"])
            runs = memory["spreads"][tensor["spread"]]
            return sum(each for offset, count, each in runs if 0 <= tile - tensor["first_tile"] - offset < count)

        sized = ((tensor, size(tensor)) for tensor in memory["tensors"])
        return [
            {"name": tensor["name"], "bytes": held, "always_live": tensor["live"] is None}
            for tensor, held in sized
            if held
        ]

    def to_dict(self) -> Record:
        """Everything, as it is in the JSON file."""
        return dict(json.loads(self._text))

    def compare(self, against: Profile) -> str:
        """The main figures beside another profile's, as text."""
        return _native.comparison(self._text, _text_of(against))

    def to_html(self, against: Profile | None = None) -> str:
        """The report."""
        return _native.html(self._text, None if against is None else _text_of(against))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON file."""
        _native.write_text(os.fspath(path), self._text)

    def save_report(self, path: str | os.PathLike[str], against: Profile | None = None) -> None:
        """Writes the report, as one HTML file."""
        _native.write_text(os.fspath(path), self.to_html(against))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline for Perfetto."""
        _native.write_text(os.fspath(path), _native.trace(self._text))

    def __str__(self) -> str:
        return _native.summary(self._text)

    def __repr__(self) -> str:
        return f"<Profile: fits={self.fits}, cycles={self.cycles['total']}, max_tile_bytes={self.memory['max_tile_bytes']}>"

    def _repr_html_(self) -> str:
        return framed(self.to_html())


def framed(page: str) -> str:
    """A frame keeps the page's styles and names apart from the notebook's."""
    frame = 'title="popsim report" sandbox="allow-scripts" style="width:100%;height:800px;border:0"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def _text_of(other: object) -> str:
    if not isinstance(other, Profile):
        raise TypeError(f"`against` must be a Profile, such as Profile.load gives, not {type(other).__name__}")
    return other._text


def profile(
    model: ModelLike, *, inputs: Feed | None = None, example_inputs: object = None, **options: Unpack[TrainingOptions]
) -> Profile:
    """Compiles only: does the model fit, and how many cycles does it take? One that does not fit has a profile too.

    `dims` or `shapes` bind what the model leaves open. `inputs` is needed only where an input's values decide a shape.
    With a `loss`, it is the profile of a training step.
    """
    loaded, encoded = _model.prepare(model, example_inputs, options, TrainingOptions)
    return Profile(_native.profile(loaded, _model.given(inputs or {}), encoded))
