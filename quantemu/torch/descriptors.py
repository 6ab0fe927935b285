"""torch tensors as aclnn descriptors on the same memory."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType, Format
from quantemu.layouts import Shape, ceil_div, is_transposed_view, nz_block_width
from quantemu.ops.plan import Result
from quantemu.tensor import Tensor, TensorDesc, describe, pending_nz, required
from quantemu.tensor.descriptor import DESC_CACHE, element_type
from quantemu.torch.dtypes import TENSOR_DTYPES, DTypeArgument, acl_dtype
from quantemu.torch.nz_tags import TAG, UNCAST, NzTag

_BYTE = np.dtype(np.uint8)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")


class NeedsDispatchError(TypeError):
    """An argument is a tensor subclass that has its own say in every operator, such as a FakeTensor."""


class _Memory(ctypes.c_char * 2**56):  # type: ignore[misc]
    """The bytes from an address on. Tensor.numpy() would forbid resizing their storage, which offloading relies on."""

    __slots__ = ("storage",)


def _array(storage: torch.UntypedStorage, shape: Shape | int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an array that begins where a CPU storage does, and keeps it alive."""
    if not (address := storage.data_ptr()):
        return np.empty(shape, dtype)
    memory = _Memory.from_address(address)
    memory.storage = storage
    return np.ndarray(shape, dtype, memory)


def checked_tensor(value: object, name: str) -> torch.Tensor:
    """Return `value` if it is a dense CPU or meta tensor."""
    if not isinstance(value, torch.Tensor):
        raise AclnnError(f"{name} must be a torch.Tensor, got {type(required(value, name)).__name__}")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise AclnnError(f"{name} must be an ordinary dense tensor, got a sparse, nested or torch-quantized one")
    if value.is_meta:  # as a FakeTensor is, inside a kernel
        return value
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not torch._C._has_storage(value):
        raise NeedsDispatchError(f"{name} must hold its own data, got a {type(value).__name__}")
    if not value.is_cpu:
        raise AclnnError(f"{name} must be on the CPU, got a tensor on {value.device}")
    return value


@lru_cache(DESC_CACHE)
def _layout(
    name: str, held: torch.dtype, shape: Shape, strides: Shape, offset: int, tag: object, label: DType | None
) -> TensorDesc | None:
    """Return a view's descriptor, or None if it has gaps between pairs of 4-bit values, which no strides can say."""
    dtype = acl_dtype(held, f"{name}'s dtype") if label is None else label
    bits, shape = ELEMENTS[dtype].bits, tuple(shape)
    if ceil_div(bits, 8) != held.itemsize:
        raise AclnnError(
            f"{name}_dtype relabels bytes and converts nothing, so {name} must have {ceil_div(bits, 8)}-byte elements "
            f"to be {ELEMENTS[dtype].name}, got {held}"
        )
    if isinstance(tag, NzTag) and not tag.covers(shape, strides, offset, held.itemsize):
        raise AclnnError(
            f"{name} must be a whole FRACTAL_NZ tensor or its transpose, got a slice or reshape of one, with shape "
            f"{shape}, strides {strides} and offset {offset}. Slice or reshape first, and call npu_format_cast last"
        )
    if bits == 4 and shape:  # a byte holds two values along the last axis, or in a transposed view the one before
        transposed = len(shape) > 1 and strides[-2] == 1 and (strides[-1] != 1 or is_transposed_view(shape, strides))
        packed = len(shape) - (2 if transposed else 1)
        if strides[packed] != 1 and shape[packed] > 1:
            return None
        shape = tuple(2 * length if axis == packed else length for axis, length in enumerate(shape))
        strides = tuple(1 if axis == packed else 2 * stride for axis, stride in enumerate(strides))
        offset *= 2
    desc = TensorDesc(dtype, shape, strides, offset, Format.ACL_FORMAT_ND, shape, bits)
    if not isinstance(tag, NzTag):
        return desc
    doubled = bits == 4 and tag.format is Format.ACL_FORMAT_FRACTAL_NZ_C0_16  # the tag counts bytes
    return pending_nz(
        desc, tag.storage_shape(shape[:-2], bits), Format.ACL_FORMAT_FRACTAL_NZ_C0_32 if doubled else tag.format
    )


def descriptor(value: object, name: str, relabel: DTypeArgument | None = None) -> Tensor:
    """Describe an input with its strides and format. `relabel` is the `<name>_dtype` argument."""
    label = None if relabel is None else acl_dtype(relabel, f"{name}_dtype")
    tensor: torch.Tensor = value  # type: ignore[assignment]
    if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and not (tensor.is_quantized or tensor.is_neg()):
        try:
            storage, shape, strides = tensor.untyped_storage(), tensor.shape, tensor.stride()
        except RuntimeError:  # it is sparse, nested or batched
            pass
        else:
            tag = getattr(storage, TAG, None)
            if desc := _layout(name, tensor.dtype, shape, strides, tensor.storage_offset(), tag, label):
                return Tensor(desc, _array(storage, storage.nbytes(), _BYTE))
    tensor = checked_tensor(value, name).resolve_neg()
    storage = tensor.untyped_storage()
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), getattr(storage, TAG, None)
    if desc := _layout.__wrapped__(name, *view, label):  # a tracer's symbolic sizes can't be a cache's key
        return Tensor(desc, None if tensor.is_meta else _array(storage, storage.nbytes(), _BYTE))
    return descriptor(tensor.view(torch.uint8).contiguous(), name, relabel or tensor.dtype)


def optional_descriptor(value: object, name: str, relabel: DTypeArgument | None = None) -> Tensor | None:
    return None if value is None else descriptor(value, name, relabel)


def descriptor_list(values: object, name: str, relabel: DTypeArgument | None = None) -> list[Tensor]:
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, got {type(values).__name__}")
    return [descriptor(value, name, relabel) for value in values]


def optional_descriptor_list(values: object, name: str, relabel: DTypeArgument | None = None) -> list[Tensor] | None:
    return None if values is None else descriptor_list(values, name, relabel)


def as_nd(tensor: Tensor) -> Tensor:
    """Return a tensor without its NZ label. Its values are in their ordinary places either way."""
    return Tensor(describe(tensor.dtype, tensor.shape, tensor.strides, tensor.offset), tensor.data)


def _held(result: Result) -> tuple[Shape, torch.dtype, np.dtype[Any]]:
    """Return an output's shape, with 4-bit values two to a byte, and its dtypes in torch and in NumPy."""
    dtype, shape, _ = result
    if ELEMENTS[dtype].bits == 4:
        return (*shape[:-1], shape[-1] // 2), torch.uint8, _BYTE
    return shape, TENSOR_DTYPES[dtype], element_type(dtype)


_cached_held = lru_cache(DESC_CACHE)(_held)


def new_output(result: Result, zeros: bool) -> tuple[torch.Tensor, NDArray[Any]]:
    """Return a new tensor, and the array through which a plan fills it."""
    shape, dtype, array_type = _cached_held(result)
    tensor = (torch.zeros if zeros else torch.empty)(*shape or [()], dtype=dtype, device=_CPU)
    storage = tensor.untyped_storage()
    setattr(storage, TAG, UNCAST)
    return tensor, _array(storage, shape, array_type)


def meta_output(result: Result) -> torch.Tensor:
    shape, dtype, _ = _held(result)
    return torch.empty(shape, dtype=dtype, device="meta")


def check_nz_block(weight: TensorDesc, name: str, activations: DType) -> None:
    """Refuse an NZ weight that was cast with blocks of another width than the chip reads beside these activations."""
    if not weight.is_nz or weight.bits == 16:
        return
    if (width := weight.storage_shape[-1]) != (wanted := nz_block_width(weight.dtype, activations)):
        remedies = {
            8: "customize_dtype=torch.int32, or the weight before it is packed",
            4: "the weight before it is packed, with customize_dtype=torch.float8_e4m3fn",
            32 if weight.bits == 4 else 0: "customize_dtype=torch.float8_e4m3fn and input_dtype=float4_e2m1fn_x2",
        }
        raise AclnnError(
            f"{name} must be in FRACTAL_NZ blocks {wanted} elements wide, got {width}, which the chip would misread. "
            f"Give npu_format_cast {remedies.get(wanted, 'no customize_dtype')}"
        )
