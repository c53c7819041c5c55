"""Times popsim and onnxruntime in alternating rounds. Started by `cargo xtask bench`."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from peak_memory import peak_memory
from resnet import write_resnet18

Arrays = dict[str, NDArray[Any]]
RUNS_PER_ROUND = 7


@dataclass
class Workload:
    name: str
    model: Path
    inputs: Arrays


@dataclass
class Round:
    prepare_s: float
    run_s: float
    outputs: Arrays
    peak_bytes: int = 0


def minilm(batch: int) -> Workload:
    model = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, 128))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return Workload(f"MiniLM {batch}x128", model, inputs)


def resnet18(folder: Path) -> Workload:
    path = folder / "resnet18.onnx"
    write_resnet18(path)
    return Workload("ResNet-18", path, {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)})


def square_matmul(side: int, folder: Path) -> Workload:
    a, b = np.random.default_rng(0).standard_normal((2, side, side), dtype=np.float32)
    ends = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, a.shape) for name in "ac"]
    node = onnx.helper.make_node("MatMul", ["a", "b"], ["c"])
    graph = onnx.helper.make_graph([node], "matmul", ends[:1], ends[1:], [onnx.numpy_helper.from_array(b, "b")])
    path = folder / f"matmul{side}.onnx"
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)
    return Workload(f"matmul {side}^3", path, {"a": a})


def time_onnxruntime(workload: Workload, threads: int) -> Round:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(workload.model, options)
    prepare_s = time.perf_counter() - start
    times = []
    for _ in range(RUNS_PER_ROUND):
        start = time.perf_counter()
        results = session.run(None, workload.inputs)
        times.append(time.perf_counter() - start)
    return Round(prepare_s, median(times), dict(zip((output.name for output in session.get_outputs()), results)))


def time_popsim(workload: Workload, threads: int, popsim: Path, folder: Path) -> Round:
    inputs, outputs = folder / "inputs.npz", folder / "outputs.npz"
    np.savez(inputs, allow_pickle=False, **workload.inputs)
    flags = ["--inputs", inputs, "--out", outputs, "--threads", threads, "--repeat", RUNS_PER_ROUND, "--json"]
    output, peak_bytes = peak_memory([str(word) for word in [popsim, "run", workload.model, *flags]])
    wall = json.loads(output)["wall"]
    return Round(wall["load_s"] + wall["compile_s"], median(wall["run_s"]), dict(np.load(outputs)), peak_bytes)


def compare(workload: Workload, threads: int, rounds: int, popsim: Path, folder: Path) -> list[str]:
    pairs = [(time_popsim(workload, threads, popsim, folder), time_onnxruntime(workload, threads)) for _ in range(rounds)]
    for name, expected in pairs[0][1].outputs.items():
        np.testing.assert_allclose(pairs[0][0].outputs[name], expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())
    return [
        workload.name,
        f"{median(ours.run_s for ours, _ in pairs) * 1e3:.0f} ms",
        f"{median(theirs.run_s for _, theirs in pairs) * 1e3:.0f} ms",
        f"{median(ours.run_s / theirs.run_s for ours, theirs in pairs):.2f}x",
        f"{median(ours.prepare_s for ours, _ in pairs):.2f} s",
        f"{median(ours.prepare_s / theirs.prepare_s for ours, theirs in pairs):.1f}x",
        f"{max(ours.peak_bytes for ours, _ in pairs) / 1e6:.0f} MB",
    ]


def main() -> None:
    popsim, folder, threads, rounds = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
    folder.mkdir(parents=True, exist_ok=True)
    print(f"onnxruntime {onnxruntime.__version__}, {threads} threads on {os.cpu_count()} cores, median of {rounds} rounds")
    row = "{:<16}{:>10}{:>14}{:>8}{:>18}{:>8}{:>14}"
    print(row.format("workload", "popsim", "onnxruntime", "ratio", "load + compile", "ratio", "peak memory"))
    for workload in [minilm(1), minilm(8), resnet18(folder), square_matmul(2048, folder)]:
        print(row.format(*compare(workload, threads, rounds, popsim, folder)), flush=True)


if __name__ == "__main__":
    main()
