"""Quantizing with given scales: aclnnAscendQuantV3 multiplies by them and aclnnQuantize divides."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E4M3, E5M2, FP16, FP32, HIF8, INT4, INT8, INT32, UINT8, DType
from quantemu.jobs import ConvertJob, Floats, Job, Op, Quantize, Role, Rounding, Step
from quantemu.layouts import Shape
from quantemu.ops import examples
from quantemu.ops.checks import (
    Described,
    as_axis,
    check_choice,
    check_dtype,
    check_nd,
    check_rank,
    check_unblocked,
    not_emulated,
)
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Array, Result, Run, Schedule
from quantemu.ops.quantizers.codes import (
    FLOAT8_CODES,
    FLOAT_INPUTS,
    INTEGER_CODES,
    X,
    code_rows,
    codes_result,
    element_dtype,
    nearest,
)
from quantemu.tensor import describe

MULTIPLYING_OUTPUTS = {ASCEND_910B: INTEGER_CODES, ASCEND_950: INTEGER_CODES + FLOAT8_CODES}
DIVIDING_OUTPUTS = {ASCEND_910B: (INT8, UINT8, INT32), ASCEND_950: (INT8, UINT8, INT32, *FLOAT8_CODES)}
ZERO_POINTS = {ASCEND_910B: (INT8, UINT8, INT32, BF16), ASCEND_950: (INT8, UINT8, INT32, BF16, FP32)}

_INTEGER_MODES: dict[str, Rounding | None] = {
    "round": Rounding.NEAREST_EVEN,
    "floor": Rounding.DOWN,
    "ceil": Rounding.UP,
    "trunc": Rounding.TOWARD_ZERO,
}
# None marks a mode that the chip has, but whose arithmetic the manual doesn't give.
ROUND_MODES: dict[DType, dict[str, Rounding | None]] = {
    INT8: _INTEGER_MODES,
    INT4: _INTEGER_MODES,
    E5M2: {"round": Rounding.NEAREST_EVEN},
    E4M3: {"round": Rounding.NEAREST_EVEN},
    HIF8: {"round": Rounding.NEAREST_AWAY, "hybrid": None},
}


def check_along_axis(vector: Described, name: str, x: Described, x_name: str, axis: int) -> None:
    """Require one value, or one for each index along `axis`: as a vector, or with 1 on every other axis of x."""
    check_rank(vector, name, 0, 8)
    check_unblocked(vector, name)
    length = x.shape[axis]
    aligned = (1,) * axis + (length,) + (1,) * (x.ndim - 1 - axis)
    if vector.size != 1 and vector.shape not in ((length,), aligned):
        raise AclnnError(
            f"{name} must hold one value, or one for each index along axis {axis} of {x_name} {x.shape}, "
            f"got shape {vector.shape}"
        )


def _check_inputs(call: Call, scale: str, offset: str, axis: int) -> int:
    """Check x and the shapes of the two vectors with these keys, and return the axis counted from the first."""
    x, scales, offsets = call["x"], call[scale], call[offset]
    check_nd(x, "x", FLOAT_INPUTS, 1, 8)
    axis = as_axis(axis, x, "x")
    check_dtype(scales, scale, FLOAT_INPUTS)
    check_along_axis(scales, scale, x, "x", axis)
    if offsets is not None:
        if offsets.size != scales.size:
            raise AclnnError(f"{offset} must have as many values as {scale} {scales.shape}, got shape {offsets.shape}")
        check_along_axis(offsets, offset, x, "x", axis)
    return axis


def axis_grid(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    """Return a job's three axes for an x of `shape`, and those of a vector that runs along `axis`."""
    if axis == len(shape) - 1:
        return (1, -1, shape[axis]), (1, 1, -1)
    return (prod(shape[:axis]), shape[axis], -1), (1, -1, 1)


def _schedule(
    call: Call, axis: int, scale: str, offset: str, scaling: Callable[[Floats], tuple[Step, ...]], store: Quantize
) -> Schedule:
    """`scaling` gives the steps that apply the scale."""
    shape = call["x"].shape
    grid, along = axis_grid(shape, len(shape) - 1 if call[scale].size == 1 else axis)

    def jobs(run: Run) -> list[Job]:
        x, steps, (out,) = run.array("x").reshape(grid), scaling(run.floats(scale).reshape(along)), run.outputs.values()
        if offset in run.inputs:
            steps += (Step(offset, Op.ADD, run.floats(offset).reshape(along), role=Role.OFFSET),)
        return [
            ConvertJob(x, steps, store, out.reshape(x.shape) if store.dtype is INT32 else code_rows(out, *x.shape[:2]))
        ]

    return Schedule(jobs, static=True) if call["x"].size else Schedule()


def _check_multiplying(call: Call) -> Schedule:
    x, mode = call["x"], call["roundMode"]
    if x.is_nz and x.dtype is FP32 and call["dstType"] is INT32 and call.chip is ASCEND_910B:
        raise not_emulated("an x in FRACTAL_NZ", "quantize it as ND, then cast the result")
    axis = _check_inputs(call, "scale", "offset", call["axis"])
    if x.dtype is not FP32:
        check_dtype(call["scale"], "scale", (x.dtype,), f"for an {x.dtype.name} x")
    if axis < x.ndim - 2:
        raise AclnnError(f"axis must be one of the last two of x {x.shape}, got {call['axis']}")
    check_nd(call["offset"], "offset", (call["scale"].dtype,), when="like that of scale")
    dtype = element_dtype(check_choice(call["dstType"], "dstType", MULTIPLYING_OUTPUTS[call.chip], f"on {call.chip}"))
    rounding = ROUND_MODES[dtype][
        check_choice(mode, "roundMode", ROUND_MODES[dtype], f"for dstType {call['dstType'].name}")
    ]

    def scaling(scale: Floats) -> tuple[Step, ...]:
        if rounding is None:
            raise AclnnError(
                f"roundMode {mode!r} is legal on the chip but is not emulated, because the manual doesn't give "
                "its arithmetic; use 'round'",
                Status.ACLNN_ERR_INNER_FIND_KERNEL_ERROR,
            )
        if call["sqrtMode"] and call.chip is ASCEND_950:
            return (Step("scale squared", Op.MULTIPLY, scale * scale, role=Role.QUANT_SCALE),)
        return (Step("scale", Op.MULTIPLY, scale, role=Role.QUANT_SCALE),) * (2 if call["sqrtMode"] else 1)

    return _schedule(call, axis, "scale", "offset", scaling, Quantize(dtype, rounding or Rounding.NEAREST_AWAY))


def _check_as_vendor_code(call: Call) -> None:
    """aclnnQuantize's code has other rules than its manual. What breaks only the code's runs, with a warning."""
    given = {name: call[name] for name in ("x", "scales", "zeroPoints") if call[name] is not None}
    x, *vectors = given.values()
    broken = [
        f"{name} must have rank 1, got shape {v.shape}" for name, v in given.items() if name != "x" and v.ndim != 1
    ]
    if any(v.dtype is BF16 for v in vectors) and any(tensor.dtype is not BF16 for tensor in given.values()):
        seen = ", ".join(f"{name} of {tensor.dtype.name}" for name, tensor in given.items())
        broken.append(f"x, scales and zeroPoints must all be ACL_BF16 if scales or zeroPoints is, got {seen}")
    if broken and not (x.dtype in (FP32, given["scales"].dtype) and -x.ndim <= call["axis"] < x.ndim):
        raise AclnnError(broken[-1])
    if broken:
        call.warnings.append(f"this call won't deploy: in the vendor's code, {', and '.join(broken)}")


def _check_dividing(call: Call) -> Schedule:
    x, axis, on_chip = call["x"], call["axis"], f"on {call.chip}"
    if call["scales"].size == 1 and not -x.ndim <= axis < x.ndim:  # one scale needs no axis
        axis = -1
    axis = _check_inputs(call, "scales", "zeroPoints", axis)
    check_nd(call["zeroPoints"], "zeroPoints", ZERO_POINTS[call.chip], when=on_chip)
    _check_as_vendor_code(call)
    store = nearest(check_choice(call["dtype"], "dtype", DIVIDING_OUTPUTS[call.chip], on_chip))

    def scaling(scale: Floats) -> tuple[Step, ...]:
        return (Step("scales", Op.DIVIDE, scale, role=Role.QUANT_SCALE),)

    return _schedule(call, axis, "scales", "zeroPoints", scaling, store)


_AXIS = Parameter("axis", Kind.INT, -1, c_type="int32_t")
_CHOICES = (*examples.ROW_CHOICES, "per_tensor")


def _example_parts(request: examples.Request, dtype: DType) -> tuple[examples.Sample, Floats, Array]:
    """Return x, the steps that bring it to the range of `dtype`, and small offsets."""
    x = examples.activations(request)
    sample = examples.sample(x, request.dtype("x", (BF16, FP16, FP32)))
    axis = as_axis(request.attributes.get("axis", -1), describe(sample.dtype, x.shape), "x")
    others = tuple(other for other in range(x.ndim) if request.per_tensor or other != axis)
    largest = np.maximum(x.max(axis=others), -x.min(axis=others)).reshape(-1)
    offsets = request.random.integers(-2, 3, len(largest)) * (dtype not in FLOAT8_CODES) + 128 * (dtype is UINT8)
    return sample, largest / examples.peak(INT8 if dtype in (INT32, UINT8) else dtype), offsets


def _multiplying_example(request: examples.Request) -> dict[str, Any]:
    dtype = request.any_dtype("y", INT8)
    x, steps, offsets = _example_parts(request, element_dtype(dtype))
    scale = examples.sample(1 / np.sqrt(steps) if request.attributes.get("sqrtMode") else 1 / steps, x.dtype)
    call = {"x": x, "scale": scale, "y": dtype}
    offset = request.dtype("offset", (x.dtype, None))
    return call if offset is None else call | {"offset": examples.sample(offsets, offset)}


def _dividing_example(request: examples.Request) -> dict[str, Any]:
    dtype = request.any_dtype("out", INT8)
    x, steps, offsets = _example_parts(request, dtype)
    zero_point = request.dtype("zeroPoints", (INT32, INT8, UINT8, BF16, FP32, None))
    scale = request.dtype("scales", (BF16 if zero_point is BF16 else FP32, *FLOAT_INPUTS))
    call = {"x": x, "scales": examples.sample(steps, scale), "out": dtype}
    return call if zero_point is None else call | {"zeroPoints": examples.sample(offsets, zero_point)}


ASCEND_QUANT = Operator(
    "aclnnAscendQuantV3",
    "y = cast(x * scale + offset). sqrtMode applies the scale twice.",
    (
        X,
        tensor_in("scale", TensorRole.SCALE, required=True),
        tensor_in("offset", TensorRole.OFFSET),
        Parameter("sqrtMode", Kind.BOOL, False),
        Parameter("roundMode", Kind.TEXT, "round"),
        Parameter("dstType", Kind.DTYPE, c_type="int32_t"),
        _AXIS,
        tensor_out("y", TensorRole.VALUES),
    ),
    _check_multiplying,
    lambda call: {"y": codes_result(call["dstType"], call["x"].shape)},
    modes=(Mode("ascend-quant", "Quantize by multiplying by a scale", choices=_CHOICES),),
    example=_multiplying_example,
    const_outputs=True,
)
QUANTIZE = Operator(
    "aclnnQuantize",
    "out = cast(x / scales + zeroPoints). INT32 is a true 32-bit integer here.",
    (
        X,
        tensor_in("scales", TensorRole.SCALE, required=True),
        tensor_in("zeroPoints", TensorRole.OFFSET),
        Parameter("dtype", Kind.DTYPE, c_type="aclDataType"),
        _AXIS,
        tensor_out("out", TensorRole.VALUES),
    ),
    _check_dividing,
    lambda call: {"out": Result(call["dtype"], call["x"].shape)},
    modes=(Mode("quantize", "Quantize by dividing by a scale", choices=_CHOICES),),
    example=_dividing_example,
)
OPERATORS = (
    ASCEND_QUANT,
    ASCEND_QUANT.version(
        "aclnnAscendQuant", "Quantize as V3 does, along the last axis.", without=["axis"], chips=(ASCEND_910B,)
    ),
    QUANTIZE,
)
