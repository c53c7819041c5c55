"""Profiles of one model over a grid of targets, dimensions and options."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from typing_extensions import Unpack

from . import _model, _native
from ._errors import InvalidError, PopsimError, nearest
from ._generator import Generation
from ._keywords import LengthOptions
from ._model import ModelLike
from ._options import SweepOptions, as_target, check_names, encode
from ._profile import Profile, Record, flat_cycles
from ._target import Target

Point = Mapping[str, Any]

_KINDS = ("compute", "exchange", "sync", "link", "remote", "waiting", "host")
_CYCLES = ("cycles", *(f"cycles_{kind}" for kind in _KINDS))
_FIGURES = ("device_seconds", "max_tile_bytes", "total_bytes", "remote_bytes", "tiles_used", "exchange_bytes", "flops")
_GENERATING = LengthOptions.__annotations__.keys()
_ANSWERS = ("time_to_first_token", "time_per_token", "tokens_per_second", "cache_bytes")


def _points(grid: Mapping[str, Any] | Iterable[Point]) -> list[Point]:
    if not isinstance(grid, Mapping):
        return [dict(point) for point in (grid.to_dict("records") if hasattr(grid, "to_dict") else grid)]
    axes = (
        [values] if isinstance(values, str | Mapping) or not isinstance(values, Iterable) else values
        for values in grid.values()
    )
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def _options_at(point: Point, fixed: Point, dimensions: set[str]) -> Point:
    """A key is one of the model's dimensions, else an option, else a figure of the target."""
    options, figures = dict(fixed), {}
    dims = {**(fixed.get("dims") or {}), **(point.get("dims") or {})}
    for key, value in point.items():
        if key in dimensions:
            dims[key] = value
        elif key in SweepOptions.__annotations__:
            options[key] = value
        elif key in Target.__annotations__:
            figures[key] = value
            if key == "tiles_per_ipu" and "tiles" not in point:
                options.pop("tiles", None)
        else:
            known = [*dimensions, *SweepOptions.__annotations__, *Target.__annotations__]
            raise InvalidError(f"`{key}` is no dimension, option or key of a target{nearest(key, known)}")
    return options | {"dims": dims, "target": as_target(options.get("target")).replace(**figures)}


def _label(target: Target) -> str:
    """Its name, unless that does not tell it from other edited targets."""
    is_unnamed = target.name in (target.base, f"custom {target.base}")
    return repr(target) if is_unnamed and target != Target(target.base) else target.name


def _failure(error: BaseException) -> Record:
    return {"fits": None, "error": str(error)} | dict.fromkeys(_CYCLES + _FIGURES)


def _figures(profile: Profile) -> Record:
    figures = vars(profile) | profile.memory
    record = (
        {"fits": profile.fits, "error": None} | flat_cycles(profile.cycles) | {key: figures[key] for key in _FIGURES}
    )
    return record if profile.sparse_speedup is None else record | {"sparse_speedup": profile.sparse_speedup}


def _measure(model: _native.Model | _native.TextModel, options: str) -> Record:
    try:
        if isinstance(model, _native.Model):
            return _figures(Profile(_native.profile(model, [], options)))
        request = json.dumps({"prompt_length": 1, **json.loads(options), "profile_only": True})
        found = Generation(*_native.Generator(model, options).run(request, []))
        return _figures(found.decode) | {key: getattr(found, key) for key in _ANSWERS}
    except PopsimError as error:
        return _failure(error)


def _load_and_measure(load: Callable[[ModelLike], Any], model: ModelLike, options: str) -> Record:
    return _measure(load(model), options)


def _on_threads(model: _native.Model | _native.TextModel, encoded: list[str], jobs: int | None) -> list[Record]:
    pool = ThreadPoolExecutor(jobs or os.cpu_count())
    try:
        return list(pool.map(_measure, itertools.repeat(model), encoded))
    finally:
        # After Ctrl-C, the points that have not begun never do.
        pool.shutdown(wait=False, cancel_futures=True)


def _on_ray(load: Callable[[ModelLike], Any], model: ModelLike, encoded: list[str], jobs: int | None) -> list[Record]:
    try:
        import ray
    except ImportError as error:
        raise ImportError("a sweep on Ray needs the extra: pip install 'popsim[ray]'") from error
    shared, measure = ray.put(model), ray.remote(_load_and_measure)
    records: dict[int, Record] = {}
    running: dict[Any, int] = {}
    waiting = enumerate(encoded)
    try:
        while len(records) < len(encoded):
            for number, options in itertools.islice(waiting, (jobs or len(encoded)) - len(running)):
                running[measure.remote(load, shared, options)] = number
            (done,), _ = ray.wait(list(running))
            number = running.pop(done)
            try:
                records[number] = ray.get(done)
            except ray.exceptions.RayError as error:
                records[number] = _failure(error)
    finally:
        for task in running:
            ray.cancel(task)
    return [records[number] for number in range(len(encoded))]


def sweep(
    model: ModelLike,
    grid: Mapping[str, Any] | Iterable[Point],
    *,
    backend: Literal["threads", "ray"] = "threads",
    jobs: int | None = None,
    example_inputs: object = None,
    **options: Unpack[SweepOptions],
) -> list[Record]:
    """Profiles each point of `grid`, and returns a flat record for each, in order.

    `grid` maps keys to their values, of which every combination is a point, or it lists the points. A key is one of
    the model's dimensions, an option, or a key of the target. `options` hold for every point.

    A record has its point's keys, `fits`, `error`, and the cycles and memory. Where a point fails, `error` says why and
    the rest is None. With sparse weights it also has `sparse_speedup`. `jobs` points run at once: by default one for
    each core, here or on the Ray cluster.

    With `prompt_length`, `max_new_tokens`, `context` or `prefill_chunk`, it profiles a `Generator`. The cycles are then one
    step's, and a record also has `time_to_first_token`, `time_per_token`, `tokens_per_second` and `cache_bytes`.
    """
    if backend not in ("threads", "ray"):
        raise InvalidError(f"`backend` is `{backend}`, but must be one of threads, ray")
    if jobs is not None and jobs < 1:
        raise InvalidError(f"`jobs` must be at least 1, not {jobs}")
    for key in options.keys() & (Target.__annotations__.keys() - SweepOptions.__annotations__.keys()):
        raise TypeError(f"`{key}` is a key of the target: put it in the grid, or give target=Target({key}=...)")
    check_names(options, SweepOptions)
    points = _points(grid)
    generates = any(key in _GENERATING for keys in (options, *points) for key in keys)
    trains = any(point.get("loss") is not None for point in (options, *points))
    model = _model.with_examples(model, example_inputs)
    load = _model.load_text if generates else _model.load
    loaded = _model.load_text(model) if generates else _model.load(model, trains=trains)
    dimensions = set()
    if isinstance(loaded, _native.Model):
        dimensions = {dim for given in _model.signature(loaded)[0] for dim in given.shape if isinstance(dim, str)}
    # Points run side by side, so each takes one thread unless there are few.
    at_once = min(jobs or len(points), len(points)) or 1
    fixed = {"threads": max(1, (os.cpu_count() or 1) // at_once) if backend == "threads" else 1, **options}

    encoded: dict[int, str] = {}
    records: dict[int, Record] = {}
    for number, point in enumerate(points):
        try:
            chosen = _options_at(point, fixed, dimensions)
            if isinstance(loaded, _native.Model):
                chosen = _model.with_frozen(chosen, model, loaded)
            encoded[number] = encode(chosen, SweepOptions)
        except (PopsimError, TypeError) as error:
            records[number] = _failure(error)
    if backend == "threads":
        measured = _on_threads(loaded, list(encoded.values()), jobs)
    else:
        # One file travels whole, since the cluster's machines need not see this one's. A language model has several.
        sent = loaded.to_bytes() if isinstance(loaded, _native.Model) else model
        measured = _on_ray(load, sent, list(encoded.values()), jobs)
    records.update(zip(encoded, measured, strict=True))
    answers = _ANSWERS if generates else ()
    return [
        {key: _label(value) if isinstance(value, Target) else value for key, value in point.items()}
        | records[number]
        | {key: records[number].get(key) for key in answers}
        for number, point in enumerate(points)
    ]
