"""Times a decoding step of distilgpt2 beside onnxruntime's. Started by `cargo xtask bench`."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime

NEW_TOKENS = 32
PROMPT_LENGTHS = [4, 512]
# PyTorch comes first, since conda-forge's build needs its own C++ library.
EXPORT = """
import sys, torch
from optimum.exporters.onnx import main_export
main_export("distilbert/distilgpt2", sys.argv[1], task="text-generation-with-past")
"""


def with_onnxruntime(model: Path, prompt: list[int], threads: int) -> tuple[list[int], float]:
    """The new tokens, and the seconds for each after the first."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options)
    caches = [given for given in session.get_inputs() if given.name.startswith("past_key_values")]
    past = {given.name: np.zeros((1, given.shape[1], 0, given.shape[3]), np.float32) for given in caches}
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    tokens, done, seconds = list(prompt), 0, []
    for _ in range(NEW_TOKENS):
        feed = {
            "input_ids": np.array([tokens[done:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(done, len(tokens))[None],
        }
        start = time.perf_counter()
        logits, *present = session.run(wanted, feed | past)
        seconds.append(time.perf_counter() - start)
        past, done = dict(zip(past, present, strict=True)), len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :], median(seconds[1:])


def with_popsim(popsim: str, model: Path, prompt: list[int], threads: int) -> tuple[list[int], float]:
    flags = [f"--ids={prompt}", f"--max-new-tokens={NEW_TOKENS}", f"--threads={threads}", "--end-tokens=", "--json"]
    result = json.loads(subprocess.check_output([popsim, "generate", str(model), *flags]))
    return result["tokens"][0], median(result["wall"]["token_s"][1:])


def main() -> None:
    popsim, model = sys.argv[1], Path(sys.argv[2]) / "distilgpt2-with-past/model.onnx"
    threads, rounds = int(sys.argv[3]), int(sys.argv[4])
    if not model.exists():
        subprocess.run([sys.executable, "-c", EXPORT, model.parent], check=True)
    for length in PROMPT_LENGTHS:
        prompt, pairs = np.random.default_rng(0).integers(0, 50_000, length).tolist(), []
        for _ in range(rounds):
            tokens, ours = with_popsim(popsim, model, prompt, threads)
            expected, theirs = with_onnxruntime(model, prompt, threads)
            np.testing.assert_array_equal(tokens, expected)
            pairs.append((ours, ours / theirs))
        seconds, ratio = (median(column) for column in zip(*pairs, strict=True))
        print(
            f"A decoding step of distilgpt2 after {length} tokens: {seconds * 1e3:.1f} ms, {ratio:.2f}x onnxruntime's"
        )


if __name__ == "__main__":
    main()
