"""dump.json, which lists each call's arguments."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from quantemu.cases.specs import InputSpec
from quantemu.cases.text import read_json
from quantemu.formats import E1M2, E2M1, DType
from quantemu.io.dtypes import find_dtype
from quantemu.io.errors import InputError, about
from quantemu.layouts import Shape

_LARGEST = 512 << 20
_POSITIONAL = ("x1", "x2", "scale")
LOST = object()  # msprobe writes {} for a torch.dtype under most keywords
_PAIRS = {"float4_e2m1fn_x2": E2M1, "float4_e1m2fn_x2": E1M2}


class Listed(NamedTuple):
    """A tensor as dump.json has it. The shape of a 4-bit one counts bytes."""

    dtype: DType
    shape: Shape
    file: Path | None  # None if it was not saved


@dataclass(frozen=True)
class Call:
    name: str
    index: Path
    folder: Path
    record: Any

    def arguments(self) -> dict[str, Any]:
        """Return the arguments by keyword: a Listed, a DType, a number or a list. Those that are None are left out."""
        args, kwargs = self._part("input_args", list), self._part("input_kwargs", dict)
        if len(args) > len(_POSITIONAL):
            raise InputError(f"npu_quant_matmul takes {len(_POSITIONAL)} positional arguments, got {len(args)}")
        arguments = {}
        for name, item in {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}.items():
            with about(name):
                arguments[name] = LOST if item == {} else self._value(item)
        return {name: value for name, value in arguments.items() if value is not None}

    def output(self) -> Listed | None:
        with about("output"):
            return next((item for item in map(self._value, self._part("output", list)) if type(item) is Listed), None)

    def _part(self, key: str, kind: type) -> Any:
        part = (self.record.get(key) or kind()) if isinstance(self.record, dict) else None
        if not isinstance(part, kind):
            raise InputError(f"{key} is not as msprobe writes it")
        return part

    def _value(self, item: Any) -> Any:
        if isinstance(item, list):
            return [part.get("value") if isinstance(part, dict) else part for part in item]
        if not isinstance(item, dict):
            return item
        if "shape" not in item:
            value = item.get("value")
            if item.get("type") != "torch.dtype" or value in (None, "None"):
                return None if item.get("type") == "torch.dtype" else value
            return int(value) if str(value).isdecimal() else _dtype(value)
        # Only the name counts: the dump was made on another machine.
        file = self.folder / PureWindowsPath(str(item.get("data_name"))).name
        shape = InputSpec(shape=item["shape"] or []).shape
        return Listed(_dtype(item.get("dtype")), shape or (), file if file.is_file() else None)


def _dtype(name: object) -> DType:
    bare = str(name).rpartition(".")[2]
    return _PAIRS[bare] if bare in _PAIRS else find_dtype(bare)


def read_index(path: Path, folder: Path) -> dict[str, Call]:
    """Return the forward calls of npu_quant_matmul, whose tensors lie in `folder`."""
    index = read_json(path, _LARGEST)
    data = index.get("data") if isinstance(index, dict) else None
    if not isinstance(data, dict):
        raise InputError('it has no "data" table, so it is not an msprobe dump.json')
    names = [name for name in data if "npu_quant_matmul" in name.split(".") and name.endswith(".forward")]
    if not names:
        raise InputError(f"none of its {len(data)} calls is npu_quant_matmul; msprobe lists it at level L1 or mix")
    return {name: Call(name, path, folder, data[name]) for name in names}
