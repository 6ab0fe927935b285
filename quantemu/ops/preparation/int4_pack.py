"""aclnnConvertWeightToINT4Pack: 4-bit values held one to a 32-bit element are packed."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, FP32, INT4, INT32, DType, Format, code_values
from quantemu.jobs import Bytes, ConvertJob, Job, Quantize, Rounding
from quantemu.layouts import CARRIED, nd_to_nz, nz_shape, pack_nibbles, unpack_nibbles
from quantemu.ops import examples
from quantemu.ops.checks import (
    check_choice,
    check_contiguous,
    check_dtype,
    check_format,
    check_multiple,
    check_not_empty,
    check_rank,
    check_shape,
    check_storage,
)
from quantemu.ops.operator import Call, Mode, Operator, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.preparation import store
from quantemu.ops.quantizers.codes import code_rows, extremes_job
from quantemu.tensor import TensorDesc, describe

# For each weight dtype, the packed dtypes, and the codes that a row of their NZ fractals may hold.
PACKINGS: dict[Chip, dict[DType, dict[DType, tuple[int, ...]]]] = {
    ASCEND_910B: {INT32: {INT4: (64,), INT32: (64,)}},
    ASCEND_950: {INT32: {INT4: (16, 32), INT32: (16,)}, FP32: {E2M1: (16, 32), FP32: (16,)}},
}

_NAME = "weightInt4Pack"
_IGNORED_BITS = 22  # of a float32, which leaves one fraction bit


@cache
def _fp4_codes() -> Bytes:
    """Return the E2M1 code for each value of a float32's top ten bits; 0 where none has exactly that value."""
    table = np.zeros(2 ** (32 - _IGNORED_BITS), np.uint8)
    table[code_values(E2M1).view(np.uint32) >> _IGNORED_BITS] = np.arange(16)
    return table


def pack_exactly(values: NDArray[Any], dtype: DType) -> Bytes | None:
    """Return floats or int32 as packed codes of a 4-bit dtype, or None unless it has every one of the values."""
    x, known = values.reshape(1, -1, values.shape[-1]), code_values(dtype)

    def rounded(rounding: Rounding) -> Bytes:
        packed = np.empty((*values.shape[:-1], values.shape[-1] // 2), np.uint8)
        _kernels.run_job(ConvertJob(x, (), Quantize(dtype, rounding), code_rows(packed, 1, x.shape[1])))
        return packed

    _kernels.run_job(extremes := extremes_job(x, (), (x.shape[1], x.shape[2])))
    if not known.min() <= extremes.out.min() <= extremes.out.max() <= known.max():
        return None
    if dtype is INT4 and x.dtype == np.int32:
        return rounded(Rounding.NEAREST_EVEN)
    below = rounded(Rounding.DOWN)
    return below if np.array_equal(below, rounded(Rounding.UP)) else None


def _codes(weight: NDArray[Any]) -> Bytes:
    if weight.dtype == np.int32:
        return weight.astype(np.uint8)
    if (packed := pack_exactly(weight, E2M1)) is not None:  # the usual case, for which the table is slow
        return unpack_nibbles(packed)
    return _fp4_codes().take(weight.view(np.uint32) >> _IGNORED_BITS)


def _results(call: Call) -> dict[str, Result]:
    weight, dtype = call["weight"], call.dtype(_NAME)
    if dtype is not weight.dtype:
        return {_NAME: Result(dtype, weight.shape)}
    return {_NAME: Result(dtype, (*weight.shape[:-1], weight.shape[-1] // CARRIED), INT4 if dtype is INT32 else E2M1)}


def _check(call: Call) -> Schedule:
    weight, packed, on_chip = call["weight"], call[_NAME], f"on {call.chip}"
    check_dtype(weight, "weight", PACKINGS[call.chip], on_chip)
    check_format(weight, "weight", Format.ACL_FORMAT_ND)
    check_rank(weight, "weight", 2, 3)
    check_not_empty(weight, "weight")
    check_contiguous(weight, "weight")
    packings, result = PACKINGS[call.chip][weight.dtype], _results(call)[_NAME]
    if not isinstance(packed, TensorDesc):
        packed = describe(result.dtype, result.shape)
    check_dtype(packed, _NAME, packings, f"for an {weight.dtype.name} weight")
    check_format(packed, _NAME, Format.ACL_FORMAT_ND, Format.ACL_FORMAT_FRACTAL_NZ)
    carried = CARRIED if result.carries else 1
    check_multiple(weight.shape[-1], "the last axis of weight", max(carried, 2), f"for an {packed.dtype.name} {_NAME}")
    check_shape(packed, _NAME, result.shape)
    if not (packed.is_array or packed.is_contiguous):  # a transposed NzWeight won't do either
        raise AclnnError(f"{_NAME} must be contiguous, got shape {packed.shape} with strides {packed.strides}")
    last = packed.storage_shape[-1] if packed.storage_shape else 0
    if packed.is_nz:
        lasts = [width // carried for width in packings[packed.dtype]]
        check_choice(last, f"the last storage axis of {_NAME}", lasts, f"for {packed.dtype.name} {on_chip}")
        check_storage(packed, _NAME, nz_shape(packed.shape, last))
    call.read_as(_NAME, packed.storage)

    def jobs(run: Run) -> list[Job]:
        codes = _codes(run.array("weight"))
        if packed.holds_nz:
            codes = nd_to_nz(codes, last * carried)
        return store(pack_nibbles(codes).view(np.uint32) if carried > 1 else codes, packed.dtype, run.outputs[_NAME])

    return Schedule(jobs)


def _example(request: examples.Request) -> dict[str, Any]:
    weight = examples.weights(request, (request.size("k", 256), request.size("n", 64)))
    codes, _ = examples.quantize(weight, INT4, (len(weight), 1))
    values = ((codes << 4).view("i1") >> 4).astype("i4")
    return {"weight": examples.Sample(values, INT32), _NAME: request.dtype(_NAME, (INT32, INT4))}


INT4_PACK = Operator(
    "aclnnConvertWeightToINT4Pack",
    "Pack 4-bit values that are held one to a 32-bit element, as ND or FRACTAL_NZ.",
    (tensor_in("weight", TensorRole.VALUES, required=True), tensor_out(_NAME, TensorRole.VALUES)),
    _check,
    _results,
    modes=(Mode("int4-pack", "Pack a 4-bit weight", choices=("k", "n")),),
    example=_example,
)
OPERATORS = (INT4_PACK,)
