"""aclnnPermute and aclnnCast, with which C++ programs prepare their data. They are NumPy's, and emulate no kernel."""

import numpy as np

from quantemu.errors import AclnnError
from quantemu.formats import E1M2, ELEMENTS, HIF8
from quantemu.jobs import Job
from quantemu.ops.checks import check_dtype, check_format, check_shape, check_storage, check_unblocked, not_emulated
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.preparation import store
from quantemu.tensor import TensorDesc, required

_SELF, _OUT = tensor_in("self", TensorRole.VALUES, required=True), tensor_out("out", TensorRole.VALUES)


def _check_pairs(out: TensorDesc) -> None:
    if out.is_four_bit and (not out.shape or out.shape[-1] % 2):
        raise AclnnError(f"the last axis of out must be even for {out.dtype.name}, got shape {out.shape}")


def _check_permute(call: Call) -> Schedule:
    x, dims = call["self"], required(call["dims"], "dims")
    check_dtype(x, "self", ELEMENTS)
    check_unblocked(x, "self")
    if sorted(axis + x.ndim if axis < 0 else axis for axis in dims) != list(range(x.ndim)):
        raise AclnnError(f"dims must name each axis of self {x.shape} once, got {dims}")
    check_dtype(call["out"], "out", (x.dtype,))
    _check_pairs(call["out"])

    def jobs(run: Run) -> list[Job]:
        return store(run.array("self").transpose(dims), x.dtype, run.outputs["out"])

    return Schedule(jobs) if x.size else Schedule()


def _check_cast(call: Call) -> Schedule:
    x, dtype, out = call["self"], call["dtype"], call["out"]
    check_dtype(x, "self", ELEMENTS)
    if {x.dtype, dtype} & {HIF8, E1M2}:
        raise not_emulated(f"a cast from {x.dtype.name} to {dtype.name}", "NumPy has no such type")
    check_dtype(out, "out", (dtype,))
    check_shape(out, "out", x.shape)
    if x.is_nz:  # the fractals are cast as they lie
        if not out.is_nz:
            check_format(out, "out", x.format)
        check_storage(out, "out", x.storage_shape)
        call.read_as("self", x.storage)
        call.read_as("out", out.storage)
    _check_pairs(out.storage)

    def jobs(run: Run) -> list[Job]:
        values = run.array("self")
        if values.dtype.isbuiltin != 1:  # ml_dtypes casts few of its types to one another
            values = values.astype(np.float32)
        return store(values.astype(out.array_type), dtype, run.outputs["out"])

    return Schedule(jobs) if x.size else Schedule()


PERMUTE = Operator(
    "aclnnPermute",
    "Reorder the axes.",
    (_SELF, Parameter("dims", Kind.INTS), _OUT),
    _check_permute,
    lambda call: {"out": Result(call["self"].dtype, tuple(call["self"].shape[axis] for axis in call["dims"]))},
)
CAST = Operator(
    "aclnnCast",
    "Convert each value to another dtype.",
    (_SELF, Parameter("dtype", Kind.DTYPE, c_type="aclDataType"), _OUT),
    _check_cast,
    lambda call: {"out": Result(call["dtype"], call["self"].shape)},
)
