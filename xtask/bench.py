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
from transformer import write_encoder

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
    return Workload(
        "ResNet-18", path, {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    )


def encoder(name: str, folder: Path, layers: int, shape: tuple[int, int, int]) -> Workload:
    path = folder / f"encoder{layers}x{shape[2]}.onnx"
    write_encoder(path, layers, width=shape[2], tokens=shape[1])
    return Workload(name, path, {"x": np.random.default_rng(0).standard_normal(shape, np.float32)})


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


@dataclass
class Bench:
    popsim: Path
    folder: Path
    threads: int
    rounds: int

    def time(self, workload: Workload, *flags: object, threads: int | None = None, runs: int = RUNS_PER_ROUND) -> Round:
        """Times `popsim run`, or with `--loss` among the flags, `popsim train`."""
        inputs, outputs, trains = self.folder / "inputs.npz", self.folder / "outputs.npz", "--loss" in flags
        np.savez(inputs, allow_pickle=False, **workload.inputs)
        job = (
            ["train", "--data", inputs, "--steps"]
            if trains
            else ["run", "--inputs", inputs, "--out", outputs, "--repeat"]
        )
        command = [self.popsim, *job, runs, workload.model, "--threads", threads or self.threads, "--json", *flags]
        output, peak_bytes = peak_memory([str(word) for word in command])
        wall, results = json.loads(output)["wall"], {} if trains else dict(np.load(outputs))
        return Round(wall["load_s"] + wall["compile_s"], median(wall["run_s"]), results, peak_bytes)

    def compare(self, workload: Workload) -> list[str]:
        rounds = [
            (self.time(workload), time_onnxruntime(workload, self.threads), self.time(workload, "--half"))
            for _ in range(self.rounds)
        ]
        for name, expected in rounds[0][1].outputs.items():
            np.testing.assert_allclose(
                rounds[0][0].outputs[name], expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max()
            )
        return [
            workload.name,
            f"{median(ours.run_s for ours, _, _ in rounds) * 1e3:.0f} ms",
            f"{median(theirs.run_s for _, theirs, _ in rounds) * 1e3:.0f} ms",
            f"{median(ours.run_s / theirs.run_s for ours, theirs, _ in rounds):.2f}x",
            f"{median(half.run_s / ours.run_s for ours, _, half in rounds):.2f}x",
            f"{median(ours.prepare_s for ours, _, _ in rounds):.2f} s",
            f"{median(ours.prepare_s / theirs.prepare_s for ours, theirs, _ in rounds):.1f}x",
            f"{max(ours.peak_bytes for ours, _, _ in rounds) / 1e6:.0f} MB",
        ]

    def ratios(self) -> dict[str, float]:
        """One round of the comparisons that are not between the two runtimes' plain runs."""
        one = minilm(1)
        labelled = Workload(one.name, one.model, one.inputs | {"labels": np.zeros((1, 128, 384), np.float32)})
        plain, peer = self.time(one), time_onnxruntime(one, self.threads)
        step = self.time(labelled, "--loss", "mse", "--labels", "labels")
        shallow, deep, wide = (
            self.time(encoder("", self.folder, layers, (batch, 128, 256)))
            for layers, batch in [(2, 1), (20, 1), (2, 10)]
        )
        return {
            "MiniLM training step, over its forward pass": step.run_s / plain.run_s,
            f"MiniLM on one thread, over {self.threads}": self.time(one, threads=1).run_s / plain.run_s,
            "MiniLM on the strict executor, over onnxruntime": self.time(one, "--executor", "strict", runs=1).run_s
            / peer.run_s,
            "compiling ten times the layers": deep.prepare_s / shallow.prepare_s,
            "compiling ten times the batch": wide.prepare_s / shallow.prepare_s,
            "running ten times the batch": wide.run_s / shallow.run_s,
        }


def main() -> None:
    bench = Bench(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    folder = bench.folder
    folder.mkdir(parents=True, exist_ok=True)
    print(
        f"onnxruntime {onnxruntime.__version__}, {bench.threads} threads on {os.cpu_count()} cores, median of {bench.rounds} rounds"
    )
    row = "{:<18}{:>10}{:>14}{:>8}{:>10}{:>18}{:>8}{:>14}"
    print(
        row.format("workload", "popsim", "onnxruntime", "ratio", "half/f32", "load + compile", "ratio", "peak memory")
    )
    vit = encoder("ViT-base encoder", folder, 12, (1, 197, 768))
    for workload in [minilm(1), minilm(8), resnet18(folder), square_matmul(2048, folder), vit]:
        print(row.format(*bench.compare(workload)), flush=True)
    rounds = [bench.ratios() for _ in range(bench.rounds)]
    for name in rounds[0]:
        print(f"{name:<52}{median(ratios[name] for ratios in rounds):>8.2f}x")


if __name__ == "__main__":
    main()
