"""Refresh the tables in docs/ that restate the package's data: `python docs/generate.py`.

A page marks the place for one with the lines `<!-- NAME -->` and `<!-- end -->`, where NAME is a key of `TABLES`.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from quantemu.chips import Chip
from quantemu.evidence import EVIDENCE, LEVELS
from quantemu.formats import DType
from quantemu.ops.grouped import VARIANTS
from quantemu.ops.mx_rules import SCALE_ALGS
from quantemu.ops.preparation.format_cast import FRACTALS
from quantemu.ops.preparation.int4_pack import PACKINGS
from quantemu.ops.preparation.matmul_weight import HIGHEST_RANKS
from quantemu.ops.quant_matmul import ENTRIES, ROWS, Entry, Row, rows_on
from quantemu.ops.quantizers import block, dynamic, mx, static
from quantemu.ops.quantizers.codes import FLOAT_INPUTS

Lines = Iterator[list[Any]]  # a table's heading, then its rows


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


def by_mode(describe: Callable[[Row], list[Any]]) -> Lines:
    for row in ROWS:
        for line in merged({chip: describe(row.on(chip)) for chip in row.chips}):
            yield [f"`{row.mode}`", *line]


def modes() -> Lines:
    yield ["Mode", "What it is"]
    yield from ([f"`{row.mode}`", row.title] for row in ROWS)


def dtypes() -> Lines:
    def describe(row: Row) -> list[Any]:
        pairs = [f"{cell(left)} × {cell(right)}" for left, right in row.pairs]  # noqa: RUF001
        others = {"x2Offset": row.x2_offset, "yScale": row.y_scale, "yOffset": row.y_offset}
        used = [f"{name}: {cell(choices)}" for name, choices in others.items() if choices != (None,)]
        return [pairs, row.x1_scale, row.x2_scale, row.bias, row.out, used]

    yield ["Mode", "Chip", "x1 and x2", "x1Scale", "x2Scale", "bias", "out", "Other inputs"]
    yield from by_mode(describe)


def limits() -> Lines:
    def describe(row: Row) -> list[Any]:
        rules = {
            "no batch axes, x1 not transposed": row.unbatched,
            f"x2 {'' if row.transpose_x2 else 'not '}transposed": row.transpose_x2 is not None,
            f"but {'' if row.transpose_nz else 'not '}transposed if NZ": row.transpose_nz
            not in (None, row.transpose_x2),
            f"k % {row.k_multiple} = 0": row.k_multiple > 1,
            f"n % {row.n_multiple} = 0": row.n_multiple > 1,
            f"n % {row.nz_n_multiple} = 0 if NZ": row.nz_n_multiple > 1,
            f"k ≥ {row.least_k}": row.least_k > 1,
            f"k ≤ {row.most_k}": bool(row.most_k),
        }
        sizes = " or ".join(str(list(sizes)) for sizes in row.group_sizes)
        note = {"infer": "; a 0 is inferred", "k": "; only gK counts"}.get(row.group_rule, "")
        return [row.scaling.value, sizes + note, [rule for rule, holds in rules.items() if holds]]

    yield ["Mode", "Chip", "One x2Scale covers", "groupSize", "Limits"]
    yield from by_mode(describe)


def calls() -> Lines:
    def formats(entry: Entry, chip: Chip, row: Row) -> Iterator[str]:
        for label, nz in (("ND", False), ("NZ", True)):
            numbers, without = entry.offer(chip, nz)
            if row.number in numbers:
                refused = [dtype for dtype in without if any(dtype in pair for pair in row.pairs)]
                yield label + (f" (no {cell(refused)})" if refused else "")

    yield ["Mode", "Chip", *(entry.name.removeprefix("aclnnQuantMatmul") for entry in ENTRIES)]
    for chip in Chip:
        for row in rows_on(chip):
            yield [f"`{row.mode}`", chip, *(formats(entry, chip, row) for entry in ENTRIES)]


def grouped() -> Lines:
    yield ["Variant", "x", "weight", "y", "C0"]
    yield from (list(variant) for variant in VARIANTS)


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
_OTHERS = (grouped, mx_outputs, quantizers, weight_ranks, packings, format_casts, levels, evidence)
TABLES = {table.__name__: table for table in _MATMUL + _OTHERS}


def refreshed(page: str) -> str:
    """Return a page's text with its marked tables made anew."""

    def table(match: re.Match[str]) -> str:
        heading, *rows = TABLES[match[1]]()
        lines = ["| " + " | ".join(map(cell, row)) + " |" for row in (heading, ["---"] * len(heading), *rows)]
        return "\n".join([f"<!-- {match[1]} -->", "", *lines, "", "<!-- end -->"])

    return re.sub(rf"<!-- ({'|'.join(TABLES)}) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        text = path.read_text(encoding="utf-8")
        if refreshed(text) != text:
            path.write_text(refreshed(text), encoding="utf-8")
