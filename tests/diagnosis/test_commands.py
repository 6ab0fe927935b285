"""quantemu compare, explain and probe, and the pages that show them."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.command_line import DOCS, quantemu, run_page
from support.vendor_files import ttk_row, write_csv, write_msprobe_dump, write_ttk_data

from quantemu import soc
from quantemu.cases import CaseTensor, new_case, save_case
from quantemu.diagnosis import compare, play_probes
from quantemu.diagnosis.probes.questions import QUESTIONS
from quantemu.diagnosis.verdicts import ALIASES, RULES


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTEMU_SOC", raising=False)


@pytest.fixture
def layer():
    """A case, its golden in good.bin, and in near.bin a dump with [3, 5] one ULP off."""
    case = new_case("pertoken-fp16", soc="A2")
    save_case(case, "layer")
    codes = case.run()["out"].codes().copy()
    codes.tofile("good.bin")
    codes[3, 5] += 1
    codes.tofile("near.bin")
    return case


def report(*arguments, code):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(quantemu(*arguments, "--json", code=code).stdout, parse_constant=refuse)


@pytest.mark.parametrize(
    ("page", "codes"), [("debugging.md", [0, 1, 0, 1, 0]), ("compare.md", [0, 0, 0, 0]), ("probes.md", [0, 1])]
)
def test_the_docs_commands_print_what_they_show(page, codes):
    assert run_page(page) == codes


def test_the_pages_list_every_verdict_field_and_candidate(layer):
    page, record = (DOCS / "compare.md").read_text("utf-8"), compare(layer, "near.bin").to_dict()
    for name in (*RULES, *ALIASES, *record, *record["outputs"]["out"], *record["tried"]):
        assert f"`{name}`" in page
    page = (DOCS / "probes.md").read_text("utf-8")
    for key, question in QUESTIONS.items():
        names = "|".join(map(re.escape, (key, f"UNIT.{key.partition('.')[2]}")))
        assert re.search(rf"^\| [^|]*`({names})`.*\| {', '.join(question.answers)}[ ;]", page, re.M), key


@pytest.mark.parametrize(
    ("arguments", "code", "last_line"),
    [
        ("good.bin", 0, "MATCH by equal bits"),
        ("out=near.bin", 1, "MISMATCH by equal bits"),
        ("near.bin --verdict ttk", 0, "MATCH by ttk"),
        ("near.bin --verdict close", 0, "MATCH by close"),
        ("near.bin --verdict close --rtol 0 --ptol 0", 1, "MISMATCH by close"),
        ("near.bin --verdict cross_check --third near.bin", 0, "MATCH by cross_check"),
    ],
)
def test_the_verdict_sets_the_exit_code(layer, arguments, code, last_line):
    assert quantemu("compare", "layer", *arguments.split(), code=code).stdout.splitlines()[-1] == last_line
    assert report("compare", "layer", *arguments.split(), code=code)["match"] is (code == 0)


def test_an_unexplained_element_can_be_followed_from_the_report(layer):
    text = quantemu("compare", "layer", "near.bin", code=1).stdout
    assert "Unexplained" in text
    assert "Unexplained" not in quantemu("compare", "layer", "near.bin", "--no-causes", code=1).stdout
    at, golden_bits = re.search(r"^  (\[3, 5\]) +\S+ +(0x\w+)", text, re.M).groups()
    assert report("explain", "layer", "--at", at, code=0)["stages"][-1]["hex"] == golden_bits
    assert "Not known:" in quantemu("explain", "layer", "--at", at).stdout


def test_json_spells_what_it_has_no_number_for(layer):
    np.full(layer.outputs["out"].shape, np.nan, np.float16).tofile("nan.bin")
    (case,) = report("compare", "layer", "nan.bin", code=1)["cases"]
    worst = case["outputs"]["out"]["worst"][0]
    assert (worst["dump"], worst["ulp"], case["explained"], case["soc"]) == ("nan", "inf", False, "Ascend910B")


def test_rows_that_no_expert_owns_are_not_compared():
    case = new_case("grouped-mxfp8").with_inputs(groupList=CaseTensor.from_array(np.int64([2, 2, 4, 5])))
    y, scales = (tensor.codes().copy() for tensor in case.run().values())
    y[5:], scales[5:] = 0x55, 0x55
    comparison = compare(case, [y, scales])
    assert (comparison.exact, comparison.outputs["y"].compared) == (True, 5 * 128)
    assert "rows from 5 on" in comparison.notes[0]
    scales[4, 0, 1] += 1
    assert compare(case, [y, scales]).outputs["y"].spans == ((4, 4, 1), (32, 63, 32))


def test_a_map_replaces_only_a_map(layer):
    Path("mine.png").write_text("mine")
    assert "--force" in quantemu("compare", "layer", "near.bin", "--map", "mine.png", code=2).stderr
    assert Path("mine.png").read_text() == "mine"
    quantemu("compare", "layer", "near.bin", "--map", "map.png", code=1)
    first = Path("map.png").read_bytes()
    quantemu("compare", "layer", "good.bin", "--map", "map.png")
    assert first.startswith(b"\x89PNG")
    assert Path("map.png").read_bytes() != first


def test_a_map_without_matplotlib_names_the_extra(layer, monkeypatch):
    monkeypatch.delitem(sys.modules, "quantemu.diagnosis.mismatch_map", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "pip install '.[plot]'" in quantemu("compare", "layer", "near.bin", "--map", "a.png", code=2).stderr


def test_each_row_of_a_csv_is_compared_with_its_own_golden():
    case = new_case("int8-bf16", soc="A2")
    goldens = {name: next(write_ttk_data(Path(name), case).glob("golden*")) for name in "abc"}
    write_csv(Path("cases.csv"), [ttk_row(case, testcase_name=name) for name in goldens])
    command = ("compare", "cases.csv", "--soc", "A2")
    assert quantemu(*command).stdout.endswith("3 of 3 cases match\n")
    goldens["b"].write_bytes(goldens["b"].read_bytes()[::-1])
    assert [each["match"] for each in report(*command, code=1)["cases"]] == [True, False, True]
    goldens["a"].write_bytes(b"short")
    assert [each.get("match") for each in report(*command, code=2)["cases"]] == [None, False, True]
    assert "pick one with --case" in quantemu(*command, "--map", "a.png", code=2).stderr
    quantemu("compare", "c", "--soc", "A2")


def test_an_msprobe_dump_is_compared_once_its_nz_weight_is_supplied(rng):
    torch = pytest.importorskip("torch")
    from quantemu.torch import npu_format_cast

    x, weight = (torch.from_numpy(rng.integers(-128, 128, shape, np.int8)) for shape in ((8, 64), (64, 32)))
    with soc("A2"):
        call = (x, npu_format_cast(weight, 29), torch.full((32,), 0.3)), {"output_dtype": torch.float16}
        write_msprobe_dump(Path("dump"), [call])
    assert "--tensor x2=" in quantemu("compare", "dump", "--soc", "A2", code=2).stderr
    np.save("weight.npy", weight.numpy().T)
    assert "bit-exact in all 256" in quantemu("compare", "dump", "--soc", "A2", "--tensor", "x2=weight.npy").stdout


def test_probes_are_written_and_checked():
    questions = report("probe", "--soc", "A3", "--only", "req8.*", code=0)["questions"]
    assert questions == ["req8.order", "req8.clamp"]
    play_probes("probes")
    assert report("probe", "--check", code=0)["as_emulated"]
    Path("probes/results/req8.clamp.out.bin").write_bytes(b"\x2a" * 1024)
    assert "No candidate fits req8.clamp. The chip gave 0x2A" in quantemu("probe", "--check", code=1).stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare layer", "no dump to compare"),
        ("compare layer lost.bin --map a.png", "lost.bin: No such file"),
        ("compare layer layer/x1Scale.bin", "has 128 bytes, but float16 [32, 64] needs 4096"),
        ("compare layer good.bin near.bin", "got 2 dumps"),
        ("compare layer y=good.bin", "unknown output 'y'"),
        ("compare layer layer", "no out.bin"),
        ("compare layer near.bin --verdict loose", "verdict must be one of"),
        ("compare layer near.bin --verdict quant", "is for outputs of int8, int4, got float16"),
        ("compare layer near.bin --verdict cross_check", "pass --third"),
        ("compare layer near.bin --rtol nan", "rtol must be finite"),
        ("compare layer near.bin --worst -1", "worst must be"),
        ("compare layer near.bin --map a.jpg", "must end in .png"),
        ("explain layer --at 32,0", "[32, 64], got [32, 0]"),
        ("explain layer --at last", "--at takes an index"),
        ("probe", "pass --soc"),
        ("probe --soc A2 --only mx.width", "unknown question"),
        ("probe --check layer", "probes.json: No such file"),
        ("probe --check --soc A2", "are for writing probes"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(layer, command, message):
    before = set(Path().rglob("*"))
    (line,) = quantemu(*command.split(), code=2).stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert set(Path().rglob("*")) == before
