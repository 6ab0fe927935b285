"""The shapes and layouts that each mode takes."""

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E1M2, E5M2, FP16, INT4, INT64, Format
from quantemu.jobs import SCALE_BLOCK
from quantemu.layouts import (
    CARRIED,
    NZ_FORMATS,
    NZ_ROWS,
    Shape,
    ceil_div,
    is_transposed_view,
    mx_scale_shape,
    nz_block_width,
)
from quantemu.ops.checks import (
    check_choice,
    check_dtype,
    check_format,
    check_multiple,
    check_nd,
    check_range,
    check_rank,
    check_shape,
    check_unblocked,
)
from quantemu.ops.grouped.experts import (
    GroupedProblem,
    check_alike,
    check_k,
    check_nz_storage,
    check_scale_layout,
    check_x_layout,
    code_dtype,
    grouped_problem,
    is_transposed,
    members,
    weight_size,
)
from quantemu.ops.grouped.group_list import COUNTS, ENDS, MOST_EXPERTS, PAIRS
from quantemu.ops.grouped.matmul.modes import WEIGHT_NZ, GroupedMode
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.modes import INNER_LIMIT, Scaling
from quantemu.tensor import TensorDesc

LONGEST_LIST = 128
LONGEST_A8W4_K = 18432


def _any_layout(call: Call, mode: GroupedMode) -> bool:
    """Whether the weight is an array that stands for whichever layout the mode needs."""
    return mode.any_layout and bool(call["weight"][0].is_array)


def _require(holds: object, rule: str, seen: object) -> None:
    if not holds:
        raise AclnnError(f"{rule}, got {seen}")


def _check_experts(call: Call, mode: GroupedMode) -> None:
    weights = call["weight"]
    check_alike(weights, "weight")
    first, count = weights[0], len(weights)
    if count == 1 and not (mode.widens_weight and first.ndim == 2):
        _require(first.ndim == 3, "weight must be one (E, K, N) tensor, or two or more that are (K, N)", first.shape)
        _require(1 <= first.shape[0] <= MOST_EXPERTS, f"weight must have 1 to {MOST_EXPERTS} experts", first.shape)
        return
    seen = f"{count} of shape {first.shape}"
    _require(call.chip in mode.lists, f"weight must be one stacked tensor in mode {mode.name} on {call.chip}", seen)
    _require(
        first.ndim == 2 and count <= LONGEST_LIST, f"a weight list has at most {LONGEST_LIST} (K, N) tensors", seen
    )


def _reads_nz(call: Call, mode: GroupedMode) -> bool:
    weight = call["weight"][0]
    if call.operator.takes_nz_only:
        if call.chip is ASCEND_950:
            check_format(
                weight, "weight", *(sorted(NZ_FORMATS) if mode.widens_weight else [Format.ACL_FORMAT_FRACTAL_NZ])
            )
    elif weight.format is not Format.ACL_FORMAT_FRACTAL_NZ:
        check_unblocked(weight, "weight")
        return False
    elif call.chip is ASCEND_950:
        raise AclnnError(f"weight must be ND on {call.chip}, got FRACTAL_NZ, which {WEIGHT_NZ} takes")
    _require(call.chip in mode.nz, f"weight must be ND in mode {mode.name} on {call.chip}", "FRACTAL_NZ")
    return True


def _check_nz_sizes(call: Call, mode: GroupedMode, problem: GroupedProblem) -> None:
    x, weight, k, n = call["x"][0], call["weight"][0], problem.k, problem.n
    c0, layout = (
        nz_block_width(code_dtype(weight), x.dtype),
        "a transposed" if problem.transposed else "an untransposed",
    )
    if call.chip is ASCEND_910B:
        k_step, n_step = (c0, NZ_ROWS) if problem.transposed else (NZ_ROWS, c0)
        rule = f"{layout} NZ weight on {call.chip} needs K to be a multiple of {k_step} and N of {n_step}"
        _require(k % k_step == n % n_step == 0, rule, f"K = {k} and N = {n}")
    else:
        _require(1 not in (k, n), "an NZ weight's K and N must not be 1", f"K = {k} and N = {n}")
        _require(E5M2 not in (x.dtype, weight.dtype), "neither x nor an NZ weight may be E5M2", f"{x} and {weight}")
    for each in dict.fromkeys(call["weight"]):
        # Where the chip ignores a declared storage shape, that of an NzWeight is still how its bytes lie.
        if each.from_numpy or (call.chip is ASCEND_950 and not mode.widens_weight):
            check_nz_storage(each, x)


def _check_layout(call: Call, mode: GroupedMode, problem: GroupedProblem) -> None:
    """Apply the rules that tie a mode to NZ, or to a transposed weight."""
    x, weight = call["x"][0], call["weight"][0]
    nz, along_k = problem.nz or _any_layout(call, mode), is_transposed(weight) or _any_layout(call, mode)
    seen = f"{'an NZ' if problem.nz else 'an ND'} weight {weight.shape} with strides {weight.strides}"
    if call.chip is ASCEND_910B:
        rule = f"K, and N unless the weight is transposed, must be at most {INNER_LIMIT} on {call.chip}"
        _require(
            max(problem.k, 0 if along_k else problem.n) <= INNER_LIMIT, rule, f"K = {problem.k} and N = {problem.n}"
        )
    if mode.splits_x:
        check_range(problem.k, "K", None, LONGEST_A8W4_K, f"in mode {mode.name}")
        _require(not problem.transposed, f"weight must not be transposed in mode {mode.name}", seen)
    elif mode.widens_weight:
        _require(nz and along_k, f"weight must be NZ and transposed in mode {mode.name}", seen)
    elif mode.scaling is Scaling.GROUP:
        _require(nz or not problem.transposed, f"a transposed weight must be NZ in mode {mode.name}", seen)
    elif mode.scaling is Scaling.MX:
        _require(nz or E1M2 not in (x.dtype, weight.dtype), "E1M2 needs an NZ weight", seen)
        _require(nz or not problem.is_list, f"a list of weights must be NZ in mode {mode.name}", seen)
        _require(not (problem.is_list and members(call, "bias")), "a list of MX weights takes no bias", "one")
        if weight.is_four_bit:
            _require(problem.k != 2, "K must not be 2 for FP4", problem.k)
            _require(along_k or problem.n % 2 == 0, "N must be even for an FP4 weight that is not transposed", seen)


def check_matrices(call: Call, mode: GroupedMode) -> GroupedProblem:
    """Check x, weight and groupList."""
    x, weight, group_list = call["x"][0], call["weight"][0], call["groupList"]
    check_rank(x, "x", 2)
    check_unblocked(x, "x")
    _check_experts(call, mode)
    nz = _reads_nz(call, mode)
    flags = [not each.is_array and is_transposed(each) for each in call["weight"]]
    if (not flags[0]) in flags:
        raise AclnnError(
            f"the tensors of weight must all be transposed or none, got a change at {flags.index(not flags[0])}"
        )
    if weight.bits == 32 and not (code_dtype(weight) is INT4 or mode.widens_weight):
        check_dtype(weight, "weight", [pair[1] for pair in mode.pairs if pair[0] is x.dtype], f"in mode {mode.name}")
    (k, n), depth = weight_size(weight), x.shape[1] * (CARRIED if x.bits == 32 else 1)
    _require(k == depth, f"weight must be (..., K, N) with the K = {depth} of x", f"{weight}, so K = {k}")
    problem = grouped_problem(
        call, mode.keys, call["weight"], transposed=flags[0], nz=nz, out_dtype=call.dtype("out", x.dtype)
    )
    check_k(problem.m, k, n)
    check_multiple(k, "K", mode.k_multiple, f"in mode {mode.name}")
    check_multiple(n, "N", mode.n_multiple, f"in mode {mode.name}")
    _check_layout(call, mode, problem)
    if nz:
        _check_nz_sizes(call, mode, problem)

    if mode.splits_x or mode.widens_weight:
        check_choice(call["groupListType"], "groupListType", (ENDS, COUNTS), f"in mode {mode.name}")
    check_nd(group_list, "groupList", (INT64,))
    pairs = call["groupListType"] == PAIRS
    check_shape(
        group_list, "groupList", (problem.experts, 2) if pairs else (problem.experts,), "(E, 2)" if pairs else "(E)"
    )
    return problem


def _check_shapes(tensor: TensorDesc, key: str, shapes: dict[str, Shape]) -> None:
    check_unblocked(tensor, key)
    wanted = " or ".join(f"({meaning}) = {shape}" for meaning, shape in shapes.items())
    _require(tensor.shape in shapes.values(), f"{key} must have shape {wanted}", tensor.shape)


def _check_per_expert(call: Call, key: str, problem: GroupedProblem, shapes: dict[str, Shape]) -> None:
    """Check an input that has one of `shapes` for each expert, stacked or in a list as the weights are."""
    if not (given := members(call, key)):
        return
    count = len(call["weight"])
    _require(len(given) == count, f"{key} must have as many tensors as weight, {count}", len(given))
    check_alike(given, key)
    if not problem.is_list:
        shapes = {f"E, {meaning}".rstrip(", "): (problem.experts, *shape) for meaning, shape in shapes.items()}
    _check_shapes(given[0], key, shapes)


def _group_shapes(call: Call, mode: GroupedMode, problem: GroupedProblem) -> dict[str, Shape]:
    scale = call["scale"][0]
    groups = scale.shape[-2] if scale.ndim == 3 - problem.is_list else 1
    seen = f"K = {problem.k} and a scale of shape {scale.shape}"
    _require(groups and problem.k % (2 * groups) == 0, "scale's G groups must divide K, each with an even length", seen)
    if problem.transposed:
        _require(problem.k // groups % 64 == 0, "a transposed weight needs groups that are multiples of 64 long", seen)
    return {"G, N": (groups, problem.n)} | ({} if mode.splits_x else {"N": (problem.n,)})


def _check_scale_layouts(call: Call, mode: GroupedMode) -> None:
    token, last = call["perTokenScale"][0], -2 if mode.scaling is Scaling.MX else -1
    swapped_token = not token.from_numpy and token.size and is_transposed_view(token.shape, token.strides, last)
    _require(not swapped_token, "perTokenScale must not be transposed", f"{token.shape} with strides {token.strides}")
    for scale in dict.fromkeys(call[mode.scale_key]):
        if not scale.shape[last - 1] == scale.shape[last] == 1:
            check_scale_layout(call["weight"][0], scale, mode.scale_key)


def check_side_inputs(call: Call, mode: GroupedMode, problem: GroupedProblem) -> None:
    """Check the scales, the bias and the offset."""
    experts, m, k, n = problem.experts, problem.m, problem.k, problem.n
    scale_shapes: dict[str, Shape] = {"N": (n,)}
    token_shapes: dict[str, Shape] = {"M": (m,)}
    if mode.scaling is Scaling.GROUP:
        scale_shapes = _group_shapes(call, mode, problem)
        token_shapes |= {"M, 1": (m, 1)} if mode.splits_x else {}
    elif mode.scaling is Scaling.BLOCK:
        scale_shapes = {"ceil(K/128), ceil(N/128)": (ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK))}
        token_shapes = {"M, ceil(K/128)": (m, ceil_div(k, SCALE_BLOCK))}
    elif mode.scaling is Scaling.MX:
        scale_shapes = {"ceil(K/64), N, 2": mx_scale_shape((k, n), 0)}
        token_shapes = {"M, ceil(K/64), 2": mx_scale_shape((m, k), 1)}
    if "scale" in mode.per_expert and not call["actType"]:
        scale_shapes |= {"": (), "1": (1,)}
    if "perTokenScale" in mode.per_expert:
        token_shapes |= {"E": (experts,), "E, 1": (experts, 1)}

    token, bias = members(call, "perTokenScale"), members(call, "bias")
    if members(call, "offset"):
        _require(bias and not problem.is_list, "offset needs a bias and a stacked weight", "none or a list")
        check_choice(call.dtype("out"), "the dtype of out", (FP16,), "beside an offset")
        token_shapes = {"M, 1": (m, 1)}
    if bias and bias[0].dtype is BF16 and call.chip is ASCEND_910B:
        fits = token and (problem.nz or _any_layout(call, mode)) and not problem.is_list
        _require(fits, f"a bfloat16 bias on {call.chip} needs perTokenScale and a stacked NZ weight", "a call without")
    _check_per_expert(call, "bias", problem, {"N": (n,)})
    _check_per_expert(call, "offset", problem, {"1, N": (1, n)})
    if mode.scaling is not None:
        _check_per_expert(call, mode.scale_key, problem, scale_shapes)
        if token:
            _check_shapes(token[0], "perTokenScale", token_shapes)
    check_x_layout(call["x"][0], token[0] if mode.scaling is Scaling.MX else None)
    if mode.scaling in (Scaling.BLOCK, Scaling.MX):
        _check_scale_layouts(call, mode)
