"""How a refused call reaches the caller."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from quantemu.errors import AclnnError, Status
from quantemu.torch.tracing import untraced

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class NpuError(RuntimeError):
    """A call that torch_npu or the chip would refuse. `status` is the aclnn status code."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.message = message
        self.status = status

    def __str__(self) -> str:
        return f"{self.message} (error code is {self.status.value}, {self.status.name})"


def entry_point(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a public function report refusals as torch_npu does, and hide its body from torch.compile."""

    @untraced
    @wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except AclnnError as error:
            raise NpuError(f"{function.__name__}: {error.message}", error.status) from None

    return guarded


def missing_attribute(package: str, name: str, offered: Iterable[str]) -> AttributeError:
    """Return the error for a name that a stand-in lacks. Being an AttributeError, it keeps `hasattr` truthful."""
    return AttributeError(f"{package}.{name} is not emulated: quantemu's stand-in has {', '.join(offered)}")
