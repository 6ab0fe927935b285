"""A checked call, and the reading of its scales, offsets and bias."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, Target
from quantemu.formats import FP32, INT32, DType
from quantemu.jobs import Floats, Ints, Operand
from quantemu.layouts import Shape
from quantemu.ops.operands import MatrixLayout
from quantemu.ops.plan import Run
from quantemu.ops.scale_words import Words, cut_scale, word_shifts
from quantemu.tensor import TensorDesc


@dataclass(frozen=True, eq=False)
class Problem:
    """A legal call, without its data."""

    target: Target
    batch: Shape
    count: int  # of matrices in out
    m: int
    n: int
    k: int
    x1_dtype: DType  # after unpacking
    x1: MatrixLayout
    x2: MatrixLayout
    out_dtype: DType
    descs: dict[str, TensorDesc]  # of the tensors in use, by key
    swaps: dict[str, int]  # see check_side_inputs
    first_scale_only: bool  # a (1, n) x2Scale, which the chip takes for a per-tensor one


class Inputs:
    """The inputs of one run. Each side input is laid out as it would be beside untransposed matrices."""

    __slots__ = ("problem", "run")

    def __init__(self, problem: Problem, run: Run) -> None:
        self.problem, self.run = problem, run

    def called(self, name: str) -> str:
        """Return the operator's own name for one of QuantMatmul's inputs."""
        return name

    def weight(self) -> Operand:
        return self.problem.x2.operand(self.run.inputs["x2"], "x2")

    def array(self, name: str) -> NDArray[Any]:
        problem = self.problem
        array: NDArray[Any] = self.run.inputs[name].array(name)
        if name in problem.swaps:
            array = array.swapaxes(problem.swaps[name] - 1, problem.swaps[name])
        return array[0, :1] if problem.first_scale_only and name == "x2Scale" else array

    def floats(self, name: str) -> Floats:
        return self.run.widen(self.array(name))

    def token_scales(self) -> Floats:
        """Return x1Scale as a column."""
        scales = self.array("x1Scale")
        return scales[:, None] if scales.ndim == 1 else scales

    def integer_bias(self) -> Ints | None:
        bias = self.problem.descs.get("bias")
        return self.array("bias") if bias is not None and bias.dtype is INT32 else None

    def float_bias(self) -> Floats | None:
        bias = self.problem.descs.get("bias")
        return self.floats("bias") if bias is not None and bias.dtype is not INT32 else None

    def batched(self, name: str, rank: int) -> NDArray[Any]:
        """Return a scale with its matrix's batch axes, which come before its last `rank`, broadcast and made one."""
        array = self.array(name)
        own, count = array.shape[-rank:], prod(array.shape[:-rank])
        if count not in (1, self.problem.count):
            array = np.broadcast_to(array, (*self.problem.batch, *own))
        return array.reshape(-1, *own)

    def words(self, name: str) -> Words:
        """Return scale words. The NumPy API may give their float32 scales instead, which spares it the packing."""
        array = self.array(name)
        return Words.of_floats(array) if self.problem.descs[name].dtype is FP32 else Words.split(array)

    def cut(self, bits: NDArray[Any]) -> Floats:
        """Return float32 bit patterns as Fixpipe holds them, with ten fraction bits."""
        return self.run.derive(cut_scale, bits) if self.run.cut_scales else bits.view(np.float32)

    def shifts(self, words: Words) -> Ints | None:
        shifts = words.may_shift and self.problem.target.chip is ASCEND_910B
        return self.run.derive(word_shifts, words.high) if shifts else None
