"""The windows of convolutions and pools."""

from collections.abc import Sequence

from .._errors import InvalidError
from ._tensor import Shape, as_shape


def windows(sizes: Sequence[int], stride: Shape, dilation: Shape, padding: Shape) -> list[tuple[int, int, int, int]]:
    """A setting is one number for all dimensions, or one for each."""

    def for_each(setting: Shape) -> list[int]:
        numbers = as_shape(setting)
        if len(numbers) not in (1, len(sizes)):
            raise InvalidError(f"{numbers} is not one number, or one for each of {len(sizes)} dimensions")
        return numbers * len(sizes) if len(numbers) == 1 else numbers

    return list(zip(sizes, for_each(stride), for_each(dilation), for_each(padding), strict=True))
