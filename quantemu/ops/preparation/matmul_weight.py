"""aclnnTransMatmulWeight, which converts a weight to FRACTAL_NZ in place, and the size that it needs."""

from collections.abc import Mapping
from math import prod
from typing import Any

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import BF16, FP16, INT8, DType, Format
from quantemu.jobs import Job
from quantemu.layouts import Shape, nd_to_nz, nz_block_width, nz_shape
from quantemu.ops.checks import check_dtype, check_format, check_rank
from quantemu.ops.operator import Call, Operator, TensorRole, tensor_in
from quantemu.ops.plan import Plan, Run, Schedule
from quantemu.ops.preparation import store
from quantemu.tensor import OutputBuffer, Tensor, TensorDesc, describe

HIGHEST_RANKS = {ASCEND_910B: {INT8: 6, FP16: 3, BF16: 3}, ASCEND_950: {INT8: 6, FP16: 2, BF16: 2}}

_NAME = "mmWeightRef"


def _storage_shape(shape: Shape, dtype: DType) -> Shape:
    return nz_shape(shape, nz_block_width(dtype if dtype in (FP16, BF16) else INT8))


def matmul_weight_size(shape: Shape, dtype: DType) -> int:
    """Return the number of elements, not bytes, that a weight takes as FRACTAL_NZ."""
    if not 2 <= len(shape) <= 6 or min(shape) < 1:
        raise AclnnError(f"tensorShape must be 2 to 6 positive lengths, got {shape}")
    size = prod(_storage_shape(shape, dtype))
    if size >= 2**64:
        raise AclnnError(f"tensorShape must give a size that fits in 64 bits, got {shape}")
    return size


def _converted(weight: Tensor) -> TensorDesc:
    """Return the descriptor that an ND weight gets. Its buffer, if it has one, must have room."""
    before = weight.desc
    storage = _storage_shape(before.shape, before.dtype)
    after = describe(before.dtype, before.shape, None, before.offset, Format.ACL_FORMAT_FRACTAL_NZ, storage)
    if weight.data is not None and (size := len(weight.checked_data(_NAME))) < after.byte_range[1]:
        raise AclnnError(
            f"{_NAME} ({before}) is converted in place, so its buffer must have the {after.byte_range[1]} bytes that "
            f"its NZ form takes, got {size}; aclnnCalculateMatmulWeightSizeV2 gives the size in elements"
        )
    return after


def _convert(run: Run) -> list[Job]:
    after = _converted(weight := run.inputs[_NAME])
    out = OutputBuffer(Tensor(after.storage, weight.data), _NAME).array
    return store(nd_to_nz(run.array(_NAME), after.storage_shape[-1]), after.dtype, out)


def _check(call: Call) -> Schedule:
    weight, ranks = call[_NAME], HIGHEST_RANKS[call.chip]
    check_format(weight, _NAME, Format.ACL_FORMAT_ND)
    if weight.from_numpy:
        raise AclnnError(
            f"{_NAME} must come from aclCreateTensor, because its descriptor changes, got a bare array; "
            "quantemu.to_nz converts an array"
        )
    check_dtype(weight, _NAME, ranks)
    check_rank(weight, f"an {weight.dtype.name} {_NAME} on {call.chip}", 2, ranks[weight.dtype])
    return Schedule(_convert) if weight.size else Schedule()


class _InPlace(Operator):
    def plan(self, arguments: Mapping[str, Any], allocate: bool = False) -> Plan:
        plan = super().plan(arguments, allocate)
        if (weight := plan.tensors[_NAME]).size:
            weight.desc = _converted(weight)
        return plan


OPERATORS = (
    _InPlace(
        "aclnnTransMatmulWeight",
        "Convert from ND to FRACTAL_NZ in place. The descriptor changes in phase 1 and the bytes in phase 2.",
        (tensor_in(_NAME, TensorRole.VALUES, required=True, c_type="aclTensor*"),),
        _check,
        lambda call: {},
    ),
)
