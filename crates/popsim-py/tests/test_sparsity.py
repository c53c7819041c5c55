"""Pruned models against onnxruntime, and patterns as SciPy and NumPy save them."""

import gzip

import numpy as np
import onnx
import onnxruntime
import popsim
import pytest
import scipy.io
import scipy.sparse
from models import FLOAT, mlp, model
from onnx import helper, numpy_helper

SIZES = (128, 256, 64)
X = np.random.default_rng(1).standard_normal((16, 128), np.float32)


@pytest.mark.parametrize("executor", ["fast", "strict"])
def test_a_pruned_model_gives_what_onnxruntime_does_for_the_saved_file(tmp_path, executor):
    session = popsim.InferenceSession(mlp(SIZES), prune=1 / 8, block=16, tiles=8, executor=executor)
    outputs = session.run(None, {"x": X})
    session.save(tmp_path / "pruned.onnx")
    for own, expected in zip(
        outputs, onnxruntime.InferenceSession(tmp_path / "pruned.onnx").run(None, {"x": X}), strict=True
    ):
        np.testing.assert_allclose(own, expected, atol=1e-5)
    profile = session.profile()
    assert [(row["density"], row["block"], row["choice"]) for row in profile.sparse_layers] == [
        (1 / 8, 16, "static")
    ] * 2
    assert profile.sparse_speedup > 2
    assert "Sparse layers: 2 of 2" in str(profile)
    assert "Sparse layers: 2 of 2" in profile.to_html()

    before, after = (
        numpy_helper.to_array(each.graph.initializer[0]) for each in (mlp(SIZES), onnx.load(tmp_path / "pruned.onnx"))
    )
    norms = np.square(before).reshape(8, 16, 16, 16).sum((1, 3))
    kept = norms >= np.sort(norms.ravel())[-16]
    np.testing.assert_array_equal(after, before * np.kron(kept, np.ones((16, 16))))


def test_a_sparse_initializer_loads_and_runs_sparse():
    stored = mlp(SIZES)
    matrix = scipy.sparse.random_array(SIZES[:2], density=0.01, dtype=np.float32, rng=0)
    positions = numpy_helper.from_array(np.sort(matrix.row.astype(np.int64) * SIZES[1] + matrix.col))
    del stored.graph.initializer[0]
    stored.graph.sparse_initializer.append(
        helper.make_sparse_tensor(numpy_helper.from_array(matrix.data, "w0"), positions, SIZES[:2])
    )
    session = popsim.InferenceSession(stored, sparse_weights=True, tiles=4)
    (expected,) = onnxruntime.InferenceSession(stored.SerializeToString()).run(["y"], {"x": X})
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], expected, atol=1e-5)
    assert [row["choice"] for row in session.profile().sparse_layers] == ["static", "dense"]


def test_density_and_block_can_be_swept():
    records = popsim.sweep(mlp(SIZES), {"prune": [1, 1 / 4, 1 / 16, 2], "block": [16]}, batch_size=16, tiles=8)
    whole, some, few = (record["sparse_speedup"] for record in records[:3])
    assert 1 == whole < some < few
    assert "at most 1" in records[3]["error"]
    with pytest.raises(popsim.InvalidError, match="needs `prune`"):
        popsim.profile(mlp(), block=4)


def test_a_dynamic_layer_takes_a_new_pattern_without_compiling():
    trainer = popsim.TrainingSession(mlp(SIZES), loss="mse", lr=0.1, prune=1 / 8, block=16, dynamic=True, tiles=4)
    feed = {"x": X, "labels": np.ones((16, 64), np.float32)}
    trainer.step(feed)
    old = trainer.read_patterns()["w0"]
    new = np.roll(old, 16, axis=0)
    trainer.set_pattern("w0", new)
    assert not trainer.read_weights()["w0"][~(old & new)].any()
    trainer.step(feed)
    weights = trainer.read_weights()["w0"]
    assert weights[new & ~old].any()
    assert not weights[~new].any()
    assert (trainer.compilations, trainer.profile().sparse_layers[0]["choice"]) == (1, "dynamic")


def test_a_pattern_is_the_same_however_it_was_saved(tmp_path):
    rng = np.random.default_rng(0)
    dense = (np.kron(rng.random((6, 10)) < 0.3, np.ones((4, 4))) * rng.integers(1, 9, (24, 40))).astype(np.uint32)
    for kind in ("coo", "csr", "csc", "dia", "bsr"):
        scipy.sparse.save_npz(tmp_path / f"{kind}.npz", scipy.sparse.coo_array(dense).asformat(kind))
    np.save(tmp_path / "dense.npy", np.asfortranarray(dense))
    np.savez(tmp_path / "one.npz", mask=dense != 0)
    scipy.io.mmwrite(tmp_path / "array.mtx", dense)
    scipy.io.mmwrite(tmp_path / "listed.mtx", scipy.sparse.coo_array(dense))
    (tmp_path / "packed.mtx.gz").write_bytes(gzip.compress((tmp_path / "listed.mtx").read_bytes()))
    expected = popsim.plan_sparse(pattern=dense, batch=3, tiles=7).profile.to_dict()
    for path in tmp_path.iterdir():
        assert popsim.plan_sparse(pattern=path, batch=3, tiles=7).profile.to_dict() == expected, path.name

    np.savez(tmp_path / "two.npz", a=dense, b=dense)
    np.savez(tmp_path / "torn.npz", format="csr", shape=[2, 2], data=[1.0], indices=[0], indptr=[0, 5, 1])
    np.save(tmp_path / "row.npy", dense[0])
    (tmp_path / "cut.gz").write_bytes((tmp_path / "packed.mtx.gz").read_bytes()[:-20])
    for name, cause in {"two.npz": "one array", "torn.npz": "indptr", "row.npy": "a matrix", "cut.gz": "gzip"}.items():
        with pytest.raises(popsim.InvalidError, match=cause):
            popsim.plan_sparse(pattern=tmp_path / name)


def through(nodes, shape=(128, 64), **constants):
    """The product of `x` with what `nodes` make of a weight `w`, in which every other block is zero."""
    weights = np.random.default_rng(2).standard_normal(shape, np.float32) / 8
    kept = (np.indices(shape)[-2:] // 16).sum(0) % 2 == 0
    ends = [("x", FLOAT, X.shape)], [("y", FLOAT, None)]
    return model(nodes, *ends, {"w": weights * kept, **constants}), kept


PRODUCT = helper.make_node("MatMul", ["x", "v"], ["y"])
INDIRECT = {
    "einsum": through([helper.make_node("Einsum", ["x", "w"], ["y"], equation="bk,kn->bn")]),
    "reshaped": through([helper.make_node("Reshape", ["w", "s"], ["v"]), PRODUCT], (64, 128), s=[128, 64]),
    "scaled": through([helper.make_node("Mul", ["w", "s"], ["v"]), PRODUCT], s=np.float32(2)),
    "split": through([helper.make_node("Split", ["w"], ["v", "unused"], axis=1), PRODUCT], (128, 128)),
    "stacked": through([helper.make_node("Identity", ["w"], ["v"]), PRODUCT], (3, 128, 64)),
    "tied": through(
        [
            helper.make_node("MatMul", ["x", "w"], ["h"]),
            helper.make_node("Gather", ["w", "row"], ["looked_up"]),
            helper.make_node("Add", ["h", "looked_up"], ["y"]),
        ],
        row=3,
    ),
}


@pytest.mark.parametrize("form", INDIRECT)
def test_a_weight_keeps_its_zeros_however_it_reaches_its_product(tmp_path, form):
    pruned, kept = INDIRECT[form]
    (y,) = onnxruntime.InferenceSession(pruned.SerializeToString()).run(None, {"x": X})
    feed = {"x": X, "labels": np.ones_like(y)}
    options = {"loss": "mse", "lr": 0.5, "train_only": ["w"], "tiles": 4}
    dense, sparse, resumed = (
        popsim.TrainingSession(pruned, **options, sparse_weights=on) for on in (False, True, True)
    )
    for _ in range(2):
        dense.step(feed)
        dense.write_weights({"w": dense.read_weights()["w"] * kept})
        sparse.step(feed)
    np.testing.assert_allclose(sparse.read_weights()["w"], dense.read_weights()["w"], atol=1e-6)
    assert [(row["weight"], row["density"]) for row in sparse.profile().sparse_layers] == [("w", 0.5)]
    sparse.save_checkpoint(tmp_path / "state")
    resumed.load_checkpoint(tmp_path / "state")
    np.testing.assert_array_equal(resumed.read_patterns()["w"], kept)
    if form != "tied":
        smaller = popsim.TrainingSession(pruned, **options, prune=1 / 8, block=16)
        assert smaller.read_patterns()["w"].mean() <= 1 / 8


def test_the_table_follows_a_dynamic_pattern():
    trainer = popsim.TrainingSession(mlp(SIZES), loss="mse", prune=0.9, block=16, dynamic=True, tiles=4)
    trainer.step({"x": X, "labels": np.ones((16, 64), np.float32)})
    trainer.set_pattern("w0", np.kron(np.eye(8, 16), np.ones((16, 16))))
    first = trainer.profile().sparse_layers[0]
    assert (first["density"], first["choice"]) == (1 / 16, "dense") and "planned for a density of 89" in first["reason"]


def test_a_mask_may_be_added_to_scores_in_another_grouping():
    rng = np.random.default_rng(0)
    shapes = {"q": (4, 256, 8), "k": (4, 8, 256), "v": (4, 256, 8)}
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    band = np.where(abs(np.subtract(*np.indices((256, 256)))) < 8, 0, -1e9).astype(np.float32)
    steps = [("MatMul", "qk", "s"), ("Reshape", "sa", "t"), ("Add", "tm", "z"), ("Reshape", "zb", "u")]
    steps += [("Softmax", "u", "p"), ("MatMul", "pv", "y")]
    nodes = [helper.make_node(kind, list(inputs), [output]) for kind, inputs, output in steps]
    constants = {"m": band[None, None], "a": [2, 2, 256, 256], "b": [4, 256, 256]}
    attention = model(nodes, [(name, FLOAT, shape) for name, shape in shapes.items()], [("y", FLOAT, None)], constants)
    session = popsim.InferenceSession(attention, sparse_weights=True, tiles=8)
    expected = onnxruntime.InferenceSession(attention.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(session.run(None, feed), expected, atol=1e-5)
    assert [row["choice"] for row in session.profile().sparse_layers] == ["static"]
