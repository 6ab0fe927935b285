"""aclnnSwiGlu: SwiGLU along one axis, with no quantization."""

from math import prod
from typing import Any

from quantemu.formats import BF16, FP16, FP32
from quantemu.jobs import CastFloat, ConvertJob, Job, Op, Role, Step
from quantemu.ops import examples
from quantemu.ops.checks import as_axis, check_multiple, check_nd
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_out
from quantemu.ops.plan import Result, Run, Schedule, constant_step
from quantemu.ops.quantizers.codes import FLOAT_INPUTS, X
from quantemu.ops.swiglu.arithmetic import SwiGlu

_MODE = Mode("swiglu", "SwiGLU of float16, bfloat16 or float32", choices=examples.ROW_CHOICES)
_SWIGLU = SwiGlu()
_SIGMOID = constant_step(Op.SIGMOID, -1, Role.ACTIVATION)


def _results(call: Call) -> dict[str, Result]:
    shape = list(call["x"].shape)
    shape[call["dim"]] //= 2
    return {"out": Result(call["x"].dtype, tuple(shape))}


def _check(call: Call) -> Schedule:
    check_nd(x := call["x"], "x", FLOAT_INPUTS, 1, 8)
    dim = as_axis(call["dim"], x, "x", "dim")
    check_multiple(x.shape[dim], f"the length of x {x.shape} along dim {dim}", 2)
    rows, store = prod(x.shape[:dim]), CastFloat(x.dtype)

    def jobs(run: Run) -> list[Job]:
        a, steps = _SWIGLU.of(run.array("x").reshape(1, rows, -1))
        if x.dtype is FP32:  # this kernel multiplies by a sigmoid, where the 16-bit ones divide
            steps = (_SIGMOID, Step("the activated half", Op.GATE, a, role=Role.ACTIVATION), steps[-1])
        return [ConvertJob(a, steps, store, run.outputs["out"].reshape(a.shape))]

    return Schedule(jobs, mode=_MODE.name, static=True) if x.size else Schedule()


def _example(request: examples.Request) -> dict[str, Any]:
    dtype = request.dtype("x", (BF16, FP16, FP32))
    return {"x": examples.sample(examples.activations(request), dtype), "out": dtype}


SWIGLU = Operator(
    "aclnnSwiGlu",
    "Cut x in two along dim, and multiply SiLU of the first half by the second.",
    (X, Parameter("dim", Kind.INT, -1), tensor_out("out", TensorRole.VALUES)),
    _check,
    _results,
    modes=(_MODE,),
    example=_example,
    const_outputs=True,
)
OPERATORS = (SWIGLU,)
