"""The operators that put weights and scales into the form that a matmul reads. They move bits, and need no job."""

from typing import Any

from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, DType
from quantemu.jobs import Job
from quantemu.layouts import copy_into


def store(values: NDArray[Any], dtype: DType, out: NDArray[Any]) -> list[Job]:
    """Write the bits of `values` to an output. 4-bit codes are given one to a byte."""
    copy_into(values, out, pack=ELEMENTS[dtype].bits == 4)
    return []
