"""Noticing, at little cost for each call, that a module's parameters may have changed.

PyTorch counts a tensor's in-place operations, but not writes through `.data` or NumPy. So a watched parameter becomes
a subclass that also counts each time that it hands out such an alias.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


class _CountsAliases:
    aliases = 0

    @property
    def data(self) -> Tensor:
        return self.detach()  # unlike the usual alias, this one shares the count of in-place operations

    @data.setter
    def data(self, value: Tensor) -> None:
        self.aliases += 1
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def detach(self) -> Tensor:
        self.aliases += 1
        return Tensor.detach(self)  # type: ignore[arg-type]

    def numpy(self, **arguments: Any) -> Any:
        self.aliases += 1
        return Tensor.numpy(self, **arguments)  # type: ignore[arg-type]


@cache
def _counting(kind: type) -> type:
    return type(kind.__name__, (_CountsAliases, kind), {})


class ParameterWatch:
    """Sees a parameter or buffer of a module replaced or written to."""

    def __init__(self, module: nn.Module) -> None:
        # A pruned layer's mask is a buffer.
        self._tables: list[Any] = [table for part in module.modules() for table in (part._parameters, part._buffers)]
        for table in self._tables:
            for name, tensor in table.items():
                if isinstance(tensor, nn.Parameter) and tensor.is_inference():
                    tensor = table[name] = _with_a_count(tensor)
                if isinstance(tensor, nn.Parameter) and not isinstance(tensor, _CountsAliases):
                    tensor.__class__ = _counting(type(tensor))
        # Holding these keeps a new tensor from taking an old one's identity.
        self._tensors = [tensor for table in self._tables for tensor in table.values()]
        self._seen = self._state()

    def _state(self) -> list[object]:
        return [
            (id(tensor), tensor.aliases, tensor._version)
            if isinstance(tensor, _CountsAliases)
            else (id(tensor), tensor.data_ptr(), tensor.is_inference() or tensor._version, None)
            for table in self._tables
            for tensor in table.values()
            if tensor is not None
        ]

    def changed(self) -> bool:
        return self._state() != self._seen

    def close(self) -> None:
        for tensor in self._tensors:
            if isinstance(tensor, _CountsAliases):
                vars(tensor).pop("aliases", None)
                tensor.__class__ = type(tensor).__bases__[1]


def _with_a_count(parameter: nn.Parameter) -> nn.Parameter:
    """Return a parameter on the same memory as one made under `inference_mode`, whose operations nothing counts."""
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=parameter.dtype)
        alias.set_(parameter.untyped_storage(), parameter.storage_offset(), parameter.shape, parameter.stride())
        return nn.Parameter(alias, parameter.requires_grad)
