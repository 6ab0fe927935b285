"""NumPy's .npy. The header is read here because `np.load` refuses the `<f1` that E5M2 arrays are saved as."""

import ast
import io
import math
import re
import struct
from pathlib import Path

import numpy as np

from quantemu.cases.array_files.stored import Stored
from quantemu.cases.errors import CaseError
from quantemu.formats import E5M2, ELEMENTS

MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 10_000
_DTYPES = {
    np.dtype(element.name).str[1:]: dtype
    for dtype, element in ELEMENTS.items()
    if element.array_type.__module__ == "numpy" and np.dtype(element.array_type).name == element.name
} | {"f1": E5M2, "V1": None, "V2": None}


def read(path: Path, key: str | None, argument: str) -> Stored:
    if key is not None:
        raise CaseError(f"a .npy file holds one array, so it has no key {key!r}")
    with path.open("rb") as file:
        try:
            major, _ = np.lib.format.read_magic(file)
            (length,) = struct.unpack("<H", file.read(2)) if major == 1 else struct.unpack("<I", file.read(4))
            header = ast.literal_eval(file.read(min(length, _LONGEST_HEADER)).decode("latin-1"))
            descr, fortran, shape = str(header["descr"]), header["fortran_order"], tuple(header["shape"])
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(shape)
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, struct.error):
            raise CaseError("it has no valid .npy header; if it holds raw bytes, name it .bin") from None
        kind = re.sub("^[<>|=]", "", descr)
        if kind not in _DTYPES:
            raise CaseError(f"its dtype {descr!r} is not a numeric type that an operator takes")
        width, count = int(kind[1]), math.prod(shape)
        left = path.stat().st_size - file.tell()
        if left != count * width:
            raise CaseError(f"its header promises {count * width} bytes of data, but {left} follow")
        codes = np.fromfile(file, f"{'>' if descr[0] == '>' else '<'}u{width}", count)
    try:
        codes = codes.reshape(shape, order="F" if fortran else "C")
    except ValueError as error:
        raise CaseError(f"its shape {list(shape)} is not valid: {error}") from None
    return Stored(codes.astype(f"=u{width}", copy=False), _DTYPES[kind])


def encode(stored: Stored, name: str) -> bytes:
    assert stored.dtype is not None
    # Written as a void type, E5M2 opens in np.load like the other ml_dtypes types.
    array = stored.codes.view("V1" if stored.dtype is E5M2 else ELEMENTS[stored.dtype].array_type)
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
