"""compare and the evidence table, on every mode in the registry. test_explain.py does the same for explain."""

import numpy as np
import pytest
from support import plain_kernels as plain
from support.plain_kernels import F32, array

from quantemu import _kernels
from quantemu.cases import MODES, CaseError, CaseTensor, new_case
from quantemu.diagnosis import compare, explain
from quantemu.diagnosis.pipeline import Pipeline, all_steps, epilogue_of
from quantemu.evidence import EVIDENCE, evidence_for
from quantemu.jobs import MxJob, Op, RowQuantize
from quantemu.ops.operator import TensorRole
from quantemu.ops.registry import OPERATORS
from quantemu.reference import run
from quantemu.reference.activations import ChipMath, exp32

A2, A5 = "Ascend910B", "Ascend950"
LAST_BIT = "1-ULP exp or divide"
EVERY_MODE = [(name, chip.value) for name, mode in MODES.items() for chip in mode.chips]


def test_every_operator_that_computes_has_a_mode():
    lacking = {operator.family.name for operator in OPERATORS.values() if not operator.family.modes}
    assert all("Weight" in name and "Matmul" in name for name in lacking), lacking  # those only lay out a weight


@pytest.mark.parametrize(("mode", "soc"), EVERY_MODE)
def test_the_golden_matches_and_flipped_bits_are_unexplained(mode, soc):
    case = new_case(mode, soc=soc)
    dump = case.run()
    assert compare(case, dump).exact
    next(iter(dump.values())).data[40:60] ^= 0x25
    found = compare(case, dump)
    assert (found.match, found.causes) == (False, ())


@pytest.mark.parametrize(("mode", "soc"), EVERY_MODE)
def test_every_part_of_every_job_has_evidence(mode, soc):
    for job in Pipeline.of(new_case(mode, soc=soc)).jobs:
        parts = [job.rule] if isinstance(job, MxJob) else [*all_steps(job.steps), getattr(job, "sum", job.store)]
        assert {evidence_for(part) for part in (*parts, job.store)} <= set(EVIDENCE.values())


def with_idle_rows(case, owned):
    """Give the first expert `owned` rows, and the others none."""
    name = Pipeline.of(case).input_name(TensorRole.GROUP_LIST)
    groups = array(case, name).copy()
    is_counts = groups.sum() == next(iter(case.outputs.values())).shape[0]
    groups[:] = 0 if is_counts else owned
    groups[0] = owned
    return case.with_inputs(**{name: case.inputs[name].with_array(groups)})


GROUPED = [each for each in EVERY_MODE if "experts" in MODES[each[0]].choices]


@pytest.mark.parametrize(("mode", "soc"), GROUPED)
@pytest.mark.parametrize("owned", [0, 5])
def test_rows_that_no_expert_owns_may_hold_anything(mode, soc, owned):
    case = with_idle_rows(new_case(mode, soc=soc, experts=4), owned)
    dump = case.run(fill=0x3C)
    found = compare(case, dump)
    assert found.exact
    assert ("rows from 5 on" if owned else "writes nothing") in found.notes[0]
    with pytest.raises(CaseError, match="expert owns"):
        explain(case, (owned, 0))
    if owned:
        next(iter(dump.values())).data[3] ^= 0x25
        assert 0 < compare(case, dump).mismatches <= 2


def test_an_output_that_is_never_written_needs_no_dump():
    case = new_case("dequant-swiglu-static", soc=A5)
    dump = case.run(fill=0x3C)
    assert compare(case, dump).exact
    assert compare(case, dump["yOut"]).match


def run_on_an_inexact_chip(case, rng, ulps):
    """Run a case on the reference, with each exp and divide off by a random error of up to `ulps`."""

    def moved(values):
        errors = rng.choice([-ulps, 0, ulps], np.shape(values)) * np.isfinite(values)
        return plain.moved(np.asarray(values, F32), errors)

    math = ChipMath(lambda values: moved(exp32(values)), lambda dividend, divisor: moved(dividend / divisor))
    pipeline = Pipeline.of(case, divide=math.divide)
    *earlier, last = pipeline.jobs
    for job in earlier:
        _kernels.run_job(job)
    job = epilogue_of(last)
    ends = [job.x.shape[1]] * len(job.x) if job.row_ends is None else job.row_ends
    for problem, end in enumerate(ends):
        begin = ends[problem - 1] if problem and job.row_ends is not None else 0
        window, store = run.Window(problem, np.arange(begin, end), np.arange(job.x.shape[2])), job.store
        values = run.stepped(job, window, math=math)
        if isinstance(store, RowQuantize):
            values, scales = run.scale_rows(values, store, window, math=math)
            store.scales[problem % len(store.scales), begin:end], store = scales[:, 0], store.cast
        run.write(job, window, *run.encode(values, store, window))
    names = [name for name, parameter in case.signature.outputs.items() if parameter.key in pipeline.plan.results]
    results = zip(names, pipeline.plan.results.values(), pipeline.arrays, strict=True)
    return {name: result.logical(out).view(f"u{out.itemsize}") for name, result, out in results}


INEXACT = [
    *((mode, soc, {}) for mode, soc in EVERY_MODE if "swiglu" in mode and "mx" not in mode and "static" not in mode),
    ("swiglu", A2, {"dtypes": {"x": "float32"}}),
    ("dynamic-quant-asymmetric", A2, {}),
    ("dynamic-quant-asymmetric", A5, {}),
    ("dynamic-block-quant", A5, {}),
    ("dynamic-quant", A2, {"k": 16384, "m": 8}),
]


@pytest.mark.parametrize("mode", ["dynamic-quant", "dynamic-quant-asymmetric"])
def test_a_quantizer_with_a_group_index_is_searched_and_traced(mode, rng):
    case = new_case(mode, soc=A2, m=40)
    x = array(case, "x")
    smooth, ends = rng.uniform(0.5, 2, (8, x.shape[1])).astype(x.dtype), np.int32([3, 3, 9, 10, 20, 30, 35, 40])
    case = case.with_inputs(
        smoothScalesOptional=CaseTensor.from_array(smooth), groupIndexOptional=CaseTensor.from_array(ends)
    )
    (cause,) = compare(case, run_on_an_inexact_chip(case, rng, 1)).causes
    assert (cause.name, cause.complete) == (LAST_BIT, True)
    assert int(explain(case, (12, 7)).stages[-1].hex, 16) == case.run()["yOut"].codes()[12, 7]


@pytest.mark.parametrize(("mode", "soc", "choices"), INEXACT)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_errors_of_one_ulp_are_put_down_to_a_correct_chip_and_larger_ones_are_not(mode, soc, choices, rng):
    case = new_case(mode, soc=soc, **choices)
    found = compare(case, run_on_an_inexact_chip(case, rng, 1))
    assert found.exact or [(cause.name, cause.complete) for cause in found.causes] == [(LAST_BIT, True)]
    found = compare(case, run_on_an_inexact_chip(case, rng, 200))
    assert (found.exact, found.explained) == (False, False)


def test_the_quant_verdict_passes_a_correct_chips_scales_and_no_others(rng):
    case = new_case("dequant-swiglu-dynamic", soc=A2)
    correct, faulty = (compare(case, run_on_an_inexact_chip(case, rng, ulps), verdict="quant") for ulps in (1, 200))
    assert (correct.exact, correct.match, faulty.match) == (False, True, False)


def plain_swiglu_quant(t):
    """Version 2 of the grouped SwiGLU on Ascend910B, from its dequantized sums."""
    a, b = np.split(t, 2, axis=1)
    v = a / (1 + np.exp(-a.astype(np.float64)).astype(F32)) * b
    scale = np.abs(v).max(axis=1) * (1 / F32(127))
    return [np.rint(v / scale[:, None]).astype(np.int8), scale]


@pytest.mark.parametrize(
    ("dequantize", "cause"),
    [
        (lambda sums, tokens, columns: sums * columns * tokens, None),
        (lambda sums, tokens, columns: np.roll(sums * columns * tokens, sums.shape[1] // 2, axis=1), "swapped halves"),
        (lambda sums, tokens, columns: sums * tokens * columns, "scale order"),
    ],
)
def test_faults_of_a_grouped_swiglu_kernel_are_named(dequantize, cause):
    case = new_case("grouped-swiglu-a8w8", soc=A2)
    experts = np.searchsorted(array(case, "groupList"), np.arange(len(array(case, "x"))), side="right")
    sums = np.einsum("mk,mkn->mn", array(case, "x").astype(int), array(case, "weight")[experts]).astype(F32)
    dump = plain_swiglu_quant(dequantize(sums, array(case, "xScale")[:, None], array(case, "weightScale")[experts]))
    found = compare(case, dump)
    assert found.exact if cause is None else cause in [each.name for each in found.causes if each.complete]


@pytest.mark.parametrize(
    ("mode", "name"), [("grouped-swiglu-mxfp8", "no bf16 step"), ("grouped-swiglu-a8w8-v1", "no fp16 step")]
)
def test_a_skipped_rounding_is_named(mode, name):
    case = new_case(mode, m=64)
    pipeline = Pipeline.of(case)
    job = pipeline.jobs[-1]
    if isinstance(job.store, RowQuantize):
        pipeline.changed(job, store=job.store._replace(steps=())).run()
    else:
        pipeline.changed(job, steps=[step for step in job.steps if step.op is not Op.ROUND_BFLOAT16]).run()
    dump = [out.view(f"u{out.itemsize}") for out in pipeline.arrays]
    assert [(cause.name, cause.complete) for cause in compare(case, dump).causes] == [(name, True)]


def test_a_list_of_weights_is_searched_like_a_stack():
    case = new_case("gmm-int8-fp16", soc=A2, k=64, n=64)
    members = {
        f"{name}[{expert}]": CaseTensor.from_array(member)
        for name in ("weight", "scale")
        for expert, member in enumerate(array(case, name))
    }
    listed = case.with_inputs(weight=None, scale=None, **members)
    transposed = case.with_inputs(weight=case.inputs["weight"].with_array(array(case, "weight").swapaxes(1, 2)))
    (cause,) = compare(listed, transposed.run()).causes
    assert (cause.name, cause.complete, cause.detail.split()[0]) == ("transposed operand", True, "weight")
    assert int(explain(listed, (31, 5)).stages[-1].hex, 16) == case.run()["out"].codes()[31, 5]
