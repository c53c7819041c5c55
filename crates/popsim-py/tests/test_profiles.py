import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import popsim
import pytest
from models import counter, mlp


def test_fit_gives_options_that_fit_with_a_layer_on_several_ipus():
    model = mlp((512, 1024, 8), leading=(1,))
    fit = popsim.fit(model, tiles=2)
    assert fit.found and fit.changes == {"ipus": 2, "tensor_parallel": 2}
    assert popsim.profile(model, **fit.options).fits and not popsim.profile(model, tiles=2).fits
    feed = {"x": np.ones((1, 512), np.float32)}
    split, whole = (popsim.InferenceSession(model, **options).run(None, feed) for options in (fit.options, {}))
    np.testing.assert_allclose(split[0], whole[0], rtol=1e-4, atol=1e-4)


def test_streaming_is_an_option_and_fit_offers_it_beside_more_ipus():
    model, feed = mlp((512, 512, 512), leading=(1,)), {"x": np.ones((1, 512), np.float32)}
    fit = popsim.fit(model, tiles=3)
    assert fit.changes == {"ipus": 2} and fit.streamed["changes"] == {"stream_weights": True}
    session = popsim.InferenceSession(model, tiles=4, io_tiles=1, stream_weights=True)
    expected = popsim.InferenceSession(model).run(None, feed)
    np.testing.assert_allclose(session.run(None, feed)[0], expected[0], rtol=1e-4, atol=1e-4)
    profile = popsim.profile(model, tiles=3, stream_weights=True)
    assert profile.memory["remote_bytes"] == 2 * 4 * 512**2 and profile.cycles["total"] == fit.streamed["cycles"]
    assert 0 < profile.cycles["remote"] < profile.cycles["total"]
    assert (profile.tile_used <= profile.tiles["total"]).all() and (profile.tiles["total"] <= profile.tile_spans).all()
    state = {"stream_optimizer_state": True, "shard_optimizer_state": True}
    trained = popsim.profile(mlp(), batch_size=4, loss="mse", optimizer="adam", replicas=2, tiles=4, **state)
    assert trained.memory["remote_bytes"] == 2 * 4 * (32 * 64 + 2 * 64 * 8)


def test_a_profile_has_arrays_by_tile_and_records_by_node(tmp_path):
    profile = popsim.profile(mlp(), dims={"batch": 16}, tiles=64)
    tiles, nodes = pd.DataFrame(profile.tiles), pd.DataFrame(profile.ops).set_index("name")
    assert len(tiles) == 64 and tiles.total.max() == profile.memory["max_tile_bytes"]
    assert (tiles.drop(columns="total").sum(axis=1) == tiles.total).all()
    assert nodes.cycles.sum() == pd.DataFrame(profile.steps).cycles.sum() == profile.cycles["total"]
    assert (
        nodes.kind["first"] == "MatMul"
        and "16×32×64" in nodes.plan["first"]
        and nodes.flops["first"] >= 2 * 16 * 32 * 64
    )
    on_tiles = (
        pd.DataFrame(tensor for tile in range(64) for tensor in profile.tensors(tile)).groupby("name").bytes.sum()
    )
    assert on_tiles["w0"] == 32 * 64 * 4 and on_tiles.sum() == sum(tensor["bytes"] for tensor in profile.tensors())

    profile.save(tmp_path / "profile.json")
    profile.save_trace(tmp_path / "trace.json")
    assert popsim.Profile.load(tmp_path / "profile.json").to_dict() == pickle.loads(pickle.dumps(profile)).to_dict()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    with pytest.raises(popsim.InvalidError, match="profile"):
        popsim.Profile.load(tmp_path / "trace.json")
    assert str(profile).startswith("Fits ipu2")
    assert popsim.profile(mlp(), batch_size=16, tiles=64, loss="mse").flops > 2 * profile.flops


def test_a_target_is_edited_saved_and_checked(tmp_path):
    target = popsim.Target("bow", ipus=2)
    assert list(target.to_dict()) == list(popsim.Target.__annotations__)
    target.tile_bytes /= 2
    assert (target.tile_bytes, target.clock_mhz, target.name) == (319488, 1850, "custom bow")
    (tmp_path / "target.toml").write_text(target.to_toml())
    assert popsim.Target(tmp_path / "target.toml") == popsim.Target.from_toml(target.to_toml()) == target
    assert popsim.profile(mlp(), batch_size=1, target=target).target == target == pickle.loads(pickle.dumps(target))
    with pytest.raises(AttributeError, match="the nearest is `tile_bytes`"):
        target.tilebytes = 1
    with pytest.raises(popsim.InvalidError, match="whole number"):
        target.ipus = 1.5
    with pytest.raises(popsim.InvalidError, match="`workers` is 0"):
        popsim.profile(mlp(), batch_size=1, target=target.replace(workers=0))


def test_the_sparse_planner_takes_a_density_or_a_pattern(tmp_path):
    thin, full = (popsim.plan_sparse(1024, 1024, 64, density, block=16, half=True) for density in (0.02, 1))
    assert thin.fits and thin.cycles < full.cycles and thin.speedup == thin.dense_cycles / thin.cycles
    assert popsim.plan_sparse(256, 256, 8, 0.1, dynamic=True, train=True).plan.startswith("dynamic")
    entries = "".join(f"{at} {at}\n" for at in range(1, 9))
    (tmp_path / "eye.mtx").write_text(f"%%MatrixMarket matrix coordinate pattern general\n8 8 8\n{entries}")
    from_array, from_file = (
        popsim.plan_sparse(pattern=pattern, batch=4, block=4) for pattern in (np.eye(8), tmp_path / "eye.mtx")
    )
    assert from_array.profile.to_dict() == from_file.profile.to_dict() and from_array.profile.flops >= 2 * 32 * 4
    with pytest.raises(popsim.InvalidError, match="density"):
        popsim.plan_sparse(8, 8, 1, 2.0)


GRID = {"batch": np.array([1, 16]), "tile_bytes": [638976, 4200, 0], "half": [False, True]}


def test_a_sweep_has_a_record_for_each_point_whatever_becomes_of_it():
    records = popsim.sweep(mlp(), GRID, tiles=32)
    assert [record["fits"] for record in records] == [True, True, False, False, None, None] * 2
    assert "`tile_bytes` is 0" in records[4]["error"] and len({tuple(record) for record in records}) == 1
    for record in records[6:10]:
        alone = popsim.profile(
            mlp(),
            dims={"batch": 16},
            target=popsim.Target(tile_bytes=record["tile_bytes"]),
            half=record["half"],
            tiles=32,
        )
        assert (record["cycles"], record["max_tile_bytes"]) == (alone.cycles["total"], alone.memory["max_tile_bytes"])
    points = [{"target": "ipu1", "dims": {"batch": 2}}, {"target": "ipu9"}, {"bach": 1}, {}]
    errors = [record["error"] for record in popsim.sweep(mlp(), points)]
    assert (
        errors[0] is None
        and "not built in" in errors[1]
        and "nearest is `batch`" in errors[2]
        and "not fully known" in errors[3]
    )


def test_a_record_keeps_its_point():
    def column(grid, key):
        return [record[key] for record in popsim.sweep(mlp(), grid, tiles=4, dims={"batch": 2})]

    assert column({"sync_cycles": [10, 1000]}, "sync_cycles") == [10, 1000]
    assert column({"tiles_per_ipu": [1, 2]}, "tiles_used") == [1, 2]
    assert column(pd.DataFrame({"batch": np.linspace(1, 2, 2)}), "fits") == [True, True]
    targets = [popsim.Target(), popsim.Target(clock_mhz=1000), popsim.Target(ipus=2), popsim.Target(name="mine")]
    assert column({"target": targets}, "target") == [
        "ipu2",
        "Target('ipu2', clock_mhz=1000.0)",
        "Target('ipu2', ipus=2)",
        "mine",
    ]
    assert "cannot be changed" in column({"base": ["bow"]}, "error")[0]


def test_the_nodes_of_a_loop_have_their_own_rows():
    kinds = [node["kind"] for node in popsim.profile(counter(), tiles=2).ops]
    assert "Loop" in kinds and {"Add", "Elementwise"} & set(kinds)


def test_a_sweep_on_ray_gives_the_same_records(monkeypatch):
    # These keep Ray on loopback, and from reporting its use.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 << 20,
    )
    try:
        assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
        expected = popsim.sweep(mlp(), GRID, tiles=32)
        # Ray's workers import the package afresh, so only work in this process would meet this.
        monkeypatch.setattr(popsim._native, "profile", None)
        assert popsim.sweep(mlp(), GRID, tiles=32, backend="ray") == expected
        assert popsim.sweep(mlp(), GRID, tiles=32, backend="ray", jobs=1) == expected
    finally:
        ray.shutdown()


def test_the_example_draws_its_plot(tmp_path, capsys):
    onnx.save(mlp(leading=("batch_size", "sequence_length")), tmp_path / "model.onnx")
    example = runpy.run_path(Path(__file__).parents[1] / "examples/what_if.py")
    example["main"](str(tmp_path / "plot.png"), str(tmp_path / "model.onnx"))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG") and capsys.readouterr().out.count(" ms\n") == 15


def test_looking_for_overflow_takes_no_copy_of_the_gradients():
    options = {"batch_size": 2, "tiles": 32, "half": True, "loss": "mse"}
    automatic, fixed = (popsim.profile(mlp((1000, 900, 800)), loss_scaling=scale, **options) for scale in ["auto", 1])
    assert automatic.memory["max_tile_bytes"] < 1.05 * fixed.memory["max_tile_bytes"]
