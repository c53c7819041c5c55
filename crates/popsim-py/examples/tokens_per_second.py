"""How fast a language model generates, by batch and by its IPUs.

python tokens_per_second.py MODEL plot.png, where MODEL is a decoder with a cache. It needs no weights.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
import popsim

BATCHES = [1, 2, 4, 8, 16]
# The IPUs in all, and how many of them share each product. These suit 7 billion weights.
MACHINES = [(20, 1), (32, 1), (32, 4)]


def main(model: str, picture: str) -> None:
    points = [
        {"ipus": ipus, "tensor_parallel": shards, "batch_size": batch} for ipus, shards in MACHINES for batch in BATCHES
    ]
    # One at a time, since each takes gigabytes.
    table = pd.DataFrame(popsim.sweep(model, points, half=True, prompt_length=128, max_new_tokens=128, jobs=1))
    print(table[["ipus", "tensor_parallel", "batch_size", "fits", "time_to_first_token", "tokens_per_second"]])

    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for (ipus, shards), rows in table[table.fits.eq(True)].groupby(["ipus", "tensor_parallel"]):
        label = f"{ipus} × ipu2" + (f", tensor parallel over {shards}" if shards > 1 else "")
        axes.plot(rows.batch_size, rows.tokens_per_second, marker="o", label=label)
    axes.set(xscale="log", xlabel="Batch, as far as it fits", ylabel="Tokens a second", ylim=0)
    axes.set_xticks(BATCHES, map(str, BATCHES))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
