import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.child_python import run_child
from support.command_line import quantemu
from support.plain_kernels import moved

from quantemu.cases import CaseError, load_case
from quantemu.diagnosis import check_probes, play_probes, write_probes
from quantemu.diagnosis.probes.questions import QUESTIONS

A2, A5 = "Ascend910B", "Ascend950"
AGREES = ("as emulated", "does not arise")


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """For each chip, a folder of all its probes with the emulator's own results."""
    folders = {soc: tmp_path_factory.mktemp(soc) for soc in (A2, A5)}
    for soc, folder in folders.items():
        write_probes(folder, soc)
        play_probes(folder)
    return folders


def findings(folder):
    return {finding.question: finding for finding in check_probes(folder).findings}


def results(folder):
    return {path.name: path.read_bytes() for path in (folder / "results").glob("*.bin")}


def test_every_experiment_has_a_question():
    assert {question.experiment for question in QUESTIONS.values()} == set(range(1, 14))


@pytest.mark.parametrize("soc", [A2, A5])
def test_the_first_answers_are_what_the_operators_compute(played, soc):
    found = check_probes(played[soc])
    assert {finding.status for finding in found.findings} == {"as emulated"}
    assert "emulated_by" in found.device
    computed = {
        f"{finding.question}.{name}.bin": tensor.data.tobytes()
        for finding in found.findings
        for name, tensor in load_case(played[soc] / finding.question).run().items()
    }
    assert computed == results(played[soc])


def _is_long(key):
    return key.startswith(("fp8.", "hif8.")) or key == "mx.width"


@pytest.mark.parametrize("key", [pytest.param(key, marks=[pytest.mark.slow] * _is_long(key)) for key in QUESTIONS])
def test_each_candidate_is_recognised_and_blames_no_other_question(key, tmp_path):
    question = QUESTIONS[key]
    write_probes(tmp_path, question.chips[0].value, only=[f"{key.partition('.')[0]}.*"])
    for answer in question.answers[1:]:
        play_probes(tmp_path, {key: answer}, force=True)
        found = findings(tmp_path)
        assert found.pop(key)[2:4] == ("differs", (answer,))
        assert [each for each in found.values() if each.status not in AGREES] == [], answer


@pytest.mark.parametrize("kind", ["mx", pytest.param("fp8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("width", ["27 bits", "19-bit products", "16 bits"])
def test_many_differences_of_one_chip_are_all_recognised(kind, width, tmp_path):
    answers = {"width": width, "carries": "rounded", "signs": "toward minus infinity", "alignment": "by operands"}
    answers |= {"bias": "last", "subnormals": "kept", "spare_slot": "ignored"} if kind == "mx" else {"block": "8"}
    answers = {f"{kind}.{name}": answer for name, answer in answers.items()}
    write_probes(tmp_path, A5, only=[f"{kind}.*"])
    play_probes(tmp_path, answers)
    assert {key: f.fits[0] for key, f in findings(tmp_path).items() if f.status != "as emulated"} == answers


def run_on_kernels(folder, soc, only, options):
    """Write probes, and let the kernels be the device. `options` gives each question's."""
    (folder / "results").mkdir()
    for key in write_probes(folder, soc, only=only):
        for name, tensor in load_case(folder / key, options=options(key)).run().items():
            tensor.data.tofile(folder / "results" / f"{key}.{name}.bin")
    return check_probes(folder)


@pytest.mark.parametrize(
    ("soc", "only", "options"),
    [
        (A5, ["mx.width", "hif8.width", "hif8.block"], {"accumulator": "fp32"}),
        (A5, ["mx.width", "hif8.width", "hif8.block"], {"accumulator": "rounded"}),
        (A5, ["mx.*", "mxfp4.*"], {"accumulator_bits": 20}),
        *((A5, ["mx.width", "hif8.width"], {"accumulator_bits": bits}) for bits in (16, 19, 23)),
        (A2, ["deqf16.*", "scale_order.*"], {"fixpipe_overflow": "inf", "scale_order": "sequential"}),
        (A2, ["deqf16.*", "scale_order.*"], {}),
    ],
)
def test_the_check_finds_the_options_that_made_the_results(soc, only, options, tmp_path):
    found = run_on_kernels(tmp_path, soc, only, lambda key: options)
    assert found.options == found.to_dict()["options"] == options
    assert [each for each in found.findings if each.status not in AGREES and not each.options] == []


def test_an_option_that_another_result_rules_out_is_given_for_its_question_only(tmp_path):
    narrow = {"hif8.width": {"accumulator_bits": 20}}
    found = run_on_kernels(tmp_path, A5, ["mx.width", "hif8.width"], lambda key: narrow.get(key, {}))
    assert (found.options, found.findings[1].options) == ({}, narrow["hif8.width"])
    text = quantemu("probe", "--check", tmp_path, code=1).stdout
    assert "Only for calls like that of hif8.width, use: --option accumulator_bits=20" in text


@pytest.mark.parametrize(("ulps", "fits"), [(1, ("within 1 ULP, varying with the input",)), (3, ())])
def test_a_divide_that_is_sometimes_off_is_within_one_ulp(ulps, fits, tmp_path, rng):
    run_on_kernels(tmp_path, A2, ["divide.*"], lambda key: {})
    x = load_case(tmp_path / "divide.ties").inputs["x"].array().astype(np.float32)
    errors = rng.choice([-ulps, 0, 0, 0, ulps], (2, len(x)))
    multiplier = moved(np.float32(127) / x[:, 0], errors[0])
    np.rint(x * multiplier[:, None]).astype(np.int8).tofile(tmp_path / "results/divide.ties.yOut.bin")
    moved(1 / multiplier, errors[1]).tofile(tmp_path / "results/divide.scales.scaleOut.bin")
    found = findings(tmp_path)
    assert (found["divide.ties"].status != "as emulated", found["divide.scales"].fits) == (True, fits)


def test_a_folder_of_version_1_still_opens():
    found = check_probes(Path(__file__).with_name("version_1"))
    assert [(each.question, each.status, each.fits) for each in found.findings] == [
        ("mx.width", "differs", ("23 bits",)),
        ("req8.clamp", "differs", ("no 9-bit clamp",)),
        ("fp8_cast.nan", "as emulated", ("becomes 0",)),
    ]


@pytest.mark.parametrize(
    ("key", "answer", "cell", "dtype", "value"),
    [
        ("mx.signs", "toward minus infinity", 0, "f4", 1 - 2**-23),
        ("mx.carries", "truncated", 0, "f4", 2 + 2**-22),
        ("mx.carries", "rounded", 0, "f4", 2 + 2**-21),
        ("mx.alignment", "by operands", 0, "f4", 2.25 + 2**-22),
        ("mx.bias", "last", 0, "f4", 1 + 2**-23),
        ("int32.overflow", "wraps", 0, "i4", -(2**31)),
        ("deqf16.rounding", "once", 0, "f2", 1025),
        ("deqf16.overflow", "infinity", 0, "f2", np.inf),
        ("req8.order", "offset first", 1, "i1", 2),
        ("req8.clamp", "no 9-bit clamp", 0, "i1", 100),
    ],
)
def test_candidates_give_the_values_worked_out_on_paper(key, answer, cell, dtype, value, tmp_path):
    write_probes(tmp_path, A5, only=[key])
    play_probes(tmp_path, {key: answer})
    assert np.frombuffer(results(tmp_path)[f"{key}.out.bin"], dtype)[cell] == value


def test_an_unknown_result_and_a_missing_one_are_reported(tmp_path):
    write_probes(tmp_path, A2, only=["req8.*", "int32.*"])
    play_probes(tmp_path)
    (tmp_path / "results/req8.clamp.out.bin").write_bytes(b"\x2a" * 1024)
    (tmp_path / "results/req8.order.out.bin").unlink()
    found = findings(tmp_path)
    assert [finding.status for finding in found.values()] == ["as emulated", "not run", "none fits"]
    assert (found["req8.clamp"].fits, found["req8.clamp"].observed) == ((), ("0x2A", "0x2A"))
    assert not check_probes(tmp_path).as_emulated


def test_an_exp_whose_error_varies_is_within_one_ulp(tmp_path):
    write_probes(tmp_path, A5, only=["gelu.*"])
    halves = []
    for answer in ("exp 1 ULP high", "divide 1 ULP high"):
        play_probes(tmp_path, {"gelu.last_bit": answer}, force=True)
        halves.append(results(tmp_path))
    for name in halves[0]:
        first, second = (
            np.frombuffer(half[name], np.uint8).reshape(32, -1, 32 if ".y." in name else 1) for half in halves
        )
        odd = np.arange(first.shape[1])[:, None] % 2 == 1
        np.where(odd, first, second).tofile(tmp_path / "results" / name)
    assert findings(tmp_path)["gelu.last_bit"].fits == ("within 1 ULP, varying with the input",)


@pytest.mark.slow
def test_the_device_script_gives_the_emulators_results_on_the_stand_in(played, tmp_path):
    pytest.importorskip("torch")
    for soc, folder in played.items():
        shutil.copytree(folder, tmp_path / soc, ignore=shutil.ignore_patterns("results"))
    shutil.copytree(tmp_path / A5, tmp_path / "wrong")
    finished = run_child(f"""
        import runpy, sys, quantemu, quantemu.torch
        quantemu.torch.install()
        for soc, name in [["A2", "{A2}"], ["A5", "{A5}"], ["A5", "{A5}"], ["A2", "wrong"]]:
            quantemu.set_soc(soc)
            sys.argv = [{str(tmp_path)!r} + f"/{{name}}/run_on_device.py", "--device", "cpu"]
            try:
                runpy.run_path(sys.argv[0], run_name="__main__")
            except SystemExit as stop:
                print("exit", stop.code)
    """)
    exits = [line for line in finished.stdout.splitlines() if line.startswith("exit")]
    assert exits == ["exit 0", "exit 0", "exit 2", "exit 1"], finished.stdout + finished.stderr
    assert "holds an earlier run" in finished.stderr
    for soc, folder in played.items():
        assert results(tmp_path / soc) == results(folder)
    assert check_probes(tmp_path / A2).device["emulated_by"] == "quantemu.torch"
    record = tmp_path / "wrong/results/run.json"
    with pytest.raises(CaseError, match="but ran on Ascend910B"):
        findings(tmp_path / "wrong")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"device": {}}))
    refused = findings(tmp_path / "wrong")
    assert (refused["req8.clamp"].status, refused["mx.width"].status) == ("as emulated", "not run")
    assert refused["mx.width"].error


def test_the_device_script_stands_alone(played):
    imports = [line for line in (played[A2] / "run_on_device.py").read_text().splitlines() if "import" in line]
    assert [line for line in imports if "quantemu" in line] == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("probes.json", "{", "not valid JSON"),
        ("probes.json", {"format": 2}, "it has format 2, but this release reads up to 1"),
        ("probes.json", {"format": 1, "soc": A2, "probes": 3}, "probes: must be a valid list, got 3"),
        ("probes.json", {"format": 1, "soc": A2, "probes": []}, "probes: List should have at least 1"),
        ("probes.json", {"format": 1, "soc": A2, "probes": [{"question": "req8.clamp", "cells": [[0, 99]]}]}, "cells"),
        ("results/run.json", {"format": 1, "device": {"chip": "Ascend950PR"}}, "but ran on Ascend950PR"),
        ("results/req8.clamp.out.bin", "short", "1024"),
    ],
)
def test_a_damaged_folder_is_bad_input(file, content, message, tmp_path):
    write_probes(tmp_path, A2, only=["req8.clamp"])
    with pytest.raises(CaseError, match="holds no results"):
        check_probes(tmp_path)
    play_probes(tmp_path)
    (tmp_path / file).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(CaseError, match=message):
        check_probes(tmp_path)


def test_unknown_questions_and_answers_are_refused(tmp_path):
    with pytest.raises(CaseError, match=r"unknown question for Ascend910B 'mx\.\*'"):
        write_probes(tmp_path, A2, only=["mx.*"])
    assert list(tmp_path.iterdir()) == []
    write_probes(tmp_path, A2, only=["req8.clamp"])
    with pytest.raises(CaseError, match="unknown answer"):
        play_probes(tmp_path, {"req8.clamp": "sometimes"})
