"""aclnnTransQuantParamV2 and V3: float32 scales and offsets become 64-bit words."""

from typing import Any

from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import FP32, INT64, UINT64, Format
from quantemu.jobs import Job
from quantemu.layouts import Shape
from quantemu.ops import examples
from quantemu.ops.checks import check_choice, check_dtype, check_format, check_not_empty, check_rank
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.preparation import store
from quantemu.ops.scale_words import build_scale_words
from quantemu.tensor import TensorDesc


def _check_vector(tensor: TensorDesc, name: str, many_rows: bool, hint: str = "") -> None:
    check_dtype(tensor, name, (FP32,))
    check_format(tensor, name, Format.ACL_FORMAT_ND)
    check_rank(tensor, name, 1, 2)
    check_not_empty(tensor, name)
    if tensor.ndim == 2 and tensor.shape[0] != 1 and not many_rows:
        raise AclnnError(f"{name} must have shape (t,) or (1, n), got {tensor.shape}{hint}")


def _words_shape(scale: Shape, offset: Shape) -> Shape:
    if len(offset) == 1 and offset[0] != scale[0] and 1 not in (offset[0], scale[0]):
        raise AclnnError(f"an offset of rank 1 must be as long as the first axis of scale {scale}, or 1, got {offset}")
    shape = (max(scale[0], offset[-1]),) if len(scale) == 1 else scale
    if len(offset) > len(shape) or offset[-1] not in (1, shape[-1]):
        raise AclnnError(f"offset must broadcast to the shape {shape} that scale {scale} gives the words, got {offset}")
    return shape


def _results(call: Call) -> dict[str, Result]:
    scale, offset = call["scale"].shape, call["offset"]
    return {"out": Result(call.dtype("out", UINT64), scale if offset is None else _words_shape(scale, offset.shape))}


def _check(call: Call) -> Schedule:
    _check_vector(
        call["scale"], "scale", call.chip is ASCEND_950, f"; on {call.chip}, flatten it and reshape the result"
    )
    if call["offset"] is not None:
        _check_vector(call["offset"], "offset", many_rows=False)
    check_choice(call["roundMode"], "roundMode", (0, 1))
    check_choice(call.dtype("out", UINT64), "the dtype of out", (UINT64, INT64))
    if isinstance(call["out"], TensorDesc):
        check_format(call["out"], "out", Format.ACL_FORMAT_ND)

    def jobs(run: Run) -> list[Job]:
        offset = run.array("offset") if "offset" in run.inputs else None
        return store(build_scale_words(run.array("scale"), offset, call["roundMode"]), UINT64, run.outputs["out"])

    return Schedule(jobs)


def _example(request: examples.Request) -> dict[str, Any]:
    examples.check_size((n := request.size("n", 64),))
    call = {
        "scale": examples.sample(request.random.uniform(1e-4, 1e-2, n), FP32),
        "out": request.any_dtype("out", UINT64),
    }
    if request.dtype("offset", (FP32, None)) is not None:
        call["offset"] = examples.sample(request.random.integers(-8, 9, n), FP32)
    return call


QUANT_PARAM = Operator(
    "aclnnTransQuantParamV3",
    "Make the words as V2 does. A roundMode of 1 rounds the scales to nearest instead.",
    (
        tensor_in("scale", TensorRole.SCALE, required=True),
        tensor_in("offset", TensorRole.OFFSET),
        Parameter("roundMode", Kind.INT, 0),
        tensor_out("out", TensorRole.VALUES),
    ),
    _check,
    _results,
    modes=(Mode("trans-quant-param", "Pack scales and offsets into words", choices=("n",)),),
    example=_example,
    const_outputs=True,
)
OPERATORS = (
    QUANT_PARAM.version(
        "aclnnTransQuantParamV2",
        "Make the 64-bit words of float32 scales, truncated to ten fraction bits, and offsets.",
        without=["roundMode"],
    ),
    QUANT_PARAM,
)
