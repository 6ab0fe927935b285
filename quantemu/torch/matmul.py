"""npu_quant_matmul: torch_npu's translation of its arguments into an aclnn call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from quantemu.errors import AclnnError
from quantemu.formats import BF16, E2M1, E4M3, E8M0, FP32, INT8, INT32, DType
from quantemu.layouts import Shape, is_transposed_view
from quantemu.tensor import Tensor, as_ints, describe
from quantemu.torch.calls import AclnnCall
from quantemu.torch.descriptors import check_nz_block, descriptor, optional_descriptor, output
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.preparation import scale_words
from quantemu.torch.refusals import entry_point

_A8W4 = (INT8, INT32)
_A4W4 = (INT32, INT32)
_FP8_BY_CARRIER = (E4M3, FP32)
_MXFP4 = (E2M1, E2M1)
# Values to an element of x2's last axis, when that is N and packed.
_PACKED_COLUMNS = {_A8W4: 8, _A4W4: 8, _FP8_BY_CARRIER: 8, _MXFP4: 2}
# The NZ block that the chip reads where it isn't a cast's default, and the cast arguments that give it.
_NZ_BLOCKS = {
    _A8W4: (8, "customize_dtype=torch.int32, or the weight before it is packed"),
    _A4W4: (8, "customize_dtype=torch.int32, or the weight before it is packed"),
    _FP8_BY_CARRIER: (4, "the weight before it is packed, with customize_dtype=torch.float8_e4m3fn"),
    (E4M3, E2M1): (32, "customize_dtype=torch.float8_e4m3fn and input_dtype=float4_e2m1fn_x2"),
}
_SPELLINGS = {
    "x1Scale": "pertoken_scale",
    "x2Scale": "scale",
    "yScale": "y_scale",
    "x2Offset": "offset",
    "yOffset": "offset",
    "groupSize": "group_sizes",
    "transposeX1": "whether x1 is a transposed view",
    "transposeX2": "whether x2 is a transposed view",
    "out": "the result, of output_dtype (int8 by default)",
}


def _group_size(group_sizes: Sequence[int] | None) -> int:
    sizes = () if group_sizes is None else as_ints(group_sizes, "group_sizes")
    if len(sizes) not in (0, 3) or not all(0 <= size <= 0xFFFF for size in sizes):
        raise AclnnError(f"group_sizes must be empty or [m, n, k], each from 0 to 65535, got {list(sizes)}")
    m, n, k = sizes or (0, 0, 0)
    return m << 32 | n << 16 | k


def _result_shape(x1: torch.Tensor, x2: torch.Tensor, pair: tuple[DType, DType]) -> Shape:
    shapes = f"{tuple(x1.shape)} and {tuple(x2.shape)}"
    if min(x1.ndim, x2.ndim) < 2 or max(x1.ndim, x2.ndim) > 6:
        raise AclnnError(f"x1 and x2 must have rank 2 to 6, got shapes {shapes}")
    try:
        batch = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    except ValueError:
        raise AclnnError(f"the batch dimensions of x1 and x2 must broadcast, got shapes {shapes}") from None
    m, n = x1.shape[-2], x2.shape[-1]
    if pair[0] is E2M1 and is_transposed_view(x1.shape, x1.stride()):
        m *= 2
    if pair == _A8W4 or not is_transposed_view(x2.shape, x2.stride()):
        n *= _PACKED_COLUMNS.get(pair, 1)
    return (*batch, m, n)


def _check_scale_follows(operand: torch.Tensor, operand_name: str, scale: Tensor, scale_name: str) -> None:
    last = -2 if scale.dtype is E8M0 else -1
    if scale.ndim < 1 - last or operand.shape[-2:] == (1, 1) or scale.shape[last - 1] == scale.shape[last] == 1:
        return
    transposed = is_transposed_view(operand.shape, operand.stride())
    if transposed != is_transposed_view(scale.shape, scale.strides, last):
        raise AclnnError(
            f"{scale_name} must be a transposed view exactly when {operand_name} is, and {operand_name} is"
            f"{'' if transposed else ' not'}, got shape {scale.shape} with strides {scale.strides}. Strides count even "
            "on an axis of length 1, where contiguous() keeps them and clone(memory_format=torch.contiguous_format) "
            "resets them"
        )


def _translate(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    offset: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: DTypeArgument | None = None,
    x1_dtype: DTypeArgument | None = None,
    x2_dtype: DTypeArgument | None = None,
    pertoken_scale_dtype: DTypeArgument | None = None,
    scale_dtype: DTypeArgument | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: torch.Tensor | None = None,
) -> tuple[AclnnCall, torch.Tensor]:
    left, right = descriptor(x1, "x1", x1_dtype), descriptor(x2, "x2", x2_dtype)
    x1_scale = optional_descriptor(pertoken_scale, "pertoken_scale", pertoken_scale_dtype)
    x2_scale = descriptor(scale, "scale", scale_dtype)
    given_offset = optional_descriptor(offset, "offset")
    out_dtype = INT8 if output_dtype is None else acl_dtype(output_dtype, "output_dtype")
    group_size = _group_size(group_sizes)
    pair = left.dtype, right.dtype
    shape = _result_shape(x1, x2, pair)

    has_mx_scale = any(given is not None and given.dtype is E8M0 for given in (x1_scale, x2_scale))
    has_block_scales = x1_scale is not None and (x1_scale.ndim, x2_scale.ndim) == (x1.ndim, x2.ndim)
    if (has_mx_scale or has_block_scales) and pair not in (_A8W4, _FP8_BY_CARRIER):
        if x1_scale is not None:
            _check_scale_follows(x1, "x1", x1_scale, "pertoken_scale")
        _check_scale_follows(x2, "x2", x2_scale, "scale")

    plain_bfloat16 = out_dtype is BF16 and x1_dtype is None and left.dtype in (INT8, INT32) and pair != _A8W4
    packs_scale = x2_scale.dtype is FP32 and x1_scale is None and out_dtype is not INT32 and not plain_bfloat16
    if packs_scale:
        _, x2_scale = scale_words(x2_scale, given_offset, 0)

    weight_nz = right.desc.is_nz and (pair != _A4W4 or packs_scale)
    if weight_nz:
        check_nz_block(right, "x2", *_NZ_BLOCKS.get(pair, ()))

    result, out = output(shape, out_dtype)
    empty = Tensor(describe(FP32, (0,)), np.empty(0, np.uint8))
    arguments = {
        "x1": left,
        "x2": right,
        "x1Scale": x1_scale,
        "x2Scale": x2_scale,
        "yScale": optional_descriptor(y_scale, "y_scale"),
        "x1Offset": empty,
        "x2Offset": None if pair == _A8W4 else given_offset,
        "yOffset": given_offset if pair == _A8W4 and given_offset is not None else empty,
        "bias": optional_descriptor(bias, "bias"),
        "transposeX1": False,
        "transposeX2": False,
        "groupSize": group_size,
        "out": out,
    }
    return AclnnCall("aclnnQuantMatmulWeightNz" if weight_nz else "aclnnQuantMatmulV5", arguments), result


@entry_point
def quant_matmul_call(x1: torch.Tensor, x2: torch.Tensor, scale: torch.Tensor, **keywords: Any) -> AclnnCall:
    """Return the aclnn call that `npu_quant_matmul` makes of these arguments, neither checked nor run.

    Its descriptors point into the tensors' storage, which must not be resized or moved while they are in use.
    """
    return _translate(x1, x2, scale, **keywords)[0]


@entry_point
def npu_quant_matmul(
    x1: torch.Tensor,
    x2: torch.Tensor,
    scale: torch.Tensor,
    *,
    offset: torch.Tensor | None = None,
    pertoken_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    output_dtype: DTypeArgument | None = None,
    x1_dtype: DTypeArgument | None = None,
    x2_dtype: DTypeArgument | None = None,
    pertoken_scale_dtype: DTypeArgument | None = None,
    scale_dtype: DTypeArgument | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply quantized matrices and scale the sums. The result is int8 unless `output_dtype` says otherwise."""
    call, result = _translate(
        x1,
        x2,
        scale,
        offset=offset,
        pertoken_scale=pertoken_scale,
        bias=bias,
        output_dtype=output_dtype,
        x1_dtype=x1_dtype,
        x2_dtype=x2_dtype,
        pertoken_scale_dtype=pertoken_scale_dtype,
        scale_dtype=scale_dtype,
        group_sizes=group_sizes,
        y_scale=y_scale,
    )
    call.run(_SPELLINGS)
    return result
