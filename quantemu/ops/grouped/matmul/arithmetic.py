"""The arithmetic in which GroupedMatmul differs from QuantMatmul, whose names the inputs go by."""

from enum import Enum

import numpy as np

from quantemu.chips import ASCEND_910B
from quantemu.formats import BF16
from quantemu.jobs import OFFSET_GROUP, RELU, Floats, IntegerSum, Op, Role, SplitSum, Step
from quantemu.ops.grouped.experts import ExpertInputs, GroupedProblem
from quantemu.ops.quant_matmul import arithmetic as shared
from quantemu.ops.quant_matmul.arithmetic import CAST, Recipe
from quantemu.ops.quant_matmul.offsets import with_a8w4_offset

_WIDE_SHAPES = ((1, 16, 256, 512), (256, 1024, 512, 32768))  # (E, M, K, N) that get that kernel with an NZ weight
_WIDEST_HINT = 64


class A8W4Kernel(Enum):
    """Ascend910B's kernels for INT8 x INT4, which give different bits."""

    SPLIT = "x in two 4-bit halves, each summed over the groups in float16"
    WIDE = "the same halves, summed in float32"
    DIRECT = "x whole, summed over the groups in float16"
    CHANNEL = "x whole, with one group and the INT8 x INT8 arithmetic"


def a8w4_kernel(problem: GroupedProblem, has_bias: bool) -> A8W4Kernel:
    """Choose as the chip does, by the inputs, the sizes and the hint of how many rows an expert has."""
    groups, hint, n = problem.descs["x2Scale"].shape[-2], problem.hint, problem.n
    plain = "x2Offset" not in problem.descs
    if not has_bias or (plain and hint and n // hint <= 4):
        return A8W4Kernel.CHANNEL if groups == 1 else A8W4Kernel.DIRECT
    tuned = 1 <= hint <= _WIDEST_HINT or (problem.nz and (problem.experts, problem.m, problem.k, n) in _WIDE_SHAPES)
    wide = plain and tuned and problem.k == groups * OFFSET_GROUP and n % 64 == 0
    return A8W4Kernel.WIDE if wide else A8W4Kernel.SPLIT


def _relu(problem: GroupedProblem) -> tuple[Step, ...]:
    return (RELU,) if problem.relu else ()


def _scale_is_per_expert(problem: GroupedProblem) -> bool:
    return problem.descs["x2Scale"].shape[1:] in ((), (1,)) and not problem.relu


def integer_float_scale(problem: GroupedProblem, inputs: ExpertInputs) -> Recipe:
    total, has_token = shared.integer_sum(inputs), "x1Scale" in problem.descs
    steps = (*shared.vector_steps(inputs), *_relu(problem))
    if problem.target.chip is ASCEND_910B:
        if has_token or problem.relu or problem.out_dtype is not BF16:
            steps = shared.sequential_steps(steps)
    elif len(steps) == 1 and _scale_is_per_expert(problem):
        return total, (shared.fixpipe_step("scale", inputs.cut(steps[0].values)),), shared.fixpipe_store(problem)
    return total, steps, CAST[problem.out_dtype]


def float_dynamic(problem: GroupedProblem, inputs: ExpertInputs) -> Recipe:
    scale, token = inputs.floats("x2Scale"), problem.descs.get("x1Scale")
    steps: tuple[Step, ...]
    if token is not None and token.shape != (problem.m,):  # one for each expert
        tokens = inputs.each_group("perTokenScale")
        if _scale_is_per_expert(problem):
            steps = (shared.fixpipe_step("perTokenScale * scale", inputs.cut(tokens * scale), Role.BOTH_SCALES),)
        else:
            steps = shared.weight_step(inputs, scale), Step("perTokenScale", Op.MULTIPLY, tokens, role=Role.TOKEN_SCALE)
    elif token is None and _scale_is_per_expert(problem):
        steps = (shared.fixpipe_step("scale", inputs.cut(scale)),)
    else:
        steps = shared.vector_steps(inputs)
    return shared.cube_sum(problem), steps, CAST[problem.out_dtype]


def chained(problem: GroupedProblem, inputs: ExpertInputs) -> Recipe:
    return shared.chain_sum(problem, inputs), (shared.token_step(inputs),), CAST[problem.out_dtype]


def _whole_scales(inputs: ExpertInputs) -> Floats:
    """The vector unit reads a word by adding its halves as float32, so a scale keeps all its bits."""
    words = inputs.words("x2Scale")
    return words.low.view(np.float32) + words.high.view(np.float32)


def _floor_to_bfloat16(values: Floats) -> Floats:
    bits = values.view(np.uint32)
    floored = np.where(values < 0, bits + np.uint32(0xFFFF), bits) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(values), values, floored.view(np.float32))


def a8w4(problem: GroupedProblem, inputs: ExpertInputs, corrects: bool = False) -> Recipe:
    """The bias is the correction for the split. `corrects` works one out if the call has none."""
    has_bias = "yOffset" in problem.descs
    kernel, store = a8w4_kernel(problem, has_bias or corrects), CAST[problem.out_dtype]
    if kernel is A8W4Kernel.DIRECT:
        return chained(problem, inputs)
    if kernel is A8W4Kernel.CHANNEL:
        scales = _floor_to_bfloat16(_whole_scales(inputs)) if problem.out_dtype is BF16 else _whole_scales(inputs)
        return (
            IntegerSum(),
            shared.sequential_steps((shared.weight_step(inputs, scales), shared.token_step(inputs))),
            store,
        )
    if kernel is A8W4Kernel.WIDE:
        total = SplitSum(OFFSET_GROUP, _whole_scales(inputs), None, saturate=False, wide=True)
    else:
        total = SplitSum(*shared.chain_sum(problem, inputs))
    total, steps = with_a8w4_offset(inputs, total, not has_bias)
    if "x2Offset" in problem.descs:
        row_sums = inputs.tensors("x")[0].array("x").sum(axis=1, dtype=np.int32, keepdims=True).astype(np.float32)
        steps += (Step("offset * the row's sum", Op.ADD, inputs.floats("x2Offset"), row_sums, role=Role.OFFSET),)
    return total, (*steps, shared.token_step(inputs)), store
