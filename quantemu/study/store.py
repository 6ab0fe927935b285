"""Finished jobs on disk, each under a key that covers everything its numbers depend on."""

from pathlib import Path

from pydantic import ValidationError

from quantemu.cases.atomic import write_files
from quantemu.study.records import JobResult


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def load(self, key: str) -> JobResult | None:
        """Return a job's result, or None if it has to be computed because it is missing or damaged."""
        try:
            result = JobResult.model_validate_json(self._path(key).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return result if result.key == key else None

    def save(self, result: JobResult) -> None:
        write_files({self._path(result.key): result.model_dump_json().encode()}, replace=True)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.json"
