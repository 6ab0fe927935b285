"""What all quantizers have in common: checked inputs that imply outputs and kernel jobs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.jobs import Bytes, ConvertJob, ExtremesJob, Floats, MxJob, Step
from quantemu.layouts import ceil_div
from quantemu.ops.results import Result
from quantemu.tensor import OutputBuffer, Tensor

Divide = Callable[[Any, Any], Any]
Job = ConvertJob | MxJob


class Quantizer(ABC):
    """Making one checks a call's inputs and attributes, and reads no data."""

    x: Tensor
    inputs: list[tuple[str, Tensor | None]]
    results: list[Result]  # the codes first

    @abstractmethod
    def jobs(self, outputs: list[NDArray[Any]], divide: Divide = np.divide) -> list[Job]:
        """Fill in the float32 scales and offsets among `outputs`, and return the jobs that would fill the rest.

        `outputs` are in the form of `Result.allocate`, and x is not empty. `divide` does each division that the chip
        does while it works out a scale. Call this inside `ieee_mode`, with NumPy's floating-point errors ignored.
        """

    def allocate(self) -> list[NDArray[Any]]:
        """Return new outputs. An empty x writes none of them, so then they are zeros."""
        unwritten = not self.x.desc.size
        return [result.allocate(unwritten) for result in self.results]

    def fill(self, outputs: list[NDArray[Any]]) -> None:
        """Compute the outputs, under the same conditions as `jobs`."""
        for job in self.jobs(outputs):
            _kernels.run_job(job)


class QuantizerPlan:
    """A quantizer with the caller's outputs."""

    workspace_size = 0

    def __init__(self, quantizer: Quantizer, *outputs: Tensor) -> None:
        self.quantizer = quantizer
        self.outputs = [(r.name, r.check(tensor)) for r, tensor in zip(quantizer.results, outputs, strict=True)]

    def run(self, workspace: Bytes | None) -> None:
        if not self.quantizer.x.desc.size:
            return
        others, arrays = list(self.quantizer.inputs), []
        with ExitStack() as stack:
            for name, tensor in self.outputs:
                arrays.append(stack.enter_context(OutputBuffer(tensor, name, others, contiguous=True)))
                others.append((name, tensor))
            self.quantizer.fill(arrays)


def find_extremes(x: NDArray[Any], steps: tuple[Step, ...], tile: tuple[int, int]) -> tuple[Floats, Floats]:
    """Return the highest and the lowest of steps(x) in each tile."""
    problems, m, n = x.shape
    out = np.empty((2, problems, ceil_div(m, tile[0]), ceil_div(n, tile[1])), np.float32)
    _kernels.extremes(ExtremesJob(x, steps, tile, out))
    return out[0], out[1]


def largest_magnitude(highest: Floats, lowest: Floats) -> Floats:
    """Return amax from the extremes. It is NaN where they are."""
    amax: Floats = np.maximum(np.abs(highest), np.abs(lowest))
    return amax
