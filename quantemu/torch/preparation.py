"""Preparing scales and weights: scale words, 4-bit packing and formats."""

from contextlib import nullcontext
from enum import IntEnum

import numpy as np
import torch

from quantemu import formats
from quantemu.chips import ASCEND_910B, ASCEND_950, current_target, get_soc, soc
from quantemu.errors import AclnnError, Status
from quantemu.formats import ELEMENTS, FP32, INT32, INT64, UINT8
from quantemu.layouts import BLOCKED_FORMATS, CARRIED, NZ_BLOCK_BYTES, copy_into
from quantemu.ops.plan import Result
from quantemu.ops.preparation.format_cast import cast_destination
from quantemu.ops.preparation.int4_pack import INT4_PACK
from quantemu.ops.preparation.quant_param import QUANT_PARAM
from quantemu.tensor import as_int, describe
from quantemu.torch.calls import Translation
from quantemu.torch.descriptors import as_nd, checked_tensor, descriptor, new_output, optional_descriptor
from quantemu.torch.dtypes import DTypeArgument, acl_dtype
from quantemu.torch.library import torch_function
from quantemu.torch.nz_tags import NzTag, cloned, nz_tag, tag_as_nz, tag_of, tagged

Label = formats.Format
Format = IntEnum("Format", {label.name.removeprefix("ACL_FORMAT_"): label.value for label in Label})  # type: ignore[misc]

_ND, _NZ = Label.ACL_FORMAT_ND, Label.ACL_FORMAT_FRACTAL_NZ
_C0_16, _C0_32 = Label.ACL_FORMAT_FRACTAL_NZ_C0_16, Label.ACL_FORMAT_FRACTAL_NZ_C0_32
_PLAIN_LABELS = {label.value: label for label in Label if label >= 0 and label not in BLOCKED_FORMATS}
_LABELS_BY_RANK = {4: Label.ACL_FORMAT_NCHW, 5: Label.ACL_FORMAT_NCDHW}  # of a tensor that was never cast
_PACKED_LABELS = {_C0_16: Label.ACL_FORMAT_FRACTAL_NZ_C0_2, _C0_32: Label.ACL_FORMAT_FRACTAL_NZ_C0_4}
_DEFAULT_BLOCK_WIDTHS = {
    1: NZ_BLOCK_BYTES,
    2: NZ_BLOCK_BYTES,
    4: 2 * NZ_BLOCK_BYTES,
}  # by element size: 32 elements of one byte, else 16


@torch_function
def npu_trans_quant_param(
    scale: torch.Tensor, offset: torch.Tensor | None = None, round_mode: int | None = 0
) -> Translation[torch.Tensor]:
    """Pack float32 scales and offsets into int64 scale words. `round_mode` 0 truncates the scale and 1 rounds it."""
    tensors = {"scale": descriptor(scale, "scale"), "offset": optional_descriptor(offset, "offset")}
    return Translation(QUANT_PARAM, {**tensors, "roundMode": round_mode or 0, "out": INT64})


@torch_function
def npu_convert_weight_to_int4pack(weight: torch.Tensor, inner_k_tiles: int = 0) -> torch.Tensor:
    """Pack the low four bits of eight neighbours into each int32, or on Ascend950 E2M1 values into each float32."""
    values, tag = descriptor(weight, "weight"), nz_tag(weight)
    # Ascend950 takes all that Ascend910B does, and only the NZ layout differs.
    with soc(ASCEND_950.value) if tag is None and get_soc() is None else nullcontext():
        chip = current_target().chip
        ranks, dtypes = ((2,), (INT32,)) if chip is ASCEND_910B else ((2, 3), (INT32, FP32))
        fits = values.ndim in ranks and values.dtype in dtypes and not values.shape[-1] % CARRIED
        if not (fits and weight.is_contiguous()):
            raise AclnnError(
                f"weight must be contiguous {' or '.join(ELEMENTS[dtype].name for dtype in dtypes)} of rank "
                f"{' or '.join(map(str, ranks))} on {chip}, with a last size that is a multiple of 8, got "
                f"{weight.dtype} of shape {values.shape} and strides {values.strides}"
            )
        arguments = {"weight": as_nd(values) if tag else values, "weightInt4Pack": values.dtype}
        packed = Translation[torch.Tensor](INT4_PACK, arguments).run()
    if tag is None:
        return packed
    if chip is ASCEND_910B:
        return tag_as_nz(packed, _NZ, NZ_BLOCK_BYTES)
    return tag_as_nz(packed, _PACKED_LABELS.get(tag.format, tag.format), tag.block_width // CARRIED)


def _nz_layout(
    tensor: torch.Tensor, customize_dtype: DTypeArgument | None, input_dtype: DTypeArgument | None
) -> tuple[Label, int]:
    """Return the format label and the block width in bytes that the device gives a tensor."""
    if not 2 <= tensor.ndim <= 6 or tensor.element_size() not in _DEFAULT_BLOCK_WIDTHS:
        raise AclnnError(
            "input must have rank 2 to 6 and elements of at most 4 bytes to become FRACTAL_NZ, got "
            f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    row = descriptor(torch.empty((1, tensor.shape[-1]), dtype=tensor.dtype, device="meta"), "input", input_dtype)
    if customize_dtype is None:
        return _NZ, _DEFAULT_BLOCK_WIDTHS[tensor.element_size()]
    additional = acl_dtype(customize_dtype, "customize_dtype")
    if additional is row.dtype:
        return _NZ, NZ_BLOCK_BYTES
    source = describe(row.dtype, tuple(map(int, (*tensor.shape[:-1], row.shape[-1]))))
    try:
        storage_shape, label = cast_destination(current_target().chip, source, _NZ, additional)
    except AclnnError as error:
        message = error.message.replace("srcTensor", "input").replace("additionalDtype", "customize_dtype")
        raise AclnnError(f"aclnnNpuFormatCast: {message}", error.status) from None
    # torch_npu's label counts the bytes of an FP4 block, and not its values.
    return _C0_16 if source.bits == 4 else label, storage_shape[-1] * source.bits // 8


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() > 1 or tensor.is_contiguous() or tensor.is_meta or tensor.requires_grad:
        return cloned(tensor, torch.contiguous_format)
    # torch transposes bytes slowly.
    copy, array = new_output(Result(UINT8, tuple(tensor.shape)), zeros=False)
    copy_into(np.from_dlpack(tensor.resolve_neg().view(torch.uint8)), array)
    return copy.view(tensor.dtype)


@torch_function
def get_npu_format(input: torch.Tensor) -> int:
    """Return the aclFormat code of a tensor's storage."""
    tag = tag_of(checked_tensor(input, "input"))
    label = tag.format if isinstance(tag, NzTag) else tag
    return Format(_LABELS_BY_RANK.get(input.ndim, _ND) if label is None or label < 0 else label)


@torch_function
def npu_format_cast(
    input: torch.Tensor,
    acl_format: int,
    customize_dtype: DTypeArgument | None = None,
    input_dtype: DTypeArgument | None = None,
) -> torch.Tensor:
    """Return a copy in FRACTAL_NZ (29) or a plain format such as ND (2), or `input` itself if it is already so."""
    tag = nz_tag(checked_tensor(input, "input"))
    if (plain := _PLAIN_LABELS.get(as_int(acl_format, "acl_format"))) is not None:
        return input if get_npu_format(input) == plain else tagged(_contiguous_copy(input), plain)
    if acl_format != _NZ:
        raise AclnnError(
            f"acl_format must be 2 (ND), another plain format or 29 (FRACTAL_NZ), got {acl_format}: no emulated "
            "operator reads the other blocked formats",
            Status.ACLNN_ERR_RUNTIME_ERROR,
        )
    label, block_width = _nz_layout(input, customize_dtype, input_dtype)
    if tag and tag.format == label and (customize_dtype is None or tag.block_width == block_width):
        view = input.shape, input.stride(), int(input.storage_offset()), input.element_size()
        if tag.covers(*view) or tag.is_shaped_as_fractals(input):
            return input
    copy = _contiguous_copy(input)
    return tag_as_nz(copy, label, block_width) if type(copy.numel()) is int else copy  # not with symbolic sizes


def npu_format_cast_(input: torch.Tensor, src: torch.Tensor | int, **dtypes: DTypeArgument | None) -> torch.Tensor:
    """Cast `input` in place to a format, or give it the values of the tensor `src` in the format that it has."""
    if isinstance(src, torch.Tensor):
        return input.copy_(src)
    input.data = npu_format_cast(input, src, **dtypes)
    return input
