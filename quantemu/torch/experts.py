"""A mixture of experts, but for its activation: routing, the grouped matmul, and summing each token's rows."""

from collections.abc import Sequence

import torch

from quantemu.chips import ASCEND_950, current_target
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, E5M2, INT4, INT32
from quantemu.ops.checks import check_choice, not_emulated
from quantemu.ops.grouped.matmul.operator import GROUPED_MATMUL, GROUPED_MATMUL_NZ, GROUPED_MATMUL_V4
from quantemu.ops.quantizers.codes import FLOAT_INPUTS
from quantemu.ops.routing import INIT_ROUTING, TOKEN_UNPERMUTE
from quantemu.torch.calls import Translation
from quantemu.torch.descriptors import (
    check_nz_block,
    descriptor,
    descriptor_list,
    optional_descriptor,
    optional_descriptor_list,
)
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.library import torch_function

Routed = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
Tensors = Sequence[torch.Tensor]


@torch_function
def npu_moe_init_routing_v2(
    x: torch.Tensor,
    expert_idx: torch.Tensor,
    *,
    scale: torch.Tensor | None = None,
    offset: torch.Tensor | None = None,
    active_num: int | torch.SymInt = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: DTypeArgument | None = None,
) -> Translation[Routed]:
    """Copy each token's row for each of its experts, sorted by expert. Return (rows, row_idx, counts, row_scale)."""
    if x_dtype is not None and (quant_mode, acl_dtype(x_dtype, "x_dtype")) == (1, INT4):
        raise AclnnError("quant_mode=1 gives int8 only; int4 is quant_mode=13")
    # Rows that are only copied need no label, so FP4 moves as bytes.
    rows = descriptor(x, "x", torch.uint8 if getattr(x, "dtype", None) is torch.float4_e2m1fn_x2 else None)
    ids = descriptor(expert_idx, "expert_idx")
    takes_all = isinstance(active_num, int | torch.SymInt) and active_num >= ids.size
    arguments = {
        "x": rows,
        "expertIdx": ids,
        "scale": optional_descriptor(scale, "scale"),
        "activeNum": -1 if takes_all else active_num,  # -1 leaves a compiled graph free of the number of tokens
        "expertNum": expert_num,
        "dropPadMode": drop_pad_mode,
        "expertTokensNumType": expert_tokens_num_type,
        "expertTokensNumFlag": expert_tokens_num_flag,
        "quantMode": quant_mode,
        "activeExpertRange": active_expert_range,
        "rowIdxType": row_idx_type,
    }

    def finish(codes: torch.Tensor, row_idx: torch.Tensor, counts: torch.Tensor, scales: torch.Tensor) -> Routed:
        if quant_mode == -1:
            codes = codes.view(x.dtype)
        elif codes.is_floating_point():  # MXFP8's scales alone are not in pairs
            scales = scales.flatten(1).view(torch.float8_e8m0fnu)
        return codes, row_idx, counts, scales

    return Translation(INIT_ROUTING, arguments, finish)


@torch_function
def npu_moe_token_unpermute(
    permuted_tokens: torch.Tensor,
    sorted_indices: torch.Tensor,
    probs: torch.Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Translation[torch.Tensor]:
    """Sum the rows that `sorted_indices` names for each token, weighted by `probs`, which is (tokens, k)."""
    arguments = {
        "permutedTokens": descriptor(permuted_tokens, "permuted_tokens"),
        "sortedIndices": descriptor(sorted_indices, "sorted_indices"),
        "probs": optional_descriptor(probs, "probs"),
        "paddedMode": padded_mode,
    }
    return Translation(TOKEN_UNPERMUTE, arguments)


@torch_function
def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    *,
    bias: Tensors | None = None,
    scale: Tensors | None = None,
    offset: Tensors | None = None,
    antiquant_scale: Tensors | None = None,
    antiquant_offset: Tensors | None = None,
    per_token_scale: Tensors | None = None,
    group_list: torch.Tensor | None = None,
    activation_input: Tensors | None = None,
    activation_quant_scale: Tensors | None = None,
    activation_quant_offset: Tensors | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DTypeArgument | None = None,
    x_dtype: DTypeArgument | None = None,
    weight_dtype: DTypeArgument | None = None,
    scale_dtype: DTypeArgument | None = None,
    per_token_scale_dtype: DTypeArgument | None = None,
) -> Translation[list[torch.Tensor]]:
    """Multiply each expert's rows by its weight. Return a list of one tensor, by default of the dtype of `x`."""
    if isinstance(group_list, list | tuple):
        raise not_emulated("a group_list of Python integers", "it selects an older operator; pass an int64 tensor")
    if group_type not in (-1, 0, 2):  # in torch_npu's words, which callers' tests look for
        rule = "Requires manual passing group_type" if group_type is None else "The group type must be -1, 0 or 2"
        raise AclnnError(f"{rule}, got group_type={group_type}")
    rows, weights = descriptor_list(x, "x", x_dtype), descriptor_list(weight, "weight", weight_dtype)
    if not (rows and weights):
        raise AclnnError(f"x and weight must each hold a tensor, got {len(rows)} and {len(weights)}")
    first, nz = rows[0].desc, weights[0].desc.is_nz
    is_mx = nz and antiquant_scale and getattr(antiquant_scale[0], "dtype", None) is torch.uint8
    out = acl_dtype(x[0].dtype if output_dtype is None else output_dtype, "output_dtype")
    arguments = {
        "x": rows,
        "weight": weights,
        "bias": optional_descriptor_list(bias, "bias"),
        "scale": optional_descriptor_list(scale, "scale", scale_dtype),
        "offset": optional_descriptor_list(offset, "offset"),
        "antiquantScale": optional_descriptor_list(
            antiquant_scale, "antiquant_scale", torch.float8_e8m0fnu if is_mx else None
        ),
        "antiquantOffset": optional_descriptor_list(antiquant_offset, "antiquant_offset"),
        "perTokenScale": optional_descriptor_list(per_token_scale, "per_token_scale", per_token_scale_dtype),
        "groupList": optional_descriptor(group_list, "group_list"),
        "activationInput": optional_descriptor_list(activation_input, "activation_input"),
        "activationQuantScale": optional_descriptor_list(activation_quant_scale, "activation_quant_scale"),
        "activationQuantOffset": optional_descriptor_list(activation_quant_offset, "activation_quant_offset"),
        "splitItem": check_choice(split_item or 0, "split_item", (0, 1, 2, 3)),
        "groupType": group_type,
        "groupListType": group_list_type or 0,
        "actType": act_type or 0,
        "out": out,
    }
    if nz:
        is_left_out = first.dtype in FLOAT_INPUTS or (weights[0].dtype is INT32 and current_target().chip is ASCEND_950)
        for matrices in () if is_left_out else weights:
            check_nz_block(matrices.desc, "weight", first.dtype)
        return Translation(GROUPED_MATMUL_NZ, arguments | {"tuningConfig": tuning_config}, _in_a_list)
    if first.dtype in (E4M3, E5M2, E2M1) or x_dtype is not None or weight_dtype is not None:
        return Translation(GROUPED_MATMUL_V4, arguments, _in_a_list)
    return Translation(GROUPED_MATMUL, arguments | {"tuningConfig": tuning_config}, _in_a_list)


def _in_a_list(out: torch.Tensor) -> list[torch.Tensor]:
    return [out]
