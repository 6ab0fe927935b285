import contextvars

import numpy as np
import pytest
from support.stand_in import A2, A5, assert_same, fp4_bytes, gaussian, integers, nibbles, npu, refused, scales, torch

import quantemu


@pytest.fixture(autouse=True)
def _on_950():
    with quantemu.soc(A5):
        yield


@pytest.fixture
def x(rng):
    return gaussian(rng, (2, 6, 192), torch.bfloat16)


def assert_all_same(got, wanted):
    for tensor, array in zip(got, wanted, strict=True):
        assert_same(tensor, array)


@pytest.mark.parametrize(("chip", "codes"), [(A2, [127, 64]), (A5, [127, 63])])
def test_dynamic_quant_gives_each_chips_bits(chip, codes):
    with quantemu.soc(chip):
        y, scale = npu.npu_dynamic_quant(torch.tensor([[11, 5.5]], dtype=torch.float16))
    assert_same(y, torch.tensor([codes], dtype=torch.int8))
    assert scale.view(torch.int32).tolist() == [0x3DB162C6]


@pytest.mark.parametrize("name", ["dynamic_quant", "dynamic_quant_asymmetric"])
@pytest.mark.parametrize(
    ("dst_type", "dtype", "options"),
    [
        (None, "int8", {}),
        (torch.float8_e5m2, "e5m2", {}),
        (290, "hifloat8", {"dst_type_max": 224.0}),
        (1, "int8", {"quant_mode": "pertensor"}),
        (292, "e4m3", {"quant_mode": "perchannel"}),
    ],
)
def test_dynamic_quant_modes(x, name, dst_type, dtype, options):
    got = getattr(npu, f"npu_{name}")(x, dst_type=dst_type, **options)
    assert_all_same(got, getattr(quantemu, name)(npu.as_array(x), dtype, **options))


def test_dynamic_quant_smooths_by_group_and_packs_int4(rng, x):
    smooth, ends = scales(rng, (2, 192), x.dtype), torch.tensor([5, 12], dtype=torch.int32)
    y, scale = npu.npu_dynamic_quant(x, smooth_scales=smooth, group_index=ends, dst_type=torch.quint4x2)
    codes, wanted_scale = quantemu.dynamic_quant(
        npu.as_array(x), "int4", smooth_scales=npu.as_array(smooth), group_index=ends.numpy()
    )
    assert_all_same((y, scale), (nibbles(torch.from_numpy(codes.astype(np.int8))), wanted_scale))


def test_dynamic_quant_of_nothing_shows_no_stale_memory():
    y, scale = npu.npu_dynamic_quant(torch.zeros(3, 0, dtype=torch.float16))
    assert (y.shape, scale.tolist()) == ((3, 0), [0, 0, 0])


@pytest.mark.parametrize(
    ("dst_type", "dtype", "options"),
    [
        ({}, "e2m1", {}),
        ({"dst_type": 297}, "e1m2", {"round_mode": "floor", "axis": 1}),
        ({"dst_type": npu.float4_e2m1fn_x2}, "e2m1", {"scale_alg": 2, "dst_type_max": 7.0}),
        ({"dst_type": torch.float8_e5m2}, "e5m2", {"block_size": 64}),
        ({"dst_type": 24}, "e4m3", {"scale_alg": 1, "max_low_bound": 100.0, "axis": -2}),
    ],
)
def test_mx_quant_gives_bytes_for_fp4_and_for_scales(x, dst_type, dtype, options):
    codes, scale = quantemu.dynamic_mx_quant(npu.as_array(x), dtype, **options)
    wanted = fp4_bytes(codes) if dtype in ("e2m1", "e1m2") else codes
    assert_all_same(npu.npu_dynamic_mx_quant(x, **dst_type, **options), (wanted, scale.view(np.uint8)))


def test_block_quant(x):
    assert_all_same(npu.npu_dynamic_block_quant(x), quantemu.dynamic_block_quant(npu.as_array(x)))
    shared = {"min_scale": 20.0, "dst_type_max": 56.0}
    got = npu.npu_dynamic_block_quant(
        x, round_mode="round", dst_type=290, row_block_size=128, col_block_size=64, **shared
    )
    assert_all_same(got, quantemu.dynamic_block_quant(npu.as_array(x), "hifloat8", block=(128, 64), **shared))


@pytest.mark.parametrize(
    ("dtype", "held"), [(torch.qint8, torch.int8), (torch.quint8, torch.uint8), (14, torch.int32), (3, torch.int32)]
)
def test_quantize_divides_along_axis_1(rng, x, dtype, held):
    x = x.half()
    scale, zero_point = scales(rng, 6, x.dtype), integers(rng, 6, torch.int32, 10)
    steps = (x.float() / scale.float()[:, None] + zero_point[:, None]).round()
    wanted = steps.clamp(torch.iinfo(held).min, torch.iinfo(held).max).to(held)
    assert_same(npu.npu_quantize(x, scale, zero_point, dtype), wanted)


@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.int32])
@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_quantize_without_div_mode_multiplies_along_the_last_axis_and_packs_int4(rng, x, dtype, axis):
    scale = scales(rng, 192, x.dtype) * 500
    wanted = nibbles((x.float() * scale.float()).round().clamp(-8, 7))
    assert_same(npu.npu_quantize(x, scale, None, dtype, axis, div_mode=False), wanted)


def test_quantize_without_div_mode_keeps_a_negative_axis(rng, x):
    scale = scales(rng, 6, x.dtype) * 500
    wanted = (x.float() * scale.float()[:, None]).round().to(torch.int8)
    assert_same(npu.npu_quantize(x, scale, None, torch.int8, -2, div_mode=False), wanted)


def test_quantize_turns_float32_in_nz_into_int4_in_nz(rng):
    values = gaussian(rng, (2, 256, 64), spread=4)
    with quantemu.soc(A2):
        y = npu.npu_quantize(npu.npu_format_cast(values, 29), torch.ones(1), None, torch.quint4x2, -1, False)
    assert_same(y, nibbles(values.round().clamp(-8, 7)))
    assert npu.get_npu_format(y) == npu.Format.FRACTAL_NZ


def test_trans_quant_param():
    scale, offset = torch.tensor([0.3]), torch.tensor([-2.5, 0.0])
    assert_same(npu.npu_trans_quant_param(scale, offset), torch.tensor([0x7FC03E998000, 0x40003E998000]))
    assert_same(npu.npu_trans_quant_param(scale.expand(1, 2), None, 1), torch.tensor([[0x40003E99A000] * 2]))


def test_int4pack_keeps_the_low_bits_and_needs_no_chip(monkeypatch):
    monkeypatch.delenv("QUANTEMU_SOC", raising=False)
    weight = torch.tensor([[1, -2, 3, -4, 5, -6, 7, -8], [17, 14, 3, 12, 5, 10, 7, 1000]], dtype=torch.int32)
    without_a_chip = contextvars.Context()
    packed = without_a_chip.run(npu.npu_convert_weight_to_int4pack, weight, 4)
    assert_same(packed, torch.full((2, 1), 0x87A5C3E1 - 2**32, dtype=torch.int32))
    with pytest.raises(quantemu.SocNotChosenError):
        without_a_chip.run(npu.npu_dynamic_quant, weight.half())


def test_a_tensor_in_place_of_a_number_is_named(x):
    with pytest.raises(RuntimeError, match="argument 'scale_alg'"):
        npu.npu_dynamic_mx_quant(x, scale_alg=x)


HALVES = torch.ones(4, 64, dtype=torch.float16)
WEIGHT = torch.zeros(16, 16, dtype=torch.int32)


@pytest.mark.parametrize(
    ("chip", "call", "message", "status"),
    [
        (A2, lambda: npu.npu_dynamic_mx_quant(HALVES), "only on Ascend950", 361001),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES, axis=2), "axis", 161002),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES, block_size=0), "blocksize", 161002),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES[:, :33]), "multiple of 2", 161002),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES[0, 0]), "rank", 161002),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES, dst_type=torch.float4_e2m1fn_x2), "the constant", 161002),
        (A5, lambda: npu.npu_dynamic_mx_quant(HALVES, dst_type=45), "the constant", 161002),
        (A2, lambda: npu.npu_dynamic_quant(HALVES, dst_type=torch.int32), "must be torch.quint4x2", 161002),
        (A2, lambda: npu.npu_dynamic_quant_asymmetric(HALVES, dst_type=npu.int4), "must be torch.quint4x2", 161002),
        (A2, lambda: npu.npu_quantize(npu.npu_format_cast(HALVES, 29), HALVES[0], None, 16, -1, False), "ND", 161002),
        (A5, lambda: npu.npu_dynamic_quant(HALVES.float()), "x must", 161002),
        (A5, lambda: npu.npu_dynamic_quant(HALVES[0]), "rank", 161002),
        (A5, lambda: npu.npu_dynamic_quant(HALVES, quant_mode="perrow"), "perrow", 161002),
        (A5, lambda: npu.npu_dynamic_quant(HALVES[:, :12], dst_type=torch.quint4x2), "8", 161002),
        (A2, lambda: npu.npu_dynamic_quant(HALVES, dst_type=torch.float8_e4m3fn), "(?i)e4m3", 161002),
        (A5, lambda: npu.npu_dynamic_block_quant(HALVES, col_block_size=0), "colBlockSize", 161002),
        (A5, lambda: npu.npu_dynamic_block_quant(HALVES[0]), "rank", 161002),
        (A5, lambda: npu.npu_quantize(HALVES, HALVES[0], None, torch.quint4x2), "(?i)int4", 161002),
        (A5, lambda: npu.npu_trans_quant_param(torch.ones(2), round_mode=2), "roundMode", 161002),
        (A2, lambda: npu.npu_convert_weight_to_int4pack(WEIGHT[None]), "rank 2 on Ascend910B", 161002),
        (A2, lambda: npu.npu_convert_weight_to_int4pack(WEIGHT.float()), "got torch.float32", 161002),
        (A5, lambda: npu.npu_convert_weight_to_int4pack(WEIGHT.t()), r"contiguous.*\(1, 16\)", 161002),
        (A5, lambda: npu.npu_convert_weight_to_int4pack(WEIGHT.reshape(-1, 4)), "multiple of 8", 161002),
    ],
)
def test_refusals(chip, call, message, status):
    with quantemu.soc(chip), refused(message, status):
        call()
