"""Keeping PyTorch's compiler and tracers out of functions that compute in NumPy."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _is_recording() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()))  # type: ignore[attr-defined, no-untyped-call]


def untraced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function a graph break under torch.compile, and an error under a tracer."""
    opaque: Callable[_Parameters, _Result] | None = None

    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _is_recording():  # the graph would allocate the result, and never fill it
            raise RuntimeError(
                f"{function.__qualname__} computes outside PyTorch, so torch.jit.trace, torch.export and make_fx "
                "cannot record it; call it eagerly or under torch.compile"
            )
        return function(*args, **kwargs)

    @wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal opaque
        # The compiler would rewrite NumPy arithmetic as its own. It is slow to import, and idle until it is.
        if opaque is None and "torch._dynamo" in sys.modules:
            opaque = torch.compiler.disable(checked)
        return (opaque or checked)(*args, **kwargs)

    return guarded
