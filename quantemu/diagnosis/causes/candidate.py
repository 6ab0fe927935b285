"""A hypothesis about a dump, and what is reported of one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantemu.diagnosis.causes.model import Model
from quantemu.diagnosis.outputs import Output
from quantemu.reference.trace import Indices

LAST_BIT = "1-ULP exp or divide"


class Candidate(NamedTuple):
    names: tuple[str, ...]  # several for a combination
    detail: str
    predict: Callable[[Indices | None], Sequence[Output]]  # for some rows of a matmul, or for everything
    model: Model | None = None  # if other causes can be added to it
    possible_on_chip: bool = False  # because our rule is inferred, or the chip promises less than we give
    fitted: bool = False  # it was fitted to the dump, so that matching a part of it says little


def modelled(name: str, detail: str, model: Model, *, possible_on_chip: bool = False) -> Candidate:
    return Candidate((name,), detail, lambda rows: [model.rows(rows).run()], model, possible_on_chip)


class Cause(NamedTuple):
    """A hypothesis that gives the dump's bits: all of them if `complete`."""

    name: str  # a combination's names are joined by " + "
    detail: str
    complete: bool
    match_rate: float  # the share of all compared elements on which it agrees with the dump
    explained: int  # mismatches for which it gives the dump's bits
    unexplained: int  # the other mismatches
    contradicted: int  # elements that it would change, though the dump equals the golden there
    possible_on_chip: bool  # a correct chip might show it
