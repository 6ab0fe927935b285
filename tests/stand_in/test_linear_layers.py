"""The call sequences of vllm-ascend's quantized linear layers, from checkpoint tensors to the layer's output."""

import numpy as np
import pytest
from support.stand_in import A2, A5, NZ, assert_same, cut19, exact_sums, fp4_bytes, gaussian, npu, refused, torch

import quantemu

M, K, N = 19, 320, 72
both_chips = pytest.mark.parametrize("chip", [A2, A5])
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
with_and_without_nz = pytest.mark.parametrize("nz", [True, False], ids=["nz", "nd"])


def float_layer(rng, dtype, k=K):
    return gaussian(rng, (M, k), dtype), gaussian(rng, (N, k), spread=0.05), gaussian(rng, N, dtype, 0.1)


def loaded(checkpoint_weight, prepare):
    """Replace a Parameter's data, as a layer does after loading."""
    weight = torch.nn.Parameter(checkpoint_weight, requires_grad=False)
    weight.data = prepare(weight.data)
    return weight


def transposed_copy(weight, nz):
    return npu.npu_format_cast(weight.transpose(0, 1).contiguous(), NZ if nz else 2)


def integer_weight(weight, limit):
    scale = weight.abs().amax(1) / limit
    return (weight / scale[:, None]).round().to(torch.int8), scale


def dynamic_integers(x, limit, chip):
    amax = x.float().abs().amax(1, keepdim=True)
    scale = amax * (torch.tensor(1.0) / limit)
    steps = x.float() * torch.div(torch.tensor(float(limit)), amax) if chip == A2 else x.float() / scale
    return steps.round().clamp(-limit - 1, limit), scale


def assert_close_to_float_layer(y, x, weight, bias, error):
    wanted = x.float() @ weight.t() + bias.float()
    assert (y.float() - wanted).norm() < error * wanted.norm()


@both_chips
@both_dtypes
@with_and_without_nz
def test_static_w8a8(rng, chip, dtype, nz):
    x, weight, bias = float_layer(rng, dtype)
    codes, weight_scale = integer_weight(weight, 127)
    input_scale, input_offset = x.float().abs().max() / 120, torch.tensor([3.0])
    deq_scale = input_scale * weight_scale
    quant_bias = (bias.float() / deq_scale - input_offset * codes.sum(1)).round().int()
    stored_scale = deq_scale if dtype is torch.bfloat16 else deq_scale.view(torch.int32).long()
    inverse, offset = 1 / input_scale.to(dtype).repeat(K), input_offset.to(torch.int8).repeat(K).to(dtype)

    with quantemu.soc(chip):
        prepared = loaded(codes, lambda data: transposed_copy(data, nz))
        quantized = npu.npu_quantize(x, inverse, offset, torch.qint8, -1, False)
        y = npu.npu_quant_matmul(quantized, prepared, stored_scale, bias=quant_bias, output_dtype=dtype)

    assert_same(quantized, (x.float() * inverse.float() + offset.float()).round().clamp(-128, 127).to(torch.int8))
    sums = exact_sums(quantized, codes.t()) + quant_bias
    assert_same(y, (sums.float() * (deq_scale if dtype is torch.bfloat16 else cut19(deq_scale))).to(dtype))
    assert_close_to_float_layer(y, x, weight, bias, 0.02)


@both_chips
@with_and_without_nz
@pytest.mark.parametrize(("dtype", "scale_dtype"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)])
def test_dynamic_w8a8(rng, chip, nz, dtype, scale_dtype):
    x, weight, bias = float_layer(rng, dtype)
    codes, weight_scale = integer_weight(weight, 127)
    weight_scale = weight_scale.to(scale_dtype)

    with quantemu.soc(chip):
        prepared = loaded(codes, lambda data: transposed_copy(data, nz))
        quantized, token_scale = npu.npu_dynamic_quant(x.unsqueeze(1))
        quantized, token_scale = quantized.squeeze(1), token_scale.squeeze(1)
        y = npu.npu_quant_matmul(
            quantized, prepared, weight_scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype
        )

    steps, s1 = dynamic_integers(x, 127, chip)
    sums, s2 = exact_sums(steps, codes.t()).float(), weight_scale.float()
    assert_same(y, ((sums * (s1 * s2) if chip == A2 else sums * s2 * s1) + bias.float()).to(dtype))
    assert_close_to_float_layer(y, x, weight, bias, 0.02)


@both_chips
def test_dynamic_w8a8_with_a_float16_scale_is_refused_as_on_the_device(rng, chip):
    x, weight, _ = float_layer(rng, torch.float16)
    codes, weight_scale = integer_weight(weight, 127)
    with quantemu.soc(chip):
        quantized, token_scale = npu.npu_dynamic_quant(x)
        prepared = transposed_copy(codes, nz=True)
        with refused("aclnnQuantMatmulWeightNz.*x2Scale is scale"):
            npu.npu_quant_matmul(
                quantized, prepared, weight_scale.half(), pertoken_scale=token_scale, output_dtype=torch.float16
            )


@both_dtypes
def test_dynamic_fp8(rng, dtype):
    x, weight, bias = float_layer(rng, dtype)
    weight_scale = weight.abs().amax(1) / 448
    codes = (weight / weight_scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)

    with quantemu.soc(A5):
        prepared = loaded(codes, lambda data: transposed_copy(data, nz=False))
        quantized, token_scale = npu.npu_dynamic_quant(x, dst_type=torch.float8_e4m3fn)
        y = npu.npu_quant_matmul(quantized, prepared, weight_scale, pertoken_scale=token_scale, output_dtype=dtype)
        x1, x1_scale = quantemu.dynamic_quant(npu.as_array(x), "float8_e4m3fn")
        wanted = quantemu.quant_matmul(
            x1, npu.as_array(codes).T, weight_scale.numpy(), x1_scale=x1_scale, out_dtype=npu.as_array(x).dtype
        )

    assert_same(y, wanted)
    assert_close_to_float_layer(y + bias, x, weight, bias, 0.06)


@both_chips
@pytest.mark.parametrize("output_dtype", [torch.float16, torch.bfloat16], ids=["dynamic", "flatquant"])
def test_w4a4(rng, chip, output_dtype):
    # FlatQuant's own quantizer is not emulated. Its matmul differs only in giving the model's dtype.
    x, weight, bias = float_layer(rng, torch.bfloat16)
    codes, weight_scale = integer_weight(weight, 7)

    with quantemu.soc(chip):
        prepared = loaded(codes, lambda data: npu.npu_convert_weight_to_int4pack(data.int()).transpose(-1, -2))
        quantized, token_scale = npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
        y = npu.npu_quant_matmul(
            quantized, prepared, weight_scale, pertoken_scale=token_scale, bias=None, output_dtype=output_dtype
        )

    steps, s1 = dynamic_integers(x, 7, chip)
    assert_same(y, (exact_sums(steps, codes.t()).float() * weight_scale * s1).to(output_dtype))
    assert_close_to_float_layer(y.to(x.dtype) + bias, x, weight, bias, 0.25)


def mx_checkpoint(weight, element):
    """Return a weight's logical codes and paired scales, and the [N, K/32] scale bytes that a checkpoint holds."""
    codes, pairs = quantemu.dynamic_mx_quant(weight.numpy(), element)
    return codes, pairs, torch.from_numpy(pairs.view(np.uint8).reshape(N, -1)[:, : weight.shape[1] // 32].copy())


def in_pairs(scale):
    return torch.nn.functional.pad(scale, (0, scale.shape[1] % 2)).reshape(N, -1, 2)


def mx_golden(x, codes, pairs, bias, element, **quantizer):
    x1, x1_scale = quantemu.dynamic_mx_quant(npu.as_array(x), element, **quantizer)
    out_dtype = npu.as_array(x).dtype
    return quantemu.quant_matmul(
        x1, codes.T, pairs.swapaxes(0, 1), x1_scale=x1_scale, bias=npu.as_array(bias), out_dtype=out_dtype
    )


MX_SCALES = {"scale_dtype": 293, "pertoken_scale_dtype": 293}


@both_dtypes
@pytest.mark.parametrize("k", [K, 96], ids=["even blocks", "odd blocks"])
@pytest.mark.parametrize("scale_alg", [0, 1])
def test_mxfp8(rng, dtype, k, scale_alg):
    x, weight, bias = float_layer(rng, dtype, k)
    with quantemu.soc(A5):
        codes, pairs, stored_scale = mx_checkpoint(weight, "float8_e4m3fn")
        prepared = loaded(npu.as_tensor(codes), lambda data: transposed_copy(data, nz=False))
        scale = loaded(stored_scale, lambda data: in_pairs(data).transpose(0, 1).contiguous())
        quantized, token_scale = npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn, scale_alg=scale_alg)
        y = npu.npu_quant_matmul(
            *(quantized, prepared, scale),
            **MX_SCALES,
            pertoken_scale=token_scale,
            bias=bias.float(),
            output_dtype=dtype,
            group_sizes=[1, 1, 32],
        )
        assert_same(y, mx_golden(x, codes, pairs, bias.float(), "float8_e4m3fn", scale_alg=scale_alg))
    assert_close_to_float_layer(y, x, weight, bias, 0.06)


@both_dtypes
def test_mxfp4(rng, dtype):
    x, weight, bias = float_layer(rng, dtype)
    with quantemu.soc(A5):
        codes, pairs, stored_scale = mx_checkpoint(weight, "float4_e2m1fn")
        prepared = loaded(fp4_bytes(codes), lambda data: data.transpose(0, 1))
        scale = loaded(stored_scale, lambda data: in_pairs(data).transpose(0, 1))
        quantized, token_scale = npu.npu_dynamic_mx_quant(x, dst_type=npu.float4_e2m1fn_x2, round_mode="round")
        y = npu.npu_quant_matmul(
            *(quantized, prepared, scale),
            **MX_SCALES,
            pertoken_scale=token_scale,
            bias=bias.float(),
            output_dtype=dtype,
            x1_dtype=296,
            x2_dtype=296,
            group_sizes=[1, 1, 32],
        )
        assert_same(y, mx_golden(x, codes, pairs, bias.float(), "float4_e2m1fn", round_mode="round"))
    assert_close_to_float_layer(y, x, weight, bias, 0.25)


@both_dtypes
def test_mx_w4a8(rng, dtype):
    x, weight, bias = float_layer(rng, dtype)
    bias = bias.reshape(1, N)

    def prepare(data):
        return npu.npu_format_cast(data, NZ, customize_dtype=torch.float8_e4m3fn, input_dtype=296).transpose(-1, -2)

    with quantemu.soc(A5):
        codes, pairs, stored_scale = mx_checkpoint(weight, "float4_e2m1fn")
        prepared = loaded(fp4_bytes(codes), prepare)
        scale = loaded(stored_scale, lambda data: in_pairs(data).transpose(-3, -2))
        quantized, token_scale = npu.npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
        y = npu.npu_quant_matmul(
            *(quantized, prepared, scale),
            **MX_SCALES,
            pertoken_scale=token_scale,
            bias=bias,
            output_dtype=dtype,
            x2_dtype=296,
            group_sizes=[0, 0, 32],
        )
        assert_same(y, mx_golden(x, codes, pairs, bias, "float8_e4m3fn"))
    assert_close_to_float_layer(y, x, weight, bias, 0.2)
