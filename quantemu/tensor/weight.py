"""A weight that has been converted to FRACTAL_NZ once, to be used many times."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType, Format
from quantemu.layouts import (
    Shape,
    contiguous_strides,
    nd_to_nz,
    nz_shape,
    nz_to_nd,
    swapped,
)
from quantemu.tensor.descriptor import TensorDesc, describe


@dataclass(frozen=True, eq=False)
class NzWeight:
    """FRACTAL_NZ bytes, with the logical shape, dtype and transposition that give them meaning."""

    data: NDArray[np.uint8] = field(repr=False)  # flat, as on the device
    shape: Shape  # logical, (..., rows, columns)
    dtype: DType
    transposed: bool  # the fractals tile the (..., columns, rows) matrices
    c0: int  # elements in a row of one fractal

    def __post_init__(self) -> None:
        shape, dtype, c0, data = self.shape, self.dtype, self.c0, self.data
        if not (isinstance(shape, tuple) and len(shape) >= 2 and all(type(n) is int and n >= 0 for n in shape)):
            raise AclnnError(f"shape must be a tuple of two or more lengths, got {shape!r:.60}")
        if not (isinstance(dtype, DType) and dtype in ELEMENTS):
            raise AclnnError(f"dtype must be a constant such as aclnn.ACL_INT8, got {dtype!r:.60}")
        if not isinstance(self.transposed, bool):
            raise AclnnError(f"transposed must be a bool, got {self.transposed!r:.60}")
        if type(c0) is not int or c0 < 1:
            raise AclnnError(f"c0 must be a positive int, got {c0!r:.60}")
        wanted = prod(self.storage_shape) * ELEMENTS[dtype].bits // 8
        if not isinstance(data, np.ndarray):
            raise AclnnError(f"data must be a NumPy array of {wanted} uint8 bytes, got {type(data).__name__}")
        if data.dtype != np.uint8 or data.shape != (wanted,) or not data.flags.c_contiguous:
            raise AclnnError(f"data must be {wanted} dense uint8 bytes, got {data.dtype} of shape {data.shape}")

    @classmethod
    def from_array(cls, array: NDArray[Any], dtype: DType, transposed: bool, c0: int) -> "NzWeight":
        """Convert a native-order array that holds one value or code to an element."""
        stored = array.swapaxes(-1, -2) if transposed else array
        data = nd_to_nz(stored, c0, pack=ELEMENTS[dtype].bits == 4).reshape(-1).view(np.uint8)
        return cls(data, array.shape, dtype, transposed, c0)

    def to_array(self) -> NDArray[Any]:
        """Return the logical matrices."""
        element = ELEMENTS[self.dtype]
        *fractals, c0 = self.storage_shape
        packed = element.bits == 4
        storage = self.data.view(element.array_type).reshape(*fractals, c0 >> packed)
        stored = nz_to_nd(storage, self._stored_shape[-2], self._stored_shape[-1], unpack=packed)
        return stored.swapaxes(-1, -2) if self.transposed else stored

    @property
    def _stored_shape(self) -> Shape:
        return swapped(self.shape) if self.transposed else self.shape

    @property
    def storage_shape(self) -> Shape:
        return nz_shape(self._stored_shape, self.c0)

    @property
    def T(self) -> "NzWeight":
        """The same bytes with the last two logical axes exchanged."""
        return replace(self, shape=swapped(self.shape), transposed=not self.transposed)

    @cached_property
    def desc(self) -> TensorDesc:
        """The descriptor that a device program would give these bytes."""
        strides = contiguous_strides(self._stored_shape)
        strides = swapped(strides) if self.transposed else strides
        return describe(self.dtype, self.shape, strides, 0, Format.ACL_FORMAT_FRACTAL_NZ, self.storage_shape, True)
