"""A call of each of the stand-in's functions, for msprobe to dump."""

import numpy as np
from support.stand_in import A2, A5, NZ, gaussian, integers, nibbles, npu, scales, torch

M, K, N, EXPERTS = 12, 128, 128, 2
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def calls():
    """Return (function, chip, args, kwargs) tuples."""
    rng = np.random.default_rng(0)
    x, codes, rows = gaussian(rng, (M, K), BF16), integers(rng, (M, K)), scales(rng, M)
    stacked, columns, ends = integers(rng, (EXPERTS, K, N)), scales(rng, (EXPERTS, N)), torch.tensor([5, M])
    weight = npu.npu_format_cast(stacked, NZ)
    fused, fused_v2 = (codes, weight, columns, rows, ends), (codes, [weight], [columns], rows, ends)
    packed, words = npu.npu_format_cast(nibbles(stacked), NZ, torch.int32), columns.view(torch.int32).long()
    assist = {"weight_assist_matrix": [gaussian(rng, (EXPERTS, N))]}
    sums = {"weight_scale": columns[:1], "activation_scale": rows, "quant_mode": 1}
    experts = torch.from_numpy(rng.integers(0, 4, (M, 2), np.int32))
    routing = {"expert_num": 4, "active_expert_range": [0, 4], "expert_tokens_num_flag": True, "quant_mode": 1}
    routing |= {"active_num": 2 * M, "expert_tokens_num_type": 1}
    per_token = {"pertoken_scale": rows, "output_dtype": 15}
    grouped = {"per_token_scale": [rows], "group_list": ends, "split_item": 2, "group_type": 0, "output_dtype": BF16}
    fp8 = {name: codes.abs() // 2 for name, codes in (("x", codes), ("weight", stacked))}
    exponents = [torch.full(shape, 124, dtype=torch.uint8) for shape in ((EXPERTS, 2, N, 2), (M, 2, 2))]
    labels = {"weight_scale_dtype": 293, "x_scale_dtype": 293}
    gelu = fp8["x"].view(E4M3), ends, [npu.npu_format_cast(fp8["weight"].view(E4M3), NZ)], exponents[:1], "gelu_tanh"
    order = torch.from_numpy(rng.permutation(M)).int()
    listed = {
        "torch_npu": [
            ("npu_quant_matmul", A2, (codes, stacked[0].t(), columns[0]), per_token),
            ("npu_dynamic_quant", A2, (x,), {"dst_type": torch.quint4x2}),
            ("npu_dynamic_quant_asymmetric", A2, (x,), {"dst_type": torch.int8}),
            ("npu_dynamic_mx_quant", A5, (x,), {"dst_type": 296}),
            ("npu_dynamic_block_quant", A2, (x,), {}),
            ("npu_quantize", A2, (x, scales(rng, K) * 9, None, torch.qint8, -1), {}),
            ("npu_trans_quant_param", A2, (rows, rows * 999), {}),
            ("npu_convert_weight_to_int4pack", A2, (codes.int() >> 4,), {}),
            ("npu_format_cast", A2, (codes, 0), {}),
            ("npu_swiglu", A2, (x,), {}),
            ("npu_dequant_swiglu_quant", A2, (codes.int() * 99,), sums),
            ("npu_grouped_matmul", A2, ([codes], [weight]), {"scale": [columns.to(BF16)], **grouped}),
            ("npu_grouped_matmul_swiglu_quant", A2, (codes, weight, ends, columns, rows), {}),
            ("npu_grouped_matmul_swiglu_quant_v2", A2, fused_v2, {}),
            ("npu_moe_init_routing_v2", A2, (x, experts), routing),
            ("npu_moe_token_unpermute", A2, (x, order), {"probs": gaussian(rng, (M // 2, 2), BF16)}),
        ],
        "cann_ops_transformer": [("grouped_matmul_activation_quant", A5, gelu, {"x_scale": exponents[1], **labels})],
        "_C_ascend": [
            ("grouped_matmul_swiglu_quant", A2, fused, {}),
            ("grouped_matmul_swiglu_quant_weight_nz", A2, fused, {}),
            ("grouped_matmul_swiglu_quant_v2", A2, (codes, [packed], [words], rows, ends), assist),
            (
                "grouped_matmul_swiglu_quant_weight_nz_tensor_list",
                A2,
                (codes, [npu.npu_format_cast(matrix, NZ) for matrix in stacked], list(columns.clone()), rows, ends),
                {},
            ),
            ("npu_dequant_swiglu_quant", A2, (codes.int() * 99,), sums),
            ("npu_swiglu_group_quant", A5, (x, None, None), {"quant_mode": 2}),
            ("npu_moe_init_routing_custom", A2, (x, experts), routing),
        ],
    }
    return [(f"{package}.{name}", *rest) for package, entries in listed.items() for name, *rest in entries]
