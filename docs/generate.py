"""Refresh the tables in docs/ and the aclnn stubs, which restate the package's data: `python docs/generate.py`.

A page marks the place for one with the lines `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of `TABLES`.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantemu import aclnn
from quantemu.chips import Chip
from quantemu.evidence import EVIDENCE, LEVELS
from quantemu.formats import DType
from quantemu.layouts import nz_block_width
from quantemu.ops.grouped.gelu_quant import VARIANTS
from quantemu.ops.grouped.matmul.modes import MODES as GROUPED_MODES
from quantemu.ops.preparation.format_cast import FRACTALS
from quantemu.ops.preparation.int4_pack import PACKINGS
from quantemu.ops.preparation.matmul_weight import HIGHEST_RANKS
from quantemu.ops.quant_matmul.modes import (
    MODES,
    SUPPORTED,
    V3,
    V4,
    V5,
    WEIGHT_NZ,
    MatmulMode,
    modes_on,
    refused_dtypes,
)
from quantemu.ops.quantizers import block, dynamic, mx, static
from quantemu.ops.quantizers.codes import FLOAT_INPUTS
from quantemu.ops.registry import OPERATORS
from quantemu.ops.scale_rules import SCALE_ALGS
from quantemu.ops.swiglu.grouped_modes import V1_MODES, V2_MODES
from quantemu.tensor import TensorLike

Lines = Iterator[list[Any]]  # a table's heading, then its rows

STUBS = Path(aclnn.__file__).with_name("operators.pyi")
_STUB_HEAD = """# Written by docs/generate.py from the registry.
# ruff: noqa: E501
# fmt: off
from collections.abc import Sequence
from typing import Any, Protocol

from quantemu.aclnn.executors import Executor
from quantemu.errors import Status
from quantemu.tensor import TensorLike

_Planned = tuple[int, Executor | None, Status]

class _PhaseTwo(Protocol):
    def __call__(self, workspace: Any, workspaceSize: int, executor: Executor | None, stream: Any = None) -> Status: ...

"""


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, DType):
        return re.sub(r"ACL_(FLOAT\d_)?", "", value.name)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ", ".join(map(cell, value))
    return str(value)


def merged(lines: Mapping[Chip, list[Any]]) -> Lines:
    """Yield each chip's line after its name, or one for both if they agree."""
    first, *others = lines.values()
    if others == [first]:
        yield ["both", *first]
    else:
        yield from ([chip, *line] for chip, line in lines.items())


def operators() -> Lines:
    yield ["Operator", "Chip", "Parameters of phase 1"]
    for name, operator in sorted(OPERATORS.items()):
        yield [f"`{name}`", operator.only_chip or "both", operator.by_name]


def by_mode(describe: Callable[[MatmulMode], list[Any]]) -> Lines:
    for mode in MODES:
        for line in merged({chip: describe(mode.on(chip)) for chip in mode.chips}):
            yield [f"`{mode.name}`", *line]


def modes() -> Lines:
    yield ["Mode", "What it is"]
    yield from ([f"`{mode.name}`", mode.title] for mode in MODES)


def dtypes() -> Lines:
    def describe(mode: MatmulMode) -> list[Any]:
        pairs = [f"{cell(left)} × {cell(right)}" for left, right in mode.pairs]  # noqa: RUF001
        others = {"x2Offset": mode.x2_offset, "yScale": mode.y_scale, "yOffset": mode.y_offset}
        used = [f"{name}: {cell(choices)}" for name, choices in others.items() if choices != (None,)]
        return [pairs, mode.x1_scale, mode.x2_scale, mode.bias, mode.out, used]

    yield ["Mode", "Chip", "x1 and x2", "x1Scale", "x2Scale", "bias", "out", "Other inputs"]
    yield from by_mode(describe)


def limits() -> Lines:
    def describe(mode: MatmulMode) -> list[Any]:
        rules = {
            "no batch axes, x1 not transposed": mode.unbatched,
            f"x2 {'' if mode.transpose_x2 else 'not '}transposed": mode.transpose_x2 is not None,
            f"but {'' if mode.transpose_nz else 'not '}transposed if NZ": mode.transpose_nz
            not in (None, mode.transpose_x2),
            f"k % {mode.k_multiple} = 0": mode.k_multiple > 1,
            f"n % {mode.n_multiple} = 0": mode.n_multiple > 1,
            f"n % {mode.nz_n_multiple} = 0 if NZ": mode.nz_n_multiple > 1,
            f"k ≥ {mode.least_k}": mode.least_k > 1,
            f"k ≤ {mode.most_k}": bool(mode.most_k),
        }
        sizes = " or ".join(str(list(sizes)) for sizes in mode.group_sizes)
        note = {"infer": "; a 0 is inferred", "k": "; only gK counts"}.get(mode.group_rule, "")
        return [mode.scaling.value, sizes + note, [rule for rule, holds in rules.items() if holds]]

    yield ["Mode", "Chip", "One x2Scale covers", "groupSize", "Limits"]
    yield from by_mode(describe)


def calls() -> Lines:
    def formats(version: str, chip: Chip, mode: MatmulMode) -> Iterator[str]:
        for label, nz in (("ND", False), ("NZ", True)):
            if mode.name in SUPPORTED.get((version, chip, nz), ()):
                without = refused_dtypes(version, chip, nz)
                refused = [dtype for dtype in without if any(dtype in pair for pair in mode.pairs)]
                yield label + (f" (no {cell(refused)})" if refused else "")

    versions = (V5, WEIGHT_NZ, V4, V3)
    yield ["Mode", "Chip", *(version.removeprefix("aclnnQuantMatmul") for version in versions)]
    for chip in Chip:
        for mode in modes_on(chip):
            yield [f"`{mode.name}`", chip, *(formats(version, chip, mode) for version in versions)]


def grouped_matmul() -> Lines:
    def on(chips: tuple[Chip, ...]) -> Any:
        return "both" if len(chips) > 1 else chips or None

    yield ["Mode", "Chip", "x; weight", "scale", "perTokenScale", "bias", "out", "NZ on", "Lists on", "Limits"]
    for mode in GROUPED_MODES:
        matrices = "; ".join(cell(dict.fromkeys(side)) for side in zip(*mode.pairs, strict=True))
        sizes = [f"{name} % {size} = 0" for name, size in (("K", mode.k_multiple), ("N", mode.n_multiple)) if size > 1]
        inputs = [matrices, mode.scale, mode.token_scale, mode.bias, mode.out]
        yield [f"`{mode.name}`", on(mode.chips), *inputs, on(mode.nz), on(mode.lists), sizes]


def grouped() -> Lines:
    yield ["Variant", "x", "weight", "y", "C0"]
    yield from ([*variant, nz_block_width(variant.weight[0])] for variant in VARIANTS)


def grouped_swiglu() -> Lines:
    yield ["Mode", "Chip", "Format", "x", "weight", "weightScale", "output", "K, N multiples of", "Largest K"]
    for mode in V1_MODES + V2_MODES:
        for nz in (False, True):
            x, weight, output = (mode.dtypes(key, nz) for key in ("x", "weight", "output"))
            if weight:
                where = f"`{mode.name}`", mode.chips, "NZ" if nz else "ND"
                yield [*where, x, weight, mode.weight_scale, output, mode.multiples(nz), mode.most_k]


def mx_outputs() -> Lines:
    yield ["Output", "scaleAlg", "DynamicMxQuant's roundMode"]
    yield from ([dtype, algorithms, mx.ROUND_MODES[dtype]] for dtype, algorithms in SCALE_ALGS.items())


def quantizers() -> Lines:
    def tiles(chip: Chip) -> str:
        return f"rows: {cell(block.SUPPORT[chip].rows)}; columns: {cell(block.SUPPORT[chip].columns)}"

    yield ["Operator", "Chip", "x", "Output", "Choices"]
    for chip in Chip:
        yield ["DynamicQuant", chip, dynamic.INPUTS, dynamic.OUTPUTS[chip], cell(dynamic.QUANT_MODES[chip])]
        yield ["DynamicBlockQuant", chip, FLOAT_INPUTS, block.SUPPORT[chip].outputs, tiles(chip)]
        yield ["AscendQuantV3", chip, FLOAT_INPUTS, static.MULTIPLYING_OUTPUTS[chip], ""]
        zero_points = f"zeroPoints: {cell(static.ZERO_POINTS[chip])}"
        yield ["Quantize", chip, FLOAT_INPUTS, static.DIVIDING_OUTPUTS[chip], zero_points]


def weight_ranks() -> Lines:
    yield ["Chip", "Ranks"]
    for chip, ranks in HIGHEST_RANKS.items():
        yield [chip, [f"{cell(dtype)}: 2{f' to {most}' if most > 2 else ''}" for dtype, most in ranks.items()]]


def packings() -> Lines:
    yield ["Chip", "weight", "weightInt4Pack", "Values in a fractal's row, if NZ"]
    for chip, by_weight in PACKINGS.items():
        for weight, widths in by_weight.items():
            yield from ([chip, weight, *packing] for packing in widths.items())


def format_casts() -> Lines:
    yield ["Chip", "Source", "additionalDtype", "C0", "actualFormat", "Rank"]
    for chip, by_source in FRACTALS.items():
        sources: dict[tuple[Any, ...], list[DType]] = {}
        for source, fractals in by_source.items():
            for fractal in dict.fromkeys(fractals.values()):
                partners = tuple(other for other in fractals if fractals[other] == fractal)
                sources.setdefault((partners, *fractal), []).append(source)
        for (partners, c0, label, (lowest, highest)), alike in sources.items():
            yield [chip, alike, partners, c0, label.name.removeprefix("ACL_FORMAT_"), f"{lowest} to {highest}"]


def levels() -> Lines:
    yield ["Level", "Meaning"]
    yield from (list(level) for level in LEVELS.items())


def evidence() -> Lines:
    yield ["Step", "Level", "Basis", "Not known"]
    yield from (list(step) for step in EVIDENCE.values())


_MATMUL = (modes, dtypes, limits, calls)
_OTHERS = (
    operators,
    grouped_matmul,
    grouped,
    grouped_swiglu,
    mx_outputs,
    quantizers,
    weight_ranks,
    packings,
    format_casts,
    levels,
    evidence,
)
TABLES = {table.__name__: table for table in _MATMUL + _OTHERS}


def refreshed(page: str) -> str:
    """Return a page's text with its marked tables made anew."""

    def table(match: re.Match[str]) -> str:
        heading, *rows = TABLES[match[1]]()
        lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)]
        return "\n".join([f"<!-- {match[1]} -->", "", *lines, "", "<!-- end -->"])

    return re.sub(rf"<!-- ({'|'.join(TABLES)}) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def annotation(hint: Any) -> str:
    aliases = {TensorLike: "TensorLike", Sequence[TensorLike] | None: "Sequence[TensorLike] | None"}
    return aliases.get(hint) or inspect.formatannotation(hint).replace("collections.abc.", "")


def stubs() -> str:
    """Return the text of STUBS."""
    lines = []
    for name in sorted(OPERATORS):
        signature = inspect.signature(getattr(aclnn, f"{name}GetWorkspaceSize"))
        parameters = ", ".join(f"{p.name}: {annotation(p.annotation)}" for p in signature.parameters.values())
        lines += [f"def {name}GetWorkspaceSize({parameters}) -> _Planned: ...", f"{name}: _PhaseTwo"]
    return _STUB_HEAD + "\n".join(lines) + "\n"


if __name__ == "__main__":
    STUBS.write_text(stubs(), encoding="utf-8")
    for path in Path(__file__).parent.glob("*.md"):
        text = path.read_text(encoding="utf-8")
        if refreshed(text) != text:
            path.write_text(refreshed(text), encoding="utf-8")
