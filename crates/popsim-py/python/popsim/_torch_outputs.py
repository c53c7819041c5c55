"""Names the outputs of an exported module."""

from typing import Any


def name_outputs(program: Any) -> None:
    """By the keys and positions that lead to them in what `forward` returns, or else `output`, `output_0` and so on."""
    from onnxscript import ir

    graph = program.model.graph
    sources = {value.name for value in [*graph.inputs, *graph.initializers.values()]}
    inner = {value.name: value for node in graph for value in node.outputs}
    names = _names(program.exported_program)
    named: list[Any] = []
    for position, wanted in enumerate(names):
        output = graph.outputs[position]
        if output.producer() is None or any(output is other for other in named):
            copy = ir.node("Identity", [output])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = output.type, output.shape
            output = graph.outputs[position] = copy.outputs[0]
        name = _free(wanted, sources | {other.name for other in named}, "_output")
        if name in inner and inner[name] is not output and inner[name].name == name:
            inner[name].name = _free(name, sources | set(inner) | set(names), "_inner")
        output.name = name
        named.append(output)


def _free(name: str, taken: set[str], suffix: str) -> str:
    while name in taken:
        name += suffix
    return name


def _names(exported: Any) -> list[str]:
    from torch.utils import _pytree

    # An output that is None has no place in the file.
    leaves = list(exported.graph_signature.user_outputs)
    paths, _ = _pytree.tree_flatten_with_path(exported.call_spec.out_spec.unflatten(range(len(leaves))))
    routes = [[_label(key) for key in path] for path, leaf in paths if leaves[leaf] is not None]
    if all(route and isinstance(route[0], str) for route in routes):
        return ["_".join(map(str, route)) for route in routes]
    return ["output"] if len(routes) == 1 else [f"output_{position}" for position in range(len(routes))]


def _label(key: Any) -> object:
    """A dict's key, a field's name or a position."""
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
