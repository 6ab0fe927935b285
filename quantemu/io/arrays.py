"""The array files that carry their own shape: NumPy's .npy, safetensors and its checkpoint folders, `torch.save`."""

import ast
import io
import math
import pickle
import re
import struct
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from quantemu.formats import E2M1, E5M2, ELEMENTS, UINT8, DType
from quantemu.io.dtypes import code_type, dtype_name, find_dtype
from quantemu.io.errors import InputError, about, listing, unknown

if TYPE_CHECKING:
    from torch import Tensor


class Stored(NamedTuple):
    codes: NDArray[Any]  # unsigned bit patterns in native byte order, one to an element
    dtype: DType | None  # None where the file gives only the width
    key: str = ""  # its name in the file
    pairs_of: DType | None = None  # where the file says that each uint8 holds two values of this dtype


def _choose_key(keys: Collection[str], key: str | None, argument: str) -> str:
    """Pick a tensor from a file of several: the one asked for, the only one, or the one named like the argument."""
    if key is not None:
        if key not in keys:
            raise unknown("tensor", key, keys)
        return key
    if len(keys) == 1:
        return next(iter(keys))
    if argument in keys:
        return argument
    if not keys:
        raise InputError("the file holds no tensor")
    raise InputError(f"it holds {len(keys)} tensors ({listing(keys)}); name one with `key`, or as FILE:KEY")


NPY_MAGIC = np.lib.format.MAGIC_PREFIX
_LONGEST_HEADER = 10_000
_NPY_DTYPES = {
    np.dtype(element.name).str[1:]: dtype
    for dtype, element in ELEMENTS.items()
    if element.array_type.__module__ == "numpy" and np.dtype(element.array_type).name == element.name
} | {"f1": E5M2, "V1": None, "V2": None}


def _read_npy(path: Path, key: str | None, argument: str) -> Stored:
    """The header is read here because `np.load` refuses the `<f1` that E5M2 arrays are saved as."""
    if key is not None:
        raise InputError(f"a .npy file holds one array, so it has no key {key!r}")
    with path.open("rb") as file:
        try:
            major, _ = np.lib.format.read_magic(file)
            (length,) = struct.unpack("<H", file.read(2)) if major == 1 else struct.unpack("<I", file.read(4))
            header = ast.literal_eval(file.read(min(length, _LONGEST_HEADER)).decode("latin-1"))
            descr, fortran, shape = str(header["descr"]), header["fortran_order"], tuple(header["shape"])
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError(shape)
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, struct.error):
            raise InputError("it has no valid .npy header; if it holds raw bytes, name it .bin") from None
        kind = re.sub("^[<>|=]", "", descr)
        if kind not in _NPY_DTYPES:
            raise InputError(f"its dtype {descr!r} is not a numeric type that an operator takes")
        width, count = int(kind[1]), math.prod(shape)
        left = path.stat().st_size - file.tell()
        if left != count * width:
            raise InputError(f"its header promises {count * width} bytes of data, but {left} follow")
        codes = np.fromfile(file, f"{'>' if descr[0] == '>' else '<'}u{width}", count)
    try:
        codes = codes.reshape(shape, order="F" if fortran else "C")
    except ValueError as error:
        raise InputError(f"its shape {list(shape)} is not valid: {error}") from None
    return Stored(codes.astype(f"=u{width}", copy=False), _NPY_DTYPES[kind])


def _encode_npy(stored: Stored, name: str) -> bytes:
    assert stored.dtype is not None
    # Written as a void type, E5M2 opens in np.load like the other ml_dtypes types.
    array = stored.codes.view("V1" if stored.dtype is E5M2 else ELEMENTS[stored.dtype].array_type)
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


_SAFETENSORS_DTYPES = {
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
        raise InputError(f"it is cut short, or not a safetensors file: {error!s:.200}") from None


def _size(name: str, shape: list[int]) -> int:
    bits = re.search(r"\d+", name)
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


def _find_shard(folder: Path, key: str | None, argument: str) -> tuple[Path, str]:
    """Return the file of a checkpoint folder that holds a tensor, and the tensor's key."""
    shards: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with about(path.name):
            for name in _listing(path):
                shards.setdefault(name, []).append(path)
    if not shards:
        raise InputError("this is a folder with no .safetensors file; name a tensor file")
    key = _choose_key(shards, key, argument)
    if len(shards[key]) > 1:
        raise InputError(f"{key!r} is in both {shards[key][0].name} and {shards[key][1].name}; name the file")
    return shards[key][0], key


def _read_safetensors(path: Path, key: str | None, argument: str) -> Stored:
    tensors = _listing(path)
    key = _choose_key(tensors, key, argument)
    name, shape = tensors[key]
    if name not in _SAFETENSORS_DTYPES:
        raise InputError(f"{key!r} has the dtype {name}, which no operator takes")
    if name == "F4":
        if shape[-1] % 2:
            raise InputError(f"the rows of {key!r} {shape} don't fill whole bytes")
        shape = [*shape[:-1], shape[-1] // 2]
    # The package hands out 8-bit floats only through PyTorch, so the bytes are fetched from where it says they are.
    to_the_end = sum(_size(*tensor) for tensor in list(tensors.values())[list(tensors).index(key) :])
    codes = np.fromfile(
        path, code_type(_SAFETENSORS_DTYPES[name]), math.prod(shape), offset=path.stat().st_size - to_the_end
    )
    return Stored(codes.reshape(shape), _SAFETENSORS_DTYPES[name], key, E2M1 if name == "F4" else None)


def _encode_safetensors(stored: Stored, name: str) -> bytes:
    assert stored.dtype is not None
    return safetensors.numpy.save({name: stored.codes.view(ELEMENTS[stored.dtype].array_type)})


_DEEPEST = 4  # levels of dictionaries and lists that are searched for tensors


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise InputError("PyTorch files need PyTorch: in quantemu's clone, pip install '.[torch]'") from None
    return torch


def _tensors(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, "Tensor"]]:
    if isinstance(value, import_torch().Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and len(path) < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, (*path, str(key)))


def load_tensor(path: Path, key: str | None, argument: str) -> tuple[str, "Tensor"]:
    """Return a key and its tensor, with the strides that it was saved with. No code in the file runs."""
    torch = import_torch()
    path.stat()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            "it is not a torch.save of plain tensors, and loading anything else could run code; "
            "save `tensor.cpu()` or a state dict"
        ) from None
    except Exception as error:  # a damaged file can make the unpickler raise anything
        raise InputError(f"PyTorch cannot read it: {str(error).partition('. ')[0] or type(error).__name__}") from None
    tensors = dict(_tensors(loaded))
    key = _choose_key(tensors, key, argument)
    tensor = tensors[key].detach()
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise InputError("the tensor is not dense, or has no data")
    return key, tensor.int_repr() if tensor.is_quantized else tensor.resolve_neg()


def to_stored(tensor: "Tensor") -> Stored:
    pairs_of = E2M1 if str(tensor.dtype).endswith("_x2") else None
    dtype = UINT8 if pairs_of else find_dtype(str(tensor.dtype))
    integers = tensor.view(getattr(import_torch(), f"int{8 * tensor.element_size()}"))
    return Stored(integers.numpy().view(code_type(dtype)).copy(), dtype, pairs_of=pairs_of)


def to_torch(stored: Stored) -> "Tensor":
    assert stored.dtype is not None
    torch = import_torch()
    integers = np.array(stored.codes, order="C").view(f"i{stored.codes.itemsize}")
    tensor: Tensor = torch.from_numpy(integers).view(getattr(torch, dtype_name(stored.dtype)))
    return tensor


def _read_pt(path: Path, key: str | None, argument: str) -> Stored:
    key, tensor = load_tensor(path, key, argument)
    return to_stored(tensor)._replace(key=key)


def _encode_pt(stored: Stored, name: str) -> bytes:
    file = io.BytesIO()
    import_torch().save(to_torch(stored), file)
    return file.getvalue()


_READERS = {".npy": _read_npy, ".safetensors": _read_safetensors, ".pt": _read_pt, ".pth": _read_pt}
ENCODERS = {".npy": _encode_npy, ".safetensors": _encode_safetensors, ".pt": _encode_pt, ".pth": _encode_pt}


def is_raw(path: Path) -> bool:
    """Whether a path is none of these forms, and so holds bare bytes."""
    return path.suffix.lower() not in _READERS and not path.is_dir()


def require_file(path: Path) -> None:
    path.stat()
    if not path.is_file():
        raise InputError("this is not a regular file")


def read_array(path: Path, key: str | None = None, argument: str = "") -> Stored:
    """Read one array of a file, or of a folder of .safetensors shards. `argument` is the default key."""
    if path.is_dir():
        path, key = _find_shard(path, key, argument)
    require_file(path)
    return _READERS[path.suffix.lower()](path, key, argument)
