"""Finding and reading a case's dumped outputs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case, CaseTensor, file_dtype, read_dump, read_tensor
from quantemu.cases.labels import named_dtype
from quantemu.cases.specs import parse_spec
from quantemu.cases.writing import FORMS
from quantemu.diagnosis.outputs import WIDE_FLOATS, CodedArray, pieces
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, HIF8, DType
from quantemu.io import StrPath
from quantemu.io.dtypes import code_type
from quantemu.io.errors import InputError, about, listing, unknown
from quantemu.jobs import CastFloat, Quantize, Rounding
from quantemu.reference.casts import cast_float, quantize

Dump = StrPath | NDArray[Any] | CaseTensor
# By output name, in the outputs' order, or a folder with a file named after each output.
Dumps = Dump | Sequence[Dump] | Mapping[str, Dump]

_FLOAT_OUTPUTS = (*WIDE_FLOATS, E4M3, E5M2, HIF8, E2M1, E1M2)


def _in_folder(case: Case, folder: Path) -> dict[str, Dump]:
    found: dict[str, Dump] = {}
    for name in case.outputs:
        names = {case.result_names.get(name, f"{name}.bin"), *(f"{name}.{form}" for form in FORMS)}
        files = sorted(file for file in names if (folder / file).exists())
        if len(files) > 1 or not (files or found):
            seen = f"both {listing(files)}" if files else f"no {name}.bin, .npy, .safetensors or .pt"
            raise InputError(f"{folder} has {seen}; name the file of the output {name}")
        if files:
            found[name] = folder / files[0]
    return found


def name_dumps(case: Case, dumps: Dumps | None) -> dict[str, Dump]:
    """Return the dumps by output name. None stands for those that came with the case."""
    if dumps is None:
        dumps = case.dumps
    if not isinstance(dumps, Mapping):
        listed: list[Any] = list(dumps) if isinstance(dumps, list | tuple) else [dumps]
        if len(listed) > len(case.outputs):
            raise InputError(f"got {len(listed)} dumps, but the case's only outputs are {listing(case.outputs)}")
        if len(listed) == 1 and isinstance(listed[0], str | os.PathLike) and Path(listed[0]).is_dir():
            return _in_folder(case, Path(listed[0]))
        dumps = dict(zip(case.outputs, listed, strict=False))
    if not dumps:
        raise InputError(f"there is no dump to compare; name a file for {listing(case.outputs)}")
    for name in dumps.keys() - case.outputs:
        raise unknown("output", name, case.outputs)
    return dict(dumps)


def file_of(dump: Dump) -> Path | None:
    file = parse_spec(dump).file if isinstance(dump, str) else dump
    return Path(file) if isinstance(file, os.PathLike) else None


def _ttk_reference(like: CaseTensor, name: str, dump: Dump) -> NDArray[Any] | None:
    """Return the numbers in a TTK golden file of another float dtype than its output's, which TTK allows."""
    file = file_of(dump)
    if (
        file is None
        or not file.name.startswith("golden_")
        or named_dtype(file) is None
        or like.dtype not in _FLOAT_OUTPUTS
    ):
        return None
    assert isinstance(dump, str | os.PathLike)
    dtype = file_dtype(dump, name)
    if dtype is like.dtype or dtype not in (*WIDE_FLOATS, DType.ACL_DOUBLE):
        return None
    return np.ascontiguousarray(read_tensor(dump, CaseTensor.empty(dtype, like.shape), name).array())


def _rounded(numbers: NDArray[Any], dtype: DType) -> NDArray[Any]:
    codes = np.empty(numbers.size, code_type(dtype))
    cast = Quantize(dtype, Rounding.NEAREST_AWAY if dtype is HIF8 else Rounding.NEAREST_EVEN, dtype in (E2M1, E1M2))
    for piece in pieces(numbers.size):
        values = numbers.reshape(-1)[piece]
        codes[piece] = cast_float(values, CastFloat(dtype)) if dtype in WIDE_FLOATS else quantize(values, cast)
    return codes.reshape(numbers.shape)


def _tensor(case: Case, name: str, dump: Dump) -> CaseTensor:
    if isinstance(dump, str | os.PathLike):
        return read_dump(case, name, dump)
    like = case.outputs[name]
    with about(name):
        if isinstance(dump, np.ndarray):
            return like.with_array(dump)
        if not isinstance(dump, CaseTensor):
            raise InputError(f"a dump must be a file, a NumPy array or a CaseTensor, got {type(dump).__name__}")
        if (dump.dtype, dump.shape) != (like.dtype, like.shape) or dump.data is None:
            raise InputError(f"the dump must hold {like}, got {dump}{' with no data' if dump.data is None else ''}")
    return dump


def read_dumps(pipeline: Pipeline, dumps: Mapping[str, Dump]) -> list[CodedArray]:
    case, references, tensors = pipeline.case, {}, {}
    for name, dump in dumps.items():
        with about(name):
            references[name] = numbers = _ttk_reference(case.outputs[name], name, dump)
        tensors[name] = _tensor(case, name, dump if numbers is None else _rounded(numbers, case.outputs[name].dtype))
    return [replace(output, unrounded=references.get(output.name)) for output in pipeline.read(tensors)]
