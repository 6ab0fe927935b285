"""A folder of probes: a case for each question, a manifest, and the script that runs them on a device."""

import fnmatch
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from quantemu import __version__
from quantemu.cases import case_files, load_case
from quantemu.cases.attributes import checked_soc, chosen_soc
from quantemu.chips import SOCS
from quantemu.diagnosis.probes.inputs import Probe
from quantemu.diagnosis.probes.questions import QUESTIONS
from quantemu.io import StrPath
from quantemu.io.atomic import Content, write_files
from quantemu.io.dtypes import dtype_name
from quantemu.io.errors import InputError, about, unknown
from quantemu.io.schema import Schema, read_json

FORMAT = 1
MANIFEST = "probes.json"
SCRIPT = "run_on_device.py"
RESULTS = "results"
RUN_RECORD = "run.json"
LARGEST_JSON = 4 << 20


class ProbeEntry(Schema):
    model_config = ConfigDict(extra="ignore")  # the rest is for the device's script

    question: str
    cells: list[tuple[int, int]] = Field(min_length=1)


class ProbeManifest(Schema):
    VERSION, VERSION_KEY = FORMAT, "format"

    format: int
    quantemu: str = ""
    soc: Annotated[str, AfterValidator(checked_soc)]
    probes: list[ProbeEntry] = Field(min_length=1)


class DeviceRecord(Schema):
    """What the script noted of the device, and each question's error. Results made by other means have none."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)
    VERSION, VERSION_KEY = FORMAT, "format"

    format: int
    device: dict[str, str] = Field(default_factory=dict)
    errors: dict[str, str] = Field(default_factory=dict)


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
    soc = chosen_soc(soc)
    if soc is None:
        raise InputError("each chip has its own probes: pass --soc Ascend910B or --soc Ascend950")
    files: dict[str, Content] = {
        SCRIPT: resources.files("quantemu.diagnosis.probes").joinpath("device_script.py").read_bytes()
    }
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
        entries.append(
            {"question": key, "operator": case.operator, "inputs": inputs, "output_dtype": output_dtype, "cells": cells}
        )
    files[MANIFEST] = json.dumps({"format": FORMAT, "quantemu": __version__, "soc": soc, "probes": entries}).encode()
    write_files({Path(folder) / name: content for name, content in files.items()}, replace=force)
    return [entry["question"] for entry in entries]


def read_probes(folder: Path) -> tuple[str, dict[str, Probe]]:
    """Return the SoC and each question's probe, as the folder holds it and not as this release would make it."""
    manifest = read_json(folder / MANIFEST, ProbeManifest, LARGEST_JSON)
    listed = {entry.question: entry.cells for entry in manifest.probes}
    with about(folder / MANIFEST):
        for key in listed.keys() - QUESTIONS:
            raise unknown("question", key, QUESTIONS)
    probes = {key: Probe(load_case(folder / key), listed[key]) for key in QUESTIONS if key in listed}
    for key, (case, cells) in probes.items():
        shapes, at = [tensor.shape for tensor in case.outputs.values()], QUESTIONS[key].output
        shape = (*shapes[at], 1)[:2] if at < len(shapes) and len(shapes[at]) in (1, 2) else (0, 0)
        if not all(0 <= i < shape[0] and 0 <= j < shape[1] for i, j in cells):
            raise InputError(f"{folder / MANIFEST}: the cells of {key} must lie in its output of {list(shape)}")
    return manifest.soc, probes
