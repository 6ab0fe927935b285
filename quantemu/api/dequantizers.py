"""The float32 values that quantized arrays stand for. These are helpers, not operators, so they need no chip.

In each, `dtype` says what a y of uint8 codes holds, as in `dtype="hifloat8"`. An int32 y is read as true integers by
`dequantize`, and as int4 values packed eight to an element by `dynamic_dequant` and `ascend_dequant`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import input_tensor, numbers_as
from quantemu.api.quantizers import as_block
from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E8M0, FP32, INT4, INT8, INT32, UINT8, DType, code_values
from quantemu.jobs import Floats
from quantemu.layouts import Shape, ceil_div, mx_scale_shape, unpack_nibbles, unpair_mx_scales
from quantemu.ops.checks import (
    as_axis,
    check_choice,
    check_dtype,
    check_rank,
    check_shape,
    check_unblocked,
)
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.quantizers import block as tiled
from quantemu.ops.quantizers import dynamic, mx, static
from quantemu.ops.quantizers.codes import FLOAT_INPUTS
from quantemu.tensor import Tensor, as_bool, as_dtype, as_int, as_str

_VECTORS = (*FLOAT_INPUTS, INT8, UINT8, INT32)


def _codes(y: Any, dtype: Any, choices: Sequence[DType], lowest_rank: int, packed: bool = False) -> Tensor:
    codes = input_tensor(y, "y", None if dtype is None else as_dtype(dtype, "dtype"))
    check_dtype(codes, "y", choices, "(name what uint8 codes hold with dtype=)" if codes.dtype is UINT8 else "")
    check_rank(codes, "y", lowest_rank, 8)
    check_unblocked(codes, "y")
    if packed and codes.dtype is INT32:
        return input_tensor(unpack_nibbles(np.ascontiguousarray(codes.array("y")).view(np.uint8)), "y", INT4)
    return codes


def _decode(codes: Tensor, name: str) -> Floats:
    """Return a new C-contiguous array of the values."""
    array = codes.array(name)
    if codes.dtype in _VECTORS:
        return array.astype(np.float32, order="C")
    # Wrapping reads the low nibble of a 4-bit code.
    return code_values(codes.dtype).take(array.view(np.uint8), mode="wrap")


def _vector(value: ArrayLike, name: str) -> Tensor:
    vector = input_tensor(numbers_as(value, name, FP32), name)
    check_dtype(vector, name, _VECTORS)
    return vector


def _shaped(value: ArrayLike, name: str, shape: Shape) -> Floats:
    vector = _vector(value, name)
    check_shape(vector, name, shape)
    return _decode(vector, name)


def _along_axis(value: ArrayLike, name: str, codes: Tensor, axis: int) -> Floats:
    vector, index = _vector(value, name), as_axis(axis, codes, "y")
    static.check_along_axis(vector, name, codes, "y", index)
    return _decode(vector, name).reshape(vector.size, *[1] * (codes.ndim - 1 - index))


def _scale_blocks(values: Floats, scales: Floats, axis: int, size: int) -> Floats:
    """Multiply each block along `axis` by its scale, in place."""
    lines, factors = np.moveaxis(values, axis, -1), np.moveaxis(scales, axis, -1)
    whole = lines.shape[-1] // size
    if whole:
        blocks = lines[..., : whole * size].reshape(*lines.shape[:-1], whole, size)
        blocks *= factors[..., :whole, None]
    if whole < factors.shape[-1]:
        lines[..., whole * size :] *= factors[..., whole:]
    return values


@exact_arithmetic()
def dynamic_dequant(
    y: NDArray[Any],
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    quant_mode: str = "pertoken",
    dtype: Any = None,
) -> Floats:
    """Return (y - offset) * scale for the results of `dynamic_quant` or `dynamic_quant_asymmetric`."""
    codes = _codes(y, dtype, dynamic.OUTPUTS[ASCEND_950], 2, packed=True)
    check_choice(as_str(quant_mode, "quant_mode"), "quant_mode", dynamic.QUANT_MODES[ASCEND_950])
    shape, shared_axis = dynamic.scale_shape(codes.shape, quant_mode), -2 if quant_mode == "perchannel" else -1
    values = _decode(codes, "y")
    if offset is not None:
        values -= np.expand_dims(_shaped(offset, "offset", shape), shared_axis)
    values *= np.expand_dims(_shaped(scale, "scale", shape), shared_axis)
    return values


@exact_arithmetic()
def mx_dequant(
    y: NDArray[Any], scale: NDArray[Any], *, axis: int = -1, block_size: int = 32, dtype: Any = None
) -> Floats:
    """Return y * 2 ** (scale - 127) for the results of `dynamic_mx_quant` or of the grouped operator.

    A scale byte of 255 makes its block NaN.
    """
    codes, scales = _codes(y, dtype, tuple(mx.ROUND_MODES), 1), input_tensor(scale, "scale", E8M0)
    axis, size = as_axis(axis, codes, "y"), as_int(block_size, "block_size")
    if size < 1:
        raise AclnnError(f"block_size must be positive, got {size}")
    check_shape(scales, "scale", mx_scale_shape(codes.shape, axis, size))
    factors = unpair_mx_scales(_decode(scales, "scale"), axis, ceil_div(codes.shape[axis], size))
    return _scale_blocks(_decode(codes, "y"), factors, axis, size)


@exact_arithmetic()
def block_dequant(y: NDArray[Any], scale: ArrayLike, *, block: Sequence[int] = (1, 128), dtype: Any = None) -> Floats:
    """Return y times the scale of its tile, for the results of `dynamic_block_quant`."""
    codes, tile = _codes(y, dtype, tiled.SUPPORT[ASCEND_950].outputs, 2), as_block(block)
    scales = _shaped(scale, "scale", tiled.scale_shape(codes.shape, tile))
    by_row = scales.take(np.arange(codes.shape[-2]) // tile[0], axis=-2)
    return _scale_blocks(_decode(codes, "y"), by_row, -1, tile[1])


@exact_arithmetic()
def ascend_dequant(
    y: NDArray[Any],
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    axis: int = -1,
    sqrt_mode: bool = False,
    dtype: Any = None,
) -> Floats:
    """Return (y - offset) / scale, which undoes `ascend_quant`."""
    codes = _codes(y, dtype, static.MULTIPLYING_OUTPUTS[ASCEND_950], 1, packed=True)
    values, scales = _decode(codes, "y"), _along_axis(scale, "scale", codes, axis)
    if offset is not None:
        values -= _along_axis(offset, "offset", codes, axis)
    values /= scales * scales if as_bool(sqrt_mode, "sqrt_mode") else scales
    return values


@exact_arithmetic()
def dequantize(
    y: NDArray[Any], scale: ArrayLike, zero_point: ArrayLike | None = None, *, axis: int = -1, dtype: Any = None
) -> Floats:
    """Return (y - zero_point) * scale, which undoes `quantize`."""
    codes = _codes(y, dtype, static.DIVIDING_OUTPUTS[ASCEND_950], 1)
    values = _decode(codes, "y")
    if zero_point is not None:
        values -= _along_axis(zero_point, "zero_point", codes, axis)
    values *= _along_axis(scale, "scale", codes, axis)
    return values
