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


def uniform_bytes(
    random: np.random.Generator, tensor: CaseTensor, limits: Sequence[float], carried: DType | None = None
) -> Bytes:
    """Fill a tensor's buffer from (low, high, values that must appear...). A 64-bit tensor gets scale words."""
    low, high, *special = limits
    if not -np.inf < high - low < np.inf or low > high:
        raise InputError(f"a range needs a finite low and high, in that order, got {low} and {high}")
    dtype = tensor.dtype if carried is None else carried
    count = prod(tensor.buffer_shape) * tensor.bits // ELEMENTS[dtype].bits
    numbers = random.uniform(low, high, count)
    numbers[: len(special)] = special[:count]
    if dtype in (INT64, UINT64):
        return pack(build_scale_words(numbers.astype(np.float32)), dtype)
    codes = nearest(np.abs(numbers) if dtype is E8M0 else numbers, dtype)
    if ELEMENTS[dtype].bits == 8 and not is_integer(dtype):
        for place, number in enumerate(special[:count]):
            if not np.isfinite(number):
                found = np.flatnonzero(
                    np.isnan(code_values(dtype)) if np.isnan(number) else code_values(dtype) == number
                )
                codes[place] = found[0] if found.size else codes[place]
    return pack(codes, dtype)
