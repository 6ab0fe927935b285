"""Noticing, at little cost for each call, that a module's parameters may have changed.

PyTorch counts a tensor's in-place operations, but not writes through `.data` or NumPy. So a watched parameter becomes
a subclass that also counts each operation that writes to it or hands out an alias of it.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as unwatched
from torch.utils._pytree import tree_leaves

__all__ = ["ParameterWatch", "unwatched"]

_DESCRIPTIONS = (int, float, str, torch.Size, torch.dtype, torch.device, torch.layout)


class _CountsAliases:
    aliases = 0

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == Tensor.data.__get__:  # type: ignore[attr-defined]
            function = Tensor.detach  # unlike the usual alias, this one shares the count of in-place operations
        with unwatched():
            returned = function(*args, **(kwargs or {}))
            if returned is not None or getattr(function, "__name__", "") != "__get__":
                for tensor in tree_leaves((args, kwargs)):
                    if isinstance(tensor, _CountsAliases) and _may_alias(returned, tensor):
                        tensor.aliases += 1
        return returned


def _may_alias(returned: object, parameter: Any) -> bool:
    """Whether a result may give a way to the parameter's memory. None is what a write returns."""
    if isinstance(returned, Tensor):
        return bool(torch._C._is_alias_of(returned, parameter))  # type: ignore[attr-defined]
    if isinstance(returned, _DESCRIPTIONS):
        return False
    return not isinstance(returned, tuple | list) or any(_may_alias(part, parameter) for part in returned)


@cache
def _counting(kind: type) -> type:
    return type(kind.__name__, (_CountsAliases, kind), {})


class ParameterWatch:
    """Sees a parameter or buffer of a module replaced or written to."""

    def __init__(self, module: nn.Module) -> None:
        # A pruned layer's mask is a buffer.
        tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
        self._tables = tables
        # Holding these keeps a new tensor from taking an old one's identity.
        self._tensors = [tensor for table in tables for tensor in table.values()]
        for tensor in self._tensors:
            if isinstance(tensor, nn.Parameter) and not isinstance(tensor, _CountsAliases):
                tensor.__class__ = _counting(type(tensor))
        self._seen = self._state()

    def _state(self) -> list[object]:
        with unwatched():
            return [
                (id(t), getattr(t, "aliases", None), t.data_ptr(), 0 if t.is_inference() else t._version)
                for table in self._tables
                for t in table.values()
                if t is not None
            ]

    def changed(self) -> bool:
        return self._state() != self._seen

    def close(self) -> None:
        for tensor in self._tensors:
            if isinstance(tensor, _CountsAliases):
                vars(tensor).pop("aliases", None)
                tensor.__class__ = type(tensor).__bases__[1]
