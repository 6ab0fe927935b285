"""aclnnGroupedMatmulActivationQuantWeightNz: each expert's MX product, then GELU and MX quantization."""

from typing import Any, NamedTuple

import numpy as np

from quantemu import _kernels
from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, INT64, DType, Format
from quantemu.jobs import GELU, Job, MxQuantize, MxRule
from quantemu.layouts import Shape, ceil_div, mx_scale_shape, nz_block_width, nz_shape, swapped
from quantemu.ops import examples
from quantemu.ops.checks import (
    as_float32,
    check_choice,
    check_dtype,
    check_format,
    check_rank,
    check_shape,
    check_storage,
    check_unblocked,
)
from quantemu.ops.grouped.experts import (
    ExpertInputs,
    check_x_layout,
    grouped_problem,
    is_transposed,
    is_transposed_mx_scale,
    read_mx_scales_densely,
)
from quantemu.ops.grouped.group_list import COUNTS, ENDS, MOST_EXPERTS, read_groups
from quantemu.ops.mx_rules import HIGHEST_DST_TYPE_MAX, LOWEST_DST_TYPE_MAX, SCALE_ALGS, mx_rule
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quant_matmul.arithmetic import mx_sum
from quantemu.tensor import TensorDesc, required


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

_ZERO_TOLERANCE = 1e-6  # of dstTypeMax


def weight_storage_shape(weight: TensorDesc) -> Shape:
    """Return the FRACTAL_NZ storage shape that an (E, K, N) weight with these strides must have."""
    return nz_shape(swapped(weight.shape) if is_transposed(weight) else weight.shape, nz_block_width(weight.dtype))


def _scale_rule(y_dtype: DType, scale_alg: int, dst_type_max: float) -> MxRule:
    algorithm = check_choice(scale_alg, "scaleAlg", SCALE_ALGS[y_dtype], f"for an {y_dtype.name} y")
    limit = as_float32(dst_type_max, "dstTypeMax")
    if abs(limit) <= _ZERO_TOLERANCE:
        limit = 0.0
    elif algorithm != 2 or not LOWEST_DST_TYPE_MAX <= limit <= HIGHEST_DST_TYPE_MAX:
        raise AclnnError(f"dstTypeMax must be 0, or 6 to 12 with scaleAlg 2, got {limit:g} with scaleAlg {algorithm}")
    return mx_rule(y_dtype, algorithm, limit)


def _check_weight_kind(weight: TensorDesc, variant: Variant) -> None:
    if weight.is_array and not weight.is_nz:
        raise AclnnError("weight must be FRACTAL_NZ, got a bare array; convert it with quantemu.to_nz")
    check_rank(weight, "weight", 3)
    check_dtype(weight, "weight", variant.weight, f"for an {variant.name} x")
    check_format(weight, "weight", Format.ACL_FORMAT_FRACTAL_NZ)


def _check_transposition(x: TensorDesc, x_scale: TensorDesc, weight: TensorDesc, weight_scale: TensorDesc) -> bool:
    """Return whether the weight is transposed."""
    transposed = is_transposed(weight)
    if not weight_scale.from_numpy and transposed != is_transposed_mx_scale(weight_scale):
        raise AclnnError(
            "weight and weightScale must both be transposed, with strides (K*N, 1, K) and (any, 2, 2*ceil(K/64), 1), "
            f"or both be plain, got weight {weight.shape} with strides {weight.strides} and weightScale "
            f"{weight_scale.shape} with strides {weight_scale.strides}"
        )
    check_x_layout(x, x_scale)
    return transposed


def _check_sizes(variant: Variant, experts: int, m: int, k: int, n: int) -> None:
    if experts > MOST_EXPERTS:
        raise AclnnError(f"groupList must have at most {MOST_EXPERTS} groups, got {experts}")
    if m and n and not k:
        raise AclnnError(f"K, the last axis of x, must be positive unless M or N is 0, got M = {m}, K = 0, N = {n}")
    if n % N_MULTIPLE:
        raise AclnnError(f"N, axis 2 of weightScale and of weight, must be a multiple of {N_MULTIPLE}, got {n}")
    if variant is _FP4 and (k % 2 or k == 2):
        raise AclnnError(f"K, the last axis of x, must be even and not 2 for FP4, got {k}")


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
    check_dtype(x, "x", VARIANT_OF_X)
    variant = VARIANT_OF_X[x.dtype]
    check_choice(y_dtype, "the dtype of y", variant.y, f"for an {variant.name} x")
    list_type = check_choice(call["groupListType"], "groupListType", (ENDS, COUNTS))
    rule = _scale_rule(y_dtype, call["scaleAlg"], call["dstTypeMax"])
    for tensor, name, rank, dtype in (
        (x, "x", 2, x.dtype),
        (x_scale, "xScaleOptional", 3, E8M0),
        (weight_scale, "weightScale", 4, E8M0),
        (group_list, "groupList", 1, INT64),
    ):
        check_rank(tensor, name, rank)
        check_dtype(tensor, name, (dtype,))
        check_unblocked(tensor, name)
    _check_weight_kind(weight, variant)
    transposed = _check_transposition(x, x_scale, weight, weight_scale)

    (m, k), (experts,) = x.shape, group_list.shape
    # The two must agree on N. Trusting a weight that fits x puts the blame on the tensor whose axes are misplaced.
    n = (weight if weight.shape[1] == k else weight_scale).shape[2]
    _check_sizes(variant, experts, m, k, n)
    pairs = ceil_div(k, 64)
    check_shape(x_scale, "xScaleOptional", (m, pairs, 2), "(M, ceil(K/64), 2)")
    check_shape(weight_scale, "weightScale", (experts, pairs, n, 2), "(len(groupList), ceil(K/64), N, 2)")
    check_shape(weight, "weight", (experts, k, n), "(len(groupList), K, N)")
    layout = "when its strides say that it is transposed" if transposed else "when it is not transposed"
    check_storage(weight, "weight", weight_storage_shape(weight), layout)

    call.read_as("bias", None)
    read_mx_scales_densely(call, "weightScale")
    keys = {"x1Scale": "xScaleOptional", "x2Scale": "weightScale"}
    problem = grouped_problem(call, keys, (weight,), transposed=transposed, nz=True)

    def jobs(run: Run) -> list[Job]:
        if not (groups := read_groups(run.array("groupList"), list_type, m)):
            return []
        inputs, (y, y_scale) = ExpertInputs(problem, run, groups), run.outputs.values()
        scales = y_scale.view(np.uint8).reshape(1, m, -1)
        store = MxQuantize(y_dtype, rule, scales, problem.target.options.mx_output_group)
        return [inputs.job((mx_sum(problem, inputs), (GELU,), store), y)]

    if not (x.size and weight.size):
        return Schedule()
    return Schedule(jobs, _kernels.workspace_size(x.dtype, m, k), writes_all=False)


_CHOICES = ("m", "k", "n", "experts", "transpose_x2")
_MODES = {
    Mode(
        f"grouped-mx{variant.name.lower()}", f"Experts in MX{variant.name}, then GELU and MX", (ASCEND_950,), _CHOICES
    ): variant
    for variant in VARIANTS
}


def _example(request: examples.Request) -> dict[str, Any]:
    variant, transposed = _MODES[request.mode], bool(request.transpose_x2)
    x_dtype, w_dtype = request.dtype("x", variant.x), request.dtype("weight", variant.weight)
    m, k, n = request.size("m", 32), request.size("k", 256), request.size("n", 128, N_MULTIPLE)
    experts = request.size("experts", 4)
    x, x_scale = examples.quantize_mx(examples.activations(request, (m, k)), x_dtype, -1)
    weight, weight_scale = examples.quantize_mx(examples.weights(request, (experts, k, n)), w_dtype, -2)
    return {
        "x": examples.Sample(x, x_dtype),
        "groupList": examples.group_list(request.random, m, experts, request.attributes.get("groupListType", 0)),
        "weight": examples.Sample(weight, w_dtype, transposed, nz_block_width(w_dtype)),
        "weightScale": examples.Sample(weight_scale, E8M0, transposed),
        "xScaleOptional": examples.Sample(x_scale, E8M0),
        "y": request.dtype("y", (variant.x[0], *variant.y)),
    }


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
