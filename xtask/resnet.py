"""ResNet-18 with random weights, which take as long as trained ones."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray


class Network:
    """Nodes and initializers, named in order of appearance."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []
        self.rng = np.random.default_rng(0)

    def weight(self, values: NDArray[Any]) -> str:
        name = f"weight{len(self.weights)}"
        self.weights.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def normed_conv(self, x: str, channels: tuple[int, int], side: int, stride: int) -> str:
        kernel = self.rng.normal(0, (channels[0] * side * side) ** -0.5, (channels[1], channels[0], side, side))
        y = self.add("Conv", x, self.weight(kernel), strides=[stride] * 2, pads=[side // 2] * 4)
        lists = [self.weight(self.rng.uniform(centre - 0.1, centre + 0.1, channels[1])) for centre in (1, 0, 0, 1)]
        return self.add("BatchNormalization", y, *lists)


def write_resnet18(path: Path) -> None:
    net = Network()
    x = net.add("Relu", net.normed_conv("image", (3, 64), 7, 2))
    x, width = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for wider in [64, 64, 128, 128, 256, 256, 512, 512]:
        stride = wider // width
        inner = net.add("Relu", net.normed_conv(x, (width, wider), 3, stride))
        shortcut = x if stride == 1 else net.normed_conv(x, (width, wider), 1, stride)
        x, width = net.add("Relu", net.add("Add", net.normed_conv(inner, (wider, wider), 3, 1), shortcut)), wider
    features = net.add("Flatten", net.add("GlobalAveragePool", x))
    head = [net.weight(net.rng.normal(0, 0.05, shape)) for shape in [(1000, width), (1000,)]]
    logits = net.add("Gemm", features, *head, transB=1)
    ends = [("image", [1, 3, 224, 224]), (logits, [1, 1000])]
    infos = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in ends]
    graph = onnx.helper.make_graph(net.nodes, "resnet18", infos[:1], infos[1:], net.weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)
