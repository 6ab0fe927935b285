"""Arguments that several commands take."""

import ast
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from quantemu.chips import OPTIONS
from quantemu.cli import failures
from quantemu.io.errors import InputError

if TYPE_CHECKING:
    from rich.console import Console

    from quantemu.cases import Case, LazyCase

_Result = TypeVar("_Result")
_CHOICES = "; ".join(f"{name}: {', '.join(map(str, values))}" for name, values in OPTIONS.items())


class Form(str, Enum):
    bin = "bin"
    npy = "npy"
    safetensors = "safetensors"
    pt = "pt"


CasePath = Annotated[
    Path,
    typer.Argument(
        metavar="CASE", help="A case file or its folder, a TTK csv or data folder, or an msprobe dump.json or folder."
    ),
]
Select = Annotated[
    str | None,
    typer.Option("--case", metavar="NAME", help="Which case of a csv, or call of a dump. Takes wildcards."),
]
Soc = Annotated[
    str | None,
    typer.Option("--soc", metavar="CHIP", help="Ascend910B (A2), Ascend910_93 (A3) or Ascend950."),
]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="NAME=VALUE", help=f"An emulation option. {_CHOICES}."),
]
Tensors = Annotated[
    list[str] | None,
    typer.Option(
        "--tensor",
        metavar="NAME=FILE",
        help="Supply or replace an input, as in x2=w.npy. FILE may go on as :KEY and as ,swap_axes=true.",
    ),
]
Attributes = Annotated[
    list[str] | None,
    typer.Option("--attribute", metavar="NAME=VALUE", help="Set an attribute, as in transposeX2=true."),
]
Data = Annotated[Path | None, typer.Option("--data", metavar="FOLDER", help="The data folder of a TTK csv.")]
Encoding = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="That of a text file that is not UTF-8, such as gbk.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace files that are in the way.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    """Read the values of a repeated NAME=VALUE option."""
    read: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not (name.strip() and equals and value):
            raise InputError(f"{option} takes NAME=VALUE, got {item!r}")
        if read.setdefault(name.strip(), value) != value:
            raise InputError(f"{option} gives {name} twice")
    return read


def attribute_values(items: list[str] | None) -> dict[str, Any]:
    def value(text: str) -> Any:
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            return {"true": True, "false": False}.get(text, text)

    return {name: value(text) for name, text in pairs(items, "--attribute").items()}


def _case_options(
    *,
    select: Select = None,
    soc: Soc = None,
    options: Options = None,
    tensors: Tensors = None,
    attributes: Attributes = None,
    data: Data = None,
    encoding: Encoding = None,
) -> dict[str, Any]:
    given = {"options": pairs(options, "--option"), "tensors": pairs(tensors, "--tensor")}
    return {
        "select": select,
        "soc": soc,
        "data": data,
        "encoding": encoding,
        "attributes": attribute_values(attributes),
        **given,
    }


def with_case_options(command: Callable[..., None]) -> Callable[..., None]:
    """Put the options that load a case in place of a command's `loading`, which gets them as `find_cases` keywords."""
    shared, own = signature(_case_options).parameters, signature(command)

    @wraps(command)
    def expanded(**given: Any) -> None:
        command(loading=_case_options(**{name: given.pop(name) for name in shared}), **given)

    parameters = [each for p in own.parameters.values() for each in (shared.values() if p.name == "loading" else [p])]
    expanded.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return expanded


def working(text: str) -> AbstractContextManager[object]:
    """Show a spinner for a block, if stderr is a terminal. The block must print nothing to stdout."""
    if not sys.stderr.isatty():
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(stderr=True).status(Text(failures.printable(text)))


def each_case(
    found: Sequence["LazyCase"],
    doing: str,
    work: Callable[["Case"], _Result],
    show: Callable[["Case", _Result], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Return a report for each case: that of `show`, or why it was skipped or failed. A bad case stops no other."""
    alone = sum(not case.skipped for case in found) == 1
    reports = []
    for number, (name, load, skipped) in enumerate(found, 1):
        if skipped:
            failures.say("note", f"{name} is skipped because {skipped}")
            reports.append({"case": name, "skipped": skipped})
            continue
        try:
            with working(f"{doing} {name}" + ("" if alone else f" ({number} of {len(found)})")):
                case = load()
                result = work(case)
        except failures.BAD_INPUT_ERRORS as error:
            message = failures.explain_error(error)
            named = alone or f"({name})" in message or f": {name}: " in message
            failures.say("error", message if named else f"{name}: {message}")
            reports.append({"case": name, "error": message})
        else:
            reports.append({"case": name, **show(case, result)})
            del case, result  # before the next one's tensors are read
    return reports


def console() -> "Console":
    """Return a console for stdout that prints users' text as it is."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
