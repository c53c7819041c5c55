"""Scripts that were written for onnxruntime, and the tensors that it cannot give."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import popsim
import pytest
from models import FLOAT, mlp
from onnx import helper, numpy_helper

X = np.random.default_rng(1).standard_normal((4, 32), np.float32)


def script(runtime, model):
    assert "CPUExecutionProvider" in runtime.get_available_providers()
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = runtime.InferenceSession(path_or_bytes=model, sess_options=options, providers=["CPUExecutionProvider"])
    session.set_providers(["CPUExecutionProvider"])
    meta = session.get_modelmeta()
    fields = ["producer_name", "graph_name", "domain", "description", "version", "custom_metadata_map"]
    facts = [runtime.get_device(), *(getattr(meta, field) for field in fields)]
    facts += [(arg.name, arg.type, arg.shape) for arg in session.get_inputs() + session.get_overridable_initializers()]
    feeds = [{"x": X}, {"x": X, "w1": np.ones((64, 8), np.float32)}, {"x": X}]
    binding = session.io_binding()
    binding.bind_cpu_input("x", -X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    return facts, [session.run(["y"], feed, runtime.RunOptions())[0] for feed in feeds] + binding.copy_outputs_to_cpu()


def test_a_script_gives_the_same_with_either_runtime():
    model = mlp()
    model.graph.input.append(helper.make_tensor_value_info("w1", FLOAT, [64, 8]))
    model.producer_name, model.domain, model.doc_string, model.model_version = "tool", "org.example", "Größe", 7
    helper.set_model_props(model, {"labels": "a,b"})
    own, theirs = (script(runtime, model.SerializeToString()) for runtime in (popsim, onnxruntime))
    assert own[0] == theirs[0]
    np.testing.assert_allclose(own[1], theirs[1], atol=1e-5)
    with pytest.raises(popsim.InvalidError, match="input `w0`: does not exist"):
        popsim.InferenceSession(model).run(None, {"x": X, "w0": np.ones((32, 64), np.float32)})


def test_settings_that_have_an_effect(tmp_path):
    options = popsim.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 4)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.optimized_model_filepath = str(tmp_path / "model.onnx")
    session = popsim.InferenceSession(mlp(), options, tiles=4)
    assert json.loads(Path(session.end_profiling()).read_text())
    assert popsim.InferenceSession(tmp_path / "model.onnx").get_outputs() == session.get_outputs()
    with pytest.raises(popsim.DeviceFault, match="terminate"):
        session.run(None, {"x": X}, popsim.RunOptions(terminate=True))


def test_any_tensor_and_gradient_is_read_by_name():
    model = mlp()
    w0, w1 = map(numpy_helper.to_array, model.graph.initializer)
    session = popsim.InferenceSession(model, tiles=4)
    product, y, weight = session.run(["product", "y", "w1"], {"x": X})
    np.testing.assert_allclose(product, X @ w0, atol=1e-5)
    np.testing.assert_array_equal(weight, w1)
    assert set(session.tensor_names) == {"x", "w0", "w1", "product", "hidden", "y"}
    with pytest.raises(popsim.InvalidError, match="nothing is being trained"):
        session.run(["Gradient___y"], {"x": X})

    trainer = popsim.TrainingSession(model, loss="mse", tiles=4)
    feed = {"x": X, "labels": np.zeros_like(y)}
    np.testing.assert_allclose(trainer.run(["Gradient___y"], feed)[0], 2 * y / y.size, atol=1e-6)
    np.testing.assert_allclose(trainer.gradients(feed)["w1"], product.clip(0).T @ (2 * y / y.size), atol=1e-6)
    assert trainer.evaluate(feed) == popsim.Evaluation(pytest.approx(np.square(y).mean()), None, 0, 4)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "`lr`: needs `loss`"),
        ({"loss": "mse", "spare_biases_and_norms": True}, "`spare_biases_and_norms`: needs `weight_decay`"),
        ({"loss": "mse", "schedule": "step"}, "`schedule`: is `step`, but must be one of constant, linear, cosine"),
        ({"loss": "mse", "betas": (0.9,)}, "`betas`: cannot be `0.9`: must be two numbers"),
        ({"loss": "mse", "schedule": "cosine"}, "needs `total_steps`"),
        ({"loss": "mse", "half": "yes"}, "`half`: .* must be True or False"),
        ({"loss": "mse", "dims": {"batch": -1}}, "`dims`: cannot be `batch=-1`"),
    ],
)
def test_options_are_checked_as_the_commands_flags_are(options, message):
    with pytest.raises(popsim.InvalidError, match=message):
        popsim.TrainingSession(mlp(), **options)
