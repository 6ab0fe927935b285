"""The operators that prepare a matmul's weights and scales."""

from collections.abc import Sequence

from quantemu.aclnn.messages import report
from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.chips import current_target
from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.layouts import Shape
from quantemu.ops.checks import given_tensor
from quantemu.ops.plan import Plan
from quantemu.ops.preparation.format_cast import FormatCastPlan, cast_destination
from quantemu.ops.preparation.int4_pack import Int4PackPlan
from quantemu.ops.preparation.matmul_weight import matmul_weight_size, plan_matmul_weight
from quantemu.ops.preparation.quant_param import QuantParamPlan, QuantParams
from quantemu.tensor import Tensor, TensorLike, as_dtype, as_int, as_ints, as_tensor, required

__all__ = [
    "aclnnCalculateMatmulWeightSizeV2",
    "aclnnConvertWeightToINT4Pack",
    "aclnnConvertWeightToINT4PackGetWorkspaceSize",
    "aclnnNpuFormatCast",
    "aclnnNpuFormatCastCalculateSizeAndFormat",
    "aclnnNpuFormatCastGetWorkspaceSize",
    "aclnnTransMatmulWeight",
    "aclnnTransMatmulWeightGetWorkspaceSize",
    "aclnnTransQuantParamV2",
    "aclnnTransQuantParamV2GetWorkspaceSize",
    "aclnnTransQuantParamV3",
    "aclnnTransQuantParamV3GetWorkspaceSize",
]


def _plan_words(scale: TensorLike, offset: TensorLike, round_mode: int, out: TensorLike) -> Plan:
    chip = current_target().chip
    scales, words = given_tensor(scale, "scale"), given_tensor(out, "out")
    return QuantParamPlan(QuantParams(chip, scales, as_tensor(offset, "offset"), round_mode), words)


def _cast_tensor(value: TensorLike, name: str, null_status: Status) -> Tensor:
    """The format casts report a null with other statuses than the usual one."""
    return required(as_tensor(value, name), name, null_status)


@phase_one
def aclnnTransQuantParamV2GetWorkspaceSize(scale: TensorLike, offset: TensorLike, out: TensorLike) -> Plan:
    """Plan the 64-bit words of float32 scales, truncated to ten fraction bits, and offsets."""
    return _plan_words(scale, offset, 0, out)


@phase_one
def aclnnTransQuantParamV3GetWorkspaceSize(
    scale: TensorLike, offset: TensorLike, roundMode: int, out: TensorLike
) -> Plan:
    """Plan the words as V2 does. A roundMode of 1 rounds the scales to nearest instead."""
    return _plan_words(scale, offset, roundMode, out)


def aclnnCalculateMatmulWeightSizeV2(tensorShape: Sequence[int] | None, dataType: int) -> tuple[int, Status]:
    """Return (weightTensorSize, status): the elements, not bytes, that aclnnTransMatmulWeight needs room for."""
    try:
        shape = as_ints(required(tensorShape, "tensorShape"), "tensorShape")
        return matmul_weight_size(shape, as_dtype(dataType, "dataType")), Status.ACLNN_SUCCESS
    except AclnnError as error:
        return 0, report("aclnnCalculateMatmulWeightSizeV2", error)


@phase_one
def aclnnTransMatmulWeightGetWorkspaceSize(mmWeightRef: TensorLike) -> Plan:
    """Plan a conversion from ND to FRACTAL_NZ in place. The descriptor changes now and the bytes in phase 2."""
    return plan_matmul_weight(current_target().chip, given_tensor(mmWeightRef, "mmWeightRef"))


@phase_one
def aclnnConvertWeightToINT4PackGetWorkspaceSize(weight: TensorLike, weightInt4Pack: TensorLike) -> Plan:
    """Plan the packing of 4-bit values that are held one to a 32-bit element, as ND or FRACTAL_NZ."""
    chip = current_target().chip
    return Int4PackPlan(chip, given_tensor(weight, "weight"), given_tensor(weightInt4Pack, "weightInt4Pack"))


def aclnnNpuFormatCastCalculateSizeAndFormat(
    srcTensor: TensorLike, dstFormat: int, additionalDtype: int = -1
) -> tuple[Shape | None, int, Format, Status]:
    """Return (dstShape, dstShapeSize, actualFormat, status): the storage and label of a cast's destination.

    An additionalDtype of -1 means the source's dtype.
    """
    try:
        chip = current_target().chip
        source = _cast_tensor(srcTensor, "srcTensor", Status.ACLNN_ERR_PARAM_INVALID)
        number = as_int(additionalDtype, "additionalDtype")
        additional = None if number == DType.ACL_DT_UNDEFINED else as_dtype(number, "additionalDtype")
        shape, label = cast_destination(chip, source, as_int(dstFormat, "dstFormat"), additional)
    except AclnnError as error:
        return None, 0, Format.ACL_FORMAT_UNDEFINED, report("aclnnNpuFormatCastCalculateSizeAndFormat", error)
    return shape, len(shape), label, Status.ACLNN_SUCCESS


@phase_one
def aclnnNpuFormatCastGetWorkspaceSize(srcTensor: TensorLike, dstTensor: TensorLike) -> Plan:
    """Plan a copy from ND to FRACTAL_NZ, or back."""
    chip, null = current_target().chip, Status.ACLNN_ERR_INNER_NULLPTR
    return FormatCastPlan(chip, _cast_tensor(srcTensor, "srcTensor", null), _cast_tensor(dstTensor, "dstTensor", null))


aclnnTransQuantParamV2 = phase_two("aclnnTransQuantParamV2")
aclnnTransQuantParamV3 = phase_two("aclnnTransQuantParamV3")
aclnnTransMatmulWeight = phase_two("aclnnTransMatmulWeight")
aclnnConvertWeightToINT4Pack = phase_two("aclnnConvertWeightToINT4Pack")
aclnnNpuFormatCast = phase_two("aclnnNpuFormatCast")
