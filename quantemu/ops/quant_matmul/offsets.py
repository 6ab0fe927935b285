"""The two offsets that the chip treats otherwise than its manual says: x2Offset and A8W4's yOffset."""

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.formats import INT4
from quantemu.jobs import Floats, IntegerSum, Ints, MatmulJob, Operand, SplitSum, StoreInt32
from quantemu.ops.plan import warn
from quantemu.ops.quant_matmul.problem import Inputs
from quantemu.ops.scale_words import word_offsets

_ACTIVATION_SHIFT = 8  # the A8W4 kernel multiplies x1 - 8, and never adds the 8 back
_ONES = Operand(np.ones(1, np.uint8), INT4, 8, np.zeros(1, np.int64), True, 0, 0)


def warn_of_unread_offset(inputs: Inputs, packed: Ints) -> None:
    """Warn if x2Offset differs from the offsets in the scale words, which alone count."""
    if "x2Offset" not in inputs.run.inputs:
        return
    given, packed = np.broadcast_arrays(word_offsets(inputs.array("x2Offset")), packed)
    if (differing := np.flatnonzero(given != packed)).size:
        at = differing[0]
        warn(
            f"x2Offset is never read: the chip uses the offset in x2Scale's words, which is {packed[at]} for column "
            f"{at} where x2Offset gives {given[at]}. Pack it with aclnnTransQuantParamV2"
        )


def a8w4_correction(inputs: Inputs, split: SplitSum) -> NDArray[np.float64]:
    """Return 8 * the sum over k of x2 * scale, as (P, 1, n)."""
    weight, n, groups = inputs.weight(), inputs.problem.n, inputs.problem.k // split.group
    # Each group is a problem. More than one means a weight with no blocks along k.
    step = split.group * (weight.inner_stride if weight.k_is_inner else weight.outer_stride)
    starts = weight.starts[:, None] + step * np.arange(groups)
    buffers = tuple(weight.buffer(at // groups) for at in range(starts.size))
    weight = weight._replace(data=buffers, starts=starts.reshape(-1))
    sums = np.empty((starts.size, 1, n), np.int32)
    _kernels.matmul(MatmulJob(_ONES, weight, 1, n, split.group, IntegerSum(), (), StoreInt32(), sums))
    terms = sums.reshape(-1, groups, n) * split.scales.astype(np.float64)
    total = np.zeros((len(terms), 1, n))
    for group in range(groups):  # in order, so that no host reorders it
        total += terms[:, group, None]
    return _ACTIVATION_SHIFT * total


def a8w4_offset(inputs: Inputs, split: SplitSum) -> Floats:
    """Return yOffset, which the chip adds as it is."""
    given = inputs.floats("yOffset")
    if not given.any() and a8w4_correction(inputs, split).any():
        name, x1, x2, scale = map(inputs.called, ("yOffset", "x1", "x2", "x2Scale"))
        warn(
            f"{name} is all zero, so the result is the product of {x1} - 8, not of {x1}. The chip needs "
            f"{name}[j] = 8 * the sum over k of {x2}[k, j] * {scale}"
            + ("; quantemu.quant_matmul adds that itself" if name == "yOffset" else "")
        )
    return given
