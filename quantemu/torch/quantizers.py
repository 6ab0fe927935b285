"""torch_npu's quantizers."""

import torch

from quantemu.formats import E8M0, FP32, INT4, INT32, DType
from quantemu.layouts import Shape, ceil_div, mx_scale_shape
from quantemu.tensor import Tensor, as_bool, as_float, as_int
from quantemu.torch.calls import AclnnCall
from quantemu.torch.descriptors import descriptor, optional_descriptor, output
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.refusals import entry_point

# Stands in where bad arguments leave an output without a shape, so that the operator gets to say what is wrong.
_NO_SHAPE = (0,)


def _packed_output(shape: Shape, dtype: DType) -> tuple[torch.Tensor, Tensor]:
    """Allocate `y` for an operator to which int4 and int32 both mean eight values to an int32."""
    if dtype in (INT4, INT32):
        return output((*shape[:-1], shape[-1] // 8) if shape else _NO_SHAPE, INT32)
    return output(shape, dtype)


def _dynamic_quant(
    input: torch.Tensor,
    smooth_scales: torch.Tensor | None,
    group_index: torch.Tensor | None,
    dst_type: DTypeArgument | None,
    quant_mode: str,
    dst_type_max: float,
    symmetric: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    x = descriptor(input, "input")
    y, y_out = _packed_output(x.shape, acl_dtype(torch.int8 if dst_type is None else dst_type, "dst_type"))
    scale_shape = {"pertensor": (1,), "perchannel": x.shape[:-2] + x.shape[-1:]}.get(str(quant_mode), x.shape[:-1])
    scale, scale_out = output(scale_shape, FP32)
    offset, offset_out = output(_NO_SHAPE if symmetric else scale_shape, FP32)
    if not x.size:  # the operator then writes nothing
        scale.zero_()
        offset.zero_()
    inputs = {
        "x": x,
        "smoothScalesOptional": optional_descriptor(smooth_scales, "smooth_scales"),
        "groupIndexOptional": optional_descriptor(group_index, "group_index"),
        "dstType": y_out.dtype,
    }
    outputs = {"yOut": y_out, "scaleOut": scale_out, "offsetOut": None if symmetric else offset_out}
    if quant_mode == "pertoken" and as_float(dst_type_max, "dst_type_max") == 0:
        call = AclnnCall("aclnnDynamicQuantV2", inputs | outputs)
    else:
        modes = {"isSymmetrical": symmetric, "quantMode": quant_mode, "dstTypeMax": dst_type_max}
        call = AclnnCall("aclnnDynamicQuantV4", inputs | modes | outputs)
    call.run()
    return y, scale, offset


@entry_point
def npu_dynamic_quant(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DTypeArgument | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize each row by its largest magnitude, to int8 by default. Return (y, scale)."""
    return _dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max, symmetric=True)[:2]


@entry_point
def npu_dynamic_quant_asymmetric(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DTypeArgument | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantize each row between its extremes, to int8 by default. Return (y, scale, offset)."""
    return _dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max, symmetric=False)


@entry_point
def npu_dynamic_mx_quant(
    input: torch.Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DTypeArgument = 296,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize to an MX format, FP4 E2M1 by default. Return (y, scale), the scale as uint8 E8M0 codes in pairs."""
    x = descriptor(input, "input")
    y, y_out = output(x.shape, acl_dtype(dst_type, "dst_type"))
    has_blocks = -x.ndim <= as_int(axis, "axis") < x.ndim and as_int(block_size, "block_size") > 0
    scale, scale_out = output(mx_scale_shape(x.shape, axis, block_size) if has_blocks else _NO_SHAPE, E8M0)
    arguments = {
        "x": x,
        "axis": axis,
        "roundModeOptional": round_mode,
        "dstType": y_out.dtype,
        "blocksize": block_size,
        "scaleAlg": 0 if scale_alg is None else scale_alg,
        "dstTypeMax": dst_type_max,
        "maxLowBound": max_low_bound,
        "yOut": y_out,
        "mxscaleOut": scale_out,
    }
    AclnnCall("aclnnDynamicMxQuantV3", arguments).run()
    return y, scale


@entry_point
def npu_dynamic_block_quant(
    x: torch.Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: DTypeArgument = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize each tile by its largest magnitude, to int8 by default. Return (y, scale)."""
    source = descriptor(x, "x")
    y, y_out = output(source.shape, acl_dtype(dst_type, "dst_type"))
    tile = as_int(row_block_size, "row_block_size"), as_int(col_block_size, "col_block_size")
    has_tiles = source.ndim >= 2 and min(tile) > 0
    scale_shape = (*source.shape[:-2], *map(ceil_div, source.shape[-2:], tile)) if has_tiles else _NO_SHAPE
    scale, scale_out = output(scale_shape, FP32)
    arguments = {
        "x": source,
        "minScale": min_scale,
        "roundModeOptional": round_mode,
        "dstType": y_out.dtype,
        "rowBlockSize": row_block_size,
        "colBlockSize": col_block_size,
        "dstTypeMax": dst_type_max,
        "yOut": y_out,
        "scaleOut": scale_out,
    }
    AclnnCall("aclnnDynamicBlockQuantV2", arguments).run()
    return y, scale


@entry_point
def npu_quantize(
    self: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    dtype: DTypeArgument,
    axis: int = 1,
    div_mode: bool = True,
) -> torch.Tensor:
    """Quantize with given scales: `self / scales + zero_points`, or a product if `div_mode` is false."""
    x, scale = descriptor(self, "self"), descriptor(scales, "scales")
    offset = optional_descriptor(zero_points, "zero_points")
    if as_bool(div_mode, "div_mode"):
        y, out = output(x.shape, acl_dtype(dtype, "dtype"))
        arguments = {"x": x, "scales": scale, "zeroPoints": offset, "dtype": out.dtype, "axis": axis, "out": out}
        AclnnCall("aclnnQuantize", arguments).run()
    else:
        y, out = _packed_output(x.shape, acl_dtype(dtype, "dtype"))
        modes = {"sqrtMode": False, "roundMode": "round", "dstType": out.dtype, "axis": min(as_int(axis, "axis"), -1)}
        call = AclnnCall("aclnnAscendQuantV3", {"x": x, "scale": scale, "offset": offset, **modes, "y": out})
        call.run({"scale": "scales", "offset": "zero_points"})
    return y
