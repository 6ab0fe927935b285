"""aclnnDynamicMxQuant: an E8M0 scale for each block along one axis."""

from math import inf, prod
from typing import Any

import numpy as np

from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, DType
from quantemu.jobs import MX_BLOCK, Job, MxJob, MxRule, Quantize, Rounding
from quantemu.layouts import mx_scale_shape
from quantemu.ops import examples
from quantemu.ops.checks import as_axis, as_float32, check_choice, check_multiple, check_nd, check_range
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quantizers.codes import DST_TYPE, DST_TYPE_MAX, FLOAT_INPUTS, ROUND_MODE, X, codes_result
from quantemu.ops.scale_rules import HIGHEST_DST_TYPE_MAX, LOWEST_DST_TYPE_MAX, SCALE_ALGS, mx_rule
from quantemu.tensor import TensorDesc

_FP8_MODES = {"rint": Rounding.NEAREST_EVEN}
_FP4_MODES = {"rint": Rounding.NEAREST_EVEN, "round": Rounding.NEAREST_AWAY, "floor": Rounding.DOWN}
ROUND_MODES = {E4M3: _FP8_MODES, E5M2: _FP8_MODES, E2M1: _FP4_MODES, E1M2: _FP4_MODES}
LARGEST_BLOCK = 1024


def _check_block(x: TensorDesc, axis: int, block: int, scale_alg: int) -> None:
    check_multiple(block, "blocksize", MX_BLOCK)
    check_range(block, "blocksize", MX_BLOCK, LARGEST_BLOCK)
    if scale_alg == 2:
        check_choice(block, "blocksize", (MX_BLOCK,), "with scaleAlg 2")
    if x.dtype is FP32:
        check_choice(block, "blocksize", (MX_BLOCK,), "for a float32 x")
        check_range(x.shape[axis], f"the length of a float32 x along axis {axis}", MX_BLOCK)


def _scale_rule(call: Call, dtype: DType, scale_alg: int, truncate: bool) -> MxRule:
    limit, floor = (as_float32(call[name], name) for name in ("dstTypeMax", "maxLowBound"))
    if limit and not (dtype is E2M1 and LOWEST_DST_TYPE_MAX <= limit <= HIGHEST_DST_TYPE_MAX):
        raise AclnnError(f"dstTypeMax must be 0, or 6 to 12 for E2M1, got {limit:g} with dstType {dtype.name}")
    if not 0 <= floor < inf:
        raise AclnnError(f"maxLowBound must be finite and not negative, got {floor:g}")
    for name, value, user in (("dstTypeMax", limit, 2), ("maxLowBound", floor, 1)):
        if value and scale_alg != user:
            call.warnings.append(
                f"{name} = {value:g} is ignored: it applies to scaleAlg {user} only, and scaleAlg is {scale_alg}"
            )
    rule = mx_rule(dtype, scale_alg, limit)
    if scale_alg == 2:
        return rule._replace(subnormal_carry=False, truncate_amax=truncate)
    return rule._replace(lowest_amax=floor) if floor and scale_alg == 1 else rule


def _results(call: Call) -> dict[str, Result]:
    shape = call["x"].shape
    scales = Result(E8M0, mx_scale_shape(shape, call["axis"], call["blocksize"]))
    return {"yOut": codes_result(call["dstType"], shape), "mxscaleOut": scales}


def _check(call: Call) -> Schedule:
    x, dtype, block = call["x"], call["dstType"], call["blocksize"]
    check_nd(x, "x", FLOAT_INPUTS, 1, 7)
    axis = as_axis(call["axis"], x, "x")
    modes, for_dtype = ROUND_MODES[check_choice(dtype, "dstType", ROUND_MODES)], f"for dstType {dtype.name}"
    mode = check_choice(call["roundModeOptional"] or "rint", "roundModeOptional", modes, for_dtype)
    algorithm = check_choice(call["scaleAlg"], "scaleAlg", SCALE_ALGS[dtype], for_dtype)
    _check_block(x, axis, block, algorithm)
    rule = _scale_rule(call, dtype, algorithm, truncate=x.dtype is FP32 and axis == x.ndim - 1)
    store, outer, inner = Quantize(dtype, modes[mode]), prod(x.shape[:axis]), prod(x.shape[axis + 1 :])

    def jobs(run: Run) -> list[Job]:
        codes, scales = (output.reshape(-1).view(np.uint8) for output in run.outputs.values())
        values = run.array("x").reshape(outer, -1, inner)
        return [MxJob(values, block, rule, store, codes, scales.reshape(outer, -1, inner, 2))]

    return Schedule(jobs, static=True) if x.size else Schedule()


def _example(request: examples.Request) -> dict[str, Any]:
    x = examples.sample(examples.activations(request), request.dtype("x", (BF16, FP16, FP32)))
    return {"x": x, "yOut": request.any_dtype("yOut", E4M3)}


MX_QUANT = Operator(
    "aclnnDynamicMxQuantV3",
    "Quantize as V2 does. With scaleAlg 1, maxLowBound is a floor on an amax that is not zero.",
    (
        X,
        Parameter("axis", Kind.INT, -1),
        ROUND_MODE,
        DST_TYPE,
        Parameter("blocksize", Kind.INT, MX_BLOCK),
        Parameter("scaleAlg", Kind.INT, 0),
        DST_TYPE_MAX,
        Parameter("maxLowBound", Kind.FLOAT, 0.0),
        tensor_out("yOut", TensorRole.VALUES),
        tensor_out("mxscaleOut", TensorRole.SCALE),
    ),
    _check,
    _results,
    chips=(ASCEND_950,),
    modes=(Mode("dynamic-mx-quant", "Quantize to MXFP8 or MXFP4", (ASCEND_950,), examples.ROW_CHOICES),),
    example=_example,
    const_outputs=True,
)
OPERATORS = (
    MX_QUANT.version("aclnnDynamicMxQuant", "Quantize to MX along one axis.", without=["dstTypeMax", "maxLowBound"]),
    MX_QUANT.version(
        "aclnnDynamicMxQuantV2",
        "Quantize to MX. With scaleAlg 2, dstTypeMax is the largest value that a scaled amax may have.",
        without=["maxLowBound"],
    ),
    MX_QUANT,
)
