"""quantemu study."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from quantemu.cli import failures
from quantemu.cli.shared import Encoding, Json, Options, pairs
from quantemu.io.errors import InputError

_LAYERS, _RUNNING = "Layers and text", "Running"


def _items(values: list[str] | None) -> list[str]:
    """Read an option that may be repeated or hold a list with commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def study(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A causal language model's hub name or folder.")],
    text: Annotated[
        Path, typer.Option("--text", metavar="FILE", help="The text to predict: plain, JSON Lines or Parquet.")
    ],
    schemes: Annotated[
        list[str] | None,
        typer.Option(
            "--scheme",
            metavar="NAME,...",
            help="By default those that can be deployed: w8a8, w4a4, fp8, mxfp8, w4a8-mx, mxfp4. Also w4a8, "
            "w8a8-block, fp8-block, hif8, mxfp8-ceil, mxfp8-fused, and mixed recipes such as w8a8+experts=w4a8.",
        ),
    ] = None,
    checkpoints: Annotated[
        list[Path] | None,
        typer.Option(
            "--checkpoint",
            metavar="FOLDER",
            help="A quantized copy of MODEL, by msmodelslim or llm-compressor. Repeat it for more.",
        ),
    ] = None,
    socs: Annotated[
        list[str] | None,
        typer.Option(
            "--soc",
            metavar="CHIP,...",
            help="Ascend910B (A2), Ascend910_93 (A3) or Ascend950. Needed where a scheme runs on both chips.",
        ),
    ] = None,
    options: Options = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FOLDER", help="Where to write and resume. The default is study-MODEL/."),
    ] = None,
    as_json: Json = False,
    sensitivity: Annotated[
        bool, typer.Option("--sensitivity", help="Rank what to keep in float, and write an exclude list.")
    ] = False,
    keep: Annotated[
        float,
        typer.Option(
            metavar="SHARE", help="The exclude list has the worst group, and more up to this share of weights."
        ),
    ] = 0.1,
    sqnr: Annotated[bool, typer.Option("--sqnr", help="Measure each layer's SQNR, at about twice the time.")] = False,
    encoding: Encoding = None,
    column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of JSON Lines or Parquet to read. The default is text.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN,...", help="Emulate only these layers, as in mlp.", rich_help_panel=_LAYERS),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN,...", help="Keep these in float, as in down_proj.", rich_help_panel=_LAYERS),
    ] = None,
    head: Annotated[bool, typer.Option("--head", help="Emulate the output head too.", rich_help_panel=_LAYERS)] = False,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="bfloat16|float16",
            help="What enters and leaves a layer. The default is the model's, or bfloat16.",
            rich_help_panel=_LAYERS,
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Use only the text's first N tokens.", rich_help_panel=_LAYERS)
    ] = None,
    window: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens to a window. The default is 512.", rich_help_panel=_LAYERS)
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Threads for each job. The default is this machine's.", rich_help_panel=_RUNNING
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the jobs on a Dask cluster.", rich_help_panel=_RUNNING)
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.", rich_help_panel=_RUNNING)] = False,
) -> None:
    """Measure what a language model loses on a chip, and print a Markdown table of it."""
    from quantemu.cases.attributes import checked_options

    started = time.perf_counter()
    chosen_options = checked_options(pairs(options, "--option"))
    try:
        from transformers.utils.logging import disable_progress_bar

        from quantemu.study import markdown, run_study
        from quantemu.study.files import PAGE, default_folder
    except ModuleNotFoundError as error:
        raise InputError(f"a study needs {error.name}: in quantemu's clone, run pip install '.[study]'") from None

    if quiet:
        disable_progress_bar()
    folder = out

    def choose_folder(opened: Any) -> Path:
        nonlocal folder
        folder = out or default_folder(model, opened)
        return folder

    try:
        report = run_study(
            model,
            text,
            _items(schemes),
            checkpoint=checkpoints,
            soc=_items(socs),
            options=chosen_options,
            dtype=dtype,
            include=_items(include),
            skip=_items(skip),
            head=head,
            sqnr=sqnr,
            sensitivity=sensitivity,
            keep=keep,
            encoding=encoding,
            column=column,
            window=window,
            max_tokens=max_tokens,
            out=choose_folder,
            threads=threads,
            scheduler=scheduler,
            progress=not quiet,
        )
    except KeyboardInterrupt:
        if folder is not None:
            failures.say("interrupted", f"the same command resumes from the jobs saved in {folder}")
        raise
    typer.echo(report.model_dump_json(indent=1) if as_json else markdown(report), nl=as_json)
    if folder is not None and not quiet:
        failures.say("done", f"{time.perf_counter() - started:.0f} s; plots and layers are in {folder / PAGE}")
