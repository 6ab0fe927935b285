"""A report's files."""

import os
from pathlib import Path

from pydantic import ValidationError

from quantemu.cases.atomic import write_files
from quantemu.study.errors import StudyError
from quantemu.study.page import html_page
from quantemu.study.records import Report
from quantemu.study.tables import layers_csv, summary_csv

JSON, PAGE = "study.json", "study.html"
_WRITERS = {
    JSON: lambda report: report.model_dump_json(indent=1).encode(),
    "study.csv": summary_csv,
    "layers.csv": layers_csv,
    PAGE: html_page,
}


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a study.json, or the one in a folder."""
    file = Path(path) / JSON if Path(path).is_dir() else Path(path)
    try:
        return Report.model_validate_json(file.read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise StudyError(f"{file} is not a study that this release can read ({where}: {first['msg']})") from None


def check_destination(folder: Path, text: Path | None = None) -> None:
    """Refuse a folder in which the report would replace anything but an earlier report."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise StudyError(f"out must be a folder, and {folder} is a file")
    if text is not None and text.resolve() in {(folder / name).resolve() for name in _WRITERS}:
        raise StudyError(f"the report would replace the text, {text}; choose another folder")
    taken = [name for name in _WRITERS if os.path.lexists(folder / name)]
    if taken:
        try:
            load_report(folder / JSON)
        except (StudyError, OSError):
            raise StudyError(f"{folder / taken[0]} exists and is not part of a study; choose another folder") from None


def save_report(report: Report, folder: str | os.PathLike[str]) -> None:
    """Write study.json, study.csv, layers.csv and study.html, in place of an earlier report's."""
    check_destination(Path(folder))
    write_files({Path(folder) / name: write(report) for name, write in _WRITERS.items()}, replace=True)
