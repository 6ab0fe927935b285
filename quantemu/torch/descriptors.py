"""torch tensors as aclnn descriptors on the same memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType
from quantemu.layouts import Shape, ceil_div, is_transposed_view
from quantemu.tensor import Tensor, describe, pending_nz, required
from quantemu.torch.dtypes import DTypeArgument, acl_dtype, tensor_dtype
from quantemu.torch.nz_tags import usable_nz_tag


class _StorageBytes:
    """Lends a storage to NumPy. Tensor.numpy() would also forbid resizing it ever again, which offloading relies on."""

    def __init__(self, storage: torch.UntypedStorage, writable: bool) -> None:
        self.storage = storage
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (storage.nbytes(),),
            "data": (storage.data_ptr(), not writable),
        }


def _bytes_of(tensor: torch.Tensor, writable: bool = False) -> NDArray[np.uint8]:
    storage = tensor.untyped_storage()
    return np.asarray(_StorageBytes(storage, writable)) if storage.data_ptr() else np.empty(0, np.uint8)


def checked_tensor(value: object, name: str) -> torch.Tensor:
    """Return `value` if it is a plain CPU tensor."""
    if not isinstance(value, torch.Tensor):
        raise AclnnError(f"{name} must be a torch.Tensor, got {type(required(value, name)).__name__}")
    if not value.is_cpu:
        raise AclnnError(f"{name} must be on the CPU, got a tensor on {value.device}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise AclnnError(f"{name} must be an ordinary dense tensor, got a sparse, nested or torch-quantized one")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise AclnnError(f"{name} must hold its own data, got a {type(value).__name__}")
    return value


def _packed_axis(tensor: torch.Tensor) -> int:
    """Return the axis along which a byte holds two values: the last, or in a transposed tensor the one before."""
    strides = tensor.stride()
    transposed = (
        tensor.ndim > 1 and strides[-2] == 1 and (strides[-1] != 1 or is_transposed_view(tensor.shape, strides))
    )
    return tensor.ndim - (2 if transposed else 1)


def descriptor(value: object, name: str, relabel: DTypeArgument | None = None) -> Tensor:
    """Describe an input with its strides and format. `relabel` is the `<name>_dtype` argument."""
    tensor = checked_tensor(value, name).resolve_neg()
    dtype = acl_dtype(tensor.dtype, f"{name}'s dtype") if relabel is None else acl_dtype(relabel, f"{name}_dtype")
    bits = ELEMENTS[dtype].bits
    if ceil_div(bits, 8) != tensor.element_size():
        raise AclnnError(
            f"{name}_dtype relabels bytes and converts nothing, so {name} must have {ceil_div(bits, 8)}-byte elements "
            f"to be {ELEMENTS[dtype].name}, got {tensor.dtype}"
        )
    tag = usable_nz_tag(tensor, name)
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if bits == 4 and shape:
        packed = _packed_axis(tensor)
        if strides[packed] != 1 and shape[packed] > 1:  # no strides can say "two values, then a gap"
            return descriptor(tensor.view(torch.uint8).contiguous(), name, relabel or tensor.dtype)
        shape = tuple(2 * length if axis == packed else length for axis, length in enumerate(shape))
        strides = tuple(1 if axis == packed else 2 * stride for axis, stride in enumerate(strides))
        offset *= 2
    desc = describe(dtype, shape, strides, offset)
    if tag is not None:
        desc = pending_nz(desc, tag.storage_shape(shape[:-2], bits), tag.format)
    return Tensor(desc, _bytes_of(tensor))


def optional_descriptor(value: object, name: str, relabel: DTypeArgument | None = None) -> Tensor | None:
    return None if value is None else descriptor(value, name, relabel)


def output(shape: Shape, dtype: DType) -> tuple[torch.Tensor, Tensor]:
    """Allocate and describe an output. `shape` counts values, of which 4-bit ones go two to a byte."""
    held = (*shape[:-1], ceil_div(shape[-1], 2)) if ELEMENTS[dtype].bits == 4 and shape else shape
    tensor = torch.empty(held, dtype=tensor_dtype(dtype), device="cpu")
    return tensor, Tensor(describe(dtype, shape), _bytes_of(tensor, writable=True))


def check_nz_block(weight: Tensor, name: str, wanted: int | None = None, remedy: str = "no customize_dtype") -> None:
    """Refuse an NZ weight cast with blocks of another width than the `wanted` elements (or 32 bytes) the chip reads."""
    if not weight.desc.is_nz or (wanted is None and weight.desc.bits > 8):
        return
    wanted = wanted or 256 // weight.desc.bits
    if weight.storage_shape[-1] != wanted:
        raise AclnnError(
            f"{name} must be in FRACTAL_NZ blocks {wanted} elements wide, got {weight.storage_shape[-1]}, which the "
            f"chip would misread. Give npu_format_cast {remedy}"
        )
