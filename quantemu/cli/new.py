"""quantemu new."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from quantemu.cli.failures import printable
from quantemu.cli.shared import Force, Form, Options, Soc, attribute_values, pairs
from quantemu.io.errors import InputError


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,20}([x,]\d{1,20})*", text):
        raise InputError(f"--batch takes sizes such as 4 or 2x3, got {text!r}")
    return tuple(map(int, re.split("[x,]", text)))


def _shaping(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel="Shape and layout", **settings)


def new(
    mode: Annotated[str, typer.Argument(metavar="MODE", help="One of the modes that `quantemu info` lists.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="Where to write. The default is the mode's name.")
    ] = None,
    soc: Soc = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same data.")] = 0,
    form: Annotated[Form, typer.Option("--as", help="The inputs' file form.")] = Form.bin,
    options: Options = None,
    force: Force = False,
    m: Annotated[int | None, _shaping("-m", "--m", help="Rows of the activations.")] = None,
    k: Annotated[int | None, _shaping("-k", "--k", help="Columns of the activations.")] = None,
    n: Annotated[int | None, _shaping("-n", "--n", help="Columns of the product.")] = None,
    batch: Annotated[str | None, _shaping(metavar="SHAPE", help="Batch axes of the activations, as in 2x3.")] = None,
    experts: Annotated[int | None, _shaping(help="Experts of a grouped operator.")] = None,
    nz: Annotated[bool, _shaping("--nz", help="Store the weight in FRACTAL_NZ.")] = False,
    weight_list: Annotated[bool, _shaping("--weight-list", help="Give each expert a tensor of its own.")] = False,
    transpose_x1: Annotated[bool, _shaping("--transpose-x1", help="Store the activations as (k, m).")] = False,
    transpose_x2: Annotated[bool | None, _shaping(help="Store the weight as (n, k).")] = None,
    per_tensor: Annotated[bool, _shaping("--per-tensor", help="Use one scale in place of one a channel.")] = False,
    bias: Annotated[bool | None, _shaping(help="Add a bias.")] = None,
    dtypes: Annotated[
        list[str] | None,
        _shaping("--dtype", metavar="NAME=DTYPE", help="A tensor's dtype, as in x1=int4. `none` leaves it out."),
    ] = None,
    attributes: Annotated[
        list[str] | None, _shaping("--attribute", metavar="NAME=VALUE", help="An attribute, as in scaleAlg=1.")
    ] = None,
    operator: Annotated[
        str | None, _shaping(metavar="NAME", help="Another version of the operator, such as QuantMatmulV4.")
    ] = None,
) -> None:
    """Write a legal case with seeded data."""
    from quantemu.cases import MODES, new_case, save_case

    case = new_case(
        mode,
        soc=soc,
        seed=seed,
        dtypes={name: None if dtype == "none" else dtype for name, dtype in pairs(dtypes, "--dtype").items()},
        attributes=attribute_values(attributes),
        options=pairs(options, "--option"),
        m=m,
        k=k,
        n=n,
        batch=None if batch is None else _shape(batch),
        experts=experts,
        nz=nz or None,
        weight_list=weight_list or None,
        transpose_x1=transpose_x1 or None,
        transpose_x2=transpose_x2,
        per_tensor=per_tensor or None,
        bias=bias,
        operator=operator,
    )
    comment = f"{MODES[mode].title}. Data from seed {seed}."
    path = save_case(case, folder or mode, form=form.value, comment=comment, force=force)
    typer.echo(printable(f"{path}: {case.operator} on {case.soc}"))
    for name, tensor in {**case.inputs, **case.outputs}.items():
        typer.echo(f"  {name}: {tensor}{' (output)' if name in case.outputs else ''}")
