"""Choosing a call's mode, and the checks that come before that. Their order decides which status a bad call gets."""

from collections.abc import Iterable
from typing import cast

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, INT4, INT8, INT32, DType, Format
from quantemu.ops.checks import check_absent, check_rank, choose_by_dtypes, listed
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.matrices import Matrix, is_v5, is_weight_nz, matrices, reads_nz
from quantemu.ops.quant_matmul.modes import (
    SUPPORTED,
    V3,
    V4,
    V5,
    WEIGHT_NZ,
    Choices,
    MatmulMode,
    Scaling,
    modes_on,
    refused_dtypes,
)
from quantemu.ops.quant_matmul.shapes import check_nz_weight, group_choices, orient

_V5_REFUSED_ON_950 = (
    Format.ACL_FORMAT_FRACTAL_NZ,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_32,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_4,
)
_EMPTY_MEANS_ABSENT = ("x1Offset", "yScale", "yOffset")
PACK_A8W4 = "aclnnQuantMatmulV5 takes an INT4 x2 beside an INT8 x1 only packed into INT32, as pack_int4 does"
# Arguments narrow the modes in this order, which puts the blame where users expect it.
_COLUMNS = {
    "x1Scale": "x1_scale",
    "out": "out",
    "x2Scale": "x2_scale",
    "bias": "bias",
    "x2Offset": "x2_offset",
    "yScale": "y_scale",
    "yOffset": "y_offset",
}


def _modes_of(call: Call) -> tuple[MatmulMode, ...]:
    return cast(tuple[MatmulMode, ...], call.operator.modes)


def _mode_named(call: Call, name: str) -> MatmulMode:
    return next(mode for mode in _modes_of(call) if mode.name == name)


def _is_integer_pair(call: Call, carrier_only: bool = True) -> bool:
    carriers = (INT32,) if carrier_only and _mode_named(call, "a8w4-channel").needs_carrier else (INT32, INT4)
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
        mode = _mode_named(call, "a8w4-channel" if len(call["x2Scale"].shape) == 1 else "a8w4-group")
    elif call.chip is ASCEND_910B and _is_float_pair(call):
        scales = (call["x1Scale"].dtype if call["x1Scale"] else None, call["x2Scale"].dtype)
        if scales not in ((E8M0, E8M0), (None, FP16), (None, BF16)):
            raise AclnnError(
                "x1Scale and x2Scale must both be E8M0, or None and a 16-bit float, when x1 is FP8 and x2 is FP4, "
                f"got {call['x1Scale']} and {call['x2Scale']}"
            )
        mode = _mode_named(call, "mx-a8w4" if scales[1] is E8M0 else "fp8-fp4-group")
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


def _listed(dtypes: Iterable[DType | None]) -> str:
    return listed(dict.fromkeys(dtypes))


def _choices(call: Call, mode: MatmulMode, name: str) -> Choices:
    if name == "bias" and mode.is_a8w4 and len(mode.bias) > 1:
        return None, call.dtype("out")
    choices: Choices = getattr(mode, _COLUMNS[name])
    return choices


def _modes_for_pair(call: Call, x1: Matrix, x2: Matrix) -> list[MatmulMode]:
    pair = (x1.dtype, x2.dtype)
    if modes := [mode for mode in modes_on(call.chip, _modes_of(call)) if pair in mode.pairs]:
        return modes
    pairs = [known for mode in modes_on(call.chip, _modes_of(call)) for known in mode.pairs]
    seen = f"{x1.desc.dtype.name} and {x2.desc.dtype.name}"
    if any(pair in mode.pairs for mode in _modes_of(call)):
        raise AclnnError(
            f"x1 and x2 must have dtypes that {call.chip} multiplies, got {seen}, which the other chip does"
        )
    if partners := [right for left, right in pairs if left is x1.dtype]:
        raise AclnnError(f"x2 must be {_listed(partners)} when x1 is {x1.dtype.name}, got {x2.desc.dtype.name}")
    raise AclnnError(f"x1 must be {_listed(left for left, _ in pairs)} on {call.chip}, got {x1.desc.dtype.name}")


def _is_grouped(call: Call, x1: Matrix, x2: Matrix) -> bool:
    rank = len(call["x2Scale"].shape)
    if (x1.dtype, x2.dtype) == (INT8, INT4):
        return rank != 1
    return bool(rank >= 2 and call["x1Scale"] and call["x1Scale"].ndim >= 2)


def _check_supported(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> None:
    nz = reads_nz(call)
    takers = [
        version
        for version in (V5, WEIGHT_NZ, V4, V3)
        if mode.name in SUPPORTED.get((version, call.chip, nz), ())
        and not {x1.dtype, x2.dtype} & {*refused_dtypes(version, call.chip, nz)}
    ]
    if call.operator.name not in takers:
        raise AclnnError(
            f"{call.operator.name} on {call.chip} doesn't take mode {mode.name} with x1 of {x1.dtype.name} and an "
            f"{'NZ' if nz else 'ND'} x2 of {x2.dtype.name}; "
            + (f"{takers[0]} does" if takers else "x2 must be ND for that")
        )


def choose_mode(call: Call, x1: Matrix, x2: Matrix) -> MatmulMode:
    """Return the one mode that the call's dtypes and scale ranks select."""
    excluded = (Scaling.CHANNEL,) if _is_grouped(call, x1, x2) else (Scaling.GROUP, Scaling.BLOCK)
    modes = [mode for mode in _modes_for_pair(call, x1, x2) if mode.scaling not in excluded]
    when = f"on {call.chip} when x1 is {x1.dtype.name}, x2 is {x2.dtype.name}"
    when += ", the scales have two or more axes" if Scaling.CHANNEL in excluded else ""
    keys = {call.called(key): key for key in _COLUMNS}
    dtypes = {name: call[key] and call[key].dtype for name, key in keys.items()}
    mode = choose_by_dtypes(modes, dtypes, lambda mode, name: _choices(call, mode, keys[name]), when)
    _check_supported(call, mode, x1, x2)
    return mode
