"""Modules in the place of models, and programs that were written for onnxruntime."""

import copy
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import peft
import popsim
import pytest
import torch
import transformers
from torch import nn

STEPS = 10
RECIPE = {"lr": 1e-3, "betas": (0.9, 0.98), "eps": 1e-6, "weight_decay": 0.1}


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    batches = [({"src": torch.randn(4, 6, 32)}, torch.randint(32, (4, 6))) for _ in range(STEPS)]
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), batches


def distilbert_with_lora():
    sizes = {"vocab_size": 99, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 4}
    config = transformers.DistilBertConfig(**sizes, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"])
    model = peft.get_peft_model(transformers.DistilBertForSequenceClassification(config), adapters)

    def batch():
        mask = torch.arange(6) < torch.randint(2, 7, (4, 1))
        return {"input_ids": torch.randint(99, (4, 6)), "attention_mask": mask.long()}, torch.randint(2, (4,))

    return model, [batch() for _ in range(STEPS)]


def logits(model, inputs):
    output = model(**inputs)
    return getattr(output, "logits", output)


def train_in_pytorch(model, batches):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices, others = ([each for each in parameters if (each.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], **RECIPE)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 3, STEPS)
    losses = []
    for inputs, labels in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(logits(model, inputs).flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("make", [encoder, distilbert_with_lora])
def test_a_module_follows_pytorch_and_takes_its_weights_back(make):
    torch.manual_seed(0)
    model, batches = make()
    reference = copy.deepcopy(model)
    schedule = {"schedule": "cosine", "warmup": 3, "total_steps": STEPS, "spare_biases_and_norms": True}
    session = popsim.TrainingSession(
        model, example_inputs=batches[0][0], loss="cross-entropy", optimizer="adamw", **RECIPE, **schedule
    )
    losses = [session.step(inputs | {"labels": labels}) for inputs, labels in batches]
    np.testing.assert_allclose(losses, train_in_pytorch(reference, batches), atol=1e-5)
    assert sorted(session.trained) == sorted(name for name, each in model.named_parameters() if each.requires_grad)

    inputs = batches[0][0]
    before = logits(model, inputs).detach()
    session.copy_weights_to(model)
    after = logits(model, inputs).detach()
    np.testing.assert_allclose(after, logits(reference, inputs).detach(), atol=1e-4)
    assert (after - before).abs().max() > 1e-3
    (output,) = popsim.InferenceSession(model, example_inputs=inputs).run(None, inputs)
    np.testing.assert_allclose(output, after, atol=1e-5)


class Noisy(nn.Module):
    """It has one weight under two names, one that it does not use, and its own idea of training."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.unused.requires_grad_(False)

    def forward(self, x, shift):
        y = self.second(self.norm(self.first(x))) + shift
        return {"y": y * 2 if self.training else y, "x": x.relu()}


def test_an_evaluation_is_in_eval_mode_and_the_modules_own_mode_stays():
    torch.manual_seed(0)
    model, x = Noisy(), torch.randn(8, 4)
    session = popsim.TrainingSession(model, example_inputs=(x, x), loss="mse", lr=0.1, tiles=8)
    assert [arg.name for arg in session.get_inputs()] == ["x", "shift"]
    assert session.get_outputs()[0].name == "y"
    for _ in range(3):
        session.step({"x": x, "shift": -x, "labels": x})
    data = {name: torch.randn(19, 4) for name in ["x", "shift", "labels"]}
    found = session.evaluate(data)
    assert model.training and model.norm.training
    session.copy_weights_to(model)
    assert model.norm.running_mean.abs().sum() > 0
    expected = nn.functional.mse_loss(model.eval()(data["x"], data["shift"])["y"], data["labels"])
    assert found.loss == pytest.approx(expected.item(), rel=1e-5)

    other = nn.ModuleDict({"first": nn.Linear(4, 4)})
    untouched = other.first.weight.clone()
    with pytest.raises(popsim.InvalidError, match="has no parameter or buffer"):
        session.copy_weights_to(other)
    assert torch.equal(other.first.weight, untouched)


def test_every_function_takes_a_module():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.Linear(16, 4)), torch.randn(2, 16)
    model[0].requires_grad_(False)
    profile = popsim.profile(model, example_inputs=x, loss="mse")
    assert profile.to_dict()["title"] == "Sequential"
    assert {op["name"] for op in profile.ops if "update" in op["name"]} == {"update 2.weight", "update 2.bias"}
    assert popsim.fit(model, example_inputs=x).found
    assert popsim.compare_f32(model, {"input": x}, example_inputs=x, half=True).outputs[0]["cosine"] > 0.999
    flexible = popsim.TorchModel(model, x, dynamic_shapes=[{0: "batch"}])
    small, large = popsim.sweep(flexible, {"batch": [1, 8]})
    assert large["flops"] == 8 * small["flops"]
    with pytest.raises(TypeError, match="needs `example_inputs`"):
        popsim.profile(model)


def test_optimum_runs_on_a_popsim_session(tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4
    )
    model = transformers.BertModel(config).eval()
    inputs = {"input_ids": torch.randint(99, (2, 6)), "attention_mask": torch.ones(2, 6, dtype=torch.long)}
    popsim.InferenceSession(model, example_inputs=inputs).save(tmp_path / "model.onnx")
    config.save_pretrained(tmp_path)
    # This puts them back afterwards.
    for name in ["InferenceSession", "IOBinding"]:
        monkeypatch.setattr(onnxruntime, name, None)
    popsim.replace_onnxruntime(target="bow")
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    extractor = ORTModelForFeatureExtraction.from_pretrained(tmp_path)
    found = extractor(**inputs).last_hidden_state
    np.testing.assert_allclose(found, model(**inputs).last_hidden_state.detach(), atol=1e-5)
    assert extractor.session.profile().target.name == "bow"


def test_the_fine_tuning_example_learns():
    simulated, in_pytorch = runpy.run_path(Path(__file__).parents[1] / "examples/fine_tune.py")["main"]()
    assert simulated > 0.88
    assert simulated == pytest.approx(in_pytorch, abs=0.01)
