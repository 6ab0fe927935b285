"""The checks that come before a row is chosen. Their order decides which status a bad call gets."""

from dataclasses import replace

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, INT4, INT8, INT32, Format
from quantemu.ops.quant_matmul.arguments import Call, matrices
from quantemu.ops.quant_matmul.formats import check_nz_weight
from quantemu.ops.quant_matmul.rows import row_numbered
from quantemu.ops.quant_matmul.shapes import group_choices, orient
from quantemu.tensor import required

_V5_REFUSED_ON_950 = (
    Format.ACL_FORMAT_FRACTAL_NZ,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_32,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_4,
)
_EMPTY_MEANS_ABSENT = ("x1Offset", "yScale", "yOffset")
PACK_A8W4 = "aclnnQuantMatmulV5 takes an INT4 x2 beside an INT8 x1 only packed into INT32, as pack_int4 does"


def _is_integer_pair(call: Call, carrier_only: bool = True) -> bool:
    carriers = (INT32,) if carrier_only and not call.entry.logical else (INT32, INT4)
    return call.descs["x1"].dtype is INT8 and call.descs["x2"].dtype in carriers


def _is_float_pair(call: Call) -> bool:
    return call.descs["x1"].dtype in (E4M3, E5M2) and call.descs["x2"].dtype is E2M1


def _is_a8w4(call: Call) -> bool:
    if call.is_v5:
        return _is_integer_pair(call) or _is_float_pair(call)
    packed_float = (call.descs["x1"].dtype, call.descs["x2"].dtype) == (E4M3, FP32)
    return _is_integer_pair(call, carrier_only=False) or _is_float_pair(call) or packed_float


def _must_be_absent(call: Call, name: str, why: str, status: Status = Status.ACLNN_ERR_PARAM_INVALID) -> None:
    if name in call.descs:
        raise AclnnError(f"{name} must be None {why}, got {call.descs[name]}", status)


def _check_v5_absences(call: Call) -> None:
    # The chip answers with the null-pointer status when an argument should have been null.
    status = Status.ACLNN_ERR_PARAM_NULLPTR
    why = f"when x1 is {call.descs['x1'].dtype.name} and x2 is {call.descs['x2'].dtype.name}"
    if _is_integer_pair(call, carrier_only=False) and not _is_integer_pair(call):
        why += f" ({PACK_A8W4})"
    _must_be_absent(call, "x1Offset", "or empty, since no mode uses it", status)
    _must_be_absent(call, "x2Offset" if _is_a8w4(call) else "yScale", why, status)
    if not _is_integer_pair(call):
        _must_be_absent(call, "yOffset", why, status)


def _check_weight_nz(call: Call) -> None:
    """Check what WeightNz does even for an empty call. Choosing a row covers the rest of its unused arguments."""
    descs = call.descs
    _must_be_absent(call, "x1Offset", "or empty, since no mode uses it")
    if descs["x2"].from_numpy and not descs["x2"].is_nz:
        raise AclnnError("x2 must be FRACTAL_NZ, got a plain array, which has no format; convert it with to_nz")
    x1, x2 = matrices(call)
    check_nz_weight(call, x1, x2)
    if _is_a8w4(call):
        return
    _must_be_absent(call, "yScale", "unless x1 is FP8 and x2 is FP4")
    _must_be_absent(call, "yOffset", "unless x1 is INT8 and x2 is INT4")
    ranks = {name: len(descs[name].shape) for name in ("x1Scale", "x2Scale") if name in descs}
    integers = x1.dtype in (INT8, INT4)
    if call.group_size and (integers or len(ranks) < 2 or min(ranks.values()) < 2):
        raise AclnnError(f"groupSize must be 0 when the scales are not grouped, got {call.group_size}")
    if call.chip is ASCEND_950 and x1.dtype is INT8 and x2.dtype is INT8:
        for name, rank in ranks.items():
            if rank != 1:
                raise AclnnError(f"{name} must have one axis beside an INT8 NZ x2, got shape {descs[name].shape}")


def _is_empty_call(call: Call) -> bool:
    if _is_a8w4(call) or min(len(call.descs["x1"].shape), len(call.descs["x2"].shape)) < 2:
        return False
    x1, x2 = matrices(call)
    return x1.lines == 0 or (x2.lines == 0 and not call.reads_nz and not x2.desc.is_nz)


def _refuse_other_chips_a8w4(call: Call) -> None:
    descs = call.descs
    if call.chip is ASCEND_950 and _is_integer_pair(call, carrier_only=False):
        row = row_numbered(10 if len(descs["x2Scale"].shape) == 1 else 11)
    elif call.chip is ASCEND_910B and _is_float_pair(call):
        scales = (descs["x1Scale"].dtype if "x1Scale" in descs else None, descs["x2Scale"].dtype)
        if scales not in ((E8M0, E8M0), (None, FP16), (None, BF16)):
            raise AclnnError(
                "x1Scale and x2Scale must both be E8M0, or None and a 16-bit float, when x1 is FP8 and x2 is FP4, "
                f"got {descs.get('x1Scale')} and {descs['x2Scale']}"
            )
        row = row_numbered(16 if scales[1] is E8M0 else 17)
    else:
        return
    for name in ("x1", "x2", "out"):
        if len(descs[name].shape) != 2:
            raise AclnnError(f"{name} must have 2 axes in mode {row.mode}, got shape {descs[name].shape}")
    group_choices(call, row, *orient(call, row, *matrices(call)))
    raise AclnnError(
        f"x1 of {descs['x1'].dtype.name} with x2 of {descs['x2'].dtype.name} runs only on {row.chips[0]}, "
        f"but the chip is {call.chip}",
        Status.ACLNN_ERR_RUNTIME_ERROR,
    )


def pass_gates(call: Call) -> Call | None:
    """Return the call without its placeholder tensors, or None if it succeeds with nothing to do."""
    weight = call.descs.get("x2")
    if call.is_v5 and call.chip is ASCEND_950 and weight is not None and weight.format in _V5_REFUSED_ON_950:
        raise AclnnError(f"x2 must be ND on {call.chip}, got {weight.format.name}; use aclnnQuantMatmulWeightNz")
    for name in ("x1", "x2", "x2Scale", "out"):
        required(call.descs.get(name), call.called(name))
    call = replace(call, descs={n: desc for n, desc in call.descs.items() if desc.size or n not in _EMPTY_MEANS_ABSENT})
    if call.is_v5:
        _check_v5_absences(call)
    elif call.is_weight_nz:
        _check_weight_nz(call)
    if call.chip is ASCEND_950 and _is_empty_call(call):
        return None
    if call.is_v5:
        _refuse_other_chips_a8w4(call)
        if _is_integer_pair(call, carrier_only=False) and not _is_integer_pair(call):
            raise AclnnError(f"x2 must be ACL_INT32, got ACL_INT4: {PACK_A8W4}")
    return call
