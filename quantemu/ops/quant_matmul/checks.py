"""Phase 1: from descriptors to a checked problem. It is a pure function, so its results are remembered."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from quantemu.chips import ASCEND_910B, Target
from quantemu.formats import FP16, FP32, DType
from quantemu.layouts import Shape
from quantemu.ops.operands import MatrixLayout
from quantemu.ops.quant_matmul.arguments import NAMES, Call, Matrix, matrices
from quantemu.ops.quant_matmul.dtypes import choose_row
from quantemu.ops.quant_matmul.entries import Entry
from quantemu.ops.quant_matmul.formats import check_labels, check_nz_weight, fractal_width
from quantemu.ops.quant_matmul.gates import pass_gates
from quantemu.ops.quant_matmul.rows import Row, Scaling
from quantemu.ops.quant_matmul.scales import check_side_inputs
from quantemu.ops.quant_matmul.shapes import batch_shape, check_matrices, check_ranks, group_choices, orient
from quantemu.tensor import TensorDesc

_LARGEST_MATRIX = 2**56  # elements; beyond any machine, and below it no size in a kernel can overflow


@dataclass(frozen=True, eq=False)
class Problem:
    """A legal call, without its data."""

    entry: Entry
    target: Target
    row: Row
    batch: Shape
    count: int  # of matrices in out
    m: int
    n: int
    k: int
    x1_dtype: DType  # after unpacking
    x1: MatrixLayout
    x2: MatrixLayout
    out_dtype: DType
    descs: dict[str, TensorDesc]  # of the tensors in use, by name
    swaps: dict[str, int]  # see check_side_inputs
    first_scale_only: bool  # a (1, n) x2Scale, which the chip takes for a per-tensor one
    warnings: tuple[str, ...]

    @cached_property
    def feasible(self) -> bool:
        return max(self.count * self.m, self.n) * self.k < _LARGEST_MATRIX

    @cached_property
    def inputs(self) -> tuple[tuple[int, str], ...]:
        """The position in `NAMES` and the name of each input in use."""
        return tuple((position, name) for position, name in enumerate(NAMES[:-1]) if name in self.descs)


def _reads_first_scale_only(call: Call, row: Row) -> bool:
    return row.scaling is Scaling.CHANNEL and len(call.descs["x2Scale"].shape) == 2


def _warnings(call: Call, row: Row, x2: Matrix) -> tuple[str, ...]:
    if call.chip is not ASCEND_910B:
        return ()
    descs, refused = call.descs, []
    if row.scaling is Scaling.CHANNEL and "x1Scale" in descs and len(descs["x1Scale"].shape) == 2:
        refused.append(f"an x1Scale of shape {descs['x1Scale'].shape} rather than (m,)")
    if row.number == 3 and call.group_size and descs["x2Scale"].dtype is FP32:
        refused.append(f"groupSize {call.group_size} rather than 0 beside a float32 x2Scale")
    if row.scaling is Scaling.BLOCK:
        conditions = {
            "a float16 out": descs["out"].dtype is FP16,
            "a call without a bias": "bias" not in descs,
            "an x2 that is not transposed": not (x2.transposed or x2.either_way),
        }
        refused += [f"{what} in mode {row.mode}" for what, holds in conditions.items() if holds]
    messages = []
    if refused:
        messages.append(
            f"this call won't deploy: the manual allows it, but the vendor's code for {call.chip} refuses "
            + ", and ".join(refused)
        )
    if _reads_first_scale_only(call, row):
        messages.append(
            f"{call.called('x2Scale')} of shape {descs['x2Scale'].shape} is a per-tensor scale on {call.chip}: "
            "its first element serves every column. Pass shape (n,) for a scale per channel"
        )
    return tuple(messages)


def _layout(matrix: Matrix, batch: Shape, c0: int = 0) -> MatrixLayout:
    k_axis = -1 if (matrix.name == "x1") != matrix.flag else -2
    return MatrixLayout(matrix.desc, matrix.dtype, batch, k_axis, matrix.folded, c0)


@lru_cache(1024)
def check(
    entry: Entry,
    target: Target,
    transpose_x1: bool,
    transpose_x2: bool,
    group_size: int | None,
    *descs: TensorDesc | None,
) -> Problem | None:
    """Return the problem, or None for a call with nothing to do. `descs` are in the order of `NAMES`."""
    present = {name: desc for name, desc in zip(NAMES, descs, strict=True) if desc is not None}
    call = pass_gates(Call(entry, target.chip, present, transpose_x1, transpose_x2, group_size))
    if call is None:
        return None
    check_ranks(call)
    check_labels(call)
    x1, x2 = matrices(call)
    row = choose_row(call, x1, x2)
    x1, x2 = orient(call, row, x1, x2)
    batch = check_matrices(call, row, x1, x2)
    if call.reads_nz:
        check_nz_weight(call, x1, x2)
    return Problem(
        entry,
        target,
        row,
        batch,
        prod(batch),
        x1.lines,
        x2.lines,
        x1.k,
        x1.dtype,
        _layout(x1, batch),
        _layout(x2, batch, fractal_width(x1, x2) if call.reads_nz else 0),
        call.descs["out"].dtype,
        call.descs,
        check_side_inputs(call, row, x1, x2, batch, group_choices(call, row, x1, x2)),
        _reads_first_scale_only(call, row),
        _warnings(call, row, x2),
    )


@lru_cache(1024)
def product_shape(
    entry: Entry, target: Target, x1: TensorDesc, x2: TensorDesc, transpose_x1: bool, transpose_x2: bool
) -> Shape:
    """Return the shape of out for these matrices."""
    left, right = matrices(Call(entry, target.chip, {"x1": x1, "x2": x2}, transpose_x1, transpose_x2, None))
    return (*batch_shape(left, right), left.lines, right.lines)
