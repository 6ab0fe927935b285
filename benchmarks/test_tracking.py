"""The checks and the report themselves, on made-up timings."""

from unittest import mock

import pytest

import quantemu
from quantemu import _kernels

from . import report, workloads
from .checks import check_bits
from .measurements import MEASUREMENTS
from .targets import TARGETS


def measured(seconds):
    timings = [("INT8 M=1", "slow", 9), ("INT8 M=1", "best", seconds), ("INT8 peer M=1", "peer", 1), ("copy", "", 1)]
    return report.results([report.Timing(*timing, 10**9, "int8") for timing in timings])


@pytest.mark.parametrize(
    ("seconds", "has_amx", "verdict"),
    [(0.5, False, "aim met"), (1, False, "met"), (2, False, "MISSED"), (2, True, "AMX: not binding")],
)
def test_a_row_takes_the_best_layout(seconds, has_amx, verdict):
    table = report.ratio_table(measured(seconds), {"int8": 2e9}, has_amx)
    (row,) = zip(*(column.cells for column in table.columns), strict=True)
    assert (row[1], row[4], row[7], row[10]) == ("best", f"{0.5 / seconds:.0%} int8", f"{1 / seconds:.2f}", verdict)


def test_every_side_of_a_target_is_measured_and_nothing_else():
    assert {each.name for each in MEASUREMENTS} == {name for row in TARGETS for name in (row.ours, row.peer)}


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1}', '{"version": 1, "ratios": {"a": NaN}}'])
def test_a_spoiled_baseline_is_refused(tmp_path, text):
    (tmp_path / "ratios.json").write_text(text)
    with pytest.raises(ValueError, match=r"Expecting value|version|ratios"):
        report.read_baseline(tmp_path / "ratios.json")


def test_a_ratio_that_falls_is_a_regression(tmp_path):
    report.write_baseline(tmp_path / "ratios.json", measured(1), [])
    baseline = report.read_baseline(tmp_path / "ratios.json")
    assert report.regressions(measured(1.1), baseline, 0.15) == []
    assert report.regressions(measured(1.25), baseline, 0.15) == ["INT8 M=1 fell from 1 to 0.8"]
    assert report.regressions([], baseline, 0.15) == ["no ratio in the baseline was measured"]


def test_a_wrong_bit_is_caught_before_timing():
    def faulty(job, *arguments, matmul=_kernels.matmul):
        matmul(job, *arguments)
        job.out.view("uint8")[0, -1, -1] ^= 1

    with quantemu.soc("Ascend910B"), mock.patch.object(_kernels, "matmul", faulty):
        work = workloads.small_call()
        with pytest.raises(AssertionError, match="differ"):
            check_bits(work.call)
