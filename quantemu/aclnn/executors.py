"""Executors: their life from phase 1 to their release."""

from typing import Any

from quantemu.aclnn.descriptors import attach
from quantemu.aclnn.messages import report
from quantemu.errors import AclnnError, Status
from quantemu.ops.plan import Plan
from quantemu.tensor import Tensor, required

__all__ = [
    "aclDestroyAclOpExecutor",
    "aclSetAclOpExecutorRepeatable",
    "aclSetInputTensorAddr",
    "aclSetOutputTensorAddr",
    "aclSetTensorAddr",
]

FREED = "executor has been freed; it runs once unless aclSetAclOpExecutorRepeatable is called first"


class Executor:
    """aclOpExecutor: a plan, with the chip and options that were in force in phase 1."""

    __slots__ = ("_plans", "operator", "repeatable")

    def __init__(self, operator: str, plan: Plan) -> None:
        self.operator = operator
        self.repeatable = False
        self._plans = [plan]  # list.pop is atomic, so only one thread can claim the single run

    def __repr__(self) -> str:
        return f"<aclOpExecutor of {self.operator}{'' if self._plans else ', freed'}>"

    def plan(self, free: bool = False) -> Plan:
        """Return the plan, and free the executor if asked to."""
        try:
            return self._plans.pop() if free else self._plans[0]
        except IndexError:
            raise AclnnError(FREED, Status.ACLNN_ERR_INNER) from None


def as_executor(value: object, null_status: Status = Status.ACLNN_ERR_INNER_NULLPTR) -> Executor:
    if isinstance(value, Executor):
        return value
    required(value, "executor", null_status)
    raise AclnnError(f"executor must come from phase 1, got {type(value).__name__}", Status.ACLNN_ERR_INNER)


def aclSetAclOpExecutorRepeatable(executor: Executor | None) -> Status:
    """Let an executor run any number of times, until aclDestroyAclOpExecutor frees it."""
    try:
        live = as_executor(executor)
        live.plan()
    except AclnnError as error:
        return report("aclSetAclOpExecutorRepeatable", error)
    live.repeatable = True
    return Status.ACLNN_SUCCESS


def aclDestroyAclOpExecutor(executor: Executor | None) -> Status:
    """Free an executor that is repeatable or never ran."""
    try:
        as_executor(executor).plan(free=True)
    except AclnnError as error:
        return report("aclDestroyAclOpExecutor", error)
    return Status.ACLNN_SUCCESS


def _set_address(call: str, executor: Executor | None, tensor: object, addr: Any) -> Status:
    try:
        required(tensor, "tensor", Status.ACLNN_ERR_INNER_NULLPTR)
        as_executor(executor).plan()
        if not isinstance(tensor, Tensor):
            raise AclnnError(f"tensor must come from aclCreateTensor, got {type(tensor).__name__}")
        attach(tensor, addr, "addr")
    except AclnnError as error:
        return report(call, error)
    return Status.ACLNN_SUCCESS


def aclSetTensorAddr(executor: Executor | None, index: int, tensor: object, addr: Any) -> Status:
    """Point `tensor` at the buffer `addr` for the runs to come. `index` is ignored."""
    return _set_address("aclSetTensorAddr", executor, tensor, addr)


def aclSetInputTensorAddr(executor: Executor | None, index: int, tensor: object, addr: Any) -> Status:
    """The same as aclSetTensorAddr, for an input."""
    return _set_address("aclSetInputTensorAddr", executor, tensor, addr)


def aclSetOutputTensorAddr(executor: Executor | None, index: int, tensor: object, addr: Any) -> Status:
    """The same as aclSetTensorAddr, for an output."""
    return _set_address("aclSetOutputTensorAddr", executor, tensor, addr)
