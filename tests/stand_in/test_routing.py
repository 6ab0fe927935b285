"""The routing functions against their formulas in plain NumPy."""

import ml_dtypes
import numpy as np
import pytest
from support.stand_in import (
    A2,
    A5,
    assert_same,
    bytes_of,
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
from quantemu.jobs import Quantize, Rounding
from quantemu.ops import routing
from quantemu.reference.casts import quantize

TOKENS, WIDTH, K, EXPERTS = 11, 88, 3, 6
F32 = np.float32


@pytest.fixture(autouse=True)
def _on_950():
    with quantemu.soc(A5), np.errstate(all="ignore"):
        yield


@pytest.fixture
def ids(rng):
    return torch.from_numpy(rng.integers(0, EXPERTS, (TOKENS, K), np.int32))


def route(x, ids, **keywords):
    usual = {"expert_num": EXPERTS, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    return npu.npu_moe_init_routing_v2(x, ids, **usual | keywords)


def slots_by_expert(ids, experts=range(EXPERTS)):
    return [slot for expert in experts for slot, chosen in enumerate(ids.flatten().tolist()) if chosen == expert]


def sorted_rows(x, ids):
    return x[[slot // K for slot in slots_by_expert(ids)]].float().numpy()


def test_rows_are_sorted_stably_by_expert():
    x, ids = torch.tensor([[10.0], [20], [30]]), torch.tensor([[3, 0], [0, 1], [3, 0]], dtype=torch.int32)
    rows, row_idx, counts, row_scale = route(x, ids, expert_num=4, scale=x[:, 0] / 10)
    assert rows.flatten().tolist() == [10, 20, 30, 20, 10, 30]
    assert row_scale.tolist() == [1, 2, 3, 2, 1, 3]
    assert_same(row_idx, torch.tensor([4, 0, 1, 3, 5, 2], dtype=torch.int32))
    assert_same(counts, torch.tensor([3, 1, 0, 2]))
    assert route(x, ids, expert_num=4, row_idx_type=1)[1].tolist() == [1, 2, 5, 3, 0, 4]
    assert route(x, ids, expert_num=4, expert_tokens_num_type=0)[2].tolist() == [3, 4, 4, 6]
    assert route(x, ids, expert_num=4, expert_tokens_num_type=2)[2].tolist() == [[0, 3], [1, 1], [3, 2], [0, 0]]
    assert route(x, ids, expert_num=4, active_num=2)[0].tolist() == [[10], [20]]


@pytest.mark.parametrize("quant_mode", [-1, 1, 3])
@pytest.mark.parametrize("bounds", [[2, 5], [EXPERTS, EXPERTS + 2]])
def test_experts_outside_the_range_get_no_rows(rng, ids, quant_mode, bounds):
    x, slots = gaussian(rng, (TOKENS, WIDTH), torch.bfloat16), slots_by_expert(ids, range(*bounds))
    rows, row_idx, counts, _ = route(x, ids, expert_num=EXPERTS + 2, active_expert_range=bounds, quant_mode=quant_mode)
    every_row, every_idx, _, _ = route(x, ids, quant_mode=quant_mode)
    assert torch.equal(bytes_of(rows)[: len(slots)], bytes_of(every_row)[every_idx[slots]])
    assert not bytes_of(rows)[len(slots) :].any()
    assert row_idx.tolist() == [slots.index(slot) if slot in slots else -1 for slot in range(TOKENS * K)]
    assert counts.tolist() == [int((ids == expert).sum()) for expert in range(*bounds)]


def test_rows_that_are_mx_already_move_with_their_scales(rng, ids):
    codes, scale = npu.npu_dynamic_mx_quant(gaussian(rng, (TOKENS, WIDTH), torch.float16))
    rows, _, _, row_scale = route(codes, ids, scale=scale, x_dtype=npu.float4_e2m1fn_x2)
    tokens = [slot // K for slot in slots_by_expert(ids)]
    assert_same(rows, codes[tokens])
    assert_same(row_scale, scale[tokens])


def away(values):
    return np.trunc(values.astype(np.float64) + np.copysign(0.5, values))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("smooth_rows", [0, 1, EXPERTS])
@pytest.mark.parametrize("chip", [A2, A5])
def test_int8_rows(rng, ids, chip, smooth_rows, dtype):
    x, smooth = gaussian(rng, (TOKENS, WIDTH), dtype), scales(rng, (smooth_rows, WIDTH)) if smooth_rows else None
    x[0], x[1], x[1, :3] = 0, 0, torch.tensor([127, 2.5, -0.5])
    values = sorted_rows(x, ids)
    if smooth_rows:
        values = values * smooth.numpy()[np.sort(ids.numpy(), None) % smooth_rows]
    amax = np.abs(values).max(1, keepdims=True)
    scale, rounded = (amax / F32(127), np.rint) if chip == A2 else (amax * (F32(1) / F32(127)), away)
    with quantemu.soc(chip):
        rows, _, _, row_scale = route(x, ids, quant_mode=1, scale=smooth)
    assert_same(rows, np.nan_to_num(rounded(values / scale)).astype(np.int8))
    assert_same(row_scale, scale[:, 0])


def test_int4_and_hifloat8_rows(rng, ids):
    x = gaussian(rng, (TOKENS, WIDTH), torch.bfloat16)
    values, hifloat8 = sorted_rows(x, ids), Quantize(quantemu.DType.ACL_HIFLOAT8, Rounding.NEAREST_AWAY)
    amax = np.abs(values).max(1, keepdims=True)
    rows, _, _, row_scale = route(x, ids, quant_mode=13)
    assert_same(rows, nibbles(torch.from_numpy(away(values * (F32(7) / amax))), torch.uint8))
    assert_same(row_scale, amax[:, 0] * (F32(1) / F32(7)))
    assert_same(route(x, ids, quant_mode=6)[0], quantize(values, hifloat8))
    assert_same(route(x, ids, quant_mode=7, scale=torch.tensor([3.0]))[0], quantize(values * F32(3), hifloat8))
    rows, _, _, row_scale = route(x, ids, quant_mode=8)
    assert_same(rows, quantize(values / (amax / F32(32768)), hifloat8))
    assert_same(row_scale, amax[:, 0] / F32(32768))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("quant_mode", "element", "emax"),
    [(2, "float8_e5m2", 15), (3, "float8_e4m3fn", 8), (16, "float8_e5m2", 15), (17, "float8_e4m3fn", 8)],
)
def test_mxfp8_scales_round_up(rng, ids, quant_mode, element, emax, dtype):
    x = (gaussian(rng, (TOKENS, WIDTH)) * 2.0 ** integers(rng, (TOKENS, 1), limit=12)).to(dtype)
    x[:6, :32] = torch.tensor([0, 1.75, 1.7578125, 1.751, 2.0**-125, float("inf")])[:, None]
    values = np.pad(sorted_rows(x, ids), [(0, 0), (0, -WIDTH % 32)]).reshape(TOKENS * K, -1, 32)
    amax = np.maximum(np.abs(values).max(2).view(np.int32) >> 16, 0x38D2 if quant_mode > 3 else 0)
    exponent = amax >> 7
    scale = np.select([amax == 0, amax >= 0x7F80, exponent <= emax], [0, 255, 1], exponent - emax + (amax % 128 > 0x60))
    scaled = np.where(scale[..., None] == 255, 0, values * 2.0 ** (127 - scale[..., None]))
    largest = float(ml_dtypes.finfo(element).max)
    rows, _, _, row_scale = route(x, ids, quant_mode=quant_mode)
    assert_same(rows, scaled.clip(-largest, largest).reshape(TOKENS * K, -1)[:, :WIDTH].astype(element))
    assert_same(row_scale, np.pad(scale, [(0, 0), (0, 1)]).astype(np.uint8).view("float8_e8m0fnu"))


def test_mxfp4_rows_take_the_floor_rule(rng, ids):
    x = gaussian(rng, (TOKENS, WIDTH), torch.bfloat16)
    codes, scale = quantemu.dynamic_mx_quant(sorted_rows(x, ids), "e2m1")
    rows, _, _, row_scale = route(x, ids, quant_mode=9)
    assert_same(rows, fp4_bytes(codes))
    assert_same(row_scale, scale.view(np.uint8))


def test_no_tokens_give_counts_of_zero(ids):
    rows, row_idx, counts, _ = route(torch.ones(0, WIDTH).half(), ids[:0], quant_mode=1)
    assert (rows.shape, row_idx.shape, counts.tolist()) == ((0, WIDTH), (0,), [0] * EXPERTS)
    assert npu.npu_moe_token_unpermute(rows.half(), row_idx, torch.ones(0, K)).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("change", "message", "status"),
    [
        ({"quant_mode": 3}, "quantMode must be -1 or 1 on Ascend910B", 161002),
        ({"quant_mode": 0}, "not emulated", 361001),
        ({"drop_pad_mode": 1}, "not emulated", 361001),
        ({"quant_mode": 1, "x_dtype": npu.int4}, "quant_mode=13", 161002),
        ({"quant_mode": 1, "scale": torch.ones(2, WIDTH)}, "shape of scale", 161002),
        ({"scale": torch.ones(TOKENS + 1)}, "shape of scale", 161002),
        ({"expert_num": -1}, "activeExpertRange", 161002),
        ({"expert_num": 2**40}, "activeExpertRange", 161002),
        ({"active_expert_range": [0, EXPERTS + 1]}, "activeExpertRange", 161002),
        ({"ids": torch.zeros(TOKENS, K).long()}, "dtype of expertIdx", 161002),
        ({"ids": torch.zeros(2, K).int()}, "expertIdx must have shape", 161002),
        ({"x": torch.ones(WIDTH)}, "x must have rank 2", 161002),
    ],
)
def test_routing_refusals(ids, change, message, status):
    with quantemu.soc(A2), refused(message, status):
        route(**{"x": torch.ones(TOKENS, WIDTH), "ids": ids} | change)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("chip", [A2, A5])
def test_unpermute_rounds_each_product_and_sum_in_float32(rng, chip, dtype, monkeypatch):
    monkeypatch.setattr(routing, "_BLOCK_ELEMENTS", 4 * K * WIDTH)
    rows, probs = gaussian(rng, (TOKENS * K, WIDTH), dtype), gaussian(rng, (TOKENS, K), dtype)
    picks = torch.from_numpy(rng.permutation(TOKENS * K)).int()
    total = np.zeros((TOKENS, WIDTH), F32)
    for j in range(K):
        total = total + rows[picks[j::K]].float().numpy() * probs[:, j, None].float().numpy()
    with quantemu.soc(chip):
        assert_same(npu.npu_moe_token_unpermute(rows, picks, probs), torch.from_numpy(total).to(dtype))
        assert_same(npu.npu_moe_token_unpermute(rows, picks), rows[picks])


def test_each_chip_skips_its_own_terms():
    rows = torch.tensor([[-0.0], [float("inf")], [2.0]])

    def unpermute(chip, picks, probs):
        with quantemu.soc(chip):
            return str(npu.npu_moe_token_unpermute(rows, torch.tensor(picks).int(), torch.tensor([probs])).item())

    assert [unpermute(chip, [0, 0], [1.0, 1.0]) for chip in (A2, A5)] == ["-0.0", "0.0"]
    assert [unpermute(chip, [2, 1], [1.0, 0.0]) for chip in (A2, A5)] == ["2.0", "nan"]
    assert [unpermute(A2, [0, 3], [1.0, 1.0]), unpermute(A2, [3, 0], [1.0, 1.0])] == ["-0.0", "0.0"]
    assert unpermute(A5, [-1, 2], [1.0, 1.0]) == "2.0"
    for chip, outside in ((A2, -1), (A5, 3)):
        with refused(f"one of permutedTokens' 3 rows, got {outside}"):
            unpermute(chip, [0, outside], [1.0, 1.0])
