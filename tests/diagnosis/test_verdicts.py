"""Each vendor rule on both sides of its limit."""

import ml_dtypes
import numpy as np
import pytest

from quantemu.diagnosis.differences import measure
from quantemu.diagnosis.outputs import CodedArray, as_codes
from quantemu.diagnosis.verdicts import Tolerances, rule_name
from quantemu.formats import BF16, E2M1, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT8, INT32


def output(dtype, base, changed=0, to=0, size=10000):
    values = np.full(size, base, np.float64)
    values[:changed] = to
    return CodedArray("out", dtype, as_codes(values.astype(ELEMENTS[dtype].array_type)))


@pytest.mark.parametrize(
    ("rule", "dtype", "base", "changed", "to", "outcome"),
    [
        ("binary", FP16, 0.0, 1, -0.0, "fail"),
        ("binary", FP16, np.nan, 1, -np.nan, "pass"),
        ("stat_rel_err", FP16, 1, 1, 1 + 9 * 2**-10, "pass"),
        ("stat_rel_err", FP16, 1, 1, 1 + 11 * 2**-10, "fail"),
        ("stat_rel_err", FP16, 1, 4900, 1 + 2**-9, "pass"),
        ("stat_rel_err", FP16, 1, 5100, 1 + 2**-9, "fail"),
        ("stat_rel_err", BF16, 1, 1, np.nan, "fail"),
        ("mix_tolerance", FP16, 1, 10000, 1 + 2**-8, "pass"),
        ("mix_tolerance", FP16, 1, 100, 1.05, "pass"),
        ("mix_tolerance", FP16, 1, 101, 1.05, "fail"),
        ("mix_tolerance", FP16, 128, 1, 128.125, "fail"),
        ("mix_tolerance", FP16, np.inf, 1, -np.inf, "fail"),
        ("mix_tolerance", BF16, 128, 1, 129, "pass"),
        ("mix_tolerance", FP32, 1, 1, 1.011, "fail"),
        ("mix_tolerance", E4M3, 32, 1, 36, "pass"),
        ("mix_tolerance", E4M3, 64, 1, 72, "fail"),
        ("mix_tolerance", E5M2, 32, 1, 40, "pass"),
        ("close", FP16, 1, 10000, 1 + 2**-10, "pass"),
        ("close", FP16, 1, 10, 2, "pass"),
        ("close", FP16, 1, 11, np.nan, "fail"),
        ("close", FP32, 1, 1, 1.0002, "pass"),
        ("close", FP32, 1, 2, 1.0002, "fail"),
        ("cosine", FP32, 1, 190, 0, "pass"),
        ("cosine", FP32, 1, 210, 0, "fail"),
        ("cosine", FP32, 0, 0, 0, "pass"),
        ("cosine", FP32, 0, 1, 1, "fail"),
        ("requant", E4M3, 1, 10000, 1.125, "pass"),
        ("requant", E4M3, 1, 10, 1.25, "pass"),
        ("requant", E4M3, 1, 11, 1.25, "fail"),
        ("requant", E4M3, 1, 10000, -1, "pass"),
        ("quant", INT8, 5, 10000, 6, "pass"),
        ("quant", INT8, 5, 1, 7, "fail"),
        ("quant", INT8, 127, 1, -128, "fail"),
        ("double_thousandth", FP16, 1, 9, 1.002, "pass"),
        ("double_thousandth", FP16, 1, 10, 1.002, "fail"),
        ("msprobe", FP16, 1e-4, 5000, -1e-4, "fail"),
        ("msprobe", FP16, 0.01, 5000, 0.0105, "pass"),
        ("msprobe", FP16, 1, 500, 1.005, "warn"),
        ("msprobe", FP16, 1, 500, 1.02, "fail"),
        ("msprobe", FP32, 10, 500, 10.005, "warn"),
        ("msprobe", FP32, 10, 500, 10.02, "fail"),
        ("ttk", BF16, 128, 1, 129, "pass"),
        ("ttk", INT32, 128000, 1, 128001, "fail"),
        ("ttk", HIF8, 8, 10000, 9, "pass"),
    ],
)
def test_each_rule_passes_within_its_limit_and_fails_beyond_it(rule, dtype, base, changed, to, outcome):
    assert measure(output(dtype, base), output(dtype, base, changed, to)).verdicts[rule].outcome == outcome


def test_rules_are_given_only_where_they_are_defined():
    assert set(measure(output(E2M1, 1), output(E2M1, 1)).verdicts) == {"binary", "ttk", "close", "cosine"}
    assert "cross_check" not in measure(output(FP16, 1), output(FP16, 1)).verdicts


@pytest.mark.parametrize(
    ("base", "ours", "level", "outcome"),
    [
        (1, 1.014, "L1", "pass"),
        (1, 1.014, "L2", "fail"),
        (1, 1.018, "L1", "fail"),
        (1, 1.018, "L0", "pass"),
    ],
)
def test_cross_check_holds_our_error_to_the_third_results(base, ours, level, outcome):
    golden, dump, third = output(FP32, base), output(FP32, base, 5000, ours), output(FP32, base, 5000, 1.01)
    verdicts = measure(golden, dump, third=third, tolerances=Tolerances(level=level)).verdicts
    assert verdicts["cross_check"].outcome == outcome


@pytest.mark.parametrize(("count", "outcome"), [(6, "pass"), (7, "fail")])
def test_cross_check_counts_errors_on_small_values(count, outcome):
    difference = measure(output(FP32, 0), output(FP32, 0, count, 1e-6), third=output(FP32, 0, 3, 1e-6))
    assert difference.verdicts["cross_check"].outcome == outcome


def test_tolerances_replace_the_defaults():
    golden, dump = output(FP16, 1), output(FP16, 1, 100, 1.01)
    for tolerances in (Tolerances(rtol=0.02), Tolerances(ptol=0.01), Tolerances(atol=0.02)):
        assert measure(golden, dump, tolerances=tolerances).verdicts["close"].outcome == "pass"
    assert measure(golden, dump).verdicts["close"].outcome == "fail"


def test_mx_tolerances_see_element_times_scale():
    def mx(value, scale):
        return CodedArray(
            "y", E4M3, as_codes(np.full(32, value, ml_dtypes.float8_e4m3fn)), np.full(32, scale, np.uint8)
        )

    same_values = measure(mx(4, 120), mx(2, 121)).verdicts
    assert [same_values[name].outcome for name in ("mix_tolerance", "ttk", "binary")] == ["pass", "fail", "fail"]
    same_codes = measure(mx(4, 20), mx(4, 21)).verdicts
    assert {same_codes[name].outcome for name in ("mix_tolerance", "requant", "close", "ttk")} == {"fail"}


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match=r"verdict must be one of bits.*'loose'"):
        rule_name("loose")
    with pytest.raises(ValueError, match=r"rtol.*nan"):
        Tolerances(rtol=np.nan)
    with pytest.raises(ValueError, match=r"level.*L3"):
        Tolerances(level="L3")
