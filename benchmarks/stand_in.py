"""torch_npu's calls on the stand-in, with the layouts that vllm-ascend gives its linear layers."""

import numpy as np
import torch

import quantemu
from quantemu import torch as torch_npu

from .workloads import SCHEMES, K, N, Work, layer_input, layer_weight, on, small_arrays

FRACTAL_NZ = 29
LAYOUTS = {"INT8": "NZ", "FP8": "plain", "MXFP8": "plain", "MXFP4": "transposed"}


def _tensors(scheme, codes, scales):
    codes = quantemu.pack_fp4(codes) if scheme == "MXFP4" else codes
    return torch_npu.as_tensor(codes), torch_npu.as_tensor(scales.view(np.uint8) if SCHEMES[scheme][2] else scales)


def layer(scheme, m):
    chip, _, is_mx = SCHEMES[scheme]
    (x, x_scales), stored = _tensors(scheme, *layer_input(scheme, m)), _tensors(scheme, *layer_weight(scheme))
    weight, scales = stored[0].T, stored[1].transpose(0, 1) if is_mx else stored[1]
    options = {"pertoken_scale": x_scales, "output_dtype": torch.bfloat16}
    if LAYOUTS[scheme] != "transposed":
        weight, scales = weight.contiguous(), scales.contiguous()
    if LAYOUTS[scheme] == "NZ":
        weight, scales = on(chip, torch_npu.npu_format_cast, weight, FRACTAL_NZ)(), scales.bfloat16()
    if is_mx:
        options |= dict.fromkeys(["scale_dtype", "pertoken_scale_dtype"], torch_npu.float8_e8m0fnu)
        options["group_sizes"] = [1, 1, 32]
    if scheme == "MXFP4":
        options |= dict.fromkeys(["x1_dtype", "x2_dtype"], torch_npu.float4_e2m1fn_x2)
    return Work(on(chip, torch_npu.npu_quant_matmul, x, weight, scales, **options), 2 * m * K * N)


def small_call():
    x, weight, x_scales, scales = map(torch_npu.as_tensor, small_arrays())
    options = {"pertoken_scale": x_scales, "output_dtype": torch.bfloat16}
    return Work(on("Ascend910B", torch_npu.npu_quant_matmul, x, weight, scales, **options), 2 * 16 * 32 * 16)
