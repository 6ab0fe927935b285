"""aclnnGroupedMatmulSwigluQuant in all its forms: each expert's product, then SwiGLU, then quantization."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E8M0, ELEMENTS, FP16, FP32, INT4, INT8, INT32, INT64, DType
from quantemu.jobs import ROUND_TO, ConvertJob, Job, MxQuantize, RowQuantize
from quantemu.layouts import CARRIED, Shape, ceil_div, mx_scale_shape, nz_block_width, nz_shape
from quantemu.ops.checks import (
    as_float32,
    check_absent,
    check_choice,
    check_dtype,
    check_multiple,
    check_nd,
    check_not_empty,
    check_range,
    check_rank,
    check_shape,
    check_storage,
    check_unblocked,
    not_emulated,
)
from quantemu.ops.grouped.experts import (
    ExpertInputs,
    Members,
    by_expert,
    check_alike,
    check_k,
    check_nz_storage,
    check_scale_layout,
    check_x_layout,
    grouped_problem,
    is_transposed,
    members,
    read_mx_scales_densely,
)
from quantemu.ops.grouped.group_list import COUNTS, ENDS, MOST_EXPERTS
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Schedule
from quantemu.ops.quantizers.codes import code_rows, nearest
from quantemu.ops.scale_rules import BLOCK_RULE
from quantemu.ops.swiglu import grouped_modes
from quantemu.ops.swiglu.arithmetic import SwiGlu
from quantemu.ops.swiglu.grouped_modes import MX, PER_CHANNEL, PER_GROUP, GroupedSwigluMode
from quantemu.tensor import TensorDesc, describe, required

MOST_N = 10240  # on Ascend910B
_DEQUANT_DTYPES = {int(dtype): dtype for dtype in (FP32, FP16, BF16)}


class VersionRules(NamedTuple):
    """How the versions differ on Ascend910B."""

    correction: str = "weightAssistMatrix"  # the input that makes up for A8W4's subtracting 8
    is_list: bool | None = None  # whether there is a tensor for each expert; None if either will do
    most_n: int = MOST_N
    least_limit: float = 0.0  # a swigluLimit up to this doesn't clamp
    clamps_a8w4: bool = True
    rewrites_storage: bool = False  # as per-channel A8W4 has it, which suits no other mode


def _is_mx(call: Call) -> bool:
    return call.chip is ASCEND_950 and call["dequantMode"] == MX


def _tensors(call: Call, key: str) -> Members:
    """Return a required tensor or list."""
    if not (tensors := call.members(key)):
        raise AclnnError(f"{key} must hold at least one tensor, got an empty list")
    check_alike(tensors, key)
    return tensors


def _results(call: Call) -> dict[str, Result]:
    x, scale, is_mx = call["x"], call.members("weightScale")[0], _is_mx(call)
    shape = (x.shape[0], scale.shape[-1 - is_mx] // 2)
    scales = Result(E8M0, mx_scale_shape(shape, -1)) if is_mx else Result(FP32, shape[:1])
    return {"output": Result(call.dtype("output", x.dtype), shape), "outputScale": scales}


def _choose_mode(call: Call, weight: TensorDesc, nz: bool) -> GroupedSwigluMode:
    x = call["x"]
    if call.chip is ASCEND_910B and x.dtype in (INT4, INT32) and "smoothScale" in call:
        raise not_emulated("an INT4 x", "no framework that we follow calls its kernel")
    when = f"on {call.chip} beside an {'NZ' if nz else 'ND'} weight"
    modes = [mode for mode in call.operator.modes if isinstance(mode, GroupedSwigluMode) and call.chip in mode.chips]
    if call.chip is ASCEND_950:
        when += f" with dequantMode {check_choice(call['dequantMode'], 'dequantMode', (PER_CHANNEL, MX), when)}"
        modes = [mode for mode in modes if (mode.row_rule is None) == _is_mx(call)]
    check_dtype(x, "x", dict.fromkeys(dtype for mode in modes for dtype in mode.dtypes("x", nz)), when)
    modes = [mode for mode in modes if x.dtype in mode.dtypes("x", nz)]
    by_weight = {dtype: mode for mode in modes for dtype in mode.dtypes("weight", nz)}
    if weight.dtype not in by_weight and any(weight.dtype in mode.dtypes("weight", True) for mode in modes):
        raise AclnnError(f"an {weight.dtype.name} weight must be FRACTAL_NZ for an {x.dtype.name} x on {call.chip}")
    check_dtype(weight, "weight", by_weight, f"for an {x.dtype.name} x {when}")
    return by_weight[weight.dtype]


def _check_sizes(mode: GroupedSwigluMode, nz: bool, k: int, n: int) -> None:
    when = f"in mode {mode.name} with an {'NZ' if nz else 'ND'} weight"
    for name, size, multiple in zip(("K, from x,", "N, from weightScale,"), (k, n), mode.multiples(nz), strict=True):
        check_multiple(size, name, multiple, when)
    check_range(k, "K, from x,", None, mode.most_k, when)
    if k == 2 and ELEMENTS[mode.x[0]].bits == 4:
        raise AclnnError(f"K, from x, must not be 2 {when}")


def _a2_weight(call: Call, rules: VersionRules, weight: TensorDesc, nz: bool, shape: Shape) -> TensorDesc:
    """Check a weight, which may have the shape of its storage, and return it as matrices of the logical `shape`."""
    view = (*shape[:-1], shape[-1] // CARRIED) if weight.dtype is INT32 else shape
    storage = nz_shape(view, nz_block_width(weight.dtype))
    views = [view] if not nz or weight.from_numpy or call.operator.takes_nz_only else []
    if nz and not weight.from_numpy:
        views.append(storage)
    check_choice(weight.shape, "the shape of weight", views, f"for K = {shape[-2]} and N = {shape[-1]}")
    if weight.is_array:
        return weight
    if weight.shape == view and weight.size and is_transposed(weight):
        raise AclnnError(f"weight must not be transposed on {call.chip}, got strides {weight.strides}")
    if nz and not (rules.rewrites_storage and len(weight.storage_shape) == len(storage)):
        check_storage(weight, "weight", storage)
    return describe(weight.dtype, view, None, weight.offset) if nz and not weight.nz_pending else weight


def _a2_scale_groups(call: Call, rules: VersionRules, mode: GroupedSwigluMode, scale_rank: int) -> bool:
    """Return whether weightScale has groups along K. `scale_rank` is that of one expert's."""
    if INT4 not in mode.weight:
        return False
    if "dequantMode" not in call:
        return scale_rank == 2
    choices = (PER_CHANNEL,) if rules.rewrites_storage else (PER_CHANNEL, PER_GROUP)
    return bool(check_choice(call["dequantMode"], "dequantMode", choices, "for an INT4 weight") == PER_GROUP)


def _check_a2(call: Call, rules: VersionRules, mode: GroupedSwigluMode, nz: bool) -> tuple[Members, dict[str, str]]:
    """Return the weights as matrices, and the inputs that are read beside the two scales."""
    weights, scales, k = _tensors(call, "weight"), _tensors(call, "weightScale"), call["x"].shape[1]
    is_list, is_a8w4 = len(weights) > 1 if rules.is_list is None else rules.is_list, INT4 in mode.weight
    if rules.is_list if is_a8w4 else rules.rewrites_storage:
        raise AclnnError(f"{call.operator.name} doesn't take a weight of {weights[0].dtype.name}")
    has_groups = _a2_scale_groups(call, rules, mode, scales[0].ndim - (not is_list))
    check_rank(scales[0], "weightScale", 1 + (not is_list) + has_groups)
    check_rank(weights[0], "weight", 2, 5)
    stack, n = () if is_list else weights[0].shape[:1], scales[0].shape[-1]
    check_shape(scales[0], "weightScale", (*stack, *scales[0].shape[len(stack) :]))
    if has_groups and (not scales[0].shape[-2] or k % scales[0].shape[-2]):
        raise AclnnError(f"the groups of weightScale {scales[0].shape} must divide K = {k}")
    check_range(n, "N, from weightScale,", None, rules.most_n, f"on {call.chip}")
    _check_sizes(mode, nz, k, n)
    logical = {weight: _a2_weight(call, rules, weight, nz, (*stack, k, n)) for weight in dict.fromkeys(weights)}
    if "smoothScale" in call:
        check_not_empty(weights[0], "weight")
        check_absent(call["smoothScale"], "smoothScale", "for an INT8 x")
    experts = len(weights) if is_list else stack[0]
    check_range(call["groupList"].size, "the length of groupList", None, experts, f"for {experts} experts")

    keys = {}
    if is_a8w4:
        status = Status.ACLNN_ERR_PARAM_NULLPTR if rules.correction == "bias" else Status.ACLNN_ERR_PARAM_INVALID
        corrections = required(
            members(call, rules.correction) or None, f"{rules.correction}, for an INT4 weight,", status
        )
        for correction in dict.fromkeys(corrections):
            check_nd(correction, rules.correction, (FP32,))
            check_shape(correction, rules.correction, (*stack, n))
        keys["yOffset"] = rules.correction
    for key in ("weightScale", *keys.values()):
        if isinstance(call[key], tuple) and len(call[key]) != len(weights):
            raise AclnnError(f"{key} must hold as many tensors as weight's {len(weights)}, got {len(call[key])}")
    if call["bias"] is not None and "bias" not in keys.values():
        call.warnings.append(f"bias is ignored by {call.operator.name} in mode {mode.name}")
    call.layouts.update(dict.fromkeys({"bias", "offset", "weightAssistMatrix"} - {*keys.values()}))
    return tuple(logical[weight] for weight in weights), keys


def _check_950(call: Call, mode: GroupedSwigluMode, nz: bool) -> bool:
    """Return whether the weight is transposed."""
    x, weight, scale, is_mx = call["x"], call["weight"][0], call["weightScale"][0], _is_mx(call)
    check_choice(len(call["weightScale"]), "the number of tensors in weightScale", (1,))
    for key in ("weightAssistMatrix", "bias", "smoothScale", "tuningConfigOptional"):
        check_absent(call[key], key, f"on {call.chip}")
    call.read_as("weightAssistMatrix", None)
    check_choice(call["quantMode"], "quantMode", (call["dequantMode"],), "like dequantMode")
    check_choice(call["dequantDtype"], "dequantDtype", (0,) if is_mx else _DEQUANT_DTYPES, f"in mode {mode.name}")
    if weight.is_nz != call.operator.takes_nz_only:
        raise AclnnError(
            f"a weight in {weight.format.name} goes to {grouped_modes.V2_NZ if weight.is_nz else grouped_modes.V2} "
            f"on {call.chip}, not to {call.operator.name}"
        )
    check_rank(weight, "weight", 3)
    check_rank(scale, "weightScale", 4 if is_mx else 2)
    k, experts, n = x.shape[1], call["groupList"].size, scale.shape[-1 - is_mx]
    check_range(experts, "the length of groupList", None, MOST_EXPERTS)
    _check_sizes(mode, nz, k, n)
    check_shape(weight, "weight", (experts, k, n), "(len(groupList), K, N)")
    check_shape(scale, "weightScale", (experts, ceil_div(k, 64), n, 2) if is_mx else (experts, n))
    transposed = is_transposed(weight)
    if mode.needs_transposed and not (transposed or weight.is_array):
        raise AclnnError(f"weight must be transposed in mode {mode.name}, got strides {weight.strides}")
    if nz:
        check_nz_storage(weight, x)
    check_x_layout(x, call["xScale"] if is_mx else None)
    if is_mx:
        check_scale_layout(weight, scale, "weightScale")
        read_mx_scales_densely(call, "weightScale")
    return transposed


def _limit(call: Call, rules: VersionRules, mode: GroupedSwigluMode) -> float | None:
    limit = as_float32(call.get("swigluLimit", 0.0), "swigluLimit")
    check_range(limit, "swigluLimit", 0)
    if limit <= as_float32(rules.least_limit, "swigluLimit"):
        return None
    if call.chip is ASCEND_950:
        raise AclnnError(f"swigluLimit must be 0 on {call.chip}, whose grouped kernels never clamp, got {limit:g}")
    if INT4 in mode.weight and not rules.clamps_a8w4:
        call.warnings.append(f"swigluLimit = {limit:g} is ignored: {call.operator.name} doesn't clamp in A8W4")
        return None
    return limit


def check(call: Call, rules: VersionRules) -> Schedule:
    x, weights, scale = call["x"], _tensors(call, "weight"), _tensors(call, "weightScale")[0]
    if call.chip is ASCEND_950 and len(weights) > 1:
        raise not_emulated(
            f"a list of several weights on {call.chip}", "no framework that we follow passes one; stack the weights"
        )
    nz = call.operator.takes_nz_only or weights[0].is_nz
    mode = _choose_mode(call, weights[0], nz)
    is_mx, in_mode = mode.row_rule is None, f"in mode {mode.name}"
    y_dtype = check_choice(call.dtype("output", x.dtype), "the dtype of output", mode.dtypes("output", nz), in_mode)
    list_type = check_choice(call.get("groupListType", ENDS), "groupListType", (ENDS, COUNTS))
    check_nd(scale, "weightScale", mode.weight_scale, when=in_mode)
    check_nd(call["xScale"], "xScale", (E8M0 if is_mx else FP32,), when=in_mode)
    check_nd(call["groupList"], "groupList", (INT64,), 1)
    check_rank(x, "x", 2)
    check_unblocked(x, "x")
    if not nz:
        check_unblocked(weights[0], "weight")
    (m, k), transposed = x.shape, False
    keys: dict[str, str] = {}
    check_shape(call["xScale"], "xScale", mx_scale_shape(x.shape, -1) if is_mx else (m,))
    if call.chip is ASCEND_950:
        transposed = _check_950(call, mode, nz)
    else:
        weights, keys = _check_a2(call, rules, mode, nz)
    activation = SwiGlu(limit=_limit(call, rules, mode), exact_divide=call.chip is ASCEND_950)
    check_k(m, k, n := scale.shape[-1 - is_mx])
    if not (m and n):
        return Schedule()
    keys |= {"x1Scale": "xScale", "x2Scale": "weightScale"}
    problem = grouped_problem(call, keys, weights, transposed=transposed, nz=nz)
    rounded_to: DType = FP32
    if call.chip is ASCEND_950:
        rounded_to = BF16 if is_mx else _DEQUANT_DTYPES[call["dequantDtype"]]
    rounding = () if rounded_to is FP32 else (ROUND_TO[rounded_to],)
    row_store = mode.row_rule and mode.row_rule.store(nearest(y_dtype)._replace(saturate=y_dtype is INT8))

    def jobs(inputs: ExpertInputs) -> list[Job]:
        (y, scales), rows = inputs.run.outputs.values(), inputs.groups.ends[-1]
        product = inputs.job(mode.recipe(problem, inputs), np.empty((m, problem.n), np.float32))
        store: RowQuantize | MxQuantize
        if row_store:
            store = row_store._replace(scales=scales[None, :rows])
        else:
            store = MxQuantize(y_dtype, BLOCK_RULE, code_rows(scales, 1, m)[:, :rows])
        a, steps = activation.of(product.out[:, :rows])
        return [product, ConvertJob(a, steps + rounding, store, code_rows(y, 1, m)[:, :rows])]

    return by_expert(problem, list_type, jobs, mode.name) if call["groupList"].size else Schedule()


_X = tensor_in("x", TensorRole.ACTIVATIONS, required=True)
_WEIGHT = tensor_in("weight", TensorRole.WEIGHT, required=True)
_WEIGHT_SCALE = tensor_in("weightScale", TensorRole.WEIGHT_SCALE, required=True)
_X_SCALE = tensor_in("xScale", TensorRole.TOKEN_SCALE, required=True)
_BIAS = tensor_in("bias", TensorRole.BIAS)
_OUTPUTS = (tensor_out("output", TensorRole.VALUES), tensor_out("outputScale", TensorRole.SCALE))
_LISTS = {p.name: replace(p, kind=Kind.INPUT_LIST) for p in (_WEIGHT, _WEIGHT_SCALE)}
_V1_RULES = VersionRules("bias", is_list=False, clamps_a8w4=False)


def with_limit(parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
    """Put vllm-ascend's swigluLimit before the outputs."""
    at = parameters.index(_OUTPUTS[0])
    return (*parameters[:at], Parameter("swigluLimit", Kind.FLOAT, 0.0, c_type="float"), *parameters[at:])


GROUPED_SWIGLU_V1 = Operator(
    grouped_modes.V1,
    "Multiply each expert's rows by its weight, apply SwiGLU, and quantize each row to int8.",
    (
        _X,
        _WEIGHT,
        _BIAS,
        tensor_in("offset", TensorRole.OFFSET),
        _WEIGHT_SCALE,
        _X_SCALE,
        tensor_in("groupList", TensorRole.GROUP_LIST, required=True),
        *_OUTPUTS,
        tensor_out("outputOffset", TensorRole.OFFSET, required=False),
    ),
    partial(check, rules=_V1_RULES),
    _results,
    chips=(ASCEND_910B,),
    modes=grouped_modes.V1_MODES,
    example=grouped_modes.example,
)
GROUPED_SWIGLU = Operator(
    grouped_modes.V2,
    "Multiply each expert's rows by its weight, apply SwiGLU, and quantize for each row or to MX.",
    (
        _X,
        *_LISTS.values(),
        tensor_in("weightAssistMatrix", TensorRole.OFFSET, is_list=True),
        _BIAS,
        _X_SCALE,
        tensor_in("smoothScale", TensorRole.SMOOTHING),
        tensor_in("groupList", TensorRole.GROUP_LIST, required=True, list_type="groupListType"),
        *(Parameter(name, Kind.INT, 0) for name in ("dequantMode", "dequantDtype", "quantMode", "groupListType")),
        Parameter("tuningConfigOptional", Kind.INTS),
        *_OUTPUTS,
    ),
    partial(check, rules=VersionRules()),
    _results,
    modes=grouped_modes.V2_MODES,
    example=grouped_modes.example,
)
_IN_NZ = "Compute as {} does, with a weight in FRACTAL_NZ."
GROUPED_SWIGLU_V1_NZ = GROUPED_SWIGLU_V1.version(
    grouped_modes.V1_NZ, _IN_NZ.format("the first form"), takes_nz_only=True
)
GROUPED_SWIGLU_NZ = GROUPED_SWIGLU.version(grouped_modes.V2_NZ, _IN_NZ.format("V2"), takes_nz_only=True)
GROUPED_SWIGLU_TENSOR_LIST = GROUPED_SWIGLU_V1_NZ.version(
    grouped_modes.TENSOR_LIST,
    "Compute as WeightNZ does in INT8, with a tensor for each expert and a clamp. Only vllm-ascend ships it.",
    parameters=with_limit(tuple(_LISTS.get(p.name, p) for p in GROUPED_SWIGLU_V1.parameters)),
    check=partial(check, rules=_V1_RULES._replace(is_list=True, most_n=8192, least_limit=1e-8)),
)
OPERATORS = (GROUPED_SWIGLU_V1, GROUPED_SWIGLU_V1_NZ, GROUPED_SWIGLU, GROUPED_SWIGLU_NZ, GROUPED_SWIGLU_TENSOR_LIST)

# vllm-ascend builds its own copies of two of these, which have the vendor's names and one more parameter.
VLLM_GROUPED_SWIGLU_V1_NZ = replace(GROUPED_SWIGLU_V1_NZ, parameters=with_limit(GROUPED_SWIGLU_V1.parameters))
VLLM_GROUPED_SWIGLU_NZ = replace(
    GROUPED_SWIGLU_NZ,
    parameters=with_limit(GROUPED_SWIGLU.parameters),
    check=partial(check, rules=VersionRules(rewrites_storage=True)),
    chips=(ASCEND_910B,),
)
