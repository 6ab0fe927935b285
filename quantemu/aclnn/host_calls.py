"""The calls that run on the host, and so have one phase."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.aclnn.messages import report
from quantemu.chips import current_target
from quantemu.errors import AclnnError, Status
from quantemu.formats import DType, Format
from quantemu.layouts import Shape
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.preparation.format_cast import cast_destination
from quantemu.ops.preparation.matmul_weight import matmul_weight_size
from quantemu.ops.scale_words import build_host_words
from quantemu.tensor import TensorLike, as_dtype, as_float, as_int, as_ints, as_tensor, required

__all__ = ["aclnnCalculateMatmulWeightSizeV2", "aclnnNpuFormatCastCalculateSizeAndFormat", "aclnnTransQuantParam"]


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


def _floats(values: Any, name: str) -> NDArray[np.float32]:
    if not isinstance(values, Sequence | np.ndarray) or getattr(values, "ndim", 1) != 1 or not len(values):
        raise AclnnError(f"{name} must be a vector of at least one number, got {values!r:.60}")
    if isinstance(values, np.ndarray) and values.dtype == np.float32:
        return values
    with exact_arithmetic():
        return np.array([as_float(value, name) for value in values], np.float32)


def aclnnTransQuantParam(
    scaleArray: Sequence[float] | NDArray[Any] | None, offsetArray: Sequence[float] | NDArray[Any] | None = None
) -> tuple[NDArray[np.uint64] | None, int, Status]:
    """Return (quantParam, quantParamSize, status): the 64-bit words of scales and offsets that are on the host."""
    try:
        scale = _floats(scaleArray, "scaleArray")
        words = build_host_words(scale, scale[:0] if offsetArray is None else _floats(offsetArray, "offsetArray"))
    except AclnnError as error:
        return None, 0, report("aclnnTransQuantParam", error)
    return words, len(words), Status.ACLNN_SUCCESS
