"""vllm-ascend's npu_swiglu_group_quant in its MX mode. It has no aclnn form here, so it is not in the registry."""

from math import prod

import numpy as np

from quantemu.chips import ASCEND_950
from quantemu.formats import BF16, E4M3, E5M2, E8M0, FP16
from quantemu.jobs import ROUND_TO, ConvertJob, Job, MxQuantize, MxRule, Op, Role, ScaleRule, Step
from quantemu.layouts import mx_scale_shape
from quantemu.ops.checks import as_float32, check_choice, check_multiple, check_nd
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quantizers.codes import DST_TYPE, X, code_rows
from quantemu.ops.swiglu.arithmetic import SwiGlu
from quantemu.ops.swiglu.dequant import check_row_scales

_RULE = MxRule(ScaleRule.FLOOR, flush_below=0.0)


def _results(call: Call) -> dict[str, Result]:
    shape = (*call["x"].shape[:-1], call["x"].shape[-1] // 2)
    return {"y": Result(call["dstType"], shape), "scale": Result(E8M0, mx_scale_shape(shape, -1))}


def _check(call: Call) -> Schedule:
    x, weights, dtype = call["x"], call["topkWeight"], check_choice(call["dstType"], "dstType", (E4M3, E5M2))
    check_nd(x, "x", (FP16, BF16), 1, 8)
    check_multiple(x.shape[-1], "the last axis of x", 128)
    check_row_scales(weights, "topkWeight", rows := prod(x.shape[:-1]))
    activation = SwiGlu(limit=as_float32(call["clampValue"], "clampValue") or None)

    def jobs(run: Run) -> list[Job]:
        a, steps = activation.of(run.array("x").reshape(1, rows, -1))
        if weights is not None:
            routing = run.array("topkWeight").reshape(1, rows, 1)
            steps += (Step("topkWeight", Op.MULTIPLY, routing, role=Role.SMOOTHING),)
        store = MxQuantize(dtype, _RULE, run.outputs["scale"].view(np.uint8).reshape(1, rows, -1))
        return [ConvertJob(a, (*steps, ROUND_TO[x.dtype]), store, code_rows(run.outputs["y"], 1, rows))]

    return Schedule(jobs, static=True) if x.size else Schedule()


VLLM_SWIGLU_GROUP_QUANT = Operator(
    "npu_swiglu_group_quant",
    "Apply SwiGLU and each row's routing weight, round to x's dtype, and quantize to MXFP8.",
    (
        X,
        tensor_in("topkWeight", TensorRole.SMOOTHING),
        DST_TYPE,
        Parameter("clampValue", Kind.FLOAT, 0.0),
        tensor_out("y", TensorRole.VALUES),
        tensor_out("scale", TensorRole.SCALE),
    ),
    _check,
    _results,
    chips=(ASCEND_950,),
)
