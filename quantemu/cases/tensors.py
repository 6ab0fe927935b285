"""A tensor of a case: what aclCreateTensor is told, and the bytes that the device would hold."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.formats import E8M0, ELEMENTS, FP32, INT8, INT32, UINT8, DType, Format
from quantemu.io.dtypes import code_type, dtype_name, find_dtype
from quantemu.io.errors import InputError
from quantemu.jobs import Bytes
from quantemu.layouts import Shape
from quantemu.tensor import Tensor, TensorDesc, describe

ND = Format.ACL_FORMAT_ND
NZ = Format.ACL_FORMAT_FRACTAL_NZ
PACKING = (INT8, UINT8, INT32, FP32)  # the dtypes that 4-bit values travel in


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def last_matrix_axis(dtype: DType, rank: int) -> int:
    """Return the later of the two axes that a transposition swaps. E8M0 scales keep their pairs last."""
    return -2 if dtype is E8M0 and rank > 2 else -1


def transposed_strides(shape: Shape, dtype: DType) -> Shape:
    """Return the strides of a transposed view of a dense tensor."""
    last = last_matrix_axis(dtype, len(shape))
    if len(shape) < 2:
        raise InputError(f"a transposed view needs two axes, got the shape {list(shape)}")
    return layouts.swapped(layouts.contiguous_strides(layouts.swapped(shape, last)), last)


def pack(codes: NDArray[Any], dtype: DType) -> Bytes:
    """Return the device's bytes for bit patterns in C order."""
    flat = np.ascontiguousarray(codes).reshape(-1)
    if ELEMENTS[dtype].bits != 4:
        return flat.view(np.uint8)
    return layouts.pack_nibbles(np.append(flat, np.uint8(0)) if flat.size % 2 else flat)


@dataclass(frozen=True, eq=False)
class CaseTensor:
    """Strides and the offset count elements. Change one with `dataclasses.replace` or `with_array`."""

    dtype: DType
    shape: Shape
    strides: Shape | None = None  # None is contiguous
    offset: int = 0
    format: Format = ND
    storage_shape: Shape | None = None  # None is the shape
    c0: int = 0  # the width of an NZ block if the bytes are in NZ order, else 0
    data: Bytes | None = field(default=None, repr=False)  # flat; None for an output that is yet to be computed

    @classmethod
    def empty(cls, dtype: Any, shape: Shape, *, transposed: bool = False, c0: int = 0) -> "CaseTensor":
        """Describe a tensor with no data: contiguous or a transposed view, and in NZ if `c0` is given."""
        dtype, shape = find_dtype(dtype), tuple(shape)
        tensor = cls(dtype, shape, transposed_strides(shape, dtype) if transposed else None, c0=c0)
        return replace(tensor, format=NZ, storage_shape=tensor.buffer_shape) if c0 else tensor

    @classmethod
    def from_array(
        cls, array: NDArray[Any], dtype: Any = None, *, transposed: bool = False, c0: int = 0
    ) -> "CaseTensor":
        """Lay out a logical array, as `empty` describes. `dtype` says what an array of unsigned codes holds."""
        blank = cls.empty(array.dtype if dtype is None else dtype, array.shape, transposed=transposed, c0=c0)
        return blank.with_array(array)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}{' NZ' if self.is_nz else ''}"

    @property
    def desc(self) -> TensorDesc:
        return describe(self.dtype, self.shape, self.strides, self.offset, self.format, self.storage_shape)

    @property
    def bits(self) -> int:
        return ELEMENTS[self.dtype].bits

    @property
    def is_nz(self) -> bool:
        return self.c0 > 0 or self.format in layouts.NZ_FORMATS

    @property
    def is_transposed(self) -> bool:
        """Whether the strides are those of a transposed view."""
        last = last_matrix_axis(self.dtype, len(self.shape))
        return self.strides is not None and layouts.is_transposed_view(self.shape, self.strides, last)

    @property
    def stored_shape(self) -> Shape:
        """The shape with its axes in the order that they have in memory."""
        last = last_matrix_axis(self.dtype, len(self.shape))
        return layouts.swapped(self.shape, last) if self.is_transposed else self.shape

    @property
    def buffer_shape(self) -> Shape:
        """The shape of the whole buffer, in elements. It is flat for a view that leaves gaps."""
        if self.c0:
            dense = layouts.nz_shape(self.stored_shape, self.c0)
        elif self.is_nz or self.is_transposed or self.desc.is_contiguous:
            dense = self.stored_shape
        else:
            reaches = ((size - 1) * max(stride, 0) for size, stride in zip(self.shape, self.desc.strides, strict=True))
            dense = (sum(reaches) + 1,)
        needed = (self.offset + prod(dense),) if self.offset else dense
        if self.storage_shape is not None and not self.c0 and prod(self.storage_shape) >= prod(needed):
            return self.storage_shape
        return needed

    @property
    def nbytes(self) -> int:
        """The size of the buffer."""
        return layouts.ceil_div(prod(self.buffer_shape) * self.bits, 8)

    def tensor(self) -> Tensor:
        """Return the aclTensor, which shares the bytes."""
        return Tensor(self.desc, self.data)

    def array(self) -> NDArray[Any]:
        """Return the elements by logical index. 4-bit values are unpacked; HiFloat8 and E1M2 are uint8 codes."""
        if not self.c0:
            return self.tensor().array("the tensor")
        storage = describe(self.dtype, layouts.nz_shape(self.stored_shape, self.c0), None, self.offset)
        blocks = Tensor(storage, self.data).array("the tensor")
        matrices = layouts.nz_to_nd(blocks, self.stored_shape[-2], self.stored_shape[-1])
        return matrices.swapaxes(-1, -2) if self.is_transposed else matrices

    def codes(self) -> NDArray[Any]:
        """Return the elements' bit patterns by logical index, as unsigned integers."""
        return self.array().view(code_type(self.dtype))

    def with_array(self, array: NDArray[Any]) -> "CaseTensor":
        """Return this tensor with other elements, given by logical index in its dtype or as unsigned codes."""
        unsigned = np.dtype(code_type(self.dtype))
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder())
        if array.shape != self.shape or (array.dtype != unsigned and find_dtype(array.dtype) is not self.dtype):
            raise InputError(f"the array must be {self} or its codes, got {array.dtype} {list(array.shape)}")
        codes = array.view(unsigned)
        if self.c0:
            blocks = layouts.nd_to_nz(codes.swapaxes(-1, -2) if self.is_transposed else codes, self.c0)
            buffer = np.concatenate([np.zeros(self.offset, unsigned), blocks.reshape(-1)]) if self.offset else blocks
        else:
            if self.desc.byte_range[0] < 0:
                raise InputError(f"the strides {list(self.desc.strides)} reach before the start of the buffer")
            buffer = np.zeros(prod(self.buffer_shape), unsigned)
            if codes.size and not any(codes.strides) and self.desc.overlaps_itself:  # one value, however vast the view
                buffer[...] = codes.flat[0]
            elif codes.size:
                strides = [stride * unsigned.itemsize for stride in self.desc.live_strides]
                view: NDArray[Any] = np.ndarray(self.shape, unsigned, buffer, self.offset * unsigned.itemsize, strides)
                view[...] = codes
                if self.desc.overlaps_itself and not np.array_equal(view, codes):
                    raise InputError(f"elements that share memory under the strides {list(self.desc.strides)} differ")
        return replace(self, data=pack(buffer, self.dtype))
