"""What a kernel is asked to compute, with no word of operators or chips.

An operator describes its arithmetic with these records. `quantemu._kernels` and the slow `quantemu.reference` both
carry them out, through `run_job(job, workspace=None)`. A job holds the arrays that it writes, so a list of jobs
can pass values on through buffers. Its epilogue is a list of float32 steps, and then a store.

Shapes are written with P problems (batches or experts), m rows, n columns and G groups along k. An input array
may be anything that broadcasts to its shape, with any strides or alignment, in native byte order. An output
array has exactly its shape, any alignment, a dense last axis, and overlaps nothing. Its dtype only has to be of
the right width; 4-bit codes are packed two to a byte, low nibble first, so the last axis is halved.
`f32()` is one rounding to float32, ties to even.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import BF16, FP16, DType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

MX_BLOCK = 32  # products that the matrix unit sums at a time, and elements that share an E8M0 scale
SCALE_BLOCK = 128  # BlockSum: elements along k, and columns, that share a scale
OFFSET_GROUP = 256  # OffsetSum: elements along k that share a scale and an offset


class Operand(NamedTuple):
    """Where the codes of P matrices lie. A line is a row of the left matrix or a column of the right one.

    With (outer, inner) = (line, k) if `k_is_inner`, else (k, line), a code's position in its buffer is

        starts[p] + outer * outer_stride + inner // block * block_stride + inner % block * inner_stride

    in units of `bits`. `block` is 0 when the inner axis is not cut up; the last two terms are then
    `inner * inner_stride`. This covers strided views, FRACTAL_NZ and 32-bit carriers alike.
    """

    data: Bytes | tuple[Bytes, ...]  # one dense axis; or P such buffers, one for each problem
    dtype: DType
    bits: int  # 4 or 8; a 4-bit dtype held in 8 bits uses the low nibble
    starts: NDArray[np.int64]  # (P,)
    k_is_inner: bool
    outer_stride: int
    inner_stride: int
    block: int = 0
    block_stride: int = 0

    def buffer(self, problem: int) -> Bytes:
        return self.data[problem] if isinstance(self.data, tuple) else self.data


class IntegerSum(NamedTuple):
    """The exact sum over all of k, plus the bias, clamped once to int32. Steps see f32() of it."""

    bias: Ints | None = None  # (P, 1, n)
    shifts: Ints | None = None  # (P, 1, n); where not 0, the sum becomes clamp(sum >> shift, -32768, 32767)


class CubeSum(NamedTuple):
    """The floating-point matrix unit's sum over all of k, by the named accumulator.

    A scale of 255 makes it NaN, even in the spare slot that an odd number of blocks leaves in the last pair.
    """

    accumulator: str  # "truncating", "fp32" or "rounded"
    start: Floats | None = None  # (P, 1, n); None is +0
    a_scales: Bytes | None = None  # E8M0 codes, (P, m, ceil(k / 64), 2); both or neither
    b_scales: Bytes | None = None  # (P, n, ceil(k / 64), 2)
    b_exponent: int = 0  # every element of b is first multiplied by 2 ** b_exponent
    # float16 or bfloat16, (P, k / 32, n). Each element of b first becomes e4m3(T(b * scale)), where T is
    # this array's dtype and the cast to E4M3 gives NaN above 464.
    weight_scales: NDArray[Any] | None = None
    accumulator_bits: int = 24  # the width of "truncating", from 16 to 24


class BlockSum(NamedTuple):
    """t = start, then for each group of 128: t = f32(t + f32(v * f32(a_scale * b_scale))).

    v is f32() of the group's exact sum for integers, and the accumulator's sum from +0 for floats.
    A start of -0 makes t the first group's term unchanged.
    """

    accumulator: str
    start: Floats  # (P, 1, n)
    a_scales: Floats  # (P, m, G)
    b_scales: Floats  # (P, G, ceil(n / 128))
    accumulator_bits: int = 24


class ChainSum(NamedTuple):
    """Of integers by int4: the float16 running sum of each group's term, from the first group's.

    A term is the group's exact sum, shifted as in IntegerSum, multiplied in float32 by its scale and cast to
    float16 with NaN as +0.
    """

    group: int  # elements along k; the last group may be short
    scales: Floats  # (P, G, n)
    shifts: Ints | None  # (P, G, n)
    saturate: bool  # whether that cast, not the running sum, turns infinity into 65504


class SplitSum(NamedTuple):
    """INT8 x INT4 by halves: f32(16 * H + L), with H the ChainSum of a >> 4 and L that of (a & 15) - 8."""

    group: int
    scales: Floats
    shifts: Ints | None
    saturate: bool
    wide: bool = False  # a term is f32(f16(sum) * scale) instead, never shifted or saturated, and H and L are float32
    # (P, 1, n). If given, add back the 8 that the halves lack: the sum becomes f32(sum + f32(8 * C + correction)),
    # where C is the float64 running sum, from +0, of each group's sum of b times its scale.
    correction: Floats | None = None


class OffsetSum(NamedTuple):
    """Of int4 by int4.

    t = +0, then for each group of 256: t = f32(t + f32(f32(f32(sum) - f32(sum of a * offset)) * scale)).
    """

    scales: Floats  # (P, G, n)
    offsets: Floats  # (P, G, n)


Sum = IntegerSum | CubeSum | BlockSum | ChainSum | SplitSum | OffsetSum


class Op(Enum):
    """What a step makes of t and its operand v."""

    MULTIPLY = 0  # f32(t * v)
    ADD = 1  # f32(t + v)
    DIVIDE = 2  # f32(t / v)
    DIVIDE_INTO = 3  # f32(v / t)
    MINIMUM = 4  # v if t >= v, else t; so a NaN passes through
    MAXIMUM = 5  # v if t <= v, else t; with v = +0 this is ReLU
    SILU = 6  # ftz(f32(ftz(t) / d)), where d = f32(1 + f32(exp(f32(t * v)))) and ftz makes a subnormal a signed zero
    SIGMOID = 7  # ftz(f32(1 / d))
    GATE = 8  # f32(t * v), where `values` is like a ConvertJob's x and first goes through the step's own `steps`
    # These have no operand.
    GELU = 9  # the vector unit's tanh GELU of t, rounded to bfloat16
    ROUND_FLOAT16 = 10  # ties to even, and overflow gives infinity
    ROUND_BFLOAT16 = 11


class Role(Enum):
    """What a step is for. The kernels ignore it; tools that trace or vary a job go by it."""

    CONSTANT = auto()  # a fixed part of the formula, such as adding +0
    WEIGHT_SCALE = auto()  # with a factor, that is the token scale
    TOKEN_SCALE = auto()
    BOTH_SCALES = auto()  # the product of a single weight scale and a single token scale
    BIAS = auto()
    OFFSET = auto()  # A8W4's correction, or a quantizer's offset
    ACTIVATION = auto()
    SMOOTHING = auto()  # applied before a quantizer finds its scale
    QUANT_SCALE = auto()  # a quantizer's scale, as it is given or returned
    MULTIPLIER = auto()  # the inverse of that scale, which no tensor holds


class Step(NamedTuple):
    """t = op(t, v), where v is the element's value, or f32(value * factor)."""

    name: str  # what the value is, for people who trace a result
    op: Op
    values: NDArray[Any] = np.broadcast_to(np.float32(0), ())  # float32 (P, ceil(m / tile[0]), ceil(n / tile[1]))
    factor: Floats | None = None  # (P, m, 1)
    tile: tuple[int, int] = (1, 1)  # rows and columns that share a value
    role: Role = Role.CONSTANT
    fixpipe: bool = False  # Fixpipe does it, with a value cut to 10 fraction bits, and not the vector unit
    steps: tuple["Step", ...] = ()  # GATE's; none of them is a GATE
    exact_divide: bool = False  # the chip promises a correctly rounded quotient here, and not just 1 ULP


GELU = Step("GELU", Op.GELU, role=Role.ACTIVATION)
RELU = Step("0", Op.MAXIMUM, role=Role.ACTIVATION)
ROUND_TO = {FP16: Step("float16", Op.ROUND_FLOAT16), BF16: Step("bfloat16", Op.ROUND_BFLOAT16)}


class Rounding(Enum):
    NEAREST_EVEN = 0
    NEAREST_AWAY = 1
    DOWN = 2
    UP = 3
    TOWARD_ZERO = 4


class CastFloat(NamedTuple):
    """Store as float32, float16 or bfloat16, ties to even. A NaN is stored as the positive quiet NaN."""

    dtype: DType
    nan_to_zero: bool = False
    saturate: bool = False  # infinity becomes the largest finite value
    keep_nan: bool = False  # for float32 in a ConvertJob: store every value as it is, a NaN's sign too


class Quantize(NamedTuple):
    """Store as an integer or a small float. It saturates, NaN gives +0, and zeros keep their sign.

    HiFloat8 takes NEAREST_AWAY only, and has no negative zero.
    """

    dtype: DType
    rounding: Rounding = Rounding.NEAREST_EVEN
    # False is for 8-bit floats, rounded to nearest. NaN then gives 0x7F, or 0x80 in HiFloat8, and an overflow gives
    # the signed infinity, or NaN in E4M3.
    saturate: bool = True


class Requantize(NamedTuple):
    """Store the byte of q = clamp(rint(t), -256, 255) + offset, clamped to int8 or uint8. NaN counts as 0."""

    offsets: Ints  # (P, 1, n)
    signed: Ints  # (P, 1, n); 0 or 1


class StoreInt32(NamedTuple):
    """Store an IntegerSum as int32. There are no steps."""


class ScaleRule(Enum):
    FLOOR = 0  # max(E(amax) - emax, 0)
    CEILING = 1  # E(amax * inverse_limit), plus 1 if that product is not a power of two
    CARRY = 2  # max(((bfloat16 bits of amax + carry) >> 7) - emax, 0)


class MxRule(NamedTuple):
    """How a block gets its E8M0 scale byte b. Its codes are Quantize of the exact x * 2 ** (127 - b).

    A block with a NaN or an infinity gets b = 255 and codes of 0.
    """

    rule: ScaleRule
    inverse_limit: float = 0.0  # CEILING; a float32 value
    subnormal_carry: bool = True  # CEILING: a subnormal product above 2 ** -127 gives b = 1, not 0
    lowest_amax: float = 0.0  # a floor on an amax that is not zero; a float32 value
    carry: int = 0  # CARRY
    truncate_amax: bool = False  # CARRY: amax goes to bfloat16 by truncation, not to nearest even
    flush_below: float = np.inf  # FLOOR, CARRY: if b is 0 and amax is below this, the codes are signed zeros


class MxQuantize(NamedTuple):
    """Store as MX, in blocks along each row, ties to even. The row is first filled with +0 to a multiple of 64."""

    dtype: DType
    rule: MxRule
    scales: Bytes  # output, (P, m, 2 * ceil(n / 64)), with the P of the job's `out`
    group: int = MX_BLOCK  # or 64, to write one scale to both slots of a pair


Store = CastFloat | Quantize | Requantize | StoreInt32 | MxQuantize


class RowQuantize(NamedTuple):
    """Store each row with one float32 scale, which follows from amax, its largest magnitude (NaN if it has one).

    The codes are cast(steps(t / scale)), or cast(steps(t * multiplier)) if there is one.
    """

    cast: Quantize
    scales: Floats  # output, (P, m), with the P of the job's `out`
    scale: tuple[Step, ...]  # the steps from amax to the scale; each has a single value
    multiplier: tuple[Step, ...] | None = None  # and from amax to the multiplier
    steps: tuple[Step, ...] = ()
    exact_divide: bool = False  # as in Step, for t / scale

    @property
    def dtype(self) -> DType:
        return self.cast.dtype


class MatmulJob(NamedTuple):
    """out = store(steps(sum(a, b))). m, n and k are positive."""

    a: Operand
    b: Operand
    m: int
    n: int
    k: int
    sum: Sum
    steps: tuple[Step, ...]
    store: Store
    out: NDArray[Any]  # (P, m, n); with `row_ends`, (1, m, n)
    # (P,). The problems share out one matrix's rows: p computes only rows row_ends[p - 1] to row_ends[p].
    # An operator makes a problem of each group that has rows, so that idle experts cost nothing.
    row_ends: NDArray[np.int64] | None = None


class ConvertJob(NamedTuple):
    """out = store(steps(x))."""

    x: NDArray[Any]  # float16, bfloat16, float32, or int32 whose f32() is taken; exactly the shape of `out`
    steps: tuple[Step, ...]
    store: CastFloat | Quantize | MxQuantize | RowQuantize
    out: NDArray[Any]  # (P, m, n); with `row_ends`, (1, m, n)
    row_ends: NDArray[np.int64] | None = None  # as in MatmulJob
    dtype: DType | None = None  # if given, x holds its codes, one to a byte; 4-bit ones in the low nibble


class ExtremesJob(NamedTuple):
    """The highest and lowest of steps(x) in each tile.

    Both are NaN for a tile that holds one, and -0 ranks below +0.
    """

    x: NDArray[Any]  # as in ConvertJob
    steps: tuple[Step, ...]
    tile: tuple[int, int]  # rows and columns; columns are n or a multiple of 64
    out: Floats  # C-contiguous (2, P, ceil(m / rows), ceil(n / columns)); the highest first


class MxJob(NamedTuple):
    """Quantize x to MX in blocks along axis 1. The last block may be short.

    To quantize a last axis give `inner` = 1; 4-bit codes then pair up along `length`, and otherwise along `inner`.
    """

    x: NDArray[Any]  # float16, bfloat16 or float32; exactly (outer, length, inner)
    block: int  # a multiple of 32, up to 1024
    rule: MxRule
    store: Quantize
    out: Bytes  # C-contiguous, of any shape that has the right number of bytes
    scales: Bytes  # C-contiguous (outer, ceil(blocks / 2), inner, 2); an unpaired slot gets 0


Job = MatmulJob | ConvertJob | ExtremesJob | MxJob
