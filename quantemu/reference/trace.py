"""Which outputs to compute, and how their intermediate values are reported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Called with a value's name, the values of all outputs being computed, and their block or group along k, if any.
Observer = Callable[[str, NDArray[Any], int | None], None]


def ignore(name: str, values: NDArray[Any], index: int | None) -> None:
    """The observer that keeps nothing."""


class Window(NamedTuple):
    """Some rows and columns of one problem's output. Values for it have shape (rows, columns)."""

    problem: int
    rows: Indices
    columns: Indices

    def take(self, values: NDArray[Any], tile: tuple[int, int] = (1, 1)) -> NDArray[Any]:
        """Return each output's entry in an array that broadcasts to (problems, row tiles, column tiles)."""
        return pick(values, self.problem, self.rows[:, None] // tile[0], self.columns[None, :] // tile[1])


def pick(values: NDArray[Any], *indices: int | Indices) -> NDArray[Any]:
    """Index an array as if it had been broadcast to its full shape, which has one axis for each index."""
    shape = (1,) * (len(indices) - np.ndim(values)) + np.shape(values)
    within = tuple(np.asarray(index) * (length > 1) for index, length in zip(indices, shape, strict=True))
    return np.asarray(np.reshape(values, shape)[within])
