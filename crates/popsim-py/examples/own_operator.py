"""Trains a model that has an operator of its own, whose vertices are Python's. It needs the `onnx` package."""

from typing import Any

import numpy as np
import popsim
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper
from popsim import poplar
from popsim.poplar import Cx, Graph, Tensor

Floats = NDArray[np.float32]


class Wave(poplar.Codelet):
    x = poplar.Input(np.float32)
    y = poplar.Output(np.float32)

    def __init__(self, frequency: float) -> None:
        self.frequency = frequency

    def compute(self, x: Floats, y: Floats) -> None:
        y[:] = x + np.sin(self.frequency * x) ** 2

    def estimate(self, graph: Graph, x: Tensor, y: Tensor) -> int:
        return 20 + graph.worker_cycles(x.size, slots=30)


@popsim.register_operator("com.example", "Snake")
class Snake(popsim.Operator):
    """The activation x + sin²(frequency × x)."""

    batched_inputs = (0,)

    def __init__(self, frequency: float = 1.0) -> None:
        self.frequency = frequency

    def infer(self, x: popsim.TensorType) -> popsim.TensorType:
        return x

    def lower(self, cx: Cx, x: Tensor) -> Tensor:
        y = cx.graph.add_variable_like(x)
        cx.elementwise(Wave(self.frequency), x=x, y=y)
        return y

    def lower_gradient(self, cx: Cx, operands: popsim.GradientOperands) -> Tensor:
        def slope(x: poplar.Expr, gradient: poplar.Expr) -> poplar.Expr:
            return gradient * (1 + self.frequency * (2 * self.frequency * x).sin())

        return poplar.popops.map(cx, slope, *operands.inputs, *operands.output_gradients)


def model(width: int = 32) -> ModelProto:
    rng = np.random.default_rng(0)
    weights: dict[str, Any] = {"w0": rng.normal(size=(1, width)), "w1": rng.normal(size=(width, 1)) / width}
    nodes = [
        helper.make_node("MatMul", ["x", "w0"], ["product"], "first"),
        helper.make_node("Snake", ["product"], ["hidden"], "snake", domain="com.example", frequency=1.5),
        helper.make_node("MatMul", ["hidden", "w1"], ["y"], "second"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1]) for name in "xy")
    stored = [numpy_helper.from_array(values.astype(np.float32), name) for name, values in weights.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.example", 1)]
    return helper.make_model(helper.make_graph(nodes, "snake", [x], [y], stored), opset_imports=opsets)


def main() -> list[float]:
    x = np.linspace(-3, 3, 64, dtype=np.float32)[:, None]
    session = popsim.TrainingSession(model(), loss="mse", optimizer="adam", lr=0.02, tiles=16)
    for _ in range(200):
        session.step({"x": x, "labels": np.sin(2 * x) ** 2})
    print(f"The loss went from {session.losses[0]:.4f} to {session.losses[-1]:.4f}.")
    for op in session.profile().ops:
        if op["kind"] == "com.example.Snake":
            print(f"{op['name']} takes {op['cycles']} cycles.")
    return session.losses


if __name__ == "__main__":
    main()
