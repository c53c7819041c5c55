"""How would MiniLM's latency change with twice the exchange bandwidth, or half the tile memory?

Needs matplotlib. Usage: python what_if.py [PLOT.png [MODEL]]
"""

import sys

import popsim
from matplotlib.figure import Figure

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
BATCHES = [1, 8, 16, 32, 48]


def main(plot: str = "what_if.png", model: str = MINILM) -> None:
    ipu2 = popsim.Target("ipu2")
    targets = [
        ipu2,
        ipu2.replace(name="twice the exchange bandwidth", exchange_bytes_per_cycle=2 * ipu2.exchange_bytes_per_cycle),
        ipu2.replace(name="half the tile memory", tile_bytes=ipu2.tile_bytes // 2),
    ]
    records = popsim.sweep(model, {"target": targets, "batch_size": BATCHES}, dims={"sequence_length": 128})

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="batch size", ylabel="latency (ms)", title="MiniLM on one IPU, 128 tokens, f32")
    for number, (target, colour) in enumerate(zip(targets, ["#6f7885", "#0072b2", "#e69f00"], strict=True)):
        rows = [record for record in records if record["target"] == target.name]
        latencies = [1e3 * row["device_seconds"] if row["fits"] else 0 for row in rows]
        labels = [
            f"{latency:.2f}" if row["fits"] else "does\nnot fit" for row, latency in zip(rows, latencies, strict=True)
        ]
        places = [position + 0.3 * (number - 1) for position in range(len(rows))]
        axes.bar_label(axes.bar(places, latencies, 0.28, color=colour, label=target.name), labels, fontsize=8)
        for row, latency in zip(rows, latencies, strict=True):
            outcome = row["error"] or (f"{latency:.2f} ms" if row["fits"] else "does not fit")
            print(f"{target.name:30} batch {row['batch_size']:2}: {outcome}")
    axes.set_xticks(range(len(BATCHES)), map(str, BATCHES))
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)
    print(f"The plot is in {plot}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
