"""An example of each mode: a float layer, quantized as the mode asks. Arrays are as for untransposed matrices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B
from quantemu.formats import BF16, E4M3, E8M0, FP16, FP32, INT4, INT8, INT32, DType
from quantemu.io.errors import InputError
from quantemu.jobs import MX_BLOCK, OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.layouts import nz_block_width, pack_group_size, unpack_group_size
from quantemu.ops import examples
from quantemu.ops.examples import Request, Sample, encode, names_of, peak, quantize, quantize_mx, rounded, tile_amax
from quantemu.ops.quant_matmul.modes import SUPPORTED, V5, WEIGHT_NZ, WORD, MatmulMode, Scaling
from quantemu.ops.scale_words import build_scale_words, cut_scale

Codes = dict[str, NDArray[Any]]
_OUTPUT_STEP = np.float32(4 / 127)  # an INT8 output spans four standard deviations


@dataclass(frozen=True)
class FloatLayer:
    """A layer before it is quantized. The weight and the bias may have a first axis of experts."""

    dtypes: Mapping[str, DType]  # of the tensors that are present
    x: Floats
    w: Floats
    bias: Floats
    offsets: Floats  # whole numbers, for an INT8 output
    per_tensor: bool = False
    group_m: int = 1

    @property
    def whole_x(self) -> tuple[int, int]:
        return self.x.shape[-2], self.x.shape[-1]

    def encoded(self, **tensors: NDArray[Any]) -> Codes:
        """Return the codes of those tensors that are present."""
        return {key: examples.sample(tensors[key], self.dtypes[key]).codes for key in tensors.keys() & self.dtypes}


def _by_channel(layer: FloatLayer) -> Codes:
    dtypes, (k, n) = layer.dtypes, layer.w.shape[-2:]
    per_token = "x1Scale" in dtypes and not (layer.per_tensor and dtypes["x1"] not in (INT8, INT4))
    x1, x_scales = quantize(layer.x, dtypes["x1"], (1, k) if per_token else layer.whole_x, shared=True)
    x2, w_scales = quantize(layer.w, dtypes["x2"], (k, n if layer.per_tensor else 1))
    channels = w_scales[..., 0, :]
    scales = channels if "x1Scale" in dtypes else channels * x_scales[0]
    joins_the_sum = dtypes.get("bias") is INT32 or dtypes.get("x2Scale") in WORD
    bias = layer.bias / (channels * x_scales.mean()) if joins_the_sum else layer.bias
    offsets = layer.offsets[: scales.shape[-1]]
    codes = {"x1": x1, "x2": x2} | layer.encoded(x1Scale=x_scales[:, 0], x2Scale=scales, x2Offset=offsets, bias=bias)
    if dtypes.get("out") is INT8:
        codes["x2Scale"] = build_scale_words(scales / _OUTPUT_STEP, offsets if "x2Offset" in dtypes else None)
    if "yOffset" in dtypes:
        codes |= layer.encoded(yOffset=examples.a8w4_offset(x2, cut_scale(w_scales), k))
    return codes


def _by_group(layer: FloatLayer) -> Codes:
    k = layer.x.shape[-1]
    x1, x_scales = quantize(layer.x, layer.dtypes["x1"], (1, k))
    codes, tile = {"x1": x1, **layer.encoded(x1Scale=x_scales)}, (OFFSET_GROUP, 1)
    if layer.dtypes["x2Scale"] in WORD:
        group = k if "x2Offset" in layer.dtypes or k % OFFSET_GROUP else OFFSET_GROUP
        codes["x2"], scales = quantize(layer.w, INT4, (group, 1))
        correction = examples.a8w4_offset(codes["x2"], cut_scale(scales), group)
        return codes | layer.encoded(x2Scale=scales, yOffset=correction, x2Offset=scales / 8)
    lowest, highest = examples.tile_range(layer.w, tile)
    scales = (highest - lowest) / np.float32(15)
    offsets = rounded(7 - highest / scales, FP16)
    codes["x2"] = encode(layer.w, INT4, tile, scales, offsets)
    return codes | layer.encoded(x2Scale=scales, x2Offset=offsets)


def _by_block(layer: FloatLayer) -> Codes:
    x1, x_scales = quantize(layer.x, layer.dtypes["x1"], (layer.group_m, SCALE_BLOCK))
    x2, w_scales = quantize(layer.w, layer.dtypes["x2"], (SCALE_BLOCK, SCALE_BLOCK))
    return {"x1": x1, "x2": x2} | layer.encoded(x1Scale=x_scales, x2Scale=w_scales, bias=layer.bias)


def _by_mx(layer: FloatLayer) -> Codes:
    x1, x_scales = quantize_mx(layer.x, layer.dtypes["x1"], -1)
    x2, w_scales = quantize_mx(layer.w, layer.dtypes["x2"], -2)
    return {"x1": x1, "x2": x2, "x1Scale": x_scales, "x2Scale": w_scales} | layer.encoded(bias=layer.bias)


def _by_weight_group(layer: FloatLayer) -> Codes:
    """The group scales bring each column to the range of E4M3, and yScale brings it back."""
    x1, x_scale = quantize(layer.x, E4M3, layer.whole_x, FP32)
    tile, dtype = (MX_BLOCK, 1), layer.dtypes["x2"]
    largest = tile_amax(layer.w, tile)
    columns = largest.max(axis=0, keepdims=True) / np.float32(peak(E4M3))
    scales = rounded(largest / columns / np.float32(peak(dtype)), layer.dtypes["x2Scale"])
    x2 = encode(layer.w, dtype, tile, scales * columns)
    return {"x1": x1, "x2": x2} | layer.encoded(x2Scale=scales, yScale=columns * x_scale)


QUANTIZE_BY: dict[Scaling, Callable[[FloatLayer], Codes]] = {
    Scaling.CHANNEL: _by_channel,
    Scaling.GROUP: _by_group,
    Scaling.BLOCK: _by_block,
    Scaling.MX: _by_mx,
    Scaling.WEIGHT_GROUP: _by_weight_group,
}


def _check_version(mode: MatmulMode, request: Request) -> None:
    nz = bool(request.nz)
    version = request.operator or (WEIGHT_NZ if nz else V5)
    takers = [key[0] for key, modes in SUPPORTED.items() if key[1:] == (request.chip, nz) and mode.name in modes]
    if version not in takers:
        others = f"; these do: {', '.join(takers)}" if takers else ", nor does another call"
        raise InputError(f"{version} doesn't take it with an {'NZ' if nz else 'ND'} x2 on {request.chip}{others}")


def _dtypes(mode: MatmulMode, request: Request, with_bias: bool) -> dict[str, DType]:
    asked = [request.dtypes.get(name) for name in ("x1", "x2")]
    pairs = [pair for pair in mode.pairs if all(want in (None, got) for want, got in zip(asked, pair, strict=True))]
    if not pairs:
        legal = "; ".join(names_of(pair[:1]) + " x " + names_of(pair[1:]) for pair in mode.pairs)
        raise InputError(f"x1 and x2 must be one of {legal}, got {names_of([dtype for dtype in asked if dtype])}")
    out = request.dtype("out", sorted(mode.out, key=lambda dtype: dtype is not BF16))
    if with_bias and mode.bias == (None,):
        raise InputError(f"{mode.name} takes no bias")
    biases = (None, out) if mode.is_a8w4 and len(mode.bias) > 1 else mode.bias
    choices = {
        "x1Scale": mode.x1_scale,
        "x2Scale": sorted(mode.x2_scale, key=lambda dtype: mode.scaling is Scaling.WEIGHT_GROUP and dtype is not out),
        "yScale": mode.y_scale,
        "x2Offset": mode.x2_offset[::-1],
        "yOffset": mode.y_offset,
        "bias": (*biases[1:], None) if with_bias else biases,
    }
    chosen = {key: request.dtype(key, dtypes) for key, dtypes in choices.items()}
    chosen |= {"x1": pairs[0][0], "x2": pairs[0][1], "out": out}
    return {key: dtype for key, dtype in chosen.items() if dtype is not None}


def example(request: Request) -> dict[str, Any]:
    mode: MatmulMode = request.mode.on(request.chip)
    _check_version(mode, request)
    # The vendor's code takes less than its manual here: only with a bias, a transposed x2 and a bfloat16 output.
    strict = mode.scaling is Scaling.BLOCK and request.chip is ASCEND_910B
    dtypes = _dtypes(mode, request, strict if request.bias is None else request.bias)
    transposed = bool(mode.transpose_nz if request.nz else mode.transpose_x2) or strict
    attributes = {
        "transposeX1": bool(request.transpose_x1),
        "transposeX2": transposed if request.transpose_x2 is None else request.transpose_x2,
        "groupSize": pack_group_size(*mode.group_sizes[0]),
        **request.attributes,
    }
    m, n = request.size("m", 32), request.size("n", 256 if mode.scaling is Scaling.BLOCK else 64, mode.n_multiple)
    k = request.size("k", 256 if mode.scaling is Scaling.CHANNEL else 512, mode.k_multiple)
    batch, random = request.batch or (), request.random
    examples.check_size((*batch, m, n))
    x, w = examples.activations(request, (*batch, m, k)), examples.weights(request, (k, n))
    bias, offsets = random.normal(0, 0.25, n).astype(np.float32), random.integers(-8, 9, n).astype(np.float32)
    group_m = unpack_group_size(attributes["groupSize"])[0] or 1
    layer = FloatLayer(dtypes, x, w, bias[None] if mode.is_a8w4 else bias, offsets, bool(request.per_tensor), group_m)
    codes = QUANTIZE_BY[mode.scaling](layer)

    scales_follow = mode.scaling not in (Scaling.CHANNEL, Scaling.GROUP)
    for matrix, flag in (("x1", "transposeX1"), ("x2", "transposeX2")):
        for key in (matrix, f"{matrix}Scale") if scales_follow else (matrix,):
            if attributes[flag] and key in codes:
                codes[key] = codes[key].swapaxes(-2, -3 if dtypes[key] is E8M0 else -1)
    if mode.needs_carrier:
        codes["x2"], dtypes["x2"] = examples.in_carriers(codes["x2"]), INT32
    samples = {key: Sample(array, dtypes[key]) for key, array in codes.items()}
    if request.nz:
        samples["x2"] = samples["x2"]._replace(c0=nz_block_width(dtypes["x2"], dtypes["x1"]))
    return samples | attributes | {"out": dtypes["out"]}
