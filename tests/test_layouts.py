import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantemu import layouts


@given(st.integers(0, 40), st.integers(0, 70), st.sampled_from([8, 32, 64]))
def test_nz_positions(rows, columns, c0):
    matrices = np.arange(1, 2 * rows * columns + 1, dtype=np.int32).reshape(2, rows, columns)
    storage = layouts.nd_to_nz(matrices, c0)
    r, c = np.indices((rows, columns))
    wanted = np.zeros((2, storage[0].size), np.int32)
    wanted[:, (c // c0 * -(-rows // 16) * 16 + r) * c0 + c % c0] = matrices
    np.testing.assert_array_equal(storage.ravel(), wanted.ravel())
    np.testing.assert_array_equal(layouts.nz_to_nd(storage, rows, columns), matrices)


def test_one_known_nz_position():
    matrix = np.zeros((20, 40), np.int8)
    matrix[17, 33] = 1
    assert np.flatnonzero(layouts.nd_to_nz(matrix, 32)).tolist() == [1569]


def test_every_pair_of_nibbles():
    packed = np.arange(256, dtype=np.uint8).reshape(16, 16).T
    codes = layouts.unpack_nibbles(packed)
    np.testing.assert_array_equal(codes[:, 0::2] + 16 * codes[:, 1::2], packed)
    np.testing.assert_array_equal(layouts.pack_nibbles(codes | 0xF0), packed)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_mx_scale_pairs(axis):
    scales = np.arange(1, 16, dtype=np.uint8).reshape(3, 5)
    paired = layouts.pair_mx_scales(scales, axis)
    assert paired.shape == layouts.mx_scale_shape((96, 5) if axis == 0 else (3, 160), axis)
    assert (paired[:, 0] if axis == 0 else paired[0]).tolist() == (
        [[1, 6], [11, 0]] if axis == 0 else [[1, 2], [3, 4], [5, 0]]
    )
    np.testing.assert_array_equal(layouts.unpair_mx_scales(paired, axis, scales.shape[axis]), scales)


@pytest.mark.parametrize(
    ("shape", "strides", "last", "expected"),
    [
        ((3, 4), (1, 3), -1, True),
        ((3, 4), (1, 4), -1, False),
        ((1, 4), (1, 1), -1, True),
        ((1, 1), (1, 1), -1, False),
        ((4,), (1,), -1, False),
        ((2, 3, 4), (12, 1, 3), -1, True),
        ((2, 3, 4), (24, 1, 3), -1, False),
        ((3, 4, 2), (2, 6, 1), -2, True),
    ],
)
def test_transposed_views(shape, strides, last, expected):
    assert layouts.is_transposed_view(shape, strides, last) is expected
