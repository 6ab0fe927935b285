"""CPU tensors as NumPy arrays and back, on the same memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantemu.formats import ELEMENTS

_ARRAY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, element.name): np.dtype(element.array_type)
    for element in ELEMENTS.values()
    if element.bits >= 8 and hasattr(torch, element.name)
}
_TENSOR_DTYPES = {array_dtype: tensor_dtype for tensor_dtype, array_dtype in _ARRAY_DTYPES.items()}
# Both libraries know these, so they carry the types that only one of them knows.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a view of a CPU tensor with its shape and strides; bfloat16 and FP8 become ml_dtypes types."""
    if tensor.dtype not in _ARRAY_DTYPES:
        raise TypeError(f"NumPy has no dtype for {tensor.dtype}; view the tensor as torch.uint8 to get its bytes")
    carrier = tensor.detach().resolve_neg().view(_CARRIERS[tensor.element_size()])
    return carrier.numpy().view(_ARRAY_DTYPES[tensor.dtype])


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Return a tensor on an array's memory, or on a copy if torch can't share it (read-only, reversed, unaligned)."""
    if array.dtype not in _TENSOR_DTYPES:
        raise TypeError(f"torch has no dtype for {array.dtype}; view the array as uint8 to get its bytes")
    if not (array.flags.writeable and array.flags.aligned) or any(stride < 0 for stride in array.strides):
        array = array.copy()
    carrier = array.view(_ARRAY_DTYPES[_CARRIERS[array.itemsize]])
    return torch.from_numpy(carrier).view(_TENSOR_DTYPES[array.dtype])
