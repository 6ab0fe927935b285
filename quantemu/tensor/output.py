"""Writing to a tensor, whatever its strides."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.errors import AclnnError
from quantemu.layouts import pack_nibbles, unpack_nibbles
from quantemu.tensor.data import Tensor

_OVERLAP_EFFORT = 10**6  # the exact test is NP-hard, so it gets a budget


class OutputBuffer:
    """An `array` that a kernel fills for an ND tensor. Making one writes nothing, so make all before filling any.

    The array has the tensor's shape and a dense last axis, and is C-contiguous if `contiguous` is set. A 4-bit dtype
    comes as uint8 with the last axis, which must be even, halved. It is the tensor's own memory where that will do;
    otherwise it is a temporary that `flush` copies over, and that starts with the tensor's values if `keep` is set.

    `others` names the call's other tensors, none of which the output may overlap.
    """

    __slots__ = ("_keep", "_staged_for", "array")

    def __init__(
        self,
        tensor: Tensor,
        name: str,
        others: Iterable[tuple[str, Tensor | None]] = (),
        contiguous: bool = False,
        keep: bool = False,
    ) -> None:
        data, desc = tensor.checked_data(name), tensor.desc
        flags = data.flags
        if not flags.writeable:
            raise AclnnError(f"{name} must be writable, got a read-only buffer")
        direct = not desc.needs_copy
        if not desc.is_contiguous:
            if desc.overlaps_itself:
                raise AclnnError(f"{name} must not overlap itself, got shape {desc.shape} with strides {desc.strides}")
            direct &= desc.strides[-1] == 1 and not contiguous
        for other_name, other in others:
            if other is None or (memory := other.data) is None:
                continue
            separate = flags.owndata and memory.flags.owndata and memory is not data  # much the cheaper test
            if not separate and np.may_share_memory(data, memory):
                direct &= _apart(tensor, name, other, other_name)

        self._staged_for: Tensor | None = None
        self.array: NDArray[Any]
        if desc.is_four_bit:
            shape = (*desc.shape[:-1], desc.shape[-1] // 2)
            if direct and desc.bits == 4 and desc.size and not any(s % 2 for s in (desc.offset, *desc.strides[:-1])):
                self.array = np.ndarray(shape, np.uint8, data, desc.offset // 2, (*desc.byte_strides[:-1], 1))
                return
            self.array = np.empty(shape, np.uint8)
        elif direct:
            self.array = tensor.array(name)
            return
        else:
            self.array = np.empty(desc.shape, desc.array_type)
        self._staged_for, self._keep = tensor, keep
        if keep:
            values = tensor.array(name)
            self.array[...] = pack_nibbles(values) if desc.is_four_bit else values

    def flush(self) -> None:
        if self._staged_for is not None:
            _copy_to(self._staged_for, self.array, self._keep)


def _apart(tensor: Tensor, name: str, other: Tensor, other_name: str) -> bool:
    """Raise if the two share memory. Return False if that is too hard to tell."""
    try:
        shared = np.shares_memory(tensor.footprint(name), other.footprint(other_name), _OVERLAP_EFFORT)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return False
    if shared:
        raise AclnnError(f"{name} must not overlap {other_name}, but they share memory")
    return True


def _copy_to(tensor: Tensor, staged: NDArray[Any], keep: bool) -> None:
    data, desc = tensor.checked_data("output"), tensor.desc
    if not desc.size:
        return
    if desc.is_four_bit:
        staged = unpack_nibbles(staged)
    if desc.bits == 4:
        span = data[slice(*desc.byte_range)]
        codes = unpack_nibbles(span)
        tensor.nibbles(codes)[...] = staged
        span[...] = pack_nibbles(codes)
    elif desc.is_four_bit and keep:  # a row that wasn't written keeps even its unused high nibbles
        codes = data.view(np.uint8)
        np.copyto(codes, staged, where=(staged != codes & 0xF).any(-1, keepdims=True))
    else:
        target = data if desc.is_array else tensor.array("output")
        patterns = np.dtype(f"u{target.itemsize}")
        target.view(patterns.newbyteorder(target.dtype.byteorder))[...] = staged.view(patterns)
