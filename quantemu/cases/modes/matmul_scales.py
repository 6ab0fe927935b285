"""Quantizing a layer for each kind of scaling that the matmul has. All arrays are as for untransposed matrices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases.modes.operands import peak, quantize, quantize_mx, rounded, spread, tile_maxima
from quantemu.cases.random_data import nearest
from quantemu.formats import E4M3, FP16, FP32, INT4, INT8, INT32, DType, code_values
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.ops.quant_matmul.modes import WORD, MatmulMode, Scaling
from quantemu.ops.scale_words import build_scale_words

Codes = dict[str, NDArray[Any]]
_OUTPUT_STEP = np.float32(4 / 127)  # an INT8 output spans four standard deviations


@dataclass(frozen=True)
class Layer:
    row: MatmulMode
    dtypes: Mapping[str, DType]  # of the tensors that are present
    x: Floats
    w: Floats
    bias: Floats
    offsets: Floats  # whole numbers, for an INT8 output
    per_tensor: bool
    group_m: int

    @property
    def whole_x(self) -> tuple[int, int]:
        return self.x.shape[-2], self.x.shape[-1]

    def encoded(self, name: str, numbers: NDArray[Any]) -> Codes:
        """Return the codes of a tensor, if it is present."""
        if name not in self.dtypes:
            return {}
        dtype = self.dtypes[name]
        return {name: build_scale_words(numbers) if dtype in WORD else nearest(numbers, dtype)}


def _a8w4_offset(codes: NDArray[Any], words: NDArray[np.uint64], group: int) -> Floats:
    """Return the yOffset that makes up for the chip's subtracting 8 from x1."""
    sums = np.add.reduceat(code_values(INT4)[codes].astype(np.float64), np.arange(0, len(codes), group))
    offset: Floats = (8 * (sums * words.astype(np.uint32).view(np.float32)).sum(axis=0)).astype(np.float32)
    return offset


def _by_channel(layer: Layer) -> Codes:
    dtypes, (k, n) = layer.dtypes, layer.w.shape
    per_token = "x1Scale" in dtypes and not (layer.per_tensor and dtypes["x1"] not in (INT8, INT4))
    x1, x_scales = quantize(layer.x, dtypes["x1"], (1, k) if per_token else layer.whole_x, shared=True)
    x2, w_scales = quantize(layer.w, dtypes["x2"], (k, n if layer.per_tensor else 1))
    scales = w_scales[0] if "x1Scale" in dtypes else w_scales[0] * x_scales[0]
    codes = {"x1": x1, "x2": x2, **layer.encoded("x1Scale", x_scales[:, 0]), **layer.encoded("x2Scale", scales)}
    unit = _OUTPUT_STEP if dtypes["out"] is INT8 else np.float32(1)
    if dtypes["out"] is INT8:
        offsets = layer.offsets[: len(scales)] if "x2Offset" in dtypes else None
        codes |= {"x2Scale": build_scale_words(scales / unit, offsets)}
        codes |= layer.encoded("x2Offset", layer.offsets[: len(scales)])
    if "yOffset" in dtypes:
        codes |= layer.encoded("yOffset", _a8w4_offset(x2, codes["x2Scale"], k))
    joins_the_sum = dtypes.get("bias") is INT32 or dtypes["x2Scale"] in WORD
    return codes | layer.encoded("bias", layer.bias / (w_scales[0] * x_scales.mean()) if joins_the_sum else layer.bias)


def _by_group(layer: Layer) -> Codes:
    x1, x_scales = quantize(layer.x, layer.dtypes["x1"], (1, layer.x.shape[-1]))
    codes, tile = {"x1": x1, **layer.encoded("x1Scale", x_scales)}, (OFFSET_GROUP, 1)
    if "yOffset" in layer.dtypes:
        x2, scales = quantize(layer.w, INT4, tile)
        words = build_scale_words(scales)
        return codes | {"x2": x2, "x2Scale": words} | layer.encoded("yOffset", _a8w4_offset(x2, words, OFFSET_GROUP))
    highest, lowest = tile_maxima(layer.w, tile), -tile_maxima(-layer.w, tile)
    scales = (highest - lowest) / np.float32(15)
    offsets = rounded(7 - highest / scales, FP16)
    x2 = nearest(layer.w / spread(scales, tile, layer.w.shape) + spread(offsets, tile, layer.w.shape), INT4)
    return codes | {"x2": x2} | layer.encoded("x2Scale", scales) | layer.encoded("x2Offset", offsets)


def _by_block(layer: Layer) -> Codes:
    x1, x_scales = quantize(layer.x, layer.dtypes["x1"], (layer.group_m, SCALE_BLOCK))
    x2, w_scales = quantize(layer.w, layer.dtypes["x2"], (SCALE_BLOCK, SCALE_BLOCK))
    scales = layer.encoded("x1Scale", x_scales) | layer.encoded("x2Scale", w_scales)
    return {"x1": x1, "x2": x2} | scales | layer.encoded("bias", layer.bias)


def _by_mx(layer: Layer) -> Codes:
    x1, x_scales = quantize_mx(layer.x, layer.dtypes["x1"], -1)
    x2, w_scales = quantize_mx(layer.w, layer.dtypes["x2"], -2)
    bias = layer.encoded("bias", layer.bias[None] if layer.row.is_a8w4 else layer.bias)
    return {"x1": x1, "x2": x2, "x1Scale": x_scales, "x2Scale": w_scales} | bias


def _by_weight_group(layer: Layer) -> Codes:
    """The group scales bring each column to the range of E4M3, and yScale brings it back."""
    x1, x_scale = quantize(layer.x, E4M3, layer.whole_x, FP32)
    columns = np.abs(layer.w).max(axis=0, keepdims=True) / np.float32(peak(E4M3))
    x2, scales = quantize(layer.w / columns, layer.dtypes["x2"], (MX_BLOCK, 1), layer.dtypes["x2Scale"])
    return {"x1": x1, "x2": x2} | layer.encoded("x2Scale", scales) | layer.encoded("yScale", columns * x_scale)


QUANTIZERS: dict[Scaling, Callable[[Layer], Codes]] = {
    Scaling.CHANNEL: _by_channel,
    Scaling.GROUP: _by_group,
    Scaling.BLOCK: _by_block,
    Scaling.MX: _by_mx,
    Scaling.WEIGHT_GROUP: _by_weight_group,
}
