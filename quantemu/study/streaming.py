"""Running a model that is never in memory whole: a block's weights are read as it starts, and dropped as it ends."""

import ctypes
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from quantemu.study.errors import StudyError
from quantemu.study.models import StoredModel, placeholder

# glibc keeps a block's freed memory, in pieces too ragged to use again. Left alone, that adds up with depth.
_return_free_memory = getattr(ctypes.pythonapi, "malloc_trim", lambda spare: 0)


class _Decoded(Exception):
    """Stops a forward pass before the output head, and carries the decoder's output."""


def load_weights(stored: StoredModel, model: nn.Module, names: Collection[str]) -> None:
    """Read some of a skeleton's parameters and buffers. Tied ones stay one."""
    loaded: dict[tuple[int, int], Tensor] = {}
    tables = [(name, *_table_of(model, name)) for name in names]
    olds = [table[leaf] for _, table, leaf in tables]
    for (name, table, leaf), old in zip(tables, olds, strict=True):
        key = id(stored.origins[name]), id(old)
        if key not in loaded:
            tensor = stored.parameter(name, old)
            loaded[key] = nn.Parameter(tensor, requires_grad=False) if isinstance(old, nn.Parameter) else tensor
        table[leaf] = loaded[key]


def _table_of(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    return module._parameters if leaf in module._parameters else module._buffers, leaf


def _blocks(module: nn.Module, head: nn.Module | None, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the members of the outermost lists of layers, and the embeddings and head beside them."""
    for name, child in module.named_children():
        is_member = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_member or child is head or (isinstance(child, nn.Embedding) and child.num_embeddings > 1 << 14):
            yield f"{prefix}{name}", child
        else:
            yield from _blocks(child, head, f"{prefix}{name}.")


class StreamedModel:
    """A skeleton that gets its weights from its files as it runs. It serves one thread."""

    def __init__(
        self, stored: StoredModel, model: Any, release: Callable[[nn.Module], None] = lambda block: None
    ) -> None:
        self._stored, self._model, self._release = stored, model, release
        self._decoder = model.get_decoder()
        if self._decoder is model or not hasattr(self._decoder, "config"):
            self._decoder = model.base_model
        self._streamed: dict[nn.Module, list[str]] = {}
        resident = set(model.state_dict()) & set(stored.origins)
        for path, block in _blocks(model, model.get_output_embeddings()):
            self._streamed[block] = [name for name, _ in block.named_parameters(path, remove_duplicate=False)]
            resident -= set(self._streamed[block])
            block.register_forward_pre_hook(self._load)
            block.register_forward_hook(self._drop)
        load_weights(stored, model, resident)

    def _load(self, block: nn.Module, _: object) -> None:
        load_weights(self._stored, self._model, self._streamed[block])

    def _drop(self, block: nn.Module, *_: object) -> None:
        self._release(block)
        for name in self._streamed[block]:
            table, leaf = _table_of(self._model, name)
            table[leaf] = placeholder(table[leaf].shape)
        _return_free_memory(ctypes.c_size_t(0))

    def decode(self, tokens: Tensor) -> Any:
        """Run windows of equal length through every block, and return the decoder's output."""

        def stop(_: nn.Module, __: object, output: Any) -> None:
            raise _Decoded(type(output)(last_hidden_state=output.last_hidden_state))

        with self._decoder.register_forward_hook(stop):
            try:
                self._model(input_ids=tokens, use_cache=False)
            except _Decoded as decoded:
                return decoded.args[0]
        raise StudyError(f"{type(self._model).__name__} cannot be studied: its decoder was not found")

    def logits(self, decoded: Any, hidden: Tensor) -> Tensor:
        """Return the logits for some rows of the decoder's output. Those for all of it could take gigabytes.

        The model's own forward makes them, as many scale or cap what their head gives.
        """
        vars(self._decoder)["forward"] = lambda *_, **__: type(decoded)(last_hidden_state=hidden[None])
        try:
            logits: Tensor = self._model(
                input_ids=torch.zeros(1, len(hidden), dtype=torch.long), use_cache=False
            ).logits
        finally:
            del self._decoder.forward
        return logits[0]
