"""aclnnDynamicQuant: a float32 scale, and perhaps an offset, for each row."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import BF16, ELEMENTS, FP16, FP32, INT8, INT32, INT64, UINT8, UINT64, DType
from quantemu.jobs import ConvertJob, Floats, Op, Role, Step
from quantemu.layouts import Shape
from quantemu.ops.checks import check_choice, check_dtype, check_rank, check_shape, check_unblocked
from quantemu.ops.quantizers.base import Divide, Job, Quantizer, find_extremes, largest_magnitude
from quantemu.ops.quantizers.codes import (
    FLOAT8_CODES,
    INTEGER_CODES,
    code_rows,
    codes_result,
    element_dtype,
    nearest,
    scale_limit,
)
from quantemu.ops.results import Result
from quantemu.tensor import Tensor, as_str

INPUTS = (FP16, BF16)
OUTPUTS = {ASCEND_910B: INTEGER_CODES, ASCEND_950: INTEGER_CODES + FLOAT8_CODES}
QUANT_MODES = {ASCEND_910B: ("pertoken",), ASCEND_950: ("pertoken", "pertensor", "perchannel")}
GROUP_INDICES = (INT32, INT64, INT8, UINT8, DType.ACL_INT16, DType.ACL_UINT16, DType.ACL_UINT32, UINT64)
MOST_GROUPS = 1024

# The longest rows for which A2 stores amax * inv(L) rather than 1 / r, by (has smooth scales, H % 8 == 0).
_LONGEST_SHORT_ROW = {(False, True): 16320, (False, False): 15040, (True, True): 12800, (True, False): 10288}
_SMALLEST_SCALE = 1e-12  # of A2's asymmetric form
_ONE = np.float32(1)

Steps = tuple[Step, ...]


def scale_shape(shape: Shape, quant_mode: str) -> Shape:
    """Return the shape of the scales of an x of `shape`."""
    if quant_mode == "pertoken":
        return shape[:-1]
    return (1,) if quant_mode == "pertensor" else (*shape[:-2], shape[-1])


class DynamicQuantizer(Quantizer):
    def __init__(
        self,
        chip: Chip,
        x: Tensor,
        smooth: Tensor | None,
        group_index: Tensor | None,
        dst_type: DType,
        symmetric: bool = True,
        quant_mode: object = None,
        dst_type_max: object = 0.0,
    ) -> None:
        on_chip = f"on {chip.value}"
        check_dtype(x, "x", INPUTS)
        check_rank(x, "x", 2, 8)
        check_unblocked(x, "x")
        check_choice(dst_type, "dstType, the dtype of yOut,", OUTPUTS[chip], on_chip)
        mode = check_choice(as_str(quant_mode, "quantMode") or "pertoken", "quantMode", QUANT_MODES[chip], on_chip)
        self.chip, self.mode, self.symmetric = chip, mode, symmetric
        self.x, self.smooth, self.group_index = x, smooth, group_index
        self._check_smoothing()
        self.dtype = element_dtype(dst_type)
        self.limit = scale_limit(self.dtype, dst_type_max)

        self.inputs = [("x", x), ("smoothScalesOptional", smooth), ("groupIndexOptional", group_index)]
        scales = scale_shape(x.shape, mode)
        self.results = [codes_result("yOut", dst_type, x.shape), Result("scaleOut", FP32, scales)]
        if not symmetric:
            self.results.append(Result("offsetOut", FP32, scales))

    def _check_smoothing(self) -> None:
        smooth, groups = self.smooth, self.group_index
        if groups is not None:
            check_dtype(groups, "groupIndexOptional", GROUP_INDICES)
            check_rank(groups, "groupIndexOptional", 1)
            check_unblocked(groups, "groupIndexOptional")
            if not 1 <= groups.size <= MOST_GROUPS:
                raise AclnnError(f"groupIndexOptional must have 1 to {MOST_GROUPS} groups, got {groups.size}")
            if smooth is None:
                raise AclnnError("groupIndexOptional picks a row of smoothScalesOptional, which is None")
            check_choice(self.mode, "quantMode", ("pertoken",), "with groupIndexOptional")
        if smooth is not None:
            if self.mode == "perchannel":
                raise AclnnError(
                    "smoothScalesOptional is not emulated with quantMode 'perchannel', where the axis that it runs "
                    "along is not documented; multiply x by it first"
                )
            check_dtype(smooth, "smoothScalesOptional", (self.x.dtype,), "like that of x")
            check_unblocked(smooth, "smoothScalesOptional")
            if groups is None:
                check_shape(smooth, "smoothScalesOptional", self.x.shape[-1:], "(H,)")
            else:
                check_shape(smooth, "smoothScalesOptional", (groups.size, self.x.shape[-1]), "(groups, H)")

    def _smoothed_rows(self, rows: int) -> Iterator[tuple[slice, Steps]]:
        """Yield each run of rows that shares its smooth scales, with the step that applies them."""
        if self.smooth is None:
            yield slice(rows), ()
            return
        ends = [rows] if self.group_index is None else self.group_index.array("groupIndexOptional").tolist()
        smooth = self.smooth.array("smoothScalesOptional").reshape(len(ends), 1, 1, -1)
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            if end < start:
                raise AclnnError(
                    "groupIndexOptional must hold running row counts, which are not negative and don't fall, "
                    f"got {end} after {start} at index {group}"
                )
            if start < min(end, rows):
                yield (
                    slice(start, end),
                    (Step("smoothScales", Op.MULTIPLY, smooth[group].astype(np.float32), role=Role.SMOOTHING),),
                )
        if ends[-1] < rows:
            raise AclnnError(f"groupIndexOptional must cover all {rows} rows of x, but it ends at {ends[-1]}")

    def _extremes(self, x: NDArray[Any], steps: Steps) -> tuple[Floats, Floats]:
        """Return the highest and lowest of what shares a scale, in a shape that broadcasts to x."""
        _, rows, columns = x.shape
        if self.mode == "perchannel":
            highest, lowest = find_extremes(x.swapaxes(1, 2), steps, (1, rows))
            return highest.swapaxes(1, 2), lowest.swapaxes(1, 2)
        return find_extremes(x, steps, (1 if self.mode == "pertoken" else rows, columns))

    def _symmetric(self, highest: Floats, lowest: Floats, divide: Divide) -> tuple[list[Floats], Steps]:
        amax, limit = largest_magnitude(highest, lowest), np.float32(self.limit)
        scale = amax * (_ONE / limit)
        if self.chip is ASCEND_950:
            return [scale], (Step("scale", Op.DIVIDE, scale, role=Role.QUANT_SCALE),)
        multiplier, length = divide(limit, amax), self.x.shape[-1]
        if self.group_index is not None or length > _LONGEST_SHORT_ROW[self.smooth is not None, length % 8 == 0]:
            scale = divide(_ONE, multiplier)
        return [scale], (Step("multiplier", Op.MULTIPLY, multiplier, role=Role.MULTIPLIER),)

    def _asymmetric(self, highest: Floats, lowest: Floats, divide: Divide) -> tuple[list[Floats], Steps]:
        limit = np.float32(self.limit)
        span = limit - np.float32(ELEMENTS[self.dtype].lowest or -limit)
        if self.chip is ASCEND_950:
            scale = (highest - lowest) * (_ONE / span)
            scaling = Step("scale", Op.DIVIDE, scale, role=Role.QUANT_SCALE)
        else:
            scale = np.maximum(divide(highest - lowest, span), np.float32(_SMALLEST_SCALE))
            scaling = Step("multiplier", Op.MULTIPLY, divide(_ONE, scale), role=Role.MULTIPLIER)
        offset = limit - divide(highest, scale)
        return [scale, offset], (scaling, Step("offset", Op.ADD, offset, role=Role.OFFSET))

    def jobs(self, outputs: list[NDArray[Any]], divide: Divide = np.divide) -> list[Job]:
        shape = self.x.shape
        x = self.x.array("x").reshape((-1, *shape[-2:]) if self.mode == "perchannel" else (1, -1, shape[-1]))
        problems, rows, _ = x.shape
        codes, store = code_rows(outputs[0], problems, rows), nearest(self.dtype)
        recipe = self._symmetric if self.symmetric else self._asymmetric
        jobs: list[Job] = []
        for run, smoothing in list(self._smoothed_rows(rows)):  # all of groupIndex is checked before any write
            part = x[:, run]
            vectors, steps = recipe(*self._extremes(part, smoothing), divide)
            for output, vector in zip(outputs[1:], vectors, strict=True):
                output.reshape(problems, -1, vector.shape[2])[:, run] = vector
            jobs.append(ConvertJob(part, smoothing + steps, store, codes[:, run]))
        return jobs
