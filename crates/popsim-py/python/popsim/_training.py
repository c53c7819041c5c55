"""Training models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from . import _model, _native
from ._keywords import TrainingOptions
from ._model import Feed, ModelLike
from ._profile import Profile
from ._session import GRADIENT_PREFIX, Session
from ._torch import Module, TorchModel, copy_weights


@dataclass(frozen=True)
class Evaluation:
    """How well a model does on some examples."""

    loss: float
    accuracy: float | None
    """With the loss "cross-entropy", the share of labels that name the likeliest class."""
    step: int
    """The steps of training before it."""
    examples: int


class TrainingSession(Session):
    """Trains a model's weights on a simulated IPU.

    `loss` is a scalar tensor of the model, or "cross-entropy" or "mse" to add a mean loss on its first output. The
    array that an added loss compares with is fed under the name in `labels`, which is "labels" by default.
    """

    def __init__(self, model: ModelLike, *, example_inputs: object = None, **options: Unpack[TrainingOptions]) -> None:
        model = _model.with_examples(model, example_inputs)
        loaded, encoded = _model.prepare(model, None, options, TrainingOptions)
        super().__init__(loaded)
        self._trainer = _native.Trainer(loaded, encoded)
        # In `eval()` mode, `forward` may do anything else, so it is exported again to be evaluated or saved.
        self._to_evaluate = model if isinstance(model, TorchModel) and model.is_training() else None

    def step(self, input_feed: Feed) -> float:
        """Updates the weights once, and returns the loss from before that. After Ctrl-C the step still ends."""
        return self._trainer.step(_model.given(input_feed, self._inputs))

    def evaluate(self, data: Feed) -> Evaluation:
        """The loss and accuracy of the weights as they are now, on any number of examples along axis 0.

        They go through in batches as large as those of training, as in PyTorch's `eval()` mode.
        """
        self._export_in_eval_mode()
        return Evaluation(*self._trainer.evaluate(_model.given(data, self._inputs)))

    def _export_in_eval_mode(self) -> None:
        if self._to_evaluate is not None:
            self._trainer.evaluate_as(self._to_evaluate.export(trains=False))
            self._to_evaluate = None

    def run(self, names: Sequence[str] | None, input_feed: Feed) -> list[NDArray[Any]]:
        """Tensors as the next step would compute them, without taking it.

        A name is one of `tensor_names`, or `Gradient___` and one of them. None stands for the model's outputs.
        """
        wanted = self._declared(names)
        given = _model.given(input_feed, self._inputs)
        arrays = _model.returned(self._trainer.read_tensors(sorted({each.name for each in wanted}), given))
        return [_model.output(arrays, each) for each in wanted]

    def gradients(self, input_feed: Feed) -> dict[str, NDArray[Any]]:
        """The gradient of each tensor that is trained, by the tensor's name. The weights stay as they are."""
        names = self.trained
        gradients = self.run([GRADIENT_PREFIX + name for name in names], input_feed) if names else []
        return dict(zip(names, gradients, strict=True))

    @property
    def loss_scale(self) -> float | None:
        """That of the last step, if it is automatic."""
        return self._trainer.loss_scale()

    @property
    def steps(self) -> int:
        """The steps so far, those before a checkpoint included."""
        return self._trainer.steps()

    @property
    def trained(self) -> list[str]:
        """The tensors that the optimizer updates. Before the first step, that includes any which no gradient reaches."""
        return self._trainer.trained()

    @property
    def losses(self) -> list[float]:
        """The loss of each step since the session began or loaded a checkpoint."""
        return self._trainer.losses()

    def set_learning_rate(self, lr: float) -> None:
        """Changes the learning rate without compiling again. A schedule still multiplies it."""
        self._trainer.set_learning_rate(lr)

    def read_weights(self) -> dict[str, NDArray[Any]]:
        """Each weight that is trained and each running statistic, by name."""
        return _model.returned(self._trainer.read_weights())

    def write_weights(self, weights: Feed) -> None:
        """Replaces some weights. If any is refused, none is replaced."""
        self._trainer.write_weights(_model.given(weights))

    def copy_weights_to(self, module: Module) -> None:
        """Puts those weights into a `torch.nn.Module`, by their names. If any has no place there, none is copied."""
        copy_weights(self.read_weights(), module)

    def read_patterns(self) -> dict[str, NDArray[Any]]:
        """For each pruned weight, bools of its shape that say which elements are trained. The others stay zero."""
        return _model.returned(self._trainer.read_patterns())

    def set_pattern(self, weight: str, pattern: ArrayLike) -> None:
        """From now on, trains a matrix of weights only where `pattern` is not zero.

        What leaves the pattern becomes zero, and what joins it starts from zero. With `dynamic=True` that needs no new
        compilation, unless the pattern has smaller blocks than the compiled one, or so many more that they find no room.
        """
        self._trainer.set_pattern(_model.one(weight, pattern))

    @property
    def compilations(self) -> int:
        """How often the model has had to be compiled."""
        return self._trainer.compilations()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with its trained weights as ONNX, a module in `eval()` mode. NaN and infinity are refused."""
        self._export_in_eval_mode()
        self._trainer.save(os.fspath(path))

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights, the optimizer's state and the number of steps."""
        self._trainer.save_checkpoint(os.fspath(path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Continues from a checkpoint of the same model and kind of optimizer."""
        self._trainer.load_checkpoint(os.fspath(path))

    def profile(self) -> Profile:
        """The profile of a step, with the losses so far."""
        return Profile(self._trainer.profile())
