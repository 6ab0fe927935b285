"""Reading what a device answered, and answering in its place."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from quantemu import __version__, _kernels
from quantemu.cases import Case, CaseError, read_dump
from quantemu.cases.atomic import write_files
from quantemu.cases.case import StrPath
from quantemu.cases.errors import unknown
from quantemu.chips import SOCS, soc_name
from quantemu.diagnosis.jobs_of import matmul_job
from quantemu.diagnosis.outputs import Output, differing
from quantemu.diagnosis.probes.behaviour import Behaviour, play_job
from quantemu.diagnosis.probes.folder import FORMAT, RESULTS, RUN_RECORD, SCRIPT, read_json, read_probes
from quantemu.diagnosis.probes.inputs import Probe
from quantemu.diagnosis.probes.questions import QUESTIONS, Question
from quantemu.diagnosis.records import VERSION, plain
from quantemu.diagnosis.slices import problems, stored_dtype
from quantemu.diagnosis.tensors import logical_outputs
from quantemu.jobs import MX_BLOCK, MatmulJob

Status = Literal["as emulated", "differs", "undecided", "does not arise", "none fits", "not run"]
_SHOWN_CELLS = 16


class Finding(NamedTuple):
    experiment: int
    question: str
    status: Status
    fits: tuple[str, ...]  # the answers that give the device's bytes
    emulated: str
    observed: tuple[str, ...] = ()  # the bits of the first elements that matter
    error: str | None = None  # why the device gave no result


class Findings(NamedTuple):
    soc: str
    device: dict[str, str]
    findings: tuple[Finding, ...]

    @property
    def as_emulated(self) -> bool:
        return all(finding.status in ("as emulated", "does not arise") for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "quantemu": __version__, "as_emulated": self.as_emulated, **plain(self)}


def _job(key: str, case: Case, behaviour: Behaviour) -> MatmulJob:
    if key.startswith("scale_order") and key in behaviour:
        case = case.with_options(scale_order=behaviour[key])
    job = matmul_job(case)
    if job is None or problems(job) > 1:
        raise CaseError(f"the case of {key} is not the one that `quantemu probe` wrote")
    return job


def _play_outputs(key: str, case: Case, behaviour: Behaviour) -> dict[str, bytes]:
    job = _job(key, case, behaviour)
    pairs = zip(case.outputs, play_job(job, behaviour, job.m, job.n), strict=False)
    return {name: codes.tobytes() for name, codes in pairs if codes is not None}


def _play_cells(key: str, probe: Probe, behaviour: Behaviour) -> Output:
    job, (rows, columns) = _job(key, probe.case, behaviour), np.transpose(probe.cells)
    codes, scales = play_job(job, behaviour, rows.max() + 1, columns.max() + 1)
    scales = None if scales is None else scales[rows, columns // MX_BLOCK]
    return Output(key, stored_dtype(job), codes[rows, columns], scales)


def play_probes(folder: StrPath, answers: Mapping[str, str] | None = None, *, force: bool = False) -> None:
    """Write the results that a chip with these answers would give. Other questions get the emulator's answers."""
    answers = answers or {}
    soc, probes = read_probes(Path(folder))
    for key, answer in answers.items():
        if key not in probes:
            raise unknown("question", key, probes)
        if answer not in QUESTIONS[key].answers:
            raise unknown(f"answer to {key}", answer, QUESTIONS[key].answers)
    files = {
        f"{key}.{name}.bin": content
        for key, probe in probes.items()
        for name, content in _play_outputs(key, probe.case, answers).items()
    }
    device = {"chip": soc, "emulated_by": f"quantemu {__version__}"}
    files[RUN_RECORD] = json.dumps({"format": FORMAT, "device": device, "errors": {}}).encode()
    write_files({Path(folder, RESULTS, name): content for name, content in files.items()}, replace=force)


def _read_cells(probe: Probe, files: Mapping[str, Path]) -> Output:
    tensors = {name: read_dump(probe.case, name, path) for name, path in files.items()}
    return logical_outputs(probe.case, tensors)[0][tuple(np.transpose(probe.cells))]


def _settle(question: Question, probe: Probe, observed: Output, known: Behaviour) -> tuple[Status, tuple[str, ...]]:
    key, later = question.key, question.whatever
    others = [dict(zip(later, each, strict=True)) for each in product(*(QUESTIONS[name].answers for name in later))]
    # For each answer, where each version of it misses the device's bytes.
    misses = {
        answer: [differing(_play_cells(key, probe, {**known, **other, key: answer}), observed) for other in others]
        for answer in question.answers
    }
    fits = tuple(answer for answer, versions in misses.items() if not np.any(versions, axis=1).all())
    if len(fits) == 1:
        return "as emulated" if fits[0] == question.answers[0] else "differs", fits
    if fits:
        return "does not arise" if fits == question.answers else "undecided", fits
    if question.mixture and not np.concatenate(list(misses.values())).all(axis=0).any():
        return "differs", (question.mixture,)
    return "none fits", ()


def _read_record(results: Path, soc: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return what the script noted of the device, and its errors. Results made by other means have no such record."""
    path = results / RUN_RECORD
    record = read_json(path) if path.exists() else {}
    tables = [record.get(name, {}) for name in ("device", "errors")]
    if not all(isinstance(table, dict) for table in tables):
        raise CaseError(f"{path}: device and errors must be objects")
    device, errors = ({key: str(value) for key, value in table.items()} for table in tables)
    try:
        ran_on = soc_name(device.get("chip", ""))
    except ValueError:
        return device, errors
    if SOCS[ran_on][0] is not SOCS[soc][0]:
        raise CaseError(f"{path}: the probes are for {soc}, but ran on {device['chip']}; write those for that chip")
    return device, errors


def check_probes(folder: StrPath) -> Findings:
    """Say, for each question, which answers give the bytes in the folder's results."""
    soc, probes = read_probes(Path(folder))
    results = Path(folder, RESULTS)
    if not any(results.glob("*")):
        raise CaseError(f"{results} holds no results; run {SCRIPT} on the device first")
    device, errors = _read_record(results, soc)
    known: dict[str, str] = {}
    findings = []
    for key, probe in probes.items():
        question = QUESTIONS[key]
        finding = Finding(question.experiment, key, "not run", (), question.answers[0], error=errors.get(key))
        files = {name: results / f"{key}.{name}.bin" for name in probe.case.outputs}
        if all(path.exists() for path in files.values()):
            observed = _read_cells(probe, files)
            with _kernels.ieee_mode():
                status, fits = _settle(question, probe, observed, known)
            shown = tuple(observed[i].hex() for i in range(min(len(probe.cells), _SHOWN_CELLS)))
            finding = finding._replace(status=status, fits=fits, observed=shown)
            if fits and fits[0] in question.answers:
                known[key] = fits[0]
        findings.append(finding)
    return Findings(soc, device, tuple(findings))
