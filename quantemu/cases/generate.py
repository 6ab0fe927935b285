"""Made-up data: a legal case in each mode, and uniform numbers for the tensors of a csv row that has none."""

import platform
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quantemu
from quantemu import _kernels, chips
from quantemu.cases.arguments import InputSlot, describe_outputs
from quantemu.cases.attributes import checked_attributes, chosen_soc, find_operator, is_int, member_names, parameter_of
from quantemu.cases.case import Case
from quantemu.cases.specs import OutputSpec
from quantemu.cases.tensors import CaseTensor, pack
from quantemu.formats import E8M0, ELEMENTS, INT64, UINT64, DType, code_values
from quantemu.io.dtypes import find_dtype, is_integer
from quantemu.io.errors import InputError, about, unknown
from quantemu.jobs import Bytes
from quantemu.ops.examples import PIECE, Request, Sample, group_list, names_of, nearest
from quantemu.ops.operator import Mode, Operator, TensorRole, tensor_in
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.registry import OPERATORS
from quantemu.ops.scale_words import build_scale_words

_LARGEST = float(np.finfo(np.float32).max)
_MOST = {"experts": 4096, "batch axes": 14}
_FAMILIES = {mode: o.family for o in OPERATORS.values() for mode in o.family.modes if o.family.example}
MODES = {mode.name: mode for mode in _FAMILIES}


def _versions(mode: Mode, asked: str | None) -> list[Operator]:
    """Return the versions that may take an example, the preferred one first."""
    versions = [operator for operator in OPERATORS.values() if operator.family is _FAMILIES[mode]]
    if asked is None:
        return sorted(versions, key=lambda version: version.name != mode.version)
    if find_operator(asked) not in versions:
        raise InputError(f"operator must be one of {', '.join(version.name for version in versions)}, got {asked}")
    return [find_operator(asked)]


def _example(request: Request, soc: str, versions: list[Operator]) -> Case:
    family = versions[0].family
    assert family.example is not None
    input_keys = {parameter.key for parameter in family.inputs.values()}
    with exact_arithmetic():
        call = {key: value for key, value in family.example(request).items() if value is not None}
    needed = (
        call.keys() - {p.key for v in versions for p in (v.attributes | family.attributes).values()}
        | request.attributes.keys()
    )
    samples = {key: value if isinstance(value, list) else [value] for key, value in call.items() if key in input_keys}
    nz = any(sample.c0 for members in samples.values() for sample in members)
    operator = min(versions, key=lambda v: (len(needed - {p.key for p in v.parameters}), v.takes_nz_only != nz))
    names = {p.key: p.name for p in operator.parameters}
    for key in needed - names.keys():
        raise InputError(f"{operator.name} has no {key}")

    def tensor(sample: Sample, filled: bool) -> CaseTensor:
        empty = CaseTensor.empty(sample.dtype, sample.codes.shape, transposed=sample.transposed, c0=sample.c0)
        return empty.with_array(sample.codes) if filled else empty

    inputs = {
        name: tensor(sample, not request.dry)
        for key, members in samples.items()
        for name, sample in zip(member_names(names[key], len(members)), members, strict=True)
    }
    given = {names[key]: value for key, value in {**call, **request.attributes}.items() if key in names}
    attributes = {name: given[name] for name in given.keys() & operator.attributes}
    asked = {name: given[name] for name in given.keys() & operator.outputs}
    specs = {name: OutputSpec(dtype=getattr(value, "dtype", value)) for name, value in asked.items()}
    outputs = describe_outputs(operator, soc, inputs, attributes, specs)
    outputs |= {name: tensor(value, False) for name, value in asked.items() if isinstance(value, Sample)}
    return Case(operator.name, soc, inputs, outputs, attributes)


def _check_dtypes(case: Case, wanted: Mapping[str, DType | None]) -> None:
    """Refuse a dtype that the example paid no heed to."""
    operator = case.signature
    tensors = {parameter_of(operator, name).key: tensor for name, tensor in case.inputs.items()}
    tensors |= {operator.outputs[name].key: tensor for name, tensor in case.outputs.items()}
    roles = {parameter.key: parameter.role for parameter in (*operator.family.parameters, *operator.parameters)}
    for key, dtype in wanted.items():
        got = tensors[key].dtype if key in tensors else None
        carried = got and InputSlot(key, roles[key]).carried(got)
        if dtype is not got and (dtype is None or dtype is not carried):
            raise InputError(f"the dtype of {key} must be {names_of([got])}, got {names_of([dtype])}")


def new_case(
    mode: str,
    *,
    soc: str | None = None,
    seed: int = 0,
    dtypes: Mapping[str, Any] | None = None,
    attributes: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    operator: str | None = None,
    **choices: Any,
) -> Case:
    """Make a case of one of `MODES`, by quantizing Gaussian data as a model's layer would be.

    `dtypes` goes by parameter name, with None for an absent tensor. `operator` names a version. `choices` are those of
    `MODES[mode].choices`: m, k, n, experts; batch (a shape); nz, weight_list, transpose_x1, transpose_x2, per_tensor,
    bias (bools).
    """
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    chosen, choices = MODES[mode], {name: value for name, value in choices.items() if value is not None}
    family = _FAMILIES[chosen]
    with about(mode):
        for name in choices.keys() - set(chosen.choices):
            if not (name == "nz" and choices[name] and family.takes_nz_only):
                raise InputError(f"it has no choice of {name}, only of {', '.join(chosen.choices)}")
        # Far past what any chip takes, and too many to lay out even without data.
        for name, count in (("experts", choices.get("experts", 0)), ("batch axes", len(choices.get("batch", ())))):
            if count > _MOST[name]:
                raise InputError(f"it can have at most {_MOST[name]} {name}, got {count}")
        if not is_int(seed) or seed < 0:
            raise InputError(f"seed must be an integer from 0, got {seed!r}")
        soc = chosen_soc(soc) or (chosen.chips[0].value if len(chosen.chips) == 1 else None)
        if soc is None:
            raise InputError("the chips give different bits: pass --soc Ascend910B or --soc Ascend950")
        if (chip := chips.SOCS[soc][0]) not in chosen.chips:
            raise InputError(f"it exists only on {chosen.chips[0]}, not on {soc}")
        versions = _versions(chosen, operator)
        keys = {name: p.key for v in (family, *versions) for name, p in (v.inputs | v.outputs).items()}
        for name in (dtypes or {}).keys() - keys:
            raise unknown("tensor", name, keys)
        wanted = {keys[name]: None if dtype is None else find_dtype(dtype) for name, dtype in (dtypes or {}).items()}
        asked = checked_attributes(max(family, *versions, key=lambda v: len(v.attributes)), attributes or {})
        for dry in (True, False):
            request = Request(
                chosen,
                chip,
                np.random.default_rng(seed),
                operator=operator and versions[0].name,
                dtypes=wanted,
                attributes=asked,
                dry=dry,
                **choices,
            )
            case = replace(_example(request, soc, versions), name=mode, options=options or {})
            if dry:
                _check_dtypes(case, wanted)
                case.check()
    return case


def _special_codes(numbers: Sequence[float], dtype: DType) -> NDArray[Any]:
    """As `nearest`, but with infinity and NaN where an 8-bit float has them."""
    codes = nearest(np.abs(numbers) if dtype is E8M0 else np.array(numbers, float), dtype)
    if ELEMENTS[dtype].bits == 8 and not is_integer(dtype):
        values = code_values(dtype)
        for place, number in enumerate(numbers):
            found = np.flatnonzero(np.isnan(values) if np.isnan(number) else values == number)
            codes[place] = found[0] if found.size and not np.isfinite(number) else codes[place]
    return codes


def _uniform_bytes(
    random: np.random.Generator, tensor: CaseTensor, limits: Sequence[float], carried: DType | None = None
) -> Bytes:
    """Fill a tensor's buffer from (low, high, values that must appear...). A 64-bit tensor gets scale words."""
    low, high, *special = limits
    dtype = tensor.dtype if carried is None else carried
    if low > high:
        raise InputError(f"a range needs its low before its high, got {low} and {high}")
    constant = low == high or np.isnan(low) or np.isnan(high)
    if not constant:  # an infinite limit must appear, and the other numbers reach as far as float32 does
        special += [limit for limit in (low, high) if np.isinf(limit)]
        low, high = np.clip([low, high], -_LARGEST, _LARGEST)
    bits = ELEMENTS[dtype].bits
    count = prod(tensor.buffer_shape) * tensor.bits // bits
    data = np.empty(tensor.nbytes, np.uint8)
    for start in range(0, count, PIECE):
        size = min(PIECE, count - start)
        numbers = np.full(1, low if low == high else np.nan) if constant else random.uniform(low, high, size)
        first = [] if start else special[:size]
        if dtype in (INT64, UINT64):
            codes, rest = (build_scale_words(np.array(part, np.float32)) for part in (first, numbers))
        else:
            codes = _special_codes(first, dtype)
            rest = (
                _special_codes(list(numbers), dtype)
                if constant
                else nearest(np.abs(numbers) if dtype is E8M0 else numbers, dtype)
            )
        piece = pack(np.concatenate([codes, np.broadcast_to(rest, size)[len(codes) :]]), dtype)
        data[start * bits // 8 :][: len(piece)] = piece
    return data


def seeded_tensor(case: Case, name: str, limits: Sequence[float], like: CaseTensor | None = None) -> CaseTensor:
    """Make up the data of an input, or of some other tensor that `like` describes, the same on every run."""
    tensor, parameter = (
        (like, tensor_in(name, None)) if like else (case.inputs[name], parameter_of(case.signature, name))
    )
    random = np.random.default_rng(zlib.crc32(unicodedata.normalize("NFC", f"{case.name} {name}").encode()))
    with about(name), exact_arithmetic():
        if parameter.role is not TensorRole.GROUP_LIST:
            carried = InputSlot(name, parameter.role).carried(tensor.dtype)
            return replace(tensor, data=_uniform_bytes(random, tensor, limits, carried))
        form = parameter.list_type
        form = 2 if tensor.shape[1:] == (2,) else case.attributes.get(form, 0) if isinstance(form, str) else form
        rows = prod(next(iter(case.inputs.values())).shape[:-1])
        groups = group_list(random, rows, prod(tensor.shape) // (2 if form == 2 else 1), form).codes
        return tensor.with_array(nearest(groups, tensor.dtype).reshape(tensor.shape))


def describe_installation(soc: str | None = None) -> dict[str, Any]:
    """Return what `quantemu info` shows. With `soc`, only that chip's modes are listed."""
    chosen = chosen_soc(soc)
    return {
        "version": 1,
        "quantemu": quantemu.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "isa": _kernels.get_isa(),
        "available_isas": list(_kernels.available_isas()),
        "threads": _kernels.get_num_threads(),
        "openmp": bool(_kernels.HAS_OPENMP),
        "soc": chosen,
        "modes": [
            {"name": mode.name, "title": mode.title, "chips": [chip.value for chip in mode.chips]}
            for mode in MODES.values()
            if not (soc and chosen) or chips.SOCS[chosen][0] in mode.chips
        ],
    }
