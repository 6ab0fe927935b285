"""A checked call with its tensors, and the job that it becomes."""

from typing import Any

from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.chips import Target
from quantemu.jobs import Bytes, MatmulJob
from quantemu.ops.operands import usable_workspace
from quantemu.ops.plan import NothingToDo, exact_arithmetic, exactly, warn
from quantemu.ops.quant_matmul.arguments import Arguments
from quantemu.ops.quant_matmul.arithmetic import RECIPES
from quantemu.ops.quant_matmul.checks import Problem, check
from quantemu.ops.quant_matmul.entries import Entry
from quantemu.ops.quant_matmul.inputs import Inputs
from quantemu.ops.quant_matmul.rows import Row
from quantemu.ops.results import Result
from quantemu.tensor import OutputBuffer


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
        with exact_arithmetic():
            return self._job(self._allocate() if out is None else out, cut_scales)

    def result(self) -> NDArray[Any]:
        """Run the call into a new array of its output's shape, which spares it the checks of a caller's memory."""
        out = self._allocate()
        _kernels.matmul(exactly(self._job, out))
        return out.reshape(self.problem.descs["out"].shape)

    def _check_size(self) -> None:
        problem = self.problem
        if not problem.feasible:
            raise MemoryError(f"m = {problem.m}, n = {problem.n} and k = {problem.k} are too large")

    def _allocate(self) -> NDArray[Any]:
        problem = self.problem
        self._check_size()
        return Result("out", problem.out_dtype, (problem.count, problem.m, problem.n)).allocate()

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
        self._check_size()
        if (weight := problem.x2.source(tensors.x2)) is not tensors.x2:
            tensors = tensors._replace(x2=weight)
        assert tensors.out is not None
        others = [(name, tensors[position]) for position, name in problem.inputs]
        with OutputBuffer(tensors.out, "out", others, contiguous=len(problem.batch) > 1) as out:
            job = self._job(out.reshape(problem.count, problem.m, problem.n))
            _kernels.matmul(job, usable_workspace(workspace, tensors))


def plan_quant_matmul(
    entry: Entry, target: Target, tensors: Arguments, transpose_x1: bool, transpose_x2: bool, group_size: int | None
) -> QuantMatmulPlan | NothingToDo:
    """Check a call, issue its warnings and return its plan."""
    descs = [None if tensor is None else tensor.desc for tensor in tensors]
    problem = check(entry, target, transpose_x1, transpose_x2, group_size, *descs)
    if problem is None:
        return NothingToDo()
    for message in problem.warnings:
        warn(message)
    return QuantMatmulPlan(problem, tensors)
