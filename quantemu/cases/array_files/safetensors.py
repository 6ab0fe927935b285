"""The safetensors format. Its own package hands out 8-bit floats only through PyTorch, so the header is read here."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from quantemu.cases.array_files.stored import Stored, choose_key
from quantemu.cases.dtypes import code_type, find_dtype
from quantemu.cases.errors import CaseError, about
from quantemu.formats import ELEMENTS, UINT8

_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{f"{kind[0].upper()}{bits}": find_dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": find_dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"F8_{name}": find_dtype(name) for name in ("E4M3", "E5M2", "E8M0")},
    **{name: find_dtype(name) for name in ("BF16", "BOOL")},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the tensors' entries, and where their data begins."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(length)) if length <= min(_LONGEST_HEADER, path.stat().st_size) else None
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        raise CaseError("it has no valid safetensors header")
    header.pop("__metadata__", None)
    return header, 8 + length


def find_shard(folder: Path, key: str | None, argument: str) -> tuple[Path, str]:
    """Return the file of a checkpoint folder that holds a tensor, and the tensor's key."""
    shards: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with about(path.name):
            for name in _header(path)[0]:
                shards.setdefault(name, []).append(path)
    if not shards:
        raise CaseError("this is a folder with no .safetensors file; name a tensor file")
    key = choose_key(shards, key, argument)
    if len(shards[key]) > 1:
        raise CaseError(f"{key!r} is in both {shards[key][0].name} and {shards[key][1].name}; name the file")
    return shards[key][0], key


def read(path: Path, key: str | None, argument: str) -> Stored:
    header, start = _header(path)
    key = choose_key(header, key, argument)
    try:
        name, shape, (first, end) = header[key]["dtype"], list(header[key]["shape"]), header[key]["data_offsets"]
        if name == "F4":
            shape[-1] //= 2
        elif name not in _DTYPES:
            raise CaseError(f"{key!r} has the dtype {name!r}, which no operator takes")
        dtype = _DTYPES.get(name, UINT8)
        size = math.prod(shape) * ELEMENTS[dtype].bits // 8
        if min(first, *shape, 0) < 0 or end - first != size:
            raise CaseError(f"{key!r} needs {size} bytes, but the header gives it {first} to {end}")
        if start + end > path.stat().st_size:
            raise CaseError(f"{key!r} ends at byte {start + end}, but the file has {path.stat().st_size}")
        codes = np.fromfile(path, code_type(dtype), math.prod(shape), offset=start + first)
        return Stored(codes.reshape(shape), dtype, key)
    except CaseError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        raise CaseError(f"the header's entry for {key!r} is not valid") from None


def encode(stored: Stored, name: str) -> bytes:
    assert stored.dtype is not None
    entry = {"dtype": _NAMES[stored.dtype], "shape": stored.codes.shape, "data_offsets": (0, stored.codes.nbytes)}
    header = json.dumps({name: entry}).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + stored.codes.tobytes()
