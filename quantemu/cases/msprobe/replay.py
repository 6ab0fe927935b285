"""A dumped call as the aclnn call that torch_npu made of it."""

from collections.abc import Mapping
from typing import Any

import torch

from quantemu import chips
from quantemu.cases.attributes import checked_options, checked_soc
from quantemu.cases.case import Case
from quantemu.cases.case_spec import Overrides
from quantemu.cases.msprobe.index import LOST, Call, Listed
from quantemu.cases.msprobe.operands import PARAMETERS, V5, read_operands
from quantemu.cases.specs import InputSpec
from quantemu.cases.tensors import NZ, CaseTensor, last_matrix_axis
from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E8M0, FP32, HIF8, INT4, UINT8, DType
from quantemu.io.arrays import Stored, to_torch
from quantemu.io.dtypes import code_type, find_dtype
from quantemu.io.errors import InputError, unknown
from quantemu.layouts import nz_block_width
from quantemu.tensor import Tensor
from quantemu.torch import NpuError, quant_matmul_call
from quantemu.torch.dtypes import ACL_BASE, acl_dtype
from quantemu.torch.nz_tags import tag_as_nz

_RELABELLED = ("x1", "x2", "pertoken_scale", "scale")
_KEYWORDS = ("output_dtype", "group_sizes", *(f"{name}_dtype" for name in _RELABELLED))
_AS_BYTES = (HIF8, E8M0, E2M1, E1M2, INT4)


def _torch_tensor(tensor: CaseTensor, c0: int) -> torch.Tensor:
    """Return a dense or transposed tensor as torch_npu holds it, tagged NZ if `c0` is given."""
    assert tensor.data is not None
    shape = tensor.stored_shape
    if tensor.bits == 4:
        if not shape or shape[-1] % 2:
            raise InputError(f"{tensor} doesn't fill whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    dtype = UINT8 if tensor.dtype in _AS_BYTES else tensor.dtype
    held = to_torch(Stored(tensor.data.view(code_type(dtype)).reshape(shape), dtype))
    if c0:
        tag_as_nz(held, NZ, c0 * tensor.bits // 8)
    last = last_matrix_axis(tensor.dtype, len(shape))
    return held.transpose(last - 1, last) if tensor.is_transposed else held


def _case_tensor(name: str, tensor: Tensor) -> CaseTensor:
    transposed = CaseTensor(tensor.dtype, tensor.shape, tensor.strides).is_transposed
    c0 = tensor.storage_shape[-1] if tensor.desc.is_nz else 0
    return CaseTensor.from_array(tensor.array(name), tensor.dtype, transposed=transposed, c0=c0)


def _split(arguments: Mapping[str, Any]) -> tuple[dict[str, Listed], dict[str, Any]]:
    """Return the tensors, with the dtypes that the call says they hold, and the other keywords."""
    listed, keywords = {}, {}
    for name, value in arguments.items():
        if name not in (*PARAMETERS, *_KEYWORDS):
            raise unknown("argument", name, (*PARAMETERS, *_KEYWORDS))
        if (name in PARAMETERS) != isinstance(value, Listed):
            raise InputError(f"{name} must {'' if name in PARAMETERS else 'not '}be a tensor, got {value!r:.60}")
        if value is LOST:
            raise InputError(f"the dump lost {name}, as msprobe does with a torch.dtype; say --attribute {name}=DTYPE")
        if name in PARAMETERS:
            listed[name] = value
        else:
            keywords[name] = ACL_BASE + value if isinstance(value, DType) else value
    for name in listed.keys() & set(_RELABELLED):
        if f"{name}_dtype" in keywords:
            listed[name] = listed[name]._replace(dtype=acl_dtype(keywords[f"{name}_dtype"], f"{name}_dtype"))
    return listed, keywords


def _supplied(overrides: Overrides) -> dict[str, InputSpec]:
    """Return the caller's tensors, which may go by either of their names, by torch_npu's."""
    names = {name: name for name in PARAMETERS} | {c_name: name for name, c_name in PARAMETERS.items()}
    names["yOffset"] = "offset"
    for name in overrides.tensors.keys() - names.keys():
        raise unknown("input", name, names)
    return {names[name]: spec for name, spec in overrides.tensors.items()}


def load_call(call: Call, overrides: Overrides) -> Case:
    target = dict(zip(("soc", "options"), overrides.target(None, {}, None), strict=True))
    soc = checked_soc(target["soc"])
    supplied = _supplied(overrides)
    given_keywords = {name: find_dtype(v) if isinstance(v, str) else v for name, v in overrides.attributes.items()}
    try:
        listed, keywords = _split(call.arguments() | given_keywords)
    except AclnnError as error:
        raise InputError(str(error)) from None
    given, nz = read_operands(listed, supplied, chips.SOCS[soc][0])
    c0 = nz_block_width(given["x2"].dtype, given["x1"].dtype) if nz else 0
    tensors = {name: _torch_tensor(tensor, c0 if name == "x2" else 0) for name, tensor in given.items()}
    keywords |= {
        f"{n}_dtype": ACL_BASE + given[n].dtype for n in _RELABELLED if n in given and given[n].dtype in _AS_BYTES
    }
    try:
        with chips.soc(soc, **checked_options(target["options"])):
            operator, arguments = quant_matmul_call(**tensors, **keywords)
    except NpuError as error:
        raise InputError(str(error)) from None
    out, output = CaseTensor.empty(arguments["out"].dtype, arguments["out"].shape), call.output()
    if output is not None and (output.dtype, output.shape) != (out.dtype, out.shape):
        raise InputError(f"the arguments give {out}, but the dump's output is {CaseTensor(output.dtype, output.shape)}")
    present = {name: t for name in V5.inputs if (t := arguments[name]) is not None and (t.size or name in ("x1", "x2"))}
    inputs = {name: _case_tensor(name, tensor) for name, tensor in present.items()}
    packed = given["scale"].dtype is FP32 and inputs["x2Scale"].dtype is not FP32
    files = [item.file for item in (*listed.values(), output, *supplied.values()) if item and item.file]
    return Case(
        operator,
        inputs=inputs,
        outputs={"out": out},
        attributes={name: arguments[name] for name in V5.attributes},
        name=call.name,
        files=(call.index, *files),
        dumps={"out": output.file} if output and output.file else {},
        unpacked={PARAMETERS[name]: given[name] for name in ("scale", "offset") if packed and name in given},
        **target,
    )
