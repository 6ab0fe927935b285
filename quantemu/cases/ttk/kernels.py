"""TTK's kernel rows, as the aclnn calls that reach the same kernels."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantemu.cases.attributes import is_int
from quantemu.cases.case import Case
from quantemu.cases.specs import InputSpec
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.ttk import columns
from quantemu.cases.ttk.columns import Members
from quantemu.cases.ttk.table import CsvRow
from quantemu.chips import ASCEND_950, SOCS
from quantemu.formats import Format
from quantemu.io.errors import InputError, unknown
from quantemu.layouts import NZ_FORMATS
from quantemu.ops.operator import Kind, Operator, Parameter, TensorRole
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.registry import OPERATORS


class RowCall(NamedTuple):
    """The aclnn call that a row describes. `inputs` and `outputs` are in the row's own order."""

    operator: Operator
    inputs: Members
    outputs: Members
    specs: dict[str, InputSpec]
    attributes: dict[str, Any]  # and the values of small tensors
    finish: Callable[[Case], Case] | None = None  # what remains to be done once the case has its data


class _Kernel(NamedTuple):
    """A kernel's signature. Its attributes are the operator's in snake case, and its outputs the operator's own."""

    operator: str
    inputs: str  # the operator's names for them, in the kernel's order
    defaults: Mapping[str, Any] = {}  # where they differ from the operator's
    ignores_output_shape: bool = False  # the vendor's own rows give a wrong one


_UNUSED = ("dtype", "compute_type", "dst_type")  # attributes that the operator may lack, since its outputs tell
_KERNELS = {
    "quant_batch_matmul_v3": _Kernel("aclnnQuantMatmulV5", "x1 x2 x2Scale x2Offset bias x1Scale"),
    "quant_batch_matmul_v4": _Kernel(
        "aclnnQuantMatmulV5", "x1 x2 bias x1Scale x2Scale yScale x1Offset x2Offset yOffset x2_table"
    ),
    "grouped_matmul": _Kernel(
        "aclnnGroupedMatmulV5",
        "x weight bias scale offset antiquantScale antiquantOffset groupList perTokenScale",
        {"splitItem": 0, "groupType": -1},
    ),
    "ascend_quant": _Kernel("aclnnAscendQuantV3", "x"),
    "ascend_quant_v2": _Kernel("aclnnAscendQuantV3", "x scale offset"),
    "quantize": _Kernel("aclnnQuantize", "x scales zeroPoints", {"axis": 1}),
    "dynamic_quant": _Kernel("aclnnDynamicQuantV2", "x smoothScalesOptional groupIndexOptional"),
    "dynamic_quant_v2": _Kernel(
        "aclnnDynamicQuantV4", "x smoothScalesOptional groupIndexOptional", {"isSymmetrical": False}
    ),
    "dynamic_mx_quant": _Kernel("aclnnDynamicMxQuantV3", "x"),
    "dynamic_block_quant": _Kernel("aclnnDynamicBlockQuantV2", "x"),
    "trans_quant_param_v2": _Kernel("aclnnTransQuantParamV3", "scale offset"),
    "swi_glu": _Kernel("aclnnSwiGlu", "x", ignores_output_shape=True),
    "dequant_swiglu_quant": _Kernel(
        "aclnnDequantSwigluQuantV2",
        "x weightScaleOptional activationScaleOptional biasOptional quantScaleOptional quantOffsetOptional "
        "groupIndexOptional",
    ),
}


def _specs(row: CsvRow, side: str, parameters: list[Parameter]) -> tuple[Members, dict[str, InputSpec]]:
    """A kernel's shape is that of the storage. Only an NZ tensor's original shape says more."""
    keys = {"shape": f"{side}_shapes", "dtype": f"{side}_dtypes", "format": f"{side}_formats"}
    members, specs = columns.tensor_specs(row, parameters, keys)
    for name, spec in specs.items():
        if spec.format not in NZ_FORMATS:
            specs[name] = spec.but(format=Format.ACL_FORMAT_ND)
        elif f"{side}_ori_shapes" not in row.cells:
            raise InputError(f"{name} is NZ, so it needs its shape in {side}_ori_shapes")
        else:
            original = columns.tensor_specs(row, parameters, keys | {"shape": f"{side}_ori_shapes"})[1]
            specs[name] = spec.but(shape=original.get(name, spec).shape, storage_shape=spec.shape)
    return members, specs


def _with_scalars(scale: float, offset: float, case: Case) -> Case:
    """Give aclnnAscendQuantV3 the float32 scale and offset that the first kernel has as attributes."""
    if SOCS[case.soc][0] is not ASCEND_950:
        raise InputError(f"on {case.soc} this kernel computes in float16, and no emulated call reaches it")
    with exact_arithmetic():
        scales, offsets = np.array([[scale], [offset]], np.float32)
        scales = scales * scales if case.attributes["sqrtMode"] else scales  # as its tiling does
    arrays = {"x": case.inputs["x"].array().astype(np.float32), "scale": scales, "offset": offsets}
    inputs = {name: CaseTensor.from_array(array) for name, array in arrays.items()}
    return replace(case, inputs=inputs).with_attributes(sqrtMode=False)


def _attribute(parameter: Parameter, value: Any) -> Any:
    if parameter.kind is Kind.DTYPE and not isinstance(value, int):
        return None  # torch's name for what the output's dtype says
    if parameter.kind is Kind.GROUP_SIZE and value == -1:
        return None
    return value.lower() if parameter.kind is Kind.TEXT and isinstance(value, str) else value


def kernel_call(row: CsvRow) -> RowCall:
    name = row.cells.get("op_name", "")
    if name not in _KERNELS:
        raise unknown("kernel", name, _KERNELS)
    kernel = _KERNELS[name]
    operator = OPERATORS[kernel.operator]
    order = [operator.inputs.get(key, Parameter(key, Kind.INPUT)) for key in kernel.inputs.split()]
    inputs, specs = _specs(row, "input", order)
    outputs, output_specs = _specs(row, "output", list(operator.outputs.values()))
    if any(spec.format in NZ_FORMATS for spec in specs.values()):
        operator = next((o for o in OPERATORS.values() if o.family is operator.family and o.takes_nz_only), operator)
    names = {
        re.sub("(?=[A-Z])", "_", key.removesuffix("Optional")).lower(): key
        for key in (*operator.attributes, *operator.inputs)
    }
    given = row.known_attributes([*names, *_UNUSED, "transpose_weight", "transpose_x"], name)
    if given.pop("transpose_x", False) or given.pop("transpose_weight", False):
        raise InputError("transpose_x and transpose_weight are not read; write the call as an aclnn row, with strides")
    attributes = {**kernel.defaults} | {
        names[key]: _attribute(operator.by_name[names[key]], value) for key, value in given.items() if key in names
    }
    if attributes.get("isSymmetrical"):  # the kernel always has this output, and then leaves it alone
        output_specs = {
            k: spec for k, spec in output_specs.items() if operator.outputs[k].role is not TensorRole.OFFSET
        }
    specs |= {key: spec.but(shape=None) if kernel.ignores_output_shape else spec for key, spec in output_specs.items()}
    if all(key in kernel.inputs.split() for key, parameter in operator.inputs.items() if parameter.required):
        return RowCall(operator, inputs, outputs, specs, attributes)
    scalars = [attributes.pop(key, None) for key in ("scale", "offset")]
    if not all(is_int(scalar) or type(scalar) is float for scalar in scalars):
        raise InputError(f"the attributes scale and offset must be numbers, got {scalars!r:.60}")
    if "x" not in specs:
        raise InputError("input_shapes must have a shape for x, got None")
    specs["scale"], attributes["scale"] = InputSpec(dtype=specs["x"].dtype, shape=(1,)), 1
    return RowCall(operator, inputs, outputs, specs, attributes, partial(_with_scalars, *scalars))
