"""What the grouped operators' examples share: a float layer of experts, quantized as QuantMatmul's examples are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantemu.formats import INT4, INT32, DType
from quantemu.layouts import nz_block_width
from quantemu.ops import examples
from quantemu.ops.examples import Request, Sample
from quantemu.ops.quant_matmul.examples import QUANTIZE_BY, FloatLayer
from quantemu.ops.quant_matmul.modes import Scaling


def expert_example(
    request: Request, scaling: Scaling, tensors: Mapping[str, tuple[str, DType]], k: int, n: int, list_type: int = 0
) -> dict[str, Any]:
    """Return the inputs, laid out as `request` says. `tensors` has each one's key and dtype, by QuantMatmul's name."""
    dtypes = {name: dtype for name, (_, dtype) in tensors.items()}
    m, experts, is_carried = request.size("m", 32), request.size("experts", 4), dtypes["x2"] is INT32
    examples.check_size((m, n))
    x, weight = examples.activations(request, (m, k)), examples.weights(request, (experts, k, n))
    ones = examples.blank((experts, n))
    bias = request.random.normal(0, 0.25, ones.shape).astype(np.float32) if "bias" in dtypes else ones
    codes = QUANTIZE_BY[scaling](FloatLayer(dtypes | {"x2": INT4} if is_carried else dtypes, x, weight, bias, ones[0]))
    if is_carried:
        codes["x2"] = examples.in_carriers(codes["x2"])
    if scaling is Scaling.GROUP and "x2Offset" not in codes:
        codes["x1Scale"] = codes["x1Scale"][:, 0]

    call: dict[str, Any] = {}
    for name, array in codes.items():
        follows_weight = name == "x2" or (name == "x2Scale" and scaling in (Scaling.BLOCK, Scaling.MX))
        c0 = nz_block_width(dtypes["x2"], dtypes["x1"]) if request.nz and name == "x2" else 0
        sample = Sample(array, dtypes[name], follows_weight and bool(request.transpose_x2), c0)
        is_list = request.weight_list and name not in ("x1", "x1Scale")
        call[tensors[name][0]] = [sample._replace(codes=each) for each in array] if is_list else sample
    list_type = request.attributes.get("groupListType", list_type)
    return call | {"groupList": examples.group_list(request.random, m, experts, list_type)}
