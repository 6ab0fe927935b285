"""The outputs of a call that is nearly the case's: on the other chip, or with another attribute or scale."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case, CaseTensor
from quantemu.chips import ASCEND_910B, ASCEND_950, SOCS, Chip
from quantemu.diagnosis.causes.candidate import Candidate, modelled
from quantemu.diagnosis.causes.model import Model
from quantemu.diagnosis.jobs_of import matmul_job
from quantemu.diagnosis.outputs import Output, as_codes
from quantemu.diagnosis.tensors import logical_outputs
from quantemu.errors import AclnnError
from quantemu.formats import E8M0
from quantemu.jobs import MX_BLOCK, MatmulJob, SplitSum
from quantemu.layouts import mx_scale_shape
from quantemu.ops.mx_rules import SCALE_ALGS
from quantemu.ops.scale_words import build_scale_words

_DROPPED_BITS = np.uint64(0x1FFF)
_KEPT = "the scale kept all 23 fraction bits, where Fixpipe keeps 10"
_ROUNDED = "the scale was rounded to 10 fraction bits, as by roundMode 1, where it should be truncated"

Variant = tuple[str, str, Case]  # a cause's name and detail, and the call


def _other_chip(case: Case) -> Chip:
    return ASCEND_950 if SOCS[case.soc][0] is ASCEND_910B else ASCEND_910B


def _variants(case: Case) -> Iterator[Variant]:
    chip = _other_chip(case)
    yield "other chip", f"it had run on {chip}", replace(case, soc=chip.value)
    if "scaleAlg" in case.attributes:
        for algorithm in SCALE_ALGS[next(iter(case.outputs.values())).dtype]:
            if algorithm != case.attributes["scaleAlg"]:
                limit = {"dstTypeMax": 0.0} if "dstTypeMax" in case.attributes else {}
                other = case.with_attributes(scaleAlg=algorithm, **limit)
                yield "other scaleAlg", f"the MX scales were chosen as by scaleAlg {algorithm}", other


def _with_dropped_bits(words: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(words | as_codes(np.ascontiguousarray(scale)) & _DROPPED_BITS)


def _repacked(case: Case) -> Iterator[tuple[str, Case]]:
    """Where torch_npu packed a float32 scale, the case still has the bits that the word lacks."""
    if "x2Scale" in case.unpacked:
        words = case.inputs["x2Scale"]
        scale = case.unpacked["x2Scale"].array()
        scale = scale.reshape(words.shape if scale.size > 1 else ())
        rounded = words.codes() >> np.uint64(32) << np.uint64(32) | build_scale_words(scale, None, 1).astype(np.uint32)
        for detail, codes in ((_KEPT, _with_dropped_bits(words.codes(), scale)), (_ROUNDED, rounded)):
            yield detail, case.with_inputs(x2Scale=words.with_array(codes.reshape(words.shape)))


def other_matmuls(case: Case, job: MatmulJob) -> Iterator[Candidate]:
    for name, detail, variant in _variants(case):
        with suppress(AclnnError):  # that chip would refuse the call
            if other := matmul_job(variant):
                yield modelled(name, detail, Model(other))
    if isinstance(job.sum, SplitSum) or any(step.fixpipe for step in job.steps):
        for detail, variant in list(_repacked(case)) or [(_KEPT, case)]:
            if other := matmul_job(variant, cut_scales=False):
                yield modelled("untruncated scale", detail, Model(other))


def _given(name: str, detail: str, outputs: Sequence[Output]) -> Candidate:
    return Candidate((name,), detail, lambda rows: outputs)


def other_quantizers(case: Case, golden: Sequence[Output]) -> Iterator[Candidate]:
    variants = list(_variants(case))
    if case.attributes.get("blocksize") == MX_BLOCK:
        scales = CaseTensor.empty(E8M0, mx_scale_shape(case.inputs["x"].shape, case.attributes["axis"], 2 * MX_BLOCK))
        wide = replace(case.with_attributes(blocksize=2 * MX_BLOCK), outputs={**case.outputs, "mxscaleOut": scales})
        variants.append(("MX group size", "one scale served 64 outputs", wide))
    for name, detail, variant in variants:
        with suppress(AclnnError):
            outputs = {output.name: output for output in logical_outputs(variant, variant.run())}
            yield _given(name, detail, [outputs.get(output.name, output) for output in golden])
    if case.operator.startswith("aclnnTransQuantParam"):
        (words,), scale = golden, case.inputs["scale"].array()
        offset = case.inputs["offset"].array() if "offset" in case.inputs else None
        cut, rounded = (build_scale_words(scale, offset, mode).reshape(words.codes.shape) for mode in (0, 1))
        for detail, codes in (
            (_KEPT, _with_dropped_bits(cut, scale)),
            (_ROUNDED, rounded),
            ("the scale was truncated, as by roundMode 0, where it should be rounded", cut),
        ):
            yield _given("untruncated scale", detail, [replace(words, codes=codes)])
