"""An operator's output as bit patterns by logical index, and the distance between two of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.formats import BF16, E8M0, ELEMENTS, FP16, FP32, HIF8, DType, code_values

Doubles = NDArray[np.float64]
Mask = NDArray[np.bool_]

WIDE_FLOATS = (FP16, BF16, FP32)
_PIECE = 1 << 15  # elements whose float64 temporaries stay in cache


@dataclass(frozen=True)
class CodedArray:
    """One unsigned code to an element."""

    name: str
    dtype: DType
    codes: NDArray[Any]
    scales: NDArray[np.uint8] | None = None  # of an MX output: for each element, the scale byte of its block
    unrounded: NDArray[Any] | None = None  # of a reference in another dtype: the numbers that the codes round

    def _each(self, change: Callable[[NDArray[Any]], Any]) -> "CodedArray":
        scales, unrounded = (None if a is None else np.asarray(change(a)) for a in (self.scales, self.unrounded))
        return CodedArray(self.name, self.dtype, np.asarray(change(self.codes)), scales, unrounded)

    def __getitem__(self, index: Any) -> "CodedArray":
        return self._each(lambda array: array[index])

    def reshape(self, *shape: int) -> "CodedArray":
        return self._each(lambda array: array.reshape(shape))

    def flat(self) -> "CodedArray":
        return self.reshape(-1)

    def values(self) -> Doubles:
        elements = decode(self.codes, self.dtype)
        return elements if self.scales is None else elements * decode(self.scales, E8M0)

    def has_bits_of(self, other: "CodedArray") -> bool:
        return np.array_equal(self.codes, other.codes) and bool(np.all(self.scales == other.scales))

    def hex(self) -> str:
        """Show the bits of an array that has one element."""
        code = hex_code(self.codes.item(), self.dtype)
        return code if self.scales is None else f"{code}, scale {hex_code(self.scales.item(), E8M0)}"


def pieces(count: int, size: int = _PIECE) -> Iterator[slice]:
    return (slice(begin, begin + size) for begin in range(0, count, size))


def hex_code(code: int, dtype: DType) -> str:
    return f"0x{code:0{ELEMENTS[dtype].bits // 4}X}"


def as_codes(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


@cache
def _value_table(dtype: DType) -> Doubles:
    element = ELEMENTS[dtype]
    values = code_values(dtype) if element.bits <= 8 else np.arange(2**16, dtype=np.uint16).view(element.array_type)
    return np.asarray(values, np.float64)


def decode(codes: NDArray[Any], dtype: DType) -> Doubles:
    with _kernels.ieee_mode(), np.errstate(invalid="ignore"):
        if ELEMENTS[dtype].bits <= 16:
            return np.asarray(_value_table(dtype).take(codes))
        return np.asarray(codes.view(ELEMENTS[dtype].array_type), np.float64)


def differing(golden: CodedArray, actual: CodedArray) -> Mask:
    """Mark the elements whose bits differ. Any NaN matches any other, since the chip promises no payload."""
    different = np.asarray(golden.codes != actual.codes)
    if golden.scales is not None:
        return np.asarray(different | (golden.scales != actual.scales))
    nan = np.isnan(golden[different].values())
    if nan.any():
        different[different.copy()] = ~(nan & np.isnan(actual[different].values()))
    return different


@np.errstate(invalid="ignore")
def ulp_distance(golden: CodedArray, actual: CodedArray) -> Doubles:
    """Count the dtype's steps between the values; infinite where just one is NaN or either is a lone infinity.

    MX elements are measured on the grid of the larger of their two scales, rounding up.
    """
    ours, theirs = golden.values(), actual.values()
    alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if golden.scales is not None and actual.scales is not None:
        unit = decode(np.maximum(golden.scales, actual.scales), E8M0)
        ours, theirs = ours / unit, theirs / unit
    steps = np.ceil(np.abs(_position(golden, ours) - _position(actual, theirs)))
    return np.where(finite, steps, np.where(alike, 0.0, np.inf))


def _position(array: CodedArray, values: Doubles) -> Doubles:
    """Number the dtype's values in rising order. An MX value between two of them gets a fraction."""
    element = ELEMENTS[array.dtype]
    if array.dtype in WIDE_FLOATS:
        return np.asarray(np.copysign((array.codes & (2 ** (element.bits - 1) - 1)).astype(np.float64), values))
    if array.dtype in (HIF8, E8M0):
        return np.searchsorted(np.unique(_value_table(array.dtype)), values).astype(np.float64)
    if element.fraction_bits is None or element.min_exponent is None:
        return values
    magnitudes, fraction_bits, lowest = np.abs(values), element.fraction_bits, element.min_exponent
    exponents = np.frexp(np.maximum(magnitudes, 2.0**lowest))[1] - 1
    steps = np.ldexp(magnitudes, fraction_bits - exponents) + (exponents - lowest) * 2.0**fraction_bits
    return np.asarray(np.copysign(steps, values))
