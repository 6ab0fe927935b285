"""Each mode's arithmetic, rounding by rounding, as the sum, steps and store of a job.

The grouped operators use it too, with inputs that have an entry for each group.
"""

from typing import Any

import numpy as np

from quantemu.chips import ASCEND_910B
from quantemu.formats import BF16, FP16, FP32, INT8
from quantemu.jobs import (
    SCALE_BLOCK,
    BlockSum,
    CastFloat,
    ChainSum,
    CubeSum,
    Floats,
    IntegerSum,
    OffsetSum,
    Op,
    Requantize,
    Role,
    SplitSum,
    Step,
    Store,
    StoreInt32,
    Sum,
)
from quantemu.ops.quant_matmul.offsets import warn_of_unread_offset, with_a8w4_offset
from quantemu.ops.quant_matmul.problem import Inputs, Problem
from quantemu.ops.scale_words import packed_offsets, packed_signedness

Recipe = tuple[Sum, tuple[Step, ...], Store]  # of a MatmulJob

_MULTIPLY, _ADD = Op.MULTIPLY, Op.ADD
CAST = {dtype: CastFloat(dtype) for dtype in (FP16, BF16, FP32)}
_PLAIN_SUM = IntegerSum()
_FP4_AS_E4M3 = -6  # the chip moves FP4 bits into an E4M3 byte, which scales them by this power of two


def _constant(value: float) -> Floats:
    array = np.full((1, 1, 1), value, np.float32)
    array.flags.writeable = False
    return array


_ZERO, _MINUS_ZERO = _constant(0.0), _constant(-0.0)
_ADD_ZERO = Step("+0", _ADD, _ZERO)  # it turns -0 into +0
_UNDO_FP4_SHIFT = Step("64", _MULTIPLY, _constant(1 << -_FP4_AS_E4M3))


def fixpipe_step(name: str, cut_scale: Floats, role: Role = Role.WEIGHT_SCALE) -> Step:
    return Step(name, _MULTIPLY, cut_scale, role=role, fixpipe=True)


def weight_step(inputs: Inputs, scale: Floats) -> Step:
    return Step(inputs.called("x2Scale"), _MULTIPLY, scale, role=Role.WEIGHT_SCALE)


def token_step(inputs: Inputs) -> Step:
    return Step(inputs.called("x1Scale"), _MULTIPLY, inputs.token_scales(), role=Role.TOKEN_SCALE)


def bias_step(inputs: Inputs) -> tuple[Step, ...]:
    bias = inputs.float_bias()
    return () if bias is None else (Step("bias", _ADD, bias, role=Role.BIAS),)


def integer_sum(inputs: Inputs) -> IntegerSum:
    bias = inputs.integer_bias()
    return _PLAIN_SUM if bias is None else IntegerSum(bias)


def _saturates(problem: Problem) -> bool:
    return problem.target.options.fixpipe_overflow == "saturate"


def fixpipe_store(problem: Problem) -> CastFloat:
    """Return how Fixpipe casts a scaled int32 sum."""
    return CastFloat(problem.out_dtype, True, problem.out_dtype is BF16 or _saturates(problem))


def vector_steps(inputs: Inputs) -> tuple[Step, ...]:
    """Return the one order in which Ascend950's vector unit scales a sum."""
    scale = weight_step(inputs, inputs.floats("x2Scale"))
    if "x1Scale" not in inputs.problem.descs:
        return scale, *bias_step(inputs)
    return scale, token_step(inputs), *bias_step(inputs)


def sequential_steps(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """Return vector steps as Ascend910B takes them one by one, which adds +0 after the weight's scale."""
    return steps[0], _ADD_ZERO, *steps[1:]


def premultiplies(problem: Problem) -> bool:
    """Whether Ascend910B multiplies the two scales together first, as it does when m fits one tile."""
    order = problem.target.options.scale_order
    if order != "auto":
        return order == "premultiplied"
    tuned_otherwise = problem.count == 1 and problem.m <= 16 and 13000 <= problem.k <= 18944 and problem.n >= 1500
    return problem.x1_dtype is INT8 and problem.m <= 256 and not tuned_otherwise


def unscaled(problem: Problem, inputs: Inputs) -> Recipe:
    return integer_sum(inputs), (), StoreInt32()


def integer_words(problem: Problem, inputs: Inputs) -> Recipe:
    words = inputs.words("x2Scale")
    store: Store
    if problem.out_dtype is INT8:
        # A given x2Offset is compared on every run, which a template would skip.
        offsets = (
            packed_offsets(words.high)
            if "x2Offset" in inputs.run.inputs
            else inputs.run.derive(packed_offsets, words.high)
        )
        store = Requantize(offsets, inputs.run.derive(packed_signedness, words.high))
        warn_of_unread_offset(inputs, store.offsets)
    else:
        store = fixpipe_store(problem)
    total = IntegerSum(inputs.integer_bias(), inputs.shifts(words))
    return total, (fixpipe_step(inputs.called("x2Scale"), inputs.cut(words.low)),), store


def _plus_zero(values: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return values + _ZERO.reshape(())


def integer_float_scale(problem: Problem, inputs: Inputs) -> Recipe:
    total, scale, bias = integer_sum(inputs), inputs.floats("x2Scale"), bias_step(inputs)
    if problem.target.chip is not ASCEND_910B:
        if scale.size == 1 and not bias:
            return total, (fixpipe_step(inputs.called("x2Scale"), inputs.cut(scale)),), fixpipe_store(problem)
    elif bias:
        bias = (_ADD_ZERO, *bias)
    elif scale.size == 1 or problem.descs["x2Scale"].dtype is not BF16:
        scale = inputs.run.derive(_plus_zero, scale)
    return total, (weight_step(inputs, scale), *bias), CAST[BF16]


def integer_per_token(problem: Problem, inputs: Inputs) -> Recipe:
    if problem.target.chip is not ASCEND_910B:
        steps = vector_steps(inputs)
    elif premultiplies(problem):
        both = Step(
            "x1Scale * x2Scale", _MULTIPLY, inputs.floats("x2Scale"), inputs.token_scales(), role=Role.WEIGHT_SCALE
        )
        steps = (both, *bias_step(inputs))
    else:
        steps = sequential_steps(vector_steps(inputs))
    return integer_sum(inputs), steps, CAST[problem.out_dtype]


def a4w4_groups(problem: Problem, inputs: Inputs) -> Recipe:
    total = OffsetSum(inputs.floats("x2Scale"), inputs.floats("x2Offset"))
    return total, (token_step(inputs),), CAST[problem.out_dtype]


def blocks(problem: Problem, inputs: Inputs) -> Recipe:
    left = inputs.batched("x1Scale", 2)
    if left.shape[1] not in (1, problem.m):
        left = left[:, np.arange(problem.m) // SCALE_BLOCK]
    start, steps = _MINUS_ZERO, bias_step(inputs)
    if problem.target.chip is ASCEND_910B:  # here the bias goes in first
        start, steps = (_ZERO + steps[0].values if steps else _ZERO), ()
    options = problem.target.options
    total = BlockSum(options.accumulator, start, left, inputs.batched("x2Scale", 2), options.accumulator_bits)
    return total, steps, CAST[problem.out_dtype]


def chain_sum(problem: Problem, inputs: Inputs) -> ChainSum:
    """Return Fixpipe's float16 sum over as many equal groups along k as the scale words have rows."""
    words = inputs.words("x2Scale")
    groups = words.low.shape[-2] if words.low.ndim > 1 else 1
    return ChainSum(problem.k // groups, inputs.cut(words.low), inputs.shifts(words), _saturates(problem))


def a8w4(problem: Problem, inputs: Inputs, corrects: bool = False) -> Recipe:
    total, steps = with_a8w4_offset(inputs, SplitSum(*chain_sum(problem, inputs)), corrects)
    return total, (*steps, token_step(inputs)), CAST[problem.out_dtype]


def cube_sum(problem: Problem, **fields: Any) -> CubeSum:
    options = problem.target.options
    return CubeSum(options.accumulator, accumulator_bits=options.accumulator_bits, **fields)


def float_words(problem: Problem, inputs: Inputs) -> Recipe:
    scale = fixpipe_step(inputs.called("x2Scale"), inputs.cut(inputs.words("x2Scale").low))
    return cube_sum(problem, start=inputs.float_bias()), (scale,), CAST[problem.out_dtype]


def float_dynamic(problem: Problem, inputs: Inputs) -> Recipe:
    steps = vector_steps(inputs)
    if len(steps) == 2 and steps[0].values.size == steps[1].values.size == 1:
        steps = (fixpipe_step("x1Scale * x2Scale", inputs.cut(steps[1].values * steps[0].values), Role.BOTH_SCALES),)
    return cube_sum(problem), steps, CAST[problem.out_dtype]


def mx_sum(problem: Problem, inputs: Inputs) -> CubeSum:
    left, right = inputs.batched("x1Scale", 3).view(np.uint8), inputs.batched("x2Scale", 3).view(np.uint8)
    return cube_sum(problem, start=inputs.float_bias(), a_scales=left, b_scales=right.swapaxes(1, 2))


def mx(problem: Problem, inputs: Inputs) -> Recipe:
    return mx_sum(problem, inputs), (), CAST[problem.out_dtype]


def mx_a8w4(problem: Problem, inputs: Inputs) -> Recipe:
    total = mx_sum(problem, inputs)._replace(b_exponent=_FP4_AS_E4M3)
    if total.start is not None:  # the bias is scaled down too, in its own dtype
        start = np.ldexp(total.start, _FP4_AS_E4M3).astype(problem.descs["bias"].array_type)
        total = total._replace(start=start.astype(np.float32))
    return total, (_UNDO_FP4_SHIFT,), CAST[problem.out_dtype]


def fp4_groups(problem: Problem, inputs: Inputs) -> Recipe:
    total = cube_sum(problem, weight_scales=inputs.array("x2Scale"))
    scale = fixpipe_step("yScale", inputs.cut(inputs.words("yScale").low))
    return total, (scale,), CAST[problem.out_dtype]
