"""The FRACTAL_NZ tag.

A tagged tensor is an ordinary one with its values in their ordinary places, so nothing that torch does to it can give a
wrong value. As on the device, the format belongs to the storage: aliases share it, copies lack it, and it ends with it.
"""

from typing import NamedTuple

import torch

from quantemu.errors import AclnnError
from quantemu.formats import Format
from quantemu.layouts import Shape, is_transposed_view, nz_shape

_ATTRIBUTE = "_quantemu_nz"


class NzTag(NamedTuple):
    """How the device would hold a storage. Widths count bytes, so that relabelling the dtype keeps them true."""

    format: Format
    size: int
    rows: int
    row_width: int
    block_width: int

    def storage_shape(self, batch: Shape, bits: int) -> Shape:
        """Return the NZ storage shape in elements of `bits`."""
        return nz_shape((*batch, self.rows, self.row_width * 8 // bits), max(self.block_width * 8 // bits, 1))

    def covers(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is all of the matrices that were cast, as they are or transposed."""
        if tensor.ndim < 2 or tensor.storage_offset() or tensor.nbytes != self.size:
            return False
        rows, columns = tensor.shape[-2:]
        stored, width = (self.rows, self.row_width), tensor.element_size()
        return (tensor.is_contiguous() and (rows, columns * width) == stored) or (
            is_transposed_view(tensor.shape, tensor.stride()) and (columns, rows * width) == stored
        )


def tag_as_nz(fresh: torch.Tensor, label: Format, block_width: int) -> torch.Tensor:
    """Tag a contiguous tensor that has its storage to itself."""
    rows, columns = fresh.shape[-2:]
    # torch keeps a storage's Python object, and so its attributes, for exactly as long as the storage lives.
    tag = NzTag(label, fresh.nbytes, rows, columns * fresh.element_size(), block_width)
    setattr(fresh.untyped_storage(), _ATTRIBUTE, tag)
    return fresh


def nz_tag(tensor: torch.Tensor) -> NzTag | None:
    """Return the tag of a tensor's storage, if it has one."""
    return getattr(tensor.untyped_storage(), _ATTRIBUTE, None)


def usable_nz_tag(tensor: torch.Tensor, name: str) -> NzTag | None:
    """Return the tag of an operator's argument. A view that the chip would misread is refused."""
    tag = nz_tag(tensor)
    if tag is not None and not tag.covers(tensor):
        raise AclnnError(
            f"{name} must be a whole FRACTAL_NZ tensor or its transpose, got a slice or reshape of one, with shape "
            f"{tuple(tensor.shape)}, strides {tensor.stride()} and offset {tensor.storage_offset()}. Slice or reshape "
            "first, and call npu_format_cast last"
        )
    return tag
