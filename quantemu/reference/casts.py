"""Round values to a storage type. Every function returns the stored codes as unsigned integers."""

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.formats import E4M3, E5M2, ELEMENTS, HIF8, DType, code_values
from quantemu.jobs import Bytes, CastFloat, Floats, Ints, Quantize, Rounding
from quantemu.reference.exact import Reals, exponent_of

Codes = NDArray[Any]

_finfo: Callable[[Any], Any] = ml_dtypes.finfo  # which has no annotations

_TO_INTEGER: Mapping[Rounding, Callable[[Reals], Reals]] = {
    Rounding.NEAREST_EVEN: np.rint,
    Rounding.NEAREST_AWAY: lambda x: np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5),
    Rounding.DOWN: np.floor,
    Rounding.UP: np.ceil,
    Rounding.TOWARD_ZERO: np.trunc,
}

# The lowest magnitude that rounds past the largest value, the code that it gets, and NaN's code.
_UNSATURATED = {E4M3: (np.nextafter(464, 465), 0x7F, 0x7F), E5M2: (61440, 0x7C, 0x7F), HIF8: (40960, 0x6F, 0x80)}


@np.errstate(all="ignore")
def round_to(values: Floats | Reals, array_type: Any) -> Floats:
    """Round once, ties to even, to a binary float type no wider than float32. Overflow gives infinity."""
    limits = _finfo(array_type)
    exact = np.asarray(values, np.float64)
    unit = np.ldexp(1.0, np.maximum(exponent_of(exact), limits.minexp) - limits.nmant)
    nearest = np.rint(exact / unit) * unit
    return np.where(np.abs(nearest) > float(limits.max), np.copysign(np.inf, exact), nearest).astype(np.float32)


def cast_float(values: Floats, store: CastFloat) -> Codes:
    """Store as float32, float16 or bfloat16."""
    element = ELEMENTS[store.dtype]
    if store.keep_nan:
        return values.view(np.uint32)
    nearest = round_to(values, element.array_type)
    if store.saturate:
        largest = np.float32(_finfo(element.array_type).max)
        nearest = np.clip(nearest, -largest, largest)
    nearest = np.where(np.isnan(nearest), np.float32(0.0 if store.nan_to_zero else np.nan), nearest)
    return nearest.astype(element.array_type).view(f"uint{element.bits}")


@np.errstate(all="ignore")
def quantize(values: Floats | Reals, store: Quantize) -> Codes:
    """Store as an integer or a small float, one code to an element."""
    element = ELEMENTS[store.dtype]
    assert element.largest is not None
    exact = np.where(np.isnan(values), 0.0, np.asarray(values, np.float64))
    if element.lowest is None:
        codes = _small_float(np.clip(exact, -element.largest, element.largest), store)
        if store.saturate:
            return codes
        lowest_overflow, overflow, nan = _UNSATURATED[store.dtype]
        codes = np.where(np.abs(exact) >= lowest_overflow, overflow | codes & 0x80, codes)
        return np.where(np.isnan(values), nan, codes).astype(np.uint8)
    integers = _TO_INTEGER[store.rounding](np.clip(exact, element.lowest, element.largest)).astype(np.int64)
    return np.asarray(integers % 2**element.bits, f"uint{max(element.bits, 8)}")


def _small_float(values: Reals, store: Quantize) -> Bytes:
    """Choose between the two codes whose magnitudes lie either side of each value."""
    table = code_values(store.dtype).astype(np.float64)
    sign_bit = len(table) // 2
    ladder = np.argsort(table[:sign_bit])[: np.isfinite(table[:sign_bit]).sum()]
    magnitude, negative = np.abs(values), np.signbit(values)
    below = ladder[np.searchsorted(table[ladder], magnitude, side="right") - 1]
    above = ladder[np.searchsorted(table[ladder], magnitude, side="left")]
    middle = (table[below] + table[above]) / 2
    go_above = {
        Rounding.NEAREST_EVEN: (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0)),
        Rounding.NEAREST_AWAY: magnitude >= middle,
        Rounding.DOWN: negative,
        Rounding.UP: ~negative,
        Rounding.TOWARD_ZERO: np.False_,
    }[store.rounding]
    codes = np.where(go_above, above, below)
    if store.dtype is HIF8:  # what would be its negative zero is NaN
        negative = negative & (codes != 0)
    return np.asarray(codes + sign_bit * negative, np.uint8)


@np.errstate(all="ignore")
def requantize(values: Floats, offsets: Ints, signed: Ints) -> Bytes:
    """Store as `Requantize` says. The offsets and signs broadcast against the values."""
    q = np.clip(np.rint(np.where(np.isnan(values), 0, values)), -256, 255).astype(np.int64) + offsets
    return np.asarray(np.where(signed, np.clip(q, -128, 127), np.clip(q, 0, 255)) % 256, np.uint8)


def to_bytes(codes: Codes, dtype: DType | None = None) -> Bytes:
    """Return the bytes that hold codes. Those of a 4-bit dtype pair up along the last axis, low nibble first."""
    if dtype is not None and ELEMENTS[dtype].bits == 4:
        return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)
    return np.ascontiguousarray(codes).view(np.uint8)
