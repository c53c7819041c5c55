"""Running and training models."""

import os
from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray
from typing_extensions import Unpack

from . import _model, _native
from ._errors import InvalidError, nearest
from ._model import Feed, ModelLike, NodeArg
from ._options import Options, TrainingOptions, encode
from ._profile import Profile


class _HasSignature:
    def __init__(self, model: _native.Model) -> None:
        self._inputs, self._outputs = _model.signature(model)

    def get_inputs(self) -> list[NodeArg]:
        """The model's inputs, which must all be fed. The labels of an added loss are not among them."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs."""
        return list(self._outputs)


class InferenceSession(_HasSignature):
    """A model on a simulated IPU, in the place of onnxruntime's session of this name.

    It compiles when it is first run, and again whenever an input's shape changes. onnxruntime's `sess_options`,
    `providers` and `provider_options` are accepted, and have no effect.
    """

    def __init__(
        self,
        model: ModelLike,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        **options: Unpack[Options],
    ) -> None:
        encoded, loaded = encode(options, Options), _model.load(model)
        super().__init__(loaded)
        self._session = _native.Session(loaded, encoded)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feed, run_options: object = None
    ) -> list[NDArray[Any]]:
        """The named outputs, or with None, all of them in the model's order. A sequence is a list of arrays."""
        known = {output.name: output for output in self._outputs}
        for name in output_names or ():
            if name not in known:
                raise InvalidError(f"output `{name}`: does not exist{nearest(name, list(known))}")
        outputs = _model.returned(self._session.run(_model.given(input_feed, self._inputs)))
        return [_model.output(outputs, known[name]) for name in output_names or known]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as it runs, so with what `prune` has made of it."""
        self._session.save(os.fspath(path))

    def get_providers(self) -> list[str]:
        """What onnxruntime would call the device."""
        return ["PopsimExecutionProvider"]

    def profile(self) -> Profile:
        """The profile of the last run, or before any, the one that the compiler predicts."""
        return Profile(self._session.profile())


class TrainingSession(_HasSignature):
    """Trains a model's weights on a simulated IPU.

    `loss` is a scalar tensor of the model, or "cross-entropy" or "mse" to add a mean loss on its first output. The
    array that an added loss compares with is fed under the name in `labels`, which is "labels" by default.
    """

    def __init__(self, model: ModelLike, **options: Unpack[TrainingOptions]) -> None:
        encoded, loaded = encode(options, TrainingOptions), _model.load(model)
        super().__init__(loaded)
        self._trainer = _native.Trainer(loaded, encoded)

    def step(self, input_feed: Feed) -> float:
        """Updates the weights once, and returns the loss from before that. After Ctrl-C the step still ends."""
        return self._trainer.step(_model.given(input_feed, self._inputs))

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
        """Changes the learning rate without compiling again."""
        self._trainer.set_learning_rate(lr)

    def read_weights(self) -> dict[str, NDArray[Any]]:
        """Each weight that is trained and each running statistic, by name."""
        return _model.returned(self._trainer.read_weights())

    def write_weights(self, weights: Feed) -> None:
        """Replaces some weights. If any is refused, none is replaced."""
        self._trainer.write_weights(_model.given(weights))

    def read_patterns(self) -> dict[str, NDArray[Any]]:
        """For each pruned weight, bools of its shape that say which elements are trained. The others stay zero."""
        return _model.returned(self._trainer.read_patterns())

    def set_pattern(self, weight: str, pattern: ArrayLike) -> None:
        """From now on, trains a matrix of weights only where `pattern` is not zero.

        What leaves the pattern becomes zero, and what joins it starts from zero. With `dynamic=True` that needs no new
        compilation, unless the pattern has smaller blocks than the compiled one, or so many more that they find no room.
        """
        self._trainer.set_pattern(_model.given({weight: pattern})[0])

    @property
    def compilations(self) -> int:
        """How often the model has had to be compiled."""
        return self._trainer.compilations()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with its trained weights, as ONNX. Weights that are NaN or infinite are refused."""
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
