"""A picture of where outputs differ."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, MultipleLocator
from numpy.typing import NDArray

from quantemu.diagnosis.differences import ULP_BINS, Difference
from quantemu.diagnosis.outputs import pieces

MOST_CELLS = 128  # along an axis, so that a cell is always several pixels wide
MOST_CIRCLES = 24
_SIGNATURE = "quantemu mismatch map"
_BIN_COLOURS = ("#9e9ac8", "#4292c6", "#1b9e77", "#e6ab02", "#f16913", "#e31a1c", "#800026", "#000000")
_SHARE_COLOURS = ("#fdb863", "#f16913", "#d7301f", "#99000d", "#3f0010")


def draw(differences: Sequence[Difference]) -> Figure:
    figure = Figure(figsize=(13, 6 * len(differences)), dpi=100, layout="constrained")
    for part, difference in zip(figure.subfigures(len(differences), squeeze=False).flat, differences, strict=True):
        _draw_output(part, difference)
    return figure


def png(differences: Sequence[Difference]) -> bytes:
    buffer = io.BytesIO()
    draw(differences).savefig(buffer, format="png", metadata={"Software": _SIGNATURE})
    return buffer.getvalue()


def is_map(path: Path) -> bool:
    """Tell whether `png` made a file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(256)
    return head.startswith(b"\x89PNG") and _SIGNATURE.encode() in head


def _pool(reduce: np.ufunc, grid: NDArray[Any], cell: tuple[int, int]) -> NDArray[Any]:
    rows = [reduce.reduce(grid[piece], axis=0, dtype=np.int64) for piece in pieces(len(grid), cell[0])]
    return reduce.reduceat(rows, np.arange(0, grid.shape[1], cell[1]), axis=1)


def _power_of_two(at_least: float) -> int:
    return 1 << (max(math.ceil(at_least), 1) - 1).bit_length()


def _draw_output(figure: SubFigure, difference: Difference) -> None:
    title = f"{difference.name} {list(difference.shape)}: {difference.mismatches:,} of {difference.compared:,} differ"
    if not difference.compared:
        figure.suptitle(title)
        return
    columns = difference.shape[-1]
    bins = difference.bins.reshape(-1, columns)[: math.ceil(difference.compared / columns)]
    different = bins > 0
    # Cells are powers of two, as kernels' tiles are, so a tile's edges stay sharp.
    cell = (_power_of_two(len(different) / MOST_CELLS), _power_of_two(columns / MOST_CELLS))
    figure.suptitle(f"{title}. A cell is {cell[0]} x {cell[1]} elements; white cells are equal.")
    counts = _pool(np.add, different, cell)
    shares = 100 * counts / _pool(np.add, np.broadcast_to(True, different.shape), cell)
    extent = (0, counts.shape[1] * cell[1], counts.shape[0] * cell[0], 0)
    style: dict[str, Any] = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}

    left, right = figure.subplots(1, 2)
    left.set_title("How far: the largest distance in each cell")
    furthest = np.ma.masked_less(_pool(np.maximum, bins, cell) - 1, 0)
    image = left.imshow(furthest, cmap=ListedColormap(_BIN_COLOURS), vmin=-0.5, vmax=len(ULP_BINS) - 0.5, **style)
    figure.colorbar(image, label="ULP").set_ticks(range(len(ULP_BINS)), labels=list(ULP_BINS))
    right.set_title("How many: the share of each cell that differs")
    norm = LogNorm(min(100 / math.prod(cell), 10), 100)
    image = right.imshow(np.ma.masked_equal(shares, 0), cmap=ListedColormap(_SHARE_COLOURS), norm=norm, **style)
    figure.colorbar(image, label="% of the cell's elements", format="%g")
    for axes in (left, right):
        _frame(axes, difference, len(different))
        _circle_few(axes, different, counts, cell)
    if difference.worst:
        _label_worst(left, difference)


def _frame(axes: Axes, difference: Difference, compared_rows: int) -> None:
    rows, columns = math.prod(difference.shape[:-1]), difference.shape[-1]
    # A margin keeps the first and last row and column clear of the frame.
    axes.set(xlim=(-0.015 * columns, 1.015 * columns), ylim=(1.015 * rows, -0.015 * rows), xlabel="column")
    stacked = len(difference.shape) > 2
    axes.set_ylabel("row, with batches stacked" if stacked else "row")
    for axis, length in ((axes.xaxis, columns), (axes.yaxis, rows)):
        axis.set_major_locator(MultipleLocator(_power_of_two(length / 8)) if length > 1 else MaxNLocator(integer=True))
    axes.grid(color="0.5", alpha=0.25, linewidth=0.5)
    if stacked and rows // difference.shape[-2] <= 32:
        axes.hlines(np.arange(0, rows + 1, difference.shape[-2]), 0, columns, color="0.3", linewidth=0.8)
    if compared_rows < rows:
        axes.axhspan(compared_rows, rows, color="0.85")
        axes.text(columns / 2, (compared_rows + rows) / 2, "no expert: not compared", ha="center", va="center")


def _circle_few(axes: Axes, different: NDArray[np.bool_], counts: NDArray[Any], cell: tuple[int, int]) -> None:
    if 0 < np.count_nonzero(counts) <= MOST_CIRCLES and max(different.shape) > 32:
        rows, columns = np.nonzero(counts)
        axes.scatter(
            (columns + 0.5) * cell[1], (rows + 0.5) * cell[0], 350, facecolors="none", edgecolors="red", clip_on=False
        )


def _label_worst(axes: Axes, difference: Difference) -> None:
    index, shape = difference.worst[0].at, difference.shape
    row, column = divmod(int(np.ravel_multi_index(index, shape)), shape[-1])
    inward = (1 if column < shape[-1] / 2 else -1, -1 if row < math.prod(shape[:-1]) / 2 else 1)
    axes.annotate(
        f"worst: {list(index)}",
        (column + 0.5, row + 0.5),
        xytext=(36 * inward[0], 36 * inward[1]),
        textcoords="offset points",
        ha="left" if inward[0] > 0 else "right",
        arrowprops={"arrowstyle": "->", "shrinkB": 6},
        bbox={"facecolor": "white", "edgecolor": "0.5"},
    )
