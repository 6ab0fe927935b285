"""Describing a matmul's matrices to the kernels where they lie, with no copy."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from quantemu.formats import DType
from quantemu.jobs import Operand
from quantemu.layouts import CARRIED, NZ_ROWS, Shape, contiguous_strides, nz_shape, swapped
from quantemu.tensor import Tensor, TensorDesc, describe

_KEPT_STARTS = 1024  # layouts live in caches, so they keep no longer a table than a stack of experts needs


class MatrixLayout:
    """Where a tensor's codes lie, worked out from its TensorDesc alone.

    `dtype` is that of the codes, which a 32-bit tensor carries eight to an element. `batch` is the shape that the
    tensor's own batch axes broadcast to. `k_axis`, -1 or -2, is the axis of the view that runs along k. `is_swapped`
    says that the view is the transpose of the stored matrix, whose last axis is the one that is packed and that NZ cuts
    up. `c0`, in codes, is 0 for ND.
    """

    def __init__(
        self, desc: TensorDesc, dtype: DType, batch: Shape, k_axis: int, is_swapped: bool = False, c0: int = 0
    ) -> None:
        codes = CARRIED if desc.bits == 32 else 1
        shape, strides = desc.shape, desc.live_strides
        self.desc = desc  # as it is read, for `Call.read_as`
        block = block_stride = 0
        if c0 and not desc.nz_pending:
            *_, rows, columns = swapped(shape) if is_swapped else shape
            fractals = nz_shape((rows, columns * codes), c0)
            outer, inner, block, block_stride = c0, 1, c0, fractals[1] * NZ_ROWS * c0
            batch_strides = contiguous_strides((*shape[:-2], prod(fractals)))[:-1]
            if not desc.is_nz:  # read as NZ without the label, so its view says nothing of the bytes it takes
                self.desc = describe(desc.dtype, (prod(shape[:-2]) * prod(fractals) // codes,), None, desc.offset)
        else:
            if codes == 1:  # either axis may be called inner, and kernels are fastest when it is the dense one
                is_swapped = strides[-1] != 1 and (strides[-2] == 1 or abs(strides[-2]) < abs(strides[-1]))
            *_, outer, inner = swapped(strides) if is_swapped else strides
            batch_strides = tuple(stride * codes for stride in strides[:-2])
            if codes > 1:
                if inner != 1:
                    block, block_stride = codes, inner * codes
                outer, inner = outer * codes, 1

        self._dtype, self._bits = dtype, desc.bits // codes
        self._axes = ((k_axis == -1) != is_swapped, outer, inner, block, block_stride)
        self._origin = desc.offset * codes
        self._batch = batch
        self._batch_strides = tuple(s if n > 1 else 0 for n, s in zip(shape[:-2], batch_strides, strict=True))
        self._starts: NDArray[np.int64] | None = None

    def _find_starts(self) -> NDArray[np.int64]:
        starts = np.full(self._batch, self._origin, np.int64)
        for depth, stride in enumerate(reversed(self._batch_strides)):
            starts += np.arange(self._batch[-1 - depth]).reshape(-1, *[1] * depth) * stride
        starts = starts.reshape(-1)
        if starts.size <= _KEPT_STARTS:
            self._starts = starts = starts.copy()
            starts.flags.writeable = False
        return starts

    def operand(self, tensor: Tensor, name: str) -> Operand:
        """Return the kernel's view of the tensor's data, once that is known to be large enough."""
        data = tensor.bytes(name)
        starts = self._starts if self._starts is not None else self._find_starts()
        return Operand(data, self._dtype, self._bits, starts, *self._axes)
