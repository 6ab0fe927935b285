"""quantemu compare."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from quantemu.cli import failures
from quantemu.cli.shared import CasePath, Force, Json, each_case, pairs, with_case_options
from quantemu.io.errors import InputError


def _dumps(items: list[str] | None, what: str) -> list[str] | dict[str, str] | None:
    named = [item for item in items or () if re.match(r"\w+=", item) and not Path(item).exists()]
    if named and named != items:
        raise InputError(f"{what} takes either files in the order of the outputs or NAME=FILE for each, got both")
    return pairs(named, what) or items or None


def _judging(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="What counts as a match", **settings)


@with_case_options
def compare(
    path: CasePath,
    dumps: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="DUMP",
            help="A file for each output, in order or as NAME=FILE, or a folder. The default is the case's own.",
        ),
    ] = None,
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="FILE.png", help="Draw where the outputs differ.")
    ] = None,
    worst: Annotated[int, typer.Option(metavar="COUNT", help="How many of the worst elements to list.")] = 5,
    causes: Annotated[bool, typer.Option(help="Search for the cause of a mismatch.")] = True,
    verdict: Annotated[
        str,
        _judging(
            metavar="RULE",
            help="bits, ttk, mix_tolerance, stat_rel_err, close, cosine, requant, quant, double_thousandth, msprobe "
            "or cross_check. ttk is the default of ops-test-kit at commit 36750932.",
        ),
    ] = "bits",
    ignore: Annotated[
        list[str] | None, _judging(metavar="OUTPUT", help="An output to leave out. A match needs all the others.")
    ] = None,
    rtol: Annotated[float | None, _judging(help="The relative tolerance of close.")] = None,
    atol: Annotated[float | None, _judging(help="The absolute tolerance of close.")] = None,
    ptol: Annotated[float | None, _judging(help="The share of elements that may fail close or quant.")] = None,
    third: Annotated[
        list[str] | None, _judging(metavar="DUMP", help="The same output from other hardware, for cross_check.")
    ] = None,
    level: Annotated[str, _judging(metavar="L0|L1|L2", help="The level of cross_check.")] = "L1",
    *,
    loading: dict[str, Any],
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compare dumped outputs with the golden, and say why they differ. Exits with 0 for a match and 1 for none."""
    from quantemu import diagnosis
    from quantemu.cases import Case, find_cases
    from quantemu.cases.loading import only_case
    from quantemu.cli.compare_report import print_comparison
    from quantemu.diagnosis.comparison import check_map, check_settings
    from quantemu.diagnosis.records import VERSION

    settings: dict[str, Any] = {"rtol": rtol, "ptol": ptol, "atol": atol, "level": level, "worst": worst}
    # Before the work, which may be long, and once for all cases.
    check_settings(verdict, **settings)
    if map_file:
        check_map(map_file, force)
    given, others = _dumps(dumps, "DUMP"), _dumps(third, "--third")
    found = find_cases(path, **loading)
    if given or others or loading["tensors"] or map_file:
        found = [only_case(found, f"DUMP, --third, --tensor and --map are for one case, but {path} has")]
    wanted = sum(not case.skipped for case in found)

    def compare_one(case: Case) -> diagnosis.Comparison:
        # The cases of one csv need not have the same outputs.
        left_out = [name for name in ignore or () if wanted == 1 or name in case.outputs]
        comparison = diagnosis.compare(
            case, given, verdict=verdict, third=others, causes=causes, ignore=left_out, **settings
        )
        if map_file:
            comparison.save_map(map_file, force=force)
        return comparison

    def show(_: Case, comparison: diagnosis.Comparison) -> dict[str, Any]:
        if not as_json:
            print_comparison(comparison, causes)
            typer.echo("\n" * (wanted > 1), nl=False)
        return comparison.to_dict()

    reports = each_case(found, "Comparing", compare_one, show)
    matches = sum(report.get("match", False) for report in reports)
    if as_json:
        typer.echo(json.dumps({"version": VERSION, "match": matches == wanted, "cases": reports}, indent=2))
    elif wanted > 1:
        typer.echo(f"{matches} of {wanted} cases match")
    if matches < wanted:
        raise typer.Exit(failures.BAD_INPUT if any("error" in report for report in reports) else failures.MISMATCH)
