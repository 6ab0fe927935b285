"""The rules on the matrices' shapes and transposition, and on groupSize."""

from itertools import zip_longest

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, INT4, INT8
from quantemu.layouts import Shape
from quantemu.ops.quant_matmul.arguments import Call, Matrix
from quantemu.ops.quant_matmul.rows import INNER_LIMIT, GroupSize, Row, Scaling, pack_group_size, unpack_group_size


def check_ranks(call: Call) -> None:
    for name, desc in call.descs.items():
        if name in ("x1", "x2", "out") and not 2 <= len(desc.shape) <= 6:
            raise AclnnError(f"{name} must have 2 to 6 axes, got shape {desc.shape}")
        if not desc.size:
            raise AclnnError(f"{call.called(name)} must not be empty, got shape {desc.shape}")


def orient(call: Call, row: Row, x1: Matrix, x2: Matrix) -> tuple[Matrix, Matrix]:
    """Return the matrices as the row needs them transposed."""
    why, any_layout = f"in mode {row.mode} on {call.chip}", call.entry.logical
    if row.unbatched:
        x1 = x1.oriented(False, why, any_layout)
    elif x2.dtype is INT4:
        x1 = x1.oriented(False, "when x2 is INT4", any_layout)
    elif call.reads_nz and call.chip is ASCEND_950 and (row.number in (13, 14) or x1.dtype is E2M1):
        x1 = x1.oriented(False, f"beside an NZ x2 {why}", any_layout)
    wanted = row.transpose_nz if call.reads_nz and row.transpose_nz is not None else row.transpose_x2
    return x1, x2 if wanted is None else x2.oriented(wanted, why, any_layout)


def batch_shape(x1: Matrix, x2: Matrix) -> Shape:
    """Check that the matrices can be multiplied, and return their broadcast batch axes."""
    if x1.k != x2.k:
        raise AclnnError(
            f"x1 and x2 must have the same k, got {x1.k} from x1 ({x1.desc}, transposeX1 = {x1.flag}) "
            f"and {x2.k} from x2 ({x2.desc}, transposeX2 = {x2.flag})"
        )
    pairs = list(zip_longest(reversed(x1.batch), reversed(x2.batch), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise AclnnError(f"the batch axes of x1 and x2 must broadcast, got {x1.batch} and {x2.batch}")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def _check_lengths(call: Call, row: Row, x1: Matrix, x2: Matrix) -> None:
    where = f"in mode {row.mode} on {call.chip}"
    k_multiple = max(row.k_multiple, 2 if x2.dtype is INT4 else 1)
    n_multiple = max(row.n_multiple, row.nz_n_multiple if call.reads_nz else 1)
    for what, length, multiple in (("k of x1 and x2", x1.k, k_multiple), ("n of x2", x2.lines, n_multiple)):
        if length % multiple:
            raise AclnnError(f"{what} must be a multiple of {multiple} {where}, got {length}")
    least_k = 3 if x1.dtype is E2M1 else row.least_k
    if x1.k < least_k:
        raise AclnnError(f"k of x1 and x2 must be at least {least_k} {where}, got {x1.k}")
    if row.most_k and x1.k > row.most_k:
        raise AclnnError(f"k of x1 and x2 must be at most {row.most_k} {where}, got {x1.k}")


def _check_inner_axes(call: Call, row: Row, x1: Matrix, x2: Matrix) -> None:
    exempt = x2.dtype is INT8 and "x1Scale" in call.descs
    limited = call.chip is ASCEND_910B and not exempt and (row.number <= 7 or call.is_weight_nz)
    for matrix in (x1, x2):
        lengths, rule = list(matrix.inner_lengths), ""
        if matrix.dtype in (INT4, E2M1):
            lengths, rule = [length for length in lengths if length % 2 == 0], "even for 4-bit data"
        if lengths and limited:
            lengths = [length for length in lengths if length <= INNER_LIMIT]
            rule = f"at most {INNER_LIMIT} in mode {row.mode} on {call.chip}"
        if not lengths:
            raise AclnnError(f"the last stored axis of {matrix.name} must be {rule}, got {matrix.stored[1]}")


def check_matrices(call: Call, row: Row, x1: Matrix, x2: Matrix) -> Shape:
    """Check the shapes of x1, x2 and out, and return the batch axes."""
    for matrix in (x1, x2):
        if matrix.batch and (row.unbatched or (matrix is x2 and x2.dtype is INT4)):
            raise AclnnError(
                f"{matrix.name} must have 2 axes in mode {row.mode} on {call.chip} when x2 is {x2.dtype.name}, "
                f"got shape {matrix.desc.shape}"
            )
    batch = batch_shape(x1, x2)
    _check_lengths(call, row, x1, x2)
    _check_inner_axes(call, row, x1, x2)
    seen, wanted = call.descs["out"].shape, (*batch, x1.lines, x2.lines)
    if seen != wanted and (batch or row.is_a8w4 or seen != (x1.lines, 1, x2.lines)):
        raise AclnnError(f"out must have shape {wanted}, got {seen}")
    return batch


def ignores_group_size(call: Call, row: Row) -> bool:
    return call.is_v5 and call.chip is ASCEND_910B and row.scaling is Scaling.CHANNEL and not row.is_a8w4


def group_choices(call: Call, row: Row, x1: Matrix, x2: Matrix) -> list[GroupSize]:
    """Return the row's group sizes that groupSize can mean. The shapes of the scales then settle it."""
    given = call.group_size
    if given is None or ignores_group_size(call, row):
        return list(row.group_sizes)
    fields, lengths = unpack_group_size(given), (x1.lines, x2.lines, x1.k)

    def fits(sizes: GroupSize) -> bool:
        if row.group_rule == "exact":
            return given == pack_group_size(*sizes)
        if row.group_rule == "k":
            return fields[2] == sizes[2]
        if row.group_rule == "fields":
            return fields == sizes
        # A 0 is the matrix's length over its scale's, with no remainder. MX scales come in pairs along k.
        divisors = (*sizes[:2], sizes[2] * (2 if row.scaling is Scaling.MX else 1))
        axes = zip(fields, sizes, lengths, divisors, strict=True)
        return all(field == size or (field == 0 and length % divisor == 0) for field, size, length, divisor in axes)

    if choices := [sizes for sizes in row.group_sizes if fits(sizes)]:
        return choices
    wanted = " or ".join(f"{pack_group_size(*sizes)} {list(sizes)}" for sizes in row.group_sizes)
    message = f"groupSize must be {wanted} in mode {row.mode}, got {given} {list(fields)}"
    if row.group_rule == "infer" and 0 in fields:
        message += f"; a 0 is inferred only where the scales divide [m, n, k] = {list(lengths)} evenly"
    raise AclnnError(message)
