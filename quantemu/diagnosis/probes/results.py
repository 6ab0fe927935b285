"""Reading what a device answered, and answering in its place."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import __version__
from quantemu.cases import Case
from quantemu.cases.attributes import checked_soc
from quantemu.chips import SOCS
from quantemu.diagnosis.dumps import read_dumps
from quantemu.diagnosis.outputs import CodedArray, Mask, differing
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.diagnosis.probes.folder import (
    FORMAT,
    LARGEST_JSON,
    RESULTS,
    RUN_RECORD,
    SCRIPT,
    DeviceRecord,
    read_probes,
)
from quantemu.diagnosis.probes.inputs import Probe
from quantemu.diagnosis.probes.playback import ANY_ERRORS, Answers, play
from quantemu.diagnosis.probes.questions import QUESTIONS, Question
from quantemu.diagnosis.records import VERSION, plain
from quantemu.io import StrPath
from quantemu.io.atomic import write_files
from quantemu.io.errors import InputError, unknown
from quantemu.io.schema import read_json
from quantemu.jobs import MX_BLOCK

ProbeStatus = Literal["as emulated", "differs", "undecided", "does not arise", "none fits", "not run"]
VARIES = "within 1 ULP, varying with the input"
_SHOWN_CELLS = 16


class Finding(NamedTuple):
    experiment: int
    question: str
    status: ProbeStatus
    fits: tuple[str, ...]  # the answers that give the device's bytes
    emulated: str
    observed: tuple[str, ...] = ()  # the bits of the first elements that matter
    error: str | None = None  # why the device gave no result
    options: Mapping[str, Any] = {}  # that make the emulator give the one answer that fits


class Findings(NamedTuple):
    soc: str
    device: dict[str, str]
    findings: tuple[Finding, ...]

    @property
    def as_emulated(self) -> bool:
        return all(finding.status in ("as emulated", "does not arise") for finding in self.findings)

    @property
    def options(self) -> dict[str, Any]:
        """The options that make the emulator follow the device where it differs, and that no other result rules out."""
        wanted = {item for each in self.findings if each.status == "differs" for item in each.options.items()}
        for finding in self.findings:
            choices = QUESTIONS[finding.question].options
            offered = {item for options in choices.values() for item in options.items()}
            if finding.fits:
                wanted -= offered - {item for answer in finding.fits for item in choices.get(answer, {}).items()}
        return dict(sorted(wanted))

    def to_dict(self) -> dict[str, Any]:
        summary = {"version": VERSION, "quantemu": __version__, "as_emulated": self.as_emulated}
        return {**summary, "options": self.options, **plain(self)}


def _play(key: str, case: Case, answers: Answers, shape: tuple[int, int]) -> list[NDArray[Any]]:
    options = QUESTIONS[key].options.get(answers.get(key, ""))
    return play(key, case.with_options(**options) if options else case, answers, shape)


def play_probes(folder: StrPath, answers: Mapping[str, str] | None = None, *, force: bool = False) -> None:
    """Write the results that a chip with these answers would give. Other questions get the emulator's answers."""
    answers = answers or {}
    soc, probes = read_probes(Path(folder))
    for key, answer in answers.items():
        if key not in probes:
            raise unknown("question", key, probes)
        if answer not in QUESTIONS[key].answers:
            raise unknown(f"answer to {key}", answer, QUESTIONS[key].answers)
    device = {"chip": soc, "emulated_by": f"quantemu {__version__}"}
    files = {RUN_RECORD: json.dumps({"format": FORMAT, "device": device, "errors": {}}).encode()}
    for key, (case, _) in probes.items():
        rows, *_, columns = next(iter(case.outputs.values())).shape
        played = zip(case.outputs, _play(key, case, answers, (rows, columns)), strict=True)
        files |= {f"{key}.{name}.bin": codes.tobytes() for name, codes in played}
    write_files({Path(folder, RESULTS, name): content for name, content in files.items()}, replace=force)


def _settle(
    question: Question, probe: Probe, observed: CodedArray, known: Answers
) -> tuple[ProbeStatus, tuple[str, ...]]:
    key, later, (rows, columns) = question.key, question.depends_on, np.transpose(probe.cells)

    def misses(answer: str) -> Iterator[Mask]:
        """Yield where an answer misses the device's bytes, under each set of answers to the later questions."""
        for others in product(*(QUESTIONS[name].answers for name in later)):
            answers = {**known, **dict(zip(later, others, strict=True)), key: answer}
            played = _play(key, probe.case, answers, (rows.max() + 1, columns.max() + 1))
            scales = None if observed.scales is None else played[1][rows, columns // MX_BLOCK]
            yield differing(CodedArray(key, observed.dtype, played[question.output][rows, columns], scales), observed)

    fits = tuple(answer for answer in question.answers if not all(map(np.any, misses(answer))))
    if len(fits) == 1:
        return "as emulated" if fits[0] == question.answers[0] else "differs", fits
    if fits:
        return "does not arise" if fits == question.answers else "undecided", fits
    if question.may_vary and not np.all([next(misses(errors)) for errors in ANY_ERRORS], axis=0).any():
        return "differs", (VARIES,)
    return "none fits", ()


def _read_record(path: Path, soc: str) -> DeviceRecord:
    record = read_json(path, DeviceRecord, LARGEST_JSON) if path.exists() else DeviceRecord(format=FORMAT)
    ran_on = soc
    with suppress(InputError):  # the script could not tell
        ran_on = checked_soc(record.device.get("chip", ""))
    if SOCS[ran_on][0] is not SOCS[soc][0]:
        chip = record.device["chip"]
        raise InputError(f"{path}: the probes are for {soc}, but ran on {chip}; write those for that chip")
    return record


def check_probes(folder: StrPath) -> Findings:
    """Say, for each question, which answers give the bytes in the folder's results."""
    soc, probes = read_probes(Path(folder))
    results = Path(folder, RESULTS)
    if not any(results.glob("*")):
        raise InputError(f"{results} holds no results; run {SCRIPT} on the device first")
    record, known, findings = _read_record(results / RUN_RECORD, soc), dict[str, str](), []
    for key, probe in probes.items():
        question = QUESTIONS[key]
        finding = Finding(question.experiment, key, "not run", (), question.answers[0], error=record.errors.get(key))
        files = {name: results / f"{key}.{name}.bin" for name in probe.case.outputs}
        if all(path.exists() for path in files.values()):
            output = read_dumps(Pipeline.of(probe.case), files)[question.output]
            observed = output.reshape(len(output.codes), -1)[tuple(np.transpose(probe.cells))]
            status, fits = _settle(question, probe, observed, known)
            shown = tuple(observed[i].hex() for i in range(min(len(probe.cells), _SHOWN_CELLS)))
            options = dict(question.options.get(fits[0], {})) if len(fits) == 1 else {}
            finding = finding._replace(status=status, fits=fits, observed=shown, options=options)
            if fits and fits[0] in question.answers:
                known[key] = fits[0]
        findings.append(finding)
    return Findings(soc, record.device, tuple(findings))
