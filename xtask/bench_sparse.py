"""Times `popsim sparse` on layers that fill an ipu1. Started by `cargo xtask bench`."""

import json
import sys

from peak_memory import peak_memory

LAYERS = [
    *(
        f"--cols {cols} --batch {batch}{half} --train"
        for cols in (1024, 32768)
        for batch in (4, 8)
        for half in (" --half", "")
    ),
    "--cols 32768 --batch 1 --block 4",
    "--cols 32768 --batch 512 --block 4",
    "--cols 32768 --batch 1 --block 16 --half",
]
COMMON = "sparse --target ipu1 --dynamic --rows 32768 --density 0.01 --allow-out-of-memory --json"


def main() -> None:
    row = "{:<42}{:>10}{:>14}{:>6}{:>22}"
    print(row.format("popsim sparse", "compile", "peak memory", "fits", "predicted / compiled"))
    for layer in LAYERS:
        output, peak_bytes = peak_memory([sys.argv[1], *COMMON.split(), *layer.split()])
        summary = json.loads(output)
        cells = [
            f"{summary['wall']['compile_s']:.2f} s",
            f"{peak_bytes / 1e6:.0f} MB",
            "yes" if summary["fits"] else "no",
            f"{summary['predicted_cycles'] / summary['cycles']['total']:.3f}",
        ]
        print(row.format(layer, *cells), flush=True)


if __name__ == "__main__":
    main()
