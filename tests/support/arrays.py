"""The same values in awkward memory layouts, and comparing arrays bit for bit."""

import ml_dtypes
import numpy as np


def _spread(array):
    wide = np.zeros([2 * length for length in array.shape], array.dtype)[(slice(None, None, 2),) * array.ndim]
    wide[...] = array
    return wide


def _unaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    shifted[...] = array
    return shifted


def _byte_swapped(array):
    if array.itemsize == 1:
        return array.copy()
    return array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder())


def _record_field(array):
    records = np.zeros(array.shape, [("pad", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


WRITABLE_LAYOUTS = {
    "fortran": lambda array: array.copy(order="F"),
    "spread": _spread,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": _unaligned,
    "byte-swapped": _byte_swapped,
    "record field": _record_field,
}
LAYOUTS = {**WRITABLE_LAYOUTS, "read-only": _read_only}


def native(array):
    """Return the values in the host's byte order, which ml_dtypes' own casts can't do."""
    return array if array.dtype.isnative else _byte_swapped(array)


def _bits(array):
    bits = array.view(f"u{array.itemsize}")
    if array.dtype not in (np.float32, np.float16, ml_dtypes.bfloat16):
        return bits
    return np.where(np.isnan(array.astype(np.float32)), np.iinfo(bits.dtype).max, bits)


def assert_same_bits(got, wanted):
    """Compare dtype, shape and bits, taking every NaN of 16 or 32 bits to be the same."""
    got = native(got)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_array_equal(_bits(got), _bits(wanted))


def assert_all_same(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        assert_same_bits(one, other)
