"""Look-up tables that the microkernels take, derived from the formats' values."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import E4M3, DType, code_values

_CODE_TABLE = np.dtype(
    [
        ("values", np.float32, 256),
        ("tagged", np.uint16, 256),
        ("bytes", np.uint8, (2, 128)),
        ("byte_changes", np.uint8, (2, 128)),
        ("integers", np.int8, 16),
        *((name, np.uint8, 16) for name in ("log_flips", "log_starts", "log_changes", "log_offsets")),
        *((name, np.int32) for name in ("unit_exponent", "log_exponent", "largest_log", "is_e4m3", "sign_shift")),
    ]
)


def _add_logarithms(table: NDArray[np.void], magnitudes: NDArray[np.float32], is_e4m3: bool) -> None:
    """Fill the fields that turn a code into its logarithm, as CodeTable describes them."""
    logs = (magnitudes.view(np.int32) >> 20).astype(np.int64)
    for code in np.flatnonzero(~np.isfinite(magnitudes)):  # these go on as the eight codes before them did
        logs[code] = logs[code - 1] + logs[code - 8] - logs[code - 9]
    lowest = logs.max() // 8 - 31
    logs -= 8 * lowest
    tiny = np.unique(logs[logs < 8])  # zero first
    table["log_offsets"][0, 1 : len(tiny)] = 64 + tiny[1:] - np.arange(1, len(tiny))
    table["log_offsets"][0, 8] = 64
    logs = np.where(logs < 8, np.searchsorted(tiny, logs), logs)
    table["log_exponent"], table["largest_log"] = lowest - 127, logs[np.isfinite(magnitudes)].max()
    table["is_e4m3"] = is_e4m3
    steps = np.arange(8)
    if is_e4m3:
        table["log_changes"][0, :9] = logs[:9] - np.arange(9)
        return
    # Eight codes in a row rise by ones, or else by one of two patterns, which HiFloat8 also has in other orders.
    patterns = {0x80: steps}
    for place, eight in enumerate(logs.reshape(16, 8)):
        rises = eight - eight.min()
        if not any(np.array_equal(np.sort(rises), pattern) for pattern in patterns.values()):
            first = 8 * (len(patterns) - 1)
            patterns[first] = np.sort(rises)
            table["log_changes"][0, first : first + 8] = patterns[first] - steps
        flip = int(rises.argmin())
        (first,) = (first for first, pattern in patterns.items() if np.array_equal(pattern[steps ^ flip], rises))
        table["log_flips"][0, place], table["log_starts"][0, place] = first | flip, (eight.min() - first) % 256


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
        table["sign_shift"] = 4
    table["unit_exponent"] = np.frexp(values[1])[1] - 1
    _add_logarithms(table, np.abs(values[:128]), dtype is E4M3)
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
