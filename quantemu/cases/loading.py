"""Finding the cases that a path holds, and reading dumps of their outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from quantemu.cases import labels, reading, ttk
from quantemu.cases.case import Case
from quantemu.cases.case_file import CASE_FILE, read_case_file
from quantemu.cases.case_spec import MSPROBE_DATA, LazyCase, Overrides, selected
from quantemu.cases.specs import ViewSpec, parse_spec
from quantemu.cases.tensors import CaseTensor
from quantemu.formats import DType
from quantemu.io import StrPath
from quantemu.io.arrays import import_torch, is_raw, read_array
from quantemu.io.errors import InputError, about, listing, unknown

_DUMPS = ("dump.json", "*/dump.json", "*/*/dump.json")  # from a rank's folder, a step's, or the whole dump's
_TENSOR_FILES = (".bin", ".npy", ".safetensors", ".pt", ".pth")


def _file_in(folder: Path) -> Path:
    """Return the file that describes the cases of a folder."""
    for pattern in (CASE_FILE, "*.toml", *_DUMPS, "*.csv"):
        files = sorted(folder.glob(pattern))
        if len(files) > 1:
            raise InputError(f"the folder has {listing(str(file.relative_to(folder)) for file in files)}; name one")
        if files:
            return files[0]
    raise InputError(f"the folder has no {CASE_FILE}, TTK csv or msprobe dump.json")


def _find(path: Path, select: str | None, overrides: Overrides) -> list[LazyCase]:
    path.stat()
    if ttk.is_data_folder(path) and not (path / CASE_FILE).exists():
        overrides = replace(overrides, data=overrides.data or path)
        path, name = ttk.find_csv(path, overrides.encoding)
        select = select or name
    elif path.is_dir():
        path = _file_in(path.resolve().parent if path.resolve().name == MSPROBE_DATA else path)
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return ttk.find_rows(path, select, overrides)
    if overrides.data is not None:
        raise InputError("--data goes with a TTK csv only")
    if suffix == ".json":
        import_torch()
        from quantemu.cases.msprobe import find_calls

        return find_calls(path, select, overrides)
    if suffix in _TENSOR_FILES:
        raise InputError(
            "this is a tensor file; name the case file, TTK csv or msprobe dump.json that describes the call"
        )
    described = read_case_file(path, overrides.encoding)
    selected([described.name], select, "case")
    return [LazyCase(described.name, partial(described.load, overrides))]


def find_cases(
    path: StrPath,
    *,
    select: str | None = None,
    soc: str | None = None,
    options: Mapping[str, Any] | None = None,
    tensors: Mapping[str, StrPath] | None = None,
    data: StrPath | None = None,
    encoding: str | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> list[LazyCase]:
    """List the cases of a case file, a TTK csv or data folder, or an msprobe dump, without reading their tensors.

    `select` is a name or a pattern with wildcards. `soc`, `options` and `attributes` overrule the file's.
    `tensors` supplies or replaces inputs, each as a path or as a string `FILE[:KEY][,key=value...]`. `data` is a TTK
    csv's data folder, and `encoding` that of a case file or csv that is not UTF-8.
    """
    specs = {}
    for name, source in (tensors or {}).items():
        with about(name):
            specs[name] = parse_spec(source)
    with about(path):
        folder = None if data is None else Path(data)
        found = _find(Path(path), select, Overrides(soc, options or {}, specs, attributes or {}, folder, encoding))
        if all(case.skipped for case in found):
            reasons = listing(f"{case.name} is skipped because {case.skipped}" for case in found)
            raise InputError(f"there is no case to run{reasons and ': '}{reasons}")
    return [case._replace(load=about(path)(case.load)) for case in found]


def load_case(path: StrPath, **keywords: Any) -> Case:
    """Read one case with its tensors. The arguments are those of `find_cases`, and must leave only one."""
    return only_case(find_cases(path, **keywords), f"{path}: it has").load()


def only_case(found: Sequence[LazyCase], reason: str) -> LazyCase:
    """Return the case where one is needed. Of a dump's calls, its only matmul is that one."""
    wanted = [case for case in found if not case.skipped]
    matmuls = [case for case in wanted if fnmatchcase(case.name, "*.npu_quant_matmul.*.forward")]
    if len(wanted) > 1 and len(matmuls) != 1:
        raise InputError(f"{reason} {len(wanted)} cases; pick one with --case: {listing(c.name for c in wanted)}")
    return (matmuls or wanted)[0]


def read_tensor(source: StrPath, like: CaseTensor, name: str = "") -> CaseTensor:
    """Return `like` with the data of a file. A string may go on as `FILE:KEY,key=value`; `name` is the default key."""
    spec = parse_spec(source)
    assert spec.file is not None
    with about(spec.file):
        for key in ViewSpec.model_fields:
            if getattr(spec, key) is not None:
                raise InputError(f"{key} cannot be set here: the file is read as {like}")
        informed = labels.informed(spec, like)
        if is_raw(spec.file):
            return reading.read_raw(informed, like)
        return reading.fit(read_array(spec.file, spec.key, name), like, spec)


def file_dtype(source: StrPath, name: str = "") -> DType | None:
    """Return the dtype that a file's header or TTK name gives, if either does. The arguments are `read_tensor`'s."""
    spec = parse_spec(source)
    assert spec.file is not None
    with about(spec.file):
        stored = None if is_raw(spec.file) else read_array(spec.file, spec.key, name).dtype
        return labels.named_dtype(spec.file) if stored is None else stored


def read_dump(case: Case, name: str, source: StrPath | None = None) -> CaseTensor:
    """Read a file as the output `name` of a case. With no file, read the one that came with the case."""
    if name not in case.outputs:
        raise unknown("output", name, case.outputs)
    with about(name):
        if source is None and name not in case.dumps:
            raise InputError("the case came with no dump of it; name a file")
        return read_tensor(case.dumps[name] if source is None else source, case.outputs[name], name)
