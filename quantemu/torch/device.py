"""The "npu" device. Its tensors are CPU tensors with a tag on their storage, so all of PyTorch runs on them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration as backends

from quantemu.torch import npu
from quantemu.torch.nz_tags import TAG, UNCAST, cloned, tag_of, tagged

_torch_to: Callable[..., torch.Tensor] = torch._C.TensorBase.to
_CPU = torch.device("cpu")
_ALIAS = torch.device("cpu:0")  # stands for "npu" where PyTorch doesn't know that name; no tensor reports it


def _is_npu(tensor: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and tag_of(tensor) is not None  # the compiler can't see a storage


def _names_npu(device: object) -> bool:
    name = str(device) if isinstance(device, (str, torch.device)) else ""
    return name.partition(":")[0] == "npu" or name == "cpu:0"


def _placed(tensor: torch.Tensor) -> torch.Tensor:
    takes_tag = not torch.compiler.is_compiling() and torch._C._has_storage(tensor) and tensor.is_cpu
    return tagged(tensor) if takes_tag and not _is_npu(tensor) else tensor


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    target = args[0] if args else kwargs.get("device")
    if isinstance(target, torch.Tensor):
        to_npu = _is_npu(target)
    elif to_npu := _names_npu(target):
        args, kwargs = ((_CPU, *args[1:]), kwargs) if args else (args, kwargs | {"device": _CPU})
    elif not isinstance(target, str):  # a dtype, or a torch.device, which may be the tensor's own
        to_npu = _is_npu(self)
    moved = _torch_to(self, *args, **kwargs)
    if moved is self and to_npu != _is_npu(self):
        moved = cloned(moved)
    return _placed(moved) if to_npu else moved


def _tensor_npu(self: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    return self.to("npu", **kwargs)


def _tensor_cpu(self: torch.Tensor, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
    return _to(self, "cpu", memory_format=memory_format)


def _record_stream(self: torch.Tensor, stream: Any) -> None:
    if not isinstance(stream, npu.Stream):
        torch._C.TensorBase.record_stream(self, stream)


def _module_npu(self: torch.nn.Module, device: object = None) -> torch.nn.Module:
    moved: torch.nn.Module = self._apply(_tensor_npu)
    return moved


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: tagged(factory(*args, **kwargs | {"device": "cpu", "pin_memory": None}))


def _load_onto_npu(storage: Any, location: str) -> Any:
    if not _names_npu(location):
        return None
    setattr(storage, TAG, UNCAST)
    return storage


_LOADER = (5, lambda storage: None, _load_onto_npu)  # for torch.load, ahead of PyTorch's own
_ATTRIBUTES = (
    (torch, "npu", npu),  # in case a mock is there
    (torch.Tensor, "to", _to),
    (torch.Tensor, "_torch_to", _torch_to),  # torch.compile traces only the built-in methods that it finds on Tensor
    (torch.Tensor, "npu", _tensor_npu),
    (torch.Tensor, "cpu", _tensor_cpu),
    (torch.Tensor, "record_stream", _record_stream),
    (torch.Tensor, "is_npu", property(_is_npu)),
    (torch.nn.Module, "npu", _module_npu),
)


@cache
def _claim_backend() -> bool:
    """Name PyTorch's spare backend "npu", unless that would do harm. It lasts for the process.

    A named backend displaces a GPU as the accelerator that autograd takes its streams from. It also needs hooks, for
    torch.distributed among others, which releases before 2.10 take only from C++.
    """
    is_spare = torch._C._get_privateuse1_backend_name() in ("privateuseone", "npu")
    if not (is_spare and hasattr(backends, "_DummyDeviceGuard")) or torch.accelerator.is_available():
        return False
    backends.rename_privateuse1_backend("npu")
    torch._C._acc.register_python_privateuseone_hook(backends._DummyPrivateUse1Hook())
    torch._C._acc.register_python_privateuseone_device_guard(backends._DummyDeviceGuard())
    return True


class _DeviceNames(TorchFunctionMode):
    """Takes "npu" out of the arguments of this thread's calls, where the backend is not ours."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_named = _names_npu(kwargs.get("device"))
        if func is torch.device:
            if _names_npu(args[0] if args else kwargs.get("type")) or is_named:
                return _ALIAS
        elif func is torch._C._nn._parse_to:  # for Module.to
            args = [_ALIAS if _names_npu(value) else value for value in args]
        result = func(*args, **(kwargs | {"device": _ALIAS} if is_named else kwargs))
        return _placed(result) if is_named and isinstance(result, torch.Tensor) else result


@contextmanager
def npu_device() -> Iterator[None]:
    """Offer the device for a while. A real torch_npu that is already imported keeps its own."""
    with ExitStack() as undo:
        if not hasattr(torch.Tensor, "npu"):
            if _claim_backend():
                if not hasattr(torch, "npu"):  # PyTorch needs it from now on
                    torch._register_device_module("npu", npu)
                # Every factory function gets its memory from one of these two.
                library = torch.library.Library("aten", "IMPL", "PrivateUse1")
                undo.callback(library._destroy)
                library.impl("empty.memory_format", _on_cpu(torch.empty))
                library.impl("empty_strided", _on_cpu(torch.empty_strided))
            else:
                undo.enter_context(_DeviceNames())
                sys.modules["torch.npu"] = npu
                undo.callback(sys.modules.pop, "torch.npu", None)
            for owner, name, value in _ATTRIBUTES:
                if name in vars(owner):
                    undo.callback(setattr, owner, name, vars(owner)[name])
                else:
                    undo.callback(delattr, owner, name)
                setattr(owner, name, value)
            torch.serialization.register_package(*_LOADER)
            undo.callback(torch.serialization._package_registry.remove, _LOADER)
        yield
