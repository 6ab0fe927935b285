"""Experts give the bits of vllm-ascend's calls, which are written out here for each method."""

import copy

import pytest
import torch
from support.deployed import (
    E8M0,
    FP4,
    FP8,
    compressed_group,
    min_max,
    quantize_folder,
    save_compressed,
    save_msmodelslim,
)
from support.study import save_model, tiny, tiny_moe

import quantemu
import quantemu.torch as npu
from quantemu.study import StudyError, load_checkpoint, run_study, swap_layers
from quantemu.torch import vllm_ascend

pytestmark = pytest.mark.filterwarnings("error::quantemu.QuantemuWarning")

KINDS = {"w8a8": "W8A8_DYNAMIC", "w4a8": "W4A8_DYNAMIC", "fp8": "WFP8AFP8_DYNAMIC"}
KINDS |= {"mxfp8": "W8A8_MXFP8", "w4a8-mx": "W4A8_MXFP", "mxfp4": "W4A4_MXFP4"}
EXPERTS = "model.layers.0.mlp.experts"
TOKENS = torch.arange(2, 14)[None]


def chip_for(scheme):
    return quantemu.soc("950" if "FP" in KINDS[scheme] else "A2")


def routed(dtype, hidden=64):
    """Tokens, and a routing that leaves expert 1 idle."""
    torch.manual_seed(1)
    ids = torch.tensor([0, 2, 3])[torch.rand(9, 3).argsort()[:, :2]]
    return (torch.randn(9, hidden) * torch.randn(hidden).exp()).to(dtype), ids, torch.rand(9, 2)


def loaded(kind, stacked):
    """Return a stacked weight, its scale and its correction, as they are after loading."""
    weight, scale = (torch.stack(parts) for parts in zip(*(min_max(kind, w).values() for w in stacked), strict=True))
    if "MX" in kind:
        if kind == "W4A8_MXFP":
            weight = npu.npu_format_cast(weight, 29, customize_dtype=FP8, input_dtype=FP4)
        return weight.mT, scale.unflatten(2, (-1, 2)).transpose(1, 2), None
    weight = weight.mT.contiguous()
    if kind == "W4A8_DYNAMIC":
        packed = npu.npu_format_cast(weight[..., 0::2] & 15 | weight[..., 1::2] << 4, 29).view(torch.int32)
        return packed, scale.mT.contiguous().view(torch.int32).long(), [8 * (weight.float() * scale.mT).sum(1)]
    return npu.npu_format_cast(weight, 29) if kind == "W8A8_DYNAMIC" else weight, scale[..., 0], None


def deployed_experts(kind, module, x, ids, weights):
    (w13, scale13, assist), (w2, scale2, bias) = loaded(kind, module.gate_up_proj), loaded(kind, module.down_proj)
    mode = {"W8A8_DYNAMIC": 1, "W4A8_DYNAMIC": 1, "W8A8_MXFP8": 3, "W4A8_MXFP": 3}.get(kind, -1)
    counting = {"expert_num": 4, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, places, counts, scale = npu.npu_moe_init_routing_v2(
        x, ids.int(), active_num=ids.numel(), active_expert_range=[0, 4], quant_mode=mode, **counting
    )
    ends, down = counts.cumsum(0), {"scale": [scale2], "bias": bias, "output_dtype": x.dtype}
    grouping = {"split_item": 2, "group_type": 0}
    mx = {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}
    fused = npu.npu_grouped_matmul_swiglu_quant_v2
    if kind == "W8A8_DYNAMIC":
        h, scale, _ = vllm_ascend.grouped_matmul_swiglu_quant_weight_nz(rows, w13, scale13, scale, ends)
        down["scale"] = [scale2.bfloat16() if x.dtype is torch.bfloat16 else scale2]
    elif kind == "W4A8_DYNAMIC":
        h, scale = vllm_ascend.grouped_matmul_swiglu_quant_v2(
            rows, [w13], [scale13[:, 0]], scale, counts, weight_assist_matrix=assist, group_list_type=1
        )
        down["output_dtype"] = torch.bfloat16
    elif kind == "WFP8AFP8_DYNAMIC":
        rows, scale = npu.npu_dynamic_quant(rows, dst_type=FP8)
        h, scale = fused(rows, [w13], [scale13], scale, ends, quant_dtype=FP8, dequant_dtype=torch.float32)
        down["output_dtype"] = torch.bfloat16
    elif kind == "W4A8_MXFP":
        labels = {"per_token_scale_dtype": E8M0, "weight_dtype": FP4}
        (sums,) = npu.npu_grouped_matmul(
            [rows], [w13], antiquant_scale=[scale13], per_token_scale=[scale.unflatten(1, (-1, 2))], group_list=ends,
            output_dtype=torch.bfloat16, **labels, **grouping,
        )  # fmt: skip
        h, scale, _ = vllm_ascend.npu_swiglu_group_quant(sums, None, None, FP8, quant_mode=2)
        down |= labels | {"scale": None, "antiquant_scale": [scale2]}
    else:
        labels = {"x_dtype": FP4, "weight_dtype": FP4} if kind == "W4A4_MXFP4" else {}
        rows, scale = npu.npu_dynamic_mx_quant(rows) if labels else (rows, scale.unflatten(1, (-1, 2)))
        mx |= labels | {"quant_dtype": FP4 if labels else FP8, "dequant_dtype": torch.float32}
        h, scale = fused(rows, [w13], [scale13], scale, ends, **mx)
        down |= labels | {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0}
    down |= grouping | {"per_token_scale": [scale], "group_list": counts, "group_list_type": 1}
    (y,) = npu.npu_grouped_matmul([h], [w2], **down)
    return npu.npu_moe_token_unpermute(y, places, probs=weights.to(x.dtype)).to(x.dtype)


def relative_error(y, exact):
    return float((y.float() - exact.float()).norm() / exact.float().norm())


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", list(KINDS))
def test_a_scheme_and_its_checkpoint_make_the_deployed_calls(scheme, dtype, tmp_path):
    model, inputs = tiny_moe(dtype=dtype), routed(dtype)
    experts, original = model.get_submodule(EXPERTS), save_model(model, tmp_path / "float")
    tensors, description = quantize_folder(original, lambda layer: KINDS[scheme] if "experts" in layer else None)
    for key in [key for key in tensors if description[key] == "W4A8_DYNAMIC" and key.endswith(".weight")]:
        codes, parts = tensors[key], 16 if "down" in key else 1
        # Quarters of the sum, so that no order of adding changes it.
        whole = 8 * (codes.T.contiguous().float() * tensors[f"{key}_scale"].T).sum(0)
        tensors[key.replace(".weight", ".scale_bias")] = whole[:, None] * (torch.arange(parts) < 4) / min(parts, 4)
        tensors[key] = codes[0::2] & 15 | codes[1::2] << 4
    with chip_for(scheme):
        expected = deployed_experts(KINDS[scheme], experts, *inputs)
        assert relative_error(expected, experts(*inputs)) < 0.45
        stored = load_checkpoint(save_msmodelslim(original, tmp_path / "c", tensors, description))
        with swap_layers(model, f"experts={scheme}") as swap:
            assert torch.equal(experts(*inputs), expected)
            assert torch.equal(copy.deepcopy(experts)(*inputs), expected)
    assert torch.equal(stored.get_submodule(EXPERTS)(*inputs), expected)
    assert torch.equal(copy.deepcopy(stored).get_submodule(EXPERTS)(*inputs), expected)
    assert [(layer.status, bool(layer.method)) for layer in swap.layers[-2:]] == [("emulated", True), ("router", False)]


@torch.no_grad()
def test_compressed_tensors_int4_experts(tmp_path):
    model, inputs = tiny_moe(), routed(torch.bfloat16)
    original = save_model(model, tmp_path / "float")
    tensors, _ = quantize_folder(original, lambda layer: "W4A8_DYNAMIC" if "experts" in layer else "W8A8_DYNAMIC")
    groups = compressed_group(), compressed_group([r"re:.*experts\.\d+.*"], bits=4)
    with quantemu.soc("A2"):
        stored = load_checkpoint(save_compressed(original, tmp_path / "c", tensors, *groups))
        expected = deployed_experts("W4A8_DYNAMIC", model.get_submodule(EXPERTS), *inputs)
    assert torch.equal(stored.get_submodule(EXPERTS)(*inputs), expected)


def test_experts_take_only_biases_of_zero(tmp_path):
    original, key = save_model(tiny_moe(), tmp_path / "float"), f"{EXPERTS}.1.up_proj.bias"
    tensors, description = quantize_folder(original, lambda layer: "W8A8_DYNAMIC")
    plain, zero, one = (
        save_msmodelslim(original, tmp_path / str(at), tensors | bias, description)
        for at, bias in enumerate([{}, {key: torch.zeros(64)}, {key: torch.ones(64)}])
    )
    tokens = torch.arange(9)[None]
    assert torch.equal(*(load_checkpoint(folder, soc="A2")(tokens).logits for folder in (plain, zero)))
    with pytest.raises(StudyError, match=f"biases in {EXPERTS}"):
        load_checkpoint(one, soc="A2")


def test_a_checkpoints_experts_must_share_a_type(tmp_path):
    original = save_model(tiny_moe(), tmp_path / "float")
    quantized = quantize_folder(original, lambda layer: None if "experts.2.up" in layer else "W8A8_DYNAMIC")
    with pytest.raises(StudyError, match=f"all of {EXPERTS} must have one type"):
        load_checkpoint(save_msmodelslim(original, tmp_path / "c", *quantized), soc="A2")


@torch.no_grad()
@pytest.mark.parametrize(
    ("scheme", "soc", "sizes", "note", "most_error"),
    [
        *((name, "A2", {"hidden_size": 40, "moe_intermediate_size": 24}, "padded", 0.3) for name in ("w8a8", "w4a8")),
        ("w4a8-mx", "950", {"hidden_size": 40, "moe_intermediate_size": 24}, "padded", 0.3),
        ("w8a8", "950", {}, "vllm-ascend cannot run W8A8_DYNAMIC experts on Ascend950", 0.05),
        ("w8a8", "A2", {"hidden_act": "gelu"}, "a step of its own, as it is not SwiGLU", 0.05),
        ("w4a8", "A2", {"hidden_act": "gelu"}, "a step of its own, as it is not SwiGLU", 0.3),
        ("mxfp4", "950", {"hidden_act": "gelu"}, "a step of its own, as it is not SwiGLU", 0.45),
        ("w8a8", "A2", {"moe_intermediate_size": 5184}, "the fused operator refuses these sizes", 0.05),
        ("hif8", "950", {}, "each expert runs as linear layers", 0.15),
    ],
)
def test_experts_that_the_deployed_calls_do_not_fit_say_so(scheme, soc, sizes, note, most_error):
    model = tiny_moe(dtype=torch.float32, **sizes)
    experts, inputs = model.get_submodule(EXPERTS), routed(torch.float32, model.config.hidden_size)
    exact = experts(*inputs)
    with swap_layers(model, scheme, soc=soc, include="experts") as swap, swap.measure() as meter:
        error = relative_error(experts(*inputs), exact)
    layer = meter.layers()[-2]
    assert 0 < error < most_error
    assert 10 ** (-layer.sqnr_db / 20) == pytest.approx(error, rel=1e-3)
    assert note in layer.note
    assert bool(layer.method) == (note == "padded" or soc == "A2")


@torch.no_grad()
@pytest.mark.parametrize("scheme", ["w8a8", "w4a8-mx"])
def test_a_shared_expert_is_fused_as_deployed(scheme):
    model, (x, _, _) = tiny_moe("qwen2_moe", shared_expert_intermediate_size=128), routed(torch.bfloat16)
    shared = model.model.layers[0].mlp.shared_expert
    joined = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])
    with chip_for(scheme):
        (w13, scale13, _), (w2, scale2, _) = (loaded(KINDS[scheme], [w]) for w in (joined, shared.down_proj.weight))
        w13, w2 = (npu.npu_format_cast(w, 2)[0] if scheme == "w8a8" else w for w in (w13, w2))
        if scheme == "w8a8":
            codes, scale = npu.npu_dynamic_quant(x)
            sums = npu.npu_quant_matmul(codes, w13, scale13[0].bfloat16(), output_dtype=torch.int32)
            h, scale = vllm_ascend.npu_dequant_swiglu_quant(
                sums, weight_scale=scale13[0], activation_scale=scale, quant_mode=1, swiglu_mode=1
            )
            expected = npu.npu_quant_matmul(h, w2, scale2[0].bfloat16(), pertoken_scale=scale, output_dtype=x.dtype)
        else:

            def linear(codes, scale, weight):
                packed, exponents = min_max("W4A8_MXFP", weight).values()
                return npu.npu_quant_matmul(
                    codes, npu.npu_format_cast(packed, 29, customize_dtype=FP8, input_dtype=FP4).T,
                    exponents.unflatten(1, (-1, 2)).transpose(0, 1), pertoken_scale=scale, output_dtype=x.dtype,
                    scale_dtype=E8M0, pertoken_scale_dtype=E8M0, x2_dtype=FP4, group_sizes=[0, 0, 32],
                )  # fmt: skip

            sums = linear(*npu.npu_dynamic_mx_quant(x, dst_type=FP8), joined)
            h, scale, _ = vllm_ascend.npu_swiglu_group_quant(sums, None, None, FP8, quant_mode=2)
            expected = linear(h, scale, shared.down_proj.weight)
        with swap_layers(model, scheme) as swap, swap.measure() as meter:
            assert torch.equal(shared(x), expected)
    assert [layer.status for layer in meter.layers() if "shared" in layer.name] == ["fused"] * 3 + ["router"]


def test_a_study_of_a_mixture_runs_what_can_be_deployed_and_ranks_the_experts_as_one(tmp_path, text_file):
    folder = save_model(tiny("mixtral", num_local_experts=4), tmp_path)
    arguments = {"model": folder, "text": text_file, "max_tokens": 8, "progress": False}
    rows = run_study(**arguments, soc=["A2", "950"]).rows
    assert [row.label for row in rows[:2]] == ["w8a8 on Ascend910B", "fp8 on Ascend950"]
    assert [(row.deployable, row.emulated_share) for row in rows] == [(True, 1)] * 5
    (row,) = run_study(**arguments, schemes="w8a8+experts=w4a8", sensitivity=True, keep=0.87).rows
    assert (row.method, row.deployable) == ("W8A8_DYNAMIC, W4A8_DYNAMIC", True)
    assert row.sensitivity.exclude == [f"model.layers.0.block_sparse_moe.{part}" for part in ("experts.*", "gate")] + [
        "lm_head"
    ]
