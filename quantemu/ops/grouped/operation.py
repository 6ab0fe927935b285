"""The grouped operator as one kernel job, and the plan that writes it to a caller's tensors."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.chips import Target
from quantemu.errors import AclnnError
from quantemu.formats import E8M0, DType
from quantemu.jobs import GELU, MX_BLOCK, Bytes, CubeSum, MatmulJob, MxQuantize, MxRule
from quantemu.ops.checks import given_tensor
from quantemu.ops.operands import MatrixLayout, usable_workspace
from quantemu.ops.results import Result
from quantemu.tensor import OutputBuffer, Tensor, TensorDesc, describe


@lru_cache(1024)
def _layouts(x: TensorDesc, weight: TensorDesc, transposed: bool) -> tuple[MatrixLayout, MatrixLayout]:
    experts = weight.shape[:1]
    return (
        MatrixLayout(x, x.dtype, experts, k_axis=-1),
        MatrixLayout(weight, weight.dtype, experts, k_axis=-2, folded=transposed, c0=weight.storage_shape[-1]),
    )


@dataclass
class GroupedMatmul:
    """Checked inputs and attributes."""

    target: Target
    x: Tensor
    group_list: Tensor
    weight: Tensor
    weight_scale: Tensor
    x_scale: Tensor
    y_dtype: DType
    rule: MxRule
    lists_counts: bool  # groupList holds each expert's row count, not the end of its rows
    transposed: bool

    @property
    def results(self) -> tuple[Result, Result]:
        m, n = self.x.shape[0], self.weight.shape[2]
        return Result("y", self.y_dtype, (m, n)), Result("yScale", E8M0, (m, n // 64, 2))

    @property
    def is_empty(self) -> bool:
        return not (self.x.desc.size and self.weight.desc.size)

    def row_ends(self) -> list[int]:
        """Read groupList, and return where each expert's rows end."""
        entries: list[int] = self.group_list.array("groupList").tolist()
        ends = list(accumulate(entries)) if self.lists_counts else entries
        m, previous = self.x.shape[0], 0
        for expert, end in enumerate(ends):
            if not previous <= end <= m:
                seen = f"got groupList[{expert}] = {entries[expert]}"
                if end > m:
                    total = f", which makes {end} rows in all" if self.lists_counts else ""
                    raise AclnnError(f"groupList must not pass the M = {m} rows of x, {seen}{total}")
                if entries[expert] < 0:
                    raise AclnnError(f"groupList must not be negative, {seen}")
                raise AclnnError(
                    f"groupList must not fall when groupListType is 0, {seen} after {previous}; "
                    "row counts need groupListType 1"
                )
            previous = end
        return ends

    def stored_weight_scale(self) -> Tensor:
        """Return the tensor that the scales are read from. The chip takes a transposed one to be dense."""
        scale = self.weight_scale
        if not self.transposed or scale.desc.from_numpy:
            return scale
        experts, pairs, n, _ = scale.shape
        strides = (n * pairs * 2, *scale.strides[1:])
        return Tensor(describe(E8M0, (experts, pairs, n, 2), strides, scale.offset), scale.data)

    def job(self, y: NDArray[Any], y_scale: NDArray[Any], row_ends: list[int]) -> MatmulJob:
        """Return the job for outputs in the form of `Result.allocate`. They need not have the unowned rows."""
        m, (_, k, n) = len(y), self.weight.shape
        left, right = _layouts(self.x.desc, self.weight.desc, self.transposed)
        options = self.target.options
        cube = CubeSum(
            options.accumulator,
            a_scales=self.x_scale.array("xScaleOptional").view(np.uint8)[None, :m],
            b_scales=self.stored_weight_scale().array("weightScale").view(np.uint8).swapaxes(1, 2),
            accumulator_bits=options.accumulator_bits,
        )
        scales = y_scale.view(np.uint8).reshape(1, m, n // MX_BLOCK)
        store = MxQuantize(self.y_dtype, self.rule, scales, options.mx_output_group)
        a, b = left.operand(self.x, "x"), right.operand(self.weight, "weight")
        return MatmulJob(a, b, m, n, k, cube, (GELU,), store, y[None], np.array(row_ends, np.int64))


def _first_rows(tensor: Tensor, name: str, rows: int) -> Tensor:
    data, desc = tensor.checked_data(name), tensor.desc
    if rows == desc.shape[0]:
        return tensor
    if desc.is_array:
        return given_tensor(data[:rows], name, desc.dtype)
    return Tensor(describe(desc.dtype, (rows, *desc.shape[1:]), desc.strides, desc.offset), data)


class GroupedPlan:
    """The operator with the caller's outputs."""

    def __init__(self, operation: GroupedMatmul, y: Tensor, y_scale: Tensor) -> None:
        self.operation = operation
        y_result, scale_result = operation.results
        self.y, self.y_scale = y_result.check(y), scale_result.check(y_scale)
        x = operation.x
        self.workspace_size: int = 0 if operation.is_empty else _kernels.workspace_size(x.dtype, *x.shape)

    def job(self) -> MatmulJob:
        """Return the job of a call that isn't empty, without running it. It writes to new arrays of zeros."""
        y, y_scale = (result.allocate(zeros=True) for result in self.operation.results)
        return self.operation.job(y, y_scale, self.operation.row_ends())

    def run(self, workspace: Bytes | None) -> None:
        operation = self.operation
        if operation.is_empty:
            return
        ends = operation.row_ends()
        inputs = [
            ("x", operation.x),
            ("groupList", operation.group_list),
            ("weight", operation.weight),
            ("weightScale", operation.stored_weight_scale()),
            ("xScaleOptional", operation.x_scale),
        ]
        for name, tensor in inputs:
            tensor.checked_data(name)
        # Only owned rows are staged and written, so the rest keep their bytes whatever the strides.
        y, y_scale = _first_rows(self.y, "y", ends[-1]), _first_rows(self.y_scale, "yScale", ends[-1])
        if not ends[-1]:
            return
        with (
            OutputBuffer(y, "y", [*inputs, ("yScale", y_scale)]) as codes,
            OutputBuffer(y_scale, "yScale", inputs, contiguous=True) as scales,
        ):
            workspace = usable_workspace(workspace, [y, y_scale, *(tensor for _, tensor in inputs)])
            _kernels.matmul(operation.job(codes, scales, ends), workspace)
