"""Turning specs into an operator's arguments, by the roles that its parameters have."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels, chips, layouts
from quantemu.cases import reading
from quantemu.cases.attributes import checked_attributes, parameter_of
from quantemu.cases.case import input_arguments
from quantemu.cases.elements import exact_codes, stored_name
from quantemu.cases.labels import informed
from quantemu.cases.specs import STORAGE, InputSpec, OutputSpec, ViewSpec
from quantemu.cases.tensors import ND, NZ, CaseTensor, last_matrix_axis, transposed_strides
from quantemu.errors import AclnnError
from quantemu.formats import BF16, ELEMENTS, FP16, FP32, INT8, INT32, INT64, UINT8, UINT64, DType
from quantemu.io.arrays import Stored, is_raw, read_array, require_file
from quantemu.io.dtypes import code_type, dtype_name, is_integer
from quantemu.io.errors import InputError, about, unknown
from quantemu.ops.operator import Operator, TensorRole

_CHECKPOINT_KEY = re.compile(r"(^|\.)weight(_scale\w*)?$")
# Integers that are all below this are hardly a dtype's bits: it would hold only numbers that are next to 0.
_PLAIN_INTEGERS = {FP16: 1 << 10, BF16: 1 << 10, FP32: 1 << 23, INT64: 1 << 23, UINT64: 1 << 23}


def describe(spec: ViewSpec, always_nz: bool = False, weight_c0: int = 0) -> CaseTensor:
    """Return the descriptor of a spec that has a dtype and a shape. A matmul reads an NZ weight with its own C0."""
    assert spec.dtype is not None
    assert spec.shape is not None
    strides = transposed_strides(spec.shape, spec.dtype) if spec.transposed else spec.strides
    if strides is not None and len(strides) != len(spec.shape):
        raise InputError(f"strides must have one entry for each axis of {list(spec.shape)}, got {list(strides)}")
    label = spec.format if spec.format is not None else NZ if always_nz else ND
    tensor = CaseTensor(spec.dtype, spec.shape, strides, spec.offset or 0, label, spec.storage_shape)
    if not (always_nz or tensor.is_nz):
        return tensor
    if len(tensor.shape) < 2:
        raise InputError(f"an NZ tensor needs two axes, got the shape {list(tensor.shape)}")
    c0 = weight_c0 or layouts.nz_block_width(spec.dtype)
    if spec.storage_shape and not weight_c0:
        c0 = spec.storage_shape[-1]
        if not c0 or layouts.nz_shape(tensor.stored_shape, c0) != spec.storage_shape:
            return tensor
    return replace(tensor, c0=c0, storage_shape=spec.storage_shape or layouts.nz_shape(tensor.stored_shape, c0))


def _from_values(spec: InputSpec, default: DType | None) -> Stored:
    """Encode the numbers of a spec. Decimals go to the nearest 16-bit or 32-bit float; all else must be exact."""
    dtype = default if spec.dtype is None else spec.dtype
    if dtype is None:
        raise InputError("values need a dtype")
    numbers = np.array(spec.values, object, ndmin=1)
    if not all(type(number) in (int, float) for number in numbers.reshape(-1)):
        raise InputError(f"values must be numbers, in lists of equal lengths, got {spec.values!r:.60}")
    if dtype in (INT64, UINT64) and not all(type(number) is int for number in numbers.reshape(-1)):
        raise InputError(f"{dtype_name(dtype)} values must be integers, got {spec.values!r:.60}")
    try:
        numbers = numbers.astype(dtype_name(dtype) if dtype in (INT64, UINT64) else np.float64)
    except OverflowError:
        raise InputError(f"a value is outside the range of {dtype_name(dtype)}") from None
    if dtype in (FP16, BF16, FP32):
        with _kernels.ieee_mode(), np.errstate(over="ignore"):
            nearest = numbers.astype(ELEMENTS[dtype].array_type).astype(np.float64)
        numbers = np.where(np.isfinite(nearest), nearest, numbers)
    codes = exact_codes(numbers, dtype).view(code_type(dtype))
    if spec.shape is not None and codes.size == 1:
        if prod(spec.shape) > np.iinfo(np.intp).max // codes.itemsize:
            raise InputError(f"the shape {list(spec.shape)} is too large")
        codes = np.broadcast_to(codes.reshape(()), spec.shape)
    return Stored(codes, dtype)


def _completed(spec: InputSpec, stored: Stored) -> InputSpec:
    """Take the dtype and shape that a spec leaves out from its file."""
    dtype = spec.dtype if spec.dtype is not None else stored.pairs_of or stored.dtype
    if dtype is None and stored.codes.itemsize == 2:
        dtype = BF16  # the only type that np.save writes so
    if dtype is None:
        raise InputError(f"the file holds {stored_name(stored)}, as np.save writes ml_dtypes arrays; give the dtype")
    if spec.shape is not None:
        return spec.but(dtype=dtype)
    shape = stored.codes.shape
    if ELEMENTS[dtype].bits == 4 and stored.dtype in (INT8, UINT8, INT32) and shape:
        packed = True if stored.pairs_of else spec.packed
        if packed is None and not (stored.dtype is INT8 and is_integer(dtype)):
            raise InputError(f"{stored_name(stored)} may be packed or not: give the shape, or packed=true or false")
        shape = (*shape[:-1], shape[-1] * 2 * stored.codes.itemsize) if packed else shape
    if spec.swap_axes and len(shape) > 1:
        shape = layouts.swapped(shape, last_matrix_axis(dtype, len(shape)))
    return spec.but(dtype=dtype, shape=shape)


def _refuse_plain_integers(codes: NDArray[Any], dtype: DType) -> None:
    numbers = codes.view(f"i{codes.itemsize}")
    largest = max(int(numbers.max(initial=0)), -int(numbers.min(initial=0)))
    if 0 < largest < _PLAIN_INTEGERS.get(dtype, 0):
        rule, remedy = f"an integer file holds the bits of {dtype_name(dtype)} values", "save them as floats"
        if is_integer(dtype):
            rule = "a 64-bit scale is a word that holds a float32's bits"
            remedy = "give float32 scales, or pack them with quantemu.trans_quant_param"
        raise InputError(
            f"{rule}, but these are plain integers up to {largest}; {remedy}. If they are bits, say layout=device"
        )


def _refuse_unknown_order(tensor: CaseTensor, spec: InputSpec, supplied: InputSpec | None) -> None:
    """Refuse bare elements in place of an NZ tensor that has no padding, since ND ones are just as many."""
    unsaid = supplied is not None and supplied.format is None and spec.layout is None and not spec.swap_axes
    if unsaid and 0 < tensor.c0 < tensor.stored_shape[-1] and prod(tensor.buffer_shape) == prod(tensor.shape):
        raise InputError(
            f"its size doesn't show whether it is in the order of {tensor}: say layout=device for NZ blocks, "
            "layout=logical for rows, or swap_axes=true for columns"
        )


def left_dtype(operator: Operator, inputs: Mapping[str, CaseTensor | InputSpec]) -> DType | None:
    """Return the dtype of a matmul's activations."""
    roles = ((parameter_of(operator, name).role, tensor) for name, tensor in inputs.items())
    return next((tensor.dtype for role, tensor in roles if role is TensorRole.ACTIVATIONS), None)


class InputSlot(NamedTuple):
    """How an operator reads one input."""

    name: str
    role: TensorRole | None = None
    nz_only: bool = False
    left: DType | None = None  # the dtype of the activations
    n_first: bool = False  # the weight is [N, K], as a checkpoint's is

    @classmethod
    def of(cls, operator: Operator, name: str, left: DType | None, attributes: Mapping[str, Any]) -> "InputSlot":
        role = parameter_of(operator, name).role
        n_first = any(attributes.get(p.transposed_by) for p in operator.inputs.values())
        return cls(name, role, operator.takes_nz_only and role is TensorRole.WEIGHT, left, n_first)

    def carried(self, dtype: DType) -> DType | None:
        """Return the 4-bit dtype that a matrix of 32-bit elements holds."""
        is_matrix = self.role in (TensorRole.ACTIVATIONS, TensorRole.WEIGHT)
        return layouts.CARRIES.get(dtype) if is_matrix else None

    def describe(self, spec: ViewSpec) -> CaseTensor:
        assert spec.dtype is not None
        is_weight = self.role is TensorRole.WEIGHT
        return describe(spec, self.nz_only, layouts.nz_block_width(spec.dtype, self.left) if is_weight else 0)

    def open(self, spec: InputSpec, supplied: InputSpec | None = None) -> tuple[CaseTensor, Callable[[], CaseTensor]]:
        """Return the input's descriptor, and a function that fills it.

        `supplied` is the part of the spec that the caller gave in place of the case's own.
        """
        if spec.file is None and spec.values is None:
            if spec.dtype is None or spec.shape is None or 0 not in spec.shape:
                raise InputError("it needs a file or values")
            tensor = self.describe(spec)
            return tensor, partial(replace, tensor, data=np.zeros(0, np.uint8))
        subject = spec.file or "values"
        with about(subject):
            stored = None
            if spec.file is None:
                stored = _from_values(spec, INT64 if self.role is TensorRole.GROUP_LIST else None)
            elif not is_raw(spec.file):
                stored = read_array(spec.file, spec.key, self.name)
            else:
                require_file(spec.file)
                if spec.dtype is None or spec.shape is None:
                    raise InputError("a raw file has no header, so it needs a dtype and a shape")
            tensor = self.describe(spec if stored is None else _completed(spec, stored))
            if supplied and supplied.dtype is None:
                spec = informed(spec, tensor)
        fill = self._fill_raw if stored is None else partial(self._fill, stored)
        return tensor, about(subject)(partial(fill, tensor, spec, supplied))

    def _holds_words(self, tensor: CaseTensor) -> bool:
        return tensor.dtype in (INT64, UINT64) and self.role in (TensorRole.WEIGHT_SCALE, TensorRole.SCALE)

    def _fill_raw(self, tensor: CaseTensor, spec: InputSpec, supplied: InputSpec | None) -> CaseTensor:
        filled = reading.read_raw(spec, tensor, self.carried(tensor.dtype))
        _refuse_unknown_order(tensor, spec, supplied)
        if self._holds_words(tensor) and spec.layout not in ("device", STORAGE):
            _refuse_plain_integers(filled.codes(), tensor.dtype)
        return filled

    def _fill(self, stored: Stored, tensor: CaseTensor, spec: InputSpec, supplied: InputSpec | None) -> CaseTensor:
        is_float8 = tensor.bits == 8 and not is_integer(tensor.dtype)
        if supplied and supplied.dtype is None and stored.dtype is INT8 and is_float8:
            wanted = dtype_name(tensor.dtype)
            raise InputError(f"{wanted} is needed, but the file holds int8; if those are its bits, say dtype={wanted}")
        carried = self.carried(tensor.dtype) if tensor.shape and spec.file else None
        as_bits = not (is_integer(tensor.dtype) or carried) and stored.codes.dtype == code_type(tensor.dtype)
        is_given = stored.dtype is not None and is_integer(stored.dtype) and spec.layout not in ("device", STORAGE)
        if is_given and (as_bits or self._holds_words(tensor)):
            _refuse_plain_integers(stored.codes, tensor.dtype)
        if stored.codes.ndim == 1:
            _refuse_unknown_order(tensor, spec, supplied)
        of_weight = spec.file is not None and self.role in (TensorRole.WEIGHT, TensorRole.WEIGHT_SCALE)
        if of_weight and spec.swap_axes is None and spec.layout is None:
            from_checkpoint = stored.key != self.name and _CHECKPOINT_KEY.search(stored.key)
            # A supplied one is doubtful because an oblong one would be turned to fit.
            doubtful = not self.n_first if from_checkpoint else supplied is not None
            packed_square = stored.codes.shape != tensor.shape and len(set(stored.codes.shape[-2:])) == 1
            if (doubtful or packed_square) and reading.fits_both_ways(stored, tensor, spec.packed, carried):
                for_checkpoint, for_other = ("false", "true") if self.n_first else ("true", "false")
                raise InputError(
                    "it is square, so its shape doesn't show the order of its axes: "
                    f"say swap_axes={for_checkpoint} for a checkpoint's [N, K], or swap_axes={for_other} for [K, N]"
                )
        return reading.fit(stored, tensor, spec, carried, either_way=of_weight and supplied is not None)


def describe_outputs(
    operator: Operator,
    soc: str,
    inputs: Mapping[str, CaseTensor],
    attributes: Mapping[str, Any],
    specs: Mapping[str, OutputSpec],
) -> dict[str, CaseTensor]:
    """Describe the outputs, with the operator's own dtypes and shapes where the specs leave them out."""
    for name in specs.keys() - operator.outputs:
        raise unknown("output", name, operator.outputs)
    specs = {name: specs.get(name, OutputSpec()) for name, p in operator.outputs.items() if p.required or name in specs}
    arguments = input_arguments(operator, inputs) | checked_attributes(operator, attributes)
    arguments |= {name: DType.ACL_DT_UNDEFINED if spec.dtype is None else spec.dtype for name, spec in specs.items()}
    results, reason = {}, ""
    if any(spec.dtype is None or spec.shape is None for spec in specs.values()):
        with chips.soc(soc):
            chips.current_target(operator.only_chip)
            try:
                results = dict(operator.infer(arguments))
            except AclnnError as error:
                reason = f" ({error.message})"
    outputs = {}
    for name, spec in specs.items():
        dtype, shape, *_ = results.get(operator.outputs[name].key, (DType.ACL_DT_UNDEFINED, (-1,)))
        if (
            spec.dtype is not None
            and dtype in ELEMENTS
            and (ELEMENTS[dtype].bits, ELEMENTS[spec.dtype].bits) == (4, 32)
        ):
            shape = (*shape[:-1], shape[-1] // layouts.CARRIED)
        spec = spec.model_copy(update={"dtype": dtype, "shape": shape} | spec.given())
        with about(name):
            if spec.dtype not in ELEMENTS:
                raise InputError(f'it needs a dtype, as in {name} = {{ dtype = "..." }}{reason}')
            if min(spec.shape or (0,)) < 0:
                given = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in inputs.items())
                raise InputError(f"no shape follows from the attributes and {given}{reason}")
            outputs[name] = describe(spec)
    return outputs
