"""The quantizers.

A `dtype` is a name such as "int8" or "float8_e4m3fn", a NumPy or ml_dtypes type, or an ACL constant. 4-bit results
hold one value to an element. HiFloat8 and E1M2 results are uint8 codes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import at_least_1d, computed, input_tensor, is_numbers, numbers_as, numbers_tensor
from quantemu.errors import AclnnError
from quantemu.formats import BF16, INT32, DType
from quantemu.ops.checks import check_dtype
from quantemu.ops.quantizers.block import BLOCK_QUANT
from quantemu.ops.quantizers.codes import FLOAT_INPUTS
from quantemu.ops.quantizers.dynamic import DYNAMIC_QUANT
from quantemu.ops.quantizers.dynamic import INPUTS as DYNAMIC_INPUTS
from quantemu.ops.quantizers.mx import MX_QUANT
from quantemu.ops.quantizers.static import ASCEND_QUANT, QUANTIZE
from quantemu.tensor import Tensor, as_dtype, as_ints

Array = NDArray[Any]


def _values(x: Array, dtypes: Sequence[DType] = FLOAT_INPUTS) -> Tensor:
    tensor = input_tensor(x, "x")
    check_dtype(tensor, "x", dtypes)
    return tensor


def _static_scale(scale: ArrayLike, dtype: DType) -> Tensor:
    return input_tensor(numbers_as(scale, "scale", dtype, may_vanish=False), "scale")


def as_block(block: Sequence[int]) -> tuple[int, int]:
    """Accept the rows and columns of a tile."""
    sizes = as_ints(block, "block")
    if len(sizes) != 2 or min(sizes) < 1:
        raise AclnnError(f"block must be two positive sizes, (rows, columns), got {sizes}")
    return sizes[0], sizes[1]


def _dynamic(
    x: Array,
    dtype: Any,
    smooth_scales: ArrayLike | None,
    group_index: ArrayLike | None,
    symmetric: bool,
    quant_mode: str,
    dst_type_max: float,
) -> tuple[Any, ...]:
    values = _values(x, DYNAMIC_INPUTS)
    return computed(
        DYNAMIC_QUANT,
        x=values,
        smoothScalesOptional=numbers_tensor(smooth_scales, "smooth_scales", values.dtype),
        groupIndexOptional=numbers_tensor(group_index, "group_index", INT32),
        dstType=as_dtype(dtype, "dtype"),
        isSymmetrical=symmetric,
        quantMode=quant_mode,
        dstTypeMax=dst_type_max,
    )


def dynamic_quant(
    x: Array,
    dtype: Any = "int8",
    *,
    smooth_scales: ArrayLike | None = None,
    group_index: ArrayLike | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Array, Array]:
    """Quantize a float16 or bfloat16 x, (..., H), with a float32 scale for each row. Return (y, scale).

    x is first multiplied by `smooth_scales`, which is (H,), or (E, H) with the running row counts `group_index`.
    On Ascend950, `quant_mode` may also be "pertensor", or "perchannel" with a smooth scale for each row.
    A `dtype` of int32 means int4 values packed eight to an element. `dst_type_max` is the value that HiFloat8's largest
    magnitude is scaled to.
    """
    return _dynamic(x, dtype, smooth_scales, group_index, True, quant_mode, dst_type_max)


def dynamic_quant_asymmetric(
    x: Array,
    dtype: Any = "int8",
    *,
    smooth_scales: ArrayLike | None = None,
    group_index: ArrayLike | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Array, Array, Array]:
    """Quantize as `dynamic_quant` does, but map each row's range onto the whole type. Return (y, scale, offset)."""
    return _dynamic(x, dtype, smooth_scales, group_index, False, quant_mode, dst_type_max)


def dynamic_mx_quant(
    x: Array,
    dtype: Any = "float8_e4m3fn",
    *,
    axis: int = -1,
    block_size: int = 32,
    scale_alg: int = 0,
    round_mode: str = "rint",
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Array, Array]:
    """Quantize to MXFP8 or MXFP4 in blocks along `axis`, as Ascend950 does. Return (y, scale).

    The E8M0 scales come in pairs, as the matmuls take them: `axis` becomes ceil(length / (2 * block_size)) long, and
    a last axis of 2 is added. `scale_alg` 0 rounds a scale down, so the largest values may saturate; 1 (FP8) and
    2 (E2M1) round it up.
    """
    return computed(
        MX_QUANT,
        x=input_tensor(x, "x"),
        axis=axis,
        roundModeOptional=round_mode,
        dstType=as_dtype(dtype, "dtype"),
        blocksize=block_size,
        scaleAlg=scale_alg,
        dstTypeMax=dst_type_max,
        maxLowBound=max_low_bound,
    )


def dynamic_block_quant(
    x: Array, dtype: Any = "int8", *, block: Sequence[int] = (1, 128), min_scale: float = 0.0, dst_type_max: float = 0.0
) -> tuple[Array, Array]:
    """Quantize (M, N) or (B, M, N) with a float32 scale for each tile of `block` rows and columns. Return (y, scale).

    A `min_scale` above 0 caps the scales at 1 / min_scale, whatever its name suggests.
    """
    values, dst_type, (rows, columns) = input_tensor(x, "x"), as_dtype(dtype, "dtype"), as_block(block)
    tile = {"rowBlockSize": rows, "colBlockSize": columns, "roundModeOptional": None}
    return computed(BLOCK_QUANT, x=values, minScale=min_scale, dstType=dst_type, dstTypeMax=dst_type_max, **tile)


def ascend_quant(
    x: Array,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    dtype: Any = "int8",
    *,
    axis: int = -1,
    round_mode: str = "round",
    sqrt_mode: bool = False,
) -> Array:
    """Return cast(x * scale + offset), as aclnnAscendQuantV3 does. "round" sends ties to even.

    `scale` and `offset` hold one value, or one for each index along `axis`, which is one of the last two. Python
    numbers are rounded to the dtype of x. A `dtype` of int32 means int4 values packed eight to an element.
    """
    values = _values(x)
    scales = _static_scale(scale, values.dtype)
    offsets, dst_type = numbers_tensor(offset, "offset", scales.dtype), as_dtype(dtype, "dtype")
    attributes = {"sqrtMode": sqrt_mode, "roundMode": round_mode, "dstType": dst_type, "axis": axis}
    return np.asarray(computed(ASCEND_QUANT, x=values, scale=scales, offset=offsets, **attributes)[0])


def quantize(
    x: Array, scale: ArrayLike, zero_point: ArrayLike | None = None, dtype: Any = "int8", *, axis: int = -1
) -> Array:
    """Return cast(x / scale + zero_point), as aclnnQuantize does.

    `scale` and `zero_point` hold one value, or one for each index along `axis`. Python numbers are rounded to the
    dtype of x for the scale, and must be integers for the zero point.
    """
    values = _values(x)
    scales, zero_points = _static_scale(scale, values.dtype), numbers_tensor(zero_point, "zero_point", INT32)
    if is_numbers(scale) and zero_points and zero_points.dtype is not BF16:
        # Rounded as usual, but passed as float32: the chip takes bfloat16 scales only with bfloat16 zero points.
        scales = input_tensor(scales.array("scale").astype(np.float32), "scale")
    scales, zero_points = at_least_1d(scales, "scale"), zero_points and at_least_1d(zero_points, "zero_point")
    dst_type = as_dtype(dtype, "dtype")
    return np.asarray(computed(QUANTIZE, x=values, scales=scales, zeroPoints=zero_points, dtype=dst_type, axis=axis)[0])
