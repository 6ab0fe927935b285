"""aclnnDynamicBlockQuant: a float32 scale for each tile."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import FP32, HIF8, INT8, DType
from quantemu.jobs import ConvertJob, Op, Role, Step
from quantemu.layouts import Shape, ceil_div
from quantemu.ops.checks import as_float32, check_choice, check_dtype, check_not_empty, check_rank, check_unblocked
from quantemu.ops.quantizers.base import Divide, Job, Quantizer, find_extremes, largest_magnitude
from quantemu.ops.quantizers.codes import FLOAT8_CODES, FLOAT_INPUTS, code_rows, nearest, scale_limit
from quantemu.ops.results import Result
from quantemu.tensor import Tensor, as_int, as_str


class Support(NamedTuple):
    outputs: tuple[DType, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


SUPPORT = {
    ASCEND_910B: Support((INT8,), rows=(1,), columns=(128,)),
    ASCEND_950: Support((INT8, *FLOAT8_CODES), rows=(1, 64, 128, 256, 512), columns=(64, 128, 192, 256)),
}

_ONE = np.float32(1)


def scale_shape(shape: Shape, tile: tuple[int, int]) -> Shape:
    """Return the shape of the scales of an x of `shape`."""
    return (*shape[:-2], ceil_div(shape[-2], tile[0]), ceil_div(shape[-1], tile[1]))


class BlockQuantizer(Quantizer):
    def __init__(
        self,
        chip: Chip,
        x: Tensor,
        min_scale: object,
        round_mode: object,
        dst_type: DType,
        rows: object,
        columns: object,
        dst_type_max: object = 0.0,
    ) -> None:
        support, on_chip = SUPPORT[chip], f"on {chip.value}"
        check_dtype(x, "x", FLOAT_INPUTS)
        check_rank(x, "x", 2, 3)
        check_not_empty(x, "x")
        check_unblocked(x, "x")
        self.chip, self.x = chip, x
        self.dtype = check_choice(dst_type, "dstType", support.outputs, on_chip)
        if as_str(round_mode, "roundModeOptional"):
            mode = "round" if dst_type is HIF8 else "rint"
            check_choice(round_mode, "roundModeOptional", (mode,), f"for dstType {dst_type.name}")
        self.tile = (
            check_choice(as_int(rows, "rowBlockSize"), "rowBlockSize", support.rows, on_chip),
            check_choice(as_int(columns, "colBlockSize"), "colBlockSize", support.columns, on_chip),
        )
        floor = as_float32(min_scale, "minScale")
        if not floor >= 0:
            raise AclnnError(f"minScale must be 0 or more, got {floor:g}")
        self.min_scale = abs(floor)  # -0 would make the cap -inf
        self.limit = scale_limit(dst_type, dst_type_max)

        self.inputs = [("x", x)]
        self.results = [Result("yOut", dst_type, x.shape), Result("scaleOut", FP32, scale_shape(x.shape, self.tile))]

    def jobs(self, outputs: list[NDArray[Any]], divide: Divide = np.divide) -> list[Job]:
        codes, scales = outputs
        x = self.x.array("x").reshape(-1, *self.x.shape[-2:])
        amax = largest_magnitude(*find_extremes(x, (), self.tile))
        limit, min_scale = np.float32(self.limit), np.float32(self.min_scale)
        cap = _ONE / min_scale
        if self.chip is ASCEND_950:
            scale = divide(amax, limit)
            if self.min_scale:
                scale = np.where(np.isfinite(scale), np.minimum(scale, cap), scale)
            step = Step("scale", Op.DIVIDE, scale, tile=self.tile, role=Role.QUANT_SCALE)
        else:
            scale = np.minimum(amax * (_ONE / limit), cap)
            step = Step(
                "multiplier",
                Op.MULTIPLY,
                np.maximum(divide(_ONE, amax) * limit, min_scale),
                tile=self.tile,
                role=Role.MULTIPLIER,
            )
        scales[...] = scale.reshape(scales.shape)
        return [ConvertJob(x, (step,), nearest(self.dtype), code_rows(codes, *x.shape[:2]))]
