"""Microscaling: a block of values becomes one E8M0 scale byte and a code for each value."""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, DType
from quantemu.jobs import Bytes, Floats, MxRule, Quantize, ScaleRule
from quantemu.reference.casts import quantize, round_to
from quantemu.reference.trace import Observer, ignore

_FRACTION = 2**23


def _bits(values: Floats) -> NDArray[np.int64]:
    return values.view(np.uint32).astype(np.int64)


@np.errstate(all="ignore")
def scale_bytes(amax: Floats, rule: MxRule, dtype: DType) -> Bytes:
    """Return the scale byte of each block, given its largest magnitude."""
    largest = ELEMENTS[dtype].largest
    assert largest is not None
    emax = math.frexp(largest)[1] - 1
    amax = np.where(amax == 0, amax, np.maximum(amax, np.float32(rule.lowest_amax)))
    if rule.rule is ScaleRule.FLOOR:
        scale = _bits(amax) // _FRACTION - emax
    elif rule.rule is ScaleRule.CARRY:
        high_bits = _bits(amax if rule.truncate_amax else round_to(amax, ml_dtypes.bfloat16)) >> 16
        scale = ((high_bits + rule.carry) >> 7) - emax
    else:
        exponent, fraction = np.divmod(_bits(amax * np.float32(rule.inverse_limit)), _FRACTION)
        normal_carry = (exponent > 0) & (exponent < 254) & (fraction > 0)
        subnormal_carry = (exponent == 0) & (fraction > _FRACTION // 2) & rule.subnormal_carry
        scale = exponent + (normal_carry | subnormal_carry)
    return np.where(np.isfinite(amax), np.maximum(scale, 0), 255).astype(np.uint8)


@np.errstate(all="ignore")
def quantize_blocks(
    values: Floats, block: int, rule: MxRule, store: Quantize, observe: Observer = ignore
) -> tuple[Bytes, Bytes]:
    """Quantize in blocks along the last axis. Return a code for each value and a scale byte for each block.

    What is observed has the shape of `values`: a block's amax and scale are repeated for each of its members.
    """
    length = values.shape[-1]
    amax = np.maximum.reduceat(np.abs(values), np.arange(0, length, block), axis=-1)
    scales = scale_bytes(amax, rule, store.dtype)
    owner = np.arange(length) // block
    scale = scales[..., owner]
    multiplier = np.ldexp(1.0, 127 - scale.astype(np.int32))
    if rule.rule is not ScaleRule.CEILING:
        multiplier[(scale == 0) & (amax[..., owner] < rule.flush_below)] = 0.0
    multiplier[scale == 255] = np.nan
    scaled = values.astype(np.float64) * multiplier
    codes = quantize(scaled, store)
    observe("mx amax", amax[..., owner], None)
    observe("mx scale", scale, None)
    observe("mx scaled", scaled, None)
    observe("code", codes, None)
    return codes, scales
