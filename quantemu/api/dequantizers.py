"""The float32 values that quantized arrays stand for. These are helpers, not operators, so they need no chip.

In each, `dtype` says what a y of uint8 codes holds, as in `dtype="hifloat8"`. An int32 y is read as true integers by
`dequantize`, and as int4 values packed eight to an element by `dynamic_dequant` and `ascend_dequant`.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu import _kernels
from quantemu.api.arrays import input_tensor, numbers_as
from quantemu.api.quantizers import as_block
from quantemu.chips import ASCEND_950
from quantemu.formats import E8M0, FP32, INT4, INT8, INT32, UINT8, DType
from quantemu.jobs import CastFloat, ConvertJob, Floats, Op, Step
from quantemu.layouts import Shape, ceil_div, mx_scale_shape, unpack_nibbles, unpair_mx_scales
from quantemu.ops.checks import as_axis, check_choice, check_dtype, check_nd, check_range, check_shape
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.quantizers import block as tiled
from quantemu.ops.quantizers import dynamic, mx, static
from quantemu.ops.quantizers.codes import FLOAT_INPUTS
from quantemu.tensor import Tensor, as_bool, as_dtype, as_int, as_str

_VECTORS = (*FLOAT_INPUTS, INT8, UINT8, INT32)


def _codes(y: Any, dtype: Any, choices: Sequence[DType], lowest_rank: int, packed: bool = False) -> Tensor:
    codes = input_tensor(y, "y", None if dtype is None else as_dtype(dtype, "dtype"))
    hint = "(name what uint8 codes hold with dtype=)" if codes.dtype is UINT8 else ""
    check_nd(codes, "y", choices, lowest_rank, 8, when=hint)
    if packed and codes.dtype is INT32:
        return input_tensor(unpack_nibbles(codes.array("y")), "y", INT4)
    return codes


def _decode(codes: NDArray[Any], dtype: DType, grid: Shape = (1, 1, -1), *steps: Step) -> Floats:
    """Return a new array of the codes' values, after steps that see them with the shape `grid`."""
    values = np.empty(codes.shape, np.float32)
    if values.size:
        store, coded = CastFloat(FP32, keep_nan=True), dtype if codes.itemsize == 1 else None
        _kernels.run_job(ConvertJob(codes.reshape(grid), steps, store, values.reshape(grid), dtype=coded))
    return values


def _subtract(offsets: Floats) -> Step:
    return Step("-offset", Op.ADD, offsets * np.float32(-1))  # unlike negation, this leaves a NaN as it is


def _vector(value: ArrayLike, name: str, check: Callable[..., None], *wanted: Any) -> Floats:
    """Return a scale or an offset as float32, once `check` has held it to the shape that is `wanted`."""
    vector = input_tensor(numbers_as(value, name, FP32), name)
    check_dtype(vector, name, _VECTORS)
    check(vector, name, *wanted)
    return vector.array(name).astype(np.float32, copy=False)


def _along_axis(value: ArrayLike, name: str, codes: Tensor, axis: int) -> Floats:
    return _vector(value, name, static.check_along_axis, codes, "y", as_axis(axis, codes, "y"))


def _undo_static(codes: Tensor, axis: int, offsets: Floats | None, op: Op, scales: Floats) -> Floats:
    is_uniform = scales.size == 1 and (offsets is None or offsets.size == 1)
    grid, along = static.axis_grid(codes.shape, codes.ndim - 1 if is_uniform else as_axis(axis, codes, "y"))
    steps = [] if offsets is None else [_subtract(offsets.reshape(along))]
    return _decode(codes.array("y"), codes.dtype, grid, *steps, Step("scale", op, scales.reshape(along)))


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
    shape, (*batch, rows, columns) = dynamic.scale_shape(codes.shape, quant_mode), codes.shape
    grid = (prod(batch), rows, columns)
    along = {"pertoken": (grid[0], rows, 1), "perchannel": (grid[0], 1, columns)}.get(quant_mode, (1,))
    steps = [] if offset is None else [_subtract(_vector(offset, "offset", check_shape, shape).reshape(along))]
    steps.append(Step("scale", Op.MULTIPLY, _vector(scale, "scale", check_shape, shape).reshape(along)))
    return _decode(codes.array("y"), codes.dtype, grid, *steps)


@exact_arithmetic()
def mx_dequant(
    y: NDArray[Any], scale: NDArray[Any], *, axis: int = -1, block_size: int = 32, dtype: Any = None
) -> Floats:
    """Return y * 2 ** (scale - 127) for the results of `dynamic_mx_quant` or of the grouped operator.

    A scale byte of 255 makes its block NaN.
    """
    codes, scales = _codes(y, dtype, tuple(mx.ROUND_MODES), 1), input_tensor(scale, "scale", E8M0)
    axis, size = as_axis(axis, codes, "y"), as_int(block_size, "block_size")
    check_range(size, "block_size", 1)
    check_shape(scales, "scale", mx_scale_shape(codes.shape, axis, size))
    length = codes.shape[axis]
    outer, blocks, inner = prod(codes.shape[:axis]), ceil_div(length, size), prod(codes.shape[axis + 1 :])
    factors = _decode(unpair_mx_scales(scales.array("scale").view(np.uint8), axis, blocks), E8M0)
    grid, along, tile = (outer, length, inner), (outer, blocks, inner), (min(size, length), 1)
    if inner == 1:
        grid, along, tile = (1, outer, length), (1, outer, blocks), tile[::-1]
    return _decode(codes.array("y"), codes.dtype, grid, Step("scale", Op.MULTIPLY, factors.reshape(along), tile=tile))


@exact_arithmetic()
def block_dequant(y: NDArray[Any], scale: ArrayLike, *, block: Sequence[int] = (1, 128), dtype: Any = None) -> Floats:
    """Return y times the scale of its tile, for the results of `dynamic_block_quant`."""
    codes, tile = _codes(y, dtype, tiled.SUPPORT[ASCEND_950].outputs, 2), as_block(block)
    scales = _vector(scale, "scale", check_shape, tiled.scale_shape(codes.shape, tile))
    *batch, rows, columns = codes.shape
    scales, tile = scales.reshape(prod(batch), *scales.shape[-2:]), (min(tile[0], rows), min(tile[1], columns))
    return _decode(codes.array("y"), codes.dtype, (-1, rows, columns), Step("scale", Op.MULTIPLY, scales, tile=tile))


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
    scales = _along_axis(scale, "scale", codes, axis)
    offsets = None if offset is None else _along_axis(offset, "offset", codes, axis)
    return _undo_static(codes, axis, offsets, Op.DIVIDE, scales * scales if as_bool(sqrt_mode, "sqrt_mode") else scales)


@exact_arithmetic()
def dequantize(
    y: NDArray[Any], scale: ArrayLike, zero_point: ArrayLike | None = None, *, axis: int = -1, dtype: Any = None
) -> Floats:
    """Return (y - zero_point) * scale, which undoes `quantize`."""
    codes = _codes(y, dtype, static.DIVIDING_OUTPUTS[ASCEND_950], 1)
    offsets = None if zero_point is None else _along_axis(zero_point, "zero_point", codes, axis)
    return _undo_static(codes, axis, offsets, Op.MULTIPLY, _along_axis(scale, "scale", codes, axis))
