"""Format labels, and the storage shape of an NZ weight."""

from math import prod

from quantemu.chips import ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, INT4, Format
from quantemu.layouts import BLOCKED_FORMATS, nz_shape
from quantemu.ops.operands import CARRIED
from quantemu.ops.quant_matmul.arguments import Call, Matrix

_FP4_LABELS = (Format.ACL_FORMAT_FRACTAL_NZ_C0_32, Format.ACL_FORMAT_FRACTAL_NZ_C0_4)


def check_labels(call: Call) -> None:
    for name, desc in call.descs.items():
        if name in ("x2Offset", "yOffset"):
            legal = desc.format is Format.ACL_FORMAT_ND
        elif name == "out":
            legal = not desc.is_nz
        else:
            legal = desc.format not in BLOCKED_FORMATS or (name == "x2" and call.reads_nz)
        if not legal:
            wanted = "ND or FRACTAL_NZ" if name == "x2" else "ND"
            raise AclnnError(f"{call.called(name)} must have format {wanted}, got {desc.format.name}")


def _codes_per_element(x2: Matrix) -> int:
    return 1 if x2.dtype is x2.desc.dtype else CARRIED


def fractal_width(x1: Matrix, x2: Matrix) -> int:
    """Return C0, in codes."""
    if x2.desc.from_numpy and x2.dtype is E2M1:  # an NzWeight knows which of FP4's two widths it has
        width = x2.desc.storage_shape[-1] * _codes_per_element(x2)
        if width in (32, 64):
            return width
    return 64 if x2.dtype is INT4 or x1.dtype is x2.dtype is E2M1 else 32


def check_nz_weight(call: Call, x1: Matrix, x2: Matrix) -> None:
    desc, declared = x2.desc, x2.desc.storage_shape
    if call.is_weight_nz and call.chip is ASCEND_950:
        fp4_label = (x1.dtype, x2.dtype) == (E4M3, E2M1) and desc.format in _FP4_LABELS
        if desc.format is not Format.ACL_FORMAT_FRACTAL_NZ and not fp4_label:
            raise AclnnError(f"x2 must have format FRACTAL_NZ, got {desc.format.name}")
    if (call.is_v5 or call.chip is ASCEND_950) and 1 in x2.stored:
        raise AclnnError(f"x2 must not have a k or n of 1 when it is NZ, got shape {desc.shape}")

    *fractals, width = nz_shape((*x2.batch, *x2.stored), fractal_width(x1, x2))
    wanted = (*fractals, width // _codes_per_element(x2))
    legal = prod(declared) == prod(wanted)
    if desc.from_numpy:
        legal = declared == wanted
    elif not call.is_weight_nz:
        k_axis = -4 if x2.transposed else -3
        legal = legal and 4 <= len(declared) <= 8 and declared[k_axis] == wanted[k_axis]
    if not legal:
        raise AclnnError(f"x2 of shape {desc.shape} must have the NZ storage shape {wanted}, got {declared}")
