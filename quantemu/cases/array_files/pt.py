"""Files written by `torch.save`."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantemu.cases.array_files.stored import Stored, choose_key
from quantemu.cases.dtypes import code_type, dtype_name, find_dtype
from quantemu.cases.errors import CaseError

if TYPE_CHECKING:
    from torch import Tensor

_DEEPEST = 4  # levels of dictionaries and lists that are searched for tensors


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise CaseError("PyTorch files need PyTorch: in quantemu's clone, pip install '.[torch]'") from None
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
        raise CaseError(
            "it is not a torch.save of plain tensors, and loading anything else could run code; "
            "save `tensor.cpu()` or a state dict"
        ) from None
    except Exception as error:  # a damaged file can make the unpickler raise anything
        raise CaseError(f"PyTorch cannot read it: {str(error).partition('. ')[0] or type(error).__name__}") from None
    tensors = dict(_tensors(loaded))
    key = choose_key(tensors, key, argument)
    tensor = tensors[key].detach()
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise CaseError("the tensor is not dense, or has no data")
    return key, tensor.int_repr() if tensor.is_quantized else tensor.resolve_neg()


def to_stored(tensor: "Tensor") -> Stored:
    dtype = find_dtype("uint8" if str(tensor.dtype).endswith("_x2") else str(tensor.dtype))
    integers = tensor.view(getattr(import_torch(), f"int{8 * tensor.element_size()}"))
    return Stored(integers.numpy().view(code_type(dtype)).copy(), dtype)


def to_torch(stored: Stored) -> "Tensor":
    assert stored.dtype is not None
    torch = import_torch()
    integers = np.array(stored.codes, order="C").view(f"i{stored.codes.itemsize}")
    tensor: Tensor = torch.from_numpy(integers).view(getattr(torch, dtype_name(stored.dtype)))
    return tensor


def read(path: Path, key: str | None, argument: str) -> Stored:
    key, tensor = load_tensor(path, key, argument)
    return to_stored(tensor)._replace(key=key)


def encode(stored: Stored, name: str) -> bytes:
    file = io.BytesIO()
    import_torch().save(to_torch(stored), file)
    return file.getvalue()
