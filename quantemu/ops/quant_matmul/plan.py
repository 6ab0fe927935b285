"""A checked call with its tensors, and the job that it becomes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.chips import Target
from quantemu.formats import ELEMENTS
from quantemu.jobs import Bytes, MatmulJob
from quantemu.ops.operands import usable_workspace
from quantemu.ops.plan import NothingToDo, warn
from quantemu.ops.quant_matmul.arguments import Arguments
from quantemu.ops.quant_matmul.arithmetic import RECIPES
from quantemu.ops.quant_matmul.checks import Problem, check
from quantemu.ops.quant_matmul.entries import Entry
from quantemu.ops.quant_matmul.inputs import Inputs
from quantemu.ops.quant_matmul.rows import Row
from quantemu.tensor import Output


class QuantMatmulPlan:
    """A call that has passed phase 1."""

    __slots__ = ("problem", "tensors", "workspace_size")

    def __init__(self, problem: Problem, tensors: Arguments) -> None:
        self.problem, self.tensors = problem, tensors
        rows = problem.count * problem.m
        self.workspace_size: int = _kernels.workspace_size(problem.x1_dtype, rows, problem.k) if problem.feasible else 0

    @property
    def row(self) -> Row:
        return self.problem.row

    def job(self, out: NDArray[Any] | None = None, *, cut_scales: bool = True) -> MatmulJob:
        """Return the job for the data that the tensors hold now, without running it.

        It writes to `out`, of shape (P, m, n), or to a new array, never to the call's own output. With `cut_scales`
        off, Fixpipe's scales keep all their fraction bits, which no chip does.
        """
        problem = self.problem
        if out is None:
            out = np.empty((problem.count, problem.m, problem.n), ELEMENTS[problem.out_dtype].array_type)
        with _kernels.ieee_mode(), np.errstate(all="ignore"):
            return self._job(out, cut_scales)

    def _job(self, out: NDArray[Any], cut_scales: bool = True) -> MatmulJob:
        problem, tensors = self.problem, self.tensors
        assert tensors.x1 is not None
        assert tensors.x2 is not None
        a, b = problem.x1.operand(tensors.x1, "x1"), problem.x2.operand(tensors.x2, "x2")
        total, steps, store = RECIPES[problem.row.mode](problem, Inputs(problem, tensors, cut_scales))
        return MatmulJob(a, b, problem.m, problem.n, problem.k, total, steps, store, out)

    def run(self, workspace: Bytes | None) -> None:
        problem, tensors = self.problem, self.tensors
        assert tensors.x2 is not None
        if not problem.feasible:
            raise MemoryError(f"m = {problem.m}, n = {problem.n} and k = {problem.k} are too large")
        if (weight := problem.x2.source(tensors.x2)) is not tensors.x2:
            tensors = tensors._replace(x2=weight)
        assert tensors.out is not None
        others = [(name, tensors[position]) for position, name in problem.inputs]
        with Output(tensors.out, "out", others, contiguous=len(problem.batch) > 1) as out:
            job = self._job(out.reshape(problem.count, problem.m, problem.n))
            _kernels.matmul(job, usable_workspace(workspace, tensors))


def plan_quant_matmul(
    entry: Entry, target: Target, tensors: Arguments, transpose_x1: bool, transpose_x2: bool, group_size: int | None
) -> QuantMatmulPlan | NothingToDo:
    """Check a call, issue its warnings and return its plan."""
    specs = [None if tensor is None else tensor.spec for tensor in tensors]
    problem = check(entry, target, transpose_x1, transpose_x2, group_size, *specs)
    if problem is None:
        return NothingToDo()
    for message in problem.warnings:
        warn(message)
    return QuantMatmulPlan(problem, tensors)
