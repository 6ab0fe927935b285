"""aclnnGroupedMatmulActivationQuantWeightNz: each expert's MX product, then GELU and MX quantization."""

from dataclasses import replace
from typing import Any, NamedTuple

from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, INT64, DType, Format
from quantemu.jobs import GELU, Job, MxQuantize, MxRule
from quantemu.layouts import ceil_div, mx_scale_shape
from quantemu.ops import examples
from quantemu.ops.checks import (
    as_float32,
    check_choice,
    check_dtype,
    check_format,
    check_multiple,
    check_nd,
    check_range,
    check_rank,
    check_shape,
)
from quantemu.ops.grouped.examples import expert_example
from quantemu.ops.grouped.experts import (
    ExpertInputs,
    by_expert,
    check_k,
    check_nz_storage,
    check_scale_layout,
    check_x_layout,
    grouped_problem,
    is_transposed,
    read_mx_scales_densely,
)
from quantemu.ops.grouped.group_list import COUNTS, ENDS, MOST_EXPERTS
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Schedule
from quantemu.ops.quant_matmul.arithmetic import mx_sum
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.ops.quantizers.codes import code_rows
from quantemu.ops.scale_rules import HIGHEST_DST_TYPE_MAX, LOWEST_DST_TYPE_MAX, SCALE_ALGS, mx_rule
from quantemu.tensor import required


class Variant(NamedTuple):
    """Dtypes that go together, in any mix."""

    name: str
    x: tuple[DType, ...]
    weight: tuple[DType, ...]
    y: tuple[DType, ...]


_FP8 = Variant("FP8", x=(E4M3, E5M2), weight=(E4M3,), y=(E4M3, E5M2))
_FP4 = Variant("FP4", x=(E2M1, E1M2), weight=(E2M1, E1M2), y=(E4M3, E5M2, E2M1, E1M2))
N_MULTIPLE = 64
VARIANTS = (_FP8, _FP4)
VARIANT_OF_X = {dtype: variant for variant in VARIANTS for dtype in variant.x}

_SCALES = {"x1Scale": "xScaleOptional", "x2Scale": "weightScale"}
_ZERO_TOLERANCE = 1e-6  # of dstTypeMax


def _scale_rule(y_dtype: DType, scale_alg: int, dst_type_max: float) -> MxRule:
    algorithm = check_choice(scale_alg, "scaleAlg", SCALE_ALGS[y_dtype], f"for an {y_dtype.name} y")
    limit = as_float32(dst_type_max, "dstTypeMax")
    if abs(limit) <= _ZERO_TOLERANCE:
        limit = 0.0
    elif algorithm != 2 or not LOWEST_DST_TYPE_MAX <= limit <= HIGHEST_DST_TYPE_MAX:
        raise AclnnError(f"dstTypeMax must be 0, or 6 to 12 with scaleAlg 2, got {limit:g} with scaleAlg {algorithm}")
    return mx_rule(y_dtype, algorithm, limit)


def _precheck(call: Call) -> None:
    """The order matters down to the x scale: before that, a null gives 161001 and other faults 161002."""
    for name in ("x", "groupList", "weight", "weightScale", "y", "yScale", "activationType"):
        given = required(call[name], name)
        if isinstance(given, tuple):
            if len(given) != 1:
                raise AclnnError(
                    f"{name} must be a list of one tensor that holds every expert, got {len(given)} tensors"
                )
            required(given[0], f"{name}[0]")
    check_choice(call["activationType"], "activationType", ("gelu_tanh",))
    if call["quantMode"]:
        check_choice(call["quantMode"], "quantMode", ("mx",))
    elif call["xScaleOptional"] is None:
        raise AclnnError(f'xScaleOptional is needed to infer the quantMode "mx" from {call["quantMode"]!r}, got None')


def _results(call: Call) -> dict[str, Result]:
    x = call["x"]
    shape = (x.shape[0], call["weight"][0].shape[2])
    return {"y": Result(call.dtype("y", x.dtype), shape), "yScale": Result(E8M0, mx_scale_shape(shape, -1))}


def _check(call: Call) -> Schedule:
    x, x_scale, group_list = call["x"], call["xScaleOptional"], call["groupList"]
    (weight,), (weight_scale,), y_dtype = call["weight"], call["weightScale"], call.dtype("y", x.dtype)
    check_choice(call["roundMode"] or "rint", "roundMode", ("rint",))
    if (shapes := [bias and bias.shape for bias in call["bias"] or ()]) not in ([], [(0,)]):
        raise AclnnError(f"bias must be None, an empty list or one tensor of shape (0,), got shapes {shapes}")
    check_nd(x, "x", VARIANT_OF_X, 2)
    variant = VARIANT_OF_X[x.dtype]
    check_choice(y_dtype, "the dtype of y", variant.y, f"for an {variant.name} x")
    list_type = check_choice(call["groupListType"], "groupListType", (ENDS, COUNTS))
    rule = _scale_rule(y_dtype, call["scaleAlg"], call["dstTypeMax"])
    check_nd(x_scale, "xScaleOptional", (E8M0,), 3)
    check_nd(weight_scale, "weightScale", (E8M0,), 4)
    check_nd(group_list, "groupList", (INT64,), 1)
    check_rank(weight, "weight", 3)
    check_dtype(weight, "weight", variant.weight, f"for an {variant.name} x")
    check_format(weight, "weight", Format.ACL_FORMAT_FRACTAL_NZ)
    check_scale_layout(weight, weight_scale, "weightScale")
    check_x_layout(x, x_scale)

    (m, k), (experts,) = x.shape, group_list.shape
    # The two must agree on N. Trusting a weight that fits x puts the blame on the tensor whose axes are misplaced.
    n = (weight if weight.shape[1] == k else weight_scale).shape[2]
    check_range(experts, "the length of groupList", None, MOST_EXPERTS)
    check_k(m, k, n)
    check_multiple(n, "N, axis 2 of weightScale and of weight,", N_MULTIPLE)
    if variant is _FP4 and (k % 2 or k == 2):
        raise AclnnError(f"K, the last axis of x, must be even and not 2 for FP4, got {k}")
    pairs = ceil_div(k, 64)
    check_shape(x_scale, "xScaleOptional", (m, pairs, 2), "(M, ceil(K/64), 2)")
    check_shape(weight_scale, "weightScale", (experts, pairs, n, 2), "(len(groupList), ceil(K/64), N, 2)")
    check_shape(weight, "weight", (experts, k, n), "(len(groupList), K, N)")
    check_nz_storage(weight, x)

    call.read_as("bias", None)
    read_mx_scales_densely(call, "weightScale")
    problem = grouped_problem(call, _SCALES, (weight,), transposed=is_transposed(weight), nz=True)

    def jobs(inputs: ExpertInputs) -> list[Job]:
        y, y_scale = inputs.run.outputs.values()
        store = MxQuantize(y_dtype, rule, code_rows(y_scale, 1, m), problem.target.options.mx_output_group)
        return [inputs.job((mx_sum(problem, inputs), (GELU,), store), y)]

    return by_expert(problem, list_type, jobs) if x.size and weight.size else Schedule()


_CHOICES = ("m", "k", "n", "experts", "transpose_x2")
_MODES = {
    Mode(
        f"grouped-mx{variant.name.lower()}", f"Experts in MX{variant.name}, then GELU and MX", (ASCEND_950,), _CHOICES
    ): variant
    for variant in VARIANTS
}


def _example(request: examples.Request) -> dict[str, Any]:
    variant = _MODES[request.mode]
    tensors = {name: (key, E8M0) for name, key in _SCALES.items()}
    tensors |= {"x1": ("x", request.dtype("x", variant.x)), "x2": ("weight", request.dtype("weight", variant.weight))}
    k, n = request.size("k", 256), request.size("n", 128, N_MULTIPLE)
    call = expert_example(replace(request, nz=True), Scaling.MX, tensors, k, n)
    return call | {"y": request.dtype("y", (variant.x[0], *variant.y))}


GELU_QUANT = Operator(
    "aclnnGroupedMatmulActivationQuantWeightNz",
    "Multiply each expert's rows by its MX weight, apply GELU, and quantize to MX.",
    (
        tensor_in("x", TensorRole.ACTIVATIONS, required=True),
        tensor_in("groupList", TensorRole.GROUP_LIST, required=True, list_type="groupListType"),
        tensor_in("weight", TensorRole.WEIGHT, required=True, is_list=True),
        tensor_in("weightScale", TensorRole.WEIGHT_SCALE, required=True, is_list=True),
        tensor_in("bias", TensorRole.BIAS, is_list=True),
        tensor_in("xScaleOptional", TensorRole.TOKEN_SCALE, required=True),
        Parameter("activationType", Kind.TEXT, "gelu_tanh"),
        Parameter("groupListType", Kind.INT, 0),
        Parameter("tuningConfig", Kind.INTS, ignored=True),
        Parameter("quantMode", Kind.TEXT, "mx"),
        Parameter("roundMode", Kind.TEXT, "rint"),
        Parameter("scaleAlg", Kind.INT, 0),
        Parameter("dstTypeMax", Kind.FLOAT, 0.0, c_type="float"),
        tensor_out("y", TensorRole.VALUES),
        tensor_out("yScale", TensorRole.SCALE),
    ),
    _check,
    _results,
    chips=(ASCEND_950,),
    modes=tuple(_MODES),
    example=_example,
    takes_nz_only=True,
    precheck=_precheck,
)
OPERATORS = (GELU_QUANT,)
