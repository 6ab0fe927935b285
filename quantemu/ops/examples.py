"""What the operators' examples are made of: Gaussian data as a model's layer has it, quantized tile by tile.

An example is a legal call in one mode. It seeds `quantemu new` and the fuzz tests. Arrays are worked on in pieces, so
that a large example needs little more memory than its float32 data.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.chips import Chip
from quantemu.formats import E8M0, ELEMENTS, FP32, HIF8, INT8, INT32, INT64, UINT8, UINT64, DType, code_values
from quantemu.io.dtypes import code_type, dtype_name, is_integer
from quantemu.io.errors import InputError
from quantemu.jobs import MX_BLOCK, Floats
from quantemu.layouts import Shape, ceil_div
from quantemu.ops.scale_words import build_scale_words

MOST_ELEMENTS = 2**28  # of one tensor
PIECE = 1 << 18  # elements
ROW_CHOICES = ("m", "k", "batch")
_HIF8_PEAK = 16.0  # HiFloat8 loses its fraction bits away from 1
_E8M0_BIAS = 127

Tile = tuple[int, int]


class Sample(NamedTuple):
    """A tensor of an example."""

    codes: NDArray[Any]  # bit patterns by logical index, 4-bit ones a byte each. Of an output, only the shape counts
    dtype: DType
    transposed: bool = False  # a transposed view of dense memory
    c0: int = 0  # the width of a block, if it is in NZ order


def names_of(dtypes: Sequence[DType | None]) -> str:
    return ", ".join(dict.fromkeys("none" if dtype is None else dtype_name(dtype) for dtype in dtypes))


@dataclass(frozen=True)
class Request:
    """What is asked of an example. None is a choice that is left to it. Tensors and attributes go by key."""

    mode: Any  # one of the operator's `modes`
    chip: Chip
    random: "np.random.Generator"
    m: int | None = None
    k: int | None = None
    n: int | None = None
    batch: Shape | None = None
    experts: int | None = None
    nz: bool | None = None
    weight_list: bool | None = None  # a tensor for each expert, in place of one stacked tensor
    transpose_x1: bool | None = None
    transpose_x2: bool | None = None
    per_tensor: bool | None = None
    bias: bool | None = None
    operator: str | None = None  # the version
    dtypes: Mapping[str, DType | None] = field(default_factory=dict)  # None is an absent tensor
    attributes: Mapping[str, Any] = field(default_factory=dict)  # these overrule the example's own
    dry: bool = False  # only shapes and dtypes are wanted, so that a call is checked before its data is made

    def size(self, name: str, default: int, multiple: int = 1) -> int:
        size: int | None = getattr(self, name)
        if size is None:
            return ceil_div(default, multiple) * multiple
        if size < 1 or size % multiple:
            raise InputError(f"{name} must be {f'a multiple of {multiple}' if size > 0 else 'positive'}, got {size}")
        return size

    def dtype(self, key: str, choices: Sequence[Any]) -> Any:
        """Return the dtype that is asked of a tensor, or else the first choice."""
        dtype = self.dtypes.get(key, choices[0])
        if dtype not in choices:
            raise InputError(f"the dtype of {key} must be one of {names_of(choices)}, got {names_of([dtype])}")
        return dtype

    def any_dtype(self, key: str, default: DType) -> DType:
        """As `dtype`, where the operator's check knows best which ones each chip has."""
        dtype: DType = self.dtype(key, (default, *ELEMENTS))
        return dtype


def check_size(*shapes: Shape) -> None:
    for shape in shapes:
        if min(shape) < 1 or prod(shape) > MOST_ELEMENTS:
            raise InputError(f"a new case's tensors have 1 to {MOST_ELEMENTS} elements, got the shape {list(shape)}")


def blank(shape: Shape, dtype: Any = np.float32) -> NDArray[Any]:
    """Return ones that take no memory. The functions here hand a blank on without working on it."""
    return np.broadcast_to(np.ones((), dtype), shape)


def _is_blank(array: NDArray[Any]) -> bool:
    return array.size > PIECE and not any(array.strides)


def activations(request: Request, shape: Shape | None = None) -> Floats:
    """Return Gaussian rows of unequal sizes. The default shape follows ROW_CHOICES."""
    shape = shape or (*(request.batch or ()), request.size("m", 32), request.size("k", 256))
    check_size(shape)
    if request.dry:
        return blank(shape)
    values = request.random.standard_normal(shape, np.float32)
    values *= request.random.uniform(0.5, 1.5, (*shape[:-1], 1)).astype(np.float32)
    return values


def weights(request: Request, shape: Shape) -> Floats:
    """Return (..., k, n) matrices that keep a product's size near that of the activations."""
    check_size(shape)
    if request.dry:
        return blank(shape)
    sizes = request.random.uniform(0.5, 1.5, (*shape[:-2], 1, shape[-1])) / np.sqrt(shape[-2])
    values = request.random.standard_normal(shape, np.float32)
    values *= sizes.astype(np.float32)
    return values


def group_list(random: "np.random.Generator", rows: int, experts: int, list_type: int = 0) -> Sample:
    """Share out rows unevenly, as a router does: as their ends, their counts (1), or (expert, count) pairs (2)."""
    counts = random.multinomial(rows, random.dirichlet(np.ones(experts))) if experts else np.zeros(0, np.int64)
    if list_type == 2:
        order = np.argsort(counts == 0, kind="stable")  # experts without rows come last
        return sample(np.stack([order, counts[order]], axis=1), INT64, words=False)
    return sample(counts if list_type else counts.cumsum(), INT64, words=False)


def _nearest(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    element = ELEMENTS[dtype]
    if element.bits <= 8 and dtype not in (INT8, UINT8):
        values = code_values(dtype)
        order = np.argsort(values, kind="stable")
        order = order[np.isfinite(values[order])].astype(np.uint8)
        return np.asarray(order[np.searchsorted(values[order][:-1] / 2 + values[order][1:] / 2, numbers)])
    if is_integer(dtype):
        limits = np.iinfo(element.array_type)
        numbers = np.clip(np.rint(np.nan_to_num(numbers.astype(np.float64))), limits.min, limits.max)
    return numbers.astype(element.array_type).view(code_type(dtype))


def nearest(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """Return the codes of the values of `dtype` that are closest to some numbers. A tie may go either way."""
    if _is_blank(numbers):
        return blank(numbers.shape, code_type(dtype))
    flat, codes = numbers.reshape(-1), np.empty(numbers.size, code_type(dtype))
    for start in range(0, numbers.size, PIECE):
        codes[start : start + PIECE] = _nearest(flat[start : start + PIECE], dtype)
    return codes.reshape(numbers.shape)


def sample(numbers: NDArray[Any], dtype: DType, *, words: bool = True) -> Sample:
    """Return a tensor of the nearest values. A 64-bit integer dtype gets scale words."""
    if words and dtype in (INT64, UINT64):
        return Sample(build_scale_words(np.asarray(numbers, np.float32)), dtype)
    return Sample(nearest(numbers, dtype), dtype)


def rounded(numbers: NDArray[Any], dtype: DType) -> Floats:
    """Return the float32 values that some numbers have in `dtype`."""
    codes = nearest(numbers, dtype)
    if ELEMENTS[dtype].bits <= 8:
        return np.asarray(code_values(dtype)[codes])
    return np.asarray(codes.view(ELEMENTS[dtype].array_type), np.float32)


def peak(dtype: DType) -> float:
    """Return the magnitude that a tile's largest element is scaled to."""
    return _HIF8_PEAK if dtype is HIF8 else float(ELEMENTS[dtype].largest or 1)


def tile_range(values: Floats, tile: Tile) -> tuple[Floats, Floats]:
    """Return the lowest and the highest value in each tile of the last two axes."""
    if _is_blank(values):
        ones = blank((*values.shape[:-2], *map(ceil_div, values.shape[-2:], tile)))
        return -ones, ones
    lowest = highest = values
    for axis in sorted((-2, -1), key=lambda axis: -tile[axis]):  # the axis that shrinks most goes first
        starts = np.arange(0, values.shape[axis], tile[axis])
        lowest, highest = np.minimum.reduceat(lowest, starts, axis), np.maximum.reduceat(highest, starts, axis)
    return lowest, highest


def tile_amax(values: Floats, tile: Tile) -> Floats:
    lowest, highest = tile_range(values, tile)
    return np.maximum(-lowest, highest)


def _pieces(rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    height = max(PIECE // columns, 1)
    for row in range(0, rows, height):
        for column in range(0, columns, PIECE):
            yield slice(row, min(row + height, rows)), slice(column, min(column + PIECE, columns))


def encode(values: Floats, dtype: DType, tile: Tile, scales: Floats, offsets: Floats | None = None) -> NDArray[Any]:
    """Return the codes nearest to values / scales + offsets, which have one element for each tile."""
    if _is_blank(values):
        return blank(values.shape, code_type(dtype))
    *batch, height, width = values.shape
    rows, codes = values.reshape(-1, width), np.empty((prod(batch) * height, width), code_type(dtype))
    per_tile = [
        np.broadcast_to(part, (*batch, *scales.shape[-2:])).reshape(-1, *scales.shape[-2:])
        for part in (scales, np.float32(0) if offsets is None else offsets)
    ]
    for down, across in _pieces(*rows.shape):
        matrix, row = np.divmod(np.r_[down][:, None], height)
        scale, offset = (part[matrix, row // tile[0], np.r_[across] // tile[1]] for part in per_tile)
        codes[down, across] = _nearest(rows[down, across] / scale + offset, dtype)
    return codes.reshape(values.shape)


def quantize(
    values: Floats, dtype: DType, tile: Tile, scale_dtype: DType = FP32, shared: bool = False
) -> tuple[NDArray[Any], Floats]:
    """Return codes, and a scale that `scale_dtype` holds for each tile. `shared` scales serve every batch."""
    largest = tile_amax(values, tile)
    if shared:
        largest = largest.reshape(-1, *largest.shape[-2:]).max(axis=0)
    if scale_dtype is E8M0:
        scales = np.ldexp(np.float32(1), np.frexp(largest)[1] - np.frexp(peak(dtype))[1])
    else:
        scales = rounded(np.maximum(largest / np.float32(peak(dtype)), np.float32(2**-24)), scale_dtype)
    return encode(values, dtype, tile, scales), scales


def quantize_mx(values: Floats, dtype: DType, axis: int) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Return the codes, and the paired E8M0 codes of the scales, of blocks along axis -1 or -2."""
    codes, scales = quantize(values, dtype, (1, MX_BLOCK) if axis == -1 else (MX_BLOCK, 1), E8M0)
    return codes, layouts.pair_mx_scales((np.frexp(scales)[1] - 1 + _E8M0_BIAS).astype(np.uint8), axis)


def in_carriers(codes: NDArray[Any]) -> NDArray[Any]:
    """Pack 4-bit codes eight to a 32-bit element, along the last axis."""
    if codes.shape[-1] % layouts.CARRIED:
        raise InputError(f"a packed last axis must be a multiple of {layouts.CARRIED}, got {codes.shape[-1]}")
    if _is_blank(codes):
        return blank((*codes.shape[:-1], codes.shape[-1] // layouts.CARRIED), code_type(INT32))
    return layouts.pack_nibbles(codes).view(code_type(INT32))


def a8w4_offset(codes: NDArray[Any], scales: Floats, group: int) -> Floats:
    """Return what makes up for the chip's subtracting 8 from the activations, given (..., k, n) INT4 codes."""
    *batch, k, n = codes.shape
    offset = np.zeros((*batch, n))
    height = max(PIECE // offset.size, 1)
    for number, start in enumerate(() if _is_blank(codes) else range(0, k, group)):
        rows = codes[..., start : start + group, :]
        for top in range(0, rows.shape[-2], height):
            signed = (rows[..., top : top + height, :] << 4).view(np.int8) >> 4
            offset += 8 * signed.sum(axis=-2) * scales[..., number, :]
    return offset.astype(np.float32)
