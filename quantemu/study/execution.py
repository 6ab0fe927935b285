"""Running the jobs that are not done yet, here or on a cluster, and keeping their results for a later run."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import ValidationError
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from quantemu.io.atomic import write_files
from quantemu.study import work
from quantemu.study.errors import StudyError
from quantemu.study.records import JobResult
from quantemu.study.work import StudyJob


class JobQueue:
    """Results are saved in `folder`, if there is one, each under a key that covers all that its numbers depend on."""

    def __init__(self, folder: Path | None, executor: Executor | None, progress: bool) -> None:
        self._folder, self._executor, self._progress = folder, executor, progress

    def run(self, rows: Sequence[Sequence[StudyJob]], title: str) -> list[list[JobResult]]:
        """Return the results of several rows of jobs, which all have the same windows in the same order."""
        # Jobs on the same windows go together, as they share the float model's output.
        jobs = {job.key: job for column in zip(*rows, strict=True) for job in column}
        done = {key: result for key in jobs if (result := self._load(key))}
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn()
        console = Console(stderr=True, quiet=not self._progress)
        with (
            Progress(*columns, console=console, disable=not self._progress, redirect_stdout=False) as bar,
            closing(self._results([job for key, job in jobs.items() if key not in done])) as results,
        ):
            task = bar.add_task(title, total=len(jobs), completed=len(done))
            for result in results:
                if self._folder is not None:
                    write_files({self._folder / f"{result.key}.json": result.model_dump_json().encode()}, replace=True)
                done[result.key] = result
                bar.advance(task)
        return [[done[job.key] for job in row] for row in rows]

    def _load(self, key: str) -> JobResult | None:
        """Return a job's result, or None if it has to be computed because it is missing or damaged."""
        try:
            result = self._folder and JobResult.model_validate_json((self._folder / f"{key}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return result if result and result.key == key else None

    def _results(self, jobs: list[StudyJob]) -> Generator[JobResult, None, None]:
        """Yield results as they come. If one fails, or the caller stops, jobs that have not started are cancelled."""
        if self._executor is None:
            yield from map(work.run_job, jobs)
            return
        pending = set()
        try:
            for job in jobs:
                pending.add(self._executor.submit(work.run_job, job))
            for future in as_completed(pending):
                pending.remove(future)
                yield future.result()
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise StudyError("a scheduler needs Dask: in quantemu's clone, run pip install '.[dask]'") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StudyError(f"cannot reach the scheduler {address}: {error}") from error
    with client:
        yield client.get_executor(pure=False)
