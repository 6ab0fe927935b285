"""Cases that make the chip compute chosen sums."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.cases import Case, CaseTensor
from quantemu.cases.elements import exact_codes
from quantemu.chips import ASCEND_950
from quantemu.diagnosis.causes.last_bit import ULP_ERRORS, erring_math
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP32, HIF8, INT8, INT32, DType
from quantemu.jobs import MX_BLOCK, Floats, MxRule, Quantize, ScaleRule
from quantemu.layouts import nz_block_width, pack_group_size, pair_mx_scales
from quantemu.ops.scale_words import build_scale_words
from quantemu.reference.activations import gelu
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.trace import ignore

SIZE = 32  # rows and columns. With fewer than two, a scale's length would choose another formula.
OPERANDS = {"mx": E5M2, "mxfp4": E2M1, "fp8": E5M2, "hif8": HIF8}
_MATMUL = "aclnnQuantMatmulV5"

Product = float | tuple[float, float]
_tensor = CaseTensor.from_array


class Probe(NamedTuple):
    case: Case
    cells: list[tuple[int, int]]  # the elements that answer the question


class Terms(NamedTuple):
    """One sum of the floating-point matrix unit."""

    products: Mapping[int, Product]  # by position along k; a pair is the two operands
    exponents: Sequence[int] = ()  # of the MX scales of the first blocks
    bias: float | None = None


def _operands(product: Product) -> tuple[float, float]:
    """Share a product's exponent between two operands, so that neither is subnormal."""
    if isinstance(product, tuple):
        return product
    right = 2.0 ** ((math.frexp(product)[1] - 1) // 2) if math.isfinite(product) else 1.0
    return product / right, right


def _small(values: NDArray[Any], dtype: DType, c0: int = 0) -> CaseTensor:
    return _tensor(exact_codes(values, dtype), dtype, c0=c0)


def _mx_scales(scale_bytes: NDArray[Any], axis: int) -> CaseTensor:
    return _tensor(pair_mx_scales(scale_bytes.astype(np.uint8), axis), E8M0)


def cube_probe(kind: str, sums: Sequence[Terms], k: int = 64, spare_slot: int = 127) -> Probe:
    """Put sum i at out[i, i] of a float32 output."""
    left, right, bias = np.zeros((SIZE, k), np.float32), np.zeros((k, SIZE), np.float32), np.zeros(SIZE, np.float32)
    blocks = k // MX_BLOCK
    exponents = np.zeros((SIZE, blocks + blocks % 2), np.int64)
    for i, terms in enumerate(sums):
        for position, product in terms.products.items():
            left[i, position], right[position, i] = _operands(product)
        exponents[i, : len(terms.exponents)], bias[i] = terms.exponents, terms.bias or 0
    inputs = {"x1": _small(left, OPERANDS[kind]), "x2": _small(right, OPERANDS[kind])}
    attributes = {}
    if kind.startswith("mx"):
        halves = 127 + np.stack([exponents // 2, exponents - exponents // 2])
        halves[..., blocks:] = spare_slot
        inputs |= {"x1Scale": _mx_scales(halves[0], 1), "x2Scale": _mx_scales(halves[1].T, 0)}
        attributes["groupSize"] = pack_group_size(1, 1, MX_BLOCK)
    else:
        inputs |= dict.fromkeys(("x1Scale", "x2Scale"), _tensor(np.ones(SIZE, np.float32)))
    if any(terms.bias is not None for terms in sums):
        inputs["bias"] = _tensor(bias)
    case = Case(_MATMUL, ASCEND_950.value, inputs, {"out": CaseTensor.empty(FP32, (SIZE, SIZE))}, attributes)
    return Probe(case, [(i, i) for i in range(len(sums))])


class Column(NamedTuple):
    """One integer sum, of a bias and a single product, and its Fixpipe scale and offset."""

    bias: int
    scale: float = 1
    offset: int = 0
    product: int = 0


def integer_probe(soc: str, out: DType, columns: Sequence[Column]) -> Probe:
    """Put sum j at out[0, j]."""
    bias, scale, offset, product = np.array([*columns, *[Column(0)] * (SIZE - len(columns))], np.float64).T
    left, right = np.zeros((SIZE, 64), np.int8), np.zeros((64, SIZE), np.int8)
    left[:, 0], right[0] = 1, product
    scale, offset = scale.astype(np.float32), offset.astype(np.float32)
    inputs = {"x1": _tensor(left), "x2": _tensor(right), "bias": _tensor(bias.astype(np.int32))}
    inputs["x2Scale"] = _tensor(scale if out is INT32 else build_scale_words(scale, offset))
    case = Case(_MATMUL, soc, inputs, {"out": CaseTensor.empty(out, (SIZE, SIZE))})
    return Probe(case, [(0, j) for j in range(len(columns))])


def scale_order_probe(soc: str, m: int) -> Probe:
    """Every sum is 103 * 25, which times 0.3 times 0.1 lies at a bfloat16 midpoint."""
    left, right = np.zeros((m, 256), np.int8), np.zeros((256, 256), np.int8)
    left[:, 0], right[0] = 103, 25
    inputs = {"x1": _tensor(left), "x2": _tensor(right)}
    inputs |= {"x1Scale": _tensor(np.full(m, 0.1, np.float32)), "x2Scale": _tensor(np.full(256, 0.3, np.float32))}
    case = Case(_MATMUL, soc, inputs, {"out": CaseTensor.empty(BF16, (m, 256))})
    return Probe(case, [(row, column) for row in range(m) for column in (0, 255)])


def divide_probe(soc: str, grouped: bool = False) -> Probe:
    """Quantize [a, a / 2] for every float16 a from 1 to below 2, so that the last bit of a quotient decides a tie.

    With a group index, Ascend910B's scale is 1 / (127 / a), which shows the quotients themselves.
    """
    x = np.zeros((1024, SIZE), np.float16)
    x[:, :2] = np.outer(1 + np.arange(len(x)) / len(x), [1, 0.5])
    inputs = {"x": _tensor(x)}
    if grouped:
        inputs["smoothScalesOptional"] = _tensor(np.ones((1, SIZE), np.float16))
        inputs["groupIndexOptional"] = _tensor(np.array([len(x)], np.int32))
    outputs = {"yOut": CaseTensor.empty(INT8, x.shape), "scaleOut": CaseTensor.empty(FP32, (len(x),))}
    return Probe(Case("aclnnDynamicQuantV2", soc, inputs, outputs), [(i, 0 if grouped else 1) for i in range(len(x))])


def gelu_probe(sums: Floats) -> Probe:
    """Make sum i the only non-zero one of MX group i of row 0, so that it sets its own scale.

    Its 24 bits are six digits of four, each in a block of its own, so no accumulator has anything to round.
    """
    digits, n = 6, 2 * MX_BLOCK * -(-len(sums) // 2)
    k, columns = digits * MX_BLOCK, np.arange(len(sums)) * MX_BLOCK
    fraction, exponent = np.frexp(np.nan_to_num(sums))
    significand, shifts = (np.abs(fraction) * 2**24).astype(np.int64), 4 * np.arange(digits)[::-1, None]
    weight, scales = np.zeros((1, k, n), np.float32), np.full((1, digits, n), 127)
    weight[0, ::MX_BLOCK][:, columns] = (significand >> shifts & 15) * np.sign(sums)
    scales[0][:, columns] = 127 + exponent - 24 + shifts
    inputs = {
        "x": _small(np.ones((SIZE, k), np.float32), E4M3),
        "groupList": _tensor(np.array([SIZE], np.int64)),
        "weight": _small(weight, E4M3, c0=nz_block_width(E4M3)),
        "weightScale": _mx_scales(scales, 1),
        "xScaleOptional": _mx_scales(np.full((SIZE, digits), 127), 1),
    }
    outputs = {"y": CaseTensor.empty(E4M3, (SIZE, n)), "yScale": CaseTensor.empty(E8M0, (SIZE, n // 64, 2))}
    case = Case("aclnnGroupedMatmulActivationQuantWeightNz", ASCEND_950.value, inputs, outputs)
    return Probe(case, [(0, int(column)) for column in columns])


def _gelu_bytes(bits: NDArray[Any], exp_ulps: int = 0, divide_ulps: int = 0) -> NDArray[Any]:
    """Return the scale byte and E4M3 code, as one number, that each sum gets in a group of its own."""
    values = gelu(bits.astype(np.uint32).view(np.float32), ignore, *erring_math(iter((exp_ulps, divide_ulps))))
    codes, scales = quantize_blocks(values, 1, MxRule(ScaleRule.FLOOR), Quantize(E4M3))
    return scales.astype(np.int64) << 8 | codes


@cache
def sensitive_sums() -> Floats:
    """Return sums whose output byte hangs on the last bit of exp or the divide, and a few nearby whose byte doesn't."""
    with _kernels.ieee_mode():
        ranges = np.array([[0.125, 6], [-0.875, -4]], np.float32).view(np.uint32).astype(np.int64)
        grid = np.concatenate([np.arange(first, last, 2**14) for first, last in ranges])
        low = grid[_gelu_bytes(grid) != _gelu_bytes(grid + 2**14)]
        for step in 2 ** np.arange(13, -1, -1):
            low = np.where(_gelu_bytes(low + step) == _gelu_bytes(low), low + step, low)
        near = (low[:, None] + np.arange(-2, 4)).ravel()
        moves = np.any([_gelu_bytes(near, e, q) != _gelu_bytes(near) for e in ULP_ERRORS for q in ULP_ERRORS], axis=0)
    return np.concatenate([near[moves], low[::8] - 64, low[::8] + 64]).astype(np.uint32).view(np.float32)
