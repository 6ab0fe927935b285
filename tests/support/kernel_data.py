"""Element codes, scale bytes and float values, each kind aimed at a branch or border of the arithmetic."""

import numpy as np
from support.kernel_memory import ceil_div

from quantemu.formats import E1M2, E2M1, E4M3, E5M2, ELEMENTS, HIF8, code_values
from quantemu.jobs import MX_BLOCK, MxRule, Quantize, Rounding, ScaleRule
from quantemu.reference.casts import quantize
from quantemu.reference.mx import quantize_blocks

FLOAT_PAIRS = [
    *[(a, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2)],
    (HIF8, HIF8),
    (E4M3, E2M1),
    (E5M2, E2M1),
    *[(a, b) for a in (E2M1, E1M2) for b in (E2M1, E1M2)],
]

ODD_FLOATS = np.array(
    [
        *[0x00000000, 0x00000001, 0x00400000, 0x007FFFFF, 0x00800000, 0x00800001, 0x00FFFFFF, 0x01000000],
        *[0x33000000, 0x33000001, 0x387FE000, 0x3F000000, 0x3F7FFFFF, 0x3F800000, 0x3F808000, 0x3F818000],
        *[0x3FC00000, 0x40200000, 0x42FF0000, 0x43E00000, 0x43E80000, 0x477FE000, 0x477FF000, 0x4B7FFFFF],
        *[0x4EFFFFFF, 0x4F000000, 0x7E800000, 0x7F000000, 0x7F7F8000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000, 0x7F800001],
    ],
    np.uint32,
)
ODD_FLOATS = np.concatenate([ODD_FLOATS, ODD_FLOATS | 0x80000000]).view(np.float32)


def sprinkle(rng, array, values, share):
    """Replace a share of the elements by draws from `values`."""
    values = np.asarray(values, array.dtype)
    return np.where(rng.random(array.shape) < share, rng.choice(values, array.shape), array)


def floats(rng, shape, size=1.0, odd=0.0):
    """Return Gaussian float32 values with a share of zeros, subnormals, ties, limits, infinities and NaNs."""
    return sprinkle(rng, (rng.standard_normal(shape) * size).astype(np.float32), ODD_FLOATS, odd)


def random_codes(rng, dtype, shape):
    return rng.integers(0, 2 ** ELEMENTS[dtype].bits, shape, dtype=np.uint8)


def _ladder(dtype):
    """Return the finite codes without a sign bit, from zero to the largest."""
    values = code_values(dtype)[: len(code_values(dtype)) // 2]
    return np.argsort(values)[: np.isfinite(values).sum()].astype(np.uint8)


def _signed(rng, dtype, codes):
    negative = (rng.random(codes.shape) < 0.5) & ((codes != 0) | (dtype is not HIF8))
    return codes | negative.astype(np.uint8) << (ELEMENTS[dtype].bits - 1)


def _quantized(dtype, values):
    if dtype is HIF8:
        return quantize(values, Quantize(HIF8))
    return quantize_blocks(values.astype(np.float32), MX_BLOCK, MxRule(ScaleRule.FLOOR), Quantize(dtype))[0]


def _per_block(values, k):
    return np.repeat(values, MX_BLOCK, axis=-1)[..., :k]


def _blocks(shape):
    return (*shape[:-1], ceil_div(shape[-1], MX_BLOCK))


def gaussian(rng, dtype, shape):
    return _quantized(dtype, rng.standard_normal(shape))


def outliers(rng, dtype, shape):
    return _quantized(dtype, rng.standard_normal(shape) * sprinkle(rng, np.ones(shape), [30, 300, 1e4], 0.02))


def heavy_tails(rng, dtype, shape):
    return _quantized(dtype, rng.standard_t(2, shape) * rng.lognormal(0, 1, shape[-1]))


def unscaled(rng, dtype, shape):
    """Values cast as they are, each line of its own size, so that some are mostly subnormal."""
    sizes = code_values(dtype)[1] * 2 ** rng.uniform(0, 14, (*shape[:-1], 1))
    rounding = Rounding.NEAREST_AWAY if dtype is HIF8 else Rounding.NEAREST_EVEN
    return quantize((rng.standard_normal(shape) * sizes).astype(np.float32), Quantize(dtype, rounding))


def uniform(rng, dtype, shape):
    return _signed(rng, dtype, rng.choice(_ladder(dtype), shape))


def sparse(rng, dtype, shape):
    return _signed(rng, dtype, rng.choice(_ladder(dtype), shape) * (rng.random(shape) < 0.2))


def zero_blocks(rng, dtype, shape):
    kept = _per_block(rng.random(_blocks(shape)) < 0.5, shape[-1])
    return np.where(kept, gaussian(rng, dtype, shape), _signed(rng, dtype, np.zeros(shape, np.uint8)))


def tiny_among_large(rng, dtype, shape):
    """Blocks hold anything from no tiny element to nothing else."""
    ladder = _ladder(dtype)
    share = _per_block(rng.choice([0, 0.03, 0.03, 0.1, 0.5, 1], _blocks(shape)), shape[-1])
    codes = rng.choice(ladder[-len(ladder) // 4 :], shape)
    return _signed(rng, dtype, sprinkle(rng, codes, ladder[: len(ladder) // 5 + 1], share))


def bands(rng, dtype, shape):
    """Each block spans its own range of exponents, so that every width of range occurs at every height."""
    ladder = _ladder(dtype)
    ends = [_per_block(end, shape[-1]) for end in np.sort(rng.integers(len(ladder), size=(2, *_blocks(shape))), 0)]
    return _signed(rng, dtype, ladder[rng.integers(ends[0], ends[1] + 1)])


def maximal(rng, dtype, shape):
    """Blocks of one large code, whose sums need the most room. Some hold one small element."""
    ladder = _ladder(dtype)
    codes = _per_block(_signed(rng, dtype, rng.choice(ladder[[-1, -1, -1, -2, -8]], _blocks(shape))), shape[-1])
    return sprinkle(rng, codes, ladder, 0.01)


def cancelling(rng, dtype, shape):
    """A few magnitudes with either sign, so that blocks and running sums often come to zero or near it."""
    ladder = _ladder(dtype)
    codes = sprinkle(rng, np.full(shape, ladder[-2]), ladder[: len(ladder) // 2], 0.03)
    return _signed(rng, dtype, codes * (rng.random(shape) < 0.5))


def special(rng, dtype, shape):
    codes = zero_blocks(rng, dtype, shape)
    odd = np.flatnonzero(~np.isfinite(code_values(dtype)))
    if not len(odd):
        return codes
    infinite = np.flatnonzero(np.isinf(code_values(dtype)))
    return sprinkle(rng, codes, [*odd, *infinite, *infinite, *infinite], 0.6 / shape[-1])


ELEMENT_KINDS = {
    kind.__name__: kind
    for kind in (
        gaussian,
        outliers,
        heavy_tails,
        unscaled,
        uniform,
        sparse,
        zero_blocks,
        tiny_among_large,
        bands,
        maximal,
        cancelling,
        special,
    )
}


def _around(low, high, spread):
    """Each line has a centre between `low` and `high`, and its blocks lie within `spread` of that."""

    def draw(rng, shape):
        centres = rng.integers(low, high + 1, (*shape[:2], 1, 1))
        return np.clip(centres + rng.integers(-spread, spread + 1, shape), 0, 254).astype(np.uint8)

    return draw


# Each takes a generator and a shape (problems, lines, pairs, 2).
SCALE_KINDS = {
    "equal": _around(127, 127, 0),
    "usual": _around(118, 122, 1),
    "uneven": _around(120, 130, 14),
    "any line": _around(0, 254, 2),
    "any block": _around(127, 127, 127),
    "overflow": _around(168, 194, 2),
    "underflow": _around(40, 68, 2),
    "one extreme": lambda rng, shape: sprinkle(rng, _around(118, 122, 1)(rng, shape), [0, 1, 30, 220, 254], 0.03),
    "nan": lambda rng, shape: sprinkle(rng, _around(118, 122, 1)(rng, shape), [255], 0.1 / shape[2]),
}
