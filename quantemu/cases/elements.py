"""Taking a file's elements as an argument's dtype. No value is ever rounded."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.formats import BF16, E8M0, ELEMENTS, FP32, INT4, INT8, INT64, UINT8, UINT64, DType, code_values
from quantemu.io.arrays import Stored
from quantemu.io.dtypes import code_type, dtype_name, is_integer
from quantemu.io.errors import InputError
from quantemu.ops.examples import PIECE

_WORDS = (INT64, UINT64)


def stored_name(stored: Stored) -> str:
    kind = f"untyped {stored.codes.itemsize}-byte" if stored.dtype is None else dtype_name(stored.dtype)
    return f"{kind} {list(stored.codes.shape)}"


def _holds_codes(stored: Stored, dtype: DType) -> bool:
    """Whether the file's elements are bit patterns of `dtype`, rather than numbers to convert."""
    if stored.dtype is dtype:
        return True
    if stored.codes.dtype != code_type(dtype):
        return False
    if stored.dtype is None:  # np.save writes only ml_dtypes' and en_dtypes' types so
        return dtype not in (INT8, UINT8) and (dtype is BF16 or ELEMENTS[dtype].bits <= 8)
    if is_integer(dtype):
        return (dtype in _WORDS and stored.dtype in _WORDS) or (dtype is INT4 and stored.dtype is UINT8)
    return dtype_name(stored.dtype).startswith("uint") or (is_integer(stored.dtype) and dtype is not FP32)


def _numbers(codes: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if ELEMENTS[dtype].bits <= 8 and dtype not in (INT8, UINT8):
        return np.asarray(code_values(dtype)[codes])
    return codes.view(ELEMENTS[dtype].array_type).astype(np.float32) if dtype is BF16 else codes.view(dtype_name(dtype))


def _codes_of(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return codes that are right wherever `dtype` has the number."""
    if ELEMENTS[dtype].bits > 8 or dtype in (INT8, UINT8):
        return numbers.astype(ELEMENTS[dtype].array_type).view(code_type(dtype))
    if dtype is INT4:
        return np.asarray(numbers.astype(np.int8).view(np.uint8) & 15)
    values = code_values(dtype)
    order = np.lexsort((~np.signbit(values), values))  # -0 before +0, NaN last
    place = np.searchsorted(values[order], numbers)
    place = place + ((numbers == 0) & ~np.signbit(numbers) & (np.count_nonzero(values == 0) == 2))
    return np.asarray(order[np.minimum(place, len(order) - 1)].astype(np.uint8))


def exact_codes(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the codes of numbers that `dtype` holds exactly."""
    flat, codes = numbers.reshape(-1), np.empty(numbers.size, code_type(dtype))
    for start in range(0, flat.size, PIECE):
        piece = flat[start : start + PIECE]
        with _kernels.ieee_mode(), np.errstate(all="ignore"):
            codes[start : start + PIECE] = _codes_of(piece, dtype)
            back = _numbers(codes[start : start + PIECE], dtype)
            wrong = (back != piece) & ~((back != back) & (piece != piece))
        if wrong.any():
            index = np.unravel_index(start + wrong.argmax(), numbers.shape)
            raise InputError(
                f"the element at {list(map(int, index))} is {numbers[index]}, which is not a {dtype_name(dtype)} "
                "value; correct the dtype, or save the tensor in it"
            )
    return codes.reshape(numbers.shape)


def as_codes(stored: Stored, dtype: DType) -> NDArray[Any]:
    """Return the bit patterns that a file's elements have as `dtype`."""
    if _holds_codes(stored, dtype):
        if ELEMENTS[dtype].bits == 4 and (highest := stored.codes.max(initial=0)) > 15:
            raise InputError(f"a {dtype_name(dtype)} code is at most 15, but the file has {highest}")
        return stored.codes
    wanted = f"{dtype_name(dtype)} is needed, but the file holds {stored_name(stored)}"
    if stored.dtype is None or (is_integer(stored.dtype) and not is_integer(dtype)):
        raise InputError(wanted + ("; save E8M0 codes as uint8" if dtype is E8M0 else ""))
    if dtype in _WORDS and not is_integer(stored.dtype):
        raise InputError(f"{wanted}; if those are scales, quantemu.trans_quant_param packs them into words")
    with _kernels.ieee_mode():
        return exact_codes(_numbers(stored.codes, stored.dtype), dtype)
