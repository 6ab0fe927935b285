"""A call of one of torch_npu's functions as a case, through the stand-in's own translation. It needs PyTorch."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_origin

import numpy as np
import torch
from numpy.typing import NDArray

from quantemu.cases.arguments import InputSlot, left_dtype
from quantemu.cases.attributes import member_names
from quantemu.cases.case import Case
from quantemu.cases.specs import InputSpec
from quantemu.cases.tensors import NZ, CaseTensor
from quantemu.formats import ELEMENTS, HIF8, INT64, UINT64, DType
from quantemu.io.arrays import Stored, to_torch
from quantemu.io.dtypes import code_type, dtype_name, find_dtype
from quantemu.io.errors import InputError, unknown
from quantemu.jobs import Bytes, Job
from quantemu.ops.operator import Kind, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.registry import OPERATORS
from quantemu.tensor import Tensor
from quantemu.torch.calls import Translation
from quantemu.torch.descriptors import new_output
from quantemu.torch.dtypes import ACL_BASE
from quantemu.torch.library import FUNCTIONS
from quantemu.torch.nz_tags import tag_as_nz


def find_function(name: str) -> str:
    """Return the key of `FUNCTIONS` for a name such as torch_npu.npu_swiglu or torch.ops.npu.npu_swiglu."""
    name = name.strip().replace("torch.ops.npu.", "torch_npu.").removeprefix("torch.ops.")
    if name not in FUNCTIONS:
        raise unknown("function", name, FUNCTIONS)
    return name


def parameters_of(function: str) -> dict[str, Parameter]:
    """Return a function's parameters, in order. Those that aren't tensors are of the kind DTYPE or INT."""
    parameters = {}
    for name, parameter in inspect.signature(FUNCTIONS[function]).parameters.items():
        text, required = str(parameter.annotation), parameter.default is parameter.empty
        kind = Kind.DTYPE if "torch.dtype" in text else Kind.INT if "Tensor" not in text else Kind.INPUT
        parameters[name] = Parameter(name, Kind.INPUT_LIST if "Tensor]" in text else kind, required=required)
    return parameters


def zeros(like: CaseTensor, nz_block: int = 0) -> torch.Tensor:
    """Return a tensor as torch_npu holds it: in bytes if torch lacks its dtype. `nz_block` counts bytes."""
    shape, strides, offset = list(like.shape), list(like.desc.strides), like.offset
    if like.bits == 4:
        packed = len(shape) - (2 if like.is_transposed else 1)
        if not shape or shape[packed] % 2:
            raise InputError(f"{like} doesn't fill whole bytes")
        shape[packed], offset = shape[packed] // 2, offset // 2
        strides = [1 if axis == packed else stride // 2 for axis, stride in enumerate(strides)]
    if min(strides, default=0) < 0:
        raise InputError(f"torch has no negative strides, got {strides}")
    if like.nbytes > np.iinfo(np.intp).max:
        raise MemoryError(f"{like} would take {like.nbytes} bytes")
    dtype = torch.uint8 if label_of(like.dtype) else getattr(torch, dtype_name(like.dtype))
    memory = np.zeros(like.nbytes, np.uint8)  # unlike torch's, these take no room until they are written
    tensor = (torch.from_numpy(memory).view(dtype) if like.nbytes else torch.empty(0, dtype=dtype)).as_strided(
        shape, strides, offset
    )
    if nz_block and like.desc.ndim > 1:
        tag_as_nz(tensor.mT if like.is_transposed else tensor, NZ, nz_block)
    return tensor


def label_of(dtype: DType) -> int | None:
    """Return the number that says what bytes hold, for a dtype that torch lacks."""
    return ACL_BASE + dtype if ELEMENTS[dtype].bits == 4 or dtype is HIF8 else None


def leaves(value: Any) -> Iterator[Any]:
    """Yield the items of nested lists and tuples."""
    if type(value) in (list, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def _memory(tensor: torch.Tensor) -> Bytes:
    """Return the bytes of a tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


def _own_form(tensor: torch.Tensor) -> CaseTensor:
    dtype = find_dtype("uint8" if tensor.dtype is torch.float4_e2m1fn_x2 else str(tensor.dtype))
    data = _memory(tensor)
    return CaseTensor(dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), data=data)


def codes_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's bit patterns, on its own memory."""
    size, memory = tensor.element_size(), _memory(tensor)
    strides = [size * stride for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), f"u{size}", memory, size * int(tensor.storage_offset()), strides)


def copy_bytes(source: CaseTensor, target: torch.Tensor) -> torch.Tensor:
    """Put the buffer of an ND tensor into the storage of one that is laid out alike."""
    assert source.data is not None
    _memory(target)[: source.nbytes] = source.data[: source.nbytes]
    return target


class TorchCall:
    """A checked call. Tensors go by the function's names, and may be filled after the check."""

    def __init__(self, function: str, arguments: Mapping[str, Any], fill: Callable[[], None] = lambda: None) -> None:
        """`fill` gives the tensors their data. It is put off until the call is known to be legal, if that can be."""
        self.function, self.arguments = function, dict(arguments)
        self.tensors: dict[str, torch.Tensor] = {}
        for name, value in arguments.items():
            members = [item for item in leaves(value) if isinstance(item, torch.Tensor)]
            self.tensors |= dict(zip(member_names(name, len(members)), members, strict=True))
        is_aclnn = get_origin(inspect.signature(FUNCTIONS[function]).return_annotation) is Translation
        for step in (self._translate, fill) if is_aclnn else (fill, self._translate):
            step()

    def _evaluate(self, arguments: Mapping[str, Any]) -> Any:
        return inspect.unwrap(FUNCTIONS[self.function])(**arguments)

    def _translate(self) -> None:
        """Check the call. `returned` has each tensor that the function returns, with the name of its output."""
        with warnings.catch_warnings(record=True) as self.warnings:
            warnings.simplefilter("always")
            translation = self._evaluate(self.arguments)
            if not isinstance(translation, Translation):
                translation = self._as_own_operator(translation)
            results = translation.operator.plan(translation.arguments, allocate=True).results
        self.operator, self.spellings, self.given = (
            translation.operator,
            translation.spellings or {},
            translation.arguments,
        )
        names = {parameter.key: name for name, parameter in self.operator.outputs.items()}
        self.outputs = {names[key]: CaseTensor(result.dtype, result.shape) for key, result in results.items()}
        made = [new_output(result, False)[0] for result in results.values()]
        owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in zip(self.outputs, made, strict=True)}
        returned = [item for item in leaves(translation.finish(*made)) if isinstance(item, torch.Tensor)]
        self.returned = [(owners.get(tensor.untyped_storage().data_ptr()), tensor) for tensor in returned]
        self.inputs: dict[str, Tensor] = {}
        for name, parameter in self.operator.inputs.items():
            members = [item for item in leaves(self.given.get(name)) if item is not None]
            if parameter.required or any(member.size for member in members):
                self.inputs |= dict(zip(member_names(name, len(members)), members, strict=True))

    def _as_own_operator(self, result: Any) -> Translation[Any]:
        """Declare an operator that runs a function which is not one aclnn call, on this call's other arguments."""
        returned = [_own_form(item) for item in leaves(result) if isinstance(item, torch.Tensor)]
        if not returned:
            raise InputError(f"{self.function} returns no tensor, so it makes no case")
        names = ["out"] if len(returned) == 1 else [f"out{number}" for number in range(len(returned))]
        results = {name: Result(tensor.dtype, tensor.shape) for name, tensor in zip(names, returned, strict=True)}

        def jobs(run: Run) -> list[Job]:
            arguments = dict(self.arguments)
            for name, tensor in run.inputs.items():
                codes = run.array(name).view(code_type(tensor.dtype))
                if not np.array_equal(codes, codes_of(arguments[name])):  # else keep it, with its format
                    arguments[name] = to_torch(Stored(codes, tensor.dtype))
            values = [item for item in leaves(self._evaluate(arguments)) if isinstance(item, torch.Tensor)]
            for out, value in zip(run.outputs.values(), values, strict=True):
                out.view(f"u{out.itemsize}")[...] = codes_of(value)
            return []

        inputs = {name: _own_form(tensor).tensor() for name, tensor in self.tensors.items()}
        parameters = (
            *(tensor_in(name, None) for name in inputs),
            *(tensor_out(name, TensorRole.VALUES) for name in names),
        )
        return Translation(
            Operator(self.function, "", parameters, lambda call: Schedule(jobs), lambda call: results), inputs
        )

    def input_of(self, name: str) -> str | None:
        """Return the operator's input that is this tensor's own memory. A scale that is packed on the way has none."""
        memory = _memory(self.tensors[name])
        return next((key for key, tensor in self.inputs.items() if np.may_share_memory(tensor.data, memory)), None)

    def torch_name(self, name: str) -> str:
        """Return the function's name for a tensor that goes by the function's or the operator's."""
        if name in self.tensors or name in parameters_of(self.function):
            return name
        return next((own for own in self.tensors if self.input_of(own) == name), self.spellings.get(name, name))

    def slot(self, name: str) -> tuple[InputSlot, CaseTensor]:
        """Return how the operator reads a tensor, and its descriptor."""
        if name not in self.tensors or (key := self.input_of(name)) is None:
            return InputSlot(name), _own_form(self.tensors[name])
        inputs = {other: _descriptor(tensor) for other, tensor in self.inputs.items()}
        return InputSlot.of(self.operator, key, left_dtype(self.operator, inputs), {})._replace(name=name), inputs[key]

    def read(self, name: str, spec: InputSpec) -> None:
        """Fill a tensor from a file that the caller supplies."""
        slot, like = self.slot(name)
        own = InputSpec(dtype=like.dtype, shape=like.shape, transposed=like.is_transposed, format=like.format)
        self.fill(name, slot.open(own.updated(spec), spec)[1]())

    def fill(self, name: str, tensor: CaseTensor) -> None:
        """Give a tensor the elements of one that is described as `slot` says."""
        key = self.input_of(name)
        desc = (self.inputs[key] if key else _own_form(self.tensors[name]).tensor()).desc
        plain = CaseTensor(desc.dtype, desc.shape, desc.strides, desc.offset)
        copy_bytes(plain.with_array(tensor.array()), self.tensors[name])

    def case(self, soc: str, options: Mapping[str, Any], *, filled: bool = True, **origin: Any) -> Case:
        """Return the call as it now stands. `origin` are further fields of Case."""
        if filled:
            self._translate()
        inputs = {name: _descriptor(tensor) for name, tensor in self.inputs.items()}
        if filled:
            inputs = {name: tensor.with_array(self.inputs[name].array(name)) for name, tensor in inputs.items()}
        floats = {name: self.tensors.get(self.spellings.get(name, name)) for name in inputs}
        unpacked = {
            name: _own_form(scale)
            for name, scale in floats.items()
            if scale is not None and scale.dtype is torch.float32 and inputs[name].dtype in (INT64, UINT64)
        }
        attributes = {name: value for name, value in self.given.items() if name in self.operator.attributes}
        declared = None if OPERATORS.get(self.operator.name) is self.operator else self.operator
        return Case(
            self.operator.name,
            soc,
            inputs,
            self.outputs,
            attributes,
            options,
            unpacked=unpacked,
            declared=declared,
            **origin,
        )


def _descriptor(tensor: Tensor) -> CaseTensor:
    """Describe a tensor as the device has it: dense or a transposed view, and in NZ order if it is tagged so."""
    transposed = CaseTensor(tensor.dtype, tensor.shape, tensor.strides).is_transposed
    c0 = tensor.storage_shape[-1] if tensor.desc.is_nz else 0
    return CaseTensor.empty(tensor.dtype, tensor.shape, transposed=transposed, c0=c0)


def keyword_values(function: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return arguments that came as text, with each dtype's name turned into what the function takes."""
    parameters, values = parameters_of(function), dict(given)
    for name, value in given.items():
        if name not in parameters:
            raise unknown("argument", name, parameters)
        if parameters[name].kind is Kind.DTYPE and isinstance(value, str):
            bare = value.rpartition(".")[2]
            known = getattr(torch, bare, None)
            values[name] = known if isinstance(known, torch.dtype) else ACL_BASE + dumped_dtype(bare)
    return values


def dumped_dtype(name: str) -> DType:
    """Return the dtype of a name such as torch.int8 or torch_npu.float4_e1m2fn_x2."""
    bare = name.rpartition(".")[2]
    return find_dtype(bare[7:11] if bare.startswith("float4_") else bare)
