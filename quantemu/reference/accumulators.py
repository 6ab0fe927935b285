"""The floating-point matrix unit: three rules for adding a block of products to a running sum."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from quantemu.jobs import MX_BLOCK, Bytes, Floats
from quantemu.reference.exact import Reals, exponent_of, round_sum, truncate
from quantemu.reference.trace import Observer, ignore

# Takes the running sums (rows, columns), a block's exact products (up to 32, rows, columns) and its scale, which is a
# power of two or NaN. Returns named intermediate values in order; the last, "acc", is the new running sum.
Accumulator = Callable[[Reals, Reals, Reals], dict[str, Reals]]


def cut(values: Reals, lead: Reals, bits: int = 24) -> Reals:
    """Truncate toward zero to the last of `lead`'s first `bits` bits, or of a subnormal float32's if that is larger."""
    return truncate(values, np.maximum(exponent_of(lead) - (bits - 1), -149))


def _overflow(values: Reals) -> Reals:
    return np.where(np.abs(values) >= 2.0**128, np.copysign(np.inf, values), values)


def truncating(acc: Reals, products: Reals, scale: Reals, bits: int = 24) -> dict[str, Reals]:
    """Align terms to the largest and drop the bits that fall off: within the block, then against the running sum."""
    big = np.abs(products).max(axis=0)
    s = cut(products, big, bits).sum(axis=0)
    t = _overflow(cut(s, s, bits) * scale)
    lead = np.maximum(np.abs(acc), np.abs(t))
    u = cut(acc, lead, bits) + cut(t, lead, bits) + 0.0  # a sum of zero is +0
    acc = _overflow(cut(u, u, bits))
    return {"big": big, "s": s, "t": t, "u": u, "acc": np.where(np.abs(acc) < 2.0**-126, np.copysign(0.0, u), acc)}


def fp32(acc: Reals, products: Reals, scale: Reals) -> dict[str, Reals]:
    """Add the products one by one in float32, then add the scaled block with one rounding."""
    s = np.zeros(products.shape[1:], np.float32)
    for product in products.astype(np.float32):
        s = s + product
    t = s.astype(np.float64) * scale
    return {"s": s.astype(np.float64), "t": t, "acc": round_sum(acc, t).astype(np.float64)}


def rounded(acc: Reals, products: Reals, scale: Reals) -> dict[str, Reals]:
    """Add the block's exact sum with one rounding. The reported s and t are only its nearest float64."""
    # The sum can be 80 bits wide. Each product is split at one place, so that either half sums exactly.
    high = truncate(products, exponent_of(np.abs(products).max(axis=0)) - 40)
    low = np.where(np.isfinite(products), products - high, 0.0)
    high, low = high.sum(axis=0), low.sum(axis=0)
    acc = round_sum(acc, high * scale, low * scale).astype(np.float64)
    return {"s": high + low, "t": (high + low) * scale, "acc": acc}


ACCUMULATORS: Mapping[str, Accumulator] = {"truncating": truncating, "fp32": fp32, "rounded": rounded}


def with_width(accumulator: Accumulator, bits: int) -> Accumulator:
    """Apply the option `accumulator_bits`, which only the truncating accumulator has."""
    return partial(truncating, bits=bits) if accumulator is truncating else accumulator


def scale_values(codes: Bytes) -> Reals:
    """Return the values of E8M0 codes."""
    return np.where(codes == 255, np.nan, np.ldexp(1.0, codes.astype(np.int32) - 127))


@np.errstate(all="ignore")
def cube(
    a: Reals,
    b: Reals,
    accumulator: Accumulator,
    start: Floats | float = 0.0,
    scales: tuple[Bytes, Bytes] | None = None,
    observe: Observer = ignore,
    first_block: int = 0,
) -> Floats:
    """Sum the products of a (rows, k) and b (columns, k) block by block.

    `scales` are E8M0 codes, (rows, blocks) and (columns, blocks), perhaps with a spare slot after the last block.
    `first_block` only numbers what is observed.
    """
    acc = np.broadcast_to(np.asarray(start, np.float64), (len(a), len(b)))
    a, b = np.ascontiguousarray(a.T), np.ascontiguousarray(b.T)
    scale = np.ones(acc.shape)
    for block, begin in enumerate(range(0, len(a), MX_BLOCK)):
        products = a[begin : begin + MX_BLOCK, :, None] * b[begin : begin + MX_BLOCK, None, :]
        if scales is not None:
            scale = scale_values(scales[0][:, None, block]) * scale_values(scales[1][None, :, block])
            observe("block scale", scale, first_block + block)
        stages = accumulator(acc, products, scale)
        for name, values in stages.items():
            observe(f"block {name}", values, first_block + block)
        acc = stages["acc"]
    if scales is not None:
        a_spare, b_spare = ((codes[:, block + 1 :] == 255).any(axis=1) for codes in scales)
        acc = np.where(a_spare[:, None] | b_spare, np.nan, acc)
    return acc.astype(np.float32)
