"""Times onnxruntime or PyTorch in a process of its own, and prints the seconds as JSON. Started by `bench.py`."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def seconds_of(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_onnxruntime(model: str, inputs: str, outputs: str, threads: int, runs: int) -> dict[str, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(model, options)
    load_s = time.perf_counter() - start
    feed = dict(np.load(inputs))
    run_s = [seconds_of(lambda: session.run(None, feed)) for _ in range(runs)]
    names = [output.name for output in session.get_outputs()]
    np.savez(outputs, allow_pickle=False, **dict(zip(names, session.run(None, feed))))
    return {"load_s": load_s, "run_s": run_s}


def train_pytorch(repository: str, inputs: str, threads: int, runs: int) -> dict[str, Any]:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The ONNX file has no dropout and no pooler either.
    model = transformers.AutoModel.from_pretrained(repository, add_pooling_layer=False).eval()
    feed = {name: torch.from_numpy(values) for name, values in np.load(inputs).items()}
    labels = feed.pop("labels")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(**feed).last_hidden_state, labels).backward()
        optimizer.step()

    return {"load_s": 0.0, "run_s": [seconds_of(step) for _ in range(runs)]}


if __name__ == "__main__":
    peer, model, inputs, outputs, threads, runs = sys.argv[1:]
    if peer == "pytorch":
        wall = train_pytorch(model, inputs, int(threads), int(runs))
    else:
        wall = run_onnxruntime(model, inputs, outputs, int(threads), int(runs))
    print(json.dumps({"wall": wall}))
