"""`torch.ops._C_ascend`: vllm-ascend's own builds of the vendor's kernels, most of which add a clamp."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from quantemu.layouts import nz_block_width, nz_shape
from quantemu.ops.checks import check_choice, not_emulated
from quantemu.ops.swiglu.dequant import VLLM_DEQUANT_SWIGLU_QUANT
from quantemu.ops.swiglu.group_quant import VLLM_SWIGLU_GROUP_QUANT
from quantemu.ops.swiglu.grouped import GROUPED_SWIGLU_TENSOR_LIST, VLLM_GROUPED_SWIGLU_NZ, VLLM_GROUPED_SWIGLU_V1_NZ
from quantemu.tensor import Tensor, pending_nz
from quantemu.torch.calls import Pair, Translation
from quantemu.torch.descriptors import descriptor, descriptor_list, optional_descriptor
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.experts import npu_moe_init_routing_v2
from quantemu.torch.library import torch_function
from quantemu.torch.swiglu import (
    Triple,
    dequant_inputs,
    expert_weights,
    first_form_inputs,
    gate_settings,
    grouped_inputs,
    second_form_inputs,
    with_unwritten_offset,
)


def _listed_weights(weights: Sequence[torch.Tensor]) -> list[Tensor]:
    """vllm-ascend makes its lists by cloning slices of an NZ stack. On the device those clones are NZ, so here too."""
    return [
        Tensor(pending_nz(w.desc, nz_shape(w.shape, nz_block_width(w.dtype))), w.data)
        if w.ndim == 2 and not w.desc.is_nz and w.data is not None
        else w
        for w in expert_weights(weights)
    ]


@torch_function
def grouped_matmul_swiglu_quant_weight_nz(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    x_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    swiglu_limit: float = 0.0,
) -> Translation[Triple]:
    arguments = first_form_inputs(x, weight, group_list, weight_scale, x_scale, bias, offset)
    return Translation(VLLM_GROUPED_SWIGLU_V1_NZ, arguments | {"swigluLimit": swiglu_limit}, with_unwritten_offset)


@torch_function
def grouped_matmul_swiglu_quant_weight_nz_tensor_list(
    x: torch.Tensor,
    weight: Sequence[torch.Tensor],
    weight_scale: Sequence[torch.Tensor],
    x_scale: torch.Tensor,
    group_list: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    swiglu_limit: float = 0.0,
) -> Translation[Triple]:
    arguments = grouped_inputs(x, _listed_weights(weight), group_list) | {
        "weightScale": descriptor_list(weight_scale, "weight_scale"),
        "xScale": descriptor(x_scale, "x_scale"),
        "bias": optional_descriptor(bias, "bias"),
        "offset": optional_descriptor(offset, "offset"),
        "swigluLimit": swiglu_limit,
    }
    return Translation(GROUPED_SWIGLU_TENSOR_LIST, arguments, lambda y, scale: (y, scale, torch.zeros_like(scale)))


@torch_function
def grouped_matmul_swiglu_quant_v2(
    x: torch.Tensor,
    weight: Sequence[torch.Tensor],
    weight_scale: Sequence[torch.Tensor],
    x_scale: torch.Tensor,
    group_list: torch.Tensor,
    smooth_scale: torch.Tensor | None = None,
    weight_assist_matrix: Sequence[torch.Tensor] | None = None,
    bias: torch.Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 0,
    transpose_weight: bool = False,
    group_list_type: int = 0,
    tuning_config: Sequence[int] = (),
    swiglu_limit: float = 0.0,
) -> Translation[Pair]:
    arguments = grouped_inputs(x, _listed_weights(weight), group_list)
    arguments |= second_form_inputs(weight_scale, x_scale, smooth_scale, weight_assist_matrix, bias)
    arguments |= {"dequantMode": dequant_mode or 0, "groupListType": group_list_type, "swigluLimit": swiglu_limit}
    return Translation(VLLM_GROUPED_SWIGLU_NZ, arguments)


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
    activate_left: bool = True,
    quant_mode: int = 0,
    swiglu_mode: int = 0,
    clamp_limit: float = 0.0,
    glu_alpha: float = 1.0,
    glu_bias: float = 0.0,
) -> Translation[Pair]:
    scales = {"weight_scale": weight_scale, "activation_scale": activation_scale, "quant_scale": quant_scale}
    arguments = dequant_inputs(
        x, activate_left, quant_mode, **scales, bias=bias, quant_offset=quant_offset, group_index=group_index
    )
    gate = gate_settings(check_choice(swiglu_mode, "swiglu_mode", (0, 1)), clamp_limit, glu_alpha, glu_bias)
    return Translation(VLLM_DEQUANT_SWIGLU_QUANT, arguments | gate)


@torch_function
def npu_swiglu_group_quant(
    x: torch.Tensor,
    topk_weight: torch.Tensor | None,
    group_index: torch.Tensor | None,
    dst_type: DTypeArgument = 24,
    quant_mode: int = 1,
    group_size: int = 128,
    round_scale: bool = False,
    ue8m0_scale: bool = False,
    output_origin: bool = False,
    group_list_type: int = 0,
    clamp_value: float = 0.0,
) -> Translation[Triple]:
    if check_choice(quant_mode, "quant_mode", (1, 2, 3)) != 2 or group_index is not None or output_origin:
        raise not_emulated(
            "a quant_mode other than 2, a group_index or output_origin", "vllm-ascend's quantized experts use none"
        )
    arguments = {
        "x": descriptor(x, "x"),
        "topkWeight": optional_descriptor(topk_weight, "topk_weight"),
        "dstType": acl_dtype(dst_type, "dst_type"),
        "clampValue": clamp_value,
    }

    def finish(y: torch.Tensor, scale: torch.Tensor) -> Triple:
        return y, scale.view(torch.float8_e8m0fnu), torch.zeros_like(y, dtype=x.dtype)

    return Translation(VLLM_SWIGLU_GROUP_QUANT, arguments, finish)


def _copy(function: Callable[..., Any], name: str, **defaults: object) -> None:
    """Offer a function under a second name too, with other defaults."""
    body = inspect.unwrap(function)
    copy = FunctionType(body.__code__, body.__globals__, name, body.__defaults__)
    copy.__annotations__, copy.__kwdefaults__ = body.__annotations__, body.__kwdefaults__ | defaults
    copy.__module__ = __name__
    torch_function(copy)


_copy(grouped_matmul_swiglu_quant_weight_nz, "grouped_matmul_swiglu_quant")
_copy(npu_moe_init_routing_v2, "npu_moe_init_routing_custom", quant_mode=0)  # up to release 0.23
