"""What PyTorch's exporter would lose of a module is kept, or refused."""

import copy

import numpy as np
import onnxruntime
import popsim
import pytest
import torch
from torch import nn
from torch.nn import functional

torch.manual_seed(0)
X, LABELS = torch.randn(6, 8) + 1, torch.tensor([0, 3, -100, 1, 1, 2])
BATCH = {"x": X, "labels": LABELS}


class Made(nn.Module):
    """Two linear layers, a `body` that uses them, and further members."""

    def __init__(self, body, **members):
        super().__init__()
        self.body, self.first, self.last = body, nn.Linear(8, 8), nn.Linear(8, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


def between(function, **members):
    return Made(lambda own, x: own.last(function(own, own.first(x))), **members)


def trainer(module, **options):
    return popsim.TrainingSession(module, example_inputs=X, loss="cross-entropy", lr=0.1, tiles=8, **options)


def assert_trains_as_in_pytorch(module, **options):
    reference, session = copy.deepcopy(module), trainer(module, **options)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        functional.cross_entropy(reference(X), LABELS).backward()
        optimizer.step()
        session.step(BATCH)
    session.copy_weights_to(module)
    for name, expected in reference.state_dict().items():
        if expected.is_floating_point():
            np.testing.assert_allclose(module.state_dict()[name], expected, atol=1e-5, err_msg=name)


def squaring(factor):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return factor * context.saved_tensors[0] * gradient

    return between(lambda _, x: Square.apply(x))


def hooked(hook):
    module = between(lambda _, x: x)
    module.first.weight.register_hook(hook)
    return module


def with_hook_inside(_, x):
    x.register_hook(torch.neg)
    return x


def averaging(own, x):
    own.mean.lerp_(x.detach().mean(0), 0.5)
    return x - own.mean


def embedding(**options):
    return between(lambda own, x: x + own.table((x[:, 0] > 0).long()), table=nn.Embedding(2, 8, **options))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (squaring(-2), "`Square.backward`"),
        (hooked(torch.neg), "a hook on a parameter"),
        (between(with_hook_inside), "a hook on a tensor"),
        (embedding(scale_grad_by_freq=True), "`scale_grad_by_freq`"),
        (between(averaging, mean=nn.Buffer(torch.zeros(8))), "changes `mean` in place"),
        (
            between(lambda own, x: own.norm(x[:, None])[:, 0], norm=nn.InstanceNorm1d(1, track_running_stats=True)),
            "changes `norm.running_mean` in place",
        ),
    ],
)
def test_what_training_would_lose_is_refused(module, cause):
    with pytest.raises(popsim.InvalidError, match=cause):
        trainer(module)
    (output,) = popsim.InferenceSession(copy.deepcopy(module), example_inputs=X).run(None, {"x": X})
    assert output.shape == (6, 4)


@pytest.mark.parametrize(
    "module",
    [
        squaring(2),
        hooked(lambda gradient: None),
        between(lambda own, x: x - x.mean(0) + own.mean, mean=nn.Parameter(torch.ones(8))),
        between(lambda own, x: own.norm(x) + own.norm(x.square()), norm=nn.BatchNorm1d(8)),
    ],
)
def test_a_true_backward_a_watching_hook_a_clashing_name_and_a_norm_that_runs_twice_train(module):
    assert_trains_as_in_pytorch(module)


@pytest.mark.parametrize(("reduction", "weights"), [("mean", torch.arange(1.0, 5.0)), ("mean", None), ("sum", None)])
@pytest.mark.parametrize("labels", [LABELS, torch.randn(6, 4).softmax(1)])
def test_label_smoothing_is_kept(reduction, weights, labels):
    loss = nn.CrossEntropyLoss(weights, reduction=reduction, label_smoothing=0.3)
    module = Made(lambda own, x: own.loss(own.last(x), labels), loss=loss)
    session = popsim.TrainingSession(module, example_inputs=X, loss="output", tiles=8)
    expected = module(X)
    expected.backward()
    np.testing.assert_allclose(session.gradients({"x": X})["last.weight"], module.last.weight.grad, atol=1e-5)
    assert session.step({"x": X}) == pytest.approx(expected.item(), rel=1e-5)


def test_outputs_have_the_names_of_their_keys():
    def body(own, x):
        y = own.last(own.first(x))
        return {"loss": None, "linear": y, "same": y, "states": (x + 1, x + 2), "x": x}

    module = Made(body)
    session = popsim.InferenceSession(module, example_inputs=X)
    y = module(X)["same"].detach()
    expected = {"linear": y, "same": y, "states_0": X + 1, "states_1": X + 2, "x_output": X}
    assert [output.name for output in session.get_outputs()] == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(session.run([name], {"x": X})[0], values, atol=1e-5)


def test_one_tensor_may_be_the_example_of_two_nested_inputs():
    cell, zeros, state = nn.LSTMCell(8, 4), torch.zeros(6, 4), (torch.randn(6, 4), torch.randn(6, 4))
    session = popsim.InferenceSession(cell, example_inputs=(X, (zeros, zeros)))
    feed = dict(zip([each.name for each in session.get_inputs()], [X, *state], strict=True))
    np.testing.assert_allclose(session.run(None, feed), torch.stack(cell(X, state)).detach(), atol=1e-5)


def test_a_module_is_saved_in_eval_mode(tmp_path):
    module = between(lambda own, x: own.drop(own.norm(x)), drop=nn.Dropout(), norm=nn.BatchNorm1d(8))
    session = trainer(module)
    session.step(BATCH)
    session.save(tmp_path / "trained.onnx")
    session.copy_weights_to(module)
    (output,) = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, {"x": X.numpy()})
    np.testing.assert_allclose(output, module.eval()(X).detach(), atol=1e-5)


def test_nodes_are_named_after_their_modules():
    block = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))
    module = between(lambda own, x: own.blocks[0](x), blocks=nn.ModuleList([block]))
    layers = {op["name"].rpartition("/")[0] for op in popsim.profile(module, example_inputs=X).ops}
    assert layers >= {"/first", "/blocks.0.0", "/blocks.0.1", "/last"}
