"""Sorting tokens by expert, and summing the experts' rows again. Only torch has these, so they are not registered."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32, INT64, DType
from quantemu.jobs import (
    MX_BLOCK,
    CastFloat,
    ConvertJob,
    Job,
    MxQuantize,
    MxRule,
    Op,
    Quantize,
    Role,
    Rounding,
    ScaleRule,
    Step,
)
from quantemu.layouts import Shape, ceil_div
from quantemu.ops.checks import (
    check_choice,
    check_dtype,
    check_multiple,
    check_nd,
    check_range,
    check_shape,
    not_emulated,
)
from quantemu.ops.grouped.group_list import COUNTS, ENDS, PAIRS
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Array, Result, Run, Schedule
from quantemu.ops.quantizers.codes import FLOAT_INPUTS, X, code_rows, nearest
from quantemu.ops.scale_rules import BLOCK_RULE, RowRule
from quantemu.tensor import required

_COPY, _STATIC_HIF8 = -1, 7
_LEFT_OUT = {ASCEND_910B: (0,), ASCEND_950: (0, 4, 5, 11, 12, 14, 15)}  # static INT8, and FP8 in groups of 128
_MOST_EXPERTS = 10240
_BLOCK_ELEMENTS = 2**18  # of the products that are summed at a time, so that they stay in the cache
_CLAMPED_AMAX = float.fromhex("0x1.A4p-14")  # 0.0001 in bfloat16


class Quantizer(NamedTuple):
    """One quantMode. These are not the standalone quantizers: their scales and roundings differ."""

    dtype: DType
    mx_rule: MxRule | None = None
    has_row_scale: bool = False
    smooths: bool = False
    lowest_scale: int = 0  # the E8M0 code that even a block of zeros gets


def _rounding_up(dtype: DType, clamps: bool = False) -> Quantizer:
    emax = int(np.log2(ELEMENTS[dtype].largest or 0))
    rule = MxRule(
        ScaleRule.CARRY, lowest_amax=_CLAMPED_AMAX if clamps else 2.0 ** (emax - 126), carry=0x1F, truncate_amax=True
    )
    return Quantizer(dtype, rule, lowest_scale=127 - 14 - emax if clamps else 0)


QUANTIZERS = {
    1: Quantizer(INT8, has_row_scale=True, smooths=True),
    2: _rounding_up(E5M2),
    3: _rounding_up(E4M3),
    6: Quantizer(HIF8),
    _STATIC_HIF8: Quantizer(HIF8),
    8: Quantizer(HIF8, has_row_scale=True),
    9: Quantizer(E2M1, BLOCK_RULE),
    13: Quantizer(INT4, has_row_scale=True, smooths=True),
    16: _rounding_up(E5M2, clamps=True),
    17: _rounding_up(E4M3, clamps=True),
}
_QUANT_MODES = {ASCEND_910B: (_COPY, 1), ASCEND_950: (_COPY, *QUANTIZERS)}


def _expert_range(call: Call) -> tuple[int, ...]:
    return call["activeExpertRange"] or (0, call["expertNum"])


def _routing_results(call: Call) -> dict[str, Result]:
    x, scale, quantizer = call["x"], call["scale"], QUANTIZERS.get(call["quantMode"])
    (tokens, width), slots, (first, last) = x.shape, call["expertIdx"].size, _expert_range(call)
    rows = slots if call["activeNum"] <= 0 else min(call["activeNum"], slots)
    scales = Result(FP32, (rows,))
    if quantizer and quantizer.mx_rule:
        scales = Result(E8M0, (rows, ceil_div(width, 64), 2))
    elif not quantizer and scale and scale.bits == 8:
        scales = Result(E8M0, (rows, *scale.shape[1:]))
    return {
        "expandedX": Result((quantizer or x).dtype, (rows, width)),
        "expandedRowIdx": Result(INT32, (tokens * call["expertIdx"].shape[1],)),
        "expertTokens": Result(
            INT64, (call["expertNum"], 2) if call["expertTokensNumType"] == PAIRS else (last - first,)
        ),
        "expandedScale": scales,
    }


def _check_experts(call: Call) -> None:
    experts, bounds = call["expertNum"], _expert_range(call)
    if (
        check_choice(call["expertTokensNumType"], "expertTokensNumType", (ENDS, COUNTS, PAIRS)) == PAIRS
        and experts <= 0
    ):
        raise AclnnError(f"expertNum must be positive with expertTokensNumType 2, got {experts}")
    most = min(experts, _MOST_EXPERTS) if experts > 0 and call["x"].shape[0] else _MOST_EXPERTS
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= most or experts > _MOST_EXPERTS:
        raise AclnnError(
            f"activeExpertRange must be [start, end] with 0 <= start < end <= expertNum <= {_MOST_EXPERTS}, or "
            f"empty for [0, expertNum], got {list(call['activeExpertRange'] or ())} with expertNum {experts}"
        )


def _check_routing_scale(call: Call, quantizer: Quantizer | None) -> None:
    x, scale, (first, last) = call["x"], call["scale"], _expert_range(call)
    shapes: Sequence[Shape]
    if call["quantMode"] == _STATIC_HIF8:
        shapes = [(1,)]
        required(scale, "scale, with quantMode 7,")
    elif scale is None or (quantizer and not quantizer.smooths):
        call.read_as("scale", None)
        return
    elif quantizer:
        shapes = [(1, x.shape[1]), (last - first, x.shape[1])][: 1 if quantizer.dtype is INT4 else 2]
    elif scale.bits == 8 and x.bits == 8 and call.chip is ASCEND_950:
        shapes = [(x.shape[0], *scale.shape[1:2], 2)]
    else:
        shapes = [x.shape[:1]]
    if len(shapes[0]) < 3:
        check_dtype(scale, "scale", (FP32,))
    if x.shape[0]:
        check_choice(scale.shape, "the shape of scale", dict.fromkeys(shapes), f"with quantMode {call['quantMode']}")


def _quantize(
    chip: Chip, quantizer: Quantizer, x: Array, steps: tuple[Step, ...], codes: Array, scales: Array
) -> ConvertJob:
    dtype, rows = quantizer.dtype, len(x)
    job = ConvertJob(x[None], steps, nearest(dtype), code_rows(codes, 1, rows))
    if quantizer.mx_rule:
        return job._replace(store=MxQuantize(dtype, quantizer.mx_rule, code_rows(scales, 1, rows)))
    if not quantizer.has_row_scale:
        return job
    rule, cast = RowRule.DIVIDE, nearest(dtype)
    if chip is ASCEND_950:
        rule = RowRule.QUOTIENT if dtype is INT4 else RowRule.DIVIDE_WITH_INVERSE_LIMIT
        cast = Quantize(dtype, Rounding.NEAREST_AWAY)
    return job._replace(store=rule.store(cast)._replace(scales=scales[None]))


def _gather(source: Array, rows: Array, out: Array) -> None:
    """Copy `rows` of `source` to the top of `out`, and zero the rest."""
    patterns = f"u{out.itemsize}"
    source.view(patterns).take(rows, 0, out.view(patterns)[: len(rows)], "clip")
    out.view(patterns)[len(rows) :] = 0


def _sort(call: Call, run: Run) -> tuple[Array, Array]:
    """Write the row indices and the counts. Return the slot of each row, and its expert counted from the first."""
    (first, last), row_index, listed = _expert_range(call), run.outputs["expandedRowIdx"], run.outputs["expertTokens"]
    experts = run.array("expertIdx").reshape(-1).astype(np.int64) - first
    experts[experts < 0] = 2**32  # an expert outside the range sorts last
    order = experts.argsort(kind="stable")
    counts = np.bincount(experts[experts < last - first], minlength=last - first)
    slots = order[: counts.sum()]
    if call["rowIdxType"]:
        row_index[:] = order
    else:
        row_index[:] = -1
        row_index[slots] = np.arange(len(slots))
    listed[...] = 0
    if call["expertTokensNumFlag"] and call["expertTokensNumType"] == PAIRS:
        (busy,) = counts.nonzero()
        listed[: len(busy)] = np.stack([busy + first, counts[busy]], 1)
    elif call["expertTokensNumFlag"]:
        listed[:] = counts if call["expertTokensNumType"] == COUNTS else counts.cumsum()
    return slots, experts[slots]


def _check_routing(call: Call) -> Schedule:
    x, ids, mode = call["x"], call["expertIdx"], call["quantMode"]
    pads = check_choice(call["dropPadMode"], "dropPadMode", (0, 1))
    if pads or mode in _LEFT_OUT[call.chip]:
        raise not_emulated("dropPadMode 1" if pads else f"quantMode {mode}", "no framework that we follow uses it")
    quantizer = QUANTIZERS.get(check_choice(mode, "quantMode", _QUANT_MODES[call.chip], f"on {call.chip}"))
    inputs: tuple[DType, ...] = (x.dtype,) if x.bits == 8 and call.chip is ASCEND_950 else (*FLOAT_INPUTS, INT8)
    if quantizer:
        inputs = (FP16, BF16) if quantizer.mx_rule else (BF16, FP32) if quantizer.dtype is INT4 else FLOAT_INPUTS
    check_nd(x, "x", inputs, 2, when=f"with quantMode {mode}")
    check_nd(ids, "expertIdx", (INT32,), 2)
    (tokens, width), k = x.shape, ids.shape[1]
    check_shape(ids, "expertIdx", (tokens, k), "(the rows of x, k)")
    if quantizer and ELEMENTS[quantizer.dtype].bits == 4:
        check_multiple(width, "the last axis of x", 2, f"with quantMode {mode}")
    check_range(call["activeNum"], "activeNum", -1)
    _check_experts(call)
    _check_routing_scale(call, quantizer)
    check_choice(call["rowIdxType"], "rowIdxType", (0, 1))
    reads_scale = "scale" not in call.layouts
    if ids.size and not width:
        raise AclnnError(f"the rows of x must not be empty, got shape {x.shape}")

    def jobs(run: Run) -> Iterator[Job]:
        out, out_scale = run.outputs["expandedX"], run.outputs["expandedScale"]
        slots, experts = (each[: len(out)] for each in _sort(call, run))
        values, rows, scales = run.array("x"), slots // k, run.array("scale") if reads_scale else None
        if not len(rows):
            values, scales = out, None
        elif quantizer:  # once for each token, if its copies are alike
            if scales is not None and len(scales) > 1:
                values, scales, rows = values[rows], scales[experts], np.arange(len(rows))
            steps = () if scales is None else (Step("scale", Op.MULTIPLY, scales, role=Role.SMOOTHING),)
            codes, scales = (np.zeros((len(values), *each.shape[1:]), each.dtype) for each in (out, out_scale))
            yield _quantize(call.chip, quantizer, values, steps, codes, scales)
            if quantizer.lowest_scale:
                used = scales.view(np.uint8).reshape(len(scales), -1)[:, : ceil_div(width, MX_BLOCK)]
                np.maximum(used, quantizer.lowest_scale, out=used)
            values = codes
        _gather(values, rows, out)
        if scales is None:
            out_scale.view(np.uint8)[...] = 0
        else:
            _gather(scales, rows, out_scale)

    return Schedule(jobs) if ids.size else Schedule()


INIT_ROUTING = Operator(
    "aclnnMoeInitRoutingV3",
    "Give each token a row for each of its experts, sort the rows by expert, and perhaps quantize them.",
    (
        X,
        tensor_in("expertIdx", None, required=True),
        tensor_in("scale", TensorRole.SMOOTHING),
        *(Parameter(name, Kind.INT, -1) for name in ("activeNum", "expertNum", "quantMode")),
        *(Parameter(name, Kind.INT, 0) for name in ("dropPadMode", "expertTokensNumType", "rowIdxType")),
        Parameter("expertTokensNumFlag", Kind.BOOL, False),
        Parameter("activeExpertRange", Kind.INTS),
        tensor_out("expandedX", TensorRole.VALUES),
        tensor_out("expandedRowIdx", None),
        tensor_out("expertTokens", TensorRole.GROUP_LIST),
        tensor_out("expandedScale", TensorRole.SCALE),
    ),
    _check_routing,
    _routing_results,
)


def _unpermute_results(call: Call) -> dict[str, Result]:
    rows = call["permutedTokens"]
    return {"out": Result(rows.dtype, ((call["probs"] or call["sortedIndices"]).shape[0], rows.shape[1]))}


def _check_unpermute(call: Call) -> Schedule:
    rows, indices, probs = call["permutedTokens"], call["sortedIndices"], call["probs"]
    check_choice(call["paddedMode"], "paddedMode", (False,))
    check_nd(rows, "permutedTokens", FLOAT_INPUTS, 2)
    check_nd(indices, "sortedIndices", (INT32,), 1)
    check_nd(probs, "probs", FLOAT_INPUTS, 2)
    tokens, k = probs.shape if probs else (indices.size, 1)
    check_shape(indices, "sortedIndices", (tokens * k,), "(the size of probs,)")
    (count, width), is_a2 = rows.shape, call.chip is ASCEND_910B
    block = ceil_div(_BLOCK_ELEMENTS, k * width or 1)

    def jobs(run: Run) -> Iterator[Job]:
        picks = run.array("sortedIndices").reshape(tokens, k).T
        weights = np.array(run.floats("probs").T if probs else np.ones((k, tokens)), np.float32, order="C")
        skipped = (picks >= count) | (weights == 0) if is_a2 else picks == -1
        if (outside := ~skipped & ((picks < 0) | (picks >= count))).any():
            raise AclnnError(f"sortedIndices must name one of permutedTokens' {count} rows, got {picks[outside][0]}")
        # A skipped term becomes -0, which changes no sum. Ascend910B starts from its first term, if it has one.
        weights[skipped] = -0.0
        weights[0, skipped[0]] = 0.0
        source = run.array("permutedTokens").view(f"u{rows.bits // 8}")
        for start in range(0, tokens, block):
            part = slice(start, start + block)
            terms = source[np.where(skipped[:, part], 0, picks[:, part])]
            terms[skipped[:, part]] = 0
            weighting, products = Step("probs", Op.MULTIPLY, weights[:, part, None]), np.empty(terms.shape, np.float32)
            yield ConvertJob(terms.view(rows.array_type), (weighting,), CastFloat(FP32), products)
            total = products[:1] if is_a2 else products[:1] + np.float32(0)
            for product in products[1:]:
                total += product
            yield ConvertJob(total, (), CastFloat(rows.dtype), run.outputs["out"][None, part])

    return Schedule(jobs) if indices.size and rows.size else Schedule()


TOKEN_UNPERMUTE = Operator(
    "aclnnMoeTokenUnpermute",
    "Sum each token's rows in float32, weighted by probs.",
    (
        tensor_in("permutedTokens", TensorRole.VALUES, required=True),
        tensor_in("sortedIndices", None, required=True),
        tensor_in("probs", TensorRole.SCALE),
        Parameter("paddedMode", Kind.BOOL, False),
        tensor_out("out", TensorRole.VALUES),
    ),
    _check_unpermute,
    _unpermute_results,
)
