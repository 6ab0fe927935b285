"""A new case for each row of the quantized matmul."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu import layouts
from quantemu.cases.arguments import nz_block
from quantemu.cases.attributes import checked_attributes
from quantemu.cases.case import Case
from quantemu.cases.modes.matmul_scales import QUANTIZERS, Layer
from quantemu.cases.modes.operands import activations, weights
from quantemu.cases.modes.request import Mode, Request, check_size, names_of
from quantemu.cases.operators import OPERATORS, Operator, find_operator
from quantemu.cases.tensors import CaseTensor, last_matrix_axis
from quantemu.chips import ASCEND_910B
from quantemu.formats import BF16, INT4, INT8, INT32, DType
from quantemu.io.errors import InputError
from quantemu.layouts import pack_group_size, unpack_group_size
from quantemu.ops.quant_matmul import modes
from quantemu.ops.quant_matmul.modes import SUPPORTED, V3, V4, V5, WEIGHT_NZ, MatmulMode, Scaling

_OLD_NAMES = {"x2Scale": "scale", "x2Offset": "offset", "x1Scale": "pertokenScaleOptional"}  # in V3 and V4
_CARRIED = 8  # INT4 values in an INT32


def _operator(row: MatmulMode, request: Request) -> Operator:
    nz = bool(request.nz)
    name = (WEIGHT_NZ if nz else V5) if request.operator is None else find_operator(request.operator).name
    takers = [v for v in (V5, WEIGHT_NZ, V4, V3) if row.name in SUPPORTED.get((v, request.chip, nz), ())]
    if name not in takers:
        others = f"; these do: {', '.join(takers)}" if takers else ", nor does another call"
        raise InputError(f"{name} doesn't take {row.name} with an {'NZ' if nz else 'ND'} x2 on {request.chip}{others}")
    return OPERATORS[name]


def _needs_chip_form(row: MatmulMode, request: Request) -> bool:
    """Whether the chip's code takes less than its manual: only with a bias, a transposed x2 and a bfloat16 output."""
    return row.scaling is Scaling.BLOCK and request.chip is ASCEND_910B


def _dtypes(row: MatmulMode, request: Request, names: dict[str, str]) -> dict[str, DType]:
    asked = [request.dtypes.get(name) for name in ("x1", "x2")]
    pairs = [pair for pair in row.pairs if all(want in (None, got) for want, got in zip(asked, pair, strict=True))]
    if not pairs:
        legal = "; ".join(names_of(pair[:1]) + " x " + names_of(pair[1:]) for pair in row.pairs)
        raise InputError(f"x1 and x2 must be one of {legal}, got {names_of([dtype for dtype in asked if dtype])}")
    out = request.dtype("out", sorted(row.out, key=lambda dtype: dtype is not BF16))
    with_bias = _needs_chip_form(row, request) if request.bias is None else request.bias
    if with_bias and row.bias == (None,):
        raise InputError(f"{row.name} takes no bias")
    biases = (None, out) if row.is_a8w4 and len(row.bias) > 1 else row.bias
    choices = {
        "x1Scale": row.x1_scale,
        "x2Scale": sorted(row.x2_scale, key=lambda dtype: row.scaling is Scaling.WEIGHT_GROUP and dtype is not out),
        "yScale": row.y_scale,
        "x2Offset": row.x2_offset[::-1],
        "yOffset": row.y_offset,
        "bias": (*biases[1:], None) if with_bias else biases,
    }
    chosen = {name: request.dtype(names.get(name, name), dtypes) for name, dtypes in choices.items()}
    chosen |= {"x1": pairs[0][0], "x2": pairs[0][1], "out": out}
    return {name: dtype for name, dtype in chosen.items() if dtype is not None}


def _swapped(codes: NDArray[Any], dtype: DType) -> NDArray[Any]:
    last = last_matrix_axis(dtype, codes.ndim)
    return codes.swapaxes(last - 1, last)


def _weight(codes: NDArray[Any], left: DType, dtype: DType, nz: bool) -> CaseTensor:
    if (left, dtype) == (INT8, INT4):  # the chip takes this weight only in INT32 carriers
        if codes.shape[-1] % _CARRIED:
            raise InputError(f"x2's last axis must be a multiple of {_CARRIED} to be packed, got {codes.shape[-1]}")
        codes, dtype = layouts.pack_nibbles(codes).view(np.uint32), INT32
    return CaseTensor.from_array(codes, dtype, c0=nz_block(dtype, left) if nz else 0)


def _build(any_chip: MatmulMode, request: Request) -> Case:
    row = any_chip.on(request.chip)
    operator = _operator(row, request)
    names = _OLD_NAMES if "scale" in operator.inputs else {}
    dtypes = _dtypes(row, request, names)
    transpose_x2 = request.transpose_x2
    if transpose_x2 is None:
        transpose_x2 = bool(row.transpose_nz if request.nz else row.transpose_x2) or _needs_chip_form(row, request)
    attributes: dict[str, Any] = {"transposeX1": bool(request.transpose_x1), "transposeX2": transpose_x2}
    if "groupSize" in operator.attributes:
        attributes["groupSize"] = pack_group_size(*row.group_sizes[0])
    attributes = checked_attributes(operator, {**attributes, **request.attributes}, dtypes["out"])

    by_channel = row.scaling is Scaling.CHANNEL
    m, n = request.size("m", 32), request.size("n", 256 if row.scaling is Scaling.BLOCK else 64, row.n_multiple)
    k = request.size("k", 256 if by_channel else 512, row.k_multiple)
    batch, random = request.batch or (), request.random
    check_size((*batch, m, k), (k, n), (*batch, m, n))
    x, w = activations(random, (*batch, m, k)), weights(random, (k, n))
    bias, offsets = random.normal(0, 0.25, n).astype(np.float32), random.integers(-8, 9, n).astype(np.float32)
    group_m = unpack_group_size(attributes.get("groupSize", 0))[0] or 1
    codes = QUANTIZERS[row.scaling](Layer(row, dtypes, x, w, bias, offsets, bool(request.per_tensor), group_m))

    scales_follow = not by_channel and row.scaling is not Scaling.GROUP
    for matrix, flag in (("x1", "transposeX1"), ("x2", "transposeX2")):
        for name in (matrix, f"{matrix}Scale") if scales_follow else (matrix,):
            if attributes[flag] and name in codes:
                codes[name] = _swapped(codes[name], dtypes[name])
    inputs = {"x2": _weight(codes.pop("x2"), dtypes["x1"], dtypes["x2"], bool(request.nz))}
    inputs |= {names.get(name, name): CaseTensor.from_array(array, dtypes[name]) for name, array in codes.items()}
    return Case(
        operator.name, request.soc, inputs, {"out": CaseTensor.empty(dtypes["out"], (*batch, m, n))}, attributes
    )


def _choices(row: MatmulMode) -> tuple[str, ...]:
    common = ("m", "k", "n", "batch", "nz", "transpose_x1", "transpose_x2", "bias", "operator")
    return (*common, "per_tensor") if row.scaling is Scaling.CHANNEL and not row.is_a8w4 else common


MODES = [Mode(row.name, row.title, row.chips, _choices(row), partial(_build, row)) for row in modes.MODES]
