"""The grouped and SwiGLU functions against the NumPy API, in the layouts that vllm-ascend gives them."""

import ml_dtypes
import pytest
from support.stand_in import (
    A2,
    A5,
    NZ,
    assert_same,
    fp4_bytes,
    gaussian,
    integers,
    nibbles,
    npu,
    refused,
    scales,
    torch,
)

import quantemu

E, M, K, N = 3, 10, 128, 256
COUNTS, ENDS = torch.tensor([4, 0, 5]), torch.tensor([4, 4, 9])  # the last row has no expert
E4M3, FP4, E8M0 = torch.float8_e4m3fn, npu.float4_e2m1fn_x2, npu.float8_e8m0fnu
GROUPED = {"split_item": 2, "group_type": 0, "group_list": ENDS}


@pytest.fixture(autouse=True)
def vllm():
    with npu.installed(force=True), quantemu.soc(A2):
        yield torch.ops._C_ascend


@pytest.fixture
def int8(rng):
    return integers(rng, (M, K)), integers(rng, (E, K, N)), scales(rng, M), scales(rng, (E, N))


def arrays(*tensors):
    return map(npu.as_array, tensors)


def assert_all_same(got, wanted):
    for pair in zip(got, wanted, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("layout", ["nd", "nz", "list"])
def test_grouped_int8(int8, layout):
    x, weight, x_scale, scale = int8
    weights, weight_scales = [npu.npu_format_cast(weight, NZ if layout == "nz" else 2)], [scale]
    if layout == "list":
        weights, weight_scales = [w.clone() for w in weight], list(scale)
    keywords = GROUPED | {"scale": weight_scales, "per_token_scale": [x_scale], "output_dtype": torch.float16}
    wanted = quantemu.grouped_matmul(*arrays(*int8, ENDS), out_dtype="fp16")
    assert_all_same(npu.npu_grouped_matmul([x], weights, **keywords), [wanted])
    assert_all_same(torch.ops.npu.npu_grouped_matmul([x], weights, **keywords), [wanted])
    operator = npu.aclnn_call("npu_grouped_matmul", [x], weights, **keywords).operator
    assert operator == ("aclnnGroupedMatmulWeightNz" if layout == "nz" else "aclnnGroupedMatmulV5")


def test_int4_weights_cast_as_int8_and_viewed_as_int32(rng, int8, vllm):
    x, _, x_scale, scale = int8
    codes = integers(rng, (E, K, N), limit=8)
    weight = npu.npu_format_cast(nibbles(codes, torch.int8), NZ).view(torch.int32)
    words, correction = scale.view(torch.int32).long(), 8 * codes.sum(1) * scale
    logical = x.numpy(), codes.numpy().astype(ml_dtypes.int4), x_scale.numpy()
    shared = {"group_list_type": 1, "correction": correction.numpy()}

    keywords = GROUPED | {"group_list": COUNTS, "group_list_type": 1, "output_dtype": torch.bfloat16}
    got = npu.npu_grouped_matmul(
        [x], [weight], scale=[words[:, None]], bias=[correction], per_token_scale=[x_scale], **keywords
    )
    assert_same(got[0], quantemu.grouped_matmul(*logical, *arrays(words[:, None], COUNTS), out_dtype="bf16", **shared))

    keywords = {"weight_assist_matrix": [correction], "group_list_type": 1, "swiglu_limit": 0.05}
    got = vllm.grouped_matmul_swiglu_quant_v2(x, [weight], [words], x_scale, COUNTS, **keywords)
    assert_all_same(got, quantemu.grouped_matmul_swiglu_quant(*logical, *arrays(words, COUNTS), limit=0.05, **shared))


@pytest.mark.parametrize("n", [64, 256])
def test_int4_weights_in_wide_blocks_are_read_as_the_chip_reads_them(rng, int8, n):
    x, _, x_scale, _ = int8
    packed = nibbles(integers(rng, (E, K, n), limit=8))
    stored = torch.zeros(E, -(-n // 128), K, 16, dtype=torch.int32)
    for column in range(n // 8):
        stored[:, column // 16, :, column % 16] = packed[..., column]
    fractals = stored.flatten()[: packed.numel()].view(E, n // 64, K // 16, 16, 8)
    rest = ENDS, scales(rng, (E, n)).view(torch.int32).long(), x_scale
    correction = gaussian(rng, (E, n))
    with pytest.warns(quantemu.QuantemuWarning, match="customize_dtype=torch.int32"):
        got = npu.npu_grouped_matmul_swiglu_quant(x, npu.npu_format_cast(packed, NZ), *rest, bias=correction)
    assert_all_same(got[:2], npu.npu_grouped_matmul_swiglu_quant(x, fractals, *rest, bias=correction)[:2])


def test_the_forms_of_the_int8_swiglu(int8, vllm):
    x, plain, x_scale, scale = int8
    weight = npu.npu_format_cast(plain, NZ)
    first, clamped, second = (
        quantemu.grouped_matmul_swiglu_quant(*arrays(*int8, ENDS), version=version, limit=limit)
        for version, limit in ((1, 0.0), (1, 1.0), (2, 0.0))
    )
    fractals = plain.reshape(E, K // 16, 16, N // 32, 32).permute(0, 3, 1, 2, 4).contiguous()
    for given in (weight, weight.view(fractals.shape), fractals):
        assert_all_same(npu.npu_grouped_matmul_swiglu_quant(x, given, ENDS, scale, x_scale)[:2], first)
        assert_all_same(npu.npu_grouped_matmul_swiglu_quant_v2(x, [given], [scale], x_scale, ENDS), second)
    for function in (vllm.grouped_matmul_swiglu_quant, vllm.grouped_matmul_swiglu_quant_weight_nz):
        assert_all_same(function(x, weight, scale, x_scale, ENDS, swiglu_limit=1.0)[:2], clamped)
    listed = [each.clone() for each in weight], list(scale), x_scale, ENDS
    assert_all_same(vllm.grouped_matmul_swiglu_quant_weight_nz_tensor_list(x, *listed, swiglu_limit=1.0)[:2], clamped)
    with refused("storage shape"):
        npu.npu_grouped_matmul_swiglu_quant(x, plain, ENDS, scale, x_scale)


@pytest.mark.parametrize(("dtype", "element"), [(E4M3, "e4m3"), (FP4, "e2m1")])
def test_mx_experts_as_transposed_views(rng, dtype, element):
    x, weight = gaussian(rng, (M, K), torch.bfloat16), gaussian(rng, (E, N, K), torch.bfloat16, 0.1)
    labels = {"x_dtype": FP4, "weight_dtype": FP4} if dtype == FP4 else {}
    with quantemu.soc(A5):
        (a, a_scale), (b, b_scale) = (npu.npu_dynamic_mx_quant(values, dst_type=dtype) for values in (x, weight))
        (c, c_scale), (d, d_scale) = (quantemu.dynamic_mx_quant(values, element) for values in arrays(x, weight))
        logical = c, d.swapaxes(1, 2), c_scale, d_scale.swapaxes(1, 2), ENDS.numpy()
        b, b_scale = [b.transpose(1, 2)], [b_scale.transpose(1, 2)]

        keywords = labels | {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": torch.bfloat16}
        got = npu.npu_grouped_matmul([a], b, scale=b_scale, per_token_scale=[a_scale], **GROUPED, **keywords)
        assert_same(got[0], quantemu.grouped_matmul(*logical, out_dtype="bf16"))

        keywords = labels | {"weight_scale_dtype": E8M0, "x_scale_dtype": E8M0, "dequant_mode": 2, "quant_mode": 2}
        with refused("dequant_dtype must be given"):
            npu.npu_grouped_matmul_swiglu_quant_v2(a, b, b_scale, a_scale, ENDS, quant_dtype=dtype, **keywords)
        keywords |= {"quant_dtype": dtype, "dequant_dtype": torch.float32}
        got = npu.npu_grouped_matmul_swiglu_quant_v2(a, b, b_scale, a_scale, ENDS, **keywords)
        codes, scale = quantemu.grouped_matmul_swiglu_quant(*logical)
        assert_all_same(got, (fp4_bytes(codes).view(torch.float4_e2m1fn_x2) if dtype == FP4 else codes, scale))


def test_dequant_swiglu_quant_on_each_chip_and_in_vllm(rng, vllm):
    sums, x_scale, scale = integers(rng, (M, N), torch.int32, 10**5), scales(rng, M), scales(rng, (E, N))
    given = {"weight_scale": scale, "activation_scale": x_scale, "group_index": COUNTS, "quant_mode": 1}
    gate = {"clamp_limit": 1.0, "glu_alpha": 1.5, "glu_bias": 0.5, "activate_left": True}

    def wanted(mode, **more):
        inputs = arrays(sums, scale, x_scale)
        return quantemu.dequant_swiglu_quant(*inputs, group_counts=COUNTS.numpy(), swiglu_mode=mode, **gate, **more)

    assert_all_same(npu.npu_dequant_swiglu_quant(sums, swiglu_mode=1, dst_type=E4M3, **given, **gate), wanted(1))
    assert_all_same(vllm.npu_dequant_swiglu_quant(sums, swiglu_mode=1, **given, **gate), wanted(2))
    with quantemu.soc(A5):
        got = npu.npu_dequant_swiglu_quant(sums, swiglu_mode=1, dst_type=E4M3, **given, **gate)
        assert_all_same(got, wanted(1, dtype="e4m3"))
        with pytest.warns(quantemu.QuantemuWarning, match="swiglu_mode is lost"):
            assert_all_same(npu.npu_dequant_swiglu_quant(sums, swiglu_mode=1, **given, **gate), wanted(0))
        with refused("the constant"):
            npu.npu_dequant_swiglu_quant(sums, dst_type=torch.float4_e2m1fn_x2, **given)


def test_swiglu_group_quant_is_swiglu_then_mx(rng, vllm):
    x = gaussian(rng, (M, N), torch.bfloat16)
    with quantemu.soc(A5):
        y, scale, _ = vllm.npu_swiglu_group_quant(x, None, None, E4M3, quant_mode=2)
        assert_all_same((y, scale.view(torch.uint8)), npu.npu_dynamic_mx_quant(npu.npu_swiglu(x), dst_type=E4M3))
        with refused("not emulated", 361001):
            vllm.npu_swiglu_group_quant(x, None, None, E4M3)


@pytest.mark.parametrize(
    ("change", "message", "status"),
    [
        ({"group_type": None}, "group_type", 161002),
        ({"split_item": 4}, "split_item", 161002),
        ({"weight": []}, "must each hold a tensor", 161002),
        ({"group_list": [4, 4, 9]}, "Python integers", 361001),
        ({"group_list": torch.tensor([4, 2, 9])}, "groupList", 161002),
        ({"x": [torch.ones(M, K).half()], "weight": [torch.ones(E, K, N).half()]}, "16-bit sums", 361001),
        ({"weight": [npu.npu_format_cast(torch.ones(E, K, N // 8).int(), NZ)]}, "blocks 8 elements wide", 161002),
    ],
)
def test_grouped_refusals(int8, change, message, status):
    arguments = GROUPED | {"x": int8[:1], "weight": int8[1:2], "output_dtype": torch.int32}
    with refused(message, status):
        npu.npu_grouped_matmul(**arguments | change)
