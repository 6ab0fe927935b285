"""Files of the safetensors package, and checkpoints that are folders of them."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from quantemu.cases.array_files.stored import Stored, choose_key
from quantemu.cases.dtypes import code_type, find_dtype
from quantemu.cases.errors import CaseError, about
from quantemu.formats import ELEMENTS, UINT8

_DTYPES = {
    **{f"{kind[0].upper()}{bits}": find_dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": find_dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"F8_{name}": find_dtype(name) for name in ("E4M3", "E5M2", "E8M0")},
    **{name: find_dtype(name) for name in ("BF16", "BOOL")},
    "F4": UINT8,  # two to a byte
}


def _listing(path: Path) -> dict[str, tuple[str, list[int]]]:
    """Return each tensor's dtype and shape, in the order of their data, which fills the rest of the file."""
    opener: Any = safetensors.safe_open
    try:
        with opener(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            return {key: (part.get_dtype(), part.get_shape()) for key, part in slices.items()}
    except safetensors.SafetensorError as error:
        raise CaseError(f"it is cut short, or not a safetensors file: {error!s:.200}") from None


def _size(name: str, shape: list[int]) -> int:
    bits = re.search(r"\d+", name)
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


def find_shard(folder: Path, key: str | None, argument: str) -> tuple[Path, str]:
    """Return the file of a checkpoint folder that holds a tensor, and the tensor's key."""
    shards: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with about(path.name):
            for name in _listing(path):
                shards.setdefault(name, []).append(path)
    if not shards:
        raise CaseError("this is a folder with no .safetensors file; name a tensor file")
    key = choose_key(shards, key, argument)
    if len(shards[key]) > 1:
        raise CaseError(f"{key!r} is in both {shards[key][0].name} and {shards[key][1].name}; name the file")
    return shards[key][0], key


def read(path: Path, key: str | None, argument: str) -> Stored:
    tensors = _listing(path)
    key = choose_key(tensors, key, argument)
    name, shape = tensors[key]
    if name not in _DTYPES:
        raise CaseError(f"{key!r} has the dtype {name}, which no operator takes")
    if name == "F4":
        if shape[-1] % 2:
            raise CaseError(f"the rows of {key!r} {shape} don't fill whole bytes")
        shape = [*shape[:-1], shape[-1] // 2]
    # The package hands out 8-bit floats only through PyTorch, so the bytes are fetched from where it says they are.
    to_the_end = sum(_size(*tensor) for tensor in list(tensors.values())[list(tensors).index(key) :])
    codes = np.fromfile(path, code_type(_DTYPES[name]), math.prod(shape), offset=path.stat().st_size - to_the_end)
    return Stored(codes.reshape(shape), _DTYPES[name], key)


def encode(stored: Stored, name: str) -> bytes:
    assert stored.dtype is not None
    return safetensors.numpy.save({name: stored.codes.view(ELEMENTS[stored.dtype].array_type)})
