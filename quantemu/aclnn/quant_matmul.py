"""aclnnQuantMatmulV5, WeightNz, V4 and V3."""

from typing import Any

from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.chips import current_target
from quantemu.ops.plan import Plan
from quantemu.ops.quant_matmul import V3, V4, V5, WEIGHT_NZ, Arguments, Entry, plan_quant_matmul
from quantemu.ops.quant_matmul.arguments import names_in
from quantemu.tensor import TensorLike, as_bool, as_int, as_tensor

__all__ = [
    "aclnnQuantMatmulV3",
    "aclnnQuantMatmulV3GetWorkspaceSize",
    "aclnnQuantMatmulV4",
    "aclnnQuantMatmulV4GetWorkspaceSize",
    "aclnnQuantMatmulV5",
    "aclnnQuantMatmulV5GetWorkspaceSize",
    "aclnnQuantMatmulWeightNz",
    "aclnnQuantMatmulWeightNzGetWorkspaceSize",
]


def _plan(entry: Entry, values: tuple[Any, ...], transpose_x1: bool, transpose_x2: bool, group_size: int) -> Plan:
    return plan_quant_matmul(
        entry,
        current_target(),
        Arguments._make(map(as_tensor, values, names_in(entry))),
        as_bool(transpose_x1, "transposeX1"),
        as_bool(transpose_x2, "transposeX2"),
        as_int(group_size, "groupSize"),
    )


@phase_one
def aclnnQuantMatmulV5GetWorkspaceSize(
    x1: TensorLike,
    x2: TensorLike,
    x1Scale: TensorLike,
    x2Scale: TensorLike,
    yScale: TensorLike,
    x1Offset: TensorLike,
    x2Offset: TensorLike,
    yOffset: TensorLike,
    bias: TensorLike,
    transposeX1: bool,
    transposeX2: bool,
    groupSize: int,
    out: TensorLike,
) -> Plan:
    """Check a quantized matmul of x1 (..., m, k) and x2 (..., k, n) into out.

    The dtypes and the scales' ranks select the mode. groupSize is gM << 32 | gN << 16 | gK.
    """
    tensors = (x1, x2, x1Scale, x2Scale, yScale, x1Offset, x2Offset, yOffset, bias, out)
    return _plan(V5, tensors, transposeX1, transposeX2, groupSize)


@phase_one
def aclnnQuantMatmulWeightNzGetWorkspaceSize(
    x1: TensorLike, x2: TensorLike, x1Scale: TensorLike, x2Scale: TensorLike, yScale: TensorLike, x1Offset: TensorLike,
    x2Offset: TensorLike, yOffset: TensorLike, bias: TensorLike, transposeX1: bool, transposeX2: bool, groupSize: int,
    out: TensorLike,
) -> Plan:  # fmt: skip
    """Check a quantized matmul whose x2 is FRACTAL_NZ: a descriptor, or what to_nz returns. The rest is as in V5."""
    tensors = (x1, x2, x1Scale, x2Scale, yScale, x1Offset, x2Offset, yOffset, bias, out)
    return _plan(WEIGHT_NZ, tensors, transposeX1, transposeX2, groupSize)


@phase_one
def aclnnQuantMatmulV4GetWorkspaceSize(
    x1: TensorLike,
    x2: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    pertokenScaleOptional: TensorLike,
    bias: TensorLike,
    transposeX1: bool,
    transposeX2: bool,
    out: TensorLike,
) -> Plan:
    """Check a quantized matmul. scale, offset and pertokenScaleOptional are V5's x2Scale, x2Offset and x1Scale."""
    tensors = (x1, x2, pertokenScaleOptional, scale, None, None, offset, None, bias, out)
    return _plan(V4, tensors, transposeX1, transposeX2, 0)


@phase_one
def aclnnQuantMatmulV3GetWorkspaceSize(
    x1: TensorLike,
    x2: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    bias: TensorLike,
    transposeX1: bool,
    transposeX2: bool,
    out: TensorLike,
) -> Plan:
    """Check a quantized matmul with no per-token scale. scale and offset are V5's x2Scale and x2Offset."""
    return _plan(V3, (x1, x2, None, scale, None, None, offset, None, bias, out), transposeX1, transposeX2, 0)


aclnnQuantMatmulV5 = phase_two(V5.name)
aclnnQuantMatmulWeightNz = phase_two(WEIGHT_NZ.name)
aclnnQuantMatmulV4 = phase_two(V4.name)
aclnnQuantMatmulV3 = phase_two(V3.name)
