"""Kernels as a developer might write them in NumPy, with room for faults. They share no code with the cause search."""

import ml_dtypes
import numpy as np

from quantemu.formats import code_values

F32, BF16, E4M3 = np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def array(case, name):
    return case.inputs[name].array()


def values(tensor):
    return code_values(tensor.dtype).astype(np.float64)[tensor.codes()]


def int_sums(x1, x2):
    return (x1.astype(np.float64) @ x2.astype(np.float64)).astype(F32)


def per_token(case, x1=None, x2=None):
    """Ascend950's order: the channel's scale, then the token's."""
    x1, x2 = (array(case, name) if given is None else given for name, given in (("x1", x1), ("x2", x2)))
    return (int_sums(x1, x2) * array(case, "x2Scale").astype(F32)) * array(case, "x1Scale")[:, None]


def word_scales(case):
    return array(case, "x2Scale").astype(np.uint32).view(F32)


def as_if_nz(matrix, c0):
    """Read a dense matrix's bytes as FRACTAL_NZ. Its sides are multiples of 16 and c0."""
    rows, columns = matrix.shape
    row, column = np.indices(matrix.shape)
    return matrix.reshape(-1)[(column // c0 * rows + row) * c0 + column % c0].reshape(rows, columns)


def swap_pairs(matrix):
    return matrix[..., np.arange(matrix.shape[-1]) ^ 1]


def mx_matrices(x, x_scale, w, w_scale):
    """Return x (m, k) and w (..., k, n) with their MX scales applied."""
    left = np.repeat(values(x_scale).reshape(x.shape[0], -1), 32, axis=1)
    right = np.repeat(values(w_scale).swapaxes(-1, -2).reshape(*w.shape[:-2], -1, w.shape[-1]), 32, axis=-2)
    return values(x) * left, values(w) * right


def _cut(v, lead):
    unit = np.ldexp(1.0, np.frexp(lead)[1] - 24)
    return np.trunc(v / unit) * unit


def cube(a, b, accumulator="truncating", start=0.0):
    """Sum ordinary, finite data in blocks of 32."""
    total = np.zeros((len(a), b.shape[1])) + start
    for begin in range(0, len(b), 32):
        products = a.T[begin : begin + 32, :, None] * b[begin : begin + 32, None, :]
        if accumulator == "truncating":
            term = _cut(products, np.abs(products).max(axis=0)).sum(axis=0)
            term = _cut(term, term)
            lead = np.maximum(np.abs(total), np.abs(term))
            total = _cut(total, lead) + _cut(term, lead)
            total = _cut(total, total)
        else:
            term = products.sum(axis=0) if accumulator == "rounded" else products.astype(F32).cumsum(axis=0)[-1]
            total = (total + term).astype(F32).astype(np.float64)
    return total.astype(F32)


def expert_sums(case, accumulator="truncating"):
    x, w = mx_matrices(*(case.inputs[name] for name in ("x", "xScaleOptional", "weight", "weightScale")))
    rows = np.split(x, array(case, "groupList"))
    return np.concatenate([cube(own, weight, accumulator) for own, weight in zip(rows, w, strict=False)])


def moved(numbers, ulps):
    return (numbers.view(np.int32) + np.asarray(ulps, np.int32) * (numbers != 0)).view(F32)


@np.errstate(over="ignore")
def gelu(c, exp_ulps=0, divide_ulps=0):
    p, q = np.uint32([0x41B2E930, 0xBD922279]).view(F32)
    exponent = (np.float64(p) * c + c * c * c).astype(F32) * q
    return moved(c / (1 + moved(np.exp(exponent.astype(np.float64)).astype(F32), exp_ulps)), divide_ulps)


def mxfp8(numbers, group=32, ceiling=False):
    """Return E4M3 elements, and their scale bytes in pairs."""
    groups = numbers.astype(np.float64).reshape(len(numbers), -1, group)
    amax = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), 2.0**-140)
    exponents = np.maximum(np.ceil(np.log2(amax / 448)) if ceiling else np.floor(np.log2(amax)) - 8, -127)
    elements = np.clip(groups / 2**exponents, -448, 448).astype(F32).astype(E4M3).reshape(numbers.shape)
    return [elements, np.repeat(exponents + 127, group // 32, axis=1).astype(np.uint8).reshape(len(numbers), -1, 2)]
