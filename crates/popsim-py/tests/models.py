"""Small ONNX models for the tests."""

import numpy as np
import popsim
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT
MICROSOFT = "com.microsoft"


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


def one_node(op, inputs, outputs=1, fed=1, domain="", opset=21, **attributes):
    """The model and its feed. The first `fed` inputs are fed, and the rest are initializers. None leaves one out."""
    names = ["" if array is None else f"in{position}" for position, array in enumerate(inputs)]
    given = [(name, np.asarray(array)) for name, array in zip(names, inputs, strict=True) if name]
    feed = dict(given[:fed])
    results = [f"out{position}" for position in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in given[fed:]],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(domain or MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feed


def simulated(model, feed, **options):
    fast, strict = (
        popsim.InferenceSession(model, tiles=24, executor=executor, **options).run(None, feed)
        for executor in ("fast", "strict")
    )
    for one, other in zip(fast, strict, strict=True):
        assert one.tobytes() == other.tobytes()
    return fast
