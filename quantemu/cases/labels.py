"""What is known of a file apart from its contents: a name in TTK's style, or the record of a saved output."""

import hashlib
import re
from math import prod
from pathlib import Path

from quantemu.cases.records import read_record, record_path
from quantemu.cases.specs import InputSpec, ViewSpec
from quantemu.cases.tensors import PACKING, CaseTensor, squeezed
from quantemu.formats import ELEMENTS, INT8, INT64, UINT8, UINT64, DType
from quantemu.io.arrays import is_raw
from quantemu.io.dtypes import dtype_name, find_dtype, is_integer
from quantemu.io.errors import InputError
from quantemu.io.schema import validate

TTK_NAME = re.compile(r"(input|golden)_(\d+)_(\w+?)(?:__shape_(\w*))?\.(bin|npy|pt)")


def named_dtype(path: Path) -> DType | None:
    return find_dtype(match[3]) if (match := TTK_NAME.fullmatch(path.name)) else None


def informed(spec: InputSpec, tensor: CaseTensor) -> InputSpec:
    """Hold a file that is named in TTK's way to the dtype and shape in its name. Tell its packing from its size."""
    match = spec.file and TTK_NAME.fullmatch(spec.file.name)
    if not match or spec.file is None:
        return spec
    named = find_dtype(match[3])
    as_bytes = named in (INT8, UINT8) and tensor.bits <= 8 and (named is UINT8 or tensor.bits == 4)
    # Raw bytes and a .npy file's small floats have no dtype, and int8 would pass for an FP8's bits.
    unchecked = is_raw(spec.file) or (ELEMENTS[named].bits <= 8 and not is_integer(named))
    unchecked |= named is INT8 and not is_integer(tensor.dtype)
    if unchecked and named is not tensor.dtype and not as_bytes and {named, tensor.dtype} != {INT64, UINT64}:
        raise InputError(f"the name {spec.file.name} says {dtype_name(named)}, but the tensor is {tensor}")
    if match[4] and not spec.swap_axes:
        shapes = [tensor.shape, tensor.buffer_shape]
        shapes += [(*shape[:-1], (shape[-1] + 1) // 2) for shape in shapes if shape and tensor.bits == 4]
        sizes = [size for size in match[4].split("x") if size not in ("1", "scalar")]
        if sizes not in [list(map(str, squeezed(shape))) for shape in shapes]:
            raise InputError(f"the name {spec.file.name} says the shape {match[4]}, but the tensor is {tensor}")
    if tensor.bits == 4 and spec.packed is None and is_raw(spec.file):
        return spec.but(packed=spec.file.stat().st_size != prod(tensor.buffer_shape))
    return spec


def check_record(path: Path, tensor: CaseTensor, holds_nibbles: bool) -> None:
    """Hold a file that `quantemu run` saved to its record: to the dtype and, if it is raw, the rows and the format."""
    try:
        output = read_record(record_path(path))["output"]
        view = validate(ViewSpec, {key: output.get(key) for key in ("dtype", "shape", "format")})
    except InputError:
        return
    if view.dtype is None or view.shape is None:
        return
    saved = CaseTensor(**view.given())
    fits = saved.dtype is tensor.dtype or UINT8 in (saved.dtype, tensor.dtype) or saved.bits == tensor.bits == 64
    fits |= holds_nibbles and (saved.bits == 4 or saved.dtype in PACKING)
    if is_raw(path):
        fits &= saved.is_nz == tensor.is_nz
        shapes = squeezed(saved.shape), squeezed(tensor.stored_shape)
        if (tensor.desc.is_contiguous or tensor.is_transposed) and min(map(len, shapes)) > 1:
            fits &= shapes[0][-1] * saved.bits == shapes[1][-1] * tensor.bits
    if not fits and output.get("sha256") == hashlib.sha256(path.read_bytes()).hexdigest():
        remedy = "layout=logical to have it converted, or " * (is_raw(path) and tensor.is_nz and not saved.is_nz)
        raise InputError(
            f"its record says that it holds {saved}, but {tensor} is needed; "
            f"say {remedy}layout=device to take its bytes anyway"
        )
