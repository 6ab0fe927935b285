"""Tiny language models, saved as a user's folder would be."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

ALPHABET = "abcdefghijklmnopqrstuvwxyz .,\né"
TEXT = "the quick brown fox jumps over the lazy dog,\nand the café shuts at nine. " * 2
VOCABULARY = len(ALPHABET) + 2


def save_tokenizer(folder, alphabet=ALPHABET, begin=False):
    """One token for each character."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", *alphabet])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    if begin:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>").save_pretrained(folder)


def tiny_gpt2(seed=0, positions=1024):
    torch.manual_seed(seed)
    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=positions, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
    )
    model = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    return model


def tiny_llama():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
    )
    return LlamaForCausalLM(config).eval()


def save_model(model, folder, **tokenizer):
    model.save_pretrained(folder)
    save_tokenizer(folder, **tokenizer)
    return folder


def tiny(model_type, dtype=torch.bfloat16, **sizes):
    """Any architecture, with sizes that every operator takes and weights large enough to matter."""
    torch.manual_seed(0)
    usual = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    usual |= {
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **usual | sizes)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(dtype)


def tiny_moe(model_type="qwen3_moe", dtype=torch.bfloat16, **sizes):
    return tiny(model_type, dtype, **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64} | sizes)
