"""Finds what a module does in training, and its export would not."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._errors import InvalidError


class Omissions(torch.overrides.TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """It watches the module while that is traced."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module = module
        self._suspects: set[str] = set()
        """What may make gradients other than those of the operations in `forward`."""

    def __enter__(self) -> Any:
        self._hook = self._module.register_forward_hook(self._look_at_gradients)
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        self._hook.remove()
        super().__exit__(*details)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            self._suspects.add("a hook on a tensor")
        return func(*args, **kwargs or {})

    def _look_at_gradients(self, module: Any, inputs: Any, outputs: Any) -> None:
        pending = [output.grad_fn for output in tree_leaves(outputs) if isinstance(output, torch.Tensor)]
        seen = {None}
        while pending:
            if (step := pending.pop()) in seen:
                continue
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if isinstance(step, torch.autograd.function.BackwardCFunction):
                self._suspects.add(f"`{step.name().removesuffix('Backward')}.backward`")
            elif getattr(step, "_saved_scale_grad_by_freq", False):
                self._suspects.add("`scale_grad_by_freq`")

    def refuse(self, exported: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises an error if training the `exported` program would not be training the module."""
        for name in _changed_in_place(exported):
            raise InvalidError(
                f"`forward` changes `{name}` in place, which popsim follows only for a batch norm's statistics. "
                "Put that layer in eval() mode, or have it keep no such state"
            )
        if any(parameter._backward_hooks for parameter in self._module.parameters()):
            self._suspects.add("a hook on a parameter")
        if self._suspects and not self._has_same_gradients(exported, args, kwargs):
            raise InvalidError(
                f"the module's gradients are changed by {' or '.join(sorted(self._suspects))}, which no export keeps. "
                "Spell it out in `forward` with detach(), as in x + (x.sign() - x).detach()"
            )

    def _has_same_gradients(self, exported: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """On the example. Many a `backward` only saves memory, and many a hook only looks."""
        if "`scale_grad_by_freq`" in self._suspects:
            return False
        own = _gradients(self._module, args, kwargs, keeps_hooks=True)
        others = _gradients(exported.module(), args, kwargs, keeps_hooks=False)
        largest = max((gradient.norm() for gradient in own.values()), default=0.0)
        differences = {name: (gradient - others.get(name, 0.0)).norm() for name, gradient in own.items()}
        return own.keys() == others.keys() and all(
            difference <= 1e-3 * own[name].norm() + 1e-6 * largest for name, difference in differences.items()
        )


def _gradients(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, keeps_hooks: bool) -> dict[str, Any]:
    """Those of a random mixture of the outputs, on copies that leave the module and the random numbers as they are."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    copies = {
        parameter: parameter.detach().clone().requires_grad_(parameter.requires_grad)
        for parameter in parameters.values()
    }
    for parameter, copy in copies.items() if keeps_hooks else ():
        for hook in (parameter._backward_hooks or {}).values():
            copy.register_hook(hook)
    state = {name: copies[parameter] for name, parameter in parameters.items()}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        inputs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        outputs = tree_leaves(torch.func.functional_call(module, state | buffers, *inputs))
        torch.manual_seed(1)
        learned = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
        if learned:
            torch.autograd.backward(learned, [torch.randn(output.shape).to(output) for output in learned])
    return {name: copy.grad.float() for name, copy in state.items() if copy.grad is not None and copy.grad.any()}


def _changed_in_place(exported: Any) -> Iterator[str]:
    signature = exported.graph_signature
    nodes = {node.name: node for node in exported.graph.nodes}
    for result, name in {**signature.buffers_to_mutate, **signature.parameters_to_mutate}.items():
        is_of_a_batch_norm = any(
            "batch_norm" in str(source.target) and source.op != "placeholder"
            for source in nodes[result].all_input_nodes
        )
        if not is_of_a_batch_norm and not name.endswith("num_batches_tracked"):
            yield name
    # The signature does not know that this one does.
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.instance_norm.default):
        running_mean, uses_own_statistics = node.args[3], node.args[5]
        if running_mean is not None and uses_own_statistics:
            yield signature.inputs_to_buffers.get(running_mean.name, running_mean.name)
