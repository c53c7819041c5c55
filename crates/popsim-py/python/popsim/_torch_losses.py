"""Label smoothing, which PyTorch's exporter would drop."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


class SpeltOutSmoothing(torch.overrides.TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """While it is entered, a smoothed cross-entropy is made of operations that are exported rightly."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.cross_entropy:
            return func(*args, **kwargs or {})
        call = inspect.signature(func).bind(*args, **kwargs or {})
        call.apply_defaults()
        return _smoothed(call.arguments) if call.arguments["label_smoothing"] else func(**call.arguments)


def _smoothed(arguments: dict[str, Any]) -> Any:
    logits, labels, weights, share = (arguments[name] for name in ("input", "target", "weight", "label_smoothing"))
    axis = min(1, logits.ndim - 1)
    classes = logits.shape[axis]

    def loss(target: Any, **changes: Any) -> Any:
        return functional.cross_entropy(**arguments | {"target": target, "label_smoothing": 0.0} | changes)

    if labels.is_floating_point():
        return loss((1 - share) * labels + share / classes)
    counts = labels != arguments["ignore_index"]
    weights = logits.new_ones(classes) if weights is None else weights
    uniform = -(logits.log_softmax(axis).movedim(axis, -1) * weights).mean(-1).where(counts, 0.0)
    if arguments["reduction"] != "none":
        uniform = uniform.sum()
    if arguments["reduction"] == "mean":
        uniform = uniform / (weights[labels * counts] * counts).sum()
    return (1 - share) * loss(labels) + share * uniform
