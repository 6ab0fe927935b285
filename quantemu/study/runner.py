"""Planning a study, running the jobs that are not done yet, and putting the report together."""

import hashlib
import os
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from torch import nn
from tqdm.auto import tqdm

import quantemu
from quantemu import _kernels
from quantemu.study import sources, work
from quantemu.study.discovery import find_gelu_mlps, find_matrices
from quantemu.study.errors import StudyError
from quantemu.study.files import check_destination, save_report
from quantemu.study.records import JobResult, Report, Row
from quantemu.study.schemes import SCHEMES, Scheme, as_names, find_scheme
from quantemu.study.settings import Names, Settings, choose_settings, chosen_socs, runs_on, socs_for
from quantemu.study.store import Store
from quantemu.study.summary import summarize
from quantemu.study.swap import choose_layers, no_mlp_error
from quantemu.study.work import Job

_TOKENS_PER_JOB = 1024


def run_study(
    model: str | os.PathLike[str],
    text: str | os.PathLike[str],
    schemes: Names = None,
    *,
    soc: Names = None,
    options: Mapping[str, str | int] | None = None,
    dtype: str = "bfloat16",
    include: Names = None,
    skip: Names = None,
    head: bool = False,
    window: int | None = None,
    max_tokens: int | None = None,
    out: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Report:
    """Measure what `model`, a Hugging Face name or a folder, loses on the file `text` under each scheme.

    There is a row for each scheme on each `soc` that runs it; with no schemes given, for all that fit. With `out`,
    that folder gets each job as it finishes and the report's files at the end, and jobs already there are not run
    again. Jobs run here unless an `executor`, or the address of a Dask `scheduler`, is given.
    """
    _check_count("window", window, 2)
    _check_count("max_tokens", max_tokens, 2)
    _check_count("threads", threads, 1, _kernels.MAX_THREADS)
    if executor is not None and scheduler is not None:
        raise StudyError("give an executor or a scheduler, not both")
    named, socs = as_names(schemes), chosen_socs(soc)
    plan = [
        choose_settings(scheme, chip, options, dtype, include, skip, head)
        for scheme in _choose_schemes(named, socs)
        for chip in socs_for(scheme, socs)
    ]
    if out is not None:
        check_destination(Path(out), Path(text))
    content = sources.load_text(Path(text))
    source = sources.locate(model)

    with ExitStack() as stack:
        if scheduler is not None:
            executor = stack.enter_context(_dask_executor(scheduler))
        stack.callback(work.set_threads, *work.get_threads())
        stack.callback(work.MODELS.clear)
        loaded = sources.load_model(source)
        window = sources.choose_window(loaded, window)
        windows = sources.cut_windows(source, content, window, max_tokens)
        sources.check_model(loaded, source, windows)
        plan = _fit_to_model(plan, loaded, strict=bool(named))
        digest = sources.model_digest(loaded)
        work.MODELS.keep(digest, loaded)

        threads = threads or quantemu.get_num_threads()
        step = max(_TOKENS_PER_JOB // window, 1)
        pieces = [tuple(windows[at : at + step]) for at in range(0, len(windows), step)]
        jobs = [[Job(source, digest, row, piece, threads, work.packages()) for piece in pieces] for row in plan]
        store = Store(Path(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out) / "jobs")
        _run([job for row in jobs for job in row], store, executor, progress)
        report = Report(
            model=str(model),
            model_sha256=digest,
            text=Path(text).name,
            text_sha256=hashlib.sha256(content.encode()).hexdigest(),
            tokens=sum(map(len, windows)),
            window=window,
            dtype=plan[0].dtype or dtype,
            include=list(plan[0].include),
            skip=list(plan[0].skip),
            head=head,
            threads=threads,
            packages=work.packages(),
            rows=[_row(row, store) for row in jobs],
        )
    if out is not None:
        save_report(report, out)
    return report


def _check_count(name: str, value: int | None, least: int, most: int | None = None) -> None:
    if value is not None and (not isinstance(value, int) or value < least or value > (most or value)):
        bounds = f"from {least} to {most}" if most else f"of at least {least}"
        raise StudyError(f"{name} must be an integer {bounds}, got {value!r}")


def _choose_schemes(names: Sequence[str], socs: Sequence[str]) -> list[Scheme]:
    if names:
        return [find_scheme(name) for name in as_names(name.lower() for name in names)]
    return [scheme for scheme in SCHEMES.values() if not socs or any(runs_on(scheme, soc) for soc in socs)]


def _fit_to_model(plan: list[Settings], model: nn.Module, strict: bool) -> list[Settings]:
    """Check the patterns before any work. Without a GELU MLP, fused schemes are dropped, or refused if `strict`."""
    layers = choose_layers(find_matrices(model, plan[0].head), plan[0])
    fused = [settings for settings in plan if settings.scheme.fuse_gelu]
    if not fused or any(find_gelu_mlps(model, set(layers))):
        return plan
    if strict:
        raise no_mlp_error(fused[0])
    return [settings for settings in plan if settings not in fused]


@contextmanager
def _dask_executor(address: str) -> Iterator[Executor]:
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


def _run(jobs: list[Job], store: Store, executor: Executor | None, progress: bool) -> None:
    unique = {job.key: job for job in jobs}
    waiting = [job for key, job in unique.items() if store.load(key) is None]
    done = len(unique) - len(waiting)
    with (
        tqdm(desc="Study", total=len(unique), initial=done, unit="job", smoothing=0.1, disable=not progress) as bar,
        closing(_results(waiting, executor)) as results,
    ):
        for result in results:
            store.save(result)
            bar.set_postfix_str(unique[result.key].settings.scheme_name, refresh=False)
            bar.update()


def _results(jobs: list[Job], executor: Executor | None) -> Generator[JobResult, None, None]:
    """Yield results as they come. If one fails, or the caller stops, jobs that have not started are cancelled."""
    if executor is None:
        yield from map(work.run_job, jobs)
        return
    pending = set()
    try:
        for job in jobs:
            pending.add(executor.submit(work.run_job, job))
        for future in as_completed(pending):
            pending.remove(future)
            yield future.result()
    finally:
        for future in pending:
            future.cancel()


def _row(jobs: list[Job], store: Store) -> Row:
    def results() -> Iterator[JobResult]:
        for job in jobs:
            result = store.load(job.key)
            if result is None:
                raise StudyError(f"a result vanished from {store.folder} while the study ran; run it again")
            yield result

    settings = jobs[0].settings
    return summarize(settings.scheme_name, settings.soc, settings.options._asdict(), settings.scheme.recipe, results())
