"""How an operator is declared. Every interface and tool learns of it from this one record."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

from quantemu.chips import Chip, Target, current_target
from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, UINT8, DType
from quantemu.ops.checks import check_dtype, check_shape, check_unblocked
from quantemu.ops.examples import Request
from quantemu.ops.plan import Checked, Plan, Result, Schedule, warn
from quantemu.tensor import (
    Tensor,
    TensorDesc,
    as_bool,
    as_dtype,
    as_float,
    as_int,
    as_ints,
    as_str,
    as_tensor,
    as_tensor_list,
    relabelled,
    required,
)


class Kind(Enum):
    """A parameter's type, as messages put it."""

    INPUT = "an input"
    INPUT_LIST = "an input list"
    OUTPUT = "an output"
    OUTPUT_LIST = "an output list"  # of one tensor, which check and jobs see without the list
    BOOL = "true or false"
    INT = "an integer"
    FLOAT = "a number"
    TEXT = "a string"
    INTS = "a list of integers"
    DTYPE = "a dtype"
    GROUP_SIZE = "an integer, or [m, n, k] with each from 0 to 65535"


class TensorRole(Enum):
    """What a tensor is for, so that no tool has to guess from its name."""

    VALUES = "what an elementwise operator reads, or any operator's main result"
    ACTIVATIONS = "a matmul's left matrix"
    WEIGHT = "a matmul's right matrix, which a checkpoint holds with its axes swapped"
    TOKEN_SCALE = "the scale of the activations"
    WEIGHT_SCALE = "the scale of the weight"
    SCALE = "the scale of the result"
    OFFSET = "a zero point"
    BIAS = "added to each column"
    SMOOTHING = "multiplies the values before they are quantized"
    GROUP_LIST = "shares the rows among experts"


@dataclass(frozen=True)
class Parameter:
    name: str  # in C
    kind: Kind
    default: Any = None  # of an attribute that is left out; a dtype then follows the first output
    role: TensorRole | None = None
    required: bool = False  # tensors only
    ignored: bool = False  # an attribute that the chip never looks at, so that any value passes
    alias_of: str = ""  # where an older version has another name for it
    transposed_by: str = ""  # of a weight: the attribute that says it is [N, K]
    list_type: int | str = 0  # of a group list: 0 for ends, 1 for counts, 2 for pairs, or the attribute that says
    c_type: str = ""  # in CANN's header, if not the usual one of its kind: int64_t, double, const char* and so on

    @cached_property
    def key(self) -> str:
        """The name by which the operator's check and jobs know it."""
        return self.alias_of or self.name


def tensor_in(
    name: str, role: TensorRole | None, *, required: bool = False, is_list: bool = False, **more: Any
) -> Parameter:
    return Parameter(name, Kind.INPUT_LIST if is_list else Kind.INPUT, role=role, required=required, **more)


def tensor_out(name: str, role: TensorRole | None, *, required: bool = True, is_list: bool = False) -> Parameter:
    return Parameter(name, Kind.OUTPUT_LIST if is_list else Kind.OUTPUT, role=role, required=required)


@dataclass(frozen=True, eq=False)
class Mode:
    """One way of using an operator. A subclass adds the data that the operator's check needs."""

    name: str  # short, and the same between releases
    title: str
    chips: tuple[Chip, ...] = tuple(Chip)
    choices: tuple[str, ...] = ()  # the fields of a Request that its example reads
    version: str = ""  # of its example, if not the first that has the arguments


class Call(dict[str, Any]):
    """All that phase 1 may look at, by key: attributes, descriptors, tuples of them for lists, and None for nulls.

    An output that is to be allocated is a DType, which is ACL_DT_UNDEFINED if the caller has named none.
    """

    def __init__(self, operator: "Operator", target: Target, values: Mapping[str, Any]) -> None:
        super().__init__({p.key: p.default for p in operator.family.parameters} | dict(values))
        self.operator, self.target, self.chip = operator, target, target.chip
        self.warnings: list[str] = []  # issued each time that the call is planned
        self.layouts: dict[str, Any] = {}
        for parameter in operator.family.parameters:
            if parameter.kind is Kind.DTYPE and self[parameter.key] is None:
                self[parameter.key] = self.dtype(next(iter(operator.outputs.values())).key)

    def called(self, key: str) -> str:
        """Return an argument's name for messages, with the one that this version gives it."""
        return next((f"{key} ({p.name})" for p in self.operator.parameters if p.alias_of == key), key)

    def dtype(self, key: str, default: DType = DType.ACL_DT_UNDEFINED) -> DType:
        """Return an output's dtype, be it given or only asked for."""
        dtype: DType | None = getattr(self[key], "dtype", self[key])
        return default if dtype is None or dtype is DType.ACL_DT_UNDEFINED else dtype

    def members(self, key: str) -> tuple[Any, ...]:
        """Return an argument's descriptors, be it a list or one tensor."""
        return self[key] if isinstance(self[key], tuple) else (self[key],)

    def read_as(self, key: str, layout: TensorDesc | tuple[TensorDesc, ...] | None) -> None:
        """Say where a checked tensor's elements lie, if not where its descriptor says. None means it is never read.

        An output that is named here isn't compared with the operator's `results`.
        """
        self.layouts[key] = layout


def _as_float(value: Any, name: str) -> tuple[float, str]:
    number = as_float(value, name)
    return number, number.hex()  # -0 equals 0, but must not share its cache entry


def _as_optional_ints(value: Any, name: str) -> tuple[int, ...] | None:
    return None if value is None else as_ints(value, name)


_ATTRIBUTES: dict[Kind, Callable[[Any, str], Any]] = {
    Kind.BOOL: as_bool,
    Kind.INT: as_int,
    Kind.FLOAT: _as_float,
    Kind.TEXT: as_str,
    Kind.INTS: _as_optional_ints,
    Kind.DTYPE: as_dtype,
    Kind.GROUP_SIZE: as_int,
}
_INPUT, _INPUT_LIST, _OUTPUT, _OUTPUT_LIST = Kind.INPUT, Kind.INPUT_LIST, Kind.OUTPUT, Kind.OUTPUT_LIST
_MOST_CACHED = 4096
_cache: dict[tuple[Any, ...], Checked] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """One aclnn operator. `precheck`, `check` and `results` are pure, so a repeated call skips them."""

    name: str
    summary: str
    parameters: tuple[Parameter, ...]  # of phase 1, in order
    check: Callable[[Call], Schedule]  # raises AclnnError to refuse. The required tensors are there
    results: Callable[[Call], Mapping[str, Result]]  # the outputs that a legal call writes, by key and in order
    chips: tuple[Chip, ...] = tuple(Chip)
    modes: tuple[Mode, ...] = ()
    example: Callable[[Request], Mapping[str, Any]] | None = None  # a legal call by key: Samples, attributes, DTypes
    takes_nz_only: bool = False  # the weight is FRACTAL_NZ
    precheck: Callable[[Call], None] | None = None  # what the chip checks before it looks for null tensors
    const_outputs: bool = False  # CANN's header declares the outputs const, as it does the inputs
    version_of: "Operator | None" = None

    def __repr__(self) -> str:
        return f"<Operator {self.name}>"

    def version(self, name: str, summary: str, *, without: Collection[str] = (), **changes: Any) -> "Operator":
        """Return another version of the operator. The parameters that it is `without` take their defaults."""
        parameters = tuple(p for p in changes.pop("parameters", self.parameters) if p.name not in without)
        return replace(self, name=name, summary=summary, parameters=parameters, version_of=self.family, **changes)

    @property
    def family(self) -> "Operator":
        """The version that has every parameter."""
        return self.version_of or self

    @cached_property
    def by_name(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters}

    @cached_property
    def inputs(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind in (_INPUT, _INPUT_LIST)}

    @cached_property
    def outputs(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind in (_OUTPUT, _OUTPUT_LIST)}

    @cached_property
    def attributes(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind in _ATTRIBUTES}

    @cached_property
    def only_chip(self) -> Chip | None:
        return self.chips[0] if len(self.chips) == 1 else None

    @cached_property
    def _readers(self) -> dict[str, tuple[Kind, str, Callable[[Any, str], Any] | None]]:
        return {p.name: (p.kind, p.key, None if p.ignored else _ATTRIBUTES.get(p.kind)) for p in self.parameters}

    def plan(self, arguments: Mapping[str, Any], allocate: bool = False) -> Plan:
        """Run phase 1 on arguments by C name, and issue its warnings. Those left out take their defaults.

        With `allocate`, an output may be left out or be just a DType; `Plan.compute` then makes it.
        """
        target = current_target(self.only_chip)
        tensors, seen = self._read(arguments, allocate)
        signature = (self, target, allocate, *seen, *seen.values())
        if (checked := _cache.get(signature)) is None:
            checked = self._checked(self._call(target, seen, allocate))
            if len(_cache) >= _MOST_CACHED:
                _cache.clear()
            _cache[signature] = checked
        for message in checked.warnings:
            warn(message)
        return Plan(checked, tensors)

    def infer(self, arguments: Mapping[str, Any]) -> Mapping[str, Result]:
        """Return the outputs' dtypes and shapes. The call is checked only if they don't follow from its arguments."""
        call = self._call(current_target(self.only_chip), self._read(arguments, True)[1], True)
        try:
            return self.results(call)
        except (ValueError, LookupError, ArithmeticError, AttributeError, TypeError):  # the checks say what is wrong
            return self.plan(arguments, allocate=True).results

    def _read(self, arguments: Mapping[str, Any], allocate: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the tensors, and what phase 1 sees of each argument."""
        tensors: dict[str, Any] = {}
        seen: dict[str, Any] = {}
        readers = self._readers
        for name, value in arguments.items():
            kind, key, convert = readers[name]
            if type(value) is DType and allocate and (kind is _OUTPUT or kind is _OUTPUT_LIST):
                seen[key] = value
            elif kind is _INPUT or kind is _OUTPUT:
                if value is not None:
                    tensors[key] = tensor = value if type(value) is Tensor else as_tensor(value, name)
                    seen[key] = tensor.desc  # type: ignore[union-attr]
            elif kind is _INPUT_LIST or kind is _OUTPUT_LIST:
                if (members := as_tensor_list(value, name)) is not None:
                    tensors[key], seen[key] = members, tuple([member and member.desc for member in members])
                    if kind is _OUTPUT_LIST and len(members) == 1:
                        tensors[key], seen[key] = members[0], seen[key][0]
            elif convert:
                try:
                    seen[key] = convert(value, name)
                except AclnnError:
                    for tensor_name, other in self.by_name.items():  # a null goes before a bad value
                        if other.required and tensor_name in arguments:
                            required(arguments[tensor_name], tensor_name)
                    raise
        return tensors, seen

    def _call(self, target: Target, seen: dict[str, Any], allocate: bool) -> Call:
        values = {p.key: DType.ACL_DT_UNDEFINED for p in self.outputs.values() if allocate and p.required} | seen
        floats = {p.key: seen[p.key][0] for p in self.parameters if p.kind is Kind.FLOAT and p.key in seen}
        return Call(self, target, values | floats)

    def _checked(self, call: Call) -> Checked:
        if self.precheck:
            self.precheck(call)
        for parameter in self.parameters:
            if parameter.required:
                given = required(call[parameter.key], name := call.called(parameter.key))
                for at, member in enumerate(given if isinstance(given, tuple) else ()):
                    required(member, f"{name}[{at}]")
        for parameter in self.parameters if self.takes_nz_only else ():
            if parameter.role is TensorRole.WEIGHT and any(
                w.is_array and not w.is_nz for w in call.members(parameter.key)
            ):
                raise AclnnError(
                    f"{parameter.name} must be FRACTAL_NZ, got a bare array; convert it with quantemu.to_nz"
                )
        schedule = self.check(call)
        results = dict(self.results(call))
        for key, result in results.items():
            if (layout := call.layouts.get(key)) is not None:
                results[key] = result._replace(dtype=layout.dtype, shape=layout.shape)
            elif key not in call.layouts and not isinstance(call[key], DType | None):
                call.read_as(key, _checked_output(call[key], key, result))
        inputs = {p.key: call.layouts.get(p.key, call[p.key]) for p in self.inputs.values() if call[p.key] is not None}
        outputs = {key: layout for key in results if (layout := call.layouts.get(key)) is not None}
        return Checked(schedule, inputs, outputs, results, tuple(call.warnings))


def _checked_output(given: TensorDesc | tuple[Any, ...], name: str, result: Result) -> TensorDesc:
    if isinstance(given, tuple):
        raise AclnnError(f"{name} must be a list of one tensor, got {len(given)} tensors")
    if given.dtype is UINT8 and given.is_array and ELEMENTS[result.dtype].array_type is given.array_type.type:
        given = relabelled(given, result.dtype)  # bare codes stand for a dtype that ml_dtypes lacks
    check_dtype(given, name, (result.dtype,))
    check_shape(given, name, result.shape)
    check_unblocked(given, name)
    return given
