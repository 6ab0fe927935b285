"""Dumps that msprobe makes of torch_npu's npu_quant_matmul."""

from functools import partial
from pathlib import Path

from quantemu.cases.case import Case
from quantemu.cases.case_spec import LazyCase, Overrides, selected
from quantemu.cases.msprobe.index import Call, read_index
from quantemu.io.arrays import import_torch
from quantemu.io.errors import about

PATTERNS = ("dump.json", "*/dump.json", "*/*/dump.json")  # from a rank's folder, a step's, or the whole dump's
DATA_FOLDER = "dump_tensor_data"


def _load(call: Call, overrides: Overrides) -> Case:
    with about(call.name):
        import_torch()
        from quantemu.cases.msprobe.replay import load_call

        return load_call(call, overrides)


def find_calls(path: Path, select: str | None, overrides: Overrides) -> list[LazyCase]:
    """A call goes by its name in dump.json, or by its number there."""
    calls = read_index(path, path.parent / DATA_FOLDER if (path.parent / DATA_FOLDER).is_dir() else path.parent)
    if select is not None and select.isdecimal():
        select = f"*.npu_quant_matmul.{select}.forward"
    return [LazyCase(name, partial(_load, calls[name], overrides)) for name in selected(list(calls), select, "call")]
