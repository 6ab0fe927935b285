"""A whole language model with emulated layers, and in float32. It needs the study extra, and a download."""

from contextlib import nullcontext
from functools import cache, partial

import pytest
import torch

from .workloads import Work

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHIPS = {"w8a8": "Ascend910B", "mxfp8": "Ascend950", "mxfp4": "Ascend950"}
PROMPT = "The history of the printing press begins in the fifteenth century, when"
NEW_TOKENS = 32
PROMPT_TOKENS = 512


@cache
def _load():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt")


def _work(call, tokens, scheme):
    swap_layers = pytest.importorskip("quantemu.study").swap_layers
    context = partial(swap_layers, _load()[0], scheme, soc=CHIPS[scheme]) if scheme else nullcontext
    return Work(torch.no_grad()(call), tokens, context=context)


def generate(scheme=None):
    model, prompt = _load()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return _work(lambda: model.generate(**prompt, **lengths, do_sample=False), NEW_TOKENS, scheme)


def prefill(scheme=None):
    model, prompt = _load()
    ids = prompt["input_ids"].repeat(1, PROMPT_TOKENS)[:, :PROMPT_TOKENS]
    return _work(lambda: model(ids, use_cache=False, logits_to_keep=1), PROMPT_TOKENS, scheme)
