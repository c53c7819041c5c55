"""What both kinds of session know of their model."""

import json
from collections.abc import Sequence

from . import _model, _native
from ._errors import InvalidError, nearest
from ._model import NodeArg
from ._onnxruntime import ModelMetadata

GRADIENT_PREFIX = "Gradient___"


class Session:
    def __init__(self, model: _native.Model) -> None:
        self._inputs, self._outputs, self._overridable = _model.signature(model)
        self._metadata = ModelMetadata(**json.loads(model.metadata()))
        self._tensor_names = dict.fromkeys(model.tensor_names())

    def get_inputs(self) -> list[NodeArg]:
        """The model's inputs, which must all be fed. The labels of an added loss are not among them."""
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs."""
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        """What the file says about itself."""
        return self._metadata

    @property
    def tensor_names(self) -> list[str]:
        """Each input, initializer and node's output. `run` can return any of them."""
        return list(self._tensor_names)

    def _declared(self, names: Sequence[str] | None) -> list[NodeArg]:
        """The tensors that a run is asked for."""
        if isinstance(names, str):
            raise TypeError(f"names are given as a list, as in [{names!r}]")
        outputs = {output.name: output for output in self._outputs}
        return [outputs.get(name) or NodeArg(name, "tensor", []) for name in names or outputs]

    def _check_exists(self, name: str) -> None:
        if name not in self._tensor_names and name.removeprefix(GRADIENT_PREFIX) not in self._tensor_names:
            raise InvalidError(f"output `{name}`: does not exist{nearest(name, self._tensor_names)}")
