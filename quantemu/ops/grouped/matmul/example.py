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


def _quantized(
    mode: GroupedMode, dtypes: dict[str, DType], x: Floats, weight: Floats, bias: Floats
) -> dict[str, NDArray[Any]]:
    """Return each tensor's codes."""
    if mode.scaling is Scaling.MX:
        (x_codes, tokens), (codes, scales) = quantize_mx(x, dtypes["x"], -1), quantize_mx(weight, dtypes["weight"], -2)
        tensors, numbers = {"perTokenScale": tokens, mode.scale_key: scales}, {"bias": bias}
    else:
        (m, k), per_token = x.shape, "perTokenScale" in dtypes
        group = (
            OFFSET_GROUP if mode.scaling is Scaling.GROUP and k % OFFSET_GROUP == 0 and "offset" not in dtypes else k
        )
        tiles = (
            ((1, SCALE_BLOCK), (SCALE_BLOCK,) * 2)
            if mode.scaling is Scaling.BLOCK
            else ((1 if per_token else m, k), (group, 1))
        )
        (x_codes, tokens), (codes, scales) = (
            quantize(x, dtypes["x"], tiles[0]),
            quantize(weight, dtypes["weight"], tiles[1]),
        )
        if dtypes.get("bias") is INT32:
            bias = bias / (scales[:, 0] * tokens.mean())
        elif mode.splits_x:
            bias = examples.a8w4_offset(codes, cut_scale(scales), group)
        if not per_token:
            scales = scales * tokens[0, 0] / (_OUTPUT_STEP if dtypes["out"] is INT8 else np.float32(1))
        tensors, numbers = (
            {},
            {
                "perTokenScale": tokens if mode.scaling is Scaling.BLOCK or "offset" in dtypes else tokens[:, 0],
                "scale": scales if mode.scaling in (Scaling.GROUP, Scaling.BLOCK) else scales[:, 0],
                "offset": scales / 2,
                "bias": bias,
            },
        )
    tensors |= {key: examples.sample(array, dtypes[key]).codes for key, array in numbers.items() if key in dtypes}
    return {"x": x_codes, "weight": codes, **tensors}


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
    codes = _quantized(mode, dtypes, x, weight, request.random.normal(0, 0.25, (experts, n)).astype(np.float32))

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
