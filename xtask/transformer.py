"""Transformer encoders with random weights, which take as long as trained ones."""

from pathlib import Path

import numpy as np
import onnx
from resnet import Network


class Encoder(Network):
    """Layers with their norms first, as in a vision transformer."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.width, self.tokens = width, tokens

    def shape(self, *sizes: int) -> str:
        name = f"weight{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(np.array(sizes, np.int64), name))
        return name

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        weights = self.weight(self.rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5)
        return self.add("Add", self.add("MatMul", x, weights), self.weight(self.rng.normal(0, 0.1, outputs)))

    def norm(self, x: str) -> str:
        scale, bias = (self.weight(self.rng.normal(mean, 0.1, self.width)) for mean in (1, 0))
        return self.add("LayerNormalization", x, scale, bias)

    def attention(self, x: str) -> str:
        width, heads = self.width, self.shape(0, self.tokens, self.width // 64, 64)
        query, key, value = (
            self.add("Transpose", self.add("Reshape", self.dense(x, width, width), heads), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = self.add("Mul", self.add("MatMul", query, key), self.weight(np.array(0.125)))
        mixed = self.add("Transpose", self.add("MatMul", self.add("Softmax", scores), value), perm=[0, 2, 1, 3])
        return self.dense(self.add("Reshape", mixed, self.shape(0, self.tokens, width)), width, width)

    def layer(self, x: str) -> str:
        x = self.add("Add", x, self.attention(self.norm(x)))
        hidden = self.add("Gelu", self.dense(self.norm(x), self.width, 4 * self.width))
        return self.add("Add", x, self.dense(hidden, 4 * self.width, self.width))


def write_encoder(path: Path, layers: int, width: int, tokens: int) -> None:
    """Its input is `x`, of the shape `[batch, tokens, width]`."""
    encoder, y = Encoder(width, tokens), "x"
    for _ in range(layers):
        y = encoder.layer(y)
    ends = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", tokens, width]) for name in ("x", y)
    ]
    graph = onnx.helper.make_graph(encoder.nodes, "encoder", ends[:1], ends[1:], encoder.weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=9), path)
