import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_two_phase_call_checks_out_with_the_core_alone():
    program = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None); "
        "runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    command = [sys.executable, "-c", program, EXAMPLES / "two_phase_call.py"]
    assert "All 24 outputs have the expected bits." in subprocess.check_output(command, text=True)


def mlp_errors(monkeypatch, capsys, *arguments):
    pytest.importorskip("quantemu.study")
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / "distilgpt2_mlp.py"), run_name="__main__")
    return [float(error) for error in re.findall(r"([\d.]+)% .* dB .* ms", capsys.readouterr().out)]


def test_the_mlp_example_on_a_folder(monkeypatch, capsys, tmp_path):
    support = pytest.importorskip("support.study")
    (tmp_path / "text.txt").write_text(support.TEXT, "utf-8")
    folder = support.save_model(support.tiny_gpt2(), tmp_path)
    w8a8, mxfp8 = mlp_errors(monkeypatch, capsys, folder, "--text", tmp_path / "text.txt")
    assert 0.1 < w8a8 < 2 < mxfp8 < 10


def test_the_mlp_example_refuses_another_architecture(monkeypatch, capsys, tmp_path):
    support = pytest.importorskip("support.study")
    with pytest.raises(SystemExit, match="2"):
        mlp_errors(monkeypatch, capsys, support.save_model(support.tiny_llama(), tmp_path))
    assert "model must be a GPT-2" in capsys.readouterr().err


@pytest.mark.model
def test_the_mlp_example_on_distilgpt2(monkeypatch, capsys):
    w8a8, mxfp8 = mlp_errors(monkeypatch, capsys)
    assert 0.1 < w8a8 < 3 < mxfp8 < 12


@pytest.mark.model
def test_the_lm_eval_example_scores_the_swapped_model(monkeypatch, capsys):
    pytest.importorskip("lm_eval", reason="tools/test-lm-eval installs lm-evaluation-harness and runs this")
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(EXAMPLES / "lm_eval_harness.py"), run_name="__main__")
    exact, w8a8, mxfp4 = map(float, re.findall(r"perplexity (\S+)", capsys.readouterr().out))
    assert len({exact, w8a8, mxfp4}) == 3
    assert w8a8 == pytest.approx(exact, rel=0.25)
