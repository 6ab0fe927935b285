"""The shapes of the scales, offsets and bias, and which way round each is read."""

from quantemu.chips import ASCEND_910B
from quantemu.errors import AclnnError
from quantemu.formats import E8M0, INT4
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK
from quantemu.layouts import Shape, ceil_div, is_transposed_view, swapped
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.matrices import Matrix, is_v5
from quantemu.ops.quant_matmul.modes import GroupSize, MatmulMode, Scaling
from quantemu.tensor import TensorDesc

SIDE_INPUTS = ("x1Scale", "x2Scale", "x2Offset", "yScale", "yOffset", "bias")


def _wanted_shapes(
    call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix, batch: Shape, groups: list[GroupSize]
) -> dict[str, list[Shape]]:
    """Return each side input's legal shapes beside matrices that are not transposed."""
    m, n, k = x1.lines, x2.lines, x1.k
    wanted: dict[str, list[Shape]] = {"yScale": [(1, n)], "yOffset": [(n,)], "bias": [(1, n) if mode.is_a8w4 else (n,)]}
    if len(batch) == 1 and x2.dtype is not INT4:
        wanted["bias"].append((*batch, 1, n))

    if mode.scaling is Scaling.GROUP:
        wanted |= {"x1Scale": [(m, 1)], "x2Scale": [(k // OFFSET_GROUP, n)], "x2Offset": [(k // OFFSET_GROUP, n)]}
    elif mode.scaling is Scaling.BLOCK:
        blocks = ceil_div(k, SCALE_BLOCK)
        wanted["x1Scale"] = [(*x1.batch, ceil_div(m, group_m), blocks) for group_m, _, _ in groups]
        wanted["x2Scale"] = [(*x2.batch, blocks, ceil_div(n, SCALE_BLOCK))]
    elif mode.scaling is Scaling.MX:
        pairs = ceil_div(k, 2 * MX_BLOCK)
        wanted |= {"x1Scale": [(*x1.batch, m, pairs, 2)], "x2Scale": [(*x2.batch, pairs, n, 2)]}
    elif mode.scaling is Scaling.WEIGHT_GROUP:
        wanted["x2Scale"] = [(k // MX_BLOCK, n)]
    elif mode.is_a8w4:
        wanted |= {"x1Scale": [(m,)], "x2Scale": [(n,)]}
    else:
        wanted |= {"x1Scale": [(m,)], "x2Scale": [(n,), (1,)], "x2Offset": [(n,), (1,)]}
        if mode.one_x1_scale:
            wanted["x1Scale"].append((1,))
        elif call.chip is ASCEND_910B and is_v5(call):
            wanted["x1Scale"].append((m, 1))
        elif call.chip is ASCEND_910B and not x2.batch and mode.x2_scale_row:
            wanted["x2Scale"].append((1, n))
    return wanted


def _last_swappable(desc: TensorDesc) -> int:
    return -2 if desc.dtype is E8M0 else -1


def _readings(mode: MatmulMode, name: str, desc: TensorDesc, x1: Matrix, x2: Matrix) -> list[bool]:
    """Return, best first, whether to swap the tensor's axes to get it as an untransposed matrix would have it."""
    last = _last_swappable(desc)
    if len(desc.shape) < 1 - last:
        return [False]
    is_view = not desc.from_numpy and is_transposed_view(desc.shape, desc.strides, last)
    matrix = {"x1Scale": x1, "x2Scale": x2, "x2Offset": x2}.get(name)
    if matrix is None or mode.scaling is Scaling.CHANNEL:
        return [is_view]
    if mode.scaling is Scaling.GROUP:  # these are stored one way whatever the flag
        return [False, matrix.is_swapped] if desc.from_numpy and matrix is x2 and mode.transpose_x2 else [is_view]
    if mode.scaling is Scaling.MX and not mode.is_a8w4 and 1 in desc.shape[-3:-1]:
        return [matrix.flag, not matrix.flag]
    as_the_chip_does, by_logical_index = is_view != matrix.transposed, matrix.flag
    if desc.from_numpy:
        return [by_logical_index]
    return [by_logical_index, as_the_chip_does] if matrix.desc.from_numpy else [as_the_chip_does]


def check_side_inputs(
    call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix, batch: Shape, groups: list[GroupSize]
) -> dict[str, int]:
    """Check their shapes. Return, for those whose axes must be swapped on reading, the later of the two axes."""
    wanted = _wanted_shapes(call, mode, x1, x2, batch, groups)
    swaps = {}
    for name in SIDE_INPUTS:
        if (desc := call[name]) is None:
            continue
        last, readings = _last_swappable(desc), _readings(mode, name, desc, x1, x2)
        fitting = [swap for swap in readings if (swapped(desc.shape, last) if swap else desc.shape) in wanted[name]]
        if not fitting:
            shapes = (swapped(s, last) if readings[0] and len(s) >= 1 - last else s for s in wanted[name])
            message = f"{call.called(name)} must have shape {' or '.join(dict.fromkeys(map(str, shapes)))} "
            message += f"in mode {mode.name}, got {desc.shape}"
            if not desc.from_numpy and (
                is_transposed_view(desc.shape, desc.strides, last) or x1.is_swapped or x2.is_swapped
            ):
                message += (
                    f" with strides {desc.strides}; the chip takes each tensor as transposed or not by its own strides"
                )
            if x2.dtype is not x2.desc.dtype:
                message += f"; each element of an {x2.desc.dtype.name} x2 holds eight 4-bit values"
            raise AclnnError(message)
        if fitting[0]:
            swaps[name] = last
    return swaps
