"""Small ONNX models for the tests."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT


def model(nodes, inputs, outputs, weights=None):
    ends = [[helper.make_tensor_value_info(*end) for end in side] for side in (inputs, outputs)]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", *ends, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mlp(sizes=(32, 64, 8), names=("first", "relu", "second"), weight="w", leading=("batch",)):
    rng = np.random.default_rng(0)
    weights = {f"{weight}{n}": rng.standard_normal(sizes[n : n + 2], np.float32) / 8 for n in range(2)}
    nodes = [
        helper.make_node("MatMul", ["x", f"{weight}0"], ["product"], names[0]),
        helper.make_node("Relu", ["product"], ["hidden"], names[1]),
        helper.make_node("MatMul", ["hidden", f"{weight}1"], ["y"], names[2]),
    ]
    outputs = [("y", FLOAT, [*leading, sizes[2]]), ("hidden", FLOAT, [*leading, sizes[1]])]
    return model(nodes, [("x", FLOAT, [*leading, sizes[0]])], outputs, weights)


def counter():
    """Adds one to `x`, `trips` times."""
    ends = [("more", TensorProto.BOOL, []), ("sum", FLOAT, [])]
    body = model(
        [
            helper.make_node("Identity", ["more"], ["more_after"]),
            helper.make_node("Add", ["sum", "one"], ["sum_after"]),
        ],
        [("trip", TensorProto.INT64, []), *ends],
        [(f"{name}_after", *rest) for name, *rest in ends],
    )
    loop = helper.make_node("Loop", ["trips", "", "x"], ["y"], body=body.graph)
    return model(
        [loop], [("trips", TensorProto.INT64, []), ("x", FLOAT, [])], [("y", FLOAT, [])], {"one": np.float32(1)}
    )
