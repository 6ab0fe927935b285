"""The tensors of a dumped call, with the transposed views that msprobe's copies hide."""

from collections.abc import Mapping
from dataclasses import replace

from quantemu import layouts
from quantemu.cases.arguments import InputSlot
from quantemu.cases.elements import as_codes, stored_name
from quantemu.cases.msprobe.index import Listed
from quantemu.cases.specs import InputSpec
from quantemu.cases.tensors import NZ, CaseTensor
from quantemu.chips import ASCEND_910B, Chip
from quantemu.formats import E8M0, ELEMENTS, INT8, UINT8, DType
from quantemu.io.arrays import is_raw, load_tensor, to_stored
from quantemu.io.errors import InputError, about
from quantemu.layouts import Shape
from quantemu.ops.registry import OPERATORS

V5 = OPERATORS["aclnnQuantMatmulV5"]
# npu_quant_matmul's tensors, and the aclnn parameters that they become.
PARAMETERS = {
    "x1": "x1",
    "x2": "x2",
    "pertoken_scale": "x1Scale",
    "scale": "x2Scale",
    "offset": "x2Offset",
    "bias": "bias",
    "y_scale": "yScale",
}


def _values_to_an_element(dtype: DType) -> int:
    return {4: 2, 32: 8}.get(ELEMENTS[dtype].bits, 1)


def _value_shape(listed: Listed, transposed: bool) -> Shape:
    shape = list(listed.shape)
    if ELEMENTS[listed.dtype].bits == 4 and shape:
        shape[-2 if transposed else -1] *= 2
    return tuple(shape)


def _is_grouped(listed: Mapping[str, Listed]) -> bool:
    """Whether the scales have an axis along k, and so are transposed with their matrices."""
    x1, x2, scale = listed["x1"], listed["x2"], listed["scale"]
    if scale.dtype is E8M0 or "y_scale" in listed:
        return True
    return "pertoken_scale" in listed and (len(listed["pertoken_scale"].shape), len(scale.shape)) == (
        len(x1.shape),
        len(x2.shape),
    )


def _weight_was_transposed(listed: Mapping[str, Listed], chip: Chip) -> bool:
    """Tell from the shapes. Where they can't tell, the bits don't depend on it."""
    x1, x2 = listed["x1"], listed["x2"]
    packing = _values_to_an_element(x2.dtype)
    if packing > 1:
        return x2.shape[-2] * packing == x1.shape[-1] * _values_to_an_element(x1.dtype)
    return x2.dtype is INT8 and chip is ASCEND_910B and _is_grouped(listed)  # the only form that it runs


def _dumped(name: str, listed: Listed, transposed: bool) -> CaseTensor:
    assert listed.file is not None
    with about(listed.file):
        _, tensor = load_tensor(listed.file, None, name)
        stored = to_stored(tensor)
        if stored.codes.shape != listed.shape:
            raise InputError(
                f"dump.json gives the shape {list(listed.shape)}, but the file holds {stored_name(stored)}"
            )
        transposed |= name in ("x1", "x2") and layouts.is_transposed_view(listed.shape, tensor.stride())
        if ELEMENTS[listed.dtype].bits != 4:
            return CaseTensor.from_array(as_codes(stored, listed.dtype), listed.dtype, transposed=transposed)
        held = CaseTensor.from_array(
            as_codes(stored, UINT8) if stored.dtype is not INT8 else stored.codes, transposed=transposed
        )
        blank = CaseTensor.empty(listed.dtype, _value_shape(listed, transposed), transposed=transposed)
        return replace(blank, data=held.data)


def _supplied(name: str, listed: Listed | None, spec: InputSpec, transposed: bool, left: DType) -> CaseTensor:
    given = spec
    if name == "x2" and spec.file and is_raw(spec.file) and spec.layout is None and spec.swap_axes is None:
        raise InputError(
            "raw bytes don't show their order: say swap_axes=true for a checkpoint's [N, K], "
            "layout=logical for [K, N], or layout=device for the chip's own bytes"
        )
    if listed is not None:
        spec = InputSpec(dtype=listed.dtype, shape=_value_shape(listed, transposed), transposed=transposed).updated(
            spec
        )
    tensor = InputSlot.of(V5, PARAMETERS[name], left, {}).open(spec, given)[1]()
    return CaseTensor.from_array(tensor.codes(), tensor.dtype, transposed=tensor.is_transposed)


def read_operands(
    listed: Mapping[str, Listed], supplied: Mapping[str, InputSpec], chip: Chip
) -> tuple[dict[str, CaseTensor], bool]:
    """Return the tensors in ND order, and whether x2 was in NZ. `listed` has the dtypes that the call gave them."""
    for name in ("x1", "x2", "scale"):
        if name not in listed or (name != "scale" and len(listed[name].shape) < 2):
            raise InputError(f"dump.json lists no {'tensor' if name == 'scale' else 'matrix'} as {name}")
    lacking = [name for name, item in listed.items() if item.file is None and name not in supplied]
    if lacking == ["x2"]:
        raise InputError(
            f"the dump lacks x2 {list(listed['x2'].shape)}, since msprobe doesn't save NZ tensors; "
            "supply it from the checkpoint with --tensor x2=FILE or --tensor x2=FILE:KEY"
        )
    if lacking:
        raise InputError(f'the dump has no file for {", ".join(lacking)}; dump with task "tensor", or use --tensor')
    weight = supplied.get("x2", InputSpec())
    nz = weight.format in layouts.NZ_FORMATS
    if weight.format is None and listed["x2"].file is None and listed["x1"].file is not None:
        nz, supplied = True, {**supplied, "x2": weight.but(format=NZ)}
    tensors: dict[str, CaseTensor] = {}
    for name in PARAMETERS:
        if name not in listed and name not in supplied:
            continue
        transposed = name == "x2" and _weight_was_transposed(listed, chip)
        matrix = {"pertoken_scale": "x1", "scale": "x2", "offset": "x2"}.get(name)
        if matrix and name in listed and len(listed[name].shape) > 1 and _is_grouped(listed):
            follows = name != "offset" or listed[name].shape == listed["scale"].shape
            transposed = follows and tensors[matrix].is_transposed
        with about(name):
            if name in supplied:
                tensors[name] = _supplied(name, listed.get(name), supplied[name], transposed, listed["x1"].dtype)
            else:
                tensors[name] = _dumped(name, listed[name], transposed)
    return tensors, nz
