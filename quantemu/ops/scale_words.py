"""The 64-bit words that carry a scale and an offset to Fixpipe: building them and reading them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.ops.plan import exact_arithmetic

_SIGN = np.uint32(0x80000000)
_EXPONENT = np.uint32(0x7F800000)
_KEPT_BITS = np.uint32(0xFFFFE000)  # a sign, 8 exponent bits and 10 fraction bits
_OFFSET_SHIFT = np.uint64(37)
_OFFSET_FIELD = np.uint64(0x1FF) << _OFFSET_SHIFT
_SIGNED_OUTPUT = np.uint64(1 << 46)
_SHIFT_ON = np.uint32(1 << 4)  # of the high half
_HOST_MULTIPLE = 16
_HALVES = np.dtype([("low", "<u4"), ("high", "<u4")])


class Words(NamedTuple):
    """Scale words, split at bit 32."""

    low: NDArray[np.uint32]
    high: NDArray[np.uint32]
    may_shift: bool = True

    @classmethod
    def split(cls, words: NDArray[Any]) -> "Words":
        halves = words.view(_HALVES)
        return cls(halves["low"], halves["high"])

    @classmethod
    def of_floats(cls, scales: NDArray[np.float32]) -> "Words":
        """Return the words that hold these scales' bits, with no offset and a signed output."""
        return cls(scales.view(np.uint32), np.full(1, _SIGNED_OUTPUT >> np.uint64(32), np.uint32), False)


def packed_offsets(high: NDArray[np.uint32]) -> NDArray[np.int32]:
    """Return bits 37 to 45 of the words that have these high halves, with their sign."""
    return (high << np.uint32(18)).view(np.int32) >> 23


def packed_signedness(high: NDArray[np.uint32]) -> NDArray[np.int32]:
    return high.view(np.int32) >> 14 & 1


def word_shifts(high: NDArray[np.uint32]) -> NDArray[np.int32] | None:
    """Return the right shift that each word's high half asks of the sum, if any does."""
    shifted = high & _SHIFT_ON
    return np.where(shifted, (high & 15) + 1, 0).astype(np.int32) if np.count_nonzero(shifted) else None


def cut_scale(bits: NDArray[Any]) -> NDArray[np.float32]:
    """Return float32 values or bit patterns as Fixpipe holds them, with ten fraction bits."""
    return (bits.view(np.uint32) & _KEPT_BITS).view(np.float32)


def build_scale_words(
    scale: NDArray[np.float32], offset: NDArray[np.float32] | None = None, round_mode: int = 0
) -> NDArray[np.uint64]:
    """Return the words for float32 scales and offsets, which broadcast. Mode 0 truncates a scale and 1 rounds it."""
    bits = np.asarray(scale, np.float32).view(np.uint32)
    if round_mode == 1:
        bits = _round_scale(bits)
    words: NDArray[np.uint64] = (bits & _KEPT_BITS).astype(np.uint64) | _SIGNED_OUTPUT
    return words if offset is None else with_offsets(words, offset)


def build_host_words(scale: NDArray[np.float32], offset: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Return aclnnTransQuantParam's words, which keep a scale's every bit. Nothing broadcasts, and zeros pad them."""
    count = max(len(scale), len(offset))
    words = np.zeros(count if count == 1 else count + -count % _HOST_MULTIPLE, np.uint64)
    words[: len(scale)] = scale.view(np.uint32).astype(np.uint64) | _SIGNED_OUTPUT
    with exact_arithmetic():
        ties_away = np.trunc(offset.astype(np.float64) + np.copysign(0.5, offset)).astype(np.float32)
    words[: len(offset)] = with_offsets(words[: len(offset)], ties_away)
    return words


def with_offsets(words: NDArray[np.uint64], offset: NDArray[np.float32]) -> NDArray[np.uint64]:
    """Return the words with these offsets, which broadcast, in place of their own."""
    return words & ~_OFFSET_FIELD | (word_offsets(offset) & 0x1FF).astype(np.uint64) << _OFFSET_SHIFT


def word_offsets(offset: NDArray[np.float32]) -> NDArray[np.int32]:
    """Return offsets as a word holds them: rounded to even, clamped to nine bits, and 0 for NaN."""
    with exact_arithmetic():
        clamped = np.clip(np.rint(offset), -256, 255)
        return np.where(np.isnan(clamped), 0, clamped).astype(np.int32)


def _round_scale(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    exponent = bits & _EXPONENT
    to_even = np.add(bits, np.uint32(0xFFF) + ((bits >> np.uint32(13)) & np.uint32(1)))
    return np.where(exponent == 0, bits & _SIGN, np.where(exponent == _EXPONENT, bits, to_even))
