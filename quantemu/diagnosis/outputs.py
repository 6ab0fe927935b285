"""An operator's output as bit patterns by logical index, and the distance between two of them."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.formats import BF16, E8M0, ELEMENTS, FP16, FP32, HIF8, DType, code_values

Doubles = NDArray[np.float64]
Mask = NDArray[np.bool_]

WIDE_FLOATS = (FP16, BF16, FP32)


@dataclass(frozen=True)
class Output:
    """One unsigned code to an element. An MX output also has, for each element, the scale byte of its block."""

    name: str
    dtype: DType
    codes: NDArray[Any]
    scales: NDArray[np.uint8] | None = None

    def __getitem__(self, index: Any) -> "Output":
        scales = None if self.scales is None else np.asarray(self.scales[index])
        return replace(self, codes=np.asarray(self.codes[index]), scales=scales)

    def elements(self) -> Doubles:
        """Return the values of the codes, without their MX scales."""
        return decode(self.codes, self.dtype)

    def values(self) -> Doubles:
        return self.elements() if self.scales is None else self.elements() * decode(self.scales, E8M0)

    def hex(self) -> str:
        """Show the bits of an output that has one element."""
        code = hex_code(self.codes.item(), self.dtype)
        return code if self.scales is None else f"{code}, scale {hex_code(self.scales.item(), E8M0)}"


def hex_code(code: int, dtype: DType) -> str:
    return f"0x{code:0{ELEMENTS[dtype].bits // 4}X}"


def as_codes(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")


def decode(codes: NDArray[Any], dtype: DType) -> Doubles:
    element = ELEMENTS[dtype]
    with _kernels.ieee_mode(), np.errstate(invalid="ignore"):
        if element.bits <= 8:
            return np.asarray(code_values(dtype).astype(np.float64)[codes])
        return np.asarray(codes.view(element.array_type), np.float64)


def differing(golden: Output, actual: Output) -> Mask:
    """Mark the elements whose bits differ. Any NaN matches any other, since the chip promises no payload."""
    different: Mask = golden.codes != actual.codes
    if golden.scales is not None:
        return np.asarray(different | (golden.scales != actual.scales))
    nan = np.isnan(golden[different].elements())
    if nan.any():
        different[different.copy()] = ~(nan & np.isnan(actual[different].elements()))
    return different


def ulp_distance(golden: Output, actual: Output) -> Doubles:
    """Count the dtype's steps between the values; infinite where just one is NaN or either is a lone infinity.

    MX elements are measured on the grid of the larger of their two scales, rounding up.
    """
    ours, theirs = golden.values(), actual.values()
    alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    finite = np.isfinite(ours) & np.isfinite(theirs)
    with np.errstate(invalid="ignore"):
        if golden.scales is not None and actual.scales is not None:
            unit = decode(np.maximum(golden.scales, actual.scales), E8M0)
            ours, theirs = ours / unit, theirs / unit
        steps = np.ceil(np.abs(_position(ours, golden.dtype) - _position(theirs, golden.dtype)))
    return np.where(finite, steps, np.where(alike, 0.0, np.inf))


def _position(values: Doubles, dtype: DType) -> Doubles:
    """Number the dtype's values in rising order. A value between two of them gets a fraction."""
    element = ELEMENTS[dtype]
    if dtype in (HIF8, E8M0):
        grid = np.unique(code_values(dtype).astype(np.float64))
        return np.searchsorted(grid, values).astype(np.float64)
    if dtype in WIDE_FLOATS:
        info = ml_dtypes.finfo(element.array_type)  # type: ignore[no-untyped-call]
        fraction_bits, min_exponent = int(info.nmant), int(info.minexp)
    elif element.fraction_bits is not None and element.min_exponent is not None:
        fraction_bits, min_exponent = element.fraction_bits, element.min_exponent
    else:
        return values
    magnitudes = np.abs(values)
    exponents = np.frexp(np.maximum(magnitudes, 2.0**min_exponent))[1] - 1
    steps = np.ldexp(magnitudes, fraction_bits - exponents) + (exponents - min_exponent) * 2.0**fraction_bits
    return np.asarray(np.copysign(steps, values))
