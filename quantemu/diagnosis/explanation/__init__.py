"""One output element's way through every rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantemu import _kernels
from quantemu.cases import Case, CaseError
from quantemu.cases.attributes import is_ints
from quantemu.diagnosis.explanation.matmul import trace_matmul
from quantemu.diagnosis.explanation.quantizers import trace_quantizer, trace_scale_word
from quantemu.diagnosis.explanation.stages import Stage
from quantemu.diagnosis.jobs_of import matmul_job, quantizer_of
from quantemu.diagnosis.records import case_record, plain
from quantemu.diagnosis.tensors import owned_rows
from quantemu.evidence import Evidence

__all__ = ["Explanation", "Stage", "explain"]


@dataclass(frozen=True)
class Explanation:
    case: Case = field(repr=False)
    output: str
    at: tuple[int, ...]
    stages: tuple[Stage, ...]  # the last is the element as it is stored

    @property
    def evidence(self) -> tuple[Evidence, ...]:
        """What the stages rest on, each once."""
        return tuple(dict.fromkeys(stage.evidence for stage in self.stages if stage.evidence))

    def to_dict(self) -> dict[str, Any]:
        stages = [
            {**stage._asdict(), "evidence": stage.evidence and {**stage.evidence._asdict(), "level": stage.level}}
            for stage in self.stages
        ]
        return dict(plain({**case_record(self.case), "output": self.output, "at": self.at, "stages": stages}))


def _flat(at: Sequence[int], name: str, shape: tuple[int, ...]) -> int:
    if len(at) != len(shape) or not all(0 <= i < length for i, length in zip(at, shape, strict=True)):
        raise CaseError(f"at must have an index from 0 for each axis of {name}, {list(shape)}, got {list(at)}")
    return int(np.ravel_multi_index(tuple(at), shape))


def explain(case: Case, at: Sequence[int]) -> Explanation:
    """Trace the element of a case's first output that has the logical index `at`, batch axes first."""
    if not is_ints(at):
        raise CaseError(f"at must be a sequence of integers, such as (3, 17), got {at!r:.60}")
    name, tensor = next(iter(case.outputs.items()))
    with _kernels.ieee_mode(), np.errstate(all="ignore"):
        if quantizer := quantizer_of(case):
            stages = trace_quantizer(quantizer, _flat(at, name, quantizer.x.shape))
        elif case.operator.startswith("aclnnTransQuantParam"):
            stages = trace_scale_word(case, _flat(at, name, tensor.shape))
        else:
            flat, job, owned = _flat(at, name, tensor.shape), matmul_job(case), owned_rows(case)
            if owned is not None and at[0] >= owned:
                raise CaseError(f"no expert owns row {at[0]}, so nothing is written there; they own the first {owned}")
            if job is None:
                raise CaseError(f"this call of {case.operator} does no arithmetic, so there is nothing to trace")
            stages = trace_matmul(job, matmul_job(case, cut_scales=False) or job, flat)
    return Explanation(case, name, tuple(map(int, at)), tuple(stages))
