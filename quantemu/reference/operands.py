"""Read the codes of an operand from wherever they lie, and give their values."""

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, code_values
from quantemu.jobs import Bytes, Operand
from quantemu.reference.trace import Indices


def read_codes(operand: Operand, problem: int, lines: Indices, k: int) -> Bytes:
    """Return the codes of some rows of a left matrix, or columns of a right one, as (lines, k)."""
    line, depth = lines[:, None], np.arange(k, dtype=np.int64)[None, :]
    outer, inner = (line, depth) if operand.k_is_inner else (depth, line)
    start = operand.starts[problem if len(operand.starts) > 1 else 0]
    position = start + outer * operand.outer_stride
    if operand.block:
        position = position + inner // operand.block * operand.block_stride
        inner = inner % operand.block
    position = position + inner * operand.inner_stride
    data = operand.buffer(problem)
    held = data[position] if operand.bits == 8 else data[position // 2] >> (position % 2 * 4)
    return np.asarray(held & (2 ** ELEMENTS[operand.dtype].bits - 1), np.uint8)


def read_values(operand: Operand, problem: int, lines: Indices, k: int) -> NDArray[np.float64]:
    """Return the values of the codes that `read_codes` gives."""
    return code_values(operand.dtype).astype(np.float64)[read_codes(operand, problem, lines, k)]
