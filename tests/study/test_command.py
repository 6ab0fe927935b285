import hashlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support.study import TEXT, save_model, tiny_gpt2, tiny_moe
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from quantemu.cli import app
from quantemu.study import SCHEMES, load_report, markdown, save_report, work

# Isaac Newton, Opticks, 1730.
PROSE = """My Design in this Book is not to explain the Properties of Light by Hypotheses, but to propose and prove \
them by Reason and Experiments: In order to which I shall premise the following Definitions and Axioms. By the Rays of \
Light I understand its least Parts, and those as well Successive in the same Lines, as Contemporary in several Lines."""


@pytest.fixture
def command(gpt2_folder, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(options, model=gpt2_folder, text=text_file):
        return CliRunner().invoke(app, ["study", str(model), "--text", str(text), *options.split()])

    return run


def test_it_prints_the_table_alone_and_writes_the_report(command, report, gpt2_folder, tmp_path):
    result = command("--scheme w8a8,MXFP4 --soc 950 --window 32 --sqnr")
    assert (result.exit_code, result.stdout) == (0, markdown(report))
    assert "4/4" in result.stderr
    folder = tmp_path / f"study-{gpt2_folder.name}"
    assert {path.name for path in folder.iterdir()} == {"jobs", "study.json", "study.csv", "layers.csv", "study.html"}


def test_every_option_reaches_the_study(command, tmp_path):
    result = command(
        "--scheme w8a8 --soc A2 --soc 950 --option mx_output_group=64 --include mlp,lm_head --skip c_proj --head "
        "--dtype float16 --max-tokens 20 --window 8 --threads 1 --out here --json --quiet"
    )
    assert (result.exit_code, result.stderr) == (0, "")
    saved = load_report(tmp_path / "here")
    assert json.loads(result.stdout) == saved.model_dump()
    assert (saved.dtype, saved.tokens, saved.window, saved.threads) == ("float16", 20, 8, 1)
    assert [(row.soc, row.options["mx_output_group"]) for row in saved.rows] == [("Ascend910B", 64), ("Ascend950", 64)]
    assert [layer.name for layer in saved.rows[0].layers if layer.emulated] == ["transformer.h.0.mlp.c_fc", "lm_head"]


@pytest.mark.slow
def test_models_of_one_name_keep_their_own_reports_whatever_the_text_is_called(command, tmp_path):
    text = tmp_path / os.fsdecode("\u4e66.jsonl".encode("gbk"))
    text.write_text(json.dumps({"body": TEXT}, ensure_ascii=False), "cp1252")
    for seed, run in [(0, "a"), (1, "b"), (1, "b")]:
        model = save_model(tiny_gpt2(seed), tmp_path / run / "step-500")
        assert command("--scheme fp8 --encoding cp1252 --column body --max-tokens 8", model, text).exit_code == 0
    reports = [load_report(folder) for folder in sorted(tmp_path.glob("study-step-500*"))]
    assert [(Path(report.model).parent.name, report.text) for report in reports] == [
        (run, r"\xca\xe9.jsonl") for run in "ab"
    ]
    assert "holds a report on another model" in command("--scheme fp8 --out study-step-500", model).stderr


def test_the_help_lists_every_scheme(command):
    assert set(SCHEMES) <= set(command("--help").stdout.replace(",", " ").replace(".", " ").split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--scheme w8a8", "choose with soc (--soc)"),
        ("--scheme w9a9", "unknown scheme 'w9a9'; choose from w8a8"),
        ("--scheme fp8 --soc A2", "fp8 runs only on Ascend950"),
        ("--scheme fp8 --option accumulator=exact", "accumulator must be one of"),
        ("--scheme fp8 --max-tokens 0", "max_tokens must be"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(command, tmp_path, options, message):
    result = command(options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_an_interrupt_says_how_to_resume(command, monkeypatch):
    def interrupt(job):
        raise KeyboardInterrupt

    monkeypatch.setattr(work, "run_job", interrupt)
    result = command("--scheme fp8 --out here")
    assert result.exit_code == 130
    assert "resumes from the jobs saved in here" in result.stderr


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.utils.logging", None)
    assert "pip install '.[study]'" in command("--scheme fp8").stderr


@pytest.mark.model
def test_a_small_study_of_distilgpt2(command, tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE)
    options = "--scheme w8a8,mxfp8-fused,mxfp4 --soc 950 --window 32 --max-tokens 64 --out here"
    result = command(options, "distilbert/distilgpt2", "prose.txt")
    assert result.exit_code == 0, result.stderr
    w8a8, fused, mxfp4 = rows = load_report(tmp_path / "here").rows
    assert [(row.emulated_share, len(row.layers)) for row in rows] == [(1, 24)] * 3
    assert sum(layer.status == "fused" for layer in fused.layers) == 12
    assert 30 < w8a8.float_perplexity < 1000
    assert 0.001 < w8a8.kl.value < fused.kl.value < 0.1 < mxfp4.kl.value < 1.5
    assert w8a8.top1_agreement.value > 0.8


def test_the_text_is_never_written_over(command, report, tmp_path):
    save_report(report, tmp_path)
    before = (tmp_path / "study.csv").read_bytes()
    for out, message in ((".", "would replace the text"), ("study.csv", "out must be a folder")):
        result = command(f"--scheme fp8 --out {out}", text="study.csv")
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert (tmp_path / "study.csv").read_bytes() == before


def version_1_sha256(folder, transformers_version):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = {name: value for name, value in model.config.to_dict().items() if not name.startswith("_")}
    config["transformers_version"] = transformers_version
    digest = hashlib.sha256(json.dumps([type(model).__name__, config], default=str).encode())
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode() + tensor.detach().numpy().tobytes())
    return digest.hexdigest()


@pytest.mark.parametrize("make", [tiny_gpt2, tiny_moe])
def test_a_version_1_report_is_replaced_only_by_its_own_models(make, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, old = make(), json.loads(Path(__file__).with_name("version_1.json").read_text())
    old["packages"]["transformers"] = "5.0.0"
    old["model_sha256"] = version_1_sha256(save_model(model, tmp_path / "same/m"), "5.0.0")
    list(model.parameters())[-1].data[0] += 1
    save_model(model, tmp_path / "other/m")
    Path("study-m").mkdir()
    Path("study-m/study.json").write_text(json.dumps(old))
    arguments = ["--text", str(text_file), "--scheme", "mxfp8", "--max-tokens", "8", "--threads", "1", "-q"]
    for folder, more, succeeds, subject in [
        ("other/m", ["--out", "study-m"], False, "tiny"),
        ("other/m", [], True, "tiny"),
        ("same/m", [], True, "same/m"),
    ]:
        assert (CliRunner().invoke(app, ["study", folder, *arguments, *more]).exit_code == 0) is succeeds
        assert load_report("study-m").model == subject
