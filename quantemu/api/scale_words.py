"""Packing scales and offsets into the words that a matmul's Fixpipe reads."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import at_least_1d, computed, input_tensor, numbers_as
from quantemu.formats import FP32
from quantemu.ops.preparation.quant_param import QUANT_PARAM
from quantemu.tensor import Tensor


def _vector(value: ArrayLike, name: str) -> Tensor:
    return at_least_1d(input_tensor(numbers_as(value, name, FP32), name), name)


def trans_quant_param(scale: ArrayLike, offset: ArrayLike | None = None, *, round_mode: int = 0) -> NDArray[np.uint64]:
    """Return the 64-bit words of float32 scales and offsets, as aclnnTransQuantParamV3 does.

    A word keeps ten of a scale's fraction bits: `round_mode` 0 truncates and 1 rounds to nearest. `quant_matmul` packs
    float scales by itself, so this is for the mirror and for mode 1.
    """
    scales, offsets = _vector(scale, "scale"), None if offset is None else _vector(offset, "offset")
    return computed(QUANT_PARAM, scale=scales, offset=offsets, roundMode=round_mode)[0]
