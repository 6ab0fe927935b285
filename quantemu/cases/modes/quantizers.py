"""New cases of the quantizers and the preparation operators."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import shapes
from quantemu.cases.arguments import nz_block
from quantemu.cases.attributes import checked_attributes
from quantemu.cases.case import Case
from quantemu.cases.modes.operands import activations, peak, quantize, weights
from quantemu.cases.modes.request import Mode, Request, check_size
from quantemu.cases.operators import OPERATORS
from quantemu.cases.random_data import nearest
from quantemu.cases.tensors import CaseTensor
from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.formats import (
    BF16,
    E4M3,
    ELEMENTS,
    FP16,
    FP32,
    HIF8,
    INT4,
    INT8,
    INT32,
    UINT8,
    UINT64,
    DType,
    code_values,
)
from quantemu.io.dtypes import is_integer
from quantemu.io.errors import InputError, about
from quantemu.jobs import Floats

_BOTH = (ASCEND_910B, ASCEND_950)
_FLOATS = (BF16, FP16, FP32)
_ROWS = ("m", "k", "batch")


def _tensor(numbers: NDArray[Any], dtype: DType) -> CaseTensor:
    return CaseTensor.from_array(nearest(numbers, dtype), dtype)


def _rows(request: Request) -> Floats:
    shape = (*(request.batch or ()), request.size("m", 32), request.size("k", 256))
    check_size(shape)
    return activations(request.random, shape)


def _output_dtype(request: Request, name: str, default: DType) -> DType:
    """Any dtype will do here, since phase 1 knows which ones each chip has."""
    dtype: DType = request.dtype(name, (default, *ELEMENTS))
    return dtype


def _case(name: str, request: Request, inputs: Mapping[str, CaseTensor], dtype: DType, count: int, **own: Any) -> Case:
    """Describe the first `count` outputs, of which the first has `dtype`."""
    operator = OPERATORS[name]
    attributes = checked_attributes(operator, {**own, **request.attributes}, dtype)
    outputs: dict[str, CaseTensor] = {}
    for output in list(operator.outputs)[:count]:
        with about(output):
            dtype = shapes.output_dtype(operator, output, inputs, attributes) if outputs else dtype
            outputs[output] = CaseTensor.empty(dtype, shapes.output_shape(operator, output, dtype, inputs, attributes))
    return Case(name, request.soc, inputs, outputs, attributes)


def _dynamic(symmetric: bool, request: Request) -> Case:
    x = _rows(request)
    inputs = {"x": _tensor(x, request.dtype("x", (BF16, FP16)))}
    if request.dtype("smoothScalesOptional", (None, inputs["x"].dtype)) is not None:
        inputs["smoothScalesOptional"] = _tensor(request.random.uniform(0.5, 2, x.shape[-1:]), inputs["x"].dtype)
    dtype, count = _output_dtype(request, "yOut", INT8), 2 if symmetric else 3
    if request.attributes.keys() <= OPERATORS["aclnnDynamicQuantV2"].attributes.keys():
        return _case("aclnnDynamicQuantV2", request, inputs, dtype, count)
    return _case("aclnnDynamicQuantV4", request, inputs, dtype, count, isSymmetrical=symmetric)


def _versioned(names: tuple[str, ...], request: Request) -> str:
    """Return the oldest version that has the attributes asked for."""
    return next((name for name in names if request.attributes.keys() <= OPERATORS[name].attributes.keys()), names[-1])


def _mx(request: Request) -> Case:
    name = _versioned(("aclnnDynamicMxQuant", "aclnnDynamicMxQuantV2", "aclnnDynamicMxQuantV3"), request)
    inputs = {"x": _tensor(_rows(request), request.dtype("x", _FLOATS))}
    return _case(name, request, inputs, _output_dtype(request, "yOut", E4M3), 2)


def _block(request: Request) -> Case:
    name = _versioned(("aclnnDynamicBlockQuant", "aclnnDynamicBlockQuantV2"), request)
    inputs = {"x": _tensor(_rows(request), request.dtype("x", _FLOATS))}
    dtype = _output_dtype(request, "yOut", INT8)
    return _case(name, request, inputs, dtype, 2, roundModeOptional="round" if dtype is HIF8 else "rint")


def _static(divides: bool, request: Request) -> Case:
    x, x_dtype = _rows(request), request.dtype("x", _FLOATS)
    name, output = ("aclnnQuantize", "out") if divides else ("aclnnAscendQuantV3", "y")
    dtype = _output_dtype(request, output, INT8)
    attributes = checked_attributes(OPERATORS[name], request.attributes, dtype)
    if not -x.ndim <= attributes["axis"] < x.ndim:
        raise InputError(f"axis must be from {-x.ndim} to {x.ndim - 1}, got {attributes['axis']}")
    others = tuple(axis for axis in range(x.ndim) if request.per_tensor or axis != attributes["axis"] % x.ndim)
    limit = peak({INT32: INT8 if divides else INT4, UINT8: INT8}.get(dtype, dtype))
    steps = np.abs(x).max(axis=others).reshape(-1) / limit
    offsets = request.random.integers(-2, 3, len(steps)) * is_integer(dtype) + 128 * (dtype is UINT8)
    if divides:
        inputs = {"scales": _tensor(steps, x_dtype)}
        offset = "zeroPoints", request.dtype("zeroPoints", (INT32, INT8, UINT8, BF16, FP32, None))
    else:
        inputs = {"scale": _tensor(1 / np.sqrt(steps) if attributes["sqrtMode"] else 1 / steps, x_dtype)}
        offset = "offset", request.dtype("offset", (x_dtype, None))
    if offset[1] is not None:
        inputs[offset[0]] = _tensor(offsets, offset[1])
    return _case(name, request, {"x": _tensor(x, x_dtype), **inputs}, dtype, 1)


def _scale_words(request: Request) -> Case:
    n = request.size("n", 64)
    check_size((n,))
    inputs = {"scale": _tensor(request.random.uniform(1e-4, 1e-2, n), FP32)}
    if request.dtype("offset", (FP32, None)) is not None:
        inputs["offset"] = _tensor(request.random.integers(-8, 9, n), FP32)
    name = _versioned(("aclnnTransQuantParamV2", "aclnnTransQuantParamV3"), request)
    return _case(name, request, inputs, _output_dtype(request, "out", UINT64), 1)


def _weight(request: Request, dtype: DType) -> NDArray[Any]:
    shape = request.size("k", 256), request.size("n", 64)
    check_size(shape)
    w = weights(request.random, shape)
    return nearest(w, dtype) if ELEMENTS[dtype].bits > 8 else quantize(w, dtype, (len(w), 1)).codes


def _int4_pack(request: Request) -> Case:
    inputs = {"weight": _tensor(code_values(INT4)[_weight(request, INT4)], INT32)}
    return _case("aclnnConvertWeightToINT4Pack", request, inputs, request.dtype("weightInt4Pack", (INT32, INT4)), 1)


def _format_cast(request: Request) -> Case:
    dtype = request.dtype("srcTensor", (INT8, FP16, BF16, E4M3, HIF8))
    source = CaseTensor.from_array(_weight(request, dtype), dtype)
    outputs = {"dstTensor": CaseTensor.empty(dtype, source.shape, c0=nz_block(dtype))}
    return Case("aclnnNpuFormatCast", request.soc, {"srcTensor": source}, outputs, request.attributes)


MODES = [
    Mode("dynamic-quant", "Quantize with a scale for each row", _BOTH, _ROWS, partial(_dynamic, True)),
    Mode("dynamic-quant-asymmetric", "The same, with an offset", _BOTH, _ROWS, partial(_dynamic, False)),
    Mode("dynamic-mx-quant", "Quantize to MXFP8 or MXFP4", (ASCEND_950,), _ROWS, _mx),
    Mode("dynamic-block-quant", "Quantize with a scale for each tile", _BOTH, _ROWS, _block),
    Mode("ascend-quant", "Quantize by multiplying by a scale", _BOTH, (*_ROWS, "per_tensor"), partial(_static, False)),
    Mode("quantize", "Quantize by dividing by a scale", _BOTH, (*_ROWS, "per_tensor"), partial(_static, True)),
    Mode("trans-quant-param", "Pack scales and offsets into words", _BOTH, ("n",), _scale_words),
    Mode("int4-pack", "Pack a 4-bit weight", _BOTH, ("k", "n"), _int4_pack),
    Mode("format-cast", "Convert a weight to FRACTAL_NZ", _BOTH, ("k", "n"), _format_cast),
]
