"""Build the 64-bit words that carry a scale and an offset to Fixpipe."""

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels

_SIGN = np.uint32(0x80000000)
_EXPONENT = np.uint32(0x7F800000)
_KEPT_BITS = np.uint32(0xFFFFE000)  # a sign, 8 exponent bits and 10 fraction bits
_OFFSET_SHIFT = np.uint64(37)
_SIGNED_OUTPUT = np.uint64(1 << 46)


def build_scale_words(
    scale: NDArray[np.float32], offset: NDArray[np.float32] | None = None, round_mode: int = 0
) -> NDArray[np.uint64]:
    """Return the words for float32 scales and offsets, which broadcast. Mode 0 truncates a scale and 1 rounds it."""
    bits = np.asarray(scale, np.float32).view(np.uint32)
    if round_mode == 1:
        bits = _round_scale(bits)
    words: NDArray[np.uint64] = (bits & _KEPT_BITS).astype(np.uint64) | _SIGNED_OUTPUT
    if offset is None:
        return words
    field = (word_offsets(offset) & 0x1FF).astype(np.uint64)
    return words | (field << _OFFSET_SHIFT)


def word_offsets(offset: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return offsets as a word holds them: rounded to even, clamped to nine bits, and 0 for NaN."""
    with _kernels.ieee_mode(), np.errstate(invalid="ignore"):
        clamped = np.clip(np.rint(offset), -256, 255)
        return np.where(np.isnan(clamped), 0, clamped).astype(np.int32)


def _round_scale(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    exponent = bits & _EXPONENT
    to_even = np.add(bits, np.uint32(0xFFF) + ((bits >> np.uint32(13)) & np.uint32(1)))
    return np.where(exponent == 0, bits & _SIGN, np.where(exponent == _EXPONENT, bits, to_even))
