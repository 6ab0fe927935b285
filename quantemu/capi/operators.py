"""The two phases of every operator, the executors between them, and the calls that have one phase."""

import re
from collections.abc import Callable
from ctypes import c_float, c_int32, c_uint64, c_void_p
from typing import Any

import numpy as np

from quantemu import aclnn
from quantemu.aclnn.executors import FREED, Executor
from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.capi.descriptors import INT_ARRAYS, TENSOR_LISTS, TENSORS, give_array, meta
from quantemu.capi.exports import Handles, exported, items, out, succeed
from quantemu.capi.memory import DeviceTensor, device_bytes
from quantemu.capi.numpy_operators import CAST, PERMUTE
from quantemu.capi.runtime import check_stream
from quantemu.errors import AclnnError, Status
from quantemu.ops.operator import Kind, Operator, Parameter
from quantemu.ops.registry import OPERATORS

_C_TYPES = {
    Kind.INPUT: "const aclTensor*",
    Kind.INPUT_LIST: "const aclTensorList*",
    Kind.OUTPUT: "aclTensor*",
    Kind.OUTPUT_LIST: "aclTensorList*",
    Kind.BOOL: "bool",
    Kind.FLOAT: "double",
    Kind.TEXT: "const char*",
    Kind.INTS: "const aclIntArray*",
    **dict.fromkeys((Kind.INT, Kind.DTYPE, Kind.GROUP_SIZE), "int64_t"),
}
_PHASE_TWO = "void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream"

Used = list[tuple[str, DeviceTensor]]  # a call's tensors, by name

_executors: Handles[tuple[Executor, Used]] = Handles("aclOpExecutor")


def _header(name: str) -> str:
    return f"aclnnop/{re.sub('(?<=[a-z0-9])(?=[A-Z])', '_', name).lower()}.h"


def _declared(operator: Operator, parameter: Parameter) -> str:
    const = "const " if operator.const_outputs and parameter.name in operator.outputs else ""
    return f"{const}{parameter.c_type or _C_TYPES[parameter.kind]} {parameter.name}"


def _tensor(handle: int, name: str, used: Used) -> Any:
    if not handle:
        return None
    used.append((name, found := TENSORS.find(handle, name)))
    return found.tensor


def _tensor_list(handle: int, name: str, used: Used) -> Any:
    return [_tensor(member, f"{name}[{i}]", used) for i, member in enumerate(TENSOR_LISTS.find(handle, name))]


_FROM_HANDLE: dict[Kind, Callable[[int, str, Used], Any]] = {
    **dict.fromkeys((Kind.INPUT, Kind.OUTPUT), _tensor),
    **dict.fromkeys((Kind.INPUT_LIST, Kind.OUTPUT_LIST), _tensor_list),
    Kind.INTS: lambda handle, name, used: INT_ARRAYS.find(handle, name),
}


def _pending(handle: int) -> tuple[Executor | None, Used]:
    try:
        return _executors[handle] if handle else (None, [])
    except KeyError:
        raise AclnnError(FREED, Status.ACLNN_ERR_INNER) from None


def _executor(handle: int) -> Executor | None:
    return _pending(handle)[0]


def _export(operator: Operator) -> None:
    first, second, header = phase_one(operator), phase_two(operator.name), _header(operator.name)
    handles = [(i, p.name, _FROM_HANDLE[p.kind]) for i, p in enumerate(operator.parameters) if p.kind in _FROM_HANDLE]
    parameters = ", ".join(_declared(operator, parameter) for parameter in operator.parameters)

    @exported(header, "aclnnStatus", f"{parameters}, uint64_t* workspaceSize, aclOpExecutor** executor", first.__name__)
    def plan(*arguments: Any) -> None:
        *values, size_at, executor_at = arguments
        size, result = out(c_uint64, size_at, "workspaceSize"), out(c_void_p, executor_at, "executor")
        used: Used = []
        for index, name, convert in handles:
            values[index] = convert(values[index], name, used) if values[index] else None
        size.value, executor, status = first(*values)
        succeed(status)
        assert executor is not None
        result.value = _executors.add((executor, used))

    @exported(header, "aclnnStatus", _PHASE_TWO, operator.name)
    def run(workspace: int, size: int, handle: int, stream: int) -> None:
        check_stream(stream)
        executor, used = _pending(handle)
        for name, tensor in used:
            tensor.check(name)
        succeed(second(device_bytes(workspace, "workspace") if workspace and size else None, size, executor))
        if executor and not executor.repeatable:
            del _executors[handle]


for _operator in (*OPERATORS.values(), PERMUTE, CAST):
    _export(_operator)


@meta("aclOpExecutor* executor")
def aclSetAclOpExecutorRepeatable(executor: int) -> None:
    succeed(aclnn.aclSetAclOpExecutorRepeatable(_executor(executor)))


@meta("aclOpExecutor* executor")
def aclDestroyAclOpExecutor(executor: int) -> None:
    status = aclnn.aclDestroyAclOpExecutor(_executor(executor))
    _executors.pop(executor, None)
    succeed(status)


@meta(
    "aclOpExecutor* executor, size_t index, aclTensor* tensor, void* addr",
    *(f"aclSet{side}TensorAddr" for side in ("", "Input", "Output")),
)
def _set_address(executor: int, index: int, tensor: int, address: int) -> None:
    found = TENSORS.find(tensor, "tensor") if tensor else None
    succeed(aclnn.aclSetTensorAddr(_executor(executor), index, found and found.tensor, None))
    assert found is not None
    found.point_at(address)


@meta(
    "aclOpExecutor* executor, size_t irIndex, size_t relativeIndex, aclTensorList* tensors, void* addr",
    *(f"aclSetDynamic{side}TensorAddr" for side in ("", "Input", "Output")),
)
def _set_member_address(executor: int, index: int, member: int, tensors: int, address: int) -> None:
    members = TENSOR_LISTS.find(tensors, "tensors")
    if member >= len(members):
        raise AclnnError(f"relativeIndex must be below the list's length of {len(members)}, got {member}")
    _set_address(executor, index, members[member], address)


@exported(
    _header("aclnnTransMatmulWeight"),
    "aclnnStatus",
    "const aclIntArray* tensorShape, aclDataType dataType, uint64_t* weightTensorSize",
)
def aclnnCalculateMatmulWeightSizeV2(shape: int, dtype: int, size: int) -> None:
    lengths = INT_ARRAYS.find(shape, "tensorShape") if shape else None
    out(c_uint64, size, "weightTensorSize").value, status = aclnn.aclnnCalculateMatmulWeightSizeV2(lengths, dtype)
    succeed(status)


@exported(
    _header("aclnnNpuFormatCast"),
    "aclnnStatus",
    "const aclTensor* srcTensor, int dstFormat, int additionalDtype, int64_t** dstShape, uint64_t* dstShapeSize, "
    "int* actualFormat",
)
def aclnnNpuFormatCastCalculateSizeAndFormat(
    source: int, format: int, dtype: int, shape: int, rank: int, label: int
) -> None:
    variables = out(c_void_p, shape, "dstShape"), out(c_uint64, rank, "dstShapeSize")
    lengths, _, out(c_int32, label, "actualFormat").value, status = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(
        _tensor(source, "srcTensor", []), format, dtype
    )
    succeed(status)
    give_array(lengths or (), "new[]", *variables)


@exported(
    _header("aclnnTransQuantParam"),
    "aclnnStatus",
    "const float* scaleArray, uint64_t scaleSize, const float* offsetArray, uint64_t offsetSize, "
    "uint64_t** quantParam, uint64_t* quantParamSize",
)
def aclnnTransQuantParam(scales: int, scale_count: int, offsets: int, offset_count: int, words: int, size: int) -> None:
    def floats(address: int, count: int, name: str) -> Any:
        return np.array(items(c_float, address, count, name), np.float32) if address or count else None

    result, _, status = aclnn.aclnnTransQuantParam(
        floats(scales, scale_count, "scaleArray"), floats(offsets, offset_count, "offsetArray")
    )
    succeed(status)
    assert result is not None
    give_array(result.tolist(), "malloc", out(c_void_p, words, "quantParam"), out(c_uint64, size, "quantParamSize"))
