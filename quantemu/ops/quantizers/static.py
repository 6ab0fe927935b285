"""Quantizing with given scales: aclnnAscendQuantV3 multiplies by them and aclnnQuantize divides."""

from abc import abstractmethod
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E4M3, E5M2, FP32, HIF8, INT4, INT8, INT32, UINT8, DType
from quantemu.jobs import ConvertJob, Floats, Op, Quantize, Role, Rounding, Step
from quantemu.ops.checks import as_axis, check_choice, check_dtype, check_rank, check_unblocked
from quantemu.ops.quantizers.base import Divide, Job, Quantizer
from quantemu.ops.quantizers.codes import (
    FLOAT8_CODES,
    FLOAT_INPUTS,
    INTEGER_CODES,
    code_rows,
    codes_result,
    element_dtype,
    nearest,
)
from quantemu.ops.results import Result
from quantemu.tensor import Tensor, as_bool, as_str

MULTIPLYING_OUTPUTS = {ASCEND_910B: INTEGER_CODES, ASCEND_950: INTEGER_CODES + FLOAT8_CODES}
DIVIDING_OUTPUTS = {ASCEND_910B: (INT8, UINT8, INT32), ASCEND_950: (INT8, UINT8, INT32, *FLOAT8_CODES)}
ZERO_POINTS = {ASCEND_910B: (INT8, UINT8, INT32, BF16), ASCEND_950: (INT8, UINT8, INT32, BF16, FP32)}

_INTEGER_MODES: dict[str, Rounding | None] = {
    "round": Rounding.NEAREST_EVEN,
    "floor": Rounding.DOWN,
    "ceil": Rounding.UP,
    "trunc": Rounding.TOWARD_ZERO,
}
# None marks a mode that the chip has, but whose arithmetic the manual doesn't give.
ROUND_MODES: dict[DType, dict[str, Rounding | None]] = {
    INT8: _INTEGER_MODES,
    INT4: _INTEGER_MODES,
    E5M2: {"round": Rounding.NEAREST_EVEN},
    E4M3: {"round": Rounding.NEAREST_EVEN},
    HIF8: {"round": Rounding.NEAREST_AWAY, "hybrid": None},
}


def check_along_axis(vector: Tensor, name: str, x: Tensor, x_name: str, axis: int) -> None:
    """Require one value, or one for each index along `axis`: as a vector, or with 1 on every other axis of x."""
    check_rank(vector, name, 0, 8)
    check_unblocked(vector, name)
    length = x.shape[axis]
    aligned = (1,) * axis + (length,) + (1,) * (x.ndim - 1 - axis)
    if vector.size != 1 and vector.shape not in ((length,), aligned):
        raise AclnnError(
            f"{name} must hold one value, or one for each index along axis {axis} of {x_name} {x.shape}, "
            f"got shape {vector.shape}"
        )


class _StaticQuantizer(Quantizer):
    def __init__(self, x: Tensor, axis: object, scale: tuple[str, Tensor], offset: tuple[str, Tensor | None]) -> None:
        check_dtype(x, "x", FLOAT_INPUTS)
        check_rank(x, "x", 1, 8)
        check_unblocked(x, "x")
        self.x, self.axis, self.scale, self.offset = x, as_axis(axis, x, "x"), scale, offset
        self.inputs = [("x", x), scale, offset]
        (scale_name, scales), (offset_name, offsets) = scale, offset
        check_dtype(scales, scale_name, FLOAT_INPUTS if x.dtype is FP32 else (x.dtype,), f"for an {x.dtype.name} x")
        check_along_axis(scales, scale_name, x, "x", self.axis)
        if offsets is not None:
            if offsets.size != scales.size:
                raise AclnnError(
                    f"{offset_name} must have as many values as {scale_name} {scales.shape}, got shape {offsets.shape}"
                )
            check_along_axis(offsets, offset_name, x, "x", self.axis)

    @abstractmethod
    def _scaling(self, scale: Floats) -> tuple[Step, ...]:
        """Return the steps that apply the scale."""

    @abstractmethod
    def _store(self) -> Quantize:
        """Return the cast."""

    def jobs(self, outputs: list[NDArray[Any]], divide: Divide = np.divide) -> list[Job]:
        (scale_name, scales), (offset_name, offsets) = self.scale, self.offset
        shape, store = self.x.shape, self._store()
        if scales.size == 1 or self.axis == len(shape) - 1:
            x, along = self.x.array("x").reshape(1, -1, shape[-1]), (1, 1, -1)
        else:
            x, along = self.x.array("x").reshape(prod(shape[: self.axis]), shape[self.axis], -1), (1, -1, 1)
        steps = self._scaling(scales.array(scale_name).astype(np.float32).reshape(along))
        if offsets is not None:
            steps += (
                Step(
                    offset_name, Op.ADD, offsets.array(offset_name).astype(np.float32).reshape(along), role=Role.OFFSET
                ),
            )
        out = outputs[0].reshape(x.shape) if store.dtype is INT32 else code_rows(outputs[0], *x.shape[:2])
        return [ConvertJob(x, steps, store, out)]


class MultiplyingQuantizer(_StaticQuantizer):
    """y = cast(x * scale + offset)."""

    def __init__(
        self,
        chip: Chip,
        x: Tensor,
        scale: Tensor,
        offset: Tensor | None,
        sqrt_mode: object,
        round_mode: object,
        dst_type: DType,
        axis: object,
    ) -> None:
        super().__init__(x, axis, ("scale", scale), ("offset", offset))
        if self.axis < x.ndim - 2:
            raise AclnnError(f"axis must be one of the last two of x {x.shape}, got {axis}")
        if offset is not None:
            check_dtype(offset, "offset", (scale.dtype,), "like that of scale")
        self.chip, self.sqrt_mode = chip, as_bool(sqrt_mode, "sqrtMode")
        self.dtype = element_dtype(check_choice(dst_type, "dstType", MULTIPLYING_OUTPUTS[chip], f"on {chip.value}"))
        modes = ROUND_MODES[self.dtype]
        self.mode = as_str(round_mode, "roundMode")
        check_choice(self.mode, "roundMode", modes, f"for dstType {dst_type.name}")
        self.rounding = modes[str(self.mode)]
        self.results = [codes_result("y", dst_type, x.shape)]

    def _scaling(self, scale: Floats) -> tuple[Step, ...]:
        if self.sqrt_mode and self.chip is ASCEND_950:
            return (Step("scale squared", Op.MULTIPLY, scale * scale, role=Role.QUANT_SCALE),)
        return (Step("scale", Op.MULTIPLY, scale, role=Role.QUANT_SCALE),) * (2 if self.sqrt_mode else 1)

    def _store(self) -> Quantize:
        if self.rounding is None:
            raise AclnnError(
                f"roundMode {self.mode!r} is legal on the chip but is not emulated, because the manual doesn't give "
                "its arithmetic; use 'round'",
                Status.ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
            )
        return Quantize(self.dtype, self.rounding)


class DividingQuantizer(_StaticQuantizer):
    """out = cast(x / scales + zeroPoints). INT32 is a true 32-bit integer here."""

    def __init__(
        self, chip: Chip, x: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: DType, axis: object
    ) -> None:
        super().__init__(x, axis, ("scales", scales), ("zeroPoints", zero_points))
        on_chip = f"on {chip.value}"
        if zero_points is not None:
            check_dtype(zero_points, "zeroPoints", ZERO_POINTS[chip], on_chip)
        self.dtype = check_choice(dtype, "dtype", DIVIDING_OUTPUTS[chip], on_chip)
        self.results = [Result("out", dtype, x.shape)]

    def _scaling(self, scale: Floats) -> tuple[Step, ...]:
        return (Step("scales", Op.DIVIDE, scale, role=Role.QUANT_SCALE),)

    def _store(self) -> Quantize:
        return nearest(self.dtype)
