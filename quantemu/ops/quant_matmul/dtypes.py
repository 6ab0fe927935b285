"""Choosing a call's row from its dtypes, and saying which argument rules every row out."""

from collections.abc import Iterable

from quantemu.errors import AclnnError
from quantemu.formats import FP32, INT4, INT8, UINT64, DType
from quantemu.ops.checks import listed
from quantemu.ops.quant_matmul.arguments import Call, Matrix
from quantemu.ops.quant_matmul.entries import ENTRIES
from quantemu.ops.quant_matmul.rows import ROWS, Choices, Row, Scaling, rows_on

# Arguments narrow the rows in this order, which puts the blame where users expect it.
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


def _choices(call: Call, row: Row, name: str) -> Choices:
    if name == "bias" and row.is_a8w4 and len(row.bias) > 1:
        return None, call.descs["out"].dtype
    choices: Choices = getattr(row, _COLUMNS[name])
    return (None, *choices) if name == "yOffset" and call.entry.logical else choices


def _rows_for_pair(call: Call, x1: Matrix, x2: Matrix) -> list[Row]:
    pair = (x1.dtype, x2.dtype)
    if rows := [row for row in rows_on(call.chip) if pair in row.pairs]:
        return rows
    pairs = [known for row in rows_on(call.chip) for known in row.pairs]
    seen = f"{x1.desc.dtype.name} and {x2.desc.dtype.name}"
    if any(pair in row.pairs for row in ROWS):
        raise AclnnError(
            f"x1 and x2 must have dtypes that {call.chip} multiplies, got {seen}, which the other chip does"
        )
    if partners := [right for left, right in pairs if left is x1.dtype]:
        raise AclnnError(f"x2 must be {_listed(partners)} when x1 is {x1.dtype.name}, got {x2.desc.dtype.name}")
    raise AclnnError(f"x1 must be {_listed(left for left, _ in pairs)} on {call.chip}, got {x1.desc.dtype.name}")


def _is_grouped(call: Call, x1: Matrix, x2: Matrix) -> bool:
    rank = len(call.descs["x2Scale"].shape)
    if (x1.dtype, x2.dtype) == (INT8, INT4):
        return rank != 1
    return rank >= 2 and "x1Scale" in call.descs and len(call.descs["x1Scale"].shape) >= 2


def _check_offered(call: Call, row: Row, x1: Matrix, x2: Matrix) -> None:
    offers = {entry.name: entry.offer(call.chip, call.reads_nz) for entry in ENTRIES}
    takers = [
        name for name, (rows, less) in offers.items() if row.number in rows and not {x1.dtype, x2.dtype} & {*less}
    ]
    if call.entry.name not in takers:
        raise AclnnError(
            f"{call.entry.name} on {call.chip} doesn't take mode {row.mode} with x1 of {x1.dtype.name} and an "
            f"{'NZ' if call.reads_nz else 'ND'} x2 of {x2.dtype.name}; "
            + (f"{takers[0]} does" if takers else "x2 must be ND for that")
        )


def choose_row(call: Call, x1: Matrix, x2: Matrix) -> Row:
    """Return the one row that the call's dtypes and scale ranks select."""
    excluded = (Scaling.CHANNEL,) if _is_grouped(call, x1, x2) else (Scaling.GROUP, Scaling.BLOCK)
    rows = [row for row in _rows_for_pair(call, x1, x2) if row.scaling not in excluded]
    given = [f"x1 is {x1.dtype.name}", f"x2 is {x2.dtype.name}"]
    if Scaling.CHANNEL in excluded:
        given.append("the scales have two or more axes")
    for name in _COLUMNS:
        dtype = call.descs[name].dtype if name in call.descs else None
        fitting = [row for row in rows if dtype in _choices(call, row, name)]
        if not fitting:
            choices = [choice for row in rows for choice in _choices(call, row, name)]
            packs_floats = call.entry.logical and UINT64 in choices and dtype is not FP32
            wanted = _listed([FP32, *choices] if packs_floats else choices)
            raise AclnnError(
                f"{call.called(name)} must be {wanted} on {call.chip} when {', '.join(given)}; got {_listed([dtype])}"
            )
        if len(fitting) < len(rows):
            given.append(f"{name} is {_listed([dtype])}")
        rows = fitting
    _check_offered(call, rows[0], x1, x2)
    return rows[0]
