"""Casts by other libraries, and the inputs on which ours are held to them."""

import ml_dtypes
import numpy as np
import pytest

from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32, UINT8
from quantemu.jobs import CastFloat, Quantize, Rounding

CHECKED_STORES = [
    *[CastFloat(dtype) for dtype in (FP32, FP16, BF16)],
    *[Quantize(dtype) for dtype in (INT8, UINT8, INT4, INT32, E4M3, E5M2, E2M1, E1M2)],
    *[Quantize(HIF8, Rounding.NEAREST_AWAY, saturate) for saturate in (True, False)],
    *[Quantize(dtype, saturate=False) for dtype in (E4M3, E5M2)],
]


def cast_inputs():
    """Return every float16, every bfloat16, and float32 values on and beside every tie of a narrower type."""
    patterns = np.arange(2**16, dtype=np.uint16)
    halves = patterns.view(np.float16).astype(np.float32).view(np.uint32)
    tails = np.array([1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    subnormal_ties = (np.arange(-2048, 2048, dtype=np.float32) * 2.0**-25).view(np.uint32)
    wide = [patterns.astype(np.uint32)[:, None] << 16 | tails]
    wide += [ties + np.uint32(step) - 1 for ties in (halves + 0x1000, subnormal_ties) for step in range(3)]
    return [
        patterns.view(np.float16),
        patterns.view(ml_dtypes.bfloat16),
        np.concatenate([each.ravel() for each in wide]).view(np.float32),
    ]


@np.errstate(all="ignore")
def library_codes(values, store):
    """Return one code for each value. The libraries don't saturate and keep NaN, so those are dealt with first."""
    element = ELEMENTS[store.dtype]
    values = values.astype(np.float32)
    unsigned = f"uint{max(element.bits, 8)}"
    if isinstance(store, CastFloat):
        return np.where(np.isnan(values), np.float32(np.nan), values).astype(element.array_type).view(unsigned)
    is_nan = np.isnan(values)
    values = np.where(is_nan, np.float32(0), values)
    if element.lowest is not None:
        nearest = np.rint(values.astype(np.float64)).clip(element.lowest, element.largest)
        return nearest.astype(np.int64).astype(element.array_type).view(unsigned) & (2**element.bits - 1)
    array_type = element.array_type
    if array_type is np.uint8:
        array_type = getattr(pytest.importorskip("en_dtypes"), element.name)
    if not store.saturate:
        nan = np.uint8(0x80 if store.dtype is HIF8 else 0x7F)
        return np.where(is_nan, nan, values.astype(array_type).view(np.uint8))
    return values.clip(-element.largest, element.largest).astype(array_type).view(np.uint8)
