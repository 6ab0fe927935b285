"""Reading a checked call's scales, offsets and bias."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B
from quantemu.formats import FP32, INT32
from quantemu.jobs import Floats, Ints
from quantemu.ops.quant_matmul.arguments import NAMES, Arguments
from quantemu.ops.quant_matmul.checks import Problem
from quantemu.ops.scale_words import Words, cut_scale

_POSITIONS = {name: position for position, name in enumerate(NAMES)}


class Inputs:
    """The side inputs of one run, each laid out as it would be beside untransposed matrices."""

    __slots__ = ("cut_scales", "problem", "tensors")

    def __init__(self, problem: Problem, tensors: Arguments, cut_scales: bool = True) -> None:
        self.problem, self.tensors, self.cut_scales = problem, tensors, cut_scales

    def array(self, name: str) -> NDArray[Any]:
        problem, tensor = self.problem, self.tensors[_POSITIONS[name]]
        assert tensor is not None
        array = tensor.array(name)
        if name in problem.swaps:
            array = array.swapaxes(problem.swaps[name] - 1, problem.swaps[name])
        return array[0, :1] if problem.first_scale_only and name == "x2Scale" else array

    def check_unread(self, name: str) -> bool:
        """Return whether a tensor that the chip never reads has data. If so, it must fit its buffer like any other."""
        tensor = self.tensors[_POSITIONS[name]]
        return tensor is not None and tensor.data is not None and tensor.checked_data(name) is not None

    def floats(self, name: str) -> Floats:
        array = self.array(name)
        return array if self.problem.descs[name].dtype is FP32 else array.astype(np.float32)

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
        return Words.split(self.array(name))

    def cut(self, bits: NDArray[Any]) -> Floats:
        """Return float32 bit patterns as Fixpipe holds them, with ten fraction bits."""
        return cut_scale(bits) if self.cut_scales else bits.view(np.float32)

    def shifts(self, words: Words) -> Ints | None:
        return words.shifts if self.problem.target.chip is ASCEND_910B else None
