"""Dumps that are missing, large, or not of the output's shape or dtype."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.command_line import quantemu
from support.plain_kernels import BF16, F32, per_token

from quantemu.cases import CaseError, new_case, save_case, save_results
from quantemu.diagnosis import compare


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def layer():
    return new_case("pertoken-fp16", soc="Ascend950", m=2, k=64, n=8)


@pytest.mark.parametrize("verdict", ["bits", "ttk", "cosine"])
def test_a_missing_output_is_no_match(verdict):
    case = new_case("dynamic-quant-asymmetric", soc="A2")
    y, scale, offset = case.run().values()
    for dumps, missing in ((y, ("scaleOut", "offsetOut")), ({"scaleOut": scale, "offsetOut": offset}, ("yOut",))):
        found = compare(case, dumps, verdict=verdict)
        assert (found.match, found.exact, found.missing, found.mismatches) == (False, False, missing, 0)
        assert compare(case, dumps, verdict=verdict, ignore=missing).match


def test_the_command_names_a_missing_output():
    case = new_case("dynamic-quant", soc="A2")
    save_case(case, "case")
    save_results(case, case.run(), "dump")["scaleOut"].unlink()
    for dump in ("dump", "dump/yOut.bin"):
        assert "\nINCOMPLETE: give a dump of scaleOut" in quantemu("compare", "case", dump, code=1).stdout
    assert "scaleOut was not compared, as asked" in quantemu("compare", "case", "dump", "--ignore", "scaleOut").stdout
    assert "unknown output 'scale'" in quantemu("compare", "case", "dump", "--ignore", "scale", code=2).stderr
    assert "no dump to compare" in quantemu("compare", "case", "dump", "--ignore", "yOut", code=2).stderr


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("out.npy", lambda out: out.T, "axes are in the other order"),
        ("out.npy", lambda out: out.reshape(4, 4), r"float16 \[4, 4\]"),
        ("out.npy", lambda out: out.astype(BF16), "float16 is needed"),
        ("out.npy", lambda out: out.astype(F32) * F32(1.0001), "not a float16 value"),
        ("golden_0_float16__shape_8x2.bin", lambda out: out, "says the shape 8x2"),
        ("golden_0_float32__shape_8x2.bin", lambda out: out.astype(F32), "says the shape 8x2"),
        ("golden_0_int32__shape_2x8.bin", lambda out: out.astype(np.int32), "says int32"),
        (None, lambda out: out.T, "the array must be"),
        (None, lambda out: out.astype(BF16), "the array must be"),
    ],
)
def test_a_dump_that_says_it_is_something_else_is_refused(layer, file, change, message):
    dump = change(layer.run()["out"].array())
    if file:
        np.save(file, dump) if file.endswith(".npy") else dump.tofile(file)
    with pytest.raises(CaseError, match=message):
        compare(layer, file or dump)


def test_a_raw_dump_of_another_dtype_is_named_as_the_cause(layer):
    per_token(layer).astype(BF16).tofile("out.bin")
    (cause,) = compare(layer, "out.bin").causes
    assert (cause.name, cause.complete) == ("other dtype", True)


@pytest.mark.parametrize("file", ["golden_0_float32__shape_2x8.bin", "golden_0_float64.bin", "golden_0_float32.npy"])
def test_a_ttk_golden_may_be_wider_than_its_output(layer, file):
    def judged(numbers):
        numbers = numbers.astype(np.float64 if "64" in file else F32)
        np.save(file, numbers) if file.endswith(".npy") else numbers.tofile(file)
        return compare(layer, Path(file), verdict="ttk")

    right = judged(per_token(layer))
    assert (right.exact, right.match) == (True, True)
    assert "after rounding to float16" in right.notes[0]
    assert not judged(per_token(layer) + 1).match


def test_a_wider_ttk_golden_is_judged_unrounded(layer):
    """From 256 on, half a step of float16 is over TTK's limit of 0.1 on any one error."""
    scale = layer.inputs["x1Scale"]
    layer = layer.with_inputs(x1Scale=scale.with_array(scale.array() * F32(3000 / np.abs(per_token(layer)).max())))
    per_token(layer).tofile("golden_0_float32.bin")
    found = compare(layer, "golden_0_float32.bin", verdict="ttk")
    assert (found.exact, found.match) == (True, False)


def test_the_ttk_verdict_names_its_version(layer):
    assert "ops-test-kit 36750932" in compare(layer, layer.run(), verdict="ttk").notes[0]


def test_memory_grows_by_a_few_bytes_for_each_wrong_element():
    def peak(m):
        case = new_case("pertoken-bf16", soc="A2", m=m, k=32, n=2048)
        dump = np.roll(case.run()["out"].array(), 1)
        tracemalloc.start()
        try:
            assert compare(case, dump).mismatches > 0.99 * dump.size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1024) - peak(512) < 16 * 512 * 2048
