"""Everything about a tensor but its data."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

from quantemu.formats import E2M1, E8M0, ELEMENTS, DType, Format
from quantemu.layouts import NZ_FORMATS, Shape, ceil_div, contiguous_strides

DESC_CACHE = 4096
DTYPES_BY_NAME = {element.name: dtype for dtype, element in ELEMENTS.items()} | {
    "float4_e2m1": E2M1,  # en_dtypes' spellings
    "float8_e8m0": E8M0,
}


def dtype_of(array_dtype: np.dtype[Any]) -> DType:
    """Return the aclDataType of a NumPy, ml_dtypes or en_dtypes dtype, or ACL_DT_UNDEFINED."""
    return DTYPES_BY_NAME.get(array_dtype.name, DType.ACL_DT_UNDEFINED)


def element_type(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy dtype of arrays that hold `dtype`, one value or code to an element."""
    array_type: np.dtype[Any] = np.dtype(ELEMENTS[dtype].array_type)
    return array_type


@dataclass(frozen=True, eq=False)
class TensorDesc:
    """A tensor's dtype, shape and place in its buffer. Strides and the offset count elements.

    `describe` and `describe_array` hand out the same object for the same description, so it hashes by identity and
    is a cheap cache key.
    """

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    format: Format
    storage_shape: Shape
    bits: int  # that an element takes in memory; 8 for an array of 4-bit values
    from_numpy: bool = False  # an array or an NzWeight: read by logical index, without the chip's stride quirks
    is_array: bool = False  # the data is an array of this shape rather than a flat buffer
    needs_copy: bool = False  # that array is byte-swapped, or its strides split elements
    is_native_view: bool = False  # that array needs no copy and has `array_type`, so it is read just as it is
    nz_pending: bool = False  # checked as the NZ tensor it is labelled as, but the data still follows the strides

    @cached_property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def is_contiguous(self) -> bool:
        dense = contiguous_strides(self.shape)
        return not self.size or all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True))

    @cached_property
    def is_four_bit(self) -> bool:
        """Whether the dtype has four bits, be they packed or one to a byte."""
        return ELEMENTS[self.dtype].bits == 4

    @cached_property
    def is_nz(self) -> bool:
        return self.format in NZ_FORMATS

    @cached_property
    def holds_nz(self) -> bool:
        """Whether the bytes are in NZ order."""
        return self.is_nz and not self.nz_pending

    @cached_property
    def array_type(self) -> np.dtype[Any]:
        return element_type(self.dtype)

    @cached_property
    def byte_range(self) -> tuple[int, int]:
        """The first byte of the buffer that the tensor takes, and one past the last."""
        if not self.size:
            return 0, 0
        if self.holds_nz:
            first, last = 0, prod(self.storage_shape) - 1
        else:
            reaches = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
            first, last = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
        return (self.offset + first) * self.bits // 8, ceil_div((self.offset + last + 1) * self.bits, 8)

    @cached_property
    def live_strides(self) -> Shape:
        """The strides, with 0 for those that address nothing and so may hold any number."""
        return tuple(s if n > 1 and self.size else 0 for n, s in zip(self.shape, self.strides, strict=True))

    @cached_property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.bits // 8 for stride in self.live_strides)

    @cached_property
    def overlaps_itself(self) -> bool:
        """Whether two indices share an element. Ask only once the tensor is known to fit a real buffer."""
        axes = sorted((abs(stride), n) for n, stride in zip(self.shape, self.strides, strict=True) if n > 1)
        reach, nested = 0, True
        for stride, length in axes:
            nested &= stride > reach
            reach += stride * (length - 1)
        if nested or not self.size:
            return False
        if self.size > reach + 1:
            return True
        positions = sum(np.ix_(*(np.arange(length) * stride for stride, length in axes)))
        return bool(np.unique(positions).size < self.size)

    @cached_property
    def storage(self) -> "TensorDesc":
        """An NZ tensor's fractals as an ND tensor, and any other tensor as it is."""
        return describe(self.dtype, self.storage_shape, None, self.offset) if self.holds_nz else self

    def __str__(self) -> str:
        return f"{self.dtype.name} {self.shape}"


@lru_cache(DESC_CACHE)
def describe(
    dtype: DType,
    shape: Shape,
    strides: Shape | None = None,
    offset: int = 0,
    format: Format = Format.ACL_FORMAT_ND,
    storage_shape: Shape | None = None,
    from_numpy: bool = False,
) -> TensorDesc:
    """Describe a tensor in a buffer of device bytes. None means contiguous strides, or the view's shape."""
    return TensorDesc(
        dtype,
        shape,
        contiguous_strides(shape) if strides is None else strides,
        offset,
        format,
        shape if storage_shape is None else storage_shape,
        ELEMENTS[dtype].bits if dtype in ELEMENTS else 8,
        from_numpy,
    )


@lru_cache(DESC_CACHE)
def pending_nz(desc: TensorDesc, storage_shape: Shape, format: Format = Format.ACL_FORMAT_FRACTAL_NZ) -> TensorDesc:
    """Label an ND weight as NZ without moving its bytes, which spares a matmul the conversion."""
    return replace(desc, format=format, storage_shape=storage_shape, nz_pending=True)


def relabelled(desc: TensorDesc, dtype: DType) -> TensorDesc:
    """Say what an array of uint8 codes holds."""
    return replace(desc, dtype=dtype)


@lru_cache(DESC_CACHE, typed=True)
def describe_array(
    array_dtype: np.dtype[Any], shape: Shape, byte_strides: Shape, dtype: DType | None = None
) -> TensorDesc:
    """Describe an array, in a buffer that begins at its lowest address. `dtype` relabels its elements."""
    width = array_dtype.itemsize or 1
    whole = not any(stride % width for stride in byte_strides)
    strides = tuple(stride // width for stride in byte_strides) if whole else contiguous_strides(shape)
    offset = -sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True) if stride < 0 < length)
    dtype = dtype_of(array_dtype) if dtype is None else dtype
    needs_copy = not (whole and array_dtype.isnative)
    return TensorDesc(
        dtype,
        shape,
        strides,
        offset,
        Format.ACL_FORMAT_ND,
        shape,
        8 * width,
        from_numpy=True,
        is_array=True,
        needs_copy=needs_copy,
        is_native_view=not needs_copy and dtype in ELEMENTS and array_dtype == element_type(dtype),
    )
