"""The declaration, and phase 1 from descriptors to jobs."""

from dataclasses import replace
from typing import Any

from quantemu.chips import ASCEND_910B
from quantemu.errors import AclnnError, Status
from quantemu.formats import BF16, E1M2, FP16, DType
from quantemu.io.errors import InputError
from quantemu.jobs import Job
from quantemu.ops.checks import check_absent, check_choice, check_range, check_rank
from quantemu.ops.examples import Request
from quantemu.ops.grouped.examples import expert_example
from quantemu.ops.grouped.experts import ExpertInputs, by_expert, members, read_mx_scales_densely, weight_size
from quantemu.ops.grouped.group_list import COUNTS, ENDS, PAIRS
from quantemu.ops.grouped.matmul.arithmetic import A8W4Kernel, a8w4_kernel
from quantemu.ops.grouped.matmul.checks import check_matrices, check_side_inputs
from quantemu.ops.grouped.matmul.modes import MODES, WEIGHT_NZ, GroupedMode, choose_mode
from quantemu.ops.operator import Call, Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Schedule
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.tensor import required

_ACTIVATION_INPUTS = ("activationInput", "activationQuantScale", "activationQuantOffset")
_MORE_OUTPUTS = ("activationFeatureOut", "dynQuantScaleOut")
_ALONG_M, _ALONG_K, _NO_SPLIT = 0, 2, -1  # the values of groupType
_ONE_OUTPUT = (2, 3)  # and of splitItem


def _check_split(call: Call) -> None:
    """Make the checks that come before the chip looks at dtypes, and so before we find a mode that we leave out."""
    for key in ("x", "weight", "out"):
        if call[key] == ():
            raise AclnnError(f"{key} must hold a tensor, got an empty list", Status.ACLNN_ERR_PARAM_NULLPTR)
    types = (_NO_SPLIT, _ALONG_M) if call.operator.takes_nz_only else (_NO_SPLIT, _ALONG_M, _ALONG_K)
    group_type = check_choice(call["groupType"], "groupType", types)
    if group_type == _NO_SPLIT and call["splitItem"] in _ONE_OUTPUT:
        raise AclnnError(f"splitItem must be 0 or 1 when groupType is -1, got {call['splitItem']}")
    check_choice(call["actType"], "actType", (0, 1, 2, 4, 5))
    list_types = (ENDS, COUNTS, PAIRS) if group_type == _ALONG_M else (ENDS, COUNTS)
    list_type = check_choice(call["groupListType"], "groupListType", list_types, f"when groupType is {group_type}")
    if call["groupList"] is not None:
        check_rank(call["groupList"], f"a groupList of type {list_type}", 2 if list_type == PAIRS else 1)


def _check_arguments(call: Call, mode: GroupedMode) -> None:
    """Check the attributes, and which lists are there."""
    check_choice(call["groupType"], "groupType", (_ALONG_M,), "for quantized matrices")
    check_choice(call["splitItem"], "splitItem", _ONE_OUTPUT, "for quantized matrices")
    check_choice(call["actType"], "actType", (0, 1) if mode.relu else (0,), f"in mode {mode.name}")
    required(call["groupList"], "groupList", Status.ACLNN_ERR_PARAM_INVALID)
    for key in ("x", "perTokenScale"):
        if len(given := members(call, key)) > 1:
            raise AclnnError(f"{key} must be a list of one tensor, got {len(given)} tensors")
    for key in ("antiquantOffset", *_ACTIVATION_INPUTS, *_MORE_OUTPUTS):
        check_absent(members(call, key), key, "or an empty list for quantized matrices")


def _results(call: Call) -> dict[str, Result]:
    x = call["x"][0]
    return {"out": Result(call.dtype("out", x.dtype), (x.shape[0], weight_size(call["weight"][0])[1]))}


def _check(call: Call) -> Schedule:
    _check_split(call)
    mode = choose_mode(call)
    _check_arguments(call, mode)
    problem = check_matrices(call, mode)
    check_side_inputs(call, mode, problem)
    hint, *_ = call["tuningConfig"] or (0,)
    check_range(hint, "tuningConfig[0], the rows that an expert is expected to have,", 0, problem.m)
    if not (problem.m and problem.n):
        return Schedule(mode=mode.name)

    for key in call.operator.inputs.keys() - {"x", "weight", "groupList"}:
        if key not in mode.keys.values() or not members(call, key):
            call.read_as(key, None)
    if mode.scaling is Scaling.MX:
        read_mx_scales_densely(call, mode.scale_key)
    problem = replace(problem, relu=call["actType"] == 1, hint=hint)
    list_type = call["groupListType"]
    if (
        mode.splits_x
        and list_type == ENDS
        and a8w4_kernel(problem, "yOffset" in problem.descs) is not A8W4Kernel.CHANNEL
    ):
        list_type = COUNTS
        call.warnings.append("the chip reads groupList as counts in this INT8 x INT4 call, although groupListType is 0")

    def jobs(inputs: ExpertInputs) -> list[Job]:
        return [inputs.job(mode.recipe(problem, inputs), inputs.run.outputs["out"])]

    return by_expert(problem, list_type, jobs, mode.name)._replace(contiguous=False)


def _example_dtypes(mode: GroupedMode, request: Request) -> dict[str, DType]:
    """Return the dtypes of the tensors that are present."""
    x = request.dtype("x", [left for left, _ in mode.pairs])
    chosen = {"x": x, "weight": request.dtype("weight", [right for left, right in mode.pairs if left is x])}
    out = request.dtype("out", mode.out)
    for key, choices in mode.dtypes().items():
        fitting = [dtype for dtype in choices if dtype is out or dtype not in (FP16, BF16)]
        if key == "bias" and request.bias is not None:
            fitting = [dtype for dtype in fitting if (dtype is not None) == request.bias]
        if not fitting:
            raise InputError(f"{mode.name} takes no {key}")
        chosen[key] = out if key == "out" else request.dtype(key, fitting)
    return {key: dtype for key, dtype in chosen.items() if dtype is not None}


def _example(request: Request) -> dict[str, Any]:
    mode: GroupedMode = request.mode
    dtypes = _example_dtypes(mode, request)
    needs_nz = (
        mode.widens_weight or (request.weight_list and request.chip is not ASCEND_910B) or E1M2 in dtypes.values()
    )
    nz = needs_nz or request.operator == WEIGHT_NZ if request.nz is None else request.nz
    transposed = mode.widens_weight if request.transpose_x2 is None else request.transpose_x2
    keys = {"x1": "x", "x2": "weight", "out": "out", "x1Scale": "perTokenScale", "x2Scale": mode.scale_key, **mode.keys}
    tensors = {name: (key, dtypes[key]) for name, key in keys.items() if key in dtypes}
    k, n = request.size("k", 512, mode.k_multiple), request.size("n", 128, mode.n_multiple)
    request = replace(request, nz=nz, transpose_x2=transposed)
    call = expert_example(request, mode.scaling or Scaling.CHANNEL, tensors, k, n, COUNTS)
    return call | {"groupListType": COUNTS, "out": dtypes["out"]}


GROUPED_MATMUL = Operator(
    "aclnnGroupedMatmulV5",
    "Multiply each expert's rows of x (M, K) by its weight (K, N). The dtypes and the scale's rank select the mode.",
    (
        tensor_in("x", TensorRole.ACTIVATIONS, required=True, is_list=True),
        tensor_in("weight", TensorRole.WEIGHT, required=True, is_list=True),
        tensor_in("bias", TensorRole.BIAS, is_list=True),
        tensor_in("scale", TensorRole.WEIGHT_SCALE, is_list=True),
        tensor_in("offset", TensorRole.OFFSET, is_list=True),
        tensor_in("antiquantScale", TensorRole.WEIGHT_SCALE, is_list=True),
        tensor_in("antiquantOffset", TensorRole.OFFSET, is_list=True),
        tensor_in("perTokenScale", TensorRole.TOKEN_SCALE, is_list=True),
        tensor_in("groupList", TensorRole.GROUP_LIST, list_type="groupListType"),
        *(tensor_in(name, None, is_list=True) for name in _ACTIVATION_INPUTS),
        Parameter("splitItem", Kind.INT, 2),
        Parameter("groupType", Kind.INT, _ALONG_M),
        Parameter("groupListType", Kind.INT, ENDS),
        Parameter("actType", Kind.INT, 0),
        Parameter("tuningConfig", Kind.INTS, c_type="aclIntArray*"),
        tensor_out("out", TensorRole.VALUES, is_list=True),
        *(tensor_out(name, None, required=False, is_list=True) for name in _MORE_OUTPUTS),
    ),
    _check,
    _results,
    modes=MODES,
    example=_example,
)
GROUPED_MATMUL_V4 = GROUPED_MATMUL.version(
    "aclnnGroupedMatmulV4", "Multiply as V5 does, with no tuningConfig.", without=["tuningConfig"]
)
GROUPED_MATMUL_NZ = GROUPED_MATMUL.version(
    WEIGHT_NZ,
    "Multiply as V5 does, by weights in FRACTAL_NZ. No mode reads quantGroupSize.",
    parameters=(
        *GROUPED_MATMUL.parameters[:-3],
        Parameter("quantGroupSize", Kind.INT, 0),
        *GROUPED_MATMUL.parameters[-3:],
    ),
    takes_nz_only=True,
)
OPERATORS = (GROUPED_MATMUL, GROUPED_MATMUL_NZ, GROUPED_MATMUL_V4)
