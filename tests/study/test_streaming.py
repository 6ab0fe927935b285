"""A model that is read a block at a time is the model that Transformers loads."""

import sys
import weakref

import pytest
import torch
from support.child_python import child_output
from support.study import save_model, tiny, tiny_moe
from transformers import AutoModelForCausalLM

from quantemu.study import StudyError, models, run_study
from quantemu.study.models import StoredModel
from quantemu.study.streaming import StreamedModel

TOKENS = torch.arange(2, 26).view(2, 12)
slow = pytest.mark.slow


def streamed_logits(folder):
    stored = StoredModel(str(folder))
    model = StreamedModel(stored, stored.skeleton())
    decoded = model.decode(TOKENS)
    return model.logits(decoded, decoded.last_hidden_state.flatten(0, 1)).unflatten(0, TOKENS.shape)


@torch.no_grad()
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("gemma2", {"final_logit_softcapping": 0.5, "head_dim": 32}),  # tied, scaled embeddings and capped logits
        ("mixtral", {}),  # renamed and stacked
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),  # its head calls the decoder, and not the base model
        *(pytest.param(name, {}, marks=slow) for name in ("falcon", "gpt_neox", "phi3", "cohere", "bloom", "mamba")),
        pytest.param("gptj", {"rotary_dim": 16}, marks=slow),
    ],
)
def test_the_logits_are_those_of_transformers(tmp_path, model_type, sizes):
    tiny(model_type, num_hidden_layers=2, **sizes).save_pretrained(tmp_path, max_shard_size="100KB")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(streamed_logits(tmp_path), expected)


@torch.no_grad()
@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights_without_the_base_models_prefix_read_in_pieces(tmp_path, zipped, monkeypatch):
    monkeypatch.setattr(models, "_LARGEST_PIECE", 30_000)
    model = tiny("gpt2", torch.float32)
    model.config.save_pretrained(tmp_path)
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(streamed_logits(tmp_path), model(TOKENS).logits)


@torch.no_grad()
def test_a_blocks_weights_go_when_it_ends(tmp_path):
    stored = StoredModel(str(save_model(tiny_moe(num_hidden_layers=3), tmp_path)))
    model, seen, alive = stored.skeleton(), [], []

    def watch(experts, _):
        seen.append(weakref.ref(experts.down_proj))
        alive.append(sum(weight() is not None for weight in seen))

    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(watch)
    StreamedModel(stored, model).decode(TOKENS)
    assert alive == [1, 1, 1]


def test_files_that_change_under_a_study_stop_it(tmp_path):
    stored = StoredModel(str(save_model(tiny("llama"), tmp_path)))
    tiny("llama", torch.float32).save_pretrained(tmp_path)
    with pytest.raises(StudyError, match="changed while it was in use"):
        stored.read("lm_head.weight")


def test_falcons_subclass_of_linear_is_emulated(tmp_path, text_file):
    report = run_study(save_model(tiny("falcon"), tmp_path), text_file, "fp8", max_tokens=8, progress=False)
    assert report.rows[0].emulated_share == 1


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_grows_by_under_half_a_byte_a_parameter(tmp_path, text_file):
    program = (
        "import re, sys; from quantemu.study import run_study; "
        "run_study(*sys.argv[1:], 'w8a8', soc='A2', max_tokens=16, progress=False); "
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    peaks, counts = [], []
    for depth in (2, 26):
        model = tiny("llama", hidden_size=512, intermediate_size=2048, num_hidden_layers=depth)
        counts.append(model.num_parameters())
        folder = save_model(model, tmp_path / str(depth))
        peaks.append(1024 * int(child_output(f"import sys; sys.argv[1:] = {[str(folder), str(text_file)]}; {program}")))
    assert peaks[1] - peaks[0] < 0.5 * (counts[1] - counts[0])
