"""torch_npu's quantizers."""

import torch

from quantemu.chips import ASCEND_910B, current_target
from quantemu.errors import AclnnError
from quantemu.formats import FP32, INT4, INT8, INT32, Format
from quantemu.layouts import NZ_BLOCK_BYTES
from quantemu.ops.quantizers.block import BLOCK_QUANT
from quantemu.ops.quantizers.dynamic import DYNAMIC_QUANT
from quantemu.ops.quantizers.mx import MX_QUANT
from quantemu.ops.quantizers.static import ASCEND_QUANT, QUANTIZE
from quantemu.ops.registry import OPERATORS
from quantemu.tensor import as_bool, as_int
from quantemu.torch.calls import Pair, Returned, Translation
from quantemu.torch.descriptors import as_nd, descriptor, optional_descriptor
from quantemu.torch.dtypes import DTypeArgument, acl_dtype, codes_dtype
from quantemu.torch.library import torch_function
from quantemu.torch.nz_tags import tag_as_nz

_DYNAMIC_QUANT_V2 = OPERATORS["aclnnDynamicQuantV2"]
_QUINT4X2 = (torch.quint4x2, 16)


def _dynamic_quant(
    input: torch.Tensor,
    smooth_scales: torch.Tensor | None,
    group_index: torch.Tensor | None,
    dst_type: DTypeArgument | None,
    quant_mode: str,
    dst_type_max: float,
    symmetric: bool,
) -> Translation[Returned]:
    dtype = INT8 if dst_type is None else acl_dtype(dst_type, "dst_type")
    if dtype in (INT4, INT32) and dst_type not in _QUINT4X2:
        raise AclnnError(
            f"dst_type must be torch.quint4x2 for packed int4, got {dst_type}, for which torch_npu allocates an "
            "output that the operator refuses"
        )
    arguments = {
        "x": descriptor(input, "input"),
        "smoothScalesOptional": optional_descriptor(smooth_scales, "smooth_scales"),
        "groupIndexOptional": optional_descriptor(group_index, "group_index"),
        "dstType": INT32 if dtype is INT4 else dtype,
        "offsetOut": None if symmetric else FP32,
    }
    if quant_mode == "pertoken" and dst_type_max == 0:
        return Translation(_DYNAMIC_QUANT_V2, arguments)
    modes = {"isSymmetrical": symmetric, "quantMode": quant_mode, "dstTypeMax": dst_type_max}
    return Translation(DYNAMIC_QUANT, arguments | modes)


@torch_function
def npu_dynamic_quant(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DTypeArgument | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> Translation[Pair]:
    """Quantize each row by its largest magnitude, to int8 by default. Return (y, scale)."""
    return _dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max, symmetric=True)


@torch_function
def npu_dynamic_quant_asymmetric(
    input: torch.Tensor,
    *,
    smooth_scales: torch.Tensor | None = None,
    group_index: torch.Tensor | None = None,
    dst_type: DTypeArgument | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> Translation[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Quantize each row between its extremes, to int8 by default. Return (y, scale, offset)."""
    return _dynamic_quant(input, smooth_scales, group_index, dst_type, quant_mode, dst_type_max, symmetric=False)


@torch_function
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
) -> Translation[Pair]:
    """Quantize to an MX format, FP4 E2M1 by default. Return (y, scale), the scale as uint8 E8M0 codes in pairs."""
    arguments = {
        "x": descriptor(input, "input"),
        "axis": axis,
        "roundModeOptional": round_mode,
        "dstType": codes_dtype(dst_type, "dst_type"),
        "blocksize": block_size,
        "scaleAlg": scale_alg or 0,
        "dstTypeMax": dst_type_max,
        "maxLowBound": max_low_bound,
    }
    return Translation(MX_QUANT, arguments)


@torch_function
def npu_dynamic_block_quant(
    x: torch.Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: DTypeArgument = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> Translation[Pair]:
    """Quantize each tile by its largest magnitude, to int8 by default. Return (y, scale)."""
    arguments = {
        "x": descriptor(x, "x"),
        "minScale": min_scale,
        "roundModeOptional": round_mode,
        "dstType": acl_dtype(dst_type, "dst_type"),
        "rowBlockSize": row_block_size,
        "colBlockSize": col_block_size,
        "dstTypeMax": dst_type_max,
    }
    return Translation(BLOCK_QUANT, arguments)


@torch_function
def npu_quantize(
    self: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    dtype: DTypeArgument,
    axis: int = 1,
    div_mode: bool = True,
) -> Translation[torch.Tensor]:
    """Quantize with given scales: `self / scales + zero_points`, or a product if `div_mode` is false."""
    x, scale = descriptor(self, "self"), descriptor(scales, "scales")
    offset, codes = optional_descriptor(zero_points, "zero_points"), acl_dtype(dtype, "dtype")
    if as_bool(div_mode, "div_mode"):
        return Translation(QUANTIZE, {"x": x, "scales": scale, "zeroPoints": offset, "dtype": codes, "axis": axis})
    codes, last = INT32 if codes is INT4 else codes, min(as_int(axis, "axis"), -1)
    arguments = {"x": x, "scale": scale, "offset": offset, "dstType": codes, "axis": last}
    spellings = {"scale": "scales", "offset": "zero_points"}
    if x.desc.is_nz and (x.dtype, codes, current_target().chip) == (FP32, INT32, ASCEND_910B):
        # The one case in which the manual allows FRACTAL_NZ. The codes are NZ too.
        arguments["x"] = as_nd(x)
        return Translation(
            ASCEND_QUANT, arguments, lambda y: tag_as_nz(y, Format.ACL_FORMAT_FRACTAL_NZ, NZ_BLOCK_BYTES), spellings
        )
    return Translation(ASCEND_QUANT, arguments, spellings=spellings)
