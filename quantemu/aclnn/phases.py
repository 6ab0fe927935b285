"""Making the functions of an operator's two phases."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import Any

from quantemu.aclnn.executors import Executor, as_executor
from quantemu.aclnn.messages import report
from quantemu.errors import AclnnError, Status
from quantemu.jobs import Bytes
from quantemu.ops.operator import Kind, Operator
from quantemu.tensor import TensorLike, as_bytes, as_int

Planned = tuple[int, Executor | None, Status]

_SUCCESS = Status.ACLNN_SUCCESS
_NULLPTR = Status.ACLNN_ERR_PARAM_NULLPTR
_ANNOTATIONS = {
    **dict.fromkeys((Kind.INPUT, Kind.OUTPUT), TensorLike),
    **dict.fromkeys((Kind.INPUT_LIST, Kind.OUTPUT_LIST), Sequence[TensorLike] | None),
    **dict.fromkeys((Kind.INT, Kind.DTYPE, Kind.GROUP_SIZE), int),
    Kind.BOOL: bool,
    Kind.FLOAT: float,
    Kind.TEXT: str | None,
    Kind.INTS: Sequence[int] | None,
}


def phase_one(operator: Operator) -> Callable[..., Planned]:
    name, names = f"{operator.name}GetWorkspaceSize", tuple(operator.by_name)
    either_way = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter(p.name, either_way, annotation=_ANNOTATIONS[p.kind]) for p in operator.parameters]
    signature = Signature(parameters, return_annotation=Planned)

    def plan(*args: Any, **kwargs: Any) -> Planned:
        if kwargs or len(args) != len(names):
            args = signature.bind(*args, **kwargs).args
        try:
            planned = operator.plan(dict(zip(names, args, strict=True)))
        except (AclnnError, MemoryError) as error:
            return 0, None, report(name, error)
        return planned.workspace_size, Executor(operator.name, planned), _SUCCESS

    plan.__signature__ = signature  # type: ignore[attr-defined]
    plan.__name__ = plan.__qualname__ = name
    plan.__module__ = "quantemu.aclnn"
    plan.__doc__ = (
        f"{operator.summary}\n\nReturns (workspaceSize, executor, status), and reads no tensor data. "
        f"{operator.name} runs the executor."
    )
    return plan


def _workspace(buffer: Any, declared: int, needed: int) -> Bytes | None:
    if declared < needed:
        raise AclnnError(f"workspaceSize must be at least the {needed} that phase 1 returned, got {declared}")
    if buffer is None:
        return None
    workspace = as_bytes(buffer, "workspace")
    if len(workspace) < declared:
        raise AclnnError(f"workspace must hold workspaceSize = {declared} bytes, got {len(workspace)}")
    if needed and not workspace.flags.writeable:
        raise AclnnError("workspace must be writable, got a read-only buffer")
    return workspace if len(workspace) == needed else workspace[:needed]


def phase_two(operator: str) -> Callable[..., Status]:
    """Make the function that runs the executors of `operator`."""

    def run(workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any = None) -> Status:
        try:
            live = as_executor(executor, _NULLPTR)
            declared = as_int(workspaceSize, "workspaceSize")
            if live.operator != operator:
                raise AclnnError(f"executor must come from {operator}GetWorkspaceSize, got one of {live.operator}")
            missing = workspace is None and declared > 0
            plan = live.plan(missing or not live.repeatable)
            if missing:
                raise AclnnError(f"workspace is required when workspaceSize is {declared}, got None", _NULLPTR)
            plan.run(_workspace(workspace, declared, plan.workspace_size))
        except (AclnnError, MemoryError) as error:
            return report(operator, error)
        return _SUCCESS

    run.__name__ = run.__qualname__ = operator
    run.__module__ = "quantemu.aclnn"
    run.__doc__ = (
        f"Run an executor from {operator}GetWorkspaceSize on the data that its tensors hold now; return the status.\n\n"
        "`workspace` is a buffer of `workspaceSize` bytes, or None if that is 0. `stream` is ignored: the outputs\n"
        "are complete on return."
    )
    return run
