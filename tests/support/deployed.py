"""msmodelslim's min-max rounding, and vllm-ascend's linear calls on the stand-in, written out plainly."""

import json

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import load_file, save_file

import quantemu.torch as npu

FP8, FP4, E8M0 = torch.float8_e4m3fn, npu.float4_e2m1fn_x2, npu.float8_e8m0fnu


def nearest_away(values, dtype):
    """Return the codes of the nearest values of a format, with ties away from zero."""
    sign_bit = 8 if dtype is ml_dtypes.float4_e2m1fn else 128
    grid = np.arange(8 if sign_bit == 8 else 127, dtype=np.uint8).view(dtype).astype(np.float64)
    codes = np.searchsorted((grid[1:] + grid[:-1]) / 2, np.abs(values), side="right")
    return torch.tensor((codes + sign_bit * (values < 0)).astype(np.uint8))


def min_max(kind, w):
    """Return the tensors that a checkpoint holds for a 16-bit weight. Arithmetic on it rounds to its dtype."""
    amax = w.abs().amax(1, keepdim=True)
    if kind in ("W8A8_DYNAMIC", "W8A8_MIX", "W4A4_DYNAMIC", "W4A8_DYNAMIC"):
        largest = 127 if kind.startswith("W8") else 7
        scale = (amax / largest).clamp(min=2**-23)
        codes = (w / scale).round().clamp(-largest - 1, largest).to(torch.int8)
        return {"weight": codes, "weight_scale": scale.float()}
    if kind == "WFP8AFP8_DYNAMIC":
        scale = amax.clamp(min=1e-12) / 448
        return {"weight": (w / scale).clamp(-448, 448).to(FP8), "weight_scale": scale.float()}
    blocks = w.unflatten(1, (-1, 32))
    amax = blocks.abs().amax(2, keepdim=True)
    if kind == "W8A8_MXFP8":
        exponent, dtype = (amax.log2().floor().double() - 8).clamp(min=-127), ml_dtypes.float8_e4m3fn
    else:
        nudged = ((amax / 0.875).float() + 9.6e-7).to(w.dtype)
        exponent, dtype = nudged.log2().floor().double() - 2, ml_dtypes.float4_e2m1fn
    codes = nearest_away((blocks.double() / 2**exponent).flatten(1).numpy(), dtype)
    codes = codes.view(FP8) if kind == "W8A8_MXFP8" else codes[:, 0::2] | codes[:, 1::2] << 4
    return {"weight": codes, "weight_scale": (exponent[..., 0] + 127).to(torch.uint8)}


def static(w, bias, input_scale=0.04, offset=3):
    """Return msmodelslim's tensors for W8A8."""
    codes, scale = min_max("W8A8_DYNAMIC", w).values()
    input_scale = torch.tensor([input_scale], dtype=w.dtype).float()
    deq_scale = (input_scale * scale[:, 0]).to(w.dtype).float()
    quant_bias = ((0 if bias is None else bias.float() / deq_scale) - offset * codes.sum(1)).round().int()
    return {
        "weight": codes,
        "input_scale": input_scale,
        "input_offset": torch.tensor([float(offset)]),
        "deq_scale": deq_scale if w.dtype is torch.bfloat16 else deq_scale.view(torch.int32).long(),
        "quant_bias": quant_bias,
    }


def deployed_linear(kind, tensors, x, bias):
    """Make a method's calls. Those that the chip refuses are mended as the docs say."""
    dtype, weight, scale = x.dtype, tensors["weight"], tensors.get("weight_scale")
    if kind == "W8A8":
        inverse = 1 / tensors["input_scale"].to(dtype).repeat(x.shape[1])
        codes = npu.npu_quantize(
            x, inverse, tensors["input_offset"].to(dtype).repeat(x.shape[1]), torch.qint8, -1, False
        )
        weight = npu.npu_format_cast(weight.T.contiguous(), 29)
        return npu.npu_quant_matmul(codes, weight, tensors["deq_scale"], bias=tensors["quant_bias"], output_dtype=dtype)
    if kind in ("W8A8_DYNAMIC", "W8A8_MIX"):
        codes, tokens = npu.npu_dynamic_quant(x)
        weight, scale = npu.npu_format_cast(weight.T.contiguous(), 29), scale[:, 0].to(dtype)
        scale = scale.float() if dtype is torch.float16 else scale
        return npu.npu_quant_matmul(codes, weight, scale, pertoken_scale=tokens, bias=bias, output_dtype=dtype)
    if kind in ("WFP8AFP8_DYNAMIC", "W4A4_DYNAMIC"):
        is_int4 = kind == "W4A4_DYNAMIC"
        codes, tokens = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2 if is_int4 else FP8)
        weight = npu.npu_convert_weight_to_int4pack(weight.int()).T if is_int4 else weight.T.contiguous()
        output_dtype = torch.float16 if is_int4 else dtype
        y = npu.npu_quant_matmul(codes, weight, scale[:, 0], pertoken_scale=tokens, output_dtype=output_dtype).to(dtype)
        return y if bias is None else y + bias
    scale = scale.unflatten(1, (-1, 2)).transpose(0, 1)
    labels = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "output_dtype": dtype, "group_sizes": [1, 1, 32]}
    codes, tokens = npu.npu_dynamic_mx_quant(x, dst_type=FP8)
    labels["bias"] = None if bias is None else bias.float()
    if kind == "W8A8_MXFP8":
        weight, scale = weight.T.contiguous(), scale.clone(memory_format=torch.contiguous_format)
    elif kind == "W4A4_MXFP4":
        codes, tokens = npu.npu_dynamic_mx_quant(x, dst_type=FP4, round_mode="round")
        weight, labels = weight.T, labels | {"x1_dtype": FP4, "x2_dtype": FP4}
    else:
        weight = npu.npu_format_cast(weight, 29, customize_dtype=FP8, input_dtype=FP4).T
        labels |= {"x2_dtype": FP4, "group_sizes": [0, 0, 32], "bias": None if bias is None else bias[None]}
    return npu.npu_quant_matmul(codes, weight, scale, pertoken_scale=tokens, **labels)


def stored_tensors(folder):
    return {key: value.clone() for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def quantize_folder(original, kind_of):
    """Return a saved model's tensors with each projection quantized as `kind_of` its name, and each tensor's type."""
    tensors = stored_tensors(original)
    description = dict.fromkeys(tensors, "FLOAT")
    for layer in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        if kind := kind_of(layer):
            weight, bias = tensors[f"{layer}.weight"], tensors.get(f"{layer}.bias")
            for leaf, tensor in (static(weight, bias) if kind == "W8A8" else min_max(kind, weight)).items():
                tensors[f"{layer}.{leaf}"], description[f"{layer}.{leaf}"] = tensor, kind
    return tensors, description


def save_msmodelslim(original, folder, tensors, description, sharded=False):
    folder.mkdir()
    (folder / "config.json").write_bytes((original / "config.json").read_bytes())
    (folder / "quant_model_description.json").write_text(json.dumps({"version": "1.0.0", "optional": {}} | description))
    names = dict.fromkeys(tensors, "quant_model_weights.safetensors")
    if sharded:
        names = {
            key: f"quant_model_weight_w8a8-0000{1 + at % 2}-of-00002.safetensors" for at, key in enumerate(tensors)
        }
        (folder / "quant_model_weight_w8a8.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    for name in set(names.values()):
        save_file({key: tensor.contiguous() for key, tensor in tensors.items() if names[key] == name}, folder / name)
    return folder


def compressed_group(targets=("Linear",), bits=8, strategy="token", **weights):
    common = {"type": "int", "symmetric": True}
    return {
        "targets": list(targets),
        "weights": common | {"num_bits": bits, "strategy": "channel", "dynamic": False} | weights,
        "input_activations": common | {"num_bits": 8, "strategy": strategy, "dynamic": strategy == "token"},
    }


def save_compressed(original, folder, tensors, *groups, **more):
    folder.mkdir()
    quantization = {
        "quant_method": "compressed-tensors",
        "config_groups": dict(zip("abc", groups, strict=False)),
    } | more
    config = json.loads((original / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
