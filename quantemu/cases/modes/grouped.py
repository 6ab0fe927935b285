"""New cases of the grouped operator."""

from functools import partial

from quantemu.cases.arguments import nz_block
from quantemu.cases.case import Case
from quantemu.cases.modes.operands import activations, quantize_mx, weights
from quantemu.cases.modes.request import Mode, Request, check_size
from quantemu.cases.random_data import row_counts
from quantemu.cases.tensors import CaseTensor
from quantemu.chips import ASCEND_950
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, DType
from quantemu.layouts import mx_scale_shape

_FP8 = (E4M3, E5M2)
_FP4 = (E2M1, E1M2)
_CHOICES = ("m", "k", "n", "experts", "transpose_x2")


def _build(xs: tuple[DType, ...], ws: tuple[DType, ...], ys: tuple[DType, ...], request: Request) -> Case:
    x_dtype, w_dtype, y_dtype = request.dtype("x", xs), request.dtype("weight", ws), request.dtype("y", ys)
    m, k, n = request.size("m", 32), request.size("k", 256), request.size("n", 128, 64)
    experts, transposed = request.size("experts", 4), bool(request.transpose_x2)
    check_size((m, k), (experts, k, n), (m, n))
    x, x_scale = quantize_mx(activations(request.random, (m, k)), x_dtype, -1)
    weight, weight_scale = quantize_mx(weights(request.random, (experts, k, n)), w_dtype, -2)
    counts = row_counts(request.random, m, experts)
    inputs = {
        "x": CaseTensor.from_array(x, x_dtype),
        "groupList": CaseTensor.from_array(counts if request.attributes.get("groupListType") else counts.cumsum()),
        "weight": CaseTensor.from_array(weight, w_dtype, transposed=transposed, c0=nz_block(w_dtype)),
        "weightScale": CaseTensor.from_array(weight_scale, E8M0, transposed=transposed),
        "xScaleOptional": CaseTensor.from_array(x_scale, E8M0),
    }
    outputs = {"y": CaseTensor.empty(y_dtype, (m, n)), "yScale": CaseTensor.empty(E8M0, mx_scale_shape((m, n), -1))}
    return Case("aclnnGroupedMatmulActivationQuantWeightNz", request.soc, inputs, outputs, request.attributes)


MODES = [
    Mode(f"grouped-{name.lower()}", f"Experts in {name}, then GELU and MX", (ASCEND_950,), _CHOICES, build)
    for name, build in (
        ("MXFP8", partial(_build, _FP8, (E4M3,), _FP8)),
        ("MXFP4", partial(_build, _FP4, _FP4, _FP4 + _FP8)),
    )
]
