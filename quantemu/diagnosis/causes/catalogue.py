"""Which candidates are tried for which operator."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantemu.cases import Case
from quantemu.chips import ASCEND_910B, SOCS
from quantemu.diagnosis.causes.arithmetic_faults import arithmetic_faults
from quantemu.diagnosis.causes.candidate import Candidate, Cause
from quantemu.diagnosis.causes.divide_last_bit import divide_last_bit
from quantemu.diagnosis.causes.gelu_last_bit import gelu_last_bit
from quantemu.diagnosis.causes.layout_faults import layout_faults, output_faults
from quantemu.diagnosis.causes.lost_bits import lost_bits
from quantemu.diagnosis.causes.model import Model
from quantemu.diagnosis.causes.other_calls import other_matmuls, other_quantizers
from quantemu.diagnosis.causes.search import Target, search
from quantemu.diagnosis.causes.split_k import could_split, split_note, splits
from quantemu.diagnosis.jobs_of import matmul_job
from quantemu.diagnosis.outputs import Output
from quantemu.errors import QuantemuWarning
from quantemu.jobs import MatmulJob


class Search(NamedTuple):
    causes: tuple[Cause, ...]
    tried: tuple[str, ...]
    split_k: str | None


def find_causes(case: Case, golden: Sequence[Output], dump: Sequence[Output]) -> Search:
    """Search for what turns the golden outputs into the dumped ones, which differ from them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", QuantemuWarning)  # they would be about calls that the user never made
        if job := matmul_job(case):
            return _of_matmul(case, job, _as_problems(golden[0], job), _as_problems(dump[0], job))
        whole = Target(golden, dump)
        candidates = (*other_quantizers(case, golden), *output_faults(golden), *divide_last_bit(case, golden, dump))
        return Search(*search(candidates, whole, whole, lambda first: ()), None)


def _as_problems(output: Output, job: MatmulJob) -> Output:
    scales = None if output.scales is None else output.scales.reshape(-1, job.m, job.n)
    return replace(output, codes=output.codes.reshape(-1, job.m, job.n), scales=scales)


def _of_matmul(case: Case, job: MatmulJob, golden: Output, dump: Output) -> Search:
    chip, model, whole = SOCS[case.soc][0], Model(job), Target([golden], [dump])
    names = ("x1", "x2") if case.signature.is_matmul else ("x", "weight")

    def faults(base: Model) -> Iterator[Candidate]:
        yield from arithmetic_faults(base, has_both_orders=chip is ASCEND_910B)
        yield from layout_faults(base, names)
        yield from gelu_last_bit(base, dump)

    def further(first: Candidate) -> Iterator[Candidate]:
        assert first.model is not None
        return faults(first.model)

    candidates = [
        *other_matmuls(case, job),
        *lost_bits(model, dump, whole.mismatches),
        *faults(model),
        *output_faults([golden]),
        *(splits(model) if could_split(chip, job) else ()),
    ]
    causes, tried = search(candidates, whole, whole.sample(), further)
    open_question = could_split(chip, job) and not any(cause.complete for cause in causes)
    return Search(causes, tried, split_note(job, golden, dump) if open_question else None)
