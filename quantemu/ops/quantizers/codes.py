"""What the quantizers share: the types that they write, and the extremes that their scales come from."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import BF16, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32, DType
from quantemu.jobs import ExtremesJob, Floats, Quantize, Rounding, Step
from quantemu.layouts import CARRIED, Shape, ceil_div
from quantemu.ops.checks import as_float32, check_multiple, check_range
from quantemu.ops.operator import Call, Kind, Parameter, TensorRole, tensor_in
from quantemu.ops.plan import Result

FLOAT_INPUTS = (FP16, BF16, FP32)
INTEGER_CODES = (INT8, INT4, INT32)  # INT32 carries eight INT4 codes
FLOAT8_CODES = (HIF8, E5M2, E4M3)

X = tensor_in("x", TensorRole.VALUES, required=True)
DST_TYPE = Parameter("dstType", Kind.DTYPE)
DST_TYPE_MAX = Parameter("dstTypeMax", Kind.FLOAT, 0.0)
ROUND_MODE = Parameter("roundModeOptional", Kind.TEXT, "rint", c_type="char*")


def element_dtype(dst_type: DType) -> DType:
    """Return the dtype of one code, where a dstType of INT32 means packed INT4."""
    return INT4 if dst_type is INT32 else dst_type


@cache
def nearest(dtype: DType) -> Quantize:
    """Return the usual cast to `dtype`: ties go to even, but away from zero for HiFloat8."""
    return Quantize(dtype, Rounding.NEAREST_AWAY if dtype is HIF8 else Rounding.NEAREST_EVEN)


def codes_result(dst_type: DType, shape: Shape) -> Result:
    """Return the output that holds the codes of an x of `shape`, where a dstType of INT32 means packed INT4."""
    together = CARRIED if dst_type is INT32 else 8 // ELEMENTS[dst_type].bits
    check_multiple(shape[-1], "the last axis of x", together, f"for dstType {dst_type.name}")
    return Result(INT32, (*shape[:-1], shape[-1] // CARRIED), INT4) if dst_type is INT32 else Result(dst_type, shape)


def code_rows(codes: NDArray[Any], problems: int, rows: int) -> NDArray[np.uint8]:
    """Return contiguous codes of at most 8 bits as a ConvertJob's output."""
    return codes.reshape(problems, rows, -1).view(np.uint8)


def extremes_job(x: NDArray[Any], steps: tuple[Step, ...], tile: tuple[int, int]) -> ExtremesJob:
    """Return the job that finds the highest and the lowest of steps(x) in each tile."""
    problems, m, n = x.shape
    return ExtremesJob(x, steps, tile, np.empty((2, problems, ceil_div(m, tile[0]), ceil_div(n, tile[1])), np.float32))


def largest_magnitude(highest: Floats, lowest: Floats) -> Floats:
    """Return amax from the extremes. It is NaN where they are."""
    amax: Floats = np.maximum(np.abs(highest), np.abs(lowest))
    return amax


def scale_limit(call: Call, dtype: DType) -> float:
    """Return L, the value that the largest magnitude is scaled to. dstTypeMax sets HiFloat8's."""
    largest = ELEMENTS[dtype].largest or 0.0
    limit = as_float32(call["dstTypeMax"], "dstTypeMax")
    if not limit:
        return largest
    check_range(limit, "dstTypeMax", 0, int(ELEMENTS[HIF8].largest or 0))
    if dtype is not HIF8:
        call.warnings.append(
            f"dstTypeMax = {limit:g} is ignored: it applies to HiFloat8 only, and the output is {dtype.name}"
        )
    return limit if dtype is HIF8 else largest
