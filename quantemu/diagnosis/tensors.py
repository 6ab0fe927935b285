"""A case's output tensors in the form in which they are compared."""

from collections.abc import Mapping

import numpy as np

from quantemu.cases import Case, CaseError, CaseTensor
from quantemu.diagnosis.outputs import Output
from quantemu.formats import E8M0, INT4, INT32
from quantemu.jobs import MX_BLOCK
from quantemu.layouts import ceil_div, unpack_nibbles, unpair_mx_scales

_MX_SCALES = ("yScale", "mxscaleOut")
_MAY_PACK_INT4 = ("y", "yOut", "weightInt4Pack")  # where int32 stands for eight int4 values


def logical_outputs(case: Case, tensors: Mapping[str, CaseTensor]) -> list[Output]:
    """Unpack 4-bit values, and join MX elements with their scales. `tensors` may be only some outputs."""
    outputs = [_plain(name, tensors[name]) for name in case.outputs if name in tensors]
    if not outputs or case.outputs.keys().isdisjoint(_MX_SCALES):
        return outputs
    if len(outputs) == 1:
        raise CaseError(f"an MX output is compared with its scales; give a dump of {' and one of '.join(case.outputs)}")
    elements, paired = outputs
    axis = case.attributes.get("axis", -1) % elements.codes.ndim
    block, length = case.attributes.get("blocksize", MX_BLOCK), elements.codes.shape[axis]
    blocks = ceil_div(length, block)
    scales = unpair_mx_scales(paired.codes, axis, blocks).take(np.arange(length) // block, axis)
    joined = [Output(elements.name, elements.dtype, elements.codes, scales)]
    if blocks % 2:
        joined.append(Output(f"{paired.name} spare slots", E8M0, paired.codes.take([-1], axis)[..., 1]))
    return joined


def _plain(name: str, tensor: CaseTensor) -> Output:
    codes = np.ascontiguousarray(tensor.codes())
    if tensor.dtype is INT32 and name in _MAY_PACK_INT4:
        return Output(name, INT4, unpack_nibbles(codes.view(np.uint8)))
    return Output(name, tensor.dtype, codes)


def owned_rows(case: Case) -> int | None:
    """Count the leading rows that experts own, in a grouped call that has run."""
    if "groupList" not in case.inputs:
        return None
    groups = case.inputs["groupList"].array()
    return int(groups.sum() if case.attributes["groupListType"] else groups[-1:].sum())
