"""vllm-ascend's own methods, unchanged, against float arithmetic on the same weights. tools/test-clients runs this.

They run on the chip that QUANTEMU_SOC names, which must be the one that vllm-ascend was built for.
"""

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec

import pytest
from support.stand_in import A2, A5, gaussian, integers, nibbles, refused, torch

from quantemu.chips import current_target

if find_spec("vllm_ascend") is None:
    pytest.skip("needs vllm-ascend: run tools/test-clients", allow_module_level=True)
methods = import_module("support.vllm_methods")

K, N = 256, 128
EXPERTS, HIDDEN, INNER = 4, 256, 128
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def only_on(*chips):
    if current_target().chip not in chips:
        pytest.skip(f"the method is for {' and '.join(chips)}")


def assert_near(got, wanted, error):
    assert got.shape == wanted.shape
    relative_error = float((got.double() - wanted).norm() / wanted.norm())
    assert relative_error < error


# Each of these returns a checkpoint's tensors for an (..., n, k) weight, and the values that they stand for.


def per_channel(rng, codes):
    spread = codes.float().std() * codes.shape[-1] ** 0.5
    scale = (torch.from_numpy(rng.uniform(0.5, 1.5, (*codes.shape[:-1], 1))) / spread).bfloat16().float()
    return {"weight": codes, "weight_scale": scale}, codes.double() * scale


def int8(rng, *shape):
    return per_channel(rng, integers(rng, shape))


def int4(rng, *shape):
    return per_channel(rng, integers(rng, shape, limit=8))


def int4_pairs(rng, *shape):
    tensors, values = int4(rng, *shape)
    parts = 16 if shape[-2:] == (HIDDEN, INNER) else 1
    correction = 8 * values.unflatten(-1, (parts, -1)).sum(-1)
    return tensors | {"weight": nibbles(tensors["weight"].mT, torch.int8).mT, "scale_bias": correction}, values


def fp8(rng, *shape):
    return per_channel(rng, gaussian(rng, shape, torch.float8_e4m3fn, 64))


def microscaled(rng, weight, values, usual):
    scale = (integers(rng, (*values.shape[:-1], values.shape[-1] // 32), torch.int32, 2) + usual + 127).byte()
    return {"weight": weight, "weight_scale": scale}, values * 2 ** (scale.double() - 127).repeat_interleave(32, -1)


def mxfp8(rng, *shape):
    codes = gaussian(rng, shape, torch.float8_e4m3fn, 64)
    return microscaled(rng, codes, codes.double(), -10)


def mxfp4(rng, *shape):
    codes = integers(rng, shape, torch.int64, 8) + 8
    return microscaled(rng, nibbles(codes, torch.uint8), E2M1_VALUES[codes].double(), -5)


def deepseek_blocks(rng, n, k):
    codes, scale = (
        gaussian(rng, (n, k), torch.float8_e4m3fn, 64),
        2.0 ** (integers(rng, (n // 128, k // 128), limit=2) - 10),
    )
    return {"weight": codes, "weight_scale": scale}, codes.double() * scale.kron(torch.ones(128, 128))


def deepseek_experts(rng, *shape):
    tensors, values = mxfp4(rng, *shape)
    return tensors | {"weight_scale": tensors["weight_scale"].view(torch.float8_e8m0fnu)}, values


def static_int8(rng, dtype, bias):
    tensors, values = int8(rng, N, K)
    step, offset = 2.0**-5, 3
    scale = step * tensors["weight_scale"].flatten()
    quant_bias = (bias / scale - offset * tensors["weight"].sum(1)).round()
    static = {"input_scale": torch.tensor(step), "input_offset": torch.tensor(offset), "quant_bias": quant_bias}
    return tensors | static | {"deq_scale": scale if dtype is torch.bfloat16 else scale.view(torch.int32)}, values


# The error allowed is about twice what quantizing Gaussian activations costs.
@DTYPES
@pytest.mark.parametrize(
    ("name", "kind", "chips", "weights", "error"),
    [
        ("W8A8_DYNAMIC", "linear", (A2, A5), int8, 0.015),
        ("W4A4_DYNAMIC", "linear", (A2, A5), int4, 0.2),
        ("W8A8FP8_DYNAMIC", "linear", (A5,), fp8, 0.05),
        ("W8A8_MXFP8", "linear", (A5,), mxfp8, 0.05),
        ("W4A4_MXFP4", "linear", (A5,), mxfp4, 0.2),
        ("W4A8_MXFP", "linear", (A5,), mxfp4, 0.05),
        ("fp8", "ds_linear", (A5,), deepseek_blocks, 0.05),
    ],
)
def test_dynamic_linear_methods(rng, name, kind, chips, weights, error, dtype):
    only_on(*chips)
    tensors, values = weights(rng, N, K)
    layer = methods.linear(name, tensors, N, K, dtype, kind, arguments=[(128, 128)] if name == "fp8" else ())
    x, bias = gaussian(rng, (9, K), dtype), gaussian(rng, N, dtype)
    if name == "W8A8_DYNAMIC" and dtype is torch.float16:  # the vendor takes no float16 scale either
        with refused("x2Scale"):
            layer(x)
        return
    assert_near(layer(x), x.double() @ values.T, error)
    if name == "W4A8_MXFP":  # vllm-ascend passes an [N] bias, where the vendor's check wants [1, N]
        with refused("bias"):
            layer(x, bias)
    else:
        assert_near(layer(x, bias), x.double() @ values.T + bias, error)


@DTYPES
@pytest.mark.parametrize(("name", "is_consumer"), [("W8A8", False), ("W8A8_MIX", True)])
def test_static_linear_methods(rng, name, is_consumer, dtype, monkeypatch):
    transfer = methods.vllm_stub.MagicMock(is_kv_consumer=True) if is_consumer else None
    monkeypatch.setattr(methods.vllm_stub.config, "kv_transfer_config", transfer)
    x, bias = gaussian(rng, (9, K), dtype), gaussian(rng, N, dtype)
    tensors, values = static_int8(rng, dtype, bias)
    assert_near(methods.linear(name, tensors, N, K, dtype)(x, bias), x.double() @ values.T + bias, 0.02)


def test_the_mixed_method_is_dynamic_away_from_a_kv_consumer(rng):
    x, bias = gaussian(rng, (9, K), torch.bfloat16, 100), gaussian(rng, N, torch.bfloat16)
    tensors, values = static_int8(rng, torch.bfloat16, bias)
    assert_near(methods.linear("W8A8_MIX", tensors, N, K)(x, bias), x.double() @ values.T + bias, 0.015)


def check_experts(rng, name, kind, weights, error, dtype=torch.bfloat16, tokens=9, options=None, limit=0.0):
    (first, up), (second, down) = weights(rng, EXPERTS, 2 * INNER, HIDDEN), weights(rng, EXPERTS, HIDDEN, INNER)
    tensors = {f"w13_{key}": t for key, t in first.items()} | {f"w2_{key}": t for key, t in second.items()}
    layer = methods.experts(name, tensors, EXPERTS, HIDDEN, INNER, dtype, kind, options, limit)
    x = gaussian(rng, (tokens, HIDDEN), dtype)
    shares, ids = gaussian(rng, (tokens, EXPERTS)).softmax(1).topk(2)

    gate, linear = torch.einsum("tjnk,tk->tjn", up[ids], x.double()).chunk(2, -1)
    if limit:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    wanted = torch.einsum("tjnk,tjk,tj->tn", down[ids], torch.nn.functional.silu(gate) * linear, shares.double())
    assert_near(layer(x, shares, ids), wanted, error)


@DTYPES
@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize(
    ("name", "kind", "chip", "weights", "error"),
    [
        ("W8A8_DYNAMIC", "moe", A2, int8, 0.035),
        ("W4A8_DYNAMIC", "moe", A2, int4_pairs, 0.035),
        ("W8A8FP8_DYNAMIC", "moe", A5, fp8, 0.08),
        ("W8A8_MXFP8", "moe", A5, mxfp8, 0.08),
        ("W4A4_MXFP4", "moe", A5, mxfp4, 0.35),
        ("W4A8_MXFP", "moe", A5, mxfp4, 0.08),
        ("fp8", "ds_w4a8_moe", A5, deepseek_experts, 0.08),
    ],
)
def test_expert_methods(rng, name, kind, chip, weights, error, dtype, tokens):
    only_on(chip)
    has_float16_scale = (name, dtype) == ("W8A8_DYNAMIC", torch.float16)  # which the vendor refuses too
    with refused("scale must be ACL_FLOAT") if has_float16_scale else nullcontext():
        check_experts(rng, name, kind, weights, error, dtype, tokens)


@pytest.mark.parametrize(("name", "weights"), [("W8A8_DYNAMIC", int8), ("W4A8_DYNAMIC", int4_pairs)])
@pytest.mark.parametrize(
    "setting",
    [
        {"limit": 0.5},
        {"options": {"ascend_fusion_config": {"fusion_ops_gmmswigluquant": False}}},
        {"options": {"eplb_config": {"dynamic_eplb": True}}},
    ],
    ids=["clamped", "unfused", "weight-lists"],
)
def test_other_ways_through_the_experts(rng, name, weights, setting, monkeypatch):
    only_on(A2)
    monkeypatch.setenv("DYNAMIC_EPLB", "true")
    check_experts(rng, name, "moe", weights, 0.035, **setting)


def test_int8_experts_on_950_pass_keywords_that_torch_npu_lacks(rng):
    only_on(A5)
    with pytest.raises(TypeError, match="swiglu_limit"):
        check_experts(rng, "W8A8_DYNAMIC", "moe", int8, 0.035)
