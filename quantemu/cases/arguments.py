"""How an operator reads an argument's bytes: in NZ order or not, and as 4-bit values or not."""

from dataclasses import replace

from quantemu import layouts
from quantemu.cases.entries import Entry
from quantemu.cases.operators import Operator
from quantemu.cases.tensors import ND, NZ, CaseTensor, transposed_strides
from quantemu.formats import E2M1, ELEMENTS, FP32, INT4, INT32, DType
from quantemu.io.errors import InputError

_BLOCK_BITS = 256  # of one row of an NZ block


def carried_dtype(operator: Operator, name: str, dtype: DType) -> DType | None:
    """Return the 4-bit dtype that a matrix of 32-bit elements holds."""
    return {INT32: INT4, FP32: E2M1}.get(dtype) if operator.is_matmul and name in ("x1", "x2") else None


def nz_block(dtype: DType, left: DType | None = None) -> int:
    """Return C0 of a weight. FP4 beside an 8-bit `left` matrix has blocks of half the usual width."""
    halved = dtype in (E2M1, FP32) and left is not None and ELEMENTS[left].bits == 8
    return _BLOCK_BITS // ELEMENTS[dtype].bits // (2 if halved else 1)


def describe_argument(operator: Operator, name: str, entry: Entry, left: DType | None = None) -> CaseTensor:
    """Return the descriptor of an entry that has a dtype and a shape. `left` is the dtype of x1."""
    assert entry.dtype is not None
    assert entry.shape is not None
    is_weight = name in operator.inputs and operator.inputs[name].is_weight
    always_nz = is_weight and operator.takes_nz_only
    strides = transposed_strides(entry.shape, entry.dtype) if entry.transposed else entry.strides
    if strides is not None and len(strides) != len(entry.shape):
        raise InputError(f"strides must have one entry for each axis of {list(entry.shape)}, got {list(strides)}")
    label = entry.format if entry.format is not None else NZ if always_nz else ND
    tensor = CaseTensor(entry.dtype, entry.shape, strides, entry.offset or 0, label, entry.storage_shape)
    if not (always_nz or tensor.is_nz):
        return tensor
    if len(tensor.shape) < 2:
        raise InputError(f"an NZ tensor needs two axes, got the shape {list(tensor.shape)}")
    c0 = nz_block(entry.dtype, left if is_weight else None)
    if entry.storage_shape and not is_weight:  # only the matmuls ignore the storage shape that is declared
        c0 = entry.storage_shape[-1]
        if not c0 or layouts.nz_shape(tensor.stored_shape, c0) != entry.storage_shape:
            return tensor
    return replace(tensor, c0=c0, storage_shape=entry.storage_shape or layouts.nz_shape(tensor.stored_shape, c0))
