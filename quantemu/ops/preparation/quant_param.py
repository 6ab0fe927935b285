"""aclnnTransQuantParamV2 and V3: float32 scales and offsets become 64-bit words."""

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import FP32, INT64, UINT64, Format
from quantemu.jobs import Bytes
from quantemu.layouts import Shape
from quantemu.ops.checks import check_choice, check_dtype, check_format, check_not_empty, check_rank, check_shape
from quantemu.ops.preparation.storing import store
from quantemu.ops.scale_words import build_scale_words
from quantemu.tensor import Tensor, as_int


def _check_vector(tensor: Tensor, name: str, many_rows: bool, hint: str = "") -> None:
    check_dtype(tensor, name, (FP32,))
    check_format(tensor, name, Format.ACL_FORMAT_ND)
    check_rank(tensor, name, 1, 2)
    check_not_empty(tensor, name)
    if tensor.ndim == 2 and tensor.shape[0] != 1 and not many_rows:
        raise AclnnError(f"{name} must have shape (t,) or (1, n), got {tensor.shape}{hint}")


def _words_shape(scale: Shape, offset: Shape) -> Shape:
    if len(offset) == 1 and offset[0] != scale[0] and 1 not in (offset[0], scale[0]):
        raise AclnnError(f"an offset of rank 1 must be as long as the first axis of scale {scale}, or 1, got {offset}")
    shape = (max(scale[0], offset[-1]),) if len(scale) == 1 else scale
    if len(offset) > len(shape) or offset[-1] not in (1, shape[-1]):
        raise AclnnError(f"offset must broadcast to the shape {shape} that scale {scale} gives the words, got {offset}")
    return shape


class QuantParams:
    """Checked scales and offsets."""

    def __init__(self, chip: Chip, scale: Tensor, offset: Tensor | None, round_mode: object) -> None:
        _check_vector(scale, "scale", chip is ASCEND_950, f"; on {chip.value}, flatten it and reshape the result")
        if offset is not None:
            _check_vector(offset, "offset", many_rows=False)
        self.scale, self.offset = scale, offset
        self.round_mode = check_choice(as_int(round_mode, "roundMode"), "roundMode", (0, 1))
        self.shape = scale.shape if offset is None else _words_shape(scale.shape, offset.shape)

    def words(self) -> NDArray[np.uint64]:
        offset = None if self.offset is None else self.offset.array("offset")
        return build_scale_words(self.scale.array("scale"), offset, self.round_mode)


class QuantParamPlan:
    workspace_size = 0

    def __init__(self, params: QuantParams, out: Tensor) -> None:
        check_dtype(out, "out", (UINT64, INT64))
        check_format(out, "out", Format.ACL_FORMAT_ND)
        check_shape(out, "out", params.shape)
        self.params, self.out = params, out

    def run(self, workspace: Bytes | None) -> None:
        store(self.params.words(), self.out, "out", [("scale", self.params.scale), ("offset", self.params.offset)])
