"""Planning a study, and putting its report together."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

import quantemu
from quantemu import _kernels
from quantemu.io import StrPath, with_home
from quantemu.study import work
from quantemu.study.checkpoints import open_checkpoint
from quantemu.study.errors import StudyError
from quantemu.study.execution import JobQueue, dask_executor
from quantemu.study.files import check_destination, write_report
from quantemu.study.models import StoredModel, loading_from, locate
from quantemu.study.records import Report
from quantemu.study.schemes import SCHEMES, read_recipe
from quantemu.study.sensitivity import measure_sensitivity
from quantemu.study.settings import Names, Settings, as_names, chosen_dtype, chosen_options, chosen_socs, socs_for
from quantemu.study.streaming import StreamedModel
from quantemu.study.summary import check_coverage, summarize
from quantemu.study.swap import check_fusion, plan_recipe
from quantemu.study.texts import Windows, cut_windows, load_text
from quantemu.study.work import ModelId, StudyJob

_TOKENS_PER_JOB = 2048  # each job reads and rounds every weight, so fewer would waste time


class _PlannedRow(NamedTuple):
    name: str
    recipe: str
    settings: Settings
    checkpoint: ModelId | None = None


def run_study(
    model: StrPath,
    text: StrPath,
    schemes: Names = None,
    *,
    checkpoint: StrPath | Sequence[StrPath] | None = None,
    soc: Names = None,
    options: Mapping[str, str | int] | None = None,
    dtype: str | torch.dtype | None = None,
    include: Names = None,
    skip: Names = None,
    head: bool = False,
    sqnr: bool = False,
    sensitivity: bool = False,
    keep: float = 0.1,
    encoding: str | None = None,
    column: str | None = None,
    window: int | None = None,
    max_tokens: int | None = None,
    out: StrPath | Callable[[StoredModel], StrPath] | None = None,
    threads: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Report:
    """Measure what `model`, a Hugging Face name or a folder, loses on the file `text` when it is quantized.

    There is a row for each scheme and each `checkpoint` folder, on each `soc` that runs it; with neither given, for
    every scheme that can be deployed. `out` is a folder, or a function that gives one for the opened model. It gets
    each job as it finishes and the report's files at the end, and jobs already there are not run again. Jobs run here
    unless an `executor`, or the address of a Dask `scheduler`, is given.
    """
    _check_count("window", window, 2)
    _check_count("max_tokens", max_tokens, 2)
    _check_count("threads", threads, 1, _kernels.MAX_THREADS)
    if not isinstance(keep, int | float) or not 0 <= keep <= 1:
        raise StudyError(f"keep must be a share from 0 to 1, got {keep!r}")
    if executor is not None and scheduler is not None:
        raise StudyError("give an executor or a scheduler, not both")
    named, socs = as_names(schemes), chosen_socs(soc)
    folders = [checkpoint] if isinstance(checkpoint, str | os.PathLike) else list(checkpoint or ())
    common = Settings("", "", chosen_options(options), chosen_dtype(dtype), as_names(include), as_names(skip), head)
    if folders and not named and (common.include or common.skip or head or sqnr or sensitivity):
        raise StudyError(
            "include, skip, head, sqnr and sensitivity apply to schemes, not checkpoints; name a scheme too"
        )
    planned = list(_scheme_rows(named, socs, common)) if named or not folders else []
    text_path = with_home(text)
    content = load_text(text_path, encoding, column)

    with ExitStack() as stack:
        if scheduler is not None:
            executor = stack.enter_context(dask_executor(scheduler))
        stack.callback(work.set_threads, *work.get_threads())
        stack.callback(work.MEMORY.clear)
        original = StoredModel(locate(model))
        if original.is_quantized:
            raise StudyError(
                f"{model} is already quantized; give its float original, and it as checkpoint (--checkpoint)"
            )
        original.check_complete()
        windows = cut_windows(original, content, window, max_tokens)
        common, skeleton = replace(common, rows_per_call=windows.length), original.skeleton()
        half = common.dtype or original.dtype
        planned = [
            row._replace(settings=replace(row.settings, dtype=half, rows_per_call=windows.length))
            for row in _fit_to_model(planned, skeleton, by_default=not named)
        ]
        planned += [row for folder in folders for row in _checkpoint_rows(folder, original, socs, common)]
        identity = work.MEMORY.keep(original)
        folder = None if out is None else with_home(out(original) if callable(out) else out)
        if folder is not None:
            check_destination(folder, original.is_subject_of, sensitivity, text_path)
        _check_predictions(original, windows)

        threads = threads or quantemu.get_num_threads()
        measures, batches = "sqnr" if sqnr else "losses", list(_batches(windows))
        jobs = [
            [
                StudyJob(
                    identity, row.checkpoint, row.settings, batch, windows.begin, measures, threads, work.packages()
                )
                for batch in batches
            ]
            for row in planned
        ]
        queue, rows = JobQueue(folder and folder / "jobs", executor, progress), []
        for plan, its_jobs, results in zip(planned, jobs, queue.run(jobs, "Study"), strict=True):
            row = summarize(
                plan.name, plan.recipe, plan.settings, plan.checkpoint.sha256 if plan.checkpoint else None, results
            )
            check_coverage(row.layers)
            if sensitivity and plan.checkpoint is None:
                float_head = None if head else _head_name(skeleton)
                found = measure_sensitivity(row, its_jobs, queue, keep, original.stored_name, float_head)
                row = row.model_copy(update={"sensitivity": found})
            rows.append(row)
        report = Report(
            model=_printable(model),
            model_sha256=identity.sha256,
            text=_printable(text_path.name),
            text_sha256=hashlib.sha256(content.encode()).hexdigest(),
            tokens=sum(map(len, windows.tokens)),
            window=windows.length,
            begin_tokens=windows.begin,
            dtype=rows[0].dtype,
            include=list(common.include),
            skip=list(common.skip),
            head=head,
            threads=threads,
            packages=work.packages(),
            rows=rows,
        )
    if folder is not None:
        write_report(report, folder, original.is_subject_of)
    return report


def _check_count(name: str, value: int | None, least: int, most: int | None = None) -> None:
    if value is not None and (not isinstance(value, int) or value < least or value > (most or value)):
        bounds = f"from {least} to {most}" if most else f"of at least {least}"
        raise StudyError(f"{name} must be an integer {bounds}, got {value!r}")


def _printable(path: StrPath) -> str:
    """Return a file's name as text, with any bytes that are not UTF-8 spelt out."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _scheme_rows(names: Sequence[str], socs: Sequence[str], common: Settings) -> Iterator[_PlannedRow]:
    chips = {replace(common, soc=soc).chip for soc in socs}
    usual = [
        name for name, scheme in SCHEMES.items() if scheme.method.name and (not chips or chips & set(scheme.chips))
    ]
    for recipe in dict.fromkeys(map(read_recipe, names or usual)):
        for soc in socs_for(recipe.name, recipe.chips, socs):
            yield _PlannedRow(recipe.name, recipe.description, replace(common, scheme=recipe.name, soc=soc))


def _fit_to_model(planned: list[_PlannedRow], model: Any, by_default: bool) -> Iterator[_PlannedRow]:
    """Check the patterns before any work. Of the default schemes, drop those whose experts cannot be deployed."""
    for row in planned:
        plan = plan_recipe(model, row.settings)
        check_fusion(model, plan)
        check_coverage(plan.layers)
        experts = [each.method for each in plan.assignments.values() if each.matrix.is_experts]
        if not by_default or all(row.settings.chip in method.expert_chips for method in experts):
            yield row


def _checkpoint_rows(
    folder: StrPath, original: StoredModel, socs: Sequence[str], common: Settings
) -> Iterator[_PlannedRow]:
    checkpoint = open_checkpoint(folder)
    half = common.dtype or checkpoint.dtype
    usable = socs_for(str(folder), checkpoint.chips, socs)
    checkpoint.check_tensors(half)
    checkpoint.check_made_from(original)
    name, identity = _printable(os.path.normpath(folder)), work.MEMORY.keep(checkpoint)
    for soc in usable:
        settings = Settings("", soc, common.options, half, rows_per_call=common.rows_per_call)
        yield _PlannedRow(name, "A checkpoint, with its own codes and scales.", settings, identity)


def _head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, module in model.named_modules() if module is head), None)


def _check_predictions(stored: StoredModel, windows: Windows) -> None:
    """Refuse a model whose perplexity on these tokens would mean nothing."""
    model = stored.skeleton()
    vocabulary = len(model.get_input_embeddings().weight)
    if (highest := max(tokens.max() for tokens in windows.tokens)) >= vocabulary:
        raise StudyError(f"the tokenizer of {stored.source} gives token {highest}, but the model has only {vocabulary}")
    first, second = windows.tokens[0][:2].tolist()
    streamed = StreamedModel(stored, model)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), loading_from(f"{stored.source} a block at a time"):
        decoded = streamed.decode(torch.tensor([[first, second], [first, (second + 1) % vocabulary]]))
        one, other = streamed.logits(decoded, decoded.last_hidden_state[:, 0])
    if not one.isfinite().any():
        raise StudyError(f"{stored.source} gives NaN in float32")
    if not torch.allclose(one, other, rtol=1e-4, atol=1e-4):
        raise StudyError(f"{stored.source} is not a causal language model: its predictions look at later tokens")


def _batches(windows: Windows) -> Iterator[Any]:
    """Yield each job's windows as a matrix. A shorter last window has a job of its own."""
    step = max(_TOKENS_PER_JOB // windows.length, 1)
    for _, group in groupby(windows.tokens, len):
        equal = list(group)
        yield from (np.stack(equal[at : at + step]) for at in range(0, len(equal), step))
