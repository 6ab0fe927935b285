import pickle

import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.quant_matmul import BF16, E4M3, F32, FP4, INT4

from quantemu import AclnnError, from_nz, pack_fp4, pack_int4, to_nz, unpack_fp4, unpack_int4


@pytest.mark.parametrize("dtype", [INT4, np.int8, ">i4", np.float64])
def test_int4_packs_first_value_lowest(dtype):
    values = np.array([1, -2, 3, -4, 5, -6, 7, -8]).astype(dtype)
    assert pack_int4(values).view(np.uint32).tolist() == [0x87A5C3E1]
    assert pack_int4(values, np.uint8).tolist() == [0xE1, 0xC3, 0xA5, 0x87]
    assert unpack_int4(pack_int4(values)).astype(int).tolist() == [1, -2, 3, -4, 5, -6, 7, -8]


def test_fp4_packs_every_code():
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
    values = np.stack([magnitudes, -magnitudes])
    assert pack_fp4(values, F32).view(np.uint32).tolist() == [[0x76543210], [0xFEDCBA98]]
    assert_same_bits(unpack_fp4(pack_fp4(values)).astype(F32), values)


@pytest.mark.parametrize(
    ("function", "value", "message"),
    [
        (pack_int4, np.full(8, 8), "int4 values, got 8"),
        (pack_int4, np.full(8, 255, np.uint8), "int4 values, got 255"),
        (pack_int4, np.arange(-9, -1, dtype=np.int32), "got -9"),
        (pack_int4, np.full(8, 1 + 1e-12), "got 1.000000000001"),
        (pack_fp4, np.array([6, 8], F32), "got 8"),
        (pack_fp4, np.array([0, -1e-40], F32), "got -"),
        (pack_fp4, np.array([4, 5], np.int8), "got 5"),
        (pack_int4, np.full(8, 0.5), "int4 values"),
        (pack_int4, np.zeros(6, INT4), "multiple of 8"),
        (pack_int4, [0] * 8, "NumPy array"),
        (pack_fp4, np.full(2, 0.75), "got 0.75"),
        (pack_fp4, np.full(2, np.nan), "got nan"),
        (unpack_int4, np.zeros(2, F32), "packed must be"),
        (to_nz, np.zeros(2, np.int8), "2 to 6 axes"),
        (lambda weight: to_nz(weight, c0=16), np.zeros((2, 2), np.int8), "c0 must be 32"),
        (from_nz, np.zeros((2, 2), np.int8), "NzWeight"),
    ],
)
def test_refusals(function, value, message):
    with pytest.raises(AclnnError, match=message):
        function(value)


@pytest.mark.parametrize(("dtype", "c0"), [(np.int8, 32), (INT4, 64), (FP4, 64), (E4M3, 32), (BF16, 16), (np.int32, 8)])
@pytest.mark.parametrize("transposed", [False, True])
def test_nz_round_trip(rng, dtype, c0, transposed):
    values = rng.integers(-4, 4, (2, 21, 67)).astype(dtype)
    weight = pickle.loads(pickle.dumps(to_nz(values, transposed=transposed)))
    assert weight.storage_shape == ((2, -(-21 // c0), 5, 16, c0) if transposed else (2, -(-67 // c0), 2, 16, c0))
    assert_same_bits(from_nz(weight), values)
    assert_same_bits(from_nz(weight.T), values.swapaxes(1, 2))
