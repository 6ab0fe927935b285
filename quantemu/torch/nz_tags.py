"""What the device would know of a storage: that it is there, and its format, FRACTAL_NZ above all.

A tagged tensor is an ordinary one with its values in their ordinary places, so nothing that torch does to it can give a
wrong value. As on the device, the format belongs to the storage: aliases share it, copies lack it, and it ends with it.
"""

from math import prod
from typing import NamedTuple

import torch

from quantemu.formats import Format
from quantemu.layouts import Shape, contiguous_strides, is_transposed_view, nz_shape

# torch keeps a storage's Python object, and so its attributes, for exactly as long as the storage lives.
TAG = "_quantemu_tag"
UNCAST = Format.ACL_FORMAT_UNDEFINED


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

    def covers(self, shape: Shape, strides: Shape, offset: int, width: int) -> bool:
        """Whether a view with elements of `width` bytes is all of the matrices that were cast, or their transposes."""
        if len(shape) < 2 or offset or prod(shape) * width != self.size:
            return False
        (rows, columns), stored = shape[-2:], (self.rows, self.row_width)
        dense = all(n == 1 or a == b for n, a, b in zip(shape, strides, contiguous_strides(shape), strict=True))
        return ((dense or not self.size) and (rows, columns * width) == stored) or (
            is_transposed_view(shape, strides) and (columns, rows * width) == stored
        )

    def is_shaped_as_fractals(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is all of the matrices in the shape of their NZ storage."""
        fractals = self.storage_shape((), 8 * tensor.element_size())
        return tensor.shape[-4:] == fractals and tensor.is_contiguous() and tensor.nbytes == self.size


def tag_of(tensor: torch.Tensor) -> NzTag | Format | None:
    """Return a storage's NZ tag or plain format. It is UNCAST if it was never cast, and None off the device."""
    return getattr(tensor.untyped_storage(), TAG, None) if torch._C._has_storage(tensor) else None


def nz_tag(tensor: torch.Tensor) -> NzTag | None:
    return tag if isinstance(tag := tag_of(tensor), NzTag) else None


def cloned(tensor: torch.Tensor, memory_format: torch.memory_format = torch.preserve_format) -> torch.Tensor:
    if tensor.dtype is torch.float4_e2m1fn_x2:  # which torch can't always copy
        return cloned(tensor.view(torch.uint8), memory_format).view(tensor.dtype)
    return tensor.clone(memory_format=memory_format)


def tagged(fresh: torch.Tensor, tag: NzTag | Format = UNCAST) -> torch.Tensor:
    """Put a tensor that has its storage to itself on the device."""
    setattr(fresh.untyped_storage(), TAG, tag)
    return fresh


def tag_as_nz(fresh: torch.Tensor, label: Format, block_width: int) -> torch.Tensor:
    """Tag a contiguous tensor that has its storage to itself."""
    rows, columns = fresh.shape[-2:]
    return tagged(fresh, NzTag(label, fresh.nbytes, rows, columns * fresh.element_size(), block_width))
