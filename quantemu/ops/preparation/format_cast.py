"""aclnnNpuFormatCast, which copies between ND and FRACTAL_NZ, and the call that sizes its destination."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E8M0, FP16, FP32, HIF8, INT8, INT32, UINT8, DType, Format
from quantemu.jobs import Bytes, Job
from quantemu.layouts import (
    NZ_FORMATS,
    NZ_ROWS,
    Shape,
    ceil_div,
    contiguous_strides,
    nd_to_nz,
    nz_block_width,
    nz_shape,
    nz_to_nd,
    swapped,
)
from quantemu.ops import examples
from quantemu.ops.checks import (
    check_choice,
    check_contiguous,
    check_dtype,
    check_multiple,
    check_rank,
    check_shape,
    check_storage,
)
from quantemu.ops.operator import Call, Mode, Operator, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.preparation import store
from quantemu.tensor import TensorDesc, describe, required

_ND, _NZ = Format.ACL_FORMAT_ND, Format.ACL_FORMAT_FRACTAL_NZ
_C0_16, _C0_32 = Format.ACL_FORMAT_FRACTAL_NZ_C0_16, Format.ACL_FORMAT_FRACTAL_NZ_C0_32
_PLAIN = (_ND, Format.ACL_FORMAT_NCL, Format.ACL_FORMAT_NCHW, Format.ACL_FORMAT_NCDHW)


class Fractal(NamedTuple):
    """One NZ form of a dtype."""

    c0: int
    format: Format = _NZ
    ranks: tuple[int, int] = (2, 6)


_A2_DTYPES = (INT8, UINT8, FP16, BF16, FP32, INT32, DType.ACL_UINT32)
_FOR_BYTES, _FOR_HALVES = Fractal(32, _C0_32, (2, 3)), Fractal(16, _C0_16, (2, 3))

# By chip, source dtype and additionalDtype, which is that of the activations that the weight will meet.
FRACTALS: dict[Chip, dict[DType, dict[DType, Fractal]]] = {
    ASCEND_910B: {source: {other: Fractal(nz_block_width(other)) for other in _A2_DTYPES} for source in _A2_DTYPES},
    ASCEND_950: {
        **{source: {source: Fractal(nz_block_width(source))} for source in (INT8, UINT8, E4M3, HIF8, FP16, BF16, E1M2)},
        E2M1: {E2M1: Fractal(nz_block_width(E2M1)), E4M3: _FOR_BYTES},
        INT32: {INT8: _FOR_BYTES, FP16: _FOR_HALVES, BF16: _FOR_HALVES},
        FP32: {FP32: Fractal(nz_block_width(FP32)), E4M3: _FOR_BYTES, FP16: _FOR_HALVES, BF16: _FOR_HALVES},
        E8M0: {E8M0: Fractal(2, ranks=(3, 4))},
    },
}


def _storage_shape(dtype: DType, shape: Shape, c0: int) -> Shape:
    if dtype is not E8M0:
        return nz_shape(shape, c0)
    *batch, k, n, _ = shape
    return (*batch, ceil_div(n, NZ_ROWS), k, NZ_ROWS, 2)


def _scales_to_nz(scales: NDArray[Any]) -> Bytes:
    *outer, n, _ = scales.shape
    padded = np.zeros((*outer, ceil_div(n, NZ_ROWS) * NZ_ROWS, 2), np.uint8)
    padded[..., :n, :] = scales.view(np.uint8)
    return padded.reshape(*outer, -1, NZ_ROWS, 2).swapaxes(-3, -4)


def _scales_to_nd(storage: NDArray[Any], n: int) -> Bytes:
    strips = storage.view(np.uint8).swapaxes(-3, -4)
    return strips.reshape(*strips.shape[:-3], -1, 2)[..., :n, :]


def _unknown_pair(source: Format, destination: Format | int, status: Status) -> AclnnError:
    return AclnnError(
        "the formats must be ND to FRACTAL_NZ, or FRACTAL_NZ to ND, got srcTensor in "
        f"{source.name} and the destination format {getattr(destination, 'name', destination)}",
        status,
    )


def _check_view(source: TensorDesc, ranks: tuple[int, int]) -> None:
    check_rank(source, "srcTensor", *ranks)
    if source.dtype is E8M0 and source.shape[-1] != 2:
        raise AclnnError(f"an E8M0 srcTensor must have shape (K, n, 2) or (b, K, n, 2), got {source.shape}")


def _check_for_nz(chip: Chip, source: TensorDesc, fractal: Fractal) -> None:
    _check_view(source, fractal.ranks)
    if chip is ASCEND_950 and source.dtype in (FP16, BF16, FP32) and fractal.format is _NZ and source.shape[-2] == 1:
        raise AclnnError(f"an unquantized srcTensor must have more than one row on {chip}, got shape {source.shape}")


def cast_destination(chip: Chip, source: TensorDesc, dst_format: int, additional: DType | None) -> tuple[Shape, Format]:
    """Return the storage shape and label of a cast's destination. An `additional` of None means the source's dtype."""
    to_nd = source.format in NZ_FORMATS and dst_format == _ND
    if not to_nd and not (source.format in _PLAIN and dst_format == _NZ):
        raise _unknown_pair(source.format, dst_format, Status.ACLNN_ERR_RUNTIME_ERROR)
    if chip is ASCEND_910B and not source.size:
        raise AclnnError(
            f"srcTensor must not be empty on {chip}, got shape {source.shape}", Status.ACLNN_ERR_RUNTIME_ERROR
        )
    if to_nd:
        return source.shape, _ND
    check_dtype(source, "srcTensor", FRACTALS[chip], f"on {chip}")
    fractals = FRACTALS[chip][source.dtype]
    when = f"for an {source.dtype.name} srcTensor on {chip}"
    fractal = fractals[
        check_choice(source.dtype if additional is None else additional, "additionalDtype", fractals, when)
    ]
    _check_for_nz(chip, source, fractal)
    return _storage_shape(source.dtype, source.shape, fractal.c0), fractal.format


def _fractal_of(chip: Chip, destination: TensorDesc, c0: int) -> Fractal:
    fractals = {(fractal.format, fractal.c0): fractal for fractal in FRACTALS[chip][destination.dtype].values()}
    if (destination.format, c0) not in fractals:
        choices = " or ".join(f"{label.name} with {width}" for label, width in fractals)
        raise AclnnError(
            f"the format and last storage axis of an {destination.dtype.name} dstTensor on {chip} must be "
            f"{choices}, got {destination.format.name} with storage shape {destination.storage_shape}"
        )
    return fractals[destination.format, c0]


def _precheck(call: Call) -> None:
    for name in ("srcTensor", "dstTensor"):  # this operator has a status of its own for a null
        required(call[name], name, Status.ACLNN_ERR_INNER_NULLPTR)


def _check(call: Call) -> Schedule:
    chip, source, destination = call.chip, call["srcTensor"], call["dstTensor"]
    if not isinstance(destination, TensorDesc):
        destination = describe(call.dtype("dstTensor", source.dtype), source.shape)
    nd, nz, nz_name = (source, destination, "dstTensor") if destination.is_nz else (destination, source, "srcTensor")
    if nd.format not in _PLAIN or not nz.is_nz:
        in_scope = {source.format, destination.format} <= {*_PLAIN, *NZ_FORMATS}
        status = Status.ACLNN_ERR_PARAM_INVALID if in_scope else Status.ACLNN_ERR_RUNTIME_ERROR
        raise _unknown_pair(source.format, destination.format, status)
    check_dtype(source, "srcTensor", FRACTALS[chip], f"on {chip}")
    check_dtype(destination, "dstTensor", (source.dtype,), "like that of srcTensor")
    check_shape(destination, "dstTensor", source.shape, "that of srcTensor")
    check_contiguous(source, "srcTensor")
    check_contiguous(destination, "dstTensor")

    c0, is_scale = nz.storage_shape[-1] if nz.storage_shape else 0, source.dtype is E8M0
    if destination.is_nz:
        _check_for_nz(chip, source, _fractal_of(chip, destination, c0))
    else:
        _check_view(source, (3, 4) if is_scale else (2, 6))
        check_multiple(source.shape[-1], "the last axis of an FP4 dstTensor", 2 if source.is_four_bit else 1)
    # Only an NzWeight gets this far with other strides, and its fractals then tile the transposed matrices.
    transposed = nz.from_numpy and nz.holds_nz and nz.strides != contiguous_strides(nz.shape)
    stored_shape = swapped(nz.shape) if transposed else nz.shape
    check_storage(nz, nz_name, _storage_shape(nz.dtype, stored_shape, max(c0, 1)))
    call.read_as("srcTensor", source.storage)
    call.read_as("dstTensor", destination.storage)

    def jobs(run: Run) -> list[Job]:
        values = run.array("srcTensor")
        if source.holds_nz:
            values = _scales_to_nd(values, source.shape[-2]) if is_scale else nz_to_nd(values, *stored_shape[-2:])
        if transposed:
            values = values.swapaxes(-1, -2)
        if destination.holds_nz:
            values = _scales_to_nz(values) if is_scale else nd_to_nz(values, c0)
        return store(values, source.dtype, run.outputs["dstTensor"])

    return Schedule(jobs) if source.size else Schedule()


def _example(request: examples.Request) -> dict[str, Any]:
    dtype = request.dtype("srcTensor", (INT8, FP16, BF16, E4M3, HIF8))
    weight = examples.weights(request, (request.size("k", 256), request.size("n", 64)))
    codes = (
        examples.nearest(weight, dtype)
        if dtype in (FP16, BF16)
        else examples.quantize(weight, dtype, (len(weight), 1))[0]
    )
    return {
        "srcTensor": examples.Sample(codes, dtype),
        "dstTensor": examples.Sample(codes, dtype, c0=nz_block_width(dtype)),
    }


FORMAT_CAST = Operator(
    "aclnnNpuFormatCast",
    "Copy from ND to FRACTAL_NZ, or back.",
    (tensor_in("srcTensor", TensorRole.VALUES, required=True), tensor_out("dstTensor", TensorRole.VALUES)),
    _check,
    lambda call: {"dstTensor": Result(call["srcTensor"].dtype, call["srcTensor"].shape)},
    modes=(Mode("format-cast", "Convert a weight to FRACTAL_NZ", choices=("k", "n")),),
    example=_example,
    precheck=_precheck,
)
OPERATORS = (FORMAT_CAST,)
