"""The two offsets that the chip treats otherwise than its manual says: x2Offset and A8W4's yOffset."""

import numpy as np

from quantemu import _kernels
from quantemu.formats import FP32, INT8
from quantemu.jobs import CastFloat, Ints, MatmulJob, Op, Operand, Role, SplitSum, Step
from quantemu.ops.plan import warn
from quantemu.ops.quant_matmul.problem import Inputs
from quantemu.ops.scale_words import word_offsets

_EIGHTS = Operand(np.full(1, 8, np.uint8), INT8, 8, np.zeros(1, np.int64), True, 0, 0)
_ZERO = np.broadcast_to(np.float32(0), ())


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


def _needs_correction(inputs: Inputs, split: SplitSum) -> bool:
    """Multiply by a row of eights, whose halves are zero, so that only the correction is left."""
    weight, n, k = inputs.weight(), inputs.problem.n, inputs.problem.k
    out = np.empty((len(weight.starts), 1, n), np.float32)
    _kernels.matmul(MatmulJob(_EIGHTS, weight, 1, n, k, split._replace(correction=_ZERO), (), CastFloat(FP32), out))
    return bool(out.any())


def with_a8w4_offset(inputs: Inputs, split: SplitSum, corrects: bool) -> tuple[SplitSum, tuple[Step, ...]]:
    """Add yOffset as it is, as the chip does. With `corrects`, add also the 8 that the split takes off x1."""
    given = inputs.floats("yOffset") if "yOffset" in inputs.problem.descs else _ZERO
    if corrects:
        return split._replace(correction=given), ()
    if not given.any() and _needs_correction(inputs, split):
        name, x1, x2, scale = map(inputs.called, ("yOffset", "x1", "x2", "x2Scale"))
        warn(
            f"{name} is all zero, so the result is the product of {x1} - 8, not of {x1}. The chip needs "
            f"{name}[j] = 8 * the sum over k of {x2}[k, j] * {scale}"
            + ("; quantemu.quant_matmul adds that itself" if name == "yOffset" else "")
        )
    return split, (Step(inputs.called("yOffset"), Op.ADD, given, role=Role.OFFSET),)
