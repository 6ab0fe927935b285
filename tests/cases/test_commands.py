"""quantemu new, run and info, and what all commands share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.child_python import child_output, run_child
from support.command_line import DOCS, quantemu, run_page
from support.vendor_files import ttk_row, write_csv

from quantemu import __version__, get_isa, get_num_threads
from quantemu.cases import MODES, Case, load_case, new_case, read_dump, read_record
from quantemu.cli import COMMANDS


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANTEMU_SOC", raising=False)


def test_the_pages():
    assert run_page("cases.md") + run_page("tensor-files.md") + run_page("ops-test-kit.md") == [0, 0, 0, 0, 2, 0]
    Path("demo").rename("earlier")
    assert run_page("cli.md") == [0, 0, 0, 0]
    for command in COMMANDS:
        assert f"\n| `{command.__name__.replace('_', '-')}" in (DOCS / "cli.md").read_text("utf-8")


@pytest.mark.parametrize("form", ["bin", "npy", "safetensors", "pt"])
def test_new_and_run_give_what_python_does(form):
    if form == "pt":
        pytest.importorskip("torch")
    shape = ["-m", 3, "-k", 64, "-n", 16, "--batch", "2x2", "--transpose-x2", "--dtype", "x1=e2m1"]
    quantemu("new", "mx", *shape, "--seed", 7, "--attribute", "groupSize=[0,0,32]", "--as", form)
    report = json.loads(quantemu("run", "mx", "--as", form, "--json").stdout)["cases"][0]["outputs"]["out"]
    case = new_case("mx", m=3, k=64, n=16, batch=(2, 2), transpose_x2=True, dtypes={"x1": "e2m1"}, seed=7)
    assert (Path(report["file"]), report["record"]["attributes"]["groupSize"]) == (
        Path(f"mx/golden/out.{form}"),
        [0, 0, 32],
    )
    assert np.array_equal(read_dump(case, "out", report["file"]).data, case.run()["out"].data)


def test_new_keeps_an_edited_case():
    quantemu("new", "mx")
    Path("mx/case.toml").write_text("mine")
    data = Path("mx/x1.bin").read_bytes()
    assert "--force" in quantemu("new", "mx", "--seed", 1, code=2).stderr
    assert (Path("mx/case.toml").read_text(), Path("mx/x1.bin").read_bytes()) == ("mine", data)
    quantemu("new", "mx", "--seed", 1, "--force")
    assert load_case("mx").inputs["x1"].data.tobytes() != data


def test_the_chip_and_options_reach_the_record():
    quantemu("new", "int8-bf16", "a", "--soc", "a2")
    quantemu("run", "a", "--soc", "ascend950pr", "--option", "fixpipe_overflow=inf", "-o", "b")
    record = read_record("b/out.bin")
    assert (record["soc"], record["options"]["fixpipe_overflow"]) == ("Ascend950", "inf")


def test_a_bad_row_stops_no_other_and_names_stay_in_the_folder():
    row = ttk_row(new_case("mx", m=2, k=64, n=8))
    changes = {"b": {"api_name": "aclnnMatmul"}, "../up\x1b[2J": {}, "off": {"is_enabled": "0"}, "good": {}}
    write_csv(Path("a.csv"), [row | {"testcase_name": name} | more for name, more in changes.items()])
    result = quantemu("run", "a.csv", "--soc", "A5", "-o", "out", "--json", code=2)
    assert [list(case)[1] for case in json.loads(result.stdout)["cases"]] == ["error", "outputs", "skipped", "outputs"]
    assert sorted(path.parent.as_posix() for path in Path().rglob("out.bin")) == ["out/_._up__2J", "out/good"]
    assert "\x1b" not in result.stderr
    assert "pick one with --case" in quantemu("run", "a.csv", "--tensor", "x1=a.bin", code=2).stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run nowhere", "nowhere: No such file"),
        ("run .", "no case.toml"),
        ("run mx/x1.bin", "this is a tensor file"),
        ("run mx --soc A2", "ACLNN_ERR"),
        ("run mx --soc 310", "unknown SoC"),
        ("run mx --option accumulator", "takes NAME=VALUE"),
        ("run mx --option acumulator=fp32", "did you mean 'accumulator'"),
        ("run mx --tensor x3=mx/x1.bin", "unknown input 'x3'"),
        ("run mx --tensor x2=mx/x1.bin", "has 16384 bytes, but float8_e4m3fn [512, 64] needs 32768"),
        ("run mx --data mx", "TTK csv only"),
        ("run mx -o mx/x1.bin", "mx/x1.bin"),
        ("new int8-bf16", "pass --soc"),
        ("new mx other --batch two", "--batch takes sizes"),
        ("new mx other --attribute groupSize=big", "groupSize: must be"),
        ("info --soc 310", "unknown SoC"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(command, message):
    quantemu("new", "mx")
    before = set(Path().rglob("*"))
    (line,) = quantemu(*command.split(), code=2).stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert set(Path().rglob("*")) == before


def test_a_call_that_would_not_deploy_gets_a_warning():
    quantemu("new", "int8-block", "a", "--soc", "A2", "--no-bias", "-m", 1)
    assert quantemu("run", "a").stderr.startswith("warning: this call won't deploy")


@pytest.mark.parametrize("bug", [lambda _: {}["bug"], lambda _: int("bug")])
def test_a_crash_is_neither_a_mismatch_nor_bad_input(monkeypatch, bug):
    quantemu("new", "mx")
    monkeypatch.setattr(Case, "run", bug)
    assert "Traceback" in quantemu("run", "mx", code=3).stderr


def test_a_bad_code_path_is_one_error_and_writes_nothing():
    finished = run_child("from quantemu.cli import app; app(['new', 'mx'])", QUANTEMU_ISA="sse")
    (line,) = finished.stderr.splitlines()
    assert (finished.returncode, list(Path().iterdir())) == (2, [])
    assert line.startswith("error: QUANTEMU_ISA")


def test_info():
    facts, text = json.loads(quantemu("info", "--json").stdout), quantemu("info").stdout
    assert (facts["quantemu"], facts["isa"], facts["threads"]) == (__version__, get_isa(), get_num_threads())
    assert [mode["name"] for mode in facts["modes"]] == list(MODES)
    assert all(word in text for word in (__version__, get_isa(), *MODES))
    assert "grouped-mxfp8" not in quantemu("info", "--soc", "A2").stdout
    assert quantemu("--version").stdout == f"quantemu {__version__}\n"


def test_help_loads_no_machinery():
    loaded = child_output("""
        from support.command_line import quantemu
        from quantemu.cli import COMMANDS
        for words in ([], *([command.__name__.replace("_", "-")] for command in COMMANDS)):
            quantemu(*words, "--help")
        print(*sys.modules)
    """)
    heavy = {"torch", "matplotlib", "tomlkit", "safetensors", "quantemu.cases", "quantemu.diagnosis", "quantemu.study"}
    assert heavy.isdisjoint(loaded.split())


def test_a_name_that_starts_with_a_tilde_is_a_file():
    quantemu("new", "mx", ".")
    Path("x1.bin").rename("~x1.bin")
    quantemu("run", ".", "--tensor", "x1=~x1.bin")
    Path("case.toml").write_text(Path("case.toml").read_text().replace("x1.bin", "~x1.bin"))
    assert quantemu("compare", ".", "golden").stdout.endswith("\nMATCH by equal bits\n")


def test_the_golden_never_takes_the_place_of_a_dump_that_is_yet_to_come():
    quantemu("new", "mx", ".")
    Path("case.toml").write_text(Path("case.toml").read_text().replace("out = {", 'out = { dump = "npu/out.bin",'))
    assert "own files" in quantemu("run", ".", "--out", "npu", "--force", code=2).stderr
    assert not Path("npu").exists()


@pytest.mark.parametrize("setting", [("--verdict", "best"), ("--rtol", -1), ("--worst", -1), ("--map", "a.jpg")])
def test_a_bad_setting_is_one_error_before_any_case_is_read(setting):
    (line,) = quantemu("compare", "absent.csv", *setting, code=2).stderr.splitlines()
    assert str(setting[1]) in line


def start(*arguments, **streams):
    command = [sys.executable, "-m", "quantemu", *arguments]
    return subprocess.Popen(command, env=os.environ | {"TERM": "xterm", "FORCE_COLOR": "1"}, **streams)


@pytest.mark.parametrize("command", [("run", "mx"), ("compare", "mx", "mx/golden"), ("info",)])
def test_a_closed_pipe_is_neither_a_mismatch_nor_bad_input(command):
    quantemu("new", "mx")
    quantemu("run", "mx")
    with start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 141)


@pytest.mark.parametrize(("command", "doing"), [(("run",), b"Running"), (("compare", "[b]/golden"), b"Comparing")])
def test_only_a_terminal_is_shown_the_work(command, doing):
    quantemu("new", "mx", "[b]")
    quantemu("run", "[b]")
    arguments = (command[0], "[b]", *command[1:])
    printed, logged = start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE).communicate()
    screen, terminal = os.openpty()
    assert start(*arguments, stdout=subprocess.PIPE, stderr=terminal).communicate()[0] == printed
    assert doing + b" [b]" in os.read(screen, 1 << 16)
    assert not logged
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    "choice", ["--experts=1000000", "--batch=" + "1x" * 70 + "1", "--batch=" + "9" * 5000], ids=len
)
def test_new_refuses_an_absurd_count(choice):
    mode = "gmm-int8-fp16" if "experts" in choice else "pertoken-bf16"
    message = quantemu("new", mode, "--soc", "A2", choice, code=2).stderr
    assert "at most 4096 experts" in message or "at most 14 batch axes" in message or "--batch takes" in message
