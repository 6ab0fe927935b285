"""The two phases of every operator, made from a function that plans it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, Protocol

from quantemu.aclnn.executors import Executor, as_executor
from quantemu.aclnn.messages import report
from quantemu.errors import AclnnError, Status
from quantemu.jobs import Bytes
from quantemu.ops.plan import Plan, exactly
from quantemu.tensor import as_bytes, as_int

P = ParamSpec("P")
Planned = tuple[int, Executor | None, Status]

_SUCCESS = Status.ACLNN_SUCCESS
_NULLPTR = Status.ACLNN_ERR_PARAM_NULLPTR


class PhaseTwo(Protocol):
    def __call__(self, workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any = None) -> Status: ...


def phase_one(planner: Callable[P, Plan]) -> Callable[P, Planned]:
    """Make `<operator>GetWorkspaceSize` from a planner of that name, which raises AclnnError to refuse a call."""
    name = planner.__name__
    operator = name.removesuffix("GetWorkspaceSize")

    @wraps(planner)
    def get_workspace_size(*args: P.args, **kwargs: P.kwargs) -> Planned:
        try:
            plan = planner(*args, **kwargs)
            return plan.workspace_size, Executor(operator, plan), _SUCCESS
        except (AclnnError, MemoryError) as error:
            return 0, None, report(name, error)

    get_workspace_size.__signature__ = inspect.signature(planner).replace(return_annotation=Planned)  # type: ignore[attr-defined]
    get_workspace_size.__doc__ = (
        f"{inspect.getdoc(planner)}\n\nReturns (workspaceSize, executor, status), and reads no tensor data. "
        f"{operator} runs the executor."
    )
    return get_workspace_size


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


def phase_two(operator: str) -> PhaseTwo:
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
            exactly(plan.run, _workspace(workspace, declared, plan.workspace_size))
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
