"""A report's files."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from quantemu.io import StrPath, with_home
from quantemu.io.atomic import write_files
from quantemu.io.errors import InputError
from quantemu.io.schema import read_json
from quantemu.study.errors import StudyError
from quantemu.study.models import StoredModel
from quantemu.study.page import html_page
from quantemu.study.records import Report
from quantemu.study.tables import exclude_yaml, layers_csv, summary_csv

JSON, PAGE, EXCLUDE = "study.json", "study.html", "exclude.yaml"
_REPORT_LIMIT = 1 << 30
_IsSameModel = Callable[[Report], bool]
_WRITERS: dict[str, Callable[[Report], bytes]] = {
    JSON: lambda report: report.model_dump_json(indent=1).encode(),
    "study.csv": summary_csv,
    "layers.csv": layers_csv,
    PAGE: html_page,
    EXCLUDE: exclude_yaml,
}


def load_report(path: StrPath) -> Report:
    """Read a study.json of this release or an earlier one, or the one in a folder."""
    file = with_home(path)
    try:
        return read_json(file / JSON if file.is_dir() else file, Report, _REPORT_LIMIT)
    except InputError as error:
        raise StudyError(f"not a study that this release can read: {error}") from None


def _earlier_report(folder: Path) -> Report | None:
    with suppress(StudyError):
        return load_report(folder / JSON)
    return None


def _names(ranked: bool) -> list[str]:
    return [name for name in _WRITERS if ranked or name != EXCLUDE]


def _is_ranked(report: Report | None) -> bool:
    return report is not None and any(row.sensitivity for row in report.rows)


def default_folder(name: str, model: StoredModel) -> Path:
    """Return study-NAME, with part of the hash after it if another model of that name has its report there."""
    folder = Path("study-" + re.sub(r"[^\w.-]", "_", Path(name).resolve().name)[:50])
    earlier = _earlier_report(folder)
    return folder if earlier is None or model.is_subject_of(earlier) else Path(f"{folder}-{model.sha256[:8]}")


def check_destination(folder: Path, is_same: _IsSameModel, ranked: bool, text: Path | None = None) -> Report | None:
    """Refuse a folder in which a report would replace anything but one on the same model, and return that one."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise StudyError(f"out must be a folder, and {folder} is a file")
    if text is not None and text.resolve() in {(folder / name).resolve() for name in _WRITERS}:
        raise StudyError(f"the report would replace the text, {text}; choose another folder")
    earlier = _earlier_report(folder)
    for name in _names(ranked):
        if os.path.lexists(folder / name) and (earlier is None or name not in _names(_is_ranked(earlier))):
            raise StudyError(f"{folder / name} exists and is not part of a study; choose another folder")
    if earlier is not None and not is_same(earlier):
        raise StudyError(
            f"{folder} holds a report on another model, or on other weights ({earlier.model}, SHA-256 "
            f"{earlier.model_sha256[:8]}); choose another folder with out (--out), or delete that one"
        )
    return earlier


def save_report(report: Report, folder: StrPath) -> None:
    """Write study.json, study.csv, layers.csv, study.html and any exclude.yaml, in place of the model's last report."""
    write_report(report, with_home(folder), lambda earlier: earlier.model_sha256 == report.model_sha256)


def write_report(report: Report, folder: Path, is_same: _IsSameModel) -> None:
    ranked = _is_ranked(report)
    earlier = check_destination(folder, is_same, ranked)
    write_files({folder / name: _WRITERS[name](report) for name in _names(ranked)}, replace=True)
    stale = folder / EXCLUDE
    if earlier and not ranked and stale.is_file() and stale.read_bytes() == exclude_yaml(earlier) != b"":
        stale.unlink()
