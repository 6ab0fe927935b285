"""A folder of probes: a case for each question, a manifest, and the script that runs them on a device."""

import fnmatch
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from quantemu import __version__
from quantemu.cases import CaseError, case_files, load_case, text
from quantemu.cases.atomic import write_files
from quantemu.cases.attributes import checked_soc
from quantemu.cases.case import StrPath
from quantemu.cases.dtypes import dtype_name
from quantemu.cases.errors import about, unknown
from quantemu.chips import SOCS, get_soc
from quantemu.diagnosis.probes.inputs import Probe
from quantemu.diagnosis.probes.questions import QUESTIONS

FORMAT = 1
MANIFEST = "probes.json"
SCRIPT = "run_on_device.py"
RESULTS = "results"
RUN_RECORD = "run.json"
_LARGEST_JSON = 4 << 20


def _chosen(soc: str, patterns: Sequence[str] | None) -> list[str]:
    keys = [key for key, question in QUESTIONS.items() if SOCS[soc][0] in question.chips]
    for pattern in patterns or ():
        if not fnmatch.filter(keys, pattern):
            raise unknown(f"question for {soc}", pattern, keys)
    return [key for key in keys if any(fnmatch.fnmatch(key, pattern) for pattern in patterns or ["*"])]


def write_probes(
    folder: StrPath, soc: str | None = None, *, only: Sequence[str] | None = None, force: bool = False
) -> list[str]:
    """Write the probes for a chip, or those whose questions match a pattern in `only`. Return the questions."""
    soc = soc or get_soc()
    if soc is None:
        raise CaseError("each chip has its own probes: pass --soc Ascend910B or --soc Ascend950")
    soc = checked_soc(soc)
    files = {SCRIPT: resources.files("quantemu.diagnosis.probes").joinpath("device_script.py").read_bytes()}
    entries: list[dict[str, Any]] = []
    for key in _chosen(soc, [only] if isinstance(only, str) else only):
        question = QUESTIONS[key]
        case, cells = question.build(soc)
        comment = f"Experiment {question.experiment}, {key}: {' | '.join(question.answers)}"
        files |= {f"{key}/{name}": content for name, content in case_files(case, comment=comment).items()}
        inputs = {
            name: {"file": f"{key}/{name}.bin", "dtype": dtype_name(t.dtype), "shape": t.shape, "nz": t.is_nz}
            for name, t in case.inputs.items()
        }
        output_dtype = dtype_name(next(iter(case.outputs.values())).dtype)
        entries.append({"question": key, "inputs": inputs, "output_dtype": output_dtype, "cells": cells})
    files[MANIFEST] = json.dumps({"format": FORMAT, "quantemu": __version__, "soc": soc, "probes": entries}).encode()
    write_files({Path(folder) / name: content for name, content in files.items()}, replace=force)
    return [entry["question"] for entry in entries]


def read_json(path: Path) -> dict[str, Any]:
    with about(path):
        record = text.read_json(path, _LARGEST_JSON)
        found = record.get("format") if isinstance(record, dict) else None
        if found != FORMAT:
            raise CaseError(f"format must be {FORMAT}, got {found!r}; a newer quantemu may have written it")
    return dict(record)


def read_probes(folder: Path) -> tuple[str, dict[str, Probe]]:
    """Return the SoC and each question's probe, as the folder holds it and not as this release would make it."""
    manifest = read_json(folder / MANIFEST)
    with about(folder / MANIFEST):
        try:
            soc = checked_soc(manifest["soc"])
            listed = {str(p["question"]): [(int(i), int(j)) for i, j in p["cells"]] for p in manifest["probes"]}
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise CaseError(f"this is not a manifest that `quantemu probe` wrote ({error!r})") from None
        if not listed:
            raise CaseError("it lists no probes")
        for key in listed.keys() - QUESTIONS:
            raise unknown("question", key, QUESTIONS)
    probes = {key: Probe(load_case(folder / key), listed[key]) for key in QUESTIONS if key in listed}
    for key, (case, cells) in probes.items():
        shape = next(iter(case.outputs.values())).shape
        if not cells or not all(len(shape) == 2 and 0 <= i < shape[0] and 0 <= j < shape[1] for i, j in cells):
            raise CaseError(f"{folder / MANIFEST}: the cells of {key} must lie in its output of {list(shape)}")
    return soc, probes
