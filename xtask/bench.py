"""Times popsim and its peers in alternating rounds. Started by `cargo xtask bench`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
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
PEERS = Path(__file__).with_name("bench_peers.py")
# The models that are measured where the project's shared material lies beside it.
MAKE = Path(__file__).parents[2] / "shared/models/make.py"
CASES = ["resnet18", "matmul2048", "vit", "mobilenetv2", "efficientnet_b0"]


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
    peak_bytes: int
    instruction_set: str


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


def case(folder: Path) -> Workload:
    return Workload(folder.name, folder / "model.onnx", dict(np.load(folder / "inputs.npz")))


def standard_workloads(folder: Path) -> list[Workload]:
    if not MAKE.exists():
        vit = encoder("ViT-base encoder", folder, 12, (1, 197, 768))
        return [minilm(1), minilm(8), resnet18(folder), square_matmul(2048, folder), vit]
    missing = [name for name in CASES if not (folder / name / "data.json").exists()]
    if missing:
        subprocess.run([sys.executable, MAKE, folder, *missing], check=True, stdout=subprocess.DEVNULL)
    return [minilm(1), minilm(8), *(case(folder / name) for name in CASES)]


def with_labels(workload: Workload) -> Workload:
    labels = np.zeros((*workload.inputs["input_ids"].shape, 384), np.float32)
    return Workload(workload.name, workload.model, workload.inputs | {"labels": labels})


@dataclass
class Bench:
    popsim: Path
    folder: Path
    threads: int
    rounds: int

    @property
    def inputs(self) -> Path:
        return self.folder / "inputs.npz"

    @property
    def outputs(self) -> Path:
        return self.folder / "outputs.npz"

    def measure(self, workload: Workload, command: list[object]) -> Round:
        np.savez(self.inputs, allow_pickle=False, **workload.inputs)
        self.outputs.unlink(missing_ok=True)
        output, peak_bytes = peak_memory([str(word) for word in command])
        wall = json.loads(output)["wall"]
        results = dict(np.load(self.outputs)) if self.outputs.exists() else {}
        prepare_s = wall["load_s"] + wall.get("compile_s", 0)
        return Round(prepare_s, median(wall["run_s"]), results, peak_bytes, wall.get("instruction_set", ""))

    def time(self, workload: Workload, *flags: object, threads: int | None = None, runs: int = RUNS_PER_ROUND) -> Round:
        """Times `popsim run`, or with `--loss` among the flags, `popsim train`."""
        if "--loss" in flags:
            job = ["train", "--data", self.inputs, "--steps", runs]
        else:
            job = ["run", "--inputs", self.inputs, "--out", self.outputs, "--repeat", runs]
        shared = [workload.model, "--threads", threads or self.threads, "--json"]
        return self.measure(workload, [self.popsim, *job, *shared, *flags])

    def time_peer(self, workload: Workload, peer: str = "onnxruntime", model: str | None = None) -> Round:
        files = [model or workload.model, self.inputs, self.outputs]
        return self.measure(workload, [sys.executable, PEERS, peer, *files, self.threads, RUNS_PER_ROUND])

    def compare(self, workload: Workload) -> tuple[list[str], list[float]]:
        """Some figures of popsim's, and its ratios in time, in preparing, in memory, and of half over f32."""
        rounds = [
            (self.time(workload), self.time_peer(workload), self.time(workload, "--half")) for _ in range(self.rounds)
        ]
        for name, expected in rounds[0][1].outputs.items():
            tolerance = 1e-4 * np.abs(expected).max()
            np.testing.assert_allclose(rounds[0][0].outputs[name], expected, rtol=1e-3, atol=tolerance)
        figures = [
            f"{median(ours.run_s for ours, _, _ in rounds) * 1e3:.0f} ms",
            f"{median(ours.prepare_s for ours, _, _ in rounds):.2f} s",
            f"{median(ours.peak_bytes for ours, _, _ in rounds) / 1e6:.0f} MB",
        ]
        ratios = [
            median(ours.run_s / theirs.run_s for ours, theirs, _ in rounds),
            median(ours.prepare_s / theirs.prepare_s for ours, theirs, _ in rounds),
            median(ours.peak_bytes / theirs.peak_bytes for ours, theirs, _ in rounds),
            median(half.run_s / ours.run_s for ours, _, half in rounds),
        ]
        return figures, ratios

    def table(self, workloads: list[Workload]) -> None:
        row = "{:<18}{:>9}{:>16}{:>9} |{:>8}{:>16}{:>9} |{:>10}"
        print(row.format("popsim", "run", "load + compile", "memory", "run", "load + compile", "memory", "half/f32"))
        columns = []
        for workload in workloads:
            figures, ratios = self.compare(workload)
            print(row.format(workload.name, *figures, *(f"{ratio:.2f}x" for ratio in ratios)), flush=True)
            columns.append(ratios)
        means = [f"{geometric_mean(ratios):.2f}x" for ratios in zip(*columns)]
        print(row.format("geometric mean", "", "", "", *means))

    def ratios(self) -> dict[str, float]:
        """One round of the comparisons that are not between the two runtimes' plain runs."""
        one, batch = minilm(1), with_labels(minilm(8))
        plain, peer = self.time(one), self.time_peer(one)
        step = self.time(
            batch, "--loss", "mse", "--labels", "labels", "--optimizer", "adam", "--lr", 1e-5, "--batch-size", 8
        )
        peer_step = self.time_peer(batch, "pytorch", "sentence-transformers/all-MiniLM-L6-v2")
        strict = self.time(one, "--executor", "strict", runs=1)
        shallow, deep, wide = (
            self.time(encoder("", self.folder, layers, (batch_size, 128, 256)))
            for layers, batch_size in [(2, 1), (20, 1), (2, 10)]
        )
        return {
            "MiniLM 8x128 training step with Adam, over PyTorch": step.run_s / peer_step.run_s,
            f"MiniLM on one thread, over {self.threads}": self.time(one, threads=1).run_s / plain.run_s,
            "MiniLM on the strict executor, over onnxruntime": strict.run_s / peer.run_s,
            "compiling ten times the layers": deep.prepare_s / shallow.prepare_s,
            "compiling ten times the batch": wide.prepare_s / shallow.prepare_s,
            "running ten times the batch": wide.run_s / shallow.run_s,
        }


def main() -> None:
    bench = Bench(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    bench.folder.mkdir(parents=True, exist_ok=True)
    workloads = standard_workloads(bench.folder)
    instruction_set = bench.time(workloads[0], runs=1).instruction_set
    print(f"{instruction_set}, {bench.threads} threads on {os.cpu_count()} cores, median of {bench.rounds} rounds")
    print(f"The middle ratios are over onnxruntime {onnxruntime.__version__}.")
    bench.table(workloads)
    if others := [case(Path(folder)) for folder in sys.argv[5:]]:
        bench.table(others)
    rounds = [bench.ratios() for _ in range(bench.rounds)]
    for name in rounds[0]:
        print(f"{name:<52}{median(ratios[name] for ratios in rounds):>8.2f}x")


if __name__ == "__main__":
    main()
