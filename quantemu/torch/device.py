"""The "npu" device. Its tensors are CPU tensors with a tag on their storage, so all of PyTorch runs on them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils import backend_registration as backends

from quantemu.torch import npu
from quantemu.torch.nz_tags import tag_of, tagged

_torch_to: Callable[..., torch.Tensor] = torch._C.TensorBase.to


def _is_npu(tensor: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and tag_of(tensor) is not None  # the compiler can't see a storage


def _names_npu(device: object) -> bool:
    return device.partition(":")[0] == "npu" if isinstance(device, str) else getattr(device, "type", None) == "npu"


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args and _names_npu(args[0]):
        moved = _torch_to(self, "cpu", *args[1:], **kwargs)
    elif _names_npu(kwargs.get("device")):
        moved = _torch_to(self, *args, **kwargs | {"device": "cpu"})
    else:
        return _torch_to(self, *args, **kwargs)
    if _is_npu(moved):
        return moved
    moved = moved.clone() if moved is self else moved
    return tagged(moved) if not torch.compiler.is_compiling() and torch._C._has_storage(moved) else moved


def _tensor_npu(self: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    return self.to("npu", **kwargs)


def _tensor_cpu(self: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    return _torch_to(self, "cpu", copy=_is_npu(self), **kwargs)


def _module_npu(self: torch.nn.Module, device: object = None) -> torch.nn.Module:
    moved: torch.nn.Module = self._apply(_tensor_npu)
    return moved


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: tagged(factory(*args, **kwargs | {"device": "cpu", "pin_memory": None}))


_ATTRIBUTES = (
    (torch, "npu", npu),  # in case a mock is there
    (torch.Tensor, "to", _to),
    (torch.Tensor, "_torch_to", _torch_to),  # torch.compile traces only the built-in methods that it finds on Tensor
    (torch.Tensor, "npu", _tensor_npu),
    (torch.Tensor, "cpu", _tensor_cpu),
    (torch.Tensor, "is_npu", property(_is_npu)),
    (torch.nn.Module, "npu", _module_npu),
)


@cache
def _claim_backend() -> None:
    """Name PyTorch's spare backend "npu". That lasts for the process, and from then on PyTorch needs torch.npu."""
    backends.rename_privateuse1_backend("npu")
    # torch.tensor and torch.distributed ask for these, which older releases of torch take only from C++.
    if hasattr(backends, "_DummyDeviceGuard"):
        torch._C._acc.register_python_privateuseone_hook(backends._DummyPrivateUse1Hook())
        torch._C._acc.register_python_privateuseone_device_guard(backends._DummyDeviceGuard())


@contextmanager
def npu_device() -> Iterator[None]:
    """Offer the device for a while. A real torch_npu that is already imported keeps its own."""
    with ExitStack() as undo:
        if not hasattr(torch.Tensor, "npu"):
            _claim_backend()
            if not hasattr(torch, "npu"):
                torch._register_device_module("npu", npu)
            for owner, name, value in _ATTRIBUTES:
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, value)
            # Every factory function gets its memory from one of these two.
            library = torch.library.Library("aten", "IMPL", "PrivateUse1")
            undo.callback(library._destroy)
            library.impl("empty.memory_format", _on_cpu(torch.empty))
            library.impl("empty_strided", _on_cpu(torch.empty_strided))
        yield
