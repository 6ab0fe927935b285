"""npu_quant_matmul: torch_npu's translation of its arguments into an aclnn call."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from quantemu.chips import Target, current_target
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E4M3, E8M0, FP32, INT8, INT32, INT64
from quantemu.layouts import is_transposed_view
from quantemu.ops.preparation.quant_param import QUANT_PARAM
from quantemu.ops.quant_matmul.operator import QUANT_MATMUL, QUANT_MATMUL_NZ
from quantemu.ops.scale_words import build_scale_words
from quantemu.tensor import Tensor, TensorDesc, as_bytes, as_group_size, as_ints, describe
from quantemu.tensor.descriptor import DESC_CACHE
from quantemu.torch.calls import AclnnCall, Translation
from quantemu.torch.descriptors import check_nz_block, descriptor, optional_descriptor
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.library import aclnn_call, torch_function

_A8W4, _A4W4, _FP8_BY_CARRIER = (INT8, INT32), (INT32, INT32), (E4M3, FP32)
_EMPTY = Tensor(describe(FP32, (0,)), np.empty(0, np.uint8))  # what torch_npu sends for an unused offset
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


def _check_scale_follows(operand: TensorDesc, operand_name: str, scale: TensorDesc | None, scale_name: str) -> None:
    last = -2 if scale and scale.dtype is E8M0 else -1
    if not scale or scale.ndim < 1 - last or (1, 1) in (operand.shape[-2:], (scale.shape[last - 1], scale.shape[last])):
        return
    transposed = is_transposed_view(operand.shape, operand.strides)
    if transposed != is_transposed_view(scale.shape, scale.strides, last):
        raise AclnnError(
            f"{scale_name} must be a transposed view exactly when {operand_name} is, and {operand_name} is"
            f"{'' if transposed else ' not'}, got shape {scale.shape} with strides {scale.strides}. Strides count even "
            "on an axis of length 1, where contiguous() keeps them and clone(memory_format=torch.contiguous_format) "
            "resets them"
        )


@lru_cache(DESC_CACHE)
def _check_layouts(x1: TensorDesc, x2: TensorDesc, x1_scale: TensorDesc | None, x2_scale: TensorDesc, nz: bool) -> None:
    """The checks that torch_npu makes itself."""
    if min(x1.ndim, x2.ndim) < 2 or max(x1.ndim, x2.ndim) > 6:
        raise AclnnError(f"x1 and x2 must have rank 2 to 6, got shapes {x1.shape} and {x2.shape}")
    has_mx_scale = E8M0 in (x1_scale and x1_scale.dtype, x2_scale.dtype)
    has_block_scales = x1_scale and (x1_scale.ndim, x2_scale.ndim) == (x1.ndim, x2.ndim)
    if (has_mx_scale or has_block_scales) and (x1.dtype, x2.dtype) not in (_A8W4, _FP8_BY_CARRIER):
        _check_scale_follows(x1, "x1", x1_scale, "pertoken_scale")
        _check_scale_follows(x2, "x2", x2_scale, "scale")
    if nz:
        check_nz_block(x2, "x2", x1.dtype)


@lru_cache(DESC_CACHE)
def _words_layout(scale: TensorDesc, offset: TensorDesc | None, target: Target) -> TensorDesc:
    arguments = {"scale": Tensor(scale), "offset": offset and Tensor(offset), "out": INT64}
    return describe(INT64, tuple(map(int, QUANT_PARAM.plan(arguments, allocate=True).results["out"].shape)))


def _scale_words(scale: Tensor, offset: Tensor | None) -> Tensor:
    """Do what npu_trans_quant_param does, without the cost of a torch tensor in between."""
    layout = _words_layout(scale.desc, offset and offset.desc, current_target())
    if scale.data is None:
        return Tensor(layout)
    words = build_scale_words(scale.array("scale"), offset.array("offset") if offset else None)
    return Tensor(layout, as_bytes(words, "scale"))


@torch_function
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
) -> Translation[torch.Tensor]:
    """Multiply quantized matrices and scale the sums. The result is int8 unless `output_dtype` says otherwise."""
    left, right = descriptor(x1, "x1", x1_dtype), descriptor(x2, "x2", x2_dtype)
    x1_scale = optional_descriptor(pertoken_scale, "pertoken_scale", pertoken_scale_dtype)
    x2_scale = descriptor(scale, "scale", scale_dtype)
    offsets = optional_descriptor(offset, "offset")
    out = INT8 if output_dtype is None else acl_dtype(output_dtype, "output_dtype")
    pair = left.desc.dtype, right.desc.dtype

    plain_bfloat16 = out is BF16 and x1_dtype is None and pair[0] in (INT8, INT32) and pair != _A8W4
    packs_scale = x1_scale is None and x2_scale.desc.dtype is FP32 and out is not INT32 and not plain_bfloat16
    nz = right.desc.is_nz and (pair != _A4W4 or packs_scale)
    _check_layouts(left.desc, right.desc, x1_scale and x1_scale.desc, x2_scale.desc, nz)
    if packs_scale:
        x2_scale = _scale_words(x2_scale, offsets)

    arguments: dict[str, Any] = {"x1": left, "x2": right, "x1Scale": x1_scale, "x2Scale": x2_scale, "out": out}
    arguments["x1Offset"] = arguments["yOffset"] = _EMPTY
    if offsets:
        arguments["yOffset" if pair == _A8W4 else "x2Offset"] = offsets
    if y_scale is not None:
        arguments["yScale"] = descriptor(y_scale, "y_scale")
    if bias is not None:
        arguments["bias"] = descriptor(bias, "bias")
    if group_sizes is not None:
        arguments["groupSize"] = as_group_size(as_ints(group_sizes, "group_sizes") or 0, "group_sizes")
    return Translation(QUANT_MATMUL_NZ if nz else QUANT_MATMUL, arguments, spellings=_SPELLINGS)


def quant_matmul_call(*args: Any, **kwargs: Any) -> AclnnCall:
    """Return the aclnn call that `npu_quant_matmul` makes of these arguments, as `aclnn_call` does."""
    return aclnn_call("npu_quant_matmul", *args, **kwargs)
