"""The known causes of a mismatch, and the search for those that give a dump's bits."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from quantemu.chips import OPTIONS, SOCS, Chip
from quantemu.diagnosis.causes.arithmetic import arithmetic_faults
from quantemu.diagnosis.causes.last_bit import last_bit
from quantemu.diagnosis.causes.layout import operand_faults, output_faults
from quantemu.diagnosis.causes.scale_words import untruncated_scales
from quantemu.diagnosis.causes.search import Candidate, Cause, RowSample, candidate, search
from quantemu.diagnosis.causes.split_k import could_split, split_note, splits
from quantemu.diagnosis.outputs import CodedArray
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.errors import AclnnError

__all__ = ["Cause", "find_causes"]


def _other_chips(pipeline: Pipeline) -> Iterator[Candidate]:
    for chip in Chip:
        if pipeline.jobs and chip is not SOCS[pipeline.case.soc][0]:
            with suppress(AclnnError):  # that chip would refuse the call
                other = pipeline.variant(replace(pipeline.case, soc=chip.value))
                if other.row_shape == pipeline.row_shape:
                    yield candidate("other chip", f"it had run on {chip}", other)


def _outline(record: Any) -> Any:
    """Return a job, or a part of one, without its arrays."""
    return tuple(map(_outline, record)) if isinstance(record, tuple) else isinstance(record, np.ndarray) or record


def _has_option(pipeline: Pipeline, name: str) -> bool:
    variants = (pipeline.variant(pipeline.case.with_options(**{name: value})) for value in OPTIONS[name])
    return len({_outline(variant.jobs) for variant in variants}) > 1


def find_causes(
    pipeline: Pipeline, golden: Sequence[CodedArray], dump: Sequence[CodedArray], sizes: Mapping[str, int]
) -> tuple[tuple[Cause, ...], tuple[str, ...], str | None]:
    """Search for what turns the golden outputs into the dumped ones, whose leading `sizes` elements differ somewhere.

    Return the causes, the names of all that were tried, and a remark on split-K if that remains an open question.
    """
    whole = RowSample(golden, dump, {name: size for name, size in sizes.items() if size}, pipeline.row_shape)
    options = {name for name in ("scale_order", "mx_output_group") if pipeline.matmul and _has_option(pipeline, name)}

    def faults(base: Pipeline) -> Iterator[Candidate]:
        if base.jobs:
            yield from arithmetic_faults(base, options)
            yield from operand_faults(base)
            yield from last_bit(base, is_unchanged=base is pipeline)

    candidates = [
        *_other_chips(pipeline),
        *untruncated_scales(pipeline, whole),
        *faults(pipeline),
        *output_faults(golden, whole),
        *splits(pipeline),
    ]
    causes, tried = search(candidates, whole, faults)
    is_open = could_split(pipeline) and not any(cause.complete for cause in causes)
    return causes, tried, split_note(pipeline, whole) if is_open else None
