"""Names the nodes and results of an exported module."""

import ast
import re
from collections.abc import Sequence
from typing import Any


def name_nodes(program: Any) -> None:
    """After the modules that they come from, as in `/layers.0/norm/layer_norm_2`, so that a profile has layers."""
    for node in program.model.graph.all_nodes():
        *modules, _operation = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")) or [""]
        # A number stays with the list that it is a position in.
        path = re.split(r"\.(?!\d)", modules[-1]) if any(modules) else []
        node.name = "/".join(["", *path, node.name.removeprefix("node_")])


def name_outputs(program: Any) -> None:
    """By the keys and positions that lead to them in what `forward` returns, or else `output`, `output_0` and so on."""
    from onnxscript import ir

    graph = program.model.graph
    sources = {value.name for value in [*graph.inputs, *graph.initializers.values()]}
    named: list[Any] = []
    for position, wanted in enumerate(_names(program.exported_program)):
        output = graph.outputs[position]
        if output.producer() is None or any(output is other for other in named):
            copy = ir.node("Identity", [output])
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = output.type, output.shape
            output = graph.outputs[position] = copy.outputs[0]
        output.name = _free(wanted, sources | {other.name for other in named}, "_output")
        named.append(output)
    _rename_clashes(graph, sources | {output.name for output in named})


def _rename_clashes(graph: Any, reserved: set[str]) -> None:
    """The exporter names a result after its operation, such as `mean`, even if a weight or an input has that name."""
    outputs = set(graph.outputs)
    inner = [value for node in graph.all_nodes() for value in node.outputs if value not in outputs]
    taken = reserved | {value.name for value in inner}
    for value in inner:
        if value.name in reserved:
            value.name = _free(value.name, taken, "_inner")
            taken.add(value.name)


def _free(name: str, taken: set[str], suffix: str) -> str:
    while name in taken:
        name += suffix
    return name


def _names(exported: Any) -> list[str]:
    # An output that is None has no place in the file.
    leaves = zip(_routes(exported.call_spec.out_spec), exported.graph_signature.user_outputs, strict=True)
    routes = [route for route, leaf in leaves if leaf is not None]
    if all(route and isinstance(route[0], str) for route in routes):
        return ["_".join(map(str, route)) for route in routes]
    return ["output"] if len(routes) == 1 else [f"output_{position}" for position in range(len(routes))]


def _routes(tree: Any) -> list[list[object]]:
    """The keys and positions that lead to each leaf."""
    if tree.is_leaf():
        return [[]]
    return [[key, *rest] for key, child in zip(_keys(tree), tree.children(), strict=True) for rest in _routes(child)]


def _keys(tree: Any) -> Sequence[object]:
    keys = getattr(tree.context, "_fields", tree.context)
    # A dataclass lists the fields that have values, and then the others.
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]
    are_names = isinstance(keys, list | tuple) and all(isinstance(key, str) for key in keys)
    return keys if are_names and len(keys) == tree.num_children else range(tree.num_children)
