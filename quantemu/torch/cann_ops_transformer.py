"""A stand-in for the package cann_ops_transformer, of which it has the grouped GELU operator's wrapper."""

from collections.abc import Sequence

import torch

from quantemu.ops.grouped.gelu_quant import GELU_QUANT
from quantemu.torch.calls import Pair, Translation, with_e8m0_scale
from quantemu.torch.descriptors import check_nz_block, descriptor, descriptor_list, optional_descriptor_list
from quantemu.torch.dtypes import ACL_BASE, DTypeArgument, acl_dtype
from quantemu.torch.library import missing_attribute, torch_function

__all__ = ["grouped_matmul_activation_quant"]


def _constant(dtype: DTypeArgument | None) -> DTypeArgument | None:
    """Here, unlike in torch_npu, a small integer is an aclDataType code and not torch's number."""
    return dtype + ACL_BASE if type(dtype) is int and 0 <= dtype < ACL_BASE else dtype


@torch_function
def grouped_matmul_activation_quant(
    x: torch.Tensor,
    group_list: torch.Tensor,
    weight: Sequence[torch.Tensor],
    weight_scale: Sequence[torch.Tensor],
    activation_type: str,
    *,
    bias: Sequence[torch.Tensor] | None = None,
    x_scale: torch.Tensor | None = None,
    group_list_type: int = 0,
    tuning_config: Sequence[int] | None = None,
    quant_mode: str | None = None,
    y_dtype: DTypeArgument | None = None,
    round_mode: str = "rint",
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    x_dtype: DTypeArgument | None = None,
    weight_dtype: DTypeArgument | None = None,
    weight_scale_dtype: DTypeArgument | None = None,
    x_scale_dtype: DTypeArgument | None = None,
) -> Translation[Pair]:
    """Multiply each expert's rows by its NZ weight, apply GELU and quantize to MX. Return (y, y_scale)."""
    rows, weights = descriptor(x, "x", _constant(x_dtype)), descriptor_list(weight, "weight", _constant(weight_dtype))
    for matrices in weights:
        check_nz_block(matrices.desc, "weight", matrices.dtype)
    y_constant = _constant(y_dtype)
    arguments = {
        "x": rows,
        "groupList": descriptor(group_list, "group_list"),
        "weight": weights,
        "weightScale": descriptor_list(weight_scale, "weight_scale", _constant(weight_scale_dtype)),
        "bias": optional_descriptor_list(bias, "bias"),
        "xScaleOptional": descriptor(x_scale, "x_scale", _constant(x_scale_dtype)),
        "activationType": activation_type,
        "groupListType": group_list_type,
        "tuningConfig": tuning_config,
        "quantMode": quant_mode,
        "roundMode": round_mode,
        "scaleAlg": scale_alg,
        "dstTypeMax": dst_type_max,
        "y": rows.dtype if y_constant is None else acl_dtype(y_constant, "y_dtype"),
    }
    return Translation(GELU_QUANT, arguments, with_e8m0_scale)


def __getattr__(name: str) -> object:
    raise missing_attribute("cann_ops_transformer", name)
