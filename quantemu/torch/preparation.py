"""Preparing scales and weights: scale words, 4-bit packing and FRACTAL_NZ."""

from contextlib import nullcontext

import torch

from quantemu import aclnn
from quantemu.chips import ASCEND_910B, ASCEND_950, current_target, get_soc, soc
from quantemu.errors import AclnnError, Status
from quantemu.formats import ELEMENTS, FP32, INT32, INT64, Format
from quantemu.tensor import Tensor, as_int, describe
from quantemu.torch.calls import AclnnCall, check_status
from quantemu.torch.descriptors import checked_tensor, descriptor, optional_descriptor, output
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.nz_tags import nz_tag, tag_as_nz
from quantemu.torch.refusals import entry_point

_ND = Format.ACL_FORMAT_ND
_NZ = Format.ACL_FORMAT_FRACTAL_NZ
_BLOCK_WIDTH = 32  # bytes
_DEFAULT_BLOCK_WIDTHS = {1: 32, 2: 32, 4: 64}  # by element size: 32 elements of one byte, else 16
_PACKED_FORMATS = {
    Format.ACL_FORMAT_FRACTAL_NZ_C0_16: Format.ACL_FORMAT_FRACTAL_NZ_C0_2,
    Format.ACL_FORMAT_FRACTAL_NZ_C0_32: Format.ACL_FORMAT_FRACTAL_NZ_C0_4,
}


def scale_words(scale: Tensor, offset: Tensor | None, round_mode: int) -> tuple[torch.Tensor, Tensor]:
    """Run aclnnTransQuantParamV3 into a new int64 tensor."""
    shape = scale.shape
    if scale.ndim == 1 and offset is not None:
        shape = max(shape, offset.shape[-1:])
    words, out = output(shape, INT64)
    AclnnCall("aclnnTransQuantParamV3", {"scale": scale, "offset": offset, "roundMode": round_mode, "out": out}).run()
    return words, out


@entry_point
def npu_trans_quant_param(
    scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int | None = 0
) -> torch.Tensor:
    """Pack float32 scales and offsets into int64 scale words. `round_mode` 0 truncates the scale and 1 rounds it."""
    mode = 0 if round_mode is None else round_mode
    return scale_words(descriptor(scale, "scale"), optional_descriptor(offset, "offset"), mode)[0]


@entry_point
def npu_convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int = 0) -> torch.Tensor:
    """Pack the low four bits of eight neighbours into each int32, or on Ascend950 E2M1 values into each float32."""
    values = descriptor(weight, "weight")
    tag = nz_tag(weight)
    # Ascend950 takes all that Ascend910B does, and only the NZ layout differs.
    with soc(ASCEND_950.value) if tag is None and get_soc() is None else nullcontext():
        chip = current_target().chip
        ranks, dtypes = ((2,), (INT32,)) if chip is ASCEND_910B else ((2, 3), (INT32, FP32))
        if values.ndim not in ranks or values.dtype not in dtypes or values.shape[-1] % 8 or not weight.is_contiguous():
            raise AclnnError(
                f"weight must be contiguous {' or '.join(ELEMENTS[dtype].name for dtype in dtypes)} of rank "
                f"{' or '.join(map(str, ranks))} on {chip}, with a last size that is a multiple of 8, got "
                f"{weight.dtype} of shape {values.shape} and strides {values.strides}"
            )
        packed, out = output((*values.shape[:-1], values.shape[-1] // 8), values.dtype)
        AclnnCall("aclnnConvertWeightToINT4Pack", {"weight": values.dense(values.shape), "weightInt4Pack": out}).run()
    if tag is None:
        return packed
    if chip is ASCEND_910B:
        return tag_as_nz(packed, _NZ, _BLOCK_WIDTH)
    return tag_as_nz(packed, _PACKED_FORMATS.get(tag.format, tag.format), tag.block_width // 8)


def _nz_layout(
    tensor: torch.Tensor, customize_dtype: DTypeArgument | None, input_dtype: DTypeArgument | None
) -> tuple[Format, int]:
    """Return the format label and the block width in bytes that the device gives a tensor."""
    if not 2 <= tensor.ndim <= 6 or tensor.element_size() not in _DEFAULT_BLOCK_WIDTHS:
        raise AclnnError(
            "input must have rank 2 to 6 and elements of at most 4 bytes to become FRACTAL_NZ, got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    row = descriptor(torch.empty((1, tensor.shape[-1]), dtype=tensor.dtype, device="cpu"), "input", input_dtype)
    if customize_dtype is None:
        return _NZ, _DEFAULT_BLOCK_WIDTHS[tensor.element_size()]
    additional = acl_dtype(customize_dtype, "customize_dtype")
    if additional is row.dtype:
        return _NZ, _BLOCK_WIDTH
    source = Tensor(describe(row.dtype, (*tensor.shape[:-1], row.shape[-1])))
    storage_shape, _, label, status = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, _NZ, additional)
    check_status(status, {"srcTensor": "input", "additionalDtype": "customize_dtype"})
    assert storage_shape is not None
    return Format(label), storage_shape[-1] * source.desc.bits // 8


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype is torch.float4_e2m1fn_x2:  # torch can't copy it across strides
        return _contiguous_copy(tensor.view(torch.uint8)).view(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


@entry_point
def npu_format_cast(
    input: torch.Tensor,
    acl_format: int,
    customize_dtype: DTypeArgument | None = None,
    input_dtype: DTypeArgument | None = None,
) -> torch.Tensor:
    """Return a copy in ND (2) or FRACTAL_NZ (29) format, or `input` itself if it is already so."""
    tag = nz_tag(checked_tensor(input, "input"))
    if as_int(acl_format, "acl_format") == _ND:
        return input if tag is None else _contiguous_copy(input)
    if acl_format != _NZ:
        raise AclnnError(
            f"acl_format must be 2 (ND) or 29 (FRACTAL_NZ), got {acl_format}", Status.ACLNN_ERR_RUNTIME_ERROR
        )
    label, block_width = _nz_layout(input, customize_dtype, input_dtype)
    if (
        tag
        and tag.format == label
        and tag.covers(input)
        and (customize_dtype is None or tag.block_width == block_width)
    ):
        return input
    return tag_as_nz(_contiguous_copy(input), label, block_width)


@entry_point
def get_npu_format(input: torch.Tensor) -> int:
    """Return the aclFormat code of a tensor's storage."""
    tag = nz_tag(checked_tensor(input, "input"))
    return int(_ND if tag is None else tag.format)
