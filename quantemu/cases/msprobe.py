"""Dumps that msprobe makes of torch_npu's calls. It needs PyTorch."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path, PureWindowsPath
from typing import Any

from pydantic import ConfigDict, Field

from quantemu import chips
from quantemu.cases import torch_calls
from quantemu.cases.arguments import InputSlot
from quantemu.cases.attributes import member_names
from quantemu.cases.case import Case
from quantemu.cases.case_spec import MSPROBE_DATA, LazyCase, Overrides, selected
from quantemu.cases.elements import stored_name
from quantemu.cases.specs import InputSpec, Sizes
from quantemu.cases.tensors import CaseTensor
from quantemu.cases.torch_calls import TorchCall, leaves
from quantemu.errors import AclnnError
from quantemu.formats import INT8, UINT8
from quantemu.io.arrays import is_raw, load_tensor, to_stored
from quantemu.io.errors import InputError, about, unknown
from quantemu.io.schema import Schema, read_json, validate
from quantemu.layouts import NZ_BLOCK_BYTES, NZ_FORMATS, contiguous_strides, is_transposed_view, swapped
from quantemu.ops.operator import Kind, TensorRole
from quantemu.torch.library import FUNCTIONS

_LARGEST = 512 << 20
_NZ_BLOCKS = (NZ_BLOCK_BYTES, NZ_BLOCK_BYTES // 2)
_LOST = object()  # msprobe writes {} for a torch.dtype under most keywords
_OUTPUT_DTYPES = ("dtype", "dst_type", "y_dtype", "quant_dtype")  # keywords whose loss the dumped output makes good


class _Table(Schema):
    model_config = ConfigDict(extra="ignore")


class _Index(_Table):
    data: dict[str, Any]


class _Entry(_Table):
    input_args: list[Any] = Field(default_factory=list)
    input_kwargs: dict[str, Any] = Field(default_factory=dict)
    output: list[Any] = Field(default_factory=list)


class _Listed(_Table):
    """A tensor as dump.json has it. The shape of a 4-bit one counts bytes."""

    dtype: str
    shape: Sizes
    data_name: str = ""


def _value(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(_value, item))
    if not isinstance(item, dict):
        return item
    if "shape" in item or "data_name" in item:
        return validate(_Listed, item)
    value = item.get("value") if item else _LOST
    if item.get("type") == "torch.dtype" and (str(value).isdecimal() or value == "None"):
        return None if value == "None" else int(str(value))
    return value


class _DumpedCall:
    def __init__(self, function: str, record: Any, folder: Path, overrides: Overrides) -> None:
        self.function, self.folder, self.supplied = function, folder, overrides.tensors
        entry, self.parameters = validate(_Entry, record), torch_calls.parameters_of(function)
        if len(entry.input_args) > len(self.parameters):
            raise InputError(f"it has {len(entry.input_args)} positional arguments, more than {function} takes")
        items = {**dict(zip(self.parameters, entry.input_args, strict=False)), **entry.input_kwargs}
        values = {name: about(name)(_value)(item) for name, item in items.items()} | dict(overrides.attributes)
        self.values = torch_calls.keyword_values(function, values)
        self.outputs = [item for item in leaves(about("output")(_value)(entry.output)) if isinstance(item, _Listed)]
        self.listed: dict[str, dict[str, _Listed]] = {}  # the tensors of each argument
        for name, parameter in self.parameters.items():
            given = [item for item in leaves(self.values.get(name)) if item is not None]
            is_tensor = parameter.kind in (Kind.INPUT, Kind.INPUT_LIST)
            if (parameter.required and name not in self.values) or any(
                isinstance(i, _Listed) != is_tensor for i in given
            ):
                got = self.values.get(name)
                raise InputError(
                    f"{name} must {'be a' if is_tensor else 'be given, and be no'} tensor, got {got!r:.60}"
                )
            if is_tensor and given:
                self.listed[name] = dict(zip(member_names(name, len(given)), given, strict=True))
        self.tensors = {name: item for members in self.listed.values() for name, item in members.items()}
        self.dumped = {name: self._read(name, item) for name, item in self.tensors.items() if self.file(item)}
        self.lacking = [name for name, item in self.tensors.items() if name not in self.dumped and 0 not in item.shape]

    def file(self, item: _Listed) -> Path | None:
        file = self.folder / PureWindowsPath(item.data_name).name  # the dump was made on another machine
        return file if item.data_name and file.is_file() else None

    def _read(self, name: str, item: _Listed) -> tuple[Any, bool]:
        """Return a tensor's codes, and whether its file shows that it was a transposed view."""
        file = self.file(item)
        assert file is not None
        with about(name), about(file):
            _, tensor = load_tensor(file, None, name)
            stored, like = to_stored(tensor), _held(item)
            as_bytes = stored.dtype in (INT8, UINT8) and like.bits == 8 and like.dtype is not INT8
            if stored.codes.shape != like.shape or not (stored.dtype is like.dtype or as_bytes):
                raise InputError(f"dump.json gives {like}, but the file holds {stored_name(stored)}")
        return stored.codes, is_transposed_view(like.shape, tensor.stride(), _last_axis(like))

    def _guesses(self) -> Iterator[dict[str, Any]]:
        """Yield the keywords, with what a lost dtype may have been."""
        lost = [name for name, value in self.values.items() if value is _LOST]
        for name in lost:
            if name not in _OUTPUT_DTYPES or not self.outputs:
                raise InputError(f"the dump lost {name}, as msprobe does a torch.dtype; say --attribute {name}=DTYPE")
        labels = {
            f"{name}_dtype": torch_calls.label_of(torch_calls.dumped_dtype(next(iter(members.values())).dtype))
            for name, members in self.listed.items()
            if f"{name}_dtype" in self.parameters
        }
        for dtype in (
            (self.outputs[0].dtype, "quint4x2", "qint8", "quint8", "qint32", "float4_e2m1fn_x2") if lost else ("",)
        ):
            guessed = torch_calls.keyword_values(self.function, dict.fromkeys(lost, dtype))
            yield (
                self.values | guessed | {name: label for name, label in labels.items() if self.values.get(name) is None}
            )

    def _layouts(self) -> Iterator[dict[str, Any]]:
        """Yield the tensors in each layout that the dump may hide, the plainest first.

        msprobe saves most tensors contiguous, and NZ ones not at all.
        """
        formats = {name: self.supplied.get(name, InputSpec()).format for name in self.tensors}
        unsaved = self.lacking if self.dumped else ()
        nz = [name for name, label in formats.items() if label in NZ_FORMATS or (label is None and name in unsaved)]
        shown = {name for name, (_, transposed) in self.dumped.items() if transposed}
        matrices = [name for name, members in self.listed.items() if all(len(i.shape) > 1 for i in members.values())]
        turnings = (turned for count in range(len(matrices) + 1) for turned in combinations(matrices, count))
        for block, turned in product((*_NZ_BLOCKS, 0) if nz else (0,), turnings):
            tensors = {}
            for argument, members in self.listed.items():
                made = [
                    torch_calls.zeros(_held(item, argument in turned or name in shown), block if name in nz else 0)
                    for name, item in members.items()
                ]
                tensors[argument] = made if isinstance(self.values[argument], list) else made[0]
            yield tensors

    def _check_outputs(self, call: TorchCall) -> None:
        for item, (name, tensor) in zip(self.outputs, call.returned, strict=False):
            like = _held(item)
            same_dtype = item.dtype == str(tensor.dtype) or like.bits == 8 * tensor.element_size() == 8
            if name and (like.shape != tensor.shape or not same_dtype):
                raise InputError(f"the arguments give {call.outputs[name]}, but the dump's output is {like}")

    def restored(self) -> TorchCall:
        """Return the call in the plainest layout that the chip takes and that gives the dump's outputs.

        Where several do, the bits don't depend on which it was.
        """
        errors: list[Exception] = []
        doubtful = []
        for keywords in self._guesses():
            for tensors in self._layouts():
                try:
                    call = TorchCall(self.function, keywords | tensors, partial(self._fill, tensors))
                    self._check_outputs(call)
                except (AclnnError, InputError) as error:
                    errors.append(error)
                    continue
                if not call.warnings:
                    return call
                doubtful.append(call)
        if not doubtful:
            raise InputError(str(next((error for error in errors if isinstance(error, InputError)), errors[0])))
        return doubtful[0]

    def _fill(self, tensors: Mapping[str, Any]) -> None:
        for argument, members in self.listed.items():
            for name, tensor in zip(members, leaves(tensors[argument]), strict=True):
                if name in self.dumped:
                    torch_calls.codes_of(tensor)[...] = self.dumped[name][0]


def _last_axis(like: CaseTensor) -> int:
    """MX scales, which travel as bytes, keep their pairs last."""
    return -2 if like.bits == 8 and len(like.shape) > 2 and like.shape[-1] == 2 else -1


def _held(item: _Listed, transposed: bool = False) -> CaseTensor:
    """Describe a tensor as torch holds it."""
    dtype = torch_calls.dumped_dtype(item.dtype)
    like = CaseTensor(UINT8 if torch_calls.label_of(dtype) else dtype, item.shape)
    if not transposed:
        return like
    last = _last_axis(like)
    return replace(like, strides=swapped(contiguous_strides(swapped(item.shape, last)), last))


def _supply(dumped: _DumpedCall, call: TorchCall) -> TorchCall:
    """Add and fill the tensors that the caller supplies."""
    supplied = {call.torch_name(name): spec for name, spec in dumped.supplied.items()}
    lacking = [name for name in dumped.lacking if name not in supplied]
    if lacking and all(call.slot(name)[1].is_nz for name in lacking):
        first = lacking[0]
        raise InputError(
            f"the dump lacks {first} {list(dumped.tensors[first].shape)}, since msprobe doesn't save NZ tensors; "
            f"supply it from the checkpoint with --tensor {first}=FILE or --tensor {first}=FILE:KEY"
        )
    if lacking:
        raise InputError(f'the dump has no file for {", ".join(lacking)}; dump with task "tensor", or use --tensor')
    added = {}
    for name, spec in supplied.items():
        if name not in call.tensors and getattr(dumped.parameters.get(name), "kind", None) is not Kind.INPUT:
            raise unknown("input", name, call.tensors)
        with about(name):
            if name not in call.tensors:
                tensor = InputSlot(name).open(spec)[1]()
                added[name] = torch_calls.copy_bytes(tensor, torch_calls.zeros(tensor))
                continue
            is_weight = call.slot(name)[0].role is TensorRole.WEIGHT
            if is_weight and spec.file and is_raw(spec.file) and spec.layout is None and spec.swap_axes is None:
                raise InputError(
                    "raw bytes don't show their order: say swap_axes=true for a checkpoint's [N, K], "
                    "layout=logical for [K, N], or layout=device for the chip's own bytes"
                )
            call.read(name, spec)
    return TorchCall(call.function, call.arguments | added) if added else call


def _load(path: Path, name: str, function: str, record: Any, overrides: Overrides) -> Case:
    with about(name):
        soc, options = overrides.target(None, {}, None)
        folder = path.parent / MSPROBE_DATA if (path.parent / MSPROBE_DATA).is_dir() else path.parent
        dumped = _DumpedCall(function, record, folder, overrides)
        with chips.soc(soc, **options):
            call = _supply(dumped, dumped.restored())
            outputs = zip(call.returned, map(dumped.file, dumped.outputs), strict=False)
            files = [*map(dumped.file, (*dumped.tensors.values(), *dumped.outputs))]
            files += [spec.file for spec in overrides.tensors.values()]
            dumps = {output: file for (output, _), file in outputs if output and file}
            return call.case(soc, options, name=name, files=(path, *filter(None, files)), dumps=dumps)


def _function_of(name: str) -> str | None:
    """Return the function of a name such as NPU.npu_swiglu.0.forward. Only torch_npu's have the prefix NPU."""
    *_, prefix, short, _, direction = ["", "", "", *name.split(".")]
    known = [function for function in FUNCTIONS if function.endswith(f".{short}") and direction == "forward"]
    return min(known, key=lambda function: function.startswith("torch_npu.") != (prefix == "NPU"), default=None)


def find_calls(path: Path, select: str | None, overrides: Overrides) -> list[LazyCase]:
    """A call goes by its name in dump.json, or by its number there: npu_quant_matmul's, if it has such a call."""
    data = read_json(path, _Index, _LARGEST).data
    calls = {name: function for name in data if (function := _function_of(name))}
    if not calls:
        raise InputError(f"none of its {len(data)} calls is emulated; msprobe lists torch_npu's at level L1 or mix")
    if select is not None and select.isdecimal():
        matmul = f".npu_quant_matmul.{select}.forward"
        select = f"*{matmul}" if any(name.endswith(matmul) for name in calls) else f"*.{select}.forward"
    names = selected(list(calls), select, "call")
    return [LazyCase(name, partial(_load, path, name, calls[name], data[name], overrides)) for name in names]
