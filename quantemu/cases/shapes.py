"""The dtypes and shapes of outputs, for cases that leave them out. Phase 1 still checks them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantemu.cases.arguments import carried_dtype
from quantemu.cases.operators import Kind, Operator
from quantemu.cases.reading import unpacked_shape
from quantemu.cases.tensors import CaseTensor
from quantemu.formats import E8M0, FP32, INT32, UINT64, DType
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError
from quantemu.layouts import Shape, ceil_div, mx_scale_shape

Inputs = Mapping[str, CaseTensor]
_FIXED_DTYPES = {"yScale": E8M0, "mxscaleOut": E8M0, "scaleOut": FP32, "offsetOut": FP32}


def output_dtype(operator: Operator, name: str, inputs: Inputs, attributes: Mapping[str, Any]) -> DType:
    if name in _FIXED_DTYPES:
        return _FIXED_DTYPES[name]
    if "TransQuantParam" in operator.name:
        return UINT64
    if name == "dstTensor":
        return inputs["srcTensor"].dtype
    for attribute, parameter in operator.attributes.items():
        if parameter.kind is Kind.DTYPE and attributes.get(attribute) is not None:
            return find_dtype(attributes[attribute])
    raise InputError(f'it needs a dtype, as in {name} = {{ dtype = "..." }}')


def _matmul(operator: Operator, inputs: Inputs, attributes: Mapping[str, Any]) -> Shape:
    x1, x2 = (
        unpacked_shape(inputs[name]) if carried_dtype(operator, name, inputs[name].dtype) else inputs[name].shape
        for name in ("x1", "x2")
    )
    m, n = x1[-1 if attributes["transposeX1"] else -2], x2[-2 if attributes["transposeX2"] else -1]
    return (*np.broadcast_shapes(x1[:-2], x2[:-2]), m, n)


def _shape(operator: Operator, name: str, dtype: DType, inputs: Inputs, attributes: Mapping[str, Any]) -> Shape:
    if operator.is_matmul:
        return _matmul(operator, inputs, attributes)
    if "TransQuantParam" in operator.name:
        scale = inputs["scale"].shape
        return max(scale, inputs["offset"].shape[-1:]) if len(scale) == 1 and "offset" in inputs else scale
    x = inputs[next(iter(operator.inputs))].shape
    if "groupList" in inputs:
        y = (x[0], inputs["weight"].shape[-1])
        return y if name == "y" else mx_scale_shape(y, -1)
    if name == "mxscaleOut":
        return mx_scale_shape(x, attributes["axis"], attributes["blocksize"])
    if name in _FIXED_DTYPES and "rowBlockSize" in attributes:
        return (*x[:-2], ceil_div(x[-2], attributes["rowBlockSize"]), ceil_div(x[-1], attributes["colBlockSize"]))
    if name in _FIXED_DTYPES:
        return {"pertensor": (1,), "perchannel": (*x[:-2], x[-1])}.get(attributes.get("quantMode", ""), x[:-1])
    packs = dtype in (INT32, FP32) and operator.name not in ("aclnnQuantize", "aclnnNpuFormatCast")
    return (*x[:-1], x[-1] // 8) if packs else x


def output_shape(operator: Operator, name: str, dtype: DType, inputs: Inputs, attributes: Mapping[str, Any]) -> Shape:
    """`attributes` must be complete and checked."""
    try:
        shape = _shape(operator, name, dtype, inputs, attributes)
    except (IndexError, ValueError, ZeroDivisionError):
        shape = (-1,)
    if min(shape, default=0) < 0:
        given = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in inputs.items())
        raise InputError(f"no shape follows from the attributes and {given}; give one to see which rule they break")
    return shape
