"""aclnnDynamicMxQuant: an E8M0 scale for each block along one axis."""

from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, FP32, DType
from quantemu.jobs import MX_BLOCK, MxJob, MxRule, Quantize, Rounding
from quantemu.layouts import mx_scale_shape
from quantemu.ops.checks import as_axis, as_float32, check_choice, check_dtype, check_rank, check_unblocked
from quantemu.ops.mx_rules import HIGHEST_DST_TYPE_MAX, LOWEST_DST_TYPE_MAX, SCALE_ALGS, mx_rule
from quantemu.ops.plan import warn
from quantemu.ops.quantizers.base import Divide, Job, Quantizer
from quantemu.ops.quantizers.codes import FLOAT_INPUTS, codes_result
from quantemu.ops.results import Result
from quantemu.tensor import Tensor, as_int, as_str

_FP8_MODES = {"rint": Rounding.NEAREST_EVEN}
_FP4_MODES = {"rint": Rounding.NEAREST_EVEN, "round": Rounding.NEAREST_AWAY, "floor": Rounding.DOWN}
ROUND_MODES = {E4M3: _FP8_MODES, E5M2: _FP8_MODES, E2M1: _FP4_MODES, E1M2: _FP4_MODES}
LARGEST_BLOCK = 1024


def _check_block(x: Tensor, axis: int, block: int, scale_alg: int) -> None:
    if block % MX_BLOCK or not 0 < block <= LARGEST_BLOCK:
        raise AclnnError(f"blocksize must be a multiple of 32 from 32 to {LARGEST_BLOCK}, got {block}")
    if scale_alg == 2:
        check_choice(block, "blocksize", (MX_BLOCK,), "with scaleAlg 2")
    if x.dtype is FP32:
        check_choice(block, "blocksize", (MX_BLOCK,), "for a float32 x")
        if x.shape[axis] < MX_BLOCK:
            raise AclnnError(f"a float32 x must have at least 32 elements along axis {axis}, got shape {x.shape}")


def _scale_rule(dtype: DType, scale_alg: int, dst_type_max: object, max_low_bound: object, truncate: bool) -> MxRule:
    limit, floor = as_float32(dst_type_max, "dstTypeMax"), as_float32(max_low_bound, "maxLowBound")
    if limit and not (dtype is E2M1 and LOWEST_DST_TYPE_MAX <= limit <= HIGHEST_DST_TYPE_MAX):
        raise AclnnError(f"dstTypeMax must be 0, or 6 to 12 for E2M1, got {limit:g} with dstType {dtype.name}")
    if not 0 <= floor < inf:
        raise AclnnError(f"maxLowBound must be finite and not negative, got {floor:g}")
    for name, value, user in (("dstTypeMax", limit, 2), ("maxLowBound", floor, 1)):
        if value and scale_alg != user:
            warn(f"{name} = {value:g} is ignored: it applies to scaleAlg {user} only, and scaleAlg is {scale_alg}")
    rule = mx_rule(dtype, scale_alg, limit)
    if scale_alg == 2:
        return rule._replace(subnormal_carry=False, truncate_amax=truncate)
    return rule._replace(lowest_amax=floor) if floor and scale_alg == 1 else rule


class MxQuantizer(Quantizer):
    def __init__(
        self,
        x: Tensor,
        axis: object,
        round_mode: object,
        dst_type: DType,
        block: object,
        scale_alg: object,
        dst_type_max: object = 0.0,
        max_low_bound: object = 0.0,
    ) -> None:
        check_dtype(x, "x", FLOAT_INPUTS)
        check_rank(x, "x", 1, 7)
        check_unblocked(x, "x")
        self.x, self.axis, self.block = x, as_axis(axis, x, "x"), as_int(block, "blocksize")
        modes, for_dtype = ROUND_MODES[check_choice(dst_type, "dstType", ROUND_MODES)], f"for dstType {dst_type.name}"
        mode = check_choice(as_str(round_mode, "roundModeOptional") or "rint", "roundModeOptional", modes, for_dtype)
        algorithm = check_choice(as_int(scale_alg, "scaleAlg"), "scaleAlg", SCALE_ALGS[dst_type], for_dtype)
        _check_block(x, self.axis, self.block, algorithm)
        truncate = x.dtype is FP32 and self.axis == x.ndim - 1
        self.rule = _scale_rule(dst_type, algorithm, dst_type_max, max_low_bound, truncate)
        self.store = Quantize(dst_type, modes[mode])

        self.inputs = [("x", x)]
        scales = Result("mxscaleOut", E8M0, mx_scale_shape(x.shape, self.axis, self.block))
        self.results = [codes_result("yOut", dst_type, x.shape), scales]

    def jobs(self, outputs: list[NDArray[Any]], divide: Divide = np.divide) -> list[Job]:
        codes, scales = (output.reshape(-1).view(np.uint8) for output in outputs)
        shape = self.x.shape
        outer, inner = prod(shape[: self.axis]), prod(shape[self.axis + 1 :])
        x = self.x.array("x").reshape(outer, -1, inner)
        return [MxJob(x, self.block, self.rule, self.store, codes, scales.reshape(outer, -1, inner, 2))]
