"""Label smoothing, which PyTorch's exporter would drop, and probabilities as labels, which it would take for classes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


class SpeltOutCrossEntropy(torch.overrides.TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """While it is entered, such a cross-entropy is made of operations that are exported rightly."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.cross_entropy:
            return func(*args, **kwargs or {})
        call = inspect.signature(func).bind(*args, **kwargs or {})
        call.apply_defaults()
        arguments = call.arguments
        if arguments["target"].is_floating_point():
            return _of_probabilities(arguments)
        return _smoothed(arguments) if arguments["label_smoothing"] else func(**arguments)


def _weighted_surprises(arguments: dict[str, Any]) -> Any:
    """The loss that each class would give, along the last axis."""
    surprises = -_classes_last(arguments["input"]).log_softmax(-1)
    return surprises if arguments["weight"] is None else surprises * arguments["weight"]


def _classes_last(values: Any) -> Any:
    return values.movedim(min(1, values.ndim - 1), -1)


def _of_probabilities(arguments: dict[str, Any]) -> Any:
    share, labels = arguments["label_smoothing"], _classes_last(arguments["target"])
    smoothed = (1 - share) * labels + share / labels.shape[-1]
    losses = (smoothed * _weighted_surprises(arguments)).sum(-1)
    return losses if arguments["reduction"] == "none" else getattr(losses, arguments["reduction"])()


def _smoothed(arguments: dict[str, Any]) -> Any:
    labels, weights, share = (arguments[name] for name in ("target", "weight", "label_smoothing"))
    counts = labels != arguments["ignore_index"]
    uniform = _weighted_surprises(arguments).mean(-1).where(counts, 0.0)
    if arguments["reduction"] != "none":
        uniform = uniform.sum()
    if arguments["reduction"] == "mean":
        uniform = uniform / (counts if weights is None else weights[labels * counts] * counts).sum()
    plain = functional.cross_entropy(**arguments | {"label_smoothing": 0.0})
    return (1 - share) * plain + share * uniform
