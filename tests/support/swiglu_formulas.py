"""SwiGLU and its quantizers written out directly, with nothing from the package's jobs or reference."""

import ml_dtypes
import numpy as np
from support.quantizer_formulas import EMAX, cast

from quantemu.formats import ELEMENTS

F32, BFLOAT16 = np.float32, ml_dtypes.bfloat16


def from_hex(words):
    return np.array([int(word, 16) for word in words.split()], np.uint32).view(F32)


def assert_same_bits(found, expected):
    """Compare bit patterns. NaNs of 16 or 32 bits all count as one."""
    __tracebackhide__ = True
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if found.itemsize > 1:
        found, expected = (np.where(np.isnan(each), each.dtype.type("nan"), each) for each in (found, expected))
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))


def ftz(values):
    return np.where(np.abs(values) < 2.0**-126, np.copysign(F32(0), values), values)


@np.errstate(all="ignore")
def one_plus_exp(u):
    return F32(1) + np.exp(u.astype(np.float64)).astype(F32)


@np.errstate(all="ignore")
def silu(a, alpha=1.0):
    return ftz(ftz(a) / one_plus_exp(a * F32(-alpha)))


@np.errstate(all="ignore")
def swiglu(t, limit=None, axis=-1):
    a, b = np.split(t.astype(F32), 2, axis)
    if limit:
        a, b = np.minimum(a, F32(limit)), np.clip(b, F32(-limit), F32(limit))
    return silu(a) * b


@np.errstate(all="ignore")
def row_rule(v, rule, dtype, mode="nearest"):
    """Return the codes and the scales of rule A, B, C or D in docs/swiglu.md."""
    amax, limit = np.abs(v).max(axis=-1, keepdims=True), F32(ELEMENTS[dtype].largest)
    scale = amax * (F32(1) / limit) if rule == "B" else amax / limit
    scaled = v * (F32(1) / scale) if rule in "AC" else v / scale
    if rule == "A" or ELEMENTS[dtype].bits == 4:
        scaled = scaled.astype(np.float16 if rule == "A" else BFLOAT16)
    return cast(scaled, dtype, mode), scale[..., 0]


@np.errstate(all="ignore")
def block_rule(v, dtype, flushes=True):
    """Return the codes and the paired scale bytes of rows of 16-bit values."""
    *rows, width = v.shape
    blocks = np.pad(v.astype(np.float64), [(0, 0)] * len(rows) + [(0, -width % 64)]).reshape(*rows, -1, 32)
    amax = np.abs(blocks).max(axis=-1, keepdims=True)
    byte = np.where(amax < 2.0**-126, 0, np.maximum(np.frexp(amax)[1] + 126 - EMAX[dtype], 0))
    scaled = blocks * np.where(flushes & (amax < 2.0**-126), 0, 2.0 ** (127 - byte))
    codes = cast(np.where(np.isfinite(amax), scaled, 0), dtype).reshape(*rows, -1)[..., :width]
    return codes, np.where(np.isfinite(amax), byte, 255).astype(np.uint8).reshape(*rows, -1, 2)


def assert_outputs(found, expected):
    """Compare codes and scales with those of the leading rows. The rows after them must be zeros."""
    __tracebackhide__ = True
    for output, wanted in zip(found, expected, strict=True):
        assert_same_bits(output[: len(wanted)], wanted.view(output.dtype))
        assert not output[len(wanted) :].view(np.uint8).any()
