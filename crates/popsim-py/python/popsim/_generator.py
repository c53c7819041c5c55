"""Generating text, with the key-value cache on the device."""

import json
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from numpy.typing import ArrayLike
from typing_extensions import Unpack

from . import _model, _native
from ._keywords import Options
from ._model import ModelLike
from ._options import GenerationOptions, encode
from ._profile import Profile, framed

Prompts: TypeAlias = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]


class Generation:
    """What was generated, and what that costs on the device. Jupyter shows it as the report."""

    tokens: list[list[int]]
    """The new ids of each prompt, with its end token if it came to one."""
    text: list[str] | None
    """Those as text, if there is a tokenizer."""
    fits: bool
    time_to_first_token: float
    time_per_token: float
    """The seconds for each later token."""
    tokens_per_second: float
    """For the whole batch."""
    batch_size: int
    context: int
    prefill_chunk: int
    cache_bytes: int
    largest_batch: int
    largest_context: int
    largest_is_checked: bool
    """Whether `find_largest` has found those two by compiling. Otherwise they are extrapolated."""
    changes: dict[str, Any]
    """The options that `fit` has set."""
    prefill: Profile
    decode: Profile
    """One step."""

    def __init__(self, figures: str, prefill: str, decode: str) -> None:
        found = json.loads(figures)
        self._answers = [(name, value) for name, value in found.pop("answers")]
        self._profiles = prefill, decode
        vars(self).update(found, prefill=Profile(prefill), decode=Profile(decode))

    def __repr__(self) -> str:
        return "\n".join(
            [*(self.text or map(str, self.tokens)), *(f"{name}: {value}" for name, value in self._answers)]
        )

    def _html(self) -> str:
        return _native.generation_html(self._answers, *self._profiles)

    def _repr_html_(self) -> str:
        return framed(self._html())

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Writes one web page with both phases."""
        _native.write_text(os.fspath(path), self._html())


def _by_kind(prompts: Prompts | None) -> dict[str, object]:
    """Text or ids, as a list with an entry for each prompt."""
    if prompts is None:
        return {}
    given = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    listed = [given] if isinstance(given, str) or all(isinstance(each, Integral) for each in given) else list(given)
    return {"texts" if all(isinstance(each, str) for each in listed) else "ids": listed}


class Generator:
    """A language model on a simulated IPU.

    `model` is a decoder with a cache, or its folder. The encoder, the tokenizer and the configuration are found from there.
    It compiles when it is first used, and again for another size of batch, prompt or context, or way of choosing tokens.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        example_inputs: object = None,
        **options: Unpack[Options],
    ) -> None:
        encoded = encode(options, Options)
        self._shared = {key: options.get(key) for key in ("allow_out_of_memory", "batch_size", "seed")}
        self._generator = _native.Generator(
            _model.load_text(_model.with_examples(model, example_inputs), tokenizer), encoded
        )

    def generate(
        self,
        prompt: Prompts | None = None,
        *,
        features: ArrayLike | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """Goes on from a text, a list of ids, or a batch of either. An encoder of sound takes `features`."""
        return self._run(prompt, features, options, profile_only=False)

    def profile(
        self,
        prompt: Prompts | None = None,
        *,
        features: ArrayLike | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generation:
        """As `generate`, but it only compiles, and returns whether or not the model fits."""
        return self._run(prompt, features, options, profile_only=True)

    def _run(
        self, prompt: Prompts | None, features: ArrayLike | None, options: GenerationOptions, *, profile_only: bool
    ) -> Generation:
        shared = {key: value for key, value in self._shared.items() if key not in options}
        encoded = encode(options, GenerationOptions, **shared, **_by_kind(prompt), profile_only=profile_only)
        return Generation(
            *self._generator.run(encoded, _model.given({} if features is None else {"features": features}))
        )
