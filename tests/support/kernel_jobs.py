"""Seeded kernel jobs of every form."""

import ml_dtypes
import numpy as np
from support.kernel_data import ELEMENT_KINDS, SCALE_KINDS, floats, random_codes
from support.kernel_memory import ceil_div, choose, guarded, guarded_codes, lay_out, scattered

from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32, UINT8
from quantemu.jobs import (
    GELU,
    BlockSum,
    CastFloat,
    ChainSum,
    ConvertJob,
    CubeSum,
    ExtremesJob,
    IntegerSum,
    MatmulJob,
    MxJob,
    MxQuantize,
    MxRule,
    OffsetSum,
    Op,
    Quantize,
    Rounding,
    ScaleRule,
    SplitSum,
    Step,
    StoreInt32,
)

ACCUMULATOR_NAMES = ("truncating", "fp32", "rounded")
FLOAT_TYPES = (np.float16, ml_dtypes.bfloat16, np.float32)
MX_DTYPES = (E4M3, E5M2, E2M1, E1M2)
NARROW_STORES = [
    CastFloat(dtype, nan_to_zero, saturate)
    for dtype in (FP32, FP16, BF16)
    for nan_to_zero in (False, True)
    for saturate in (False, True)
]
QUANTIZE_STORES = [
    *[Quantize(dtype, rounding) for dtype in (INT8, UINT8, INT4, INT32, *MX_DTYPES) for rounding in Rounding],
    *[Quantize(HIF8, Rounding.NEAREST_AWAY, saturate) for saturate in (True, False)],
    *[Quantize(dtype, saturate=False) for dtype in (E4M3, E5M2)],
]


def label(value):
    """Return a short test id for a dtype, store or rule."""
    if isinstance(value, tuple):
        return "-".join(label(part) for part in value)
    return getattr(value, "name", getattr(value, "__name__", str(value))).removeprefix("ACL_").replace(" ", "_")


def mx_rules(dtype):
    inverse = float(np.float32(1 / ELEMENTS[dtype].largest))
    rules = [
        MxRule(ScaleRule.FLOOR),
        *[MxRule(ScaleRule.FLOOR, flush_below=limit) for limit in (0.0, 2.0**-126)],
        MxRule(ScaleRule.CEILING, inverse),
        MxRule(ScaleRule.CEILING, inverse, lowest_amax=0.3125),
    ]
    if dtype is E4M3:
        rules += [MxRule(ScaleRule.CARRY, carry=0x1F, truncate_amax=True, lowest_amax=2.0**-118)]
    if dtype is E2M1:
        rules += [MxRule(ScaleRule.CEILING, float(np.float32(1 / limit)), subnormal_carry=False) for limit in (8, 11)]
        rules += [MxRule(ScaleRule.CARRY, carry=c, truncate_amax=cut) for c in (0x1F, 0x3F) for cut in (False, True)]
    return rules


def side_input(rng, array):
    """Return a scale or bias as a kernel may be given it: strided, unaligned, or the same for every problem."""
    return scattered(rng, array[:1] if array.ndim >= 3 and rng.random() < 0.3 else array)


def step(rng, shape, op, form, size=1.0, odd=0.0):
    """Return a step for outputs of `shape`. `form` says which of them share a value."""
    p, m, n = shape
    tile = form if isinstance(form, tuple) else (1, 1)
    shapes = {"tensor": (1, 1, 1), "problem": (p, 1, 1), "row": (p, m, 1), "column": (p, 1, n), "factor": (p, 1, n)}
    values = floats(rng, shapes.get(form, (p, ceil_div(m, tile[0]), ceil_div(n, tile[1]))), size, odd)
    factor = side_input(rng, floats(rng, (p, m, 1), odd=odd)) if form == "factor" else None
    return Step(label(form), op, side_input(rng, values), factor, tile)


ARITHMETIC = (Op.MULTIPLY, Op.ADD, Op.DIVIDE)
PLAIN_OPS = [op for op in Op if op is not Op.GATE]
STEP_FORMS = ("tensor", "problem", "row", "column", "element", "factor", (1, 64), (128, 1), (3, 128), (64, 192))


def random_steps(rng, shape, count, odd=0.0):
    return tuple(step(rng, shape, choose(rng, ARITHMETIC), choose(rng, STEP_FORMS), odd=odd) for _ in range(count))


def integer_sum(rng, shape):
    p, _, n, _ = shape
    return IntegerSum(side_input(rng, rng.integers(-(10**5), 10**5, (p, 1, n), dtype=np.int32)))


def mx_sum(rng, shape, accumulator, kinds=("usual", "usual")):
    p, m, n, k = shape
    scales = []
    for lines, kind in zip((m, n), kinds, strict=True):
        codes = SCALE_KINDS[kind](rng, (p, lines, ceil_div(k, 64), 2))
        if ceil_div(k, 32) % 2:  # only 255 has an effect in the spare slot
            codes[..., -1, 1] = rng.choice([0, 254, 255], (p, lines), p=[0.48, 0.48, 0.04])
        scales.append(side_input(rng, codes))
    return CubeSum(accumulator, None, *scales)


def weight_sum(rng, shape, accumulator, array_type=np.float16, size=20.0, odd=0.0):
    p, _, n, k = shape
    with np.errstate(all="ignore"):
        scales = floats(rng, (p, ceil_div(k, 32), n), size, odd).astype(array_type)
    return CubeSum(accumulator, weight_scales=scattered(rng, scales))


def block_sum(rng, shape, accumulator="truncating", odd=0.0):
    p, m, n, k = shape
    shapes = [(p, 1, n), (p, m, ceil_div(k, 128)), (p, ceil_div(k, 128), ceil_div(n, 128))]
    return BlockSum(accumulator, *[side_input(rng, floats(rng, each, odd=odd)) for each in shapes])


def chain_sum(rng, shape, group=256, size=0.05, odd=0.0, shifted=False, saturate=True):
    p, _, n, k = shape
    groups = (p, ceil_div(k, group), n)
    shifts = scattered(rng, rng.choice(np.array([0, 0, 1, 2, 5, 16], np.int32), groups)) if shifted else None
    return ChainSum(group, side_input(rng, floats(rng, groups, size, odd)), shifts, saturate)


def split_sum(*arguments):
    return SplitSum(*chain_sum(*arguments))


def offset_sum(rng, shape, odd=0.0):
    p, _, n, k = shape
    return OffsetSum(*[scattered(rng, floats(rng, (p, ceil_div(k, 256), n), odd=odd)) for _ in range(2)])


# Every kind of sum: the operands' dtypes, a maker that takes (rng, (problems, m, n, k)), and what k is a multiple of.
SUMS = {
    "int8": (INT8, INT8, integer_sum, 1),
    "int4": (INT4, INT4, integer_sum, 1),
    "int8 blocks": (INT8, INT8, block_sum, 1),
    "split": (INT8, INT4, split_sum, 256),
    "split whole": (INT8, INT4, lambda rng, shape: split_sum(rng, shape, shape[3]), 1),
    "chain": (INT4, INT4, lambda rng, shape: chain_sum(rng, shape, choose(rng, [64, 90])), 1),
    "offset": (INT4, INT4, offset_sum, 256),
    "mxfp8": (E4M3, E4M3, lambda rng, shape: mx_sum(rng, shape, "truncating"), 1),
    "mxfp8 fp32": (E4M3, E5M2, lambda rng, shape: mx_sum(rng, shape, "fp32"), 1),
    "mxfp8 rounded": (E5M2, E4M3, lambda rng, shape: mx_sum(rng, shape, "rounded"), 1),
    "e5m2": (E5M2, E5M2, lambda rng, shape: CubeSum("truncating"), 1),
    "hifloat8 blocks": (HIF8, HIF8, block_sum, 1),
    "fp8 blocks": (E4M3, E4M3, block_sum, 1),
    "mxfp4": (E2M1, E2M1, lambda rng, shape: mx_sum(rng, shape, "truncating"), 1),
    "mxfp4 fp32": (E2M1, E2M1, lambda rng, shape: mx_sum(rng, shape, "fp32"), 1),
    "mx a8w4": (E4M3, E2M1, lambda rng, shape: mx_sum(rng, shape, "truncating")._replace(b_exponent=-6), 1),
    "scaled weights": (E4M3, E2M1, lambda rng, shape: weight_sum(rng, shape, "truncating"), 32),
}


def element_codes(rng, dtype, shape, kind="gaussian"):
    return random_codes(rng, dtype, shape) if dtype in (INT8, INT4) else ELEMENT_KINDS[kind](rng, dtype, shape)


def stored_bits(store):
    return 32 if isinstance(store, StoreInt32) else ELEMENTS[getattr(store, "dtype", INT8)].bits


def with_store(rng, job, store, steps=()):
    """Return the job with another epilogue and a new guarded output."""
    out = guarded_codes(rng, (len(job.out), job.m, job.n), stored_bits(store))
    return job._replace(steps=steps, store=store, out=out)


def mx_store(shape, dtype=E4M3, rule=None, group=32):
    p, m, n = shape
    return MxQuantize(dtype, rule or MxRule(ScaleRule.FLOOR), guarded((p, m, 2 * ceil_div(n, 64)), np.uint8), group)


def with_gelu(rng, job, *options):
    return with_store(rng, job, mx_store((len(job.out), job.m, job.n), *options), (GELU,))


def job_from_codes(rng, a, b, dtypes, rule, a_layout=("dense", True), b_layout=("dense", True)):
    """Return a job for codes (problems, m, k) and (problems, n, k) that stores every bit of its sums."""
    (p, m, k), n = a.shape, b.shape[1]
    a, b = lay_out(rng, a, dtypes[0], *a_layout), lay_out(rng, b, dtypes[1], *b_layout)
    store = StoreInt32() if isinstance(rule, IntegerSum) else CastFloat(FP32)
    return MatmulJob(a, b, m, n, k, rule, (), store, guarded_codes(rng, (p, m, n), 32))


def matmul_job(rng, name, shape, a_layout=("dense", True), b_layout=None):
    """Return a job with one of `SUMS`. k is rounded up as that sum needs; b's layout is a usual one unless given."""
    *dtypes, make_sum, unit = SUMS[name]
    p, m, n, k = shape = (*shape[:3], ceil_div(shape[3], unit) * unit)
    b_layout = b_layout or (choose(rng, ["dense", "nz64" if dtypes[1] is INT4 else "nz32"]), choose(rng, [True, False]))
    a, b = element_codes(rng, dtypes[0], (p, m, k)), element_codes(rng, dtypes[1], (p, n, k))
    return job_from_codes(rng, a, b, dtypes, make_sum(rng, shape), a_layout, b_layout)


def grouped_job(rng, name, counts, n, k, spare_rows=0, b_layout=None):
    """Return a job whose problems share out the rows of one matrix."""
    job = matmul_job(rng, name, (len(counts), sum(counts) + spare_rows, n, k), b_layout=b_layout)
    scales = getattr(job.sum, "a_scales", None)
    rule = job.sum if scales is None else job.sum._replace(a_scales=scales[:1])
    a = job.a._replace(starts=np.repeat(job.a.starts[:1], len(counts)))
    out = guarded_codes(rng, (1, job.m, n), 32)
    return job._replace(a=a, sum=rule, out=out, row_ends=np.cumsum(counts, dtype=np.int64))


@np.errstate(all="ignore")
def inputs(rng, shape, array_type, view=None, size=20.0, odd=0.02):
    return scattered(rng, floats(rng, shape, size, odd).astype(array_type), view)


def convert_job(rng, x, steps, store):
    return ConvertJob(x, steps, store, guarded_codes(rng, x.shape, stored_bits(store)))


def extremes_job(x, steps, tile):
    p, m, n = x.shape
    return ExtremesJob(x, steps, tile, guarded((2, p, ceil_div(m, tile[0]), ceil_div(n, tile[1])), np.float32))


def mx_job(rng, x, block, rule, store):
    outer, length, inner = x.shape
    out = guarded((x.size * ELEMENTS[store.dtype].bits // 8,), np.uint8, offset=choose(rng, [64, 65]))
    return MxJob(x, block, rule, store, out, guarded((outer, ceil_div(length, 2 * block), inner, 2), np.uint8))
