"""aclnnDynamicBlockQuant: a float32 scale for each tile."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.formats import BF16, FP16, FP32, HIF8, INT8, DType
from quantemu.jobs import ConvertJob, Job, Op, Role, Step
from quantemu.layouts import Shape, ceil_div
from quantemu.ops import examples
from quantemu.ops.checks import as_float32, check_choice, check_nd, check_not_empty, check_range
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quantizers.codes import (
    DST_TYPE,
    DST_TYPE_MAX,
    FLOAT8_CODES,
    FLOAT_INPUTS,
    ROUND_MODE,
    X,
    code_rows,
    extremes_job,
    largest_magnitude,
    nearest,
    scale_limit,
)


class TileSupport(NamedTuple):
    outputs: tuple[DType, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


SUPPORT = {
    ASCEND_910B: TileSupport((INT8,), rows=(1,), columns=(128,)),
    ASCEND_950: TileSupport((INT8, *FLOAT8_CODES), rows=(1, 64, 128, 256, 512), columns=(64, 128, 192, 256)),
}

_ONE = np.float32(1)


def scale_shape(shape: Shape, tile: tuple[int, int]) -> Shape:
    """Return the shape of the scales of an x of `shape`."""
    return (*shape[:-2], ceil_div(shape[-2], tile[0]), ceil_div(shape[-1], tile[1]))


def _results(call: Call) -> dict[str, Result]:
    shape, tile = call["x"].shape, (call["rowBlockSize"], call["colBlockSize"])
    return {"yOut": Result(call["dstType"], shape), "scaleOut": Result(FP32, scale_shape(shape, tile))}


def _check(call: Call) -> Schedule:
    x, dtype, support, on_chip = call["x"], call["dstType"], SUPPORT[call.chip], f"on {call.chip}"
    check_nd(x, "x", FLOAT_INPUTS, 2, 3)
    check_not_empty(x, "x")
    check_choice(dtype, "dstType", support.outputs, on_chip)
    if call["roundModeOptional"]:
        mode = "round" if dtype is HIF8 else "rint"
        check_choice(call["roundModeOptional"], "roundModeOptional", (mode,), f"for dstType {dtype.name}")
    tile = (
        check_choice(call["rowBlockSize"], "rowBlockSize", support.rows, on_chip),
        check_choice(call["colBlockSize"], "colBlockSize", support.columns, on_chip),
    )
    floor = as_float32(call["minScale"], "minScale")
    check_range(floor, "minScale", 0)
    largest = scale_limit(call, dtype)

    def jobs(run: Run) -> Iterator[Job]:
        values = run.array("x").reshape(-1, *x.shape[-2:])
        yield (extremes := extremes_job(values, (), tile))
        amax, limit = largest_magnitude(*extremes.out), np.float32(largest)
        min_scale = np.float32(abs(floor))  # -0 would make the cap -inf
        cap = _ONE / min_scale
        if call.chip is ASCEND_950:
            scale = run.divide(amax, limit)
            if floor:
                scale = np.where(np.isfinite(scale), np.minimum(scale, cap), scale)
            step = Step("scale", Op.DIVIDE, scale, tile=tile, role=Role.QUANT_SCALE)
        else:
            scale = np.minimum(amax * (_ONE / limit), cap)
            multiplier = np.maximum(run.divide(_ONE, amax) * limit, min_scale)
            step = Step("multiplier", Op.MULTIPLY, multiplier, tile=tile, role=Role.MULTIPLIER)
        run.outputs["scaleOut"].reshape(scale.shape)[...] = scale
        yield ConvertJob(values, (step,), nearest(dtype), code_rows(run.outputs["yOut"], *values.shape[:2]))

    return Schedule(jobs)


def _example(request: examples.Request) -> dict[str, Any]:
    x = examples.sample(examples.activations(request), request.dtype("x", (BF16, FP16, FP32)))
    dtype = request.any_dtype("yOut", INT8)
    return {"x": x, "yOut": dtype, "roundModeOptional": "round" if dtype is HIF8 else "rint"}


BLOCK_QUANT = Operator(
    "aclnnDynamicBlockQuantV2",
    "Quantize by tiles. dstTypeMax, unless it is 0, is the value that HiFloat8's amax is scaled to.",
    (
        X,
        Parameter("minScale", Kind.FLOAT, 0.0),
        ROUND_MODE,
        DST_TYPE,
        Parameter("rowBlockSize", Kind.INT, 1),
        Parameter("colBlockSize", Kind.INT, 128),
        DST_TYPE_MAX,
        tensor_out("yOut", TensorRole.VALUES),
        tensor_out("scaleOut", TensorRole.SCALE),
    ),
    _check,
    _results,
    modes=(Mode("dynamic-block-quant", "Quantize with a scale for each tile", choices=examples.ROW_CHOICES),),
    example=_example,
    const_outputs=True,
)
OPERATORS = (
    BLOCK_QUANT.version(
        "aclnnDynamicBlockQuant",
        "Quantize with a scale for each tile. A minScale above 0 caps the scales at 1 / minScale.",
        without=["dstTypeMax"],
    ),
    BLOCK_QUANT,
)
