"""The declaration, and phase 1 from descriptors to jobs."""

from dataclasses import replace
from math import prod

from quantemu import _kernels
from quantemu.chips import ASCEND_910B
from quantemu.formats import FP16, FP32
from quantemu.jobs import Job, MatmulJob
from quantemu.layouts import Shape
from quantemu.ops.operands import MatrixLayout
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quant_matmul.examples import example
from quantemu.ops.quant_matmul.matrices import Matrix, batch_shape, matrices, reads_nz, tensors
from quantemu.ops.quant_matmul.mode_choice import check_v5_format, choose_mode, has_work
from quantemu.ops.quant_matmul.modes import INNER_LIMIT, MODES, V3, V4, V5, WEIGHT_NZ, MatmulMode, Scaling
from quantemu.ops.quant_matmul.problem import Inputs, Problem
from quantemu.ops.quant_matmul.scales import check_side_inputs
from quantemu.ops.quant_matmul.shapes import (
    check_labels,
    check_matrices,
    check_nz_weight,
    check_ranks,
    fractal_width,
    group_choices,
    orient,
)
from quantemu.tensor import TensorDesc, describe

_LARGEST_MATRIX = 2**56  # elements; beyond any machine, and below it no size in a kernel can overflow


def _reads_first_scale_only(call: Call, mode: MatmulMode) -> bool:
    return mode.scaling is Scaling.CHANNEL and len(call["x2Scale"].shape) == 2


def _warnings(call: Call, mode: MatmulMode, x1: Matrix, x2: Matrix) -> list[str]:
    if call.chip is not ASCEND_910B:
        return []
    refused = []
    if mode.scaling is Scaling.CHANNEL and call["x1Scale"] and len(call["x1Scale"].shape) == 2:
        refused.append(f"an x1Scale of shape {call['x1Scale'].shape} rather than (m,)")
    if mode.name == "int8-bf16" and call["groupSize"] and call["x2Scale"].dtype is FP32:
        refused.append(f"groupSize {call['groupSize']} rather than 0 beside a float32 x2Scale")
    if mode.scaling is Scaling.BLOCK:
        conditions = {
            "a float16 out": call["out"].dtype is FP16,
            "a call without a bias": not call["bias"],
            "an x2 that is not transposed": not (x2.transposed or x2.either_way),
        }
        refused += [f"{what} in mode {mode.name}" for what, holds in conditions.items() if holds]
    messages = []
    if refused:
        messages.append(
            f"this call won't deploy: the manual allows it, but the vendor's code for {call.chip} refuses "
            + ", and ".join(refused)
        )
    for matrix in (x1, x2):  # only per-token INT8 gets this far with such an axis
        if mode.limits_inner_axis and min(matrix.inner_lengths) > INNER_LIMIT:
            messages.append(
                f"this call needs CANN 9.1 or later on {call.chip}: earlier releases limit the last stored axis of "
                f"{matrix.name} to {INNER_LIMIT}, and it is {matrix.stored[1]}"
            )
    if _reads_first_scale_only(call, mode):
        messages.append(
            f"{call.called('x2Scale')} of shape {call['x2Scale'].shape} is a per-tensor scale on {call.chip}: "
            "its first element serves every column. Pass shape (n,) for a scale per channel"
        )
    return messages


def _layout(matrix: Matrix, batch: Shape, c0: int = 0) -> MatrixLayout:
    k_axis = -1 if (matrix.name == "x1") != matrix.flag else -2
    return MatrixLayout(matrix.desc, matrix.dtype, batch, k_axis, matrix.is_swapped, c0)


def _results(call: Call) -> dict[str, Result]:
    if isinstance(call["out"], TensorDesc):
        return {"out": Result(call["out"].dtype, call["out"].shape)}
    x1, x2 = matrices(call)
    return {"out": Result(call.dtype("out"), (*batch_shape(x1, x2), x1.lines, x2.lines))}


def _check(call: Call) -> Schedule:
    if not isinstance(call["out"], TensorDesc):
        call["out"] = describe(*_results(call)["out"][:2])
    call.read_as("out", call["out"])
    if not has_work(call):
        return Schedule()
    check_ranks(call)
    check_labels(call)
    x1, x2 = matrices(call)
    mode = choose_mode(call, x1, x2)
    x1, x2 = orient(call, mode, x1, x2)
    batch = check_matrices(call, mode, x1, x2)
    if reads_nz(call):
        check_nz_weight(call, x1, x2)
    swaps = check_side_inputs(call, mode, x1, x2, batch, group_choices(call, mode, x1, x2))
    call.warnings += _warnings(call, mode, x1, x2)

    count, m, n, k = prod(batch), x1.lines, x2.lines, x1.k
    a, b = _layout(x1, batch), _layout(x2, batch, fractal_width(x1, x2) if reads_nz(call) else 0)
    call.read_as("x2", b.desc)
    call.layouts.update(dict.fromkeys(mode.unread))
    first_only = _reads_first_scale_only(call, mode)
    problem = Problem(
        call.target, batch, count, m, n, k, x1.dtype, a, b, call.dtype("out"), tensors(call), swaps, first_only
    )
    feasible = max(count * m, n) * k < _LARGEST_MATRIX

    def jobs(run: Run) -> list[Job]:
        if not feasible:
            raise MemoryError(f"m = {m}, n = {n} and k = {k} are too large")
        left, right = a.operand(run.inputs["x1"], "x1"), b.operand(run.inputs["x2"], "x2")
        total, steps, store = mode.recipe(problem, Inputs(problem, run))
        return [MatmulJob(left, right, m, n, k, total, steps, store, run.outputs["out"].reshape(count, m, n))]

    static = None in mode.y_offset  # where A8W4 needs a yOffset, it looks at the values
    workspace_size = _kernels.workspace_size(x1.dtype, count * m, k) if feasible else 0
    return Schedule(jobs, workspace_size, mode.name, contiguous=len(batch) > 1, static=static)


QUANT_MATMUL = Operator(
    V5,
    "Multiply x1 (..., m, k) by x2 (..., k, n) into out. The dtypes and the scales' ranks select the mode.",
    (
        tensor_in("x1", TensorRole.ACTIVATIONS, required=True),
        tensor_in("x2", TensorRole.WEIGHT, required=True, transposed_by="transposeX2"),
        tensor_in("x1Scale", TensorRole.TOKEN_SCALE),
        tensor_in("x2Scale", TensorRole.WEIGHT_SCALE, required=True),
        tensor_in("yScale", TensorRole.SCALE),
        *(tensor_in(name, TensorRole.OFFSET) for name in ("x1Offset", "x2Offset", "yOffset")),
        tensor_in("bias", TensorRole.BIAS),
        Parameter("transposeX1", Kind.BOOL, False),
        Parameter("transposeX2", Kind.BOOL, False),
        Parameter("groupSize", Kind.GROUP_SIZE, 0),
        tensor_out("out", TensorRole.VALUES),
    ),
    _check,
    _results,
    modes=MODES,
    example=example,
    precheck=check_v5_format,
)
QUANT_MATMUL_NZ = QUANT_MATMUL.version(WEIGHT_NZ, "Multiply as V5 does, by an x2 in FRACTAL_NZ.", takes_nz_only=True)

_OLD_NAMES = {"x2Scale": "scale", "x2Offset": "offset", "x1Scale": "pertokenScaleOptional"}
_OLD_PARAMETERS = (
    *QUANT_MATMUL.parameters[:2],
    *(replace(QUANT_MATMUL.by_name[key], name=name, alias_of=key) for key, name in _OLD_NAMES.items()),
    *(QUANT_MATMUL.by_name[name] for name in ("bias", "transposeX1", "transposeX2", "out")),
)
OPERATORS = (
    QUANT_MATMUL,
    QUANT_MATMUL_NZ,
    QUANT_MATMUL.version(
        V4,
        "Multiply as V5 does. scale, offset and pertokenScaleOptional are its x2Scale, x2Offset and x1Scale.",
        parameters=_OLD_PARAMETERS,
        const_outputs=True,
    ),
    QUANT_MATMUL.version(
        V3,
        "Multiply as V4 does, with no per-token scale.",
        parameters=_OLD_PARAMETERS,
        without=["pertokenScaleOptional"],
        const_outputs=True,
    ),
)
