import ml_dtypes
import numpy as np
import pytest
from support.stand_in import (
    A2,
    A5,
    NZ,
    assert_same,
    cut19,
    exact_sums,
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
from quantemu import DType

M, K, N = 6, 128, 16
V5, WEIGHT_NZ = "aclnnQuantMatmulV5", "aclnnQuantMatmulWeightNz"


@pytest.fixture(autouse=True)
def _on_a2():
    with quantemu.soc(A2):
        yield


@pytest.fixture
def operands(rng):
    return integers(rng, (M, K)), integers(rng, (K, N)), scales(rng, N)


def test_the_default_output_is_int8_with_the_offset_packed(rng, operands):
    x1, x2, scale = operands
    scale, offset = scale / 8, gaussian(rng, N, spread=10)
    steps = (exact_sums(x1, x2).float() * cut19(scale)).round().clamp(-256, 255)
    wanted = (steps + offset.round()).clamp(-128, 127).to(torch.int8)
    assert_same(npu.npu_quant_matmul(x1, x2, scale, offset=offset), wanted)
    assert_same(npu.npu_quant_matmul(x1, x2, npu.npu_trans_quant_param(scale, offset)), wanted)


def test_a_repeated_int8_call_follows_new_offsets_and_keeps_warning(rng, operands):
    x1, x2, scale = operands
    for offset in integers(rng, (4, N), torch.float32, 50):
        words = npu.npu_trans_quant_param(scale * 0, offset)
        assert_same(npu.npu_quant_matmul(x1, x2, words), offset.char().expand(M, N))
        with pytest.warns(quantemu.QuantemuWarning, match="x2Offset is never read"):
            npu.npu_quant_matmul(x1, x2, words, offset=offset + 1)


def test_the_call_has_the_arguments_of_torch_npu(operands):
    x1, x2, scale = operands
    operator, arguments = npu.quant_matmul_call(x1, x2.t().contiguous().t(), scale, offset=scale, group_sizes=[1, 2, 3])
    assert operator == V5
    assert " ".join(arguments) == (
        "x1 x2 x1Scale x2Scale yScale x1Offset x2Offset yOffset bias transposeX1 transposeX2 groupSize out"
    )
    assert arguments["x1Offset"].shape == arguments["yOffset"].shape == (0,)
    assert arguments["x2Offset"].shape == (N,)
    assert arguments["x2"].strides == (1, K)
    assert arguments["transposeX1"] is arguments["transposeX2"] is False
    assert arguments["groupSize"] == 0x1_0002_0003
    assert npu.quant_matmul_call(*operands, group_sizes=[]).arguments["groupSize"] == 0


@pytest.mark.parametrize(
    ("x1_dtype", "x2_dtype", "keywords", "packed"),
    [
        (torch.int8, torch.int8, {}, True),
        (torch.int8, torch.int8, {"output_dtype": torch.float16}, True),
        (torch.int8, torch.int8, {"output_dtype": torch.int32}, False),
        (torch.int8, torch.int8, {"output_dtype": torch.bfloat16}, False),
        (torch.int32, torch.int32, {"output_dtype": torch.bfloat16}, False),
        (torch.int8, torch.int8, {"output_dtype": torch.bfloat16, "x1_dtype": torch.int8}, True),
        (torch.int8, torch.int32, {"output_dtype": torch.bfloat16}, True),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, {"output_dtype": torch.bfloat16}, True),
        (torch.int8, torch.int8, {"output_dtype": torch.float16, "pertoken_scale": torch.ones(M)}, False),
    ],
)
def test_when_the_scale_is_packed(x1_dtype, x2_dtype, keywords, packed):
    x1, x2 = torch.zeros(M, K, dtype=x1_dtype), torch.zeros(K, N, dtype=x2_dtype)
    sent = npu.quant_matmul_call(x1, x2, torch.ones(N), **keywords).arguments["x2Scale"]
    assert sent.dtype is (DType.ACL_INT64 if packed else DType.ACL_FLOAT)
    assert (
        npu.quant_matmul_call(x1, x2, torch.ones(N).bfloat16(), **keywords).arguments["x2Scale"].dtype.name
        == "ACL_BF16"
    )


@pytest.mark.parametrize("name", [torch.float16, 5, 257])
def test_a_dtype_has_three_spellings(operands, name):
    x1, x2, scale = operands
    assert_same(npu.npu_quant_matmul(*operands, output_dtype=name), (exact_sums(x1, x2) * cut19(scale)).half())


def test_the_constants():
    names = "int4 hifloat8 float8_e5m2 float8_e4m3fn float8_e8m0fnu float4_e2m1fn_x2 float4_e1m2fn_x2"
    assert [getattr(npu, name) for name in names.split()] == [285, 290, 291, 292, 293, 296, 297]


def test_batches_broadcast_and_any_strides_work(rng):
    x1 = integers(rng, (3, 1, M + 1, 2 * K))[..., 1:, ::2]
    x2 = integers(rng, (1, N, K)).expand(2, N, K).transpose(-1, -2)
    assert_same(npu.npu_quant_matmul(x1, x2, torch.ones(1), output_dtype=torch.int32), exact_sums(x1, x2))


def test_no_rows_give_an_empty_result_on_950(operands):
    x1, x2, scale = operands
    with quantemu.soc(A5):
        assert npu.npu_quant_matmul(x1[:0], x2, scale, output_dtype=torch.bfloat16).shape == (0, N)


def test_packed_int4_goes_to_v5_even_as_nz_unless_the_scale_is_packed(rng):
    x1, x2, scale = integers(rng, (M, K), limit=8), integers(rng, (K, N), limit=8), scales(rng, N)
    weight = npu.npu_format_cast(nibbles(x2), NZ, customize_dtype=3)
    per_token = {"pertoken_scale": torch.ones(M), "output_dtype": torch.float16}
    assert npu.quant_matmul_call(nibbles(x1), weight, scale, **per_token).operator == V5
    with refused(V5):
        npu.npu_quant_matmul(nibbles(x1), weight, scale, **per_token)
    assert npu.quant_matmul_call(nibbles(x1), weight, scale, output_dtype=torch.float16).operator == WEIGHT_NZ
    for x2_packed in (weight, nibbles(x2), nibbles(x2.t()).t()):
        y = npu.npu_quant_matmul(nibbles(x1), x2_packed, scale, output_dtype=torch.float16)
        assert_same(y, (exact_sums(x1, x2) * cut19(scale)).half())


@pytest.mark.parametrize("layout", ["nd", "nz then packed", "packed then nz"])
def test_the_offset_of_a8w4_is_y_offset(rng, layout):
    x1, x2, token_scale = integers(rng, (M, K)), integers(rng, (K, N), torch.int32, 8), scales(rng, M)
    scale = torch.full((N,), 2.0**-8)  # makes the correction exact however it is summed
    weight = {
        "nd": lambda: npu.npu_convert_weight_to_int4pack(x2),
        "nz then packed": lambda: npu.npu_convert_weight_to_int4pack(npu.npu_format_cast(x2, NZ)),
        "packed then nz": lambda: npu.npu_format_cast(nibbles(x2), NZ, torch.int32),
    }[layout]()
    assert npu.get_npu_format(weight) == (2 if layout == "nd" else NZ)
    words, keywords = npu.npu_trans_quant_param(scale), {"pertoken_scale": token_scale, "output_dtype": torch.float16}
    y = npu.npu_quant_matmul(x1, weight, words, offset=8 * x2.sum(0) * scale, **keywords)
    logical = x2.numpy().astype(ml_dtypes.int4)
    assert_same(
        y, quantemu.quant_matmul(x1.numpy(), logical, scale.numpy(), x1_scale=token_scale.numpy(), out_dtype="fp16")
    )
    with pytest.warns(quantemu.QuantemuWarning, match="yOffset"):
        npu.npu_quant_matmul(x1, weight, words, offset=torch.zeros(N), **keywords)


def test_hifloat8_travels_as_relabelled_bytes(rng):
    with quantemu.soc(A5):
        x1, x1_scale = npu.npu_dynamic_quant(gaussian(rng, (M, K), torch.float16), dst_type=npu.hifloat8)
        x2, x2_scale = npu.npu_dynamic_quant(gaussian(rng, (N, K), torch.float16), dst_type=npu.hifloat8)
        y = npu.npu_quant_matmul(
            x1, x2.t(), x2_scale, pertoken_scale=x1_scale, x1_dtype=290, x2_dtype=290, output_dtype=torch.float32
        )
        named = {"x1_dtype": "hifloat8", "x2_dtype": "hifloat8", "out_dtype": "fp32"}
        wanted = quantemu.quant_matmul(x1.numpy(), x2.numpy().T, x2_scale.numpy(), x1_scale=x1_scale.numpy(), **named)
    assert x1.dtype is torch.uint8
    assert_same(y, wanted)


def transposed_view(tensor, axes=(0, 1)):
    return tensor.transpose(*axes).contiguous().transpose(*axes)


@pytest.mark.parametrize("transpose_x1", [False, True])
@pytest.mark.parametrize("x2_layout", ["plain", "transposed", "nz", "transposed nz", "gaps", "native dtypes"])
def test_fp4_sizes_follow_the_packed_axis(rng, transpose_x1, x2_layout):
    with quantemu.soc(A5):
        a, a_scale = quantemu.dynamic_mx_quant(gaussian(rng, (M, K)).numpy(), "float4_e2m1fn")
        b, b_scale = quantemu.dynamic_mx_quant(gaussian(rng, (K, N)).numpy(), "float4_e2m1fn", axis=0)
        x1, x1_scale, x2, x2_scale = fp4_bytes(a), npu.as_tensor(a_scale), fp4_bytes(b), npu.as_tensor(b_scale)
        keywords = {"x1_dtype": 296, "x2_dtype": 296, "output_dtype": torch.float32}
        if transpose_x1:
            x1, x1_scale = fp4_bytes(a.T).t(), transposed_view(x1_scale)
        if "transposed" in x2_layout:
            x2, x2_scale = (
                npu.npu_format_cast(fp4_bytes(b.T), NZ if "nz" in x2_layout else 2).t(),
                transposed_view(x2_scale),
            )
        elif x2_layout == "nz":
            x2 = npu.npu_format_cast(x2, NZ)
        elif x2_layout == "gaps":
            x2 = x2.repeat_interleave(2, 1)[:, 1::2]
        elif x2_layout == "native dtypes":
            x1, x2 = x1.view(torch.float4_e2m1fn_x2), x2.view(torch.float4_e2m1fn_x2)
            keywords = {"output_dtype": torch.float32}
        if transpose_x1 and "nz" in x2_layout:
            with refused("transpose"):
                npu.npu_quant_matmul(x1, x2, x2_scale, pertoken_scale=x1_scale, **keywords)
        else:
            y = npu.npu_quant_matmul(x1, x2, x2_scale, pertoken_scale=x1_scale, **keywords)
            assert_same(y, quantemu.quant_matmul(a, b, b_scale, x1_scale=a_scale, out_dtype="fp32"))


@pytest.mark.parametrize("nz", [False, True])
def test_fp8_by_fp4_in_a_float32_carrier(rng, nz):
    x1 = gaussian(rng, (M, K), torch.float8_e4m3fn)
    values = gaussian(rng, (K, N), spread=2).numpy().astype(ml_dtypes.float4_e2m1fn)
    weight, scale, y_scale = (
        torch.from_numpy(values.astype(np.float32)),
        scales(rng, (K // 32, N), torch.bfloat16) * 200,
        scales(rng, (1, N)),
    )
    with quantemu.soc(A5):
        wanted = quantemu.quant_matmul(
            npu.as_array(x1), values, npu.as_array(scale), y_scale=y_scale.numpy(), out_dtype="bf16"
        )
        keywords = {"y_scale": npu.npu_trans_quant_param(y_scale), "output_dtype": 15, "group_sizes": [0, 0, 32]}
        if nz:
            x2 = npu.npu_convert_weight_to_int4pack(npu.npu_format_cast(weight, NZ, torch.float8_e4m3fn))
            assert (x2.dtype, x2.shape, npu.get_npu_format(x2)) == (torch.float32, (K, N // 8), 53)
        else:  # only WeightNz takes the carrier
            x2 = npu.npu_convert_weight_to_int4pack(weight.t().contiguous()).view(torch.uint8).t()
            scale, keywords = transposed_view(scale), keywords | {"x2_dtype": 296}
        assert_same(npu.npu_quant_matmul(x1, x2, scale, **keywords), wanted)


def test_a_block_scale_is_transposed_exactly_when_its_operand_is(rng):
    with quantemu.soc(A5):
        x1, x1_scale = npu.npu_dynamic_block_quant(gaussian(rng, (M, 256)), dst_type=24)
        x2, x2_scale = npu.npu_dynamic_block_quant(gaussian(rng, (256, 256)), dst_type=24, row_block_size=128)

        def multiply(x1, x1_scale, x2, x2_scale):
            return npu.npu_quant_matmul(
                x1, x2, x2_scale, pertoken_scale=x1_scale, group_sizes=[1, 128, 128], output_dtype=torch.bfloat16
            )

        plain = multiply(x1, x1_scale, x2, x2_scale)
        assert_same(multiply(*map(transposed_view, (x1, x1_scale, x2, x2_scale))), plain)
        with refused("scale must be a transposed view exactly when x2 is, and x2 is, got"):
            multiply(x1, x1_scale, transposed_view(x2), x2_scale)
        with refused("pertoken_scale must be a transposed view exactly when x1 is, and x1 is not"):
            multiply(x1, transposed_view(x1_scale), x2, x2_scale)
        one_block = x1[:, :128], x1_scale[:, :1], transposed_view(x2[:128, :128]), x2_scale[:1, :1]
        assert multiply(*one_block).shape == (M, 128)


def test_an_mx_scale_is_transposed_exactly_when_its_operand_is(rng):
    with quantemu.soc(A5):
        x1, x1_scale = npu.npu_dynamic_mx_quant(gaussian(rng, (M, K)), dst_type=292)
        x2, x2_scale = npu.npu_dynamic_mx_quant(gaussian(rng, (N, K)), dst_type=292)
        keywords = {"pertoken_scale": x1_scale, "scale_dtype": 293, "pertoken_scale_dtype": 293, "output_dtype": 6}
        with refused("scale must be a transposed view exactly when x2 is"):
            npu.npu_quant_matmul(x1, x2.t(), x2_scale.transpose(0, 1).contiguous(), **keywords)


def test_strides_count_on_an_axis_of_length_1(rng):
    with quantemu.soc(A5):
        x1, x1_scale = npu.npu_dynamic_mx_quant(gaussian(rng, (M, 64)), dst_type=292)
        x2, x2_scale = npu.npu_dynamic_mx_quant(gaussian(rng, (N, 64)), dst_type=292)
        keywords = {"pertoken_scale": x1_scale, "scale_dtype": 293, "pertoken_scale_dtype": 293, "output_dtype": 6}
        view, copy = x2_scale.transpose(0, 1), x2.t().contiguous()
        with refused("axis of length 1"):
            npu.npu_quant_matmul(x1, copy, view.contiguous(), **keywords)
        y = npu.npu_quant_matmul(x1, copy, view.clone(memory_format=torch.contiguous_format), **keywords)
        assert_same(y, npu.npu_quant_matmul(x1, x2.t(), view, **keywords))


def test_a4w4_with_group_scales_and_offsets(rng):
    x1, x2 = integers(rng, (M, 1024), limit=8), integers(rng, (1024, 256), limit=8)
    x1_scale, x2_scale, offset = scales(rng, (M, 1)), scales(rng, (4, 256)), gaussian(rng, (4, 256), torch.float16)
    total = torch.zeros(M, 256)
    for group, (a, b) in enumerate(zip(x1.split(256, 1), x2.split(256), strict=True)):
        total += (exact_sums(a, b) - a.sum(1, keepdim=True) * offset[group].float()) * x2_scale[group]
    keywords = {"offset": offset, "pertoken_scale": x1_scale, "group_sizes": [0, 0, 256], "output_dtype": 15}
    y = npu.npu_quant_matmul(nibbles(x1), nibbles(x2.t()).t(), x2_scale.t(), **keywords)
    assert_same(y, (total * x1_scale).bfloat16())


@pytest.mark.parametrize(
    ("change", "message", "status"),
    [
        ({"x1": None}, "x1 is required", 161001),
        ({"x2": np.zeros((K, N), np.int8)}, "x2 must be a torch.Tensor, got ndarray", 161002),
        ({"x1": torch.zeros(K, dtype=torch.int8)}, "rank 2 to 6", 161002),
        ({"x1": torch.zeros(M, K + 1, dtype=torch.int8)}, str(K + 1), 161002),
        ({"x2": torch.zeros(K, N, dtype=torch.int8, device="meta")}, "x2 has no data", 161001),
        ({"x1": torch.zeros(M, K, dtype=torch.int8).to_sparse()}, "x1 must be an ordinary dense tensor", 161002),
        ({"x1": torch.zeros(M, K, dtype=torch.complex64)}, "x1's dtype.*complex64", 161002),
        ({"x1": torch.zeros(2, M, K).char(), "x2": torch.zeros(3, K, N).char()}, "must broadcast", 161002),
        ({"x1_dtype": torch.float16}, "x1_dtype relabels bytes", 161002),
        ({"output_dtype": "float16"}, "output_dtype must be.*'float16'", 161002),
        ({"output_dtype": 1000}, "output_dtype must be.*1000", 161002),
        ({"output_dtype": torch.float32}, "out is the result", 161002),
        ({"group_sizes": [1, 32]}, r"group_sizes.*\[1, 32\]", 161002),
        ({"group_sizes": [0, 0, 65536]}, "group_sizes.*65536", 161002),
        ({"group_sizes": [0, -1, 0]}, "group_sizes.*-1", 161002),
        ({"y_scale": torch.ones(1, N).long()}, "yScale is y_scale", 161001),
    ],
)
def test_refusals(operands, change, message, status):
    arguments = dict(zip(("x1", "x2", "scale"), operands, strict=True)) | change
    with refused(message, status) as caught:
        npu.npu_quant_matmul(**arguments)
    assert isinstance(caught.value, RuntimeError)
    assert str(caught.value).startswith("npu_quant_matmul: ")
    assert str(caught.value).count(str(status)) == 1
