"""SwiGLU and its quantizers written out directly, with nothing from the package's jobs or reference."""

import ml_dtypes
import numpy as np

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
