"""Look-up tables that the microkernels take, derived from the formats' values."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import DType, code_values

_CODE_TABLE = np.dtype(
    [
        ("values", np.float32, 256),
        ("tagged", np.uint16, 256),
        ("bytes", np.uint8, (2, 128)),
        ("byte_changes", np.uint8, (2, 128)),
        ("integers", np.int8, 16),
        ("unit_exponent", np.int32),
    ]
)


@cache
def code_table(dtype: DType, exponent: int = 0) -> NDArray[np.void]:
    """Return kernels.h's CodeTable for the dtype's values times 2 ** exponent."""
    values = np.ldexp(np.resize(code_values(dtype), 256), exponent)
    bfloat16 = np.where(np.isnan(values), 0x7FC0, values.view(np.uint32) >> 16)
    fraction_bits_used = sum((bfloat16 & tail) != 0 for tail in (0x10, 0x30, 0x70))
    table = np.zeros(1, _CODE_TABLE)
    table["values"] = values
    table["tagged"] = tagged = bfloat16 | fraction_bits_used
    table["bytes"] = table["byte_changes"] = tagged[:128] & 0xFF, tagged[:128] >> 8
    table["byte_changes"][..., 16:] ^= table["bytes"][..., :-16]
    if len(code_values(dtype)) == 16:
        table["integers"] = values[:16] / values[1]
        table["unit_exponent"] = np.frexp(values[1])[1] - 1
    return table


@cache
def byte_values(dtype: DType) -> NDArray[np.float32]:
    """Return the value of each byte. A 4-bit dtype is read from the low nibble."""
    return np.resize(code_values(dtype), 256)


@cache
def nearest_away_table(dtype: DType, saturate: bool = True) -> NDArray[np.uint8]:
    """Return the cast, ties away from zero, for each value of a float32's top 13 bits.

    Those bits decide it for a format with at most three fraction bits. Zero has one code, with no sign.
    """
    magnitudes = code_values(dtype)[:128]
    if not saturate:  # infinity is rounded to as the value that its code would otherwise have
        magnitudes = np.where(np.isinf(magnitudes), np.float32(49152), magnitudes)
    codes = np.flatnonzero(np.isfinite(magnitudes))
    codes = codes[np.argsort(magnitudes[codes])]
    midpoints = (magnitudes[codes[:-1]] + magnitudes[codes[1:]]) / np.float32(2)
    positive = codes[np.searchsorted(midpoints.view(np.uint32) >> 19, np.arange(4096), side="right")]
    positive[(0x7F800000 >> 19) + 1 :] = 0x80  # NaN
    return np.concatenate([positive, np.where(positive, positive | 0x80, 0)]).astype(np.uint8)
