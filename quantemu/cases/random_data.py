"""Seeded numbers in the operators' dtypes."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases.tensors import CaseTensor, pack
from quantemu.formats import E8M0, ELEMENTS, INT8, INT64, UINT8, UINT64, DType, code_values
from quantemu.io.dtypes import code_type, is_integer
from quantemu.io.errors import InputError
from quantemu.jobs import Bytes
from quantemu.ops.scale_words import build_scale_words

_PIECE = 1 << 18
_LARGEST = float(np.finfo(np.float32).max)


def nearest(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the codes of the values of `dtype` that are closest to some numbers. A tie may go either way."""
    element = ELEMENTS[dtype]
    if element.bits <= 8 and dtype not in (INT8, UINT8):
        values = code_values(dtype)
        order = np.argsort(values, kind="stable")
        order = order[np.isfinite(values[order])].astype(np.uint8)
        return np.asarray(order[np.searchsorted(values[order][:-1] / 2 + values[order][1:] / 2, numbers)])
    if is_integer(dtype):
        limits = np.iinfo(element.array_type)
        numbers = np.clip(np.rint(np.nan_to_num(numbers)), limits.min, limits.max)
    return numbers.astype(element.array_type).view(code_type(dtype))


def row_counts(random: np.random.Generator, rows: int, experts: int) -> NDArray[np.int64]:
    """Share out rows unevenly, as a router does."""
    if not experts:
        return np.zeros(0, np.int64)
    return random.multinomial(rows, random.dirichlet(np.ones(experts))).astype(np.int64)


def _special_codes(numbers: Sequence[float], dtype: DType) -> NDArray[Any]:
    """As `nearest`, but with infinity and NaN where an 8-bit float has them."""
    codes = nearest(np.abs(numbers) if dtype is E8M0 else np.array(numbers, float), dtype)
    if ELEMENTS[dtype].bits == 8 and not is_integer(dtype):
        values = code_values(dtype)
        for place, number in enumerate(numbers):
            found = np.flatnonzero(np.isnan(values) if np.isnan(number) else values == number)
            codes[place] = found[0] if found.size and not np.isfinite(number) else codes[place]
    return codes


def uniform_bytes(
    random: np.random.Generator, tensor: CaseTensor, limits: Sequence[float], carried: DType | None = None
) -> Bytes:
    """Fill a tensor's buffer from (low, high, values that must appear...). A 64-bit tensor gets scale words."""
    low, high, *special = limits
    dtype = tensor.dtype if carried is None else carried
    if low > high:
        raise InputError(f"a range needs its low before its high, got {low} and {high}")
    constant = low == high or np.isnan(low) or np.isnan(high)
    if not constant:  # an infinite limit must appear, and the other numbers reach as far as float32 does
        special += [limit for limit in (low, high) if np.isinf(limit)]
        low, high = np.clip([low, high], -_LARGEST, _LARGEST)
    bits = ELEMENTS[dtype].bits
    count = prod(tensor.buffer_shape) * tensor.bits // bits
    if count * bits > np.iinfo(np.intp).max:
        raise MemoryError(f"{tensor} would take {tensor.nbytes} bytes")
    data = np.empty(tensor.nbytes, np.uint8)
    for start in range(0, count, _PIECE):
        size = min(_PIECE, count - start)
        numbers = np.full(1, low if low == high else np.nan) if constant else random.uniform(low, high, size)
        first = [] if start else special[:size]
        if dtype in (INT64, UINT64):
            codes, rest = (build_scale_words(np.array(part, np.float32)) for part in (first, numbers))
        else:
            codes = _special_codes(first, dtype)
            rest = (
                _special_codes(list(numbers), dtype)
                if constant
                else nearest(np.abs(numbers) if dtype is E8M0 else numbers, dtype)
            )
        piece = pack(np.concatenate([codes, np.broadcast_to(rest, size)[len(codes) :]]), dtype)
        data[start * bits // 8 :][: len(piece)] = piece
    return data
