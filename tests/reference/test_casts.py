import numpy as np
import pytest
from support.cast_oracles import CHECKED_STORES, cast_inputs, library_codes
from support.kernel_jobs import label

from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, FP16, HIF8, INT4, INT8, UINT8, code_values
from quantemu.jobs import CastFloat, Quantize, Rounding
from quantemu.reference.casts import cast_float, quantize, requantize, round_to, to_bytes


@pytest.mark.parametrize("store", CHECKED_STORES, ids=label)
@np.errstate(invalid="ignore")
def test_against_the_libraries(store):
    cast = cast_float if isinstance(store, CastFloat) else quantize
    for values in cast_inputs():
        np.testing.assert_array_equal(cast(values.astype(np.float32), store), library_codes(values, store))


def test_hifloat8_values_agree_with_en_dtypes():
    codes = np.arange(256, dtype=np.uint8).view(pytest.importorskip("en_dtypes").hifloat8)
    np.testing.assert_array_equal(code_values(HIF8), codes.astype(np.float32))


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT4, E4M3, E5M2, E2M1, E1M2], ids=label)
def test_other_roundings_against_a_search_of_all_codes(dtype):
    table = code_values(dtype).astype(np.float64)
    grid = np.unique(table[np.isfinite(table)])
    x = np.concatenate([grid, *(grid[:-1] + share * np.diff(grid) for share in (0.25, 0.5, 0.75))])
    below = np.array([grid[grid <= value].max() for value in x])
    above = np.array([grid[grid >= value].min() for value in x])
    inner, outer = np.where(x < 0, above, below), np.where(x < 0, below, above)
    expected = {
        Rounding.DOWN: below,
        Rounding.UP: above,
        Rounding.TOWARD_ZERO: inner,
        Rounding.NEAREST_AWAY: np.where(abs(x - inner) < abs(x - outer), inner, outer),
    }
    for rounding, wanted in expected.items():
        np.testing.assert_array_equal(table[quantize(x, Quantize(dtype, rounding))], wanted)


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (Quantize(E4M3, Rounding.UP), [0x80, 0x80, 0x00, 0x7E, 0xFE]),
        (Quantize(E2M1, Rounding.DOWN), [0x8, 0x9, 0x0, 0x7, 0xF]),
        (Quantize(HIF8, Rounding.NEAREST_AWAY), [0x00, 0x00, 0x00, 0x6E, 0xEE]),
        (Quantize(INT4), [0x0, 0x0, 0x0, 0x7, 0x8]),
    ],
)
def test_zeros_nan_and_infinities(store, expected):
    assert quantize(np.array([-0.0, -1e-30, -np.nan, np.inf, -np.inf]), store).tolist() == expected


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        (CastFloat(FP16), [0x7E00, 0x7C00, 0xFC00]),
        (CastFloat(FP16, nan_to_zero=True), [0x0000, 0x7C00, 0xFC00]),
        (CastFloat(FP16, saturate=True), [0x7E00, 0x7BFF, 0xFBFF]),
        (CastFloat(BF16, nan_to_zero=True, saturate=True), [0x0000, 0x7F7F, 0xFF7F]),
    ],
)
def test_narrowing_options(store, expected):
    assert cast_float(np.array([-np.nan, 3.4e38, -np.inf], np.float32), store).tolist() == expected


def test_a_float64_is_rounded_only_once():
    assert round_to(np.array([1 + 2.0**-11 + 2.0**-40]), np.float16) == 1 + 2.0**-10


def test_requantize_clamps_to_nine_bits_before_the_offset():
    values = np.array([500, 2.5, np.nan, -300, 200], np.float32)
    codes = requantize(values, np.array([-200, 1, 7, 0, 40]), np.array([1, 1, 1, 0, 0]))
    assert codes.tolist() == [0x37, 0x03, 7, 0, 240]


def test_nibbles_are_packed_low_first():
    codes = quantize(np.array([1, -2, 3, -4, 5, -6, 7, -8], np.float32), Quantize(INT4))
    assert to_bytes(codes, INT4).view("<u4") == 0x87A5C3E1
