"""A whole model with W8A8 layers beside the same model in float32."""

from contextlib import nullcontext

import pytest

import quantemu

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
study = pytest.importorskip("quantemu.study")

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def model():
    before = torch.get_num_threads()
    torch.set_num_threads(quantemu.get_num_threads())
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    yield transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    torch.set_num_threads(before)


@pytest.mark.parametrize("soc", [None, "Ascend910B", "Ascend950"], ids=lambda soc: f"w8a8-{soc}" if soc else "float32")
@pytest.mark.parametrize("tokens", [1, 128, 512])
def test_smollm2_forward(benchmark, model, tokens, soc):
    benchmark.group = f"SmolLM2-135M, {tokens} tokens"
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def forward():
        return model(ids, use_cache=False).logits

    exact = forward().log_softmax(-1)
    with study.swap_layers(model, "w8a8", soc=soc) if soc else nullcontext():
        logits = benchmark.pedantic(forward, rounds=5 if tokens > 1 else 30, warmup_rounds=1)
    divergence = (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean()
    assert 0 < divergence < 2 if soc else abs(divergence) < 1e-6
