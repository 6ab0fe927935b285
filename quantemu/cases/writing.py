"""A tensor as the contents of a file."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from quantemu import layouts
from quantemu.cases.reading import check_raw_suffix
from quantemu.cases.tensors import ND, CaseTensor
from quantemu.formats import E1M2, E2M1, HIF8, INT4, INT8, UINT8
from quantemu.io import StrPath
from quantemu.io.arrays import ENCODERS, Stored
from quantemu.io.atomic import Content, write_files
from quantemu.io.errors import InputError, unknown

FORMS = ("bin", "npy", "safetensors", "pt")


def suffix_of(form: str) -> str:
    if form not in FORMS:
        raise unknown("file form", form, FORMS)
    return f".{form}"


def _for_torch(stored: Stored) -> Stored:
    """Hold the types that PyTorch lacks as torch_npu's users do."""
    if stored.dtype is INT4:
        return Stored(((stored.codes << 4).view(np.int8) >> 4).view(np.uint8), INT8)
    if stored.dtype in (E2M1, E1M2) and stored.codes.ndim and stored.codes.shape[-1] % 2 == 0:
        return Stored(layouts.pack_nibbles(stored.codes), UINT8)
    return Stored(stored.codes, UINT8) if stored.dtype in (E2M1, E1M2, HIF8) else stored


def encode_tensor(tensor: CaseTensor, name: str, suffix: str) -> Content:
    """A raw file holds the device's bytes. The others hold the logical array, or an NZ tensor's blocks."""
    if tensor.data is None:
        raise InputError(f"{name} has no data to write")
    encode = ENCODERS.get(suffix.lower())
    if encode is None:
        check_raw_suffix(suffix)
        return np.ascontiguousarray(tensor.data).data
    if tensor.is_nz:
        tensor = replace(CaseTensor(tensor.dtype, tensor.buffer_shape, format=ND), data=tensor.data)
    stored = Stored(np.array(tensor.codes(), order="C"), tensor.dtype)
    return encode(stored if suffix.lower() == ".npy" else _for_torch(stored), name)


def write_tensor(path: StrPath, tensor: CaseTensor, name: str = "tensor", *, force: bool = False) -> None:
    """Write a tensor in the form that the suffix names. `name` is its key in a .safetensors file."""
    write_files({Path(path): encode_tensor(tensor, name, Path(path).suffix)}, replace=force)
