"""Keeping PyTorch's compiler and tracers out of functions that compute in NumPy."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def uncompiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Hide a function's body from torch.compile, which would rewrite NumPy arithmetic as its own."""
    opaque: Callable[_Parameters, _Result] | None = None

    @wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal opaque
        if opaque is None and "torch._dynamo" in sys.modules:  # it is slow to import, and idle until it is
            opaque = torch.compiler.disable(function)
        return (opaque or function)(*args, **kwargs)

    return guarded


def untraced(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function a graph break under torch.compile, and an error under a tracer."""

    @wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
        if torch._C._is_tracing() or (proxies and proxies.get_proxy_mode()):  # the graph would never fill the result
            raise RuntimeError(
                f"{function.__qualname__} computes outside PyTorch, so torch.jit.trace, torch.export and make_fx "
                "cannot record it; call it eagerly or under torch.compile"
            )
        return function(*args, **kwargs)

    return uncompiled(checked)
