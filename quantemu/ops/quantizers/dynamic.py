"""aclnnDynamicQuant: a float32 scale, and perhaps an offset, for each row."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import BF16, ELEMENTS, FP16, FP32, INT8, INT32, INT64, UINT8, UINT64, DType
from quantemu.jobs import ConvertJob, Floats, Job, Op, Role, Step
from quantemu.layouts import Shape
from quantemu.ops import examples
from quantemu.ops.checks import check_choice, check_nd, check_range, check_shape
from quantemu.ops.grouped.group_list import row_ends
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quantizers.codes import (
    DST_TYPE,
    FLOAT8_CODES,
    INTEGER_CODES,
    X,
    code_rows,
    codes_result,
    element_dtype,
    extremes_job,
    largest_magnitude,
    nearest,
    scale_limit,
)
from quantemu.ops.scale_rules import RowRule
from quantemu.tensor import required

INPUTS = (FP16, BF16)
OUTPUTS = {ASCEND_910B: INTEGER_CODES, ASCEND_950: INTEGER_CODES + FLOAT8_CODES}
QUANT_MODES = {ASCEND_910B: ("pertoken",), ASCEND_950: ("pertoken", "pertensor", "perchannel")}
GROUP_INDICES = (INT32, INT64, INT8, UINT8, DType.ACL_INT16, DType.ACL_UINT16, DType.ACL_UINT32, UINT64)
MOST_GROUPS = 1024

# The longest rows for which A2 stores amax * inv(L) rather than 1 / r, by (has smooth scales, H % 8 == 0).
_LONGEST_SHORT_ROW = {(False, True): 16320, (False, False): 15040, (True, True): 12800, (True, False): 10288}
_SMALLEST_SCALE = 1e-12  # of A2's asymmetric form
_SMOOTH, _GROUPS = "smoothScalesOptional", "groupIndexOptional"
_ONE = np.float32(1)

Steps = tuple[Step, ...]


def scale_shape(shape: Shape, quant_mode: str) -> Shape:
    """Return the shape of the scales of an x of `shape`."""
    if quant_mode == "pertoken":
        return shape[:-1]
    return (1,) if quant_mode == "pertensor" else (*shape[:-2], shape[-1])


def _is_symmetric(call: Call) -> bool:
    """The versions without isSymmetrical tell by offsetOut."""
    return bool(call["isSymmetrical"] if "isSymmetrical" in call.operator.by_name else call["offsetOut"] is None)


def _results(call: Call) -> dict[str, Result]:
    shape = call["x"].shape
    scales = Result(FP32, scale_shape(shape, call["quantMode"] or "pertoken"))
    results = {"yOut": codes_result(call["dstType"], shape), "scaleOut": scales}
    return results if _is_symmetric(call) else results | {"offsetOut": scales}


def _check_smoothing(call: Call, mode: str) -> None:
    x, smooth, groups = call["x"], call[_SMOOTH], call[_GROUPS]
    check_nd(groups, _GROUPS, GROUP_INDICES, 1)
    check_nd(smooth, _SMOOTH, (x.dtype,), when="like that of x")
    if groups is not None:
        check_range(groups.size, f"the length of {_GROUPS}", 1, MOST_GROUPS)
        if smooth is None:
            raise AclnnError(f"{_GROUPS} picks a row of {_SMOOTH}, which is None")
        check_choice(mode, "quantMode", ("pertoken",), f"with {_GROUPS}")
    if smooth is not None:
        if mode == "perchannel":
            check_shape(smooth, _SMOOTH, x.shape[-2:-1], "(the rows of a matrix of x,)")
        elif groups is None:
            check_shape(smooth, _SMOOTH, x.shape[-1:], "(H,)")
        else:
            check_shape(smooth, _SMOOTH, (groups.size, x.shape[-1]), "(groups, H)")


def _row_ends(run: Run, rows: int) -> NDArray[np.int64] | None:
    """Return where the rows of each group end, if there are groups."""
    if _GROUPS not in run.inputs:
        return None
    ends = row_ends(run.array(_GROUPS).tolist(), False, inf, _GROUPS)
    if ends[-1] < rows:
        raise AclnnError(f"{_GROUPS} must cover all {rows} rows of x, but it ends at {ends[-1]}")
    return np.array([min(end, rows) for end in ends], np.int64)


def _smoothing(run: Run, shape: Shape) -> Steps:
    if _SMOOTH not in run.inputs:
        return ()
    return (Step("smoothScales", Op.MULTIPLY, run.floats(_SMOOTH).reshape(shape), role=Role.SMOOTHING),)


def _per_token(call: Call, dtype: DType, largest: float) -> Schedule:
    """The symmetric form with a scale for each row, which takes one pass."""
    length, rule = call["x"].shape[-1], RowRule.DIVIDE_WITH_INVERSE_LIMIT
    if call.chip is ASCEND_910B:
        is_long = call[_GROUPS] or length > _LONGEST_SHORT_ROW[call[_SMOOTH] is not None, length % 8 == 0]
        rule = RowRule.INVERTED_QUOTIENT if is_long else RowRule.QUOTIENT
    row_store = rule.store(nearest(dtype), limit=largest)

    def jobs(run: Run) -> list[Job]:
        x, (codes, scales) = run.array("x").reshape(1, -1, length), run.outputs.values()
        store = row_store._replace(scales=scales.reshape(1, -1))
        smoothing, ends = _smoothing(run, (-1, 1, length)), _row_ends(run, x.shape[1])
        return [ConvertJob(x, smoothing, store, code_rows(codes, *x.shape[:2]), ends)]

    return Schedule(jobs, static=call[_GROUPS] is None)


def _scaling(call: Call, run: Run, limit: np.float32, highest: Floats, lowest: Floats) -> tuple[list[Floats], Steps]:
    """Return the scale and any offset that the extremes give, and the steps that apply them."""
    if _is_symmetric(call):
        scale = largest_magnitude(highest, lowest) * (_ONE / limit)
        return [scale], (Step("scale", Op.DIVIDE, scale, role=Role.QUANT_SCALE),)
    span = limit - np.float32(ELEMENTS[element_dtype(call["dstType"])].lowest or -limit)
    if call.chip is ASCEND_950:
        scale = (highest - lowest) * (_ONE / span)
        scaling = Step("scale", Op.DIVIDE, scale, role=Role.QUANT_SCALE)
    else:
        scale = np.maximum(run.divide(highest - lowest, span), np.float32(_SMALLEST_SCALE))
        scaling = Step("multiplier", Op.MULTIPLY, run.divide(_ONE, scale), role=Role.MULTIPLIER)
    offset = limit - run.divide(highest, scale)
    return [scale, offset], (scaling, Step("offset", Op.ADD, offset, role=Role.OFFSET))


def _check(call: Call) -> Schedule:
    x, symmetric, on_chip = call["x"], _is_symmetric(call), f"on {call.chip}"
    if symmetric and call["offsetOut"] is not None:
        raise AclnnError("offsetOut must be None when isSymmetrical is true, got a tensor")
    if not symmetric and not isinstance(call["scaleOut"], DType):
        required(call["offsetOut"], "offsetOut")
    check_nd(x, "x", INPUTS, 2, 8)
    dtype = element_dtype(check_choice(call["dstType"], "dstType, the dtype of yOut,", OUTPUTS[call.chip], on_chip))
    mode = check_choice(call["quantMode"] or "pertoken", "quantMode", QUANT_MODES[call.chip], on_chip)
    _check_smoothing(call, mode)
    largest, by_column = scale_limit(call, dtype), mode == "perchannel"

    def jobs(run: Run) -> Iterator[Job]:
        values = run.array("x").reshape((-1, *x.shape[-2:]) if by_column else (1, -1, x.shape[-1]))
        problems, rows, columns = values.shape
        smoothing, ends = _smoothing(run, (1, rows, 1) if by_column else (-1, 1, columns)), _row_ends(run, rows)
        parts = []
        for group, (start, end) in enumerate(pairwise([0, *([rows] if ends is None else ends)])):
            part, own = values[:, start:end], tuple(s._replace(values=s.values[group, None]) for s in smoothing)
            if by_column:
                part, own = part.swapaxes(1, 2), tuple(s._replace(values=s.values.swapaxes(1, 2)) for s in own)
            if start < end:
                yield (job := extremes_job(part, own, (rows if mode == "pertensor" else 1, part.shape[2])))
                parts.append(job.out.swapaxes(2, 3) if by_column else job.out)
        vectors, steps = _scaling(call, run, np.float32(largest), *np.concatenate(parts, axis=2))
        codes, *outputs = run.outputs.values()
        for output, vector in zip(outputs, vectors, strict=True):
            output.reshape(vector.shape)[...] = vector
        yield ConvertJob(values, smoothing + steps, nearest(dtype), code_rows(codes, problems, rows), ends)

    if not x.size:
        return Schedule()
    return _per_token(call, dtype, largest) if symmetric and mode == "pertoken" else Schedule(jobs)


_SYMMETRIC = Mode(
    "dynamic-quant", "Quantize with a scale for each row", choices=examples.ROW_CHOICES, version="aclnnDynamicQuantV2"
)
_ASYMMETRIC = replace(_SYMMETRIC, name="dynamic-quant-asymmetric", title="The same, with an offset")


def _example(request: examples.Request) -> dict[str, Any]:
    x, dtype = examples.activations(request), request.dtype("x", (BF16, FP16))
    call = {"x": examples.sample(x, dtype), "yOut": request.any_dtype("yOut", INT8)}
    if request.dtype(_SMOOTH, (None, dtype)) is not None:
        length = x.shape[-2 if request.attributes.get("quantMode") == "perchannel" else -1]
        call[_SMOOTH] = examples.sample(request.random.uniform(0.5, 2, (length,)), dtype)
    return call if request.mode is _SYMMETRIC else call | {"isSymmetrical": False, "offsetOut": FP32}


DYNAMIC_QUANT = Operator(
    "aclnnDynamicQuantV4",
    "Quantize as V3 does. dstTypeMax, unless it is 0, is the value that HiFloat8's amax is scaled to.",
    (
        X,
        tensor_in(_SMOOTH, TensorRole.SMOOTHING),
        tensor_in(_GROUPS, TensorRole.GROUP_LIST),
        DST_TYPE,
        Parameter("isSymmetrical", Kind.BOOL, True),
        Parameter("quantMode", Kind.TEXT, "pertoken"),
        Parameter("dstTypeMax", Kind.FLOAT, 0.0, c_type="float"),
        tensor_out("yOut", TensorRole.VALUES),
        tensor_out("scaleOut", TensorRole.SCALE),
        tensor_out("offsetOut", TensorRole.OFFSET, required=False),
    ),
    _check,
    _results,
    modes=(_SYMMETRIC, _ASYMMETRIC),
    example=_example,
    const_outputs=True,
)
_SINCE_V3 = ["isSymmetrical", "quantMode", "dstTypeMax"]
OPERATORS = (
    DYNAMIC_QUANT.version(
        "aclnnDynamicQuant",
        "Quantize symmetrically to the dtype of yOut, with a scale for each row.",
        without=[_GROUPS, "dstType", "offsetOut", *_SINCE_V3],
    ),
    DYNAMIC_QUANT.version(
        "aclnnDynamicQuantV2",
        "Quantize with a scale for each row. It is symmetric if offsetOut is None.",
        without=_SINCE_V3,
    ),
    DYNAMIC_QUANT.version(
        "aclnnDynamicQuantV3",
        "Quantize with a scale for each row, for each column or for the whole tensor.",
        without=["dstTypeMax"],
    ),
    DYNAMIC_QUANT,
)
