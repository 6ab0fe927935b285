"""What phase 1 of every operator produces, and how it is run."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Protocol, TypeVar

import numpy as np

from quantemu import _kernels
from quantemu.errors import QuantemuWarning
from quantemu.jobs import Bytes

A = TypeVar("A")
T = TypeVar("T")


class Plan(Protocol):
    """A checked call. It holds its tensors and reads their data only when it runs, which may be many times."""

    @property
    def workspace_size(self) -> int:
        """Bytes of scratch memory that `run` can use."""

    def run(self, workspace: Bytes | None) -> None:
        """Write the outputs, or raise before writing any. With no workspace, allocate what is needed."""


class NothingToDo:
    """The plan of a call whose outputs are empty."""

    workspace_size = 0

    def run(self, workspace: Bytes | None) -> None:
        pass


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Compute by IEEE 754 and in silence, whatever floating-point mode and NumPy error settings the caller is in."""
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        yield


def exactly(function: Callable[[A], T], argument: A) -> T:
    """Call a function as if inside `exact_arithmetic`, whose generator is too slow for the path of every call."""
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        return function(argument)


def execute(plan: Plan, workspace: Bytes | None = None) -> None:
    """Run a plan."""
    exactly(plan.run, workspace)


def warn(message: str) -> None:
    """Issue a QuantemuWarning against the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "quantemu":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QuantemuWarning, stacklevel=level)
