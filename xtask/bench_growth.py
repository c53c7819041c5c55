"""How time and memory grow with a model's size and its replicas. Started by `cargo xtask bench`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from peak_memory import peak_memory
from transformer import write_encoder

ROUNDS = 3


def vector(name: str, *leading: int) -> Any:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [*leading, 4])


def side_by_side(count: int) -> Any:
    nodes = [helper.make_node("Neg", [f"x{n}"], [f"y{n}"]) for n in range(count)]
    inputs, outputs = ([vector(f"{side}{n}") for n in range(count)] for side in "xy")
    return helper.make_graph(nodes, "wide", inputs, outputs)


def joined(count: int) -> Any:
    names = [f"x{n}" for n in range(count)]
    node = helper.make_node("Concat", names, ["y"], axis=0)
    return helper.make_graph([node], "joined", [vector(name, 1) for name in names], [vector("y", count)])


def chain(count: int) -> Any:
    nodes = [helper.make_node(["Tanh", "Softmax"][n % 2], [f"x{n}"], [f"x{n + 1}"]) for n in range(count)]
    return helper.make_graph(nodes, "chain", [vector("x0")], [vector(f"x{count}")])


def stacking_scan(trips: int) -> Any:
    steps = [helper.make_node("Add", ["sum", "item"], ["next"]), helper.make_node("Identity", ["next"], ["out"])]
    body = helper.make_graph(steps, "body", [vector("sum"), vector("item")], [vector("next"), vector("out")])
    scan = helper.make_node("Scan", ["start", "x"], ["last", "y"], body=body, num_scan_inputs=1)
    return helper.make_graph([scan], "scan", [vector("start"), vector("x", trips)], [vector("y", trips)])


def measure(popsim: str, *words: object) -> tuple[float, int]:
    """The seconds that the command reports for loading, compiling and running, and its peak memory."""
    output, peak_bytes = peak_memory([popsim, *map(str, words), "--json"])
    wall = json.loads(output)["wall"]
    return wall["load_s"] + wall["compile_s"] + sum(wall.get("run_s", [])), peak_bytes


def report(name: str, small: Callable[[], tuple[float, int]], large: Callable[[], tuple[float, int]]) -> None:
    rounds = [(small(), large()) for _ in range(ROUNDS)]
    time, memory = (median(after[what] / before[what] for before, after in rounds) for what in (0, 1))
    print(f"{name:<52}{time:>8.2f}x the time{memory:>8.2f}x the memory", flush=True)


def main() -> None:
    popsim, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)

    def run_of(build: Callable[[int], Any], size: int) -> Callable[[], tuple[float, int]]:
        graph, path = build(size), folder / f"{build.__name__}{size}.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        shapes = {end.name: [dim.dim_value for dim in end.type.tensor_type.shape.dim] for end in graph.input}
        arrays: dict[str, Any] = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        np.savez(path.with_suffix(".npz"), **arrays)
        return lambda: measure(popsim, "run", path, "--inputs", path.with_suffix(".npz"))

    for name, build, size in [
        ("ten times the inputs, nodes and outputs", side_by_side, 1000),
        ("ten times the inputs of one node", joined, 1000),
        ("ten times the nodes in a row", chain, 1000),
        ("ten times the trips of a stacking Scan", stacking_scan, 10_000),
    ]:
        report(name, run_of(build, size), run_of(build, 10 * size))

    encoder = folder / "replicated.onnx"
    write_encoder(encoder, 12, width=256, tokens=128)

    def training_on(replicas: int) -> Callable[[], tuple[float, int]]:
        flags = ["--loss", "mse", "--replicas", replicas, "--batch-size", replicas]
        return lambda: measure(popsim, "profile", encoder, *flags)

    report("compiling a training step for 16 replicas, over 2", training_on(2), training_on(16))


if __name__ == "__main__":
    main()
