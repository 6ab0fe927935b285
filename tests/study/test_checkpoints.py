import json
from pathlib import Path

import pytest
import torch
from support.deployed import compressed_group, deployed_linear, quantize_folder, save_compressed, save_msmodelslim
from support.study import save_model, tiny

import quantemu
import quantemu.torch as npu
from quantemu.study import StudyError, load_checkpoint, run_study

Q = "model.layers.0.self_attn.q_proj"
KINDS = [
    "W8A8",
    "W8A8_DYNAMIC",
    "W8A8_MIX",
    "W4A4_DYNAMIC",
    "WFP8AFP8_DYNAMIC",
    "W8A8_MXFP8",
    "W4A4_MXFP4",
    "W4A8_MXFP",
]
TOKENS = torch.arange(2, 14)[None]
REAL = Path(__file__).parents[3] / "shared" / "checkpoints"  # written by the tools themselves; not part of the clone


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {
        dtype: save_model(tiny("qwen3", dtype, attention_bias=True, head_dim=32), tmp_path_factory.mktemp("qwen3"))
        for dtype in (torch.bfloat16, torch.float16)
    }


@pytest.fixture
def original(originals):
    return originals[torch.bfloat16]


def of_layer(tensors, layer):
    return {key.removeprefix(f"{layer}."): tensor for key, tensor in tensors.items() if key.startswith(f"{layer}.")}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_makes_the_deployed_calls(originals, tmp_path, kind, dtype):
    tensors, description = quantize_folder(originals[dtype], lambda layer: kind)
    folder = save_msmodelslim(originals[dtype], tmp_path / "c", tensors, description, sharded=dtype is torch.float16)
    x = torch.randn(9, 64, dtype=dtype)
    with quantemu.soc("950" if "FP" in kind else "A2"):
        expected = deployed_linear(kind, of_layer(tensors, Q), x, tensors[f"{Q}.bias"])
        model = load_checkpoint(folder)
    assert torch.equal(model.get_submodule(Q)(x), expected)
    assert not [key for key in model.state_dict() if "_proj" in key]


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compressed_tensors_with_static_and_dynamic_groups(originals, tmp_path, dtype):
    tensors, _ = quantize_folder(originals[dtype], lambda layer: "W8A8_DYNAMIC")
    tensors = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    input_scale = torch.tensor([0.03], dtype=dtype)
    tensors |= {
        key.replace("weight_s", "input_s"): input_scale.clone() for key in tensors if "attn" in key and "_s" in key
    }
    groups = compressed_group(), compressed_group(["re:.*self_attn.*"], strategy="tensor")
    x, up = torch.randn(9, 64, dtype=dtype), "model.layers.0.mlp.up_proj"
    with quantemu.soc("A2"):
        model = load_checkpoint(save_compressed(originals[dtype], tmp_path / "c", tensors, *groups))
        assert torch.equal(model.get_submodule(up)(x), deployed_linear("W8A8_DYNAMIC", of_layer(tensors, up), x, None))
        codes = npu.npu_quantize(x, 1 / input_scale.repeat(64), torch.zeros(64, dtype=dtype), torch.qint8, -1, False)
        weight, bias = tensors[f"{Q}.weight"].T, tensors[f"{Q}.bias"]
        scale = input_scale * tensors[f"{Q}.weight_scale"][:, 0]
        if dtype is torch.bfloat16:
            expected = npu.npu_quant_matmul(codes, weight, scale, bias=bias, output_dtype=dtype)
        else:
            expected = npu.npu_quant_matmul(codes, weight, scale.float(), output_dtype=dtype) + bias
    assert torch.equal(model.get_submodule(Q)(x), expected)


def test_a_checkpoints_row_is_its_schemes_and_its_loaded_models(original, text_file, tmp_path):
    folder = save_msmodelslim(original, tmp_path / "c", *quantize_folder(original, lambda layer: "W4A4_MXFP4"))
    scheme, stored = run_study(original, text_file, "mxfp4", checkpoint=folder, max_tokens=12, progress=False).rows
    assert (stored.scheme, stored.method, stored.deployable) == (str(folder), "W4A4_MXFP4", True)
    assert (stored.windows, stored.emulated_share) == (scheme.windows, 1)
    model, tokens = load_checkpoint(folder), torch.tensor([[21, 9, 6, 28, 18, 22, 10, 4, 12, 28, 3, 19]])
    assert model(tokens, labels=tokens).loss.exp().item() == pytest.approx(stored.perplexity, rel=1e-5)
    assert model.generate(tokens, min_new_tokens=3, max_new_tokens=3).shape == (1, 15)


@torch.no_grad()
def test_smoothing_takes_every_float_tensor_from_the_checkpoint(original, tmp_path):
    tensors, description = quantize_folder(original, lambda layer: "W8A8_MIX" if "down" in layer else None)
    block, shift = "model.layers.0", torch.linspace(-1, 1, 64)
    plain = load_checkpoint(save_msmodelslim(original, tmp_path / "a", tensors, description), soc="A2")(TOKENS).logits
    tensors[f"{block}.post_attention_layernorm.bias"] = shift
    shifted = load_checkpoint(save_msmodelslim(original, tmp_path / "b", tensors, description), soc="A2")(TOKENS).logits
    for layer in ("gate_proj", "up_proj"):
        tensors[f"{block}.mlp.{layer}.bias"] = -tensors[f"{block}.mlp.{layer}.weight"].float() @ shift
    undone = load_checkpoint(save_msmodelslim(original, tmp_path / "c", tensors, description), soc="A2")(TOKENS).logits
    assert (undone - plain).abs().max() < 0.02 < 0.2 < (shifted - plain).abs().max()


@pytest.mark.parametrize(
    ("described", "stored", "message"),
    [
        ({"kv_cache_type": "C8"}, {}, r"a quantized KV cache \(kv_cache_type = C8\)"),
        ({"fa_quant_type": "FAQuant"}, {}, "quantized attention"),
        ({"optional": {"quarot": {"rotation_map": {}}}}, {}, "a rotation"),
        ({f"{Q}.weight": "W8A16"}, {}, "weight-only .*W8A16"),
        ({f"{Q}.weight": "W4A4_FLATQUANT_DYNAMIC"}, {}, "FlatQuant"),
        ({}, {"model.layers.1.enorm.weight": torch.ones(64)}, "the tensor model.layers.1"),
        ({f"{Q}.weight": "W4A8_DYNAMIC"}, {}, "only for experts"),
        ({f"{Q}.weight": "W4A4_DYNAMIC"}, {}, "must be from -8 to 7"),
        ({f"{Q}.weight": "WFP8AFP8_DYNAMIC"}, {}, "must be torch.float8_e4m3fn"),
        ({}, {f"{Q}.left_trans": torch.ones(8, 8)}, "the tensor .*left_trans"),
        ({}, {"model.embed_tokens.bias": torch.ones(33)}, "the tensor model.embed_tokens.bias"),
        ({f"{Q}.weight": "W4A8_DYNAMIC", "group_size": 256}, {}, "group_size = 256"),
        ({}, {"model.embed_tokens.weight": torch.ones(33, 64)}, "not made from this model.*embed_tokens"),
        ({}, {f"{Q}.weight_offset": torch.ones(64, 1)}, "asymmetric"),
        ({}, {f"{Q}.weight_scale": torch.ones(64, 2)}, "one scale for each output channel"),
        ({}, {f"{Q}.weight_scale": None}, "lacks the tensor"),
        ({}, {"model.norm.weight": None}, "would be random"),
        ({}, {"lm_head.weight": torch.ones(33, 64, dtype=torch.int8)}, "must be floats"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(original, text_file, tmp_path, described, stored, message):
    tensors, description = quantize_folder(original, lambda layer: "W8A8_DYNAMIC")
    tensors = {key: tensor for key, tensor in (tensors | stored).items() if tensor is not None}
    folder = save_msmodelslim(original, tmp_path / "c", tensors, description | described)
    with pytest.raises(StudyError, match=message):
        run_study(original, text_file, checkpoint=folder, soc=["A2", "950"], out=tmp_path / "out", progress=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("group", "more", "message"),
    [
        (compressed_group(), {"kv_cache_scheme": {"num_bits": 8}}, "a quantized KV cache"),
        (compressed_group(), {"transform_config": {"config_groups": {"R1": {}}}}, "a rotation"),
        (compressed_group(), {"quant_method": "gptq"}, "gptq"),
        (compressed_group(symmetric=False), {}, "asymmetric"),
        (compressed_group(bits=3), {}, "num_bits=3"),
        (compressed_group() | {"input_activations": None}, {}, "weight-only"),
        (compressed_group(["re:.*mlp.*"]), {}, "no group"),
    ],
)
def test_compressed_tensors_features_are_refused_by_name(original, tmp_path, group, more, message):
    tensors, _ = quantize_folder(original, lambda layer: "W8A8_DYNAMIC")
    with pytest.raises(StudyError, match=message):
        load_checkpoint(save_compressed(original, tmp_path / "c", tensors, group, **more), soc="A2")


def test_layers_for_speculative_decoding_are_not_run(original, tmp_path):
    tensors, description = quantize_folder(original, lambda layer: "W8A8_MXFP8")
    further = {f"model.layers.{at}.enorm.weight": torch.ones(64) for at in (1, 2)}
    folders = [
        save_msmodelslim(original, tmp_path / str(len(more)), tensors | more, description) for more in ({}, further)
    ]
    config = folders[1] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 2}))
    assert torch.equal(*(load_checkpoint(folder)(TOKENS).logits for folder in folders))


def test_packed_compressed_tensors_are_refused_by_name(original, tmp_path):
    tensors, _ = quantize_folder(original, lambda layer: "W8A8_DYNAMIC")
    tensors[f"{Q}.weight_packed"] = tensors.pop(f"{Q}.weight").view(torch.int32)
    with pytest.raises(StudyError, match="pack-quantized"):
        load_checkpoint(save_compressed(original, tmp_path / "c", tensors, compressed_group()), soc="A2")


def test_a_checkpoint_may_be_made_from_a_cast_of_the_model(original, text_file, tmp_path):
    wide = save_model(tiny("qwen3", torch.float32, attention_bias=True, head_dim=32), tmp_path / "float32")
    folder = save_msmodelslim(original, tmp_path / "c", *quantize_folder(original, lambda layer: "W8A8_MXFP8"))
    scheme, stored = run_study(wide, text_file, "mxfp8", checkpoint=folder, max_tokens=12, progress=False).rows
    assert stored.perplexity == pytest.approx(scheme.perplexity, rel=0.05)


def test_the_two_folders_cannot_be_mixed_up(original, gpt2_folder, text_file, tmp_path):
    folder = save_msmodelslim(original, tmp_path / "c", *quantize_folder(original, lambda layer: "W8A8_MXFP8"))
    for arguments, message in [
        ({"model": folder, "checkpoint": None}, "already quantized"),
        ({"checkpoint": original}, "is not quantized"),
        ({"model": gpt2_folder}, "was not made from this model"),
        ({"soc": "A2"}, "runs only on Ascend950"),
        ({"skip": "mlp"}, "apply to schemes"),
    ]:
        with pytest.raises(StudyError, match=message):
            run_study(**{"model": original, "text": text_file, "checkpoint": folder, "soc": "950"} | arguments)


@pytest.mark.slow
@pytest.mark.skipif(not REAL.is_dir(), reason="needs checkpoints written by msmodelslim and llm-compressor")
def test_the_real_tools_checkpoints():
    rows = {}
    for original in sorted(REAL.glob("*-float-*")):
        folders = [folder for folder in REAL.glob(f"{original.name.partition('-')[0]}-*") if folder != original]
        for folder in [folder for folder in folders if "-c8-" in folder.name]:
            folders.remove(folder)
            with pytest.raises(StudyError, match="KV cache"):
                load_checkpoint(folder, soc="A2")
        report = run_study(original, REAL / "calib.json", checkpoint=folders, soc=["A2", "950"], max_tokens=32)
        assert {row.scheme for row in report.rows} == set(map(str, folders))
        assert all(row.emulated_share > 0.85 and 0 < row.kl.value < 0.3 for row in report.rows)
        rows |= {(Path(row.scheme).name, row.soc): row.windows for row in report.rows}
    checkpoints = {"w8a8": "w8a8-dynamic", "fp8": "fp8-dynamic", "mxfp8": "w8a8-mxfp8", "mxfp4": "w4a4-mxfp4"}
    for row in run_study(REAL / "qwen3-float-bf16", REAL / "calib.json", checkpoints, soc="950", max_tokens=32).rows:
        assert row.windows == rows[f"qwen3-ms-{checkpoints[row.scheme]}", row.soc]
