"""The dynamic and static quantizers. A later version of each adds parameters, and the earlier ones default them."""

from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.chips import ASCEND_950, current_target
from quantemu.errors import AclnnError
from quantemu.ops.checks import given_tensor
from quantemu.ops.plan import Plan
from quantemu.ops.quantizers import (
    BlockQuantizer,
    DividingQuantizer,
    DynamicQuantizer,
    MultiplyingQuantizer,
    MxQuantizer,
    QuantizerPlan,
)
from quantemu.tensor import TensorLike, as_bool, as_dtype, as_tensor

__all__ = [
    "aclnnAscendQuantV3",
    "aclnnAscendQuantV3GetWorkspaceSize",
    "aclnnDynamicBlockQuant",
    "aclnnDynamicBlockQuantGetWorkspaceSize",
    "aclnnDynamicBlockQuantV2",
    "aclnnDynamicBlockQuantV2GetWorkspaceSize",
    "aclnnDynamicMxQuant",
    "aclnnDynamicMxQuantGetWorkspaceSize",
    "aclnnDynamicMxQuantV2",
    "aclnnDynamicMxQuantV2GetWorkspaceSize",
    "aclnnDynamicMxQuantV3",
    "aclnnDynamicMxQuantV3GetWorkspaceSize",
    "aclnnDynamicQuant",
    "aclnnDynamicQuantGetWorkspaceSize",
    "aclnnDynamicQuantV2",
    "aclnnDynamicQuantV2GetWorkspaceSize",
    "aclnnDynamicQuantV3",
    "aclnnDynamicQuantV3GetWorkspaceSize",
    "aclnnDynamicQuantV4",
    "aclnnDynamicQuantV4GetWorkspaceSize",
    "aclnnQuantize",
    "aclnnQuantizeGetWorkspaceSize",
]

_AS_OUTPUT = object()  # the dstType of the first version, which has no such parameter


def _plan_dynamic(
    x: TensorLike,
    smooth: TensorLike,
    group_index: TensorLike,
    dst_type: object,
    y: TensorLike,
    scale: TensorLike,
    offset: TensorLike = None,
    symmetric: bool = True,
    quant_mode: str | None = None,
    dst_type_max: float = 0.0,
) -> Plan:
    chip = current_target().chip
    values, outputs = given_tensor(x, "x"), [given_tensor(y, "yOut"), given_tensor(scale, "scaleOut")]
    symmetric = as_bool(symmetric, "isSymmetrical")
    if not symmetric:
        outputs.append(given_tensor(offset, "offsetOut"))
    elif offset is not None:
        raise AclnnError("offsetOut must be None when isSymmetrical is true, got a tensor")
    quantizer = DynamicQuantizer(
        chip,
        values,
        as_tensor(smooth, "smoothScalesOptional"),
        as_tensor(group_index, "groupIndexOptional"),
        outputs[0].dtype if dst_type is _AS_OUTPUT else as_dtype(dst_type, "dstType"),
        symmetric,
        quant_mode,
        dst_type_max,
    )
    return QuantizerPlan(quantizer, *outputs)


def _plan_mx(
    x: TensorLike,
    axis: int,
    round_mode: str | None,
    dst_type: int,
    block: int,
    scale_alg: int,
    y: TensorLike,
    scale: TensorLike,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> Plan:
    current_target(only=ASCEND_950)
    values, codes, scales = given_tensor(x, "x"), given_tensor(y, "yOut"), given_tensor(scale, "mxscaleOut")
    dtype = as_dtype(dst_type, "dstType")
    quantizer = MxQuantizer(values, axis, round_mode, dtype, block, scale_alg, dst_type_max, max_low_bound)
    return QuantizerPlan(quantizer, codes, scales)


def _plan_block(
    x: TensorLike,
    min_scale: float,
    round_mode: str | None,
    dst_type: int,
    rows: int,
    columns: int,
    y: TensorLike,
    scale: TensorLike,
    dst_type_max: float = 0.0,
) -> Plan:
    chip = current_target().chip
    values, codes, scales = given_tensor(x, "x"), given_tensor(y, "yOut"), given_tensor(scale, "scaleOut")
    dtype = as_dtype(dst_type, "dstType")
    quantizer = BlockQuantizer(chip, values, min_scale, round_mode, dtype, rows, columns, dst_type_max)
    return QuantizerPlan(quantizer, codes, scales)


@phase_one
def aclnnDynamicQuantGetWorkspaceSize(
    x: TensorLike, smoothScalesOptional: TensorLike, yOut: TensorLike, scaleOut: TensorLike
) -> Plan:
    """Plan symmetric quantization to the dtype of yOut, with a scale for each row."""
    return _plan_dynamic(x, smoothScalesOptional, None, _AS_OUTPUT, yOut, scaleOut)


@phase_one
def aclnnDynamicQuantV2GetWorkspaceSize(
    x: TensorLike,
    smoothScalesOptional: TensorLike,
    groupIndexOptional: TensorLike,
    dstType: int,
    yOut: TensorLike,
    scaleOut: TensorLike,
    offsetOut: TensorLike,
) -> Plan:
    """Plan quantization with a scale for each row. It is symmetric if offsetOut is None."""
    return _plan_dynamic(
        x, smoothScalesOptional, groupIndexOptional, dstType, yOut, scaleOut, offsetOut, offsetOut is None
    )


@phase_one
def aclnnDynamicQuantV3GetWorkspaceSize(
    x: TensorLike,
    smoothScalesOptional: TensorLike,
    groupIndexOptional: TensorLike,
    dstType: int,
    isSymmetrical: bool,
    quantMode: str | None,
    yOut: TensorLike,
    scaleOut: TensorLike,
    offsetOut: TensorLike,
) -> Plan:
    """Plan quantization with a scale for each row, for each column or for the whole tensor."""
    return _plan_dynamic(
        x, smoothScalesOptional, groupIndexOptional, dstType, yOut, scaleOut, offsetOut, isSymmetrical, quantMode
    )


@phase_one
def aclnnDynamicQuantV4GetWorkspaceSize(
    x: TensorLike,
    smoothScalesOptional: TensorLike,
    groupIndexOptional: TensorLike,
    dstType: int,
    isSymmetrical: bool,
    quantMode: str | None,
    dstTypeMax: float,
    yOut: TensorLike,
    scaleOut: TensorLike,
    offsetOut: TensorLike,
) -> Plan:
    """Plan as V3 does. dstTypeMax, unless it is 0, is the value that HiFloat8's amax is scaled to."""
    outputs = yOut, scaleOut, offsetOut
    return _plan_dynamic(
        x, smoothScalesOptional, groupIndexOptional, dstType, *outputs, isSymmetrical, quantMode, dstTypeMax
    )


@phase_one
def aclnnDynamicMxQuantGetWorkspaceSize(
    x: TensorLike,
    axis: int,
    roundModeOptional: str | None,
    dstType: int,
    blocksize: int,
    scaleAlg: int,
    yOut: TensorLike,
    mxscaleOut: TensorLike,
) -> Plan:
    """Plan MX quantization along one axis. Ascend950 only."""
    return _plan_mx(x, axis, roundModeOptional, dstType, blocksize, scaleAlg, yOut, mxscaleOut)


@phase_one
def aclnnDynamicMxQuantV2GetWorkspaceSize(
    x: TensorLike,
    axis: int,
    roundModeOptional: str | None,
    dstType: int,
    blocksize: int,
    scaleAlg: int,
    dstTypeMax: float,
    yOut: TensorLike,
    mxscaleOut: TensorLike,
) -> Plan:
    """Plan MX quantization. With scaleAlg 2, dstTypeMax is the largest value that a scaled amax may have."""
    return _plan_mx(x, axis, roundModeOptional, dstType, blocksize, scaleAlg, yOut, mxscaleOut, dstTypeMax)


@phase_one
def aclnnDynamicMxQuantV3GetWorkspaceSize(
    x: TensorLike,
    axis: int,
    roundModeOptional: str | None,
    dstType: int,
    blocksize: int,
    scaleAlg: int,
    dstTypeMax: float,
    maxLowBound: float,
    yOut: TensorLike,
    mxscaleOut: TensorLike,
) -> Plan:
    """Plan as V2 does. With scaleAlg 1, maxLowBound is a floor on an amax that is not zero."""
    return _plan_mx(x, axis, roundModeOptional, dstType, blocksize, scaleAlg, yOut, mxscaleOut, dstTypeMax, maxLowBound)


@phase_one
def aclnnDynamicBlockQuantGetWorkspaceSize(
    x: TensorLike,
    minScale: float,
    roundModeOptional: str | None,
    dstType: int,
    rowBlockSize: int,
    colBlockSize: int,
    yOut: TensorLike,
    scaleOut: TensorLike,
) -> Plan:
    """Plan quantization with a scale for each tile. A minScale above 0 caps the scales at 1 / minScale."""
    return _plan_block(x, minScale, roundModeOptional, dstType, rowBlockSize, colBlockSize, yOut, scaleOut)


@phase_one
def aclnnDynamicBlockQuantV2GetWorkspaceSize(
    x: TensorLike,
    minScale: float,
    roundModeOptional: str | None,
    dstType: int,
    rowBlockSize: int,
    colBlockSize: int,
    dstTypeMax: float,
    yOut: TensorLike,
    scaleOut: TensorLike,
) -> Plan:
    """Plan quantization by tiles. dstTypeMax, unless it is 0, is the value that HiFloat8's amax is scaled to."""
    return _plan_block(x, minScale, roundModeOptional, dstType, rowBlockSize, colBlockSize, yOut, scaleOut, dstTypeMax)


@phase_one
def aclnnAscendQuantV3GetWorkspaceSize(
    x: TensorLike,
    scale: TensorLike,
    offset: TensorLike,
    sqrtMode: bool,
    roundMode: str,
    dstType: int,
    axis: int,
    y: TensorLike,
) -> Plan:
    """Plan y = cast(x * scale + offset). sqrtMode applies the scale twice."""
    chip = current_target().chip
    values, scales, codes = given_tensor(x, "x"), given_tensor(scale, "scale"), given_tensor(y, "y")
    offsets, dtype = as_tensor(offset, "offset"), as_dtype(dstType, "dstType")
    return QuantizerPlan(MultiplyingQuantizer(chip, values, scales, offsets, sqrtMode, roundMode, dtype, axis), codes)


@phase_one
def aclnnQuantizeGetWorkspaceSize(
    x: TensorLike, scales: TensorLike, zeroPoints: TensorLike, dtype: int, axis: int, out: TensorLike
) -> Plan:
    """Plan out = cast(x / scales + zeroPoints)."""
    chip = current_target().chip
    values, divisors, codes = given_tensor(x, "x"), given_tensor(scales, "scales"), given_tensor(out, "out")
    zero_points = as_tensor(zeroPoints, "zeroPoints")
    return QuantizerPlan(DividingQuantizer(chip, values, divisors, zero_points, as_dtype(dtype, "dtype"), axis), codes)


aclnnDynamicQuant = phase_two("aclnnDynamicQuant")
aclnnDynamicQuantV2 = phase_two("aclnnDynamicQuantV2")
aclnnDynamicQuantV3 = phase_two("aclnnDynamicQuantV3")
aclnnDynamicQuantV4 = phase_two("aclnnDynamicQuantV4")
aclnnDynamicMxQuant = phase_two("aclnnDynamicMxQuant")
aclnnDynamicMxQuantV2 = phase_two("aclnnDynamicMxQuantV2")
aclnnDynamicMxQuantV3 = phase_two("aclnnDynamicMxQuantV3")
aclnnDynamicBlockQuant = phase_two("aclnnDynamicBlockQuant")
aclnnDynamicBlockQuantV2 = phase_two("aclnnDynamicBlockQuantV2")
aclnnAscendQuantV3 = phase_two("aclnnAscendQuantV3")
aclnnQuantize = phase_two("aclnnQuantize")
