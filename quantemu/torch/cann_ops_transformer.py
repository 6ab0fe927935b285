"""A stand-in for the package cann_ops_transformer, of which it has the grouped operator's wrapper."""

from collections.abc import Sequence

import torch

from quantemu.formats import E8M0
from quantemu.layouts import ceil_div
from quantemu.tensor import Tensor, required
from quantemu.torch.calls import AclnnCall
from quantemu.torch.descriptors import check_nz_block, descriptor, output
from quantemu.torch.dtypes import ACL_BASE, DTypeArgument, acl_dtype
from quantemu.torch.refusals import entry_point, missing_attribute

__all__ = ["grouped_matmul_activation_quant"]


def _constant(dtype: DTypeArgument | None) -> DTypeArgument | None:
    """Here, unlike in torch_npu, a small integer is an aclDataType code and not torch's number."""
    return dtype + ACL_BASE if type(dtype) is int and 0 <= dtype < ACL_BASE else dtype


def _descriptors(tensors: object, name: str, relabel: DTypeArgument | None = None) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(tensors).__name__}")
    return [descriptor(tensor, name, _constant(relabel)) for tensor in tensors]


@entry_point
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
) -> tuple[torch.Tensor, torch.Tensor]:
    """Multiply each expert's rows by its NZ weight, apply GELU and quantize to MX. Return (y, y_scale)."""
    weights = _descriptors(weight, "weight", weight_dtype)
    weight_scales = _descriptors(weight_scale, "weight_scale", weight_scale_dtype)
    biases = None if bias is None else _descriptors(bias, "bias")
    rows = descriptor(x, "x", _constant(x_dtype))
    for matrices in weights:
        check_nz_block(matrices, "weight")

    # Tensors of the wrong rank give sizes of 0 here, and the operator says what is wrong.
    m = rows.shape[0] if rows.ndim else 0
    n = weight_scales[0].shape[2] if weight_scales and weight_scales[0].ndim > 2 else 0
    y_constant = _constant(y_dtype)
    y, y_out = output((m, n), rows.dtype if y_constant is None else acl_dtype(y_constant, "y_dtype"))
    y_scale, y_scale_out = output((m, ceil_div(n, 64), 2), E8M0)
    for unwritten in (y, y_scale):  # rows that no expert owns would otherwise show whatever the memory held
        unwritten.zero_()
    arguments = {
        "x": rows,
        "groupList": descriptor(group_list, "group_list"),
        "weight": weights,
        "weightScale": weight_scales,
        "bias": biases,
        "xScaleOptional": descriptor(required(x_scale, "x_scale"), "x_scale", _constant(x_scale_dtype)),
        "activationType": activation_type,
        "groupListType": group_list_type,
        "tuningConfig": tuning_config,
        "quantMode": quant_mode,
        "roundMode": round_mode,
        "scaleAlg": scale_alg,
        "dstTypeMax": dst_type_max,
        "y": y_out,
        "yScale": y_scale_out,
    }
    AclnnCall("aclnnGroupedMatmulActivationQuantWeightNz", arguments).run()
    return y, y_scale.view(torch.float8_e8m0fnu)


def __getattr__(name: str) -> object:
    raise missing_attribute("cann_ops_transformer", name, __all__)
