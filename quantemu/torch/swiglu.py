"""torch_npu's SwiGLU functions."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import torch

from quantemu.chips import ASCEND_910B, ASCEND_950, current_target
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E2M1, FP16, FP32, INT8, INT32, Format
from quantemu.ops.checks import check_choice
from quantemu.ops.plan import warn
from quantemu.ops.registry import OPERATORS
from quantemu.ops.swiglu.dequant import DEQUANT_SWIGLU_QUANT
from quantemu.ops.swiglu.grouped import GROUPED_SWIGLU, GROUPED_SWIGLU_NZ, GROUPED_SWIGLU_V1_NZ
from quantemu.ops.swiglu.plain import SWIGLU
from quantemu.tensor import Tensor, as_float, required
from quantemu.torch import dtypes
from quantemu.torch.calls import Pair, Translation, with_e8m0_scale
from quantemu.torch.descriptors import (
    check_nz_block,
    checked_tensor,
    descriptor,
    descriptor_list,
    optional_descriptor,
    optional_descriptor_list,
)
from quantemu.torch.dtypes import DTypeArgument, acl_dtype, codes_dtype
from quantemu.torch.library import torch_function
from quantemu.torch.nz_tags import nz_tag
from quantemu.torch.preparation import npu_format_cast

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_FIRST_DEQUANT_FORM = OPERATORS["aclnnDequantSwigluQuant"]
_ROUND_MODES = ("rint", "round", "floor", "ceil", "trunc")
_MATRIX_LABELS = (None, dtypes.hifloat8, dtypes.float4_e2m1fn_x2, dtypes.float4_e1m2fn_x2)
_MX = 2  # dequant_mode


@torch_function
def npu_swiglu(self: torch.Tensor, dim: int = -1) -> Translation[torch.Tensor]:
    """Cut a tensor in two along `dim`, and multiply SiLU of the first half by the second."""
    return Translation(SWIGLU, {"x": descriptor(self, "self"), "dim": dim})


def expert_weight(weight: object, relabel: DTypeArgument | None = None) -> Tensor:
    """Describe a weight. These operators also take an NZ tensor that is viewed in the shape of its fractals."""
    tensor = checked_tensor(weight, "weight")
    if (tag := nz_tag(tensor)) and tag.is_shaped_as_fractals(tensor):
        tensor = tensor.view(*tensor.shape[:-4], tag.rows, -1)
    matrices = descriptor(tensor, "weight", relabel)
    is_wide = tag and matrices.dtype is INT32 and matrices.storage_shape[-1] == 16 and tensor.is_contiguous()
    if is_wide and tensor.numel() and tensor.shape[-1] % 8 == 0 and current_target().chip is ASCEND_910B:
        return descriptor(_misread(tensor), "weight", relabel)
    return matrices


def _misread(weight: torch.Tensor) -> torch.Tensor:
    """Return what the chip makes of packed int4 in blocks of 16. It checks only the storage's rank, and reads 8."""
    warn(
        "weight is in FRACTAL_NZ blocks 16 elements wide, which the chip reads as 8 wide, so its values are shuffled. "
        "Give npu_format_cast customize_dtype=torch.int32, or the weight before it is packed"
    )
    *experts, k, n = weight.shape
    stored = torch.nn.functional.pad(weight, (0, -n % 16)).unflatten(-1, (-1, 16)).transpose(-2, -3).flatten()
    read = stored[: weight.numel()].view(*experts, -1, k, 8).transpose(-2, -3).reshape(weight.shape)
    return npu_format_cast(read, Format.ACL_FORMAT_FRACTAL_NZ, torch.int32)


def expert_weights(weights: Sequence[torch.Tensor], relabel: DTypeArgument | None = None) -> list[Tensor]:
    if not isinstance(weights, list | tuple) or not weights:
        return descriptor_list(weights, "weight")
    return [expert_weight(weight, relabel) for weight in weights]


def grouped_inputs(
    x: torch.Tensor, weights: list[Tensor], group_list: torch.Tensor, x_dtype: DTypeArgument | None = None
) -> dict[str, Any]:
    """Return the arguments that all grouped forms share, with the weights as a list."""
    rows = descriptor(x, "x", x_dtype)
    for matrices in weights:
        check_nz_block(matrices.desc, "weight", rows.dtype)
    return {"x": rows, "weight": weights, "groupList": descriptor(group_list, "group_list"), "output": INT8}


def first_form_inputs(
    x: torch.Tensor,
    weight: torch.Tensor,
    group_list: torch.Tensor,
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor,
    bias: torch.Tensor | None,
    offset: torch.Tensor | None,
) -> dict[str, Any]:
    matrices = expert_weight(weight)
    return grouped_inputs(x, [matrices], group_list) | {
        "weight": matrices,
        "weightScale": descriptor(weight_scale, "weight_scale"),
        "xScale": descriptor(x_scale, "x_scale"),
        "bias": optional_descriptor(bias, "bias"),
        "offset": optional_descriptor(offset, "offset"),
    }


def second_form_inputs(
    weight_scale: Sequence[torch.Tensor],
    x_scale: torch.Tensor,
    smooth_scale: torch.Tensor | None,
    weight_assist_matrix: Sequence[torch.Tensor] | None,
    bias: torch.Tensor | None,
    weight_scale_dtype: DTypeArgument | None = None,
    x_scale_dtype: DTypeArgument | None = None,
) -> dict[str, Any]:
    """Return the tensors that the V2 forms take besides `grouped_inputs`."""
    return {
        "weightScale": descriptor_list(weight_scale, "weight_scale", weight_scale_dtype),
        "xScale": descriptor(x_scale, "x_scale", x_scale_dtype),
        "smoothScale": optional_descriptor(smooth_scale, "smooth_scale"),
        "weightAssistMatrix": optional_descriptor_list(weight_assist_matrix, "weight_assist_matrix"),
        "bias": optional_descriptor(bias, "bias"),
    }


def with_unwritten_offset(output: torch.Tensor, scale: torch.Tensor) -> Triple:
    return output, scale, scale.new_zeros(())


@torch_function
def npu_grouped_matmul_swiglu_quant(
    x: torch.Tensor,
    weight: torch.Tensor,
    group_list: torch.Tensor,
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
) -> Translation[Triple]:
    """Multiply each expert's rows by its NZ weight, apply SwiGLU and quantize to int8. Return (y, scale, 0)."""
    arguments = first_form_inputs(x, weight, group_list, weight_scale, x_scale, bias, offset)
    return Translation(GROUPED_SWIGLU_V1_NZ, arguments, with_unwritten_offset)


def _dequant_dtype(given: DTypeArgument | None, is_mx: bool) -> int:
    if given is None or current_target().chip is ASCEND_910B:
        return 0
    dtype = acl_dtype(given, "dequant_dtype")
    if dtype not in (FP32, FP16, BF16, INT8):
        raise AclnnError(
            f"dequant_dtype must be given on {ASCEND_950}: dequant_dtype only supports torch.float32, torch.int8, "
            f"torch.float16 and torch.bfloat16, got {given}"
        )
    return int(FP16 if dtype is INT8 and not is_mx else dtype)  # torch's number for int8 is float16's aclDataType


@torch_function
def npu_grouped_matmul_swiglu_quant_v2(
    x: torch.Tensor,
    weight: Sequence[torch.Tensor],
    weight_scale: Sequence[torch.Tensor],
    x_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    smooth_scale: torch.Tensor | None = None,
    weight_assist_matrix: Sequence[torch.Tensor] | None = None,
    bias: torch.Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: DTypeArgument | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: DTypeArgument | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: DTypeArgument | None = None,
    weight_dtype: DTypeArgument | None = None,
    weight_scale_dtype: DTypeArgument | None = None,
    x_scale_dtype: DTypeArgument | None = None,
) -> Translation[Pair]:
    """Multiply each expert's rows by its weight, apply SwiGLU and quantize to `quant_dtype`. Return (y, scale)."""
    for name, label in (("x_dtype", x_dtype), ("weight_dtype", weight_dtype)):
        check_choice(label, name, _MATRIX_LABELS)
    check_choice(x_scale_dtype, "x_scale_dtype", (None, dtypes.float8_e8m0fnu))
    is_mx, on_a2 = dequant_mode == _MX, current_target().chip is ASCEND_910B
    check_choice(
        weight_scale_dtype,
        "weight_scale_dtype",
        (dtypes.float8_e8m0fnu if is_mx else None,),
        f"with dequant_mode {dequant_mode}",
    )
    weights = expert_weights(weight, weight_dtype)
    nz = any(matrices.desc.is_nz or matrices.ndim == 5 for matrices in weights)
    arguments = grouped_inputs(x, weights, group_list, x_dtype)
    if (x_dtype is None) != (weight_dtype is None) and x.dtype is not torch.float8_e4m3fn:
        raise AclnnError(f"x_dtype and weight_dtype must be given together, got {x_dtype} and {weight_dtype}")
    if on_a2:
        check_choice(len(weights), "the number of tensors in weight", (1,))
    arguments |= second_form_inputs(
        weight_scale, x_scale, smooth_scale, weight_assist_matrix, bias, weight_scale_dtype, x_scale_dtype
    )
    arguments |= {
        "dequantMode": dequant_mode or 0,
        "dequantDtype": _dequant_dtype(dequant_dtype, is_mx),
        "quantMode": quant_mode or 0,
        "groupListType": group_list_type or 0,
        "tuningConfigOptional": tuning_config,
        "output": acl_dtype(required(quant_dtype, "quant_dtype"), "quant_dtype"),
    }
    operator = GROUPED_SWIGLU_NZ if nz else GROUPED_SWIGLU
    if arguments["output"] is E2M1:  # this function alone gives FP4 in torch's own dtype
        return Translation(operator, arguments, lambda y, scale: with_e8m0_scale(y.view(torch.float4_e2m1fn_x2), scale))
    return Translation(operator, arguments, with_e8m0_scale) if is_mx else Translation(operator, arguments)


def dequant_inputs(
    x: torch.Tensor, activate_left: bool, quant_mode: int, **optional: torch.Tensor | None
) -> dict[str, Any]:
    """Return the arguments of DequantSwigluQuant's first form. `optional` has its other tensors, by torch's names."""
    arguments = {"x": descriptor(x, "x"), "activateLeft": activate_left, "yOut": INT8}
    for name, tensor in optional.items():
        head, _, tail = name.partition("_")
        arguments[f"{head}{tail.title()}Optional"] = optional_descriptor(tensor, name)
    return arguments | {"quantModeOptional": "dynamic" if check_choice(quant_mode, "quant_mode", (0, 1)) else "static"}


def gate_settings(mode: int, limit: float, alpha: float, bias: float) -> dict[str, Any]:
    for name, value in (("clamp_limit", limit), ("glu_alpha", alpha), ("glu_bias", bias)):
        if not isfinite(as_float(value, name)):
            raise AclnnError(f"{name} must be finite, got {value}")
    return {"swigluMode": mode, "clampLimit": limit, "gluAlpha": alpha, "gluBias": bias}


@torch_function
def npu_dequant_swiglu_quant(
    x: torch.Tensor,
    *,
    weight_scale: torch.Tensor | None = None,
    activation_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    quant_scale: torch.Tensor | None = None,
    quant_offset: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: DTypeArgument | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> Translation[Pair]:
    """Scale int32 sums, apply SwiGLU and quantize, statically (`quant_mode` 0) or by row (1). Return (y, scale)."""
    scales = {"weight_scale": weight_scale, "activation_scale": activation_scale, "quant_scale": quant_scale}
    arguments = dequant_inputs(
        x, activate_left, quant_mode, **scales, bias=bias, quant_offset=quant_offset, group_index=group_index
    )
    gate = gate_settings(check_choice(swiglu_mode, "swiglu_mode", (0, 1, 2)), clamp_limit, glu_alpha, glu_bias)
    if clamp_limit <= 0:
        raise AclnnError(f"clamp_limit must be positive, got {clamp_limit}")
    if current_target().chip is ASCEND_910B:
        return Translation(DEQUANT_SWIGLU_QUANT, arguments | gate)
    if dst_type is round_mode is activate_dim is None:
        if swiglu_mode:
            warn(f"swiglu_mode is lost on {ASCEND_950} unless dst_type, round_mode or activate_dim is given")
        return Translation(_FIRST_DEQUANT_FORM, arguments)
    layout = {
        "yOut": INT8 if dst_type is None else codes_dtype(dst_type, "dst_type"),
        "roundModeOptional": _ROUND_MODES[check_choice(round_mode or 0, "round_mode", range(len(_ROUND_MODES)))],
        "activateDim": -1 if activate_dim is None else activate_dim,
    }
    return Translation(DEQUANT_SWIGLU_QUANT, arguments | gate | layout)
