"""Fills fuzz/corpus with valid files for the fuzzers to start from: python fuzz/seeds.py FOLDER_OF_ONNX_CASES..."""

import io
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

HERE = Path(__file__).parent
FIXTURES = HERE.parent / "crates/popsim/tests/fixtures"
MAX_BYTES = 4096


def models(case: Path) -> Iterator[bytes]:
    """The case's model with some inputs made initializers, so that their values are fuzzed too."""
    tensors = [onnx.load_tensor(path) for path in sorted(case.glob("test_data_set_0/input_*.pb"))]
    # All but the first, which leaves work for the device; then all, which gives every operand a gradient.
    for first in (1, 0):
        model = onnx.load(case / "model.onnx", load_external_data=False)
        for declared, tensor in list(zip(model.graph.input, tensors, strict=False))[first:]:
            tensor.name = declared.name
            if tensor.ByteSize() <= 256:
                model.graph.initializer.append(tensor)
        # Sizes that nothing reads would only draw the fuzzer's attention.
        for output in model.graph.output:
            output.ClearField("type")
        yield model.SerializeToString()


def numpy_files() -> Iterator[bytes]:
    for dtype in ("?", "<f2", ">f4", "<f8", "i1", "<u2", ">i8"):
        array = np.arange(6).reshape(2, 3).astype(dtype)
        files = [io.BytesIO() for _ in range(4)]
        np.save(files[0], array)
        np.lib.format.write_array(files[1], array.T, version=(3, 0))
        np.savez(files[2], x=array, y=array[0, 0])
        np.savez_compressed(files[3], x=array)
        yield from (file.getvalue() for file in files)


def main() -> None:
    cases = [model.parent for folder in sys.argv[1:] for model in sorted(Path(folder).glob("*/model.onnx"))]
    banner = b"%%MatrixMarket matrix coordinate "
    seeds = {
        "model": [model for case in cases for model in models(case)],
        "tensor": [path.read_bytes() for case in cases for path in case.glob("*/output_0.pb")],
        "einsum": [b"\x0d\x0aij,jk->ik", b"\x04\x03...ii -> ...i", b"\x1e\x1babc, cd, d"],
        "numpy": list(numpy_files()),
        "matrix_market": [banner + b"real general\n4 6 2\n1 3 1e1\n2 1 -1", banner + b"pattern symmetric\n2 2 1\n2 1"],
        "target": [(FIXTURES / "target-1.toml").read_bytes()],
        "profile": [(FIXTURES / "profile-1.json").read_bytes()],
        "checkpoint": [(FIXTURES / "checkpoint-1").read_bytes().removeprefix(b"popsim checkpoint\n")[:-8]],
    }
    for target, files in seeds.items():
        folder = HERE / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, file in enumerate(file for file in files if len(file) <= MAX_BYTES or target == "profile"):
            (folder / f"seed-{number}").write_bytes(file)


if __name__ == "__main__":
    main()
