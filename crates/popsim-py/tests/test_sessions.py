import _thread
import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import popsim
import pytest
from models import FLOAT, counter, mlp, model
from onnx import helper

X = np.random.default_rng(1).standard_normal((6, 32), np.float32)


def test_it_takes_the_place_of_onnxruntime(tmp_path):
    path = tmp_path / "mlp.onnx"
    onnx.save(mlp(), path)
    theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for source in (path, str(path), path.read_bytes(), mlp()):
        ours = popsim.InferenceSession(source, providers=["CPUExecutionProvider"])
        for side in ("get_inputs", "get_outputs"):
            described = [[(arg.name, arg.type, arg.shape) for arg in getattr(s, side)()] for s in (ours, theirs)]
            assert described[0] == described[1]
        for names, x in [(None, X), (["hidden", "y"], X[:2]), ([], X)]:
            for own, expected in zip(ours.run(names, {"x": x}), theirs.run(names, {"x": x}), strict=True):
                assert own.dtype == expected.dtype and own.flags.writeable
                np.testing.assert_allclose(own, expected, atol=1e-5)


@pytest.mark.parametrize(
    "dtype",
    ["float16", "float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"],
)
def test_every_type_and_layout_of_array_comes_back_as_it_went(dtype):
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    identity = model([helper.make_node("Identity", ["x"], ["y"])], [("x", kind, ["a", "b"])], [("y", kind, ["a", "b"])])
    session, whole = popsim.InferenceSession(identity, tiles=4), (np.arange(48).reshape(6, 8) % 5).astype(dtype)
    swapped = whole.astype(whole.dtype.newbyteorder())
    for array in (whole, whole.T, whole[::-2, 1::3], np.broadcast_to(whole[0], (3, 8)), swapped, whole[:0]):
        (result,) = session.run(None, {"x": array})
        assert result.dtype == dtype
        np.testing.assert_array_equal(result, array)


def test_errors_have_the_rust_message_and_leave_the_session_usable():
    session = popsim.InferenceSession(mlp(), tiles=8)
    for names, feed, message in [
        (None, {"z": X}, "input `z`: does not exist; the nearest is `x`"),
        (None, {"x": X.T}, r"has the shape \[32, 6\], but the model needs \[batch, 32\]"),
        (None, {"x": X.astype(complex)}, "holds complex128"),
        (["hiden"], {"x": X}, "the nearest is `hidden`"),
    ]:
        with pytest.raises(popsim.InvalidError, match=message):
            session.run(names, feed)
    with pytest.warns(popsim.PopsimWarning, match="its f64 values are converted"):
        assert session.run(["y"], {"x": X.astype(float)})[0].shape == (6, 8)
    with pytest.raises(ValueError, match="not an ONNX model"):
        popsim.InferenceSession(b"<html>")
    with pytest.raises(TypeError, match="the nearest is `half`"):
        popsim.InferenceSession(mlp(), halve=True)
    with pytest.raises(popsim.InvalidError, match="`executor`: is `quick`, but must be one of fast, strict"):
        popsim.InferenceSession(mlp(), executor="quick")

    gather = [helper.make_node("Gather", ["table", "at"], ["y"], "pick")]
    lookup = model(gather, [("at", onnx.TensorProto.INT64, [1])], [("y", FLOAT, [1])], {"table": np.float32([5, 6])})
    session = popsim.InferenceSession(lookup, tiles=2)
    with pytest.raises(popsim.DeviceFault, match=r"pick.*tile \d"):
        session.run(None, {"at": np.int64([2])})
    assert session.run(None, {"at": np.int64([1])})[0] == 6


def test_a_model_that_does_not_fit_is_refused_with_its_profile():
    small = popsim.Target(tile_bytes=8192, tiles_per_ipu=2)
    with pytest.raises(popsim.DoesNotFitError, match="^does not fit: tile") as caught:
        popsim.InferenceSession(mlp(), target=small).run(None, {"x": X})
    assert not pickle.loads(pickle.dumps(caught.value)).profile.fits
    assert popsim.InferenceSession(mlp(), target=small, allow_out_of_memory=True).run(None, {"x": X})[0].shape == (6, 8)


def test_ctrl_c_stops_a_long_run_while_python_goes_on():
    session = popsim.InferenceSession(counter(), tiles=2)
    # A job in the background of a shell starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer can fire only if the run has let go of the GIL.
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"trips": np.int64(10**7), "x": np.float32(0)})
    # A run that ends leaves its own profile, and one that is stopped leaves none.
    assert max(step["runs"] for step in session.profile().steps) < 10**7
    assert session.run(None, {"trips": np.int64(3), "x": np.float32(1)})[0] == 4


def test_the_instruction_set_changes_no_result():
    portable = popsim.InferenceSession(mlp(), instruction_set="portable").run(None, {"x": X})
    np.testing.assert_array_equal(portable[0], popsim.InferenceSession(mlp()).run(None, {"x": X})[0])
    with pytest.raises(popsim.InvalidError, match="avx512, avx2, neon, portable"):
        popsim.InferenceSession(mlp(), instruction_set="mmx")


def test_threads_can_share_a_session():
    session = popsim.InferenceSession(mlp(), threads=2)
    (expected,) = session.run(["y"], {"x": X})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda power: session.run(["y"], {"x": X * 2**power})[0] / 2**power, range(16)))
    np.testing.assert_array_equal(results, [expected] * 16)


def test_a_session_works_in_a_forked_process():
    session = popsim.InferenceSession(mlp(), tiles=4)
    (expected,) = session.run(["y"], {"x": X})
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(session.run(["y"], {"x": X})[0], expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_profile_says_that_training_diverged():
    session = popsim.TrainingSession(mlp(), loss="mse", tiles=4)
    for labels in (1, np.inf):
        session.step({"x": X, "labels": np.full((6, 8), labels, np.float32)})
    assert len(session.profile().losses) == 1 and "the loss is inf at step 2" in session.profile().notes[0]


def test_a_training_step_is_that_of_a_plain_loop(tmp_path):
    session = popsim.TrainingSession(mlp(), loss="mse", lr=0.1, tiles=16)
    first, second = session.read_weights().values()
    feed = {"x": X, "labels": np.ones((6, 8), np.float32)}
    hidden = np.maximum(X @ first, 0)
    error = hidden @ second - 1
    assert session.step(feed) == pytest.approx(np.mean(error**2), rel=1e-5)
    np.testing.assert_allclose(
        session.read_weights()["w1"], second - 0.1 * hidden.T @ (2 * error / error.size), atol=1e-6
    )

    session.save_checkpoint(tmp_path / "checkpoint")
    losses = [session.step(feed) for _ in range(3)]
    assert session.steps == 4 and session.profile().losses[1:] == losses == session.losses[1:]
    session.save(tmp_path / "trained.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(["y"], {"x": X})
    session.set_learning_rate(0)
    assert session.step(feed) == pytest.approx(np.mean((y - 1) ** 2), rel=1e-5) == session.step(feed)
    session.load_checkpoint(tmp_path / "checkpoint")
    assert [session.step(feed) for _ in range(3)] == losses
    session.write_weights({"w1": np.zeros((8, 64), np.float32).T})
    assert session.step(feed) == 1


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    session = popsim.TrainingSession(mlp(), loss="mse", tiles=4)
    session.step({"x": X, "labels": np.full((6, 8), np.nan, np.float32)})
    assert session.trained == ["w0", "w1"]
    for save in (session.save, session.save_checkpoint):
        with pytest.raises(popsim.InvalidError, match="`w0` is not finite"):
            save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_a_saved_model_differs_only_in_its_weights(tmp_path):
    given = mlp()
    graph = given.graph
    for part in (given, graph, graph.node[0], graph.input[0], graph.output[0], graph.initializer[0]):
        part.doc_string = "text"
        part.metadata_props.add(key="key", value="value")
    graph.input[0].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="y")
    popsim.TrainingSession(given, loss="mse").save(tmp_path / "saved.onnx")
    # An empty domain is the same as none.
    given.opset_import[0].ClearField("domain")
    assert onnx.load(tmp_path / "saved.onnx") == given


@pytest.mark.parametrize("half", [False, True])
def test_gradients_have_their_true_size_at_a_fixed_loss_scale(half):
    feed = {"x": np.ones((2, 32), np.float32), "labels": np.ones((2, 8), np.float32)}
    plain = popsim.TrainingSession(mlp(), loss="mse", tiles=4).gradients(feed)
    scaled = popsim.TrainingSession(mlp(), loss="mse", tiles=4, loss_scaling=64, half=half).gradients(feed)
    np.testing.assert_allclose(scaled["w1"], plain["w1"], atol=5e-3 if half else 1e-7)
