"""Copying a finished array into an output tensor."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from quantemu.formats import ELEMENTS
from quantemu.layouts import pack_nibbles
from quantemu.tensor import OutputBuffer, Tensor


def storage_of(tensor: Tensor) -> Tensor:
    """Return an NZ tensor's fractals as an ND tensor, and any other tensor as it is."""
    return tensor.dense(tensor.storage_shape) if tensor.desc.holds_nz else tensor


def store(values: NDArray[Any], tensor: Tensor, name: str, inputs: Iterable[tuple[str, Tensor | None]] = ()) -> None:
    """Write the bits of `values`, in storage order, to a tensor. 4-bit codes are given one to a byte."""
    with OutputBuffer(storage_of(tensor), name, inputs) as array:
        if ELEMENTS[tensor.dtype].bits == 4:
            values = pack_nibbles(values)
        patterns = f"u{array.itemsize}"
        array.view(patterns)[...] = values.view(patterns)
