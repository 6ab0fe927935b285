"""The outputs that a correct chip's quantizer may give, since its divide is promised only to 1 ULP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.cases import Case
from quantemu.diagnosis.causes.candidate import LAST_BIT, Candidate
from quantemu.diagnosis.jobs_of import quantizer_of, scale_owners
from quantemu.diagnosis.nudges import NUDGES, nudged_divide
from quantemu.diagnosis.outputs import Output, as_codes, differing
from quantemu.formats import ELEMENTS
from quantemu.jobs import ConvertJob, Op, Quantize
from quantemu.layouts import unpack_nibbles
from quantemu.ops.quantizers.base import Quantizer
from quantemu.reference.casts import quantize
from quantemu.reference.steps import OPERATIONS
from quantemu.reference.trace import Indices, pick

_MOST_MOVED = 0.25  # of the codes. A last bit moves only those at a tie, so more than this is something else.


def _codes(job: ConvertJob) -> NDArray[Any]:
    _kernels.convert(job)
    return unpack_nibbles(as_codes(job.out)) if ELEMENTS[job.store.dtype].bits == 4 else as_codes(job.out)


def _nearest_codes(job: ConvertJob, wanted: NDArray[Any]) -> NDArray[Any]:
    """Return a job's codes, with the wanted ones wherever an error in the element's own divide gives them."""
    assert isinstance(job.store, Quantize)
    codes = _codes(job)
    wrong = codes != wanted
    if all(step.op is not Op.DIVIDE for step in job.steps) or np.count_nonzero(wrong) > 64 + _MOST_MOVED * wrong.size:
        return codes
    at = np.nonzero(wrong)
    for ulps in NUDGES[1:]:
        values = job.x[at].astype(np.float32)
        for step in job.steps:
            operand = pick(step.values, at[0], at[1] // step.tile[0], at[2] // step.tile[1])
            values = (nudged_divide(ulps) if step.op is Op.DIVIDE else OPERATIONS[step.op])(values, operand)
        codes[at] = np.where(quantize(values, job.store) == wanted[at], wanted[at], codes[at])
    return codes


def _run(quantizer: Quantizer, errors: Sequence[int], wanted: NDArray[Any] | None) -> dict[str, NDArray[Any]]:
    """Return the outputs' codes when the divides that work out a scale are off by `errors`, in their order."""
    divides = cycle(map(nudged_divide, errors))
    arrays, parts, done = quantizer.allocate(), [], 0
    for job in quantizer.jobs(arrays, lambda dividend, divisor: next(divides)(dividend, divisor)):
        assert isinstance(job, ConvertJob)
        own = None if wanted is None else wanted.reshape(-1)[done : done + job.x.size].reshape(job.x.shape)
        parts.append((_codes(job) if own is None else _nearest_codes(job, own)).reshape(-1))
        done += job.x.size
    arrays[0] = np.concatenate(parts).reshape(quantizer.x.shape)
    return {result.name: as_codes(array) for result, array in zip(quantizer.results, arrays, strict=True)}


def _count_divides(quantizer: Quantizer) -> tuple[int, bool]:
    """Return how many divides go into one scale, and whether each element has one too."""
    calls: list[None] = []

    def divide(dividend: Any, divisor: Any) -> Any:
        calls.append(None)
        return np.divide(dividend, divisor)

    jobs = quantizer.jobs(quantizer.allocate(), divide)
    return len(calls) // len(jobs), any(step.op is Op.DIVIDE for step in getattr(jobs[0], "steps", ()))


def divide_last_bit(case: Case, golden: Sequence[Output], dump: Sequence[Output]) -> Iterator[Candidate]:
    quantizer = quantizer_of(case)
    if quantizer is None:
        return
    count, divides_elements = _count_divides(quantizer)
    if not count and not divides_elements:
        return
    shape, codes_name = quantizer.x.shape, quantizer.results[0].name
    wanted = dump[0].codes if dump[0].name == codes_name else None
    # What shares a scale is explained as a whole or not at all. With given scales, a row is.
    groups = scale_owners(quantizer)
    if groups is None:
        groups = np.broadcast_to(np.arange(np.prod(shape[:-1], dtype=int)).reshape(*shape[:-1], 1), shape)
    owners = [groups if o.name == codes_name else np.arange(o.codes.size).reshape(o.codes.shape) for o in golden]

    def predict(rows: Indices | None) -> list[Output]:
        """Return the golden, with the dump's bits in each group that can have them."""
        reached = np.zeros(groups.flat[-1] + 1, np.bool_)
        for errors in product(NUDGES, repeat=count):
            codes, fits = _run(quantizer, errors, wanted), np.ones_like(reached)
            for output, owner in zip(dump, owners, strict=True):
                fits[owner[differing(replace(output, codes=codes[output.name]), output)]] = False
            reached |= fits
        triples = zip(golden, dump, owners, strict=True)
        return [replace(ours, codes=np.where(reached[at], theirs.codes, ours.codes)) for ours, theirs, at in triples]

    yield Candidate((LAST_BIT,), "a divide was off by one unit in the last place", predict, possible_on_chip=True)
