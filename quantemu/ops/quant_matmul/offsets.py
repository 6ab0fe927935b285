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
    """Return 8 * the sum over k of x2 * scale, for each column."""
    problem, weight, groups = inputs.problem, inputs.weight(), len(split.scales)
    # More than one group means an ND weight, with no blocks along k.
    step = split.group * (weight.inner_stride if weight.k_is_inner else weight.outer_stride)
    weight = weight._replace(starts=weight.starts + step * np.arange(groups))
    ones = _ONES._replace(starts=np.zeros(groups, np.int64))
    sums = np.empty((groups, 1, problem.n), np.int32)
    _kernels.matmul(MatmulJob(ones, weight, 1, problem.n, split.group, IntegerSum(), (), StoreInt32(), sums))
    total = np.zeros(problem.n)
    for group_sums, scales in zip(sums[:, 0], split.scales, strict=True):  # in order, so that no host reorders it
        total += group_sums * scales.astype(np.float64)
    return _ACTIVATION_SHIFT * total


def a8w4_offset(inputs: Inputs, split: SplitSum) -> Floats:
    """Return yOffset, which the chip adds as it is."""
    given = inputs.floats("yOffset")
    if not given.any() and a8w4_correction(inputs, split).any():
        warn(
            "yOffset is all zero, so the result is the product of x1 - 8, not of x1. The chip needs "
            "yOffset[j] = 8 * the sum over k of x2[k, j] * x2Scale; quantemu.quant_matmul adds that itself"
        )
    return given
