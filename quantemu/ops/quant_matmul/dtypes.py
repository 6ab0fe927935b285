"""Choosing a call's mode from its dtypes, and saying which argument rules every mode out."""

from collections.abc import Iterable

from quantemu.errors import AclnnError
from quantemu.formats import INT4, INT8, DType
from quantemu.ops.checks import choose_by_dtypes, listed
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.matrices import Matrix, modes_of, reads_nz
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


def _listed(dtypes: Iterable[DType | None]) -> str:
    return listed(dict.fromkeys(dtypes))


def _choices(call: Call, mode: MatmulMode, name: str) -> Choices:
    if name == "bias" and mode.is_a8w4 and len(mode.bias) > 1:
        return None, call.dtype("out")
    choices: Choices = getattr(mode, _COLUMNS[name])
    return choices


def _modes_for_pair(call: Call, x1: Matrix, x2: Matrix) -> list[MatmulMode]:
    pair = (x1.dtype, x2.dtype)
    if modes := [mode for mode in modes_on(call.chip, modes_of(call)) if pair in mode.pairs]:
        return modes
    pairs = [known for mode in modes_on(call.chip, modes_of(call)) for known in mode.pairs]
    seen = f"{x1.desc.dtype.name} and {x2.desc.dtype.name}"
    if any(pair in mode.pairs for mode in modes_of(call)):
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
