"""Turning an entry into an input tensor."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from quantemu import _kernels, layouts
from quantemu.cases import reading
from quantemu.cases.arguments import carried_dtype, describe_argument
from quantemu.cases.elements import exact_codes, stored_name
from quantemu.cases.entries import Entry
from quantemu.cases.operators import Operator
from quantemu.cases.tensors import CaseTensor, last_matrix_axis
from quantemu.formats import BF16, ELEMENTS, FP16, FP32, INT8, INT32, INT64, UINT8, UINT64, DType
from quantemu.io.arrays import Stored, is_raw, read_array
from quantemu.io.dtypes import code_type, dtype_name, is_integer
from quantemu.io.errors import InputError, about

_WEIGHT_SCALES = ("x2Scale", "weightScale")
_CHECKPOINT_KEY = re.compile(r"(^|\.)weight(_scale\w*)?$")
_SCALES = ("x2Scale", "yScale", "scale", "weightScale")
_SMALLEST_WORD = 1 << 23  # the bits of the smallest normal float32


def is_of_weight(operator: Operator, name: str) -> bool:
    """Whether an input is one that a checkpoint holds with N first."""
    return operator.inputs[name].is_weight or name in _WEIGHT_SCALES


def _from_values(entry: Entry, name: str) -> Stored:
    """Encode the numbers of an entry. Decimals go to the nearest 16-bit or 32-bit float; all else must be exact."""
    dtype = INT64 if entry.dtype is None and name.startswith("group") else entry.dtype
    if dtype is None:
        raise InputError("values need a dtype")
    numbers = np.array(entry.values, object, ndmin=1)
    if not all(type(number) in (int, float) for number in numbers.reshape(-1)):
        raise InputError(f"values must be numbers, in lists of equal lengths, got {entry.values!r:.60}")
    if dtype in (INT64, UINT64) and not all(type(number) is int for number in numbers.reshape(-1)):
        raise InputError(f"{dtype_name(dtype)} values must be integers, got {entry.values!r:.60}")
    try:
        numbers = numbers.astype(dtype_name(dtype) if dtype in (INT64, UINT64) else np.float64)
    except OverflowError:
        raise InputError(f"a value is outside the range of {dtype_name(dtype)}") from None
    if dtype in (FP16, BF16, FP32):
        with _kernels.ieee_mode(), np.errstate(over="ignore"):
            nearest = numbers.astype(ELEMENTS[dtype].array_type).astype(np.float64)
        numbers = np.where(np.isfinite(nearest), nearest, numbers)
    codes = exact_codes(numbers, dtype).view(code_type(dtype))
    if entry.shape is not None and codes.size == 1:
        if prod(entry.shape) > np.iinfo(np.intp).max // codes.itemsize:
            raise InputError(f"the shape {list(entry.shape)} is too large")
        codes = np.broadcast_to(codes.reshape(()), entry.shape)
    return Stored(codes, dtype)


def _completed(entry: Entry, stored: Stored) -> Entry:
    """Take the dtype and shape that an entry leaves out from its file."""
    dtype = entry.dtype if entry.dtype is not None else stored.dtype
    if dtype is None and stored.codes.itemsize == 2:
        dtype = BF16  # the only type that np.save writes so
    if dtype is None:
        raise InputError(f"the file holds {stored_name(stored)}, as np.save writes ml_dtypes arrays; give the dtype")
    if entry.shape is not None:
        return replace(entry, dtype=dtype)
    shape = stored.codes.shape
    if ELEMENTS[dtype].bits == 4 and stored.dtype in (INT8, UINT8, INT32) and shape:
        if entry.packed is None and not (stored.dtype is INT8 and is_integer(dtype)):
            raise InputError(f"{stored_name(stored)} may be packed or not: give the shape, or packed=true or false")
        shape = (*shape[:-1], shape[-1] * 2 * stored.codes.itemsize) if entry.packed else shape
    if entry.swap_axes and len(shape) > 1:
        shape = layouts.swapped(shape, last_matrix_axis(dtype, len(shape)))
    return replace(entry, dtype=dtype, shape=shape)


def _check_scale_words(stored: Stored, tensor: CaseTensor) -> None:
    if tensor.dtype not in (INT64, UINT64) or stored.dtype is None or not is_integer(stored.dtype):
        return
    numbers = stored.codes.view(f"i{stored.codes.itemsize}")
    largest = max(int(numbers.max(initial=0)), -int(numbers.min(initial=0)))
    if 0 < largest < _SMALLEST_WORD:
        raise InputError(
            f"a 64-bit scale is a word that holds a float32's bits, but these are plain integers up to {largest}; "
            "give float32 scales, or pack them with quantemu.trans_quant_param"
        )


def _check_order_shows(
    stored: Stored, tensor: CaseTensor, entry: Entry, carried: DType | None, name: str, supplied: bool, n_first: bool
) -> None:
    """Refuse a square weight or scale that may be in a checkpoint's order as well as in the argument's."""
    # A supplied one is doubtful because an oblong one would be turned to fit.
    doubtful = not n_first if stored.key != name and _CHECKPOINT_KEY.search(stored.key) else supplied
    packed_square = stored.codes.shape != tensor.shape and len(set(stored.codes.shape[-2:])) == 1
    if (doubtful or packed_square) and reading.fits_both_ways(stored, tensor, entry.packed, carried):
        for_checkpoint, for_other = ("false", "true") if n_first else ("true", "false")
        raise InputError(
            "it is square, so its shape doesn't show the order of its axes: "
            f"say swap_axes={for_checkpoint} for a checkpoint's [N, K], or swap_axes={for_other} for [K, N]"
        )


def open_input(
    operator: Operator,
    name: str,
    entry: Entry,
    left: DType | None = None,
    *,
    supplied: Entry | None = None,
    n_first: bool = False,
    from_checkpoint: bool = False,
) -> tuple[CaseTensor, Callable[[], CaseTensor]]:
    """Return an input's descriptor, and a function that fills it.

    `left` is the dtype of x1, and `n_first` says that a weight argument is [N, K]. `supplied` is the part of the entry
    that the caller gave in place of the case's own; such a weight may have its matrix axes in either order.
    """
    if entry.file is not None and is_raw(entry.file):
        with about(entry.file):
            entry.file.stat()
            if entry.dtype is None or entry.shape is None:
                raise InputError("a raw file has no header, so it needs a dtype and a shape")
            if from_checkpoint and entry.layout is None and entry.swap_axes is None:
                raise InputError(
                    "raw bytes don't show their order: say swap_axes=true for a checkpoint's [N, K], "
                    "layout=logical for [K, N], or layout=device for the chip's own bytes"
                )
            tensor = describe_argument(operator, name, entry, left)
        return tensor, about(entry.file)(
            partial(reading.read_raw, entry, tensor, carried_dtype(operator, name, tensor.dtype))
        )
    if entry.file is None and entry.values is None:
        if entry.dtype is None or entry.shape is None or 0 not in entry.shape:
            raise InputError("it needs a file or values")
        tensor = describe_argument(operator, name, entry, left)
        return tensor, partial(replace, tensor, data=np.zeros(0, np.uint8))
    subject = entry.file or "values"
    with about(subject):
        stored = _from_values(entry, name) if entry.file is None else read_array(entry.file, entry.key, name)
        tensor = describe_argument(operator, name, _completed(entry, stored), left)
    carried = carried_dtype(operator, name, tensor.dtype) if tensor.shape and entry.file else None

    @about(subject)
    def fill() -> CaseTensor:
        if (
            supplied
            and supplied.dtype is None
            and stored.dtype is INT8
            and tensor.bits == 8
            and not is_integer(tensor.dtype)
        ):
            wanted = dtype_name(tensor.dtype)
            raise InputError(f"{wanted} is needed, but the file holds int8; if those are its bits, say dtype={wanted}")
        if entry.layout not in ("device", "storage") and name in _SCALES:
            _check_scale_words(stored, tensor)
        of_weight = entry.file is not None and is_of_weight(operator, name)
        if of_weight and entry.swap_axes is None and entry.layout is None:
            _check_order_shows(stored, tensor, entry, carried, name, supplied is not None, n_first)
        return reading.fit(stored, tensor, entry, carried, either_way=of_weight and supplied is not None)

    return tensor, fill
