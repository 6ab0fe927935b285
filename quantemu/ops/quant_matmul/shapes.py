"""The rules on the matrices' formats, shapes and transposition, and on groupSize."""

from math import prod

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, INT4, INT8, Format
from quantemu.layouts import BLOCKED_FORMATS, Shape, nz_block_width, nz_shape, pack_group_size, unpack_group_size
from quantemu.ops.checks import check_multiple, check_not_empty, check_range, check_rank
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.matrices import Matrix, batch_shape, is_v5, is_weight_nz, reads_nz, tensors
from quantemu.ops.quant_matmul.modes import INNER_LIMIT, GroupSize, MatmulMode, Scaling

_FP4_LABELS = (Format.ACL_FORMAT_FRACTAL_NZ_C0_32, Format.ACL_FORMAT_FRACTAL_NZ_C0_4)


def check_labels(call: Call) -> None:
    for name, desc in tensors(call).items():
        if name in ("x2Offset", "yOffset"):
            legal = desc.format is Format.ACL_FORMAT_ND
        elif name == "out":
            legal = not desc.is_nz
        else:
            legal = desc.format not in BLOCKED_FORMATS or (name == "x2" and reads_nz(call))
        if not legal:
            wanted = "ND or FRACTAL_NZ" if name == "x2" else "ND"
            raise AclnnError(f"{call.called(name)} must have format {wanted}, got {desc.format.name}")


def fractal_width(x1: Matrix, x2: Matrix) -> int:
    """Return C0, in codes."""
    if x2.dtype is E2M1:
        widths = nz_block_width(E2M1, E4M3), nz_block_width(E2M1)
        own = x2.desc.storage_shape[-1] * x2.carried if x2.desc.from_numpy else 0  # an NzWeight knows which it has
        return own if own in widths else widths[x1.dtype is E2M1]
    return nz_block_width(INT4 if x2.dtype is INT4 else INT8)


def check_nz_weight(call: Call, x1: Matrix, x2: Matrix) -> None:
    desc, declared = x2.desc, x2.desc.storage_shape
    if is_weight_nz(call) and call.chip is ASCEND_950:
        fp4_label = (x1.dtype, x2.dtype) == (E4M3, E2M1) and desc.format in _FP4_LABELS
        if desc.format is not Format.ACL_FORMAT_FRACTAL_NZ and not fp4_label:
            raise AclnnError(f"x2 must have format FRACTAL_NZ, got {desc.format.name}")
    if (is_v5(call) or call.chip is ASCEND_950) and 1 in x2.stored:
        raise AclnnError(f"x2 must not have a k or n of 1 when it is NZ, got shape {desc.shape}")

    *fractals, width = nz_shape((*x2.batch, *x2.stored), fractal_width(x1, x2))
    wanted = (*fractals, width // x2.carried)
    legal = prod(declared) == prod(wanted)
    if desc.from_numpy:
        legal = declared == wanted or (desc.is_array and desc.is_nz)  # such an array only stands for an NZ weight
    elif not is_weight_nz(call):
        k_axis = -4 if x2.transposed else -3
        legal = legal and 4 <= len(declared) <= 8 and declared[k_axis] == wanted[k_axis]
    if not legal:
        raise AclnnError(f"x2 of shape {desc.shape} must have the NZ storage shape {wanted}, got {declared}")


def check_ranks(call: Call) -> None:
    for name, desc in tensors(call).items():
        if name in ("x1", "x2", "out"):
            check_rank(desc, name, 2, 6)
        check_not_empty(desc, call.called(name))


def orient(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> tuple[Matrix, Matrix]:
    """Return the matrices as the mode needs them transposed."""
    why, any_layout = f"in mode {mode.name} on {call.chip}", mode.any_layout
    if mode.unbatched:
        x1 = x1.oriented(False, why, any_layout)
    elif x2.dtype is INT4:
        x1 = x1.oriented(False, "when x2 is INT4", any_layout)
    elif reads_nz(call) and call.chip is ASCEND_950 and (not mode.transposes_x1_beside_nz or x1.dtype is E2M1):
        x1 = x1.oriented(False, f"beside an NZ x2 {why}", any_layout)
    wanted = mode.transpose_nz if reads_nz(call) and mode.transpose_nz is not None else mode.transpose_x2
    return x1, x2 if wanted is None else x2.oriented(wanted, why, any_layout)


def _check_lengths(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> None:
    where = f"in mode {mode.name} on {call.chip}"
    k_multiple = max(mode.k_multiple, 2 if x2.dtype is INT4 else 1)
    n_multiple = max(mode.n_multiple, mode.nz_n_multiple if reads_nz(call) else 1)
    check_multiple(x1.k, "k of x1 and x2", k_multiple, where)
    check_multiple(x2.lines, "n of x2", n_multiple, where)
    check_range(x1.k, "k of x1 and x2", 3 if x1.dtype is E2M1 else mode.least_k, mode.most_k, where)


def _check_inner_axes(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> None:
    exempt = x2.dtype is INT8 and call["x1Scale"] is not None
    limited = call.chip is ASCEND_910B and not exempt and (mode.limits_inner_axis or is_weight_nz(call))
    for matrix in (x1, x2):
        lengths, rule = list(matrix.inner_lengths), ""
        if matrix.dtype in (INT4, E2M1):
            lengths, rule = [length for length in lengths if length % 2 == 0], "even for 4-bit data"
        if lengths and limited:
            lengths = [length for length in lengths if length <= INNER_LIMIT]
            rule = f"at most {INNER_LIMIT} in mode {mode.name} on {call.chip}"
        if not lengths:
            raise AclnnError(f"the last stored axis of {matrix.name} must be {rule}, got {matrix.stored[1]}")


def check_matrices(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> Shape:
    """Check the shapes of x1, x2 and out, and return the batch axes."""
    for matrix in (x1, x2):
        if matrix.batch and (mode.unbatched or (matrix is x2 and x2.dtype is INT4)):
            raise AclnnError(
                f"{matrix.name} must have 2 axes in mode {mode.name} on {call.chip} when x2 is {x2.dtype.name}, "
                f"got shape {matrix.desc.shape}"
            )
    batch = batch_shape(x1, x2)
    _check_lengths(call, mode, x1, x2)
    _check_inner_axes(call, mode, x1, x2)
    seen, wanted = call["out"].shape, (*batch, x1.lines, x2.lines)
    if seen != wanted and (batch or mode.is_a8w4 or seen != (x1.lines, 1, x2.lines)):
        raise AclnnError(f"out must have shape {wanted}, got {seen}")
    return batch


def group_choices(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> list[GroupSize]:
    """Return the mode's group sizes that groupSize can mean. The shapes of the scales then settle it."""
    given = call["groupSize"]
    is_ignored = is_v5(call) and call.chip is ASCEND_910B and mode.scaling is Scaling.CHANNEL and not mode.is_a8w4
    if given is None or is_ignored:
        return list(mode.group_sizes)
    fields, lengths = unpack_group_size(given), (x1.lines, x2.lines, x1.k)

    def fits(sizes: GroupSize) -> bool:
        if mode.group_rule == "exact":
            return bool(given == pack_group_size(*sizes))
        if mode.group_rule == "k":
            return fields[2] == sizes[2]
        if mode.group_rule == "fields":
            return fields == sizes
        # A 0 is the matrix's length over its scale's, with no remainder. MX scales come in pairs along k.
        divisors = (*sizes[:2], sizes[2] * (2 if mode.scaling is Scaling.MX else 1))
        axes = zip(fields, sizes, lengths, divisors, strict=True)
        return all(field == size or (field == 0 and length % divisor == 0) for field, size, length, divisor in axes)

    if choices := [sizes for sizes in mode.group_sizes if fits(sizes)]:
        return choices
    wanted = " or ".join(f"{pack_group_size(*sizes)} {list(sizes)}" for sizes in mode.group_sizes)
    message = f"groupSize must be {wanted} in mode {mode.name}, got {given} {list(fields)}"
    if mode.group_rule == "infer" and 0 in fields:
        message += f"; a 0 is inferred only where the scales divide [m, n, k] = {list(lengths)} evenly"
    raise AclnnError(message)
