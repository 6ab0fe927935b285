"""An example of each mode: a float layer of experts, quantized as the mode asks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B
from quantemu.formats import BF16, E1M2, FP16, INT8, INT32, DType
from quantemu.io.errors import InputError
from quantemu.jobs import OFFSET_GROUP, SCALE_BLOCK, Floats
from quantemu.layouts import nz_block_width
from quantemu.ops import examples
from quantemu.ops.examples import Request, Sample, quantize, quantize_mx
from quantemu.ops.grouped.group_list import COUNTS
from quantemu.ops.grouped.matmul.modes import WEIGHT_NZ, GroupedMode
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.ops.scale_words import cut_scale

Codes = dict[str, NDArray[Any]]
_OUTPUT_STEP = np.float32(4 / 127)  # an INT8 output spans four standard deviations


def _dtypes(mode: GroupedMode, request: Request) -> dict[str, DType]:
    """Return the dtypes of the tensors that are present."""
    x = request.dtype("x", [left for left, _ in mode.pairs])
    chosen = {"x": x, "weight": request.dtype("weight", [right for left, right in mode.pairs if left is x])}
    out = request.dtype("out", mode.out)
    for key, choices in mode.dtypes().items():
        fitting = [dtype for dtype in choices if dtype is out or dtype not in (FP16, BF16)]
        if key == "bias" and request.bias is not None:
            fitting = [dtype for dtype in fitting if (dtype is not None) == request.bias]
        if not fitting:
            raise InputError(f"{mode.name} takes no {key}")
        chosen[key] = out if key == "out" else request.dtype(key, fitting)
    return {key: dtype for key, dtype in chosen.items() if dtype is not None}


def _encoded(dtypes: dict[str, DType], **numbers: NDArray[Any]) -> Codes:
    """Return the codes of those tensors that are present."""
    return {key: examples.sample(array, dtypes[key]).codes for key, array in numbers.items() if key in dtypes}


def _by_mx(mode: GroupedMode, dtypes: dict[str, DType], x: Floats, weight: Floats, bias: Floats) -> Codes:
    (x_codes, tokens), (codes, scales) = quantize_mx(x, dtypes["x"], -1), quantize_mx(weight, dtypes["weight"], -2)
    return {"x": x_codes, "weight": codes, "perTokenScale": tokens, mode.scale_key: scales} | _encoded(
        dtypes, bias=bias
    )


def _by_block(mode: GroupedMode, dtypes: dict[str, DType], x: Floats, weight: Floats, bias: Floats) -> Codes:
    x_codes, tokens = quantize(x, dtypes["x"], (1, SCALE_BLOCK))
    codes, scales = quantize(weight, dtypes["weight"], (SCALE_BLOCK, SCALE_BLOCK))
    return {"x": x_codes, "weight": codes} | _encoded(dtypes, perTokenScale=tokens, scale=scales)


def _by_group(mode: GroupedMode, dtypes: dict[str, DType], x: Floats, weight: Floats, bias: Floats) -> Codes:
    k, has_offset = x.shape[1], "offset" in dtypes
    group = k if has_offset or k % OFFSET_GROUP else OFFSET_GROUP
    (x_codes, tokens), (codes, scales) = (
        quantize(x, dtypes["x"], (1, k)),
        quantize(weight, dtypes["weight"], (group, 1)),
    )
    correction = examples.a8w4_offset(codes, cut_scale(scales), group)
    tokens = tokens if has_offset else tokens[:, 0]
    sides = _encoded(dtypes, perTokenScale=tokens, scale=scales, bias=correction, offset=scales / 8)
    return {"x": x_codes, "weight": codes} | sides


def _by_channel(mode: GroupedMode, dtypes: dict[str, DType], x: Floats, weight: Floats, bias: Floats) -> Codes:
    (m, k), per_token = x.shape, "perTokenScale" in dtypes
    x_codes, tokens = quantize(x, dtypes["x"], (1 if per_token else m, k))
    codes, scales = quantize(weight, dtypes["weight"], (k, 1))
    both = scales[:, 0] * tokens.mean()
    scale = scales[:, 0] if per_token else both / _OUTPUT_STEP if dtypes["out"] is INT8 else both
    addend = bias / both if dtypes.get("bias") is INT32 else bias
    return {"x": x_codes, "weight": codes} | _encoded(dtypes, perTokenScale=tokens[:, 0], scale=scale, bias=addend)


_QUANTIZERS = {Scaling.MX: _by_mx, Scaling.BLOCK: _by_block, Scaling.GROUP: _by_group, Scaling.CHANNEL: _by_channel}


def example(request: Request) -> dict[str, Any]:
    mode: GroupedMode = request.mode
    dtypes, as_list = _dtypes(mode, request), bool(request.weight_list)
    needs_nz = mode.widens_weight or (as_list and request.chip is not ASCEND_910B) or E1M2 in dtypes.values()
    nz = needs_nz or request.operator == WEIGHT_NZ if request.nz is None else request.nz
    transposed = mode.widens_weight if request.transpose_x2 is None else request.transpose_x2
    m, experts = request.size("m", 32), request.size("experts", 4)
    k, n = request.size("k", 512, mode.k_multiple), request.size("n", 128, mode.n_multiple)
    examples.check_size((m, n))
    x, weight = examples.activations(request, (m, k)), examples.weights(request, (experts, k, n))
    bias = request.random.normal(0, 0.25, (experts, n)).astype(np.float32)
    codes = _QUANTIZERS[mode.scaling or Scaling.CHANNEL](mode, dtypes, x, weight, bias)

    samples = {key: Sample(array, dtypes[key]) for key, array in codes.items()}
    c0 = nz_block_width(dtypes["weight"], dtypes["x"]) if nz else 0
    samples["weight"] = samples["weight"]._replace(transposed=transposed, c0=c0)
    if mode.scaling in (Scaling.BLOCK, Scaling.MX):
        samples[mode.scale_key] = samples[mode.scale_key]._replace(transposed=transposed)
    arguments: dict[str, Any] = dict(samples)
    for key in samples.keys() - {"x", "perTokenScale"} if as_list else ():
        arguments[key] = [samples[key]._replace(codes=each) for each in samples[key].codes]
    list_type = request.attributes.get("groupListType", COUNTS)
    group_list = examples.group_list(request.random, m, experts, list_type)
    return arguments | {"groupList": group_list, "groupListType": list_type, "out": dtypes["out"]}
