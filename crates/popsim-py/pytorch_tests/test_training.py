"""Exported models train as PyTorch trains them, or are refused."""

import copy

import modules
import numpy as np
import onnx
import onnxruntime
import popsim
import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 5
RATE = 0.05
EXPORTERS = {"default": {}, "unoptimized": {"optimize": False}, "older": {"dynamo": False}}
TRAINS, REFUSED, NOT_RECORDED = "trains", "refused", None

# What becomes of the files of the default and of the older exporter. Unoptimized files always train.
MODELS = {
    "encoder": (TRAINS, TRAINS),
    "lora": (TRAINS, REFUSED),
    "lora_on_sequences": (TRAINS, REFUSED),
    "lora_of_matrices": (TRAINS, REFUSED),
    "two_adapters_in_one_layer": (TRAINS, REFUSED),
    "tied_head": (TRAINS, TRAINS),
    "buffer_exponent_and_tied_head": (TRAINS, REFUSED),
    "clipping_levels": (TRAINS, REFUSED),
    "folded_views_and_functions": (TRAINS, REFUSED),
    "layer_used_twice": (TRAINS, TRAINS),
    "layers_that_share_a_weight": (TRAINS, REFUSED),
    "norms": (TRAINS, REFUSED),
    "batch_statistics": (TRAINS, NOT_RECORDED),
    "convolution_with_batch_norm": (REFUSED, REFUSED),
    "factor_of_one": (REFUSED, REFUSED),
    "equal_layers_on_one_input": (REFUSED, TRAINS),
    "unused_layer": (TRAINS, TRAINS),
    "straight_through": (TRAINS, NOT_RECORDED),
    "padding_row": (TRAINS, NOT_RECORDED),
    "recurrent": (TRAINS, TRAINS),
    "cross_attention": (REFUSED, REFUSED),
    "last_divisor_of_one": (REFUSED, REFUSED),
    "last_term_of_zero": (REFUSED, REFUSED),
    "last_factor_that_is_also_a_term": (REFUSED, REFUSED),
    "detached_copy": (REFUSED, NOT_RECORDED),
    "detached_block": (TRAINS, NOT_RECORDED),
    "function_of_both_a_value_and_its_detached_twin": (REFUSED, NOT_RECORDED),
    "table_without_gradients": (TRAINS, TRAINS),
    "symmetric_matrix_used_both_ways": (REFUSED, REFUSED),
    "shared_weight_with_equal_biases": (TRAINS, REFUSED),
    "shared_weight_and_bias": (TRAINS, TRAINS),
    "masked_weight": (REFUSED, REFUSED),
    "positions_with_padding": (REFUSED, NOT_RECORDED),
    "bounds_at_a_tie": (TRAINS, REFUSED),
    "minimum_at_a_tie": (TRAINS, REFUSED),
    "lora_scaled_by_buffers": (TRAINS, REFUSED),
    "exponents_in_two_shapes": (TRAINS, REFUSED),
}
# The file has only a part or another arrangement of these parameters, so the losses and outputs must speak for them.
REARRANGED = ("lstm.", "positions")
CASES = [
    (name, exporter, outcome)
    for name, (default, older) in MODELS.items()
    for exporter, outcome in [("default", default), ("unoptimized", TRAINS), ("older", older)]
    if outcome is not NOT_RECORDED
]


def exported(name, exporter, folder):
    torch.manual_seed(0)
    model, x = getattr(modules, name)()
    path = folder / "model.onnx"
    torch.onnx.export(copy.deepcopy(model), (x,), path, input_names=["x"], verbose=False, **EXPORTERS[exporter])
    labels = torch.randn(copy.deepcopy(model)(x).shape)
    return model, path, {"x": x.numpy(), "labels": labels.numpy()}


def train_in_pytorch(model, feed):
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(torch.tensor(feed["x"])), torch.tensor(feed["labels"]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def initializers(path):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


@pytest.mark.parametrize(("name", "exporter", "outcome"), CASES)
def test_five_steps_give_pytorchs_losses_and_weights(name, exporter, outcome, tmp_path):
    model, path, feed = exported(name, exporter, tmp_path)
    session = popsim.TrainingSession(path, loss="mse", lr=RATE)
    if outcome == REFUSED:
        with pytest.raises(popsim.InvalidError, match="optimize=False"):
            session.step(feed)
        return
    losses = [session.step(feed) for _ in range(STEPS)]
    np.testing.assert_allclose(losses, train_in_pytorch(model, feed), rtol=1e-4)

    saved = tmp_path / "saved.onnx"
    session.save(saved)
    onnx.checker.check_model(saved)
    weights = initializers(saved)
    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.grad is not None}
    compared = [name for name in trained if not name.startswith(REARRANGED)]
    assert name == "recurrent" or sorted(session.trained) == sorted(trained)
    for each in compared:
        np.testing.assert_allclose(weights[each].squeeze(), trained[each].squeeze(), atol=1e-4, err_msg=each)
    if name == "batch_statistics":
        for each in ["2.running_mean", "2.running_var"]:
            np.testing.assert_allclose(weights[each], model.get_buffer(each), atol=1e-4, err_msg=each)
    else:
        (output,) = onnxruntime.InferenceSession(saved).run(None, {"x": feed["x"]})
        np.testing.assert_allclose(output, model(torch.tensor(feed["x"])).detach(), atol=1e-4)

    # The saved model goes on as the session does.
    again = popsim.TrainingSession(saved, loss="mse", lr=RATE)
    np.testing.assert_allclose([again.step(feed), again.step(feed)], [session.step(feed), session.step(feed)], 1e-5)


@pytest.mark.parametrize("options", [{"freeze": ["*.base.*"]}, {"freeze": ["*"], "train": ["*.up.*", "*.down.*"]}])
def test_parameters_are_frozen_by_their_own_names(options, tmp_path):
    model, path, feed = exported("lora_on_sequences", "default", tmp_path)
    for name, weight in model.named_parameters():
        weight.requires_grad_("base" not in name)
    session = popsim.TrainingSession(path, loss="mse", lr=RATE, **options)
    np.testing.assert_allclose([session.step(feed) for _ in range(STEPS)], train_in_pytorch(model, feed), rtol=1e-4)
    assert len(session.trained) == 6


@pytest.mark.parametrize("name", ["table.weight", "head.weight"])
def test_either_name_freezes_a_tied_weight(name, tmp_path):
    _, path, feed = exported("tied_head", "default", tmp_path)
    session = popsim.TrainingSession(path, loss="mse", freeze=[name])
    session.step(feed)
    assert session.trained == ["norm.weight", "norm.bias"]


@pytest.mark.parametrize("exporter", ["default", "unoptimized"])
def test_a_block_without_gradients_is_refused_until_its_parameters_are_frozen(exporter, tmp_path):
    model, path, feed = exported("backbone_without_gradients", exporter, tmp_path)
    with pytest.raises(popsim.InvalidError, match="`first.weight` leads into a block under torch.no_grad"):
        popsim.TrainingSession(path, loss="mse").step(feed)
    session = popsim.TrainingSession(path, loss="mse", lr=RATE, freeze=["first.*"])
    np.testing.assert_allclose([session.step(feed) for _ in range(STEPS)], train_in_pytorch(model, feed), rtol=1e-4)


def test_the_rows_of_a_folded_lookup_do_not_pass_for_their_table(tmp_path):
    model, path, feed = exported("reversed_positions", "default", tmp_path)
    session = popsim.TrainingSession(path, loss="mse", lr=RATE)
    np.testing.assert_allclose([session.step(feed) for _ in range(STEPS)], train_in_pytorch(model, feed), rtol=1e-4)
    assert session.trained == ["table.weight/rows"]
    rows = session.read_weights()["table.weight/rows"]
    np.testing.assert_allclose(rows, model.table.weight.detach().flip(0), atol=1e-4)


def test_names_settle_what_the_older_exporter_leaves_in_doubt(tmp_path):
    model, path, feed = exported("factor_of_one", "older", tmp_path)
    session = popsim.TrainingSession(path, loss="mse", lr=RATE, train=["factor"])
    np.testing.assert_allclose([session.step(feed) for _ in range(STEPS)], train_in_pytorch(model, feed), rtol=1e-4)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse, torch.nn.Parameter, torch.Tensor.bfloat16])
def test_a_tensor_is_a_pattern_like_an_array(form):
    pattern = torch.zeros(32, 48)
    pattern[[1, 20], [40, 3]] = 1.0
    pattern[8:16, 16:32] = 2.0
    expected = popsim.plan_sparse(pattern=pattern.numpy(), batch=4, tiles=8)
    assert popsim.plan_sparse(pattern=form(pattern), batch=4, tiles=8).profile.to_dict() == expected.profile.to_dict()
