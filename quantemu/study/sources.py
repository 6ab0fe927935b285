"""Loading a study's model and text."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from quantemu.cases.entries import with_home
from quantemu.cases.errors import CaseError, about
from quantemu.cases.text import read_text
from quantemu.study.errors import StudyError

TEXT_LIMIT = 64 << 20
DEFAULT_WINDOW = 512
_SPARE_TOKENS = 1024
Window = tuple[int, ...]


def locate(model: str | os.PathLike[str]) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = with_home(model)
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or path.is_absolute() or not isinstance(model, str) or model.startswith("."):
        raise StudyError(f"model must be a Hugging Face name or a folder, and {model} is not a folder")
    return model


def _from_pretrained(loader: Any, source: str, **arguments: Any) -> Any:
    try:
        return loader.from_pretrained(source, trust_remote_code=False, **arguments)
    except MemoryError:
        raise
    except Exception as error:  # each file format and each library below has errors of its own
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error) or "weights_only" in str(error):
            reason = "it needs code from its own files, which quantemu never runs"
        raise StudyError(f"cannot load {source}: {reason}") from error


def load_model(source: str) -> nn.Module:
    """Load a causal language model in float32, without running code from its files."""
    config = _from_pretrained(transformers.AutoConfig, source)
    if getattr(config, "quantization_config", None):
        raise StudyError(f"{source} is already quantized; a study starts from the float model")
    model, loading = _from_pretrained(
        transformers.AutoModelForCausalLM,
        source,
        dtype=torch.float32,
        weights_only=True,
        attn_implementation="eager",  # every model has it, and a config can't then name a kernel to download
        output_loading_info=True,
    )
    if missing := sorted(loading["missing_keys"]):
        raise StudyError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}, which would be random")
    if model._supports_sdpa:
        model.set_attn_implementation("sdpa")
    ready: nn.Module = model.eval().requires_grad_(False)
    return ready


def logits_of(model: nn.Module, window: Window) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=torch.tensor([window]), use_cache=False).logits[0]
    return logits


def check_model(model: Any, source: str, windows: list[Window]) -> None:
    """Refuse a model whose perplexity on these tokens would mean nothing."""
    vocabulary = len(model.get_input_embeddings().weight)
    if (highest := max(map(max, windows))) >= vocabulary:
        raise StudyError(f"the tokenizer of {source} gives token {highest}, but the model has only {vocabulary}")
    first, second = windows[0][:2]
    with torch.no_grad():
        one, other = (logits_of(model, (first, token))[0] for token in (second, (second + 1) % vocabulary))
    if not one.isfinite().any():
        raise StudyError(f"{source} gives NaN in float32")
    if not torch.allclose(one, other, rtol=1e-4, atol=1e-4):
        raise StudyError(f"{source} is not a causal language model: its predictions look at later tokens")


def model_digest(model: Any) -> str:
    """Hash what was loaded, so that it doesn't matter how the files are named, dated or sharded."""
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    digest = hashlib.sha256(json.dumps([type(model).__name__, config], default=str).encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()


def load_text(path: Path) -> str:
    try:
        with about(path):
            return read_text(path, TEXT_LIMIT)
    except CaseError as error:
        raise StudyError(str(error)) from None


def choose_window(model: Any, window: int | None) -> int:
    longest: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if window is None:
        return min(DEFAULT_WINDOW, longest or DEFAULT_WINDOW)
    if longest and window > longest:
        raise StudyError(f"window must be at most the model's {longest} positions, got {window}")
    return window


def _first_tokens(tokenizer: Any, text: str, count: int | None) -> list[int]:
    """Tokenize little more of the text than is wanted. Only tokens near a cut can differ from the whole text's."""
    length = len(text) if count is None else 8 * (count + _SPARE_TOKENS)
    while True:
        tokens: list[int] = tokenizer(text[:length], add_special_tokens=False, verbose=False)["input_ids"]
        if length >= len(text) or (count is not None and len(tokens) >= count + _SPARE_TOKENS):
            return tokens[:count]
        length *= 2


def cut_windows(source: str, text: str, window: int, max_tokens: int | None) -> list[Window]:
    """Cut a text into windows that don't overlap. Each starts with the begin token, if the tokenizer adds one."""
    tokenizer = _from_pretrained(transformers.AutoTokenizer, source)
    tokens = _first_tokens(tokenizer, text, max_tokens)
    start = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]
    step = window - len(start)
    windows = [(*start, *tokens[at : at + step]) for at in range(0, len(tokens), step)]
    windows = [found for found in windows if len(found) > 1]
    if not windows:
        raise StudyError(f"nothing to predict: the tokenizer of {source} finds {len(tokens)} tokens in the text")
    return windows
