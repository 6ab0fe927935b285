"""The checks that come before a mode is chosen. Their order decides which status a bad call gets."""

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, INT4, INT8, INT32, Format
from quantemu.ops.checks import check_absent, check_rank
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.matrices import is_v5, is_weight_nz, matrices, mode_named, reads_nz
from quantemu.ops.quant_matmul.shapes import check_nz_weight, group_choices, orient

_V5_REFUSED_ON_950 = (
    Format.ACL_FORMAT_FRACTAL_NZ,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_32,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_4,
)
_EMPTY_MEANS_ABSENT = ("x1Offset", "yScale", "yOffset")
PACK_A8W4 = "aclnnQuantMatmulV5 takes an INT4 x2 beside an INT8 x1 only packed into INT32, as pack_int4 does"


def _is_integer_pair(call: Call, carrier_only: bool = True) -> bool:
    carriers = (INT32,) if carrier_only and mode_named(call, "a8w4-channel").needs_carrier else (INT32, INT4)
    return call["x1"].dtype is INT8 and call["x2"].dtype in carriers


def _is_float_pair(call: Call) -> bool:
    return call["x1"].dtype in (E4M3, E5M2) and call["x2"].dtype is E2M1


def _is_a8w4(call: Call) -> bool:
    if is_v5(call):
        return _is_integer_pair(call) or _is_float_pair(call)
    packed_float = (call["x1"].dtype, call["x2"].dtype) == (E4M3, FP32)
    return _is_integer_pair(call, carrier_only=False) or _is_float_pair(call) or packed_float


def _check_v5_absences(call: Call) -> None:
    # The chip answers with the null-pointer status when an argument should have been null.
    status = Status.ACLNN_ERR_PARAM_NULLPTR
    why = f"when x1 is {call['x1'].dtype.name} and x2 is {call['x2'].dtype.name}"
    if _is_integer_pair(call, carrier_only=False) and not _is_integer_pair(call):
        why += f" ({PACK_A8W4})"
    check_absent(call["x1Offset"], "x1Offset", "or empty, since no mode uses it", status)
    unused = "x2Offset" if _is_a8w4(call) else "yScale"
    check_absent(call[unused], unused, why, status)
    if not _is_integer_pair(call):
        check_absent(call["yOffset"], "yOffset", why, status)


def _check_weight_nz(call: Call) -> None:
    """Check what WeightNz does even for an empty call. Choosing a mode covers the rest of its unused arguments."""
    check_absent(call["x1Offset"], "x1Offset", "or empty, since no mode uses it")
    x1, x2 = matrices(call)
    check_nz_weight(call, x1, x2)
    if _is_a8w4(call):
        return
    check_absent(call["yScale"], "yScale", "unless x1 is FP8 and x2 is FP4")
    check_absent(call["yOffset"], "yOffset", "unless x1 is INT8 and x2 is INT4")
    ranks = {name: len(call[name].shape) for name in ("x1Scale", "x2Scale") if call[name]}
    integers = x1.dtype in (INT8, INT4)
    if call["groupSize"] and (integers or len(ranks) < 2 or min(ranks.values()) < 2):
        raise AclnnError(f"groupSize must be 0 when the scales are not grouped, got {call['groupSize']}")
    if call.chip is ASCEND_950 and x1.dtype is INT8 and x2.dtype is INT8:
        for name in ranks:
            check_rank(call[name], f"beside an INT8 NZ x2, {name}", 1)


def _is_empty_call(call: Call) -> bool:
    if _is_a8w4(call) or min(len(call["x1"].shape), len(call["x2"].shape)) < 2:
        return False
    x1, x2 = matrices(call)
    return x1.lines == 0 or (x2.lines == 0 and not reads_nz(call) and not x2.desc.is_nz)


def _refuse_other_chips_a8w4(call: Call) -> None:
    if call.chip is ASCEND_950 and _is_integer_pair(call, carrier_only=False):
        mode = mode_named(call, "a8w4-channel" if len(call["x2Scale"].shape) == 1 else "a8w4-group")
    elif call.chip is ASCEND_910B and _is_float_pair(call):
        scales = (call["x1Scale"].dtype if call["x1Scale"] else None, call["x2Scale"].dtype)
        if scales not in ((E8M0, E8M0), (None, FP16), (None, BF16)):
            raise AclnnError(
                "x1Scale and x2Scale must both be E8M0, or None and a 16-bit float, when x1 is FP8 and x2 is FP4, "
                f"got {call['x1Scale']} and {call['x2Scale']}"
            )
        mode = mode_named(call, "mx-a8w4" if scales[1] is E8M0 else "fp8-fp4-group")
    else:
        return
    for name in ("x1", "x2", "out"):
        check_rank(call[name], f"in mode {mode.name}, {name}", 2)
    group_choices(call, mode, *orient(call, mode, *matrices(call)))
    raise AclnnError(
        f"x1 of {call['x1'].dtype.name} with x2 of {call['x2'].dtype.name} runs only on {mode.chips[0]}, "
        f"but the chip is {call.chip}",
        Status.ACLNN_ERR_RUNTIME_ERROR,
    )


def check_v5_format(call: Call) -> None:
    """Ascend950 does this even before it looks for null tensors."""
    if is_v5(call) and call.chip is ASCEND_950 and call["x2"] and call["x2"].format in _V5_REFUSED_ON_950:
        raise AclnnError(f"x2 must be ND on {call.chip}, got {call['x2'].format.name}; use aclnnQuantMatmulWeightNz")


def has_work(call: Call) -> bool:
    """Run the checks, and drop the placeholder tensors. Return False if the call succeeds with nothing to do."""
    call.update({name: None for name in _EMPTY_MEANS_ABSENT if call[name] and not call[name].size})
    if is_v5(call):
        _check_v5_absences(call)
    elif is_weight_nz(call):
        _check_weight_nz(call)
    if call.chip is ASCEND_950 and _is_empty_call(call):
        return False
    if is_v5(call):
        _refuse_other_chips_a8w4(call)
        if _is_integer_pair(call, carrier_only=False) and not _is_integer_pair(call):
            raise AclnnError(f"x2 must be ACL_INT32, got ACL_INT4: {PACK_A8W4}")
    return True
