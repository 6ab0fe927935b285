"""From one annotated function come a torch_npu function, its `torch.ops` form and its fake kernel."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce, wraps
from operator import or_
from types import NoneType, UnionType
from typing import Any, ParamSpec, get_args, get_origin, overload

import torch

from quantemu.errors import AclnnError, Status
from quantemu.torch.calls import AclnnCall, Returned, Translation
from quantemu.torch.descriptors import NeedsDispatchError
from quantemu.torch.dtypes import DTypeArgument
from quantemu.torch.tracing import uncompiled

Arguments = ParamSpec("Arguments")

# By the name under which callers know each: "torch_npu.npu_swiglu", "_C_ascend.npu_swiglu_group_quant" and so on.
FUNCTIONS: dict[str, Callable[..., Any]] = {}

_OTHER_PACKAGES = {"vllm_ascend": "_C_ascend", "cann_ops_transformer": "cann_ops_transformer"}  # by our module
_NAMESPACES = {"torch_npu": "npu", "_C_ascend": "_C_ascend"}  # under torch.ops
_SCHEMA_TYPES: dict[Any, str] = {
    **{kind: kind.__name__ for kind in (torch.Tensor, int, float, bool, str)},
    Sequence[torch.Tensor]: "Tensor[]",
    list[torch.Tensor]: "Tensor[]",
    Sequence[int]: "int[]",
    DTypeArgument: "int",
    int | torch.SymInt: "SymInt",
}
_own_operators = torch.library.Library("quantemu", "FRAGMENT")  # for tracers, whether or not the stand-in is installed

_UNKNOWN_SUMS = "the order of its 16-bit sums is not public, so its bits can't be known"
_UNKNOWN_GATING = "the order of its sums is not public; choose the experts in torch, and pass in their weights and ids"
_LEFT_OUT = {
    **dict.fromkeys(["npu_weight_quant_batchmatmul", "npu_kronecker_quant"], _UNKNOWN_SUMS),
    **dict.fromkeys(["npu_moe_gating_top_k", "npu_moe_gating_top_k_softmax", "moe_gating_top_k"], _UNKNOWN_GATING),
}


class NpuError(RuntimeError):
    """A call that torch_npu or the chip would refuse. `status` is the aclnn status code."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.message = message
        self.status = status

    def __str__(self) -> str:
        return f"{self.message} (error code is {self.status.value}, {self.status.name})"


def missing_attribute(package: str, name: str) -> AttributeError:
    """Return the error for a name that a stand-in lacks. Being an AttributeError, it keeps `hasattr` truthful."""
    scope = f"quantemu has only the quantized matmuls and what feeds them: {', '.join(_functions_of(package))}"
    return AttributeError(f"{package}.{name} is not emulated: {_LEFT_OUT.get(name, scope)}")


def _functions_of(package: str) -> dict[str, Callable[..., Any]]:
    return {function.__name__: function for name, function in FUNCTIONS.items() if name.startswith(f"{package}.")}


def _schema_type(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Translation:
        return _schema_type(members[0])
    if origin is tuple:
        return f"({', '.join(map(_schema_type, members))})"
    if origin is UnionType and NoneType in members:
        return _schema_type(reduce(or_, [member for member in members if member is not NoneType])) + "?"
    return _SCHEMA_TYPES[annotation]


def _schema(function: Callable[..., Any]) -> str:
    signature, parameters = inspect.signature(function), []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}".replace("()", "[]")
        parameters.append(f"{_schema_type(parameter.annotation)} {name}{default}")
    return f"({', '.join(parameters)}) -> {_schema_type(signature.return_annotation)}"


def _evaluate(body: Callable[..., Any], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    try:
        result = body(*args, **kwargs)
        return result.run() if type(result) is Translation else result
    except AclnnError as error:
        raise NpuError(f"{body.__name__}: {error.message}", error.status) from None


def _define(library: torch.library.Library, name: str, body: Callable[..., Any]) -> None:
    @uncompiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = _evaluate(body, args, kwargs)
        # The schema promises a new tensor. Only a format cast returns its input, and it can be made to copy.
        return _evaluate(body, (result.clone(), *args[1:]), kwargs) if result is args[0] else result

    library.define(name + _schema(body))
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    for key in ("CPU", "Meta"):
        library.impl(name, kernel, key)


@overload
def torch_function(body: Callable[Arguments, Translation[Returned]]) -> Callable[Arguments, Returned]: ...
@overload
def torch_function(body: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]: ...
def torch_function(body: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Make a public function of `body`, which returns its result or the aclnn call that gives it."""
    package = _OTHER_PACKAGES.get(body.__module__.rpartition(".")[2], "torch_npu")
    name = body.__name__ if package == "torch_npu" else f"{package.strip('_')}_{body.__name__}"
    _define(_own_operators, name, body)
    operator = getattr(torch.ops.quantemu, name).default

    @wraps(body)
    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        # The dispatcher costs more than a small call does, so only a tracer's calls go through it.
        if not (torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()):
            try:
                return _evaluate(body, args, kwargs)
            except NpuError:
                raise
            except (NeedsDispatchError, RuntimeError):  # the dispatcher also names an argument of the wrong type
                pass
        return operator(*args, **kwargs)

    FUNCTIONS[f"{package}.{body.__name__}"] = function
    return function


def aclnn_call(function: str, /, *args: Any, **kwargs: Any) -> AclnnCall:
    """Return the aclnn call that one of `FUNCTIONS` makes of these arguments, neither checked nor run.

    A bare name is one of torch_npu's. The descriptors point into the tensors' storage, which must not be resized while
    they are in use.
    """
    body = inspect.unwrap(FUNCTIONS[function if "." in function else f"torch_npu.{function}"])

    @wraps(body)
    def translate() -> AclnnCall:
        if not isinstance(translation := body(*args, **kwargs), Translation):
            raise AclnnError("it is not one aclnn call", Status.ACLNN_ERR_RUNTIME_ERROR)
        return translation.as_call()

    call: AclnnCall = _evaluate(translate, (), {})
    return call


def _refuse_gating(*args: object, **kwargs: object) -> None:
    raise NpuError(str(missing_attribute("_C_ascend", "moe_gating_top_k")), Status.ACLNN_ERR_RUNTIME_ERROR)


@contextmanager
def registered_operators() -> Iterator[None]:
    """Define the vendors' `torch.ops` for a while. Those that are defined already can't be replaced, and are left."""
    with ExitStack() as undo:
        for package, namespace in _NAMESPACES.items():
            library = torch.library.Library(namespace, "FRAGMENT")
            undo.callback(library._destroy)
            for name, function in _functions_of(package).items():
                if not hasattr(getattr(torch.ops, namespace), name):
                    _define(library, name, inspect.unwrap(function))
        if not hasattr(torch.ops._C_ascend, "moe_gating_top_k"):
            torch.ops._C_ascend.moe_gating_top_k = _refuse_gating  # type: ignore[attr-defined]
            undo.callback(delattr, torch.ops._C_ascend, "moe_gating_top_k")
        yield
