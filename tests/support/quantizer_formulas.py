"""The casts and MX scale rules written out directly, and inputs that are hard for them."""

import ml_dtypes
import numpy as np

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, ELEMENTS, HIF8, code_values

F32 = np.float32
EMAX = {E4M3: 8, E5M2: 15, E2M1: 2, E1M2: 0}


def cast(values, dtype, mode="nearest"):
    """Return the array that a saturating cast gives. Small floats are found by searching their values."""
    element, values = ELEMENTS[dtype], np.asarray(values, np.float64)
    values = np.where(np.isnan(values), 0.0, values)
    if element.lowest is not None:
        rounded = {"nearest": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}[mode](values)
        return np.clip(rounded, element.lowest, element.largest).astype(np.int64).astype(element.array_type)

    sign_bit = 2 ** (element.bits - 1)
    positive = code_values(dtype)[:sign_bit].astype(np.float64)
    codes = np.argsort(positive)[: np.isfinite(positive).sum()]
    ladder, negative = positive[codes], np.signbit(values)
    size = np.minimum(np.abs(values), ladder[-1])
    below = np.searchsorted(ladder, size, side="right") - 1
    above = np.searchsorted(ladder, size, side="left")
    middle = (ladder[below] + ladder[above]) / 2
    if mode == "floor":
        up = negative
    elif mode == "away" or dtype is HIF8:
        up = size >= middle
    else:
        up = (size > middle) | ((size == middle) & (codes[below] % 2 == 1))
    chosen = codes[np.where(up, above, below)]
    signed = negative & (chosen != 0) if dtype is HIF8 else negative
    return (chosen + sign_bit * signed).astype(np.uint8).view(element.array_type)


def mx_scale_byte(amax, dtype, scale_alg, dst_type_max=0.0, *, truncate=False, grouped=False, low_bound=0.0):
    """Return one block's scale byte, and whether its codes are flushed to zeros."""
    if not np.isfinite(amax):
        return 255, False
    bits = int(F32(amax).view(np.uint32))
    if scale_alg == 0:
        byte = max((bits >> 23) - EMAX[dtype], 0)
        return byte, byte == 0
    if scale_alg == 2 and dst_type_max in (0, 6, 7):
        short = bits >> 16 if truncate else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        exponent, significand = short >> 7, 1 + (short & 0x7F) / 128
        byte = 0 if exponent < 2 else exponent - 2 + (significand > (1.75 if dst_type_max == 7 else 1.5))
        return byte, byte == 0
    limit = ELEMENTS[dtype].largest if scale_alg == 1 else dst_type_max
    floored = max(F32(amax), F32(low_bound)) if amax else F32(0)
    exponent, fraction = divmod(int((floored * (F32(1) / F32(limit))).view(np.uint32)), 2**23)
    if exponent:
        return exponent + (fraction > 0), False
    return int(fraction > 0x400000 and (scale_alg == 1 or grouped)), False


@np.errstate(all="ignore")
def mx_quantize(x, dtype, scale_alg, dst_type_max=0.0, block=32, mode="nearest", **rule):
    """Quantize along the last axis. Return the codes and one scale byte for each block."""
    x = x.astype(F32)
    scaled, scales = np.empty(x.shape), np.empty((*x.shape[:-1], -(-x.shape[-1] // block)), np.uint8)
    for *line, index in np.ndindex(scales.shape):
        where = (*line, slice(index * block, (index + 1) * block))
        byte, flushed = mx_scale_byte(np.abs(x[where]).max(), dtype, scale_alg, dst_type_max, **rule)
        scales[(*line, index)] = byte
        scaled[where] = x[where].astype(np.float64) * (np.nan if byte == 255 else 0 if flushed else 2.0 ** (127 - byte))
    return cast(scaled, dtype, mode), scales


@np.errstate(all="ignore")
def hard_rows(array_type, length, seed=0):
    """Return Gaussian rows of many sizes, then rows of zeros, NaN, infinities, subnormals, limits and ties."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(array_type)
    tiny, normal, largest = float(info.smallest_subnormal), float(info.smallest_normal), float(info.max)
    under = 1 - float(info.epsneg)

    def noise(size=1.0):
        return rng.uniform(-size, size, length)

    def topped(row, top):
        row[::16] = top
        return row

    rows = [rng.standard_normal(length) * 2.0**power for power in (-12, -3, 0, 0, 5, 11)]
    rows += [np.zeros(length), -np.zeros(length), np.copysign(0, noise()), np.full(length, 3.0), np.abs(noise()) + 2]
    rows += [topped(noise(), special) for special in (np.nan, np.inf, -np.inf)]
    rows += [np.rint(noise(1)) * tiny, np.rint(noise(100)) * tiny, noise(largest), topped(noise(), largest)]
    rows += [noise(normal * 2.0**power) for power in (0, 1, 2, 3, 8, 9, 10, 15, 16)]
    rows += [topped(noise(top), top * nudge) for top in (1, 6, 7, 448, 57344) for nudge in (under, 1, 1 / under**2)]
    # With these as amax the scale is 1, so multiples of a half or a quarter are ties.
    rows += [topped(np.rint(noise(min(top, 64)) * 4) / 4, top) for top in (1.75, 6, 7, 127, 448, 32768, 57344)]
    return np.array(rows).astype(array_type)
