"""The experts' weights and side inputs, stacked or in lists, as QuantMatmul's arithmetic reads them.

A stack is one tensor whose first axis is the expert. A list has a tensor for each expert, without that axis.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.errors import AclnnError, Status
from quantemu.formats import E8M0, FP32, DType
from quantemu.jobs import Job, MatmulJob, Operand
from quantemu.layouts import CARRIED, CARRIES, contiguous_strides, nz_block_width, nz_shape, swapped
from quantemu.ops.checks import check_storage
from quantemu.ops.grouped.group_list import Groups, read_groups
from quantemu.ops.operands import MatrixLayout
from quantemu.ops.operator import Call
from quantemu.ops.plan import Run, Schedule
from quantemu.ops.quant_matmul.arithmetic import Recipe
from quantemu.ops.quant_matmul.problem import Inputs, Problem
from quantemu.tensor import Tensor, TensorDesc, as_tensor, describe, required

Members = tuple[TensorDesc, ...]


def code_dtype(matrix: TensorDesc) -> DType:
    """Return the dtype of a matrix's values, of which a 32-bit element carries eight."""
    return CARRIES.get(matrix.dtype, matrix.dtype)


def members(call: Call, key: str) -> Members:
    """Return the tensors of an optional list, or none in any of the ways in which the chip takes it to be absent."""
    given = call.members(key)
    if not given or given[0] is None or (len(given) == 1 and given[0].shape == (0,)):
        return ()
    return tuple(required(member, f"{key}[{at}]", Status.ACLNN_ERR_PARAM_INVALID) for at, member in enumerate(given))


def is_transposed(weight: TensorDesc) -> bool:
    """Apply the chip's test to (..., K, N) matrices. It compares strides literally, even on an axis of length 1."""
    *_, k, n = weight.shape
    return weight.strides == (k * n, 1, k)[-weight.ndim :]


def is_transposed_mx_scale(scale: TensorDesc) -> bool:
    """The same for their (..., ceil(K/64), N, 2) scales."""
    return scale.strides[-3:] == (2, 2 * scale.shape[-3], 1)


def weight_size(weight: TensorDesc) -> tuple[int, int]:
    """Return K and N in values. An array is read by index, so a 32-bit one carries its values along N."""
    *_, k, n = weight.shape
    if weight.bits != 32:
        return k, n
    return (k * CARRIED, n) if not weight.is_array and is_transposed(weight) else (k, n * CARRIED)


def check_alike(tensors: Members, key: str) -> None:
    """Refuse a list whose tensors differ in dtype, shape or format."""
    first = tensors[0]
    for at, other in enumerate(tensors):
        if (other.dtype, other.shape, other.format) != (first.dtype, first.shape, first.format):
            raise AclnnError(
                f"the tensors of {key} must agree in dtype, shape and format, got {first} {first.format.name} first "
                f"and {other} {other.format.name} at index {at}"
            )


def check_x_layout(x: TensorDesc, mx_scale: TensorDesc | None = None) -> None:
    single = x.shape == (1, 1) or (mx_scale is not None and mx_scale.shape[:2] == (1, 1))
    if not x.from_numpy and x.strides == (1, x.shape[0]) and not single:
        raise AclnnError(f"x must not be transposed, got shape {x.shape} with strides {x.strides}")


def check_scale_layout(weight: TensorDesc, scale: TensorDesc, key: str) -> None:
    """A descriptor of block or MX scales must be laid out as its weight is."""
    transposed = is_transposed_mx_scale(scale) if scale.dtype is E8M0 else is_transposed(scale)
    if not (scale.from_numpy or weight.is_array) and transposed != is_transposed(weight):
        raise AclnnError(
            f"weight and {key} must both be transposed, or both be plain, got weight {weight.shape} with strides "
            f"{weight.strides} and {key} {scale.shape} with strides {scale.strides}"
        )


def check_nz_storage(weight: TensorDesc, x: TensorDesc) -> None:
    transposed = is_transposed(weight)
    wanted = nz_shape(swapped(weight.shape) if transposed else weight.shape, nz_block_width(weight.dtype, x.dtype))
    check_storage(weight, "weight", wanted, f"when its strides say that it is {'' if transposed else 'not '}transposed")


def check_k(m: int, k: int, n: int) -> None:
    if m and n and not k:
        raise AclnnError(f"K, the last axis of x, must be positive unless M or N is 0, got M = {m}, K = 0, N = {n}")


def read_mx_scales_densely(call: Call, key: str) -> None:
    """The chip takes a stack of transposed MX scales to be dense, whatever its first stride is."""
    scale = call[key][0]
    if scale.ndim == 4 and not scale.from_numpy and is_transposed_mx_scale(scale):
        strides = (contiguous_strides(scale.shape)[0], *scale.strides[1:])
        call.read_as(key, (describe(scale.dtype, scale.shape, strides, scale.offset),))


@dataclass(frozen=True, eq=False)
class GroupedProblem(Problem):
    """A legal grouped call. `descs` goes by QuantMatmul's names, and `keys` has the operator's own for them."""

    keys: Mapping[str, str]
    weights: tuple[MatrixLayout, ...]  # of the stack, or of each tensor of the list
    experts: int
    is_list: bool
    transposed: bool
    nz: bool
    relu: bool = False
    hint: int = 0  # of how many rows an expert has


def grouped_problem(
    call: Call, keys: Mapping[str, str], weights: Members, *, transposed: bool, nz: bool, out_dtype: DType = FP32
) -> GroupedProblem:
    """Describe a checked call that has the inputs x and weight.

    `keys` names the inputs, which may be absent, that serve as QuantMatmul's x1Scale, x2Scale, bias and offsets.
    `weights` are one (E, K, N) or each (K, N). With `nz`, their labels and storage shapes don't count.
    """
    x, (k, n), is_list = members(call, "x")[0], weight_size(weights[0]), weights[0].ndim == 2
    dtype = code_dtype(weights[0])
    c0 = nz_block_width(dtype, x.dtype) if nz else 0
    layouts = {}
    for weight in dict.fromkeys(weights):
        unlabelled = describe(weight.dtype, weight.shape, weight.strides, weight.offset) if c0 else weight
        layouts[weight] = MatrixLayout(
            weight if weight.is_array or weight.nz_pending else unlabelled, dtype, weight.shape[:-2], -2, transposed, c0
        )
    right = tuple(layouts[weight] for weight in weights)
    call.read_as("weight", tuple(each.desc for each in right) if isinstance(call["weight"], tuple) else right[0].desc)
    descs = {name: given[0] for name, key in keys.items() if (given := members(call, key))}
    experts = len(weights) if is_list else weights[0].shape[0]
    left = MatrixLayout(x, code_dtype(x), (), -1)
    return GroupedProblem(
        *(call.target, (), 1, x.shape[0], n, k, code_dtype(x), left, right[0], out_dtype, descs),
        swaps={},
        first_scale_only=False,
        keys={"x1": "x", "x2": "weight", **keys},
        weights=right,
        experts=experts,
        is_list=is_list,
        transposed=transposed,
        nz=nz,
    )


class ExpertInputs(Inputs):
    """The inputs of one run. Those of the experts have one entry for each group, and nothing else is converted."""

    __slots__ = ("groups",)
    problem: GroupedProblem

    def __init__(self, problem: GroupedProblem, run: Run, groups: Groups) -> None:
        self.problem, self.run, self.groups = problem, run, groups

    def called(self, name: str) -> str:
        return self.problem.keys[name]

    def tensors(self, key: str) -> list[Tensor]:
        given = self.run.inputs[key]
        return given if type(given) is list else [given]

    def each_group(self, key: str) -> NDArray[Any]:
        """Return each group's part of an input, by the operator's own key. A vector or a number becomes a row."""
        tensors = self.tensors(key)
        if self.problem.is_list:
            array = np.stack([tensors[expert].array(key) for expert in self.groups.experts])
        else:
            array = self.groups.take(tensors[0].array(key))
        return array.reshape(len(array), 1, -1) if array.ndim < 3 else array

    def array(self, name: str) -> NDArray[Any]:
        key = self.problem.keys[name]
        return self.tensors(key)[0].array(key) if name == "x1Scale" else self.each_group(key)

    def batched(self, name: str, rank: int) -> NDArray[Any]:
        return self.array(name)[None] if name == "x1Scale" else self.array(name)

    def weight(self) -> Operand:
        problem, tensors = self.problem, self.tensors("weight")
        if not problem.is_list:
            stack = problem.x2.operand(tensors[0], "weight")
            return stack._replace(starts=self.groups.take(stack.starts))
        parts = [problem.weights[expert].operand(tensors[expert], "weight") for expert in self.groups.experts]
        if len({part._replace(data=(), starts=0) for part in parts}) == 1:  # type: ignore[arg-type]
            starts = np.concatenate([part.starts for part in parts])
            return parts[0]._replace(data=tuple(part.buffer(0) for part in parts), starts=starts)
        # One operand has one set of strides, so ND weights that differ in theirs are copied.
        copy = required(as_tensor(self.each_group("weight"), "weight", tensors[0].dtype), "weight")
        layout = MatrixLayout(copy.desc, parts[0].dtype, copy.shape[:1], -2, problem.transposed)
        return layout.operand(copy, "weight")

    def job(self, recipe: Recipe, out: NDArray[Any]) -> MatmulJob:
        """Return the job that writes the groups' rows of `out`, which is (M, N)."""
        problem, ends = self.problem, self.groups.ends
        x = problem.x1.operand(self.tensors("x")[0], "x")
        x = x._replace(starts=x.starts.repeat(len(ends)))
        return MatmulJob(x, self.weight(), problem.m, problem.n, problem.k, *recipe, out[None], ends)


def by_expert(
    problem: GroupedProblem, list_type: int, jobs: Callable[[ExpertInputs], list[Job]], mode: str = ""
) -> Schedule:
    """Return the schedule that reads groupList, and then has `jobs` made for the experts that have rows."""

    def for_busy_experts(run: Run) -> list[Job]:
        groups = read_groups(run.array("groupList"), list_type, problem.m)
        return jobs(ExpertInputs(problem, run, groups)) if groups else []

    workspace_size = _kernels.workspace_size(problem.x1_dtype, problem.m, problem.k)
    return Schedule(for_busy_experts, workspace_size, mode, writes_all=False)
