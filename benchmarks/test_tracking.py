"""The checks and the report themselves, on made-up timings."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import quantemu
from quantemu import _kernels

from . import report, workloads
from .checks import check_bits
from .rows import ROWS


def measured(seconds):
    timings = [("INT8 M=1", "slow", 9), ("INT8 M=1", "best", seconds), ("INT8 peer M=1", "peer", 1), ("copy", "", 1)]
    return report.results([report.Timing(*timing, 10**9, "int8") for timing in timings])


@pytest.mark.parametrize(
    ("seconds", "has_amx", "verdict"),
    [(0.5, False, "aim met"), (1, False, "met"), (2, False, "MISSED"), (2, True, "AMX: not binding")],
)
def test_a_row_takes_the_best_layout(seconds, has_amx, verdict):
    (result,) = measured(seconds)
    row = report.cells(result, {"int8": 2e9}, has_amx, with_targets=True)
    assert (row["Ours"], row["Ratio"], row["Verdict"]) == ("best", f"{1 / seconds:.2f}", verdict)
    assert row["Of peak"] == f"{0.5 / seconds:.0%} int8"
    assert "Must" not in report.cells(result, {}, has_amx, with_targets=False)


def test_titles_and_names_are_not_shared():
    assert len({row.title for row in ROWS}) == len(ROWS)
    sides = [side for row in ROWS for side in (row.ours, row.peer)]
    assert len({side.name for side in sides}) == len({(side.name, side.threads, *side.makers) for side in sides})


def test_a_version_1_baseline_opens_and_has_all_its_rows():
    baseline = report.read_baseline(Path(__file__).with_name("version_1.json"))
    assert set(baseline["ratios"]) < {row.title for row in ROWS}
    assert report.regressions(measured(2), baseline, 0.15) == ["INT8 M=1 fell from 1 to 0.5"]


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


X = workloads.activations(40, 128)
CODES = workloads.integers(40, 128)


@pytest.mark.parametrize(
    "call",
    [
        lambda: workloads.small_numpy_call().call(),
        lambda: quantemu.dynamic_quant(X),
        lambda: quantemu.dynamic_quant_asymmetric(X),
        lambda: quantemu.dynamic_mx_quant(X),
        lambda: quantemu.to_nz(CODES),
    ],
    ids=["matmul", "convert", "extremes", "mx", "copy"],
)
def test_a_wrong_bit_is_caught_before_timing(call):
    def spoil(out):
        out.view(np.uint8)[(0,) * out.ndim] ^= 1

    def run_job(job, *arguments, kernel=_kernels.run_job):
        kernel(job, *arguments)
        spoil(job.out)

    def copy_elements(x, out, *arguments, kernel=_kernels.copy_elements, **options):
        kernel(x, out, *arguments, **options)
        spoil(out)

    with quantemu.soc("Ascend950"):
        check_bits(call)
        with (
            mock.patch.multiple(_kernels, run_job=run_job, copy_elements=copy_elements),
            pytest.raises(AssertionError, match="differ"),
        ):
            check_bits(call)
