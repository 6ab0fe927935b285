"""Weights into and out of FRACTAL_NZ, and 4-bit values into and out of bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.api.arrays import input_tensor
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E2M1, E4M3, ELEMENTS, FP16, FP32, INT4, INT8, INT32, UINT8, DType, code_values
from quantemu.layouts import nz_block_width, pack_nibbles, unpack_nibbles
from quantemu.ops.checks import check_choice
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.preparation.int4_pack import pack_exactly
from quantemu.tensor import NzWeight, as_bool, as_dtype, as_int
from quantemu.tensor.descriptor import element_type

_KERNEL_INPUTS = [element_type(dtype) for dtype in (FP32, FP16, BF16, INT32)]


def _array(value: Any, name: str, dtype: Any = None) -> tuple[NDArray[Any], DType]:
    if not isinstance(value, np.ndarray):
        raise AclnnError(f"{name} must be a NumPy array, got {type(value).__name__}")
    tensor = input_tensor(value, name, dtype)
    return tensor.array(name), tensor.dtype


def to_nz(weight: NDArray[Any], *, transposed: bool = False, dtype: Any = None, c0: int | None = None) -> NzWeight:
    """Convert (..., k, n) matrices to FRACTAL_NZ once, for any number of calls through either API.

    `transposed` stores them as (..., n, k), which some modes need; their logical shape stays (..., k, n). `dtype` names
    the format of uint8 codes. `c0`, the elements in a row of a fractal, is 32 bytes' worth unless given: the chip
    wants 32 rather than 64 for FP4 weights beside FP8 activations.
    """
    array, kind = _array(weight, "weight", None if dtype is None else as_dtype(dtype, "dtype"))
    if not 2 <= array.ndim <= 6:
        raise AclnnError(f"weight must have 2 to 6 axes, got shape {array.shape}")
    widths = dict.fromkeys([nz_block_width(kind), nz_block_width(kind, E4M3)])
    width = nz_block_width(kind) if c0 is None else check_choice(as_int(c0, "c0"), "c0", widths, f"for {kind.name}")
    return NzWeight.from_array(array, kind, as_bool(transposed, "transposed"), width)


def from_nz(weight: NzWeight) -> NDArray[Any]:
    """Return the logical matrices of an NZ weight. HiFloat8 and E1M2 come back as uint8 codes."""
    if not isinstance(weight, NzWeight):
        raise AclnnError(f"weight must be an NzWeight, as to_nz returns, got {type(weight).__name__}")
    return weight.to_array()


@exact_arithmetic()
def _pack_numbers(values: NDArray[Any], dtype: DType) -> NDArray[np.uint8]:
    """Pack integers or floats, all of which must be values of the 4-bit dtype."""
    are_bytes = dtype is INT4 and values.itemsize == 1
    if not values.size or (are_bytes and values.min() >= -8 and values.max() <= 7):
        return pack_nibbles(values if are_bytes else values.astype(np.uint8))
    narrowed = values if values.dtype in _KERNEL_INPUTS else values.astype(np.float32)
    packed = pack_exactly(narrowed, dtype)
    if packed is None or (values.dtype == np.float64 and not np.array_equal(narrowed, values)):
        strays = values[~np.isin(values.astype(np.float64), code_values(dtype))]
        raise AclnnError(f"values must all be {ELEMENTS[dtype].name} values, got {strays[0]}")
    return packed


def _pack(values: Any, dtype: DType, carrier: Any, carriers: tuple[DType, ...]) -> NDArray[Any]:
    array, kind = _array(values, "values")
    carrier_dtype, element = as_dtype(carrier, "carrier"), ELEMENTS[dtype]
    if carrier_dtype not in carriers:
        names = " or ".join(ELEMENTS[choice].name for choice in carriers)
        raise AclnnError(f"carrier must be {names}, got {ELEMENTS[carrier_dtype].name}")
    count = ELEMENTS[carrier_dtype].bits // 4
    if not array.ndim or array.shape[-1] % count:
        raise AclnnError(f"the last axis of values must be a multiple of {count}, got shape {array.shape}")
    if kind not in (dtype, BF16) and values.dtype.kind not in "iuf":
        raise AclnnError(f"values must be {element.name}, integers or floats, got {values.dtype}")
    return (pack_nibbles(array) if kind is dtype else _pack_numbers(array, dtype)).view(element_type(carrier_dtype))


def _unpack(packed: Any, dtype: DType, carriers: tuple[DType, ...]) -> NDArray[Any]:
    array, kind = _array(packed, "packed")
    if kind not in carriers or not array.ndim:
        names = " or ".join(ELEMENTS[choice].name for choice in carriers)
        raise AclnnError(f"packed must be {names} with at least one axis, got {array.dtype} of shape {array.shape}")
    return unpack_nibbles(array).view(element_type(dtype))


def pack_int4(values: NDArray[Any], carrier: Any = np.int32) -> NDArray[Any]:
    """Pack values from -8 to 7 along the last axis, first value lowest: eight to an int32, or two to a byte."""
    return _pack(values, INT4, carrier, (INT32, UINT8, INT8))


def unpack_int4(packed: NDArray[Any]) -> NDArray[Any]:
    """Return the ml_dtypes.int4 values that an int32, uint8 or int8 array carries."""
    return _unpack(packed, INT4, (INT32, UINT8, INT8))


def pack_fp4(values: NDArray[Any], carrier: Any = np.uint8) -> NDArray[Any]:
    """Pack exact FP4 E2M1 values along the last axis, first value lowest: two to a uint8, or eight to a float32."""
    return _pack(values, E2M1, carrier, (UINT8, FP32))


def unpack_fp4(packed: NDArray[Any]) -> NDArray[Any]:
    """Return the ml_dtypes.float4_e2m1fn values that a uint8 or float32 array carries."""
    return _unpack(packed, E2M1, (UINT8, FP32))
