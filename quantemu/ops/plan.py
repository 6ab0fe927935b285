"""What phase 1 of every operator produces, and the one way to run it."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from math import prod
from operator import methodcaller
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu._kernels.template import Template, Unbindable
from quantemu.errors import QuantemuWarning
from quantemu.formats import ELEMENTS, DType
from quantemu.jobs import Bytes, ExtremesJob, Floats, Job, Op, Role, Step
from quantemu.layouts import Shape, unpack_nibbles
from quantemu.tensor import OutputBuffer, Tensor, TensorDesc
from quantemu.tensor.data import LARGEST_SIZE

T = TypeVar("T")
Array = NDArray[Any]
Divide = Callable[[Any, Any], Any]

_FLOAT32 = np.dtype(np.float32)
_as_float32: Callable[[Array], Floats] = methodcaller("astype", _FLOAT32)
_SMALL_WORKSPACE = 1 << 16  # up to here, allocating costs less than testing for overlap


class Result(NamedTuple):
    """One output's dtype and shape."""

    dtype: DType
    shape: Shape
    carries: DType | None = None  # the 4-bit dtype of which each 32-bit element holds eight codes

    def allocate(self, zeros: bool = False) -> Array:
        """Return an array for a kernel to fill, with 4-bit codes two to a byte."""
        element, shape = ELEMENTS[self.dtype], self.shape
        make = np.zeros if zeros else np.empty
        try:
            if element.bits == 4:
                return make((*shape[:-1], shape[-1] // 2), np.uint8)
            return make(shape, element.array_type)
        except ValueError:
            if prod(filter(None, shape)) < LARGEST_SIZE:
                raise
        raise MemoryError(f"a result of shape {shape} is too large to allocate")

    def logical(self, filled: Array) -> Array:
        """Return an array from `allocate` with one value to an element."""
        element = ELEMENTS[self.dtype]
        return unpack_nibbles(filled).view(element.array_type) if element.bits == 4 else filled


class Run:
    """The data of one run, by key. Every input that is read is known to fit its buffer."""

    __slots__ = ("cut_scales", "derived", "divide", "inputs", "outputs")

    def __init__(
        self, inputs: dict[str, Any], outputs: dict[str, Array], divide: Divide = np.divide, cut_scales: bool = True
    ) -> None:
        self.inputs = inputs  # a Tensor, or a list of them
        self.outputs = outputs  # in the form of `Result.allocate`
        # Diagnosis asks what if: a divide that works out a scale were off, or Fixpipe kept all of a scale's bits.
        self.divide, self.cut_scales = divide, cut_scales
        self.derived: list[tuple[Any, ...]] = []

    def array(self, key: str) -> Array:
        array: Array = self.inputs[key].array(key)
        return array

    def floats(self, key: str) -> Floats:
        return self.widen(self.array(key))

    def widen(self, array: Array) -> Floats:
        return array if array.dtype is _FLOAT32 else self.derive(_as_float32, array)

    def derive(self, function: Callable[[Array], T], array: Array) -> T:
        """Apply a pure function, which returns a new array or None, in a way that a template can repeat."""
        result = function(array)
        self.derived.append((function, array, result))
        return result


def no_jobs(run: Run) -> Iterable[Job]:
    return ()


class Schedule(NamedTuple):
    """What an operator's check returns. The default has nothing to do.

    `jobs` may be a generator, which is resumed once its last job has run. It must raise before any job that writes to
    an output. It runs in IEEE mode, with NumPy's floating-point errors ignored.
    """

    jobs: Callable[[Run], Iterable[Job]] = no_jobs
    workspace_size: int = 0
    mode: str = ""  # the name of the Mode that the call is in
    writes_all: bool = True  # False if some elements may keep their bytes, as in rows that no expert owns
    contiguous: bool = True  # False if outputs need only have a dense last axis
    # True if `jobs` only returns a list, and no data decides anything in it but through an array. Then a repeated call
    # binds a template instead, provided that the arrays are views of its tensors, constants or from `Run.derive`.
    static: bool = False


@dataclass(slots=True)
class Checked:
    """A legal call, without its data."""

    schedule: Schedule
    inputs: Mapping[str, Any]  # the layout of each, or a tuple of them; None for one that is never read
    outputs: Mapping[str, TensorDesc]  # those that the caller gave
    results: Mapping[str, Result]
    warnings: tuple[str, ...]
    runs: int = 0
    template: Template | None = None  # made by the second run, so that a call made once doesn't pay for it


@cache
def _member_names(key: str, count: int) -> list[str]:
    return [key] if count == 1 else [f"{key}[{at}]" for at in range(count)]


def _bound(tensor: Tensor, layout: TensorDesc, name: str) -> Tensor:
    """Return the tensor as phase 1 saw it, even if its descriptor has been changed since."""
    if tensor.desc is not layout:
        tensor = Tensor(layout, tensor.data)
    tensor.checked_data(name)
    return tensor


class Plan:
    """A checked call with its tensors, whose data it reads only when it runs, which may be many times."""

    __slots__ = ("checked", "tensors")

    def __init__(self, checked: Checked, tensors: dict[str, Any]) -> None:
        self.checked, self.tensors = checked, tensors

    @property
    def workspace_size(self) -> int:
        return self.checked.schedule.workspace_size

    @property
    def mode(self) -> str:
        return self.checked.schedule.mode

    @property
    def results(self) -> Mapping[str, Result]:
        return self.checked.results

    @property
    def fills_outputs(self) -> bool:
        schedule = self.checked.schedule
        return schedule.writes_all and schedule.jobs is not no_jobs

    def allocate(self) -> list[Array]:
        """Return new outputs. What the call won't write is zero."""
        zeros = not self.fills_outputs
        return [result.allocate(zeros) for result in self.checked.results.values()]

    def compute(self, outputs: list[Array] | None = None) -> list[Array]:
        """Run into new arrays, or into `outputs` of that form, which overlap nothing. Return them."""
        outputs = self.allocate() if outputs is None else outputs
        if self.checked.schedule.jobs is not no_jobs:
            self._execute(self._inputs(), outputs, None)
        return outputs

    def run(self, workspace: Bytes | None = None) -> None:
        """Write the caller's outputs, or raise before writing any. With no workspace, allocate what is needed."""
        schedule = self.checked.schedule
        if schedule.jobs is no_jobs:
            return
        inputs = self._inputs()
        others = [(key, t) for key, given in inputs.items() for t in (given if type(given) is list else (given,)) if t]
        buffers = []
        for key, layout in self.checked.outputs.items():
            tensor = _bound(self.tensors[key], layout, key)
            buffers.append(OutputBuffer(tensor, key, others, schedule.contiguous, keep=not schedule.writes_all))
            others.append((key, tensor))
        self._execute(inputs, [buffer.array for buffer in buffers], _usable(workspace, others))
        for buffer in buffers:
            buffer.flush()

    def jobs(self, outputs: list[Array] | None = None, **what_if: Any) -> Iterator[Job]:
        """Yield the jobs, which would write as `compute` does. `what_if` is Run's.

        Only an ExtremesJob is run, when the next job is asked for, since that one's scales follow from it.
        """
        if self.checked.schedule.jobs is no_jobs:
            return
        run = Run(self._inputs(), dict(zip(self.results, outputs or self.allocate(), strict=True)), **what_if)
        with exact_arithmetic():
            jobs = iter(self.checked.schedule.jobs(run))
            job = next(jobs, None)
        while job is not None:
            yield job
            with exact_arithmetic():
                if isinstance(job, ExtremesJob):
                    _kernels.run_job(job)
                job = next(jobs, None)

    def _inputs(self) -> dict[str, Any]:
        inputs = {}
        for key, layout in self.checked.inputs.items():
            given = self.tensors[key]
            if type(layout) is tuple:
                members = zip(given, layout, _member_names(key, len(layout)), strict=True)
                given = [member and _bound(member, own, name) for member, own, name in members]
            elif layout is not None:
                if given.desc is not layout or not layout.is_array or given.data is None:
                    given = _bound(given, layout, key)
            elif type(given) is list or given.data is None:
                continue
            else:  # the chip never reads it, but data that is there must fit like any other
                given.checked_data(key)
            inputs[key] = given
        return inputs

    def _execute(self, inputs: dict[str, Any], outputs: list[Array], workspace: Bytes | None) -> None:
        checked = self.checked
        if checked.template is not None:
            try:
                jobs = checked.template.bind(inputs, outputs)
            except Unbindable:
                pass
            else:
                for job in jobs:
                    _kernels.run_job(job, workspace)
                return
        checked.runs += 1
        with _kernels.ieee_mode(), np.errstate(all="ignore"):
            run = Run(inputs, dict(zip(checked.results, outputs, strict=True)))
            listed = checked.schedule.jobs(run)
            # A template finds its buffers by position, so it is made only if no unread input lacks its data.
            if checked.schedule.static and checked.runs == 2 and len(inputs) == len(checked.inputs):
                with suppress(Unbindable):
                    checked.template = Template(listed, inputs, outputs, run.derived)
            for job in listed:
                _kernels.run_job(job, workspace)


def _usable(workspace: Bytes | None, tensors: Iterable[tuple[str, Tensor]]) -> Bytes | None:
    """Return `workspace`, or None, which has the kernel allocate its own, if it may overlap one of `tensors`."""
    if workspace is None or len(workspace) <= _SMALL_WORKSPACE:
        return None
    return None if any(np.may_share_memory(workspace, tensor.data) for _, tensor in tensors) else workspace


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Compute by IEEE 754 and in silence, whatever floating-point mode and NumPy error settings the caller is in."""
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        yield


def constant_step(op: Op, value: float, role: Role = Role.CONSTANT) -> Step:
    """Return a step that is named after its one value."""
    with exact_arithmetic():
        return Step(f"{value:g}", op, np.broadcast_to(np.float32(value), ()), role=role)


def warn(message: str) -> None:
    """Issue a QuantemuWarning against the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "quantemu":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QuantemuWarning, stacklevel=level)
