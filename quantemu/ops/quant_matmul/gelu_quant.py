"""aclnnQuantMatmulActivationQuantWeightNz: an MXFP8 product, then GELU and MX quantization."""

from dataclasses import replace
from typing import Any

import numpy as np

from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E4M3, E5M2, E8M0, FP32
from quantemu.jobs import GELU, MX_BLOCK, Job, MatmulJob, MxQuantize
from quantemu.layouts import mx_scale_shape, pack_group_size
from quantemu.ops import examples
from quantemu.ops.checks import check_choice, check_dtype, check_not_empty, not_emulated
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quant_matmul import arithmetic
from quantemu.ops.quant_matmul.examples import example
from quantemu.ops.quant_matmul.matrices import matrices
from quantemu.ops.quant_matmul.modes import MODES
from quantemu.ops.quant_matmul.operator import QUANT_MATMUL_NZ
from quantemu.ops.scale_rules import BLOCK_RULE, SCALE_ALGS, mx_rule
from quantemu.tensor import relabelled, required

_MODE = Mode(
    "mxfp8-gelu", "MXFP8, GELU, and MXFP8 again", (ASCEND_950,), ("m", "k", "n", "batch", "transpose_x2", "bias")
)
_MX_GROUPS = pack_group_size(1, 1, MX_BLOCK)
_SHARED = QUANT_MATMUL_NZ.by_name
_MATMUL_PARAMETERS = (
    _SHARED["x1"],
    _SHARED["x2"],
    replace(_SHARED["x1Scale"], name="x1ScaleOptional", alias_of="x1Scale", required=True),
    _SHARED["x2Scale"],
    replace(_SHARED["bias"], name="biasOptional", alias_of="bias"),
    *(_SHARED[name] for name in ("transposeX1", "transposeX2", "groupSize")),
)


def _product(call: Call) -> Call:
    """Return the matmul that this call begins with."""
    # WeightNz refuses an E5M2 x1 and this operator does not. The two types are laid out alike.
    changed = {"x1": relabelled(call["x1"], E4M3), "groupSize": call["groupSize"] or _MX_GROUPS, "out": FP32}
    return Call(QUANT_MATMUL_NZ, call.target, {p.key: call[p.key] for p in _MATMUL_PARAMETERS} | changed)


def _precheck(call: Call) -> None:
    for name in ("activationType", "quantMode", "roundMode"):
        required(call[name], name)


def _results(call: Call) -> dict[str, Result]:
    shape = QUANT_MATMUL_NZ.results(_product(call))["out"].shape
    codes = Result(call.dtype("yOut", call["x1"].dtype), shape)
    return {"yOut": codes, "yScaleOut": Result(E8M0, mx_scale_shape(shape, -1))}


def _check(call: Call) -> Schedule:
    for key, dtypes in {"x1": (E4M3, E5M2), "x2": (E4M3,), "x1Scale": (E8M0,), "x2Scale": (E8M0,)}.items():
        check_dtype(call[key], call.called(key), dtypes)
        check_not_empty(call[key], call.called(key))
    dtype = check_choice(call.dtype("yOut", call["x1"].dtype), "the dtype of yOut", (E4M3, E5M2))
    if call["activationType"] == "gelu_erf":
        raise not_emulated("activationType 'gelu_erf'", "its bits come from a library's polynomial")
    for name, only in {"activationType": "gelu_tanh", "quantMode": "mx", "roundMode": "rint"}.items():
        check_choice(call[name], name, (only,))
    algorithm = check_choice(call["scaleAlg"], "scaleAlg", SCALE_ALGS[dtype])
    rule, product = mx_rule(dtype, algorithm, 0.0) if algorithm else BLOCK_RULE, _product(call)
    schedule = QUANT_MATMUL_NZ.check(product)
    x1, x2 = matrices(product)
    if 1 in (x1.k, x2.lines):
        raise AclnnError(f"k and n must both be above 1, got k = {x1.k} and n = {x2.lines}")
    call.layouts.update({key: layout for key, layout in product.layouts.items() if key != "out"})

    def jobs(run: Run) -> list[Job]:
        (job,) = schedule.jobs(Run(run.inputs, {"out": run.outputs["yOut"].view(np.uint8)}))
        assert isinstance(job, MatmulJob)
        scales = run.outputs["yScaleOut"].view(np.uint8).reshape(len(job.out), job.m, -1)
        return [
            job._replace(a=job.a._replace(dtype=call["x1"].dtype), steps=(GELU,), store=MxQuantize(dtype, rule, scales))
        ]

    return Schedule(jobs, schedule.workspace_size, _MODE.name)


def _example(request: examples.Request) -> dict[str, Any]:
    x_dtype, mx = request.dtype("x1", (E4M3, E5M2)), next(mode for mode in MODES if mode.recipe is arithmetic.mx)
    call = example(replace(request, mode=mx, nz=True, operator=None, dtypes={"x1": x_dtype, "x2": E4M3}))
    del call["out"]
    return call | {"yOut": request.dtype("yOut", (x_dtype, E4M3, E5M2))}


MATMUL_GELU_QUANT = Operator(
    "aclnnQuantMatmulActivationQuantWeightNz",
    "Multiply MXFP8 matrices as aclnnQuantMatmulWeightNz does, apply GELU, and quantize to MXFP8.",
    (
        *_MATMUL_PARAMETERS,
        Parameter("activationType", Kind.TEXT, "gelu_tanh"),
        Parameter("quantMode", Kind.TEXT, "mx"),
        Parameter("roundMode", Kind.TEXT, "rint"),
        Parameter("scaleAlg", Kind.INT, 0),
        Parameter("dstTypeMax", Kind.FLOAT, 0.0),
        tensor_out("yOut", TensorRole.VALUES),
        tensor_out("yScaleOut", TensorRole.SCALE),
    ),
    _check,
    _results,
    chips=(ASCEND_950,),
    modes=(_MODE,),
    example=_example,
    takes_nz_only=True,
    precheck=_precheck,
)
OPERATORS = (MATMUL_GELU_QUANT,)
