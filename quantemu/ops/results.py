"""The outputs that a call's inputs and attributes imply. The mirror checks them and the NumPy API allocates them."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS, UINT8, DType
from quantemu.layouts import Shape, unpack_nibbles
from quantemu.ops.checks import check_dtype, check_shape, check_unblocked
from quantemu.tensor import Tensor, as_tensor
from quantemu.tensor.data import LARGEST_SIZE


class Result(NamedTuple):
    """One output of an operator."""

    name: str
    dtype: DType
    shape: Shape

    def check(self, tensor: Tensor) -> Tensor:
        """Return the caller's output tensor, if it fits. Bare uint8 codes stand for a dtype that ml_dtypes lacks."""
        if tensor.desc.dtype is UINT8 and tensor.desc.is_array and ELEMENTS[self.dtype].array_type is np.uint8:
            tensor = as_tensor(tensor.data, self.name, self.dtype) or tensor
        check_dtype(tensor, self.name, (self.dtype,))
        check_shape(tensor, self.name, self.shape)
        check_unblocked(tensor, self.name)
        return tensor

    def allocate(self, zeros: bool = False) -> NDArray[Any]:
        """Return an array for a kernel to fill, with 4-bit codes two to a byte."""
        element, shape = ELEMENTS[self.dtype], self.shape
        if prod(filter(None, shape)) >= LARGEST_SIZE:
            raise MemoryError(f"{self.name} of shape {shape} is too large to allocate")
        make = np.zeros if zeros else np.empty
        return make((*shape[:-1], shape[-1] // 2), np.uint8) if element.bits == 4 else make(shape, element.array_type)

    def logical(self, filled: NDArray[Any]) -> NDArray[Any]:
        """Return an array from `allocate` with one value to an element."""
        element = ELEMENTS[self.dtype]
        return unpack_nibbles(filled).view(element.array_type) if element.bits == 4 else filled
