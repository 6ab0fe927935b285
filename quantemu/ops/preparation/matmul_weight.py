"""aclnnTransMatmulWeight, which converts a weight to FRACTAL_NZ in place, and the size that it needs."""

from math import prod

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import BF16, FP16, INT8, DType, Format
from quantemu.jobs import Bytes
from quantemu.layouts import Shape, nd_to_nz, nz_shape
from quantemu.ops.checks import check_dtype, check_format, check_rank
from quantemu.ops.plan import NothingToDo, Plan
from quantemu.ops.preparation.storing import store
from quantemu.tensor import Tensor, TensorDesc, describe

HIGHEST_RANKS = {ASCEND_910B: {INT8: 6, FP16: 3, BF16: 3}, ASCEND_950: {INT8: 6, FP16: 2, BF16: 2}}

_NAME = "mmWeightRef"


def _storage_shape(shape: Shape, dtype: DType) -> Shape:
    return nz_shape(shape, 16 if dtype in (FP16, BF16) else 32)


def matmul_weight_size(shape: Shape, dtype: DType) -> int:
    """Return the number of elements, not bytes, that a weight takes as FRACTAL_NZ."""
    if not 2 <= len(shape) <= 6 or min(shape) < 1:
        raise AclnnError(f"tensorShape must be 2 to 6 positive lengths, got {shape}")
    size = prod(_storage_shape(shape, dtype))
    if size >= 2**64:
        raise AclnnError(f"tensorShape must give a size that fits in 64 bits, got {shape}")
    return size


class _InPlacePlan:
    workspace_size = 0

    def __init__(self, weight: Tensor, before: TensorDesc, after: TensorDesc) -> None:
        self.weight, self.before, self.after = weight, before, after

    def check_buffer(self) -> None:
        data = Tensor(self.before, self.weight.data).checked_data(_NAME)
        needed = self.after.byte_range[1]
        if len(data) < needed:
            raise AclnnError(
                f"{_NAME} ({self.before}) is converted in place, so its buffer must have the {needed} bytes that its "
                f"NZ form takes, got {len(data)}; aclnnCalculateMatmulWeightSizeV2 gives the size in elements"
            )

    def run(self, workspace: Bytes | None) -> None:
        self.check_buffer()
        data = self.weight.data
        fractals = nd_to_nz(Tensor(self.before, data).array(_NAME), self.after.storage_shape[-1])
        store(fractals, Tensor(self.after, data), _NAME)


def plan_matmul_weight(chip: Chip, weight: Tensor) -> Plan:
    """Relabel `weight` as NZ, and return the plan that moves its bytes to match."""
    before = weight.desc
    check_format(weight, _NAME, Format.ACL_FORMAT_ND)
    if before.from_numpy:
        raise AclnnError(
            f"{_NAME} must come from aclCreateTensor, because its descriptor changes, got a bare array; "
            "quantemu.to_nz converts an array"
        )
    check_dtype(weight, _NAME, HIGHEST_RANKS[chip])
    check_rank(weight, f"an {before.dtype.name} {_NAME} on {chip.value}", 2, HIGHEST_RANKS[chip][before.dtype])
    if not before.size:
        return NothingToDo()
    storage = _storage_shape(before.shape, before.dtype)
    after = describe(before.dtype, before.shape, None, before.offset, Format.ACL_FORMAT_FRACTAL_NZ, storage)
    plan = _InPlacePlan(weight, before, after)
    if weight.data is not None:  # fail while the label is still true of the bytes
        plan.check_buffer()
    weight.desc = after
    return plan
