"""The calls that size a weight's NZ form. They have one phase."""

from collections.abc import Sequence

from quantemu.aclnn.messages import report
from quantemu.chips import current_target
from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.layouts import Shape
from quantemu.ops.preparation.format_cast import cast_destination
from quantemu.ops.preparation.matmul_weight import matmul_weight_size
from quantemu.tensor import TensorLike, as_dtype, as_int, as_ints, as_tensor, required

__all__ = ["aclnnCalculateMatmulWeightSizeV2", "aclnnNpuFormatCastCalculateSizeAndFormat"]


def aclnnCalculateMatmulWeightSizeV2(tensorShape: Sequence[int] | None, dataType: int) -> tuple[int, Status]:
    """Return (weightTensorSize, status): the elements, not bytes, that aclnnTransMatmulWeight needs room for."""
    try:
        shape = as_ints(required(tensorShape, "tensorShape"), "tensorShape")
        return matmul_weight_size(shape, as_dtype(dataType, "dataType")), Status.ACLNN_SUCCESS
    except AclnnError as error:
        return 0, report("aclnnCalculateMatmulWeightSizeV2", error)


def aclnnNpuFormatCastCalculateSizeAndFormat(
    srcTensor: TensorLike, dstFormat: int, additionalDtype: int = -1
) -> tuple[Shape | None, int, Format, Status]:
    """Return (dstShape, dstShapeSize, actualFormat, status): the storage and label of a cast's destination.

    An additionalDtype of -1 means the source's dtype.
    """
    try:
        chip = current_target().chip
        source = required(as_tensor(srcTensor, "srcTensor"), "srcTensor", Status.ACLNN_ERR_PARAM_INVALID).desc
        number = as_int(additionalDtype, "additionalDtype")
        additional = None if number == DType.ACL_DT_UNDEFINED else as_dtype(number, "additionalDtype")
        shape, label = cast_destination(chip, source, as_int(dstFormat, "dstFormat"), additional)
    except AclnnError as error:
        return None, 0, Format.ACL_FORMAT_UNDEFINED, report("aclnnNpuFormatCastCalculateSizeAndFormat", error)
    return shape, len(shape), label, Status.ACLNN_SUCCESS
