"""What pruning buys on a whole model, by density and block.

python sparse_speedup.py plot.png [MODEL]. The model is MiniLM by default, and gets one sequence of 128 tokens.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
import popsim

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
DIVISORS = [64, 32, 16, 8, 4, 2]


def main(picture: str, model: str = MINILM) -> None:
    densities = [1 / divisor for divisor in DIVISORS]
    grid = {"block": [1, 4, 16], "prune": densities}
    table = pd.DataFrame(popsim.sweep(model, grid, dims={"batch_size": 1, "sequence_length": 128}))
    print(table.pivot(index="prune", columns="block", values="sparse_speedup"))

    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for block, rows in table.groupby("block"):
        axes.plot(rows.prune, rows.sparse_speedup, marker="o", label=f"blocks of {block}")
    axes.set(xscale="log", xlabel="Density", ylabel="Speed-up of the whole model")
    axes.set_xticks(densities, [f"1/{divisor}" for divisor in DIVISORS])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
