"""Products with a sparse matrix whose pattern is known when compiling."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import InvalidError
from .._torch import as_array
from ._context import Cx
from ._tensor import Tensor, native_of


class Pattern:
    """The square blocks in which a matrix is not all zeros."""

    def __init__(self, matrix: ArrayLike, block: int = 1) -> None:
        array = as_array(matrix)
        if array.ndim != 2 or block < 1 or any(size % block for size in array.shape):
            raise InvalidError(f"pattern: {list(array.shape)} cannot be cut into blocks of {block}")
        self.shape: tuple[int, ...] = array.shape
        self.block = block
        self.positions: NDArray[np.intp] = np.argwhere(self._all_blocks(array).any(axis=(2, 3)))
        """The row and column of each block, counted in blocks."""

    def blocks_of(self, matrix: ArrayLike) -> NDArray[Any]:
        """A matrix's values in these blocks, as `matmul` takes them."""
        array = as_array(matrix)
        if array.shape != self.shape:
            raise InvalidError(f"the matrix has the shape {array.shape}, but the pattern {self.shape}")
        return self._all_blocks(array)[self.positions[:, 0], self.positions[:, 1]]

    def _all_blocks(self, matrix: NDArray[Any]) -> NDArray[Any]:
        rows, columns = (size // self.block for size in matrix.shape)
        return matrix.reshape(rows, self.block, columns, self.block).swapaxes(1, 2)


def matmul(cx: Cx, pattern: Pattern, blocks: Tensor, dense: Tensor) -> Tensor:
    """The matrix that has these `blocks`, times `dense`."""
    described = (pattern.shape, [pattern.block] * 2, pattern.positions.tolist())
    return Tensor(cx._native.sparse_matmul(described, native_of(blocks), native_of(dense)))
