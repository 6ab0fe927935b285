"""aclnnConvertWeightToINT4Pack: 4-bit values held one to a 32-bit element are packed."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, FP32, INT4, INT32, DType, Format, code_values
from quantemu.jobs import Bytes
from quantemu.layouts import nd_to_nz, nz_shape, pack_nibbles
from quantemu.ops.checks import (
    check_choice,
    check_contiguous,
    check_dtype,
    check_format,
    check_not_empty,
    check_rank,
    check_shape,
    check_storage,
)
from quantemu.ops.operands import CARRIED
from quantemu.ops.preparation.storing import store
from quantemu.tensor import Tensor

# For each weight dtype, the packed dtypes, and the codes that a row of their NZ fractals may hold.
PACKINGS: dict[Chip, dict[DType, dict[DType, tuple[int, ...]]]] = {
    ASCEND_910B: {INT32: {INT4: (64,), INT32: (64,)}},
    ASCEND_950: {INT32: {INT4: (16, 32), INT32: (16,)}, FP32: {E2M1: (16, 32), FP32: (16,)}},
}

_NAME = "weightInt4Pack"
_IGNORED_BITS = 22  # of a float32, which leaves one fraction bit


@cache
def _fp4_codes() -> Bytes:
    """Return the E2M1 code for each value of a float32's top ten bits; 0 where none has exactly that value."""
    table = np.zeros(2 ** (32 - _IGNORED_BITS), np.uint8)
    table[code_values(E2M1).view(np.uint32) >> _IGNORED_BITS] = np.arange(16)
    return table


def _codes(weight: NDArray[Any]) -> Bytes:
    if weight.dtype == np.int32:
        return weight.astype(np.uint8)
    return _fp4_codes().take(weight.view(np.uint32) >> _IGNORED_BITS)


class Int4PackPlan:
    workspace_size = 0

    def __init__(self, chip: Chip, weight: Tensor, packed: Tensor) -> None:
        check_dtype(weight, "weight", PACKINGS[chip], f"on {chip.value}")
        check_format(weight, "weight", Format.ACL_FORMAT_ND)
        check_rank(weight, "weight", 2, 3)
        check_not_empty(weight, "weight")
        check_contiguous(weight, "weight")
        packings = PACKINGS[chip][weight.dtype]
        check_dtype(packed, _NAME, packings, f"for an {weight.dtype.name} weight")
        check_format(packed, _NAME, Format.ACL_FORMAT_ND, Format.ACL_FORMAT_FRACTAL_NZ)

        self.weight, self.packed, self.c0 = weight, packed, 0
        self.carried = CARRIED if packed.dtype is weight.dtype else 1
        *rows, columns = weight.shape
        if columns % (multiple := max(self.carried, 2)):
            raise AclnnError(
                f"the last axis of weight must be a multiple of {multiple} for an {packed.dtype.name} {_NAME}, "
                f"got shape {weight.shape}"
            )
        check_shape(packed, _NAME, (*rows, columns // self.carried))
        if not (packed.desc.is_array or packed.desc.is_contiguous):  # a transposed NzWeight won't do either
            raise AclnnError(f"{_NAME} must be contiguous, got shape {packed.shape} with strides {packed.strides}")
        if packed.desc.is_nz:
            lasts = [width // self.carried for width in packings[packed.dtype]]
            last = packed.storage_shape[-1] if packed.storage_shape else 0
            check_choice(last, f"the last storage axis of {_NAME}", lasts, f"for {packed.dtype.name} on {chip.value}")
            check_storage(packed, _NAME, nz_shape(packed.shape, last))
            self.c0 = last * self.carried

    def run(self, workspace: Bytes | None) -> None:
        self.packed.checked_data(_NAME)
        codes = _codes(self.weight.array("weight"))
        if self.packed.desc.holds_nz:
            codes = nd_to_nz(codes, self.c0)
        values = pack_nibbles(codes).view(np.uint32) if self.carried > 1 else codes
        store(values, self.packed, _NAME, [("weight", self.weight)])
