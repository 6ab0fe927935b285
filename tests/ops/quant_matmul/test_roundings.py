"""Single outputs whose bits tell the chip's order of roundings from its near misses."""

import numpy as np
import pytest
from support.quant_matmul import (
    A2,
    A5,
    BF16,
    BLOCKS,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    FP4,
    INT4,
    MX,
    blank,
    phase_one,
    run,
    words,
)

from quantemu import pack_int4, soc

WORD = np.array([0x000040003E998000], np.uint64)  # 0.3, cut to ten fraction bits


def first_bits(out):
    return int(out.view(f"u{out.itemsize}").flat[0])


def sparse(dtype, shape, entries=None, order="C"):
    array = np.zeros(shape, dtype, order)
    for index, value in (entries or {}).items():
        array[index] = value
    return array


def scaled_sum(chip, total, scale, out, x1_scale=None, **options):
    """Set the sum through the bias."""
    n = len(scale)
    call = {"x1": sparse(np.int8, (1, 4)), "x2": sparse(np.int8, (4, n)), "bias": np.full(n, total, np.int32)}
    call |= {"x1Scale": x1_scale, "x2Scale": scale, "out": sparse(out, (1, n))}
    return first_bits(run(chip, call, **options))


@pytest.mark.parametrize("chip", [A2, A5])
class TestFixpipe:
    @pytest.mark.parametrize(("total", "bits"), [(1000, 0x5CAF), (81413, 0x75F6), (300000, 0x7BFF), (-300000, 0xFBFF)])
    def test_float16(self, chip, total, bits):
        assert scaled_sum(chip, total, WORD, F16) == bits

    def test_overflow_option(self, chip):
        assert scaled_sum(chip, 300000, WORD, F16, fixpipe_overflow="inf") == 0x7C00

    def test_ignored_bits(self, chip):
        assert scaled_sum(chip, 1000, (WORD | np.uint64(0xFFFFFFEF00001FFF)).view(np.int64), F16) == 0x5CAF

    @pytest.mark.parametrize(("total", "offset", "byte"), [(1000, -200, 0x37), (5, 1, 0x03), (-1000, 0, 0x80)])
    def test_int8(self, chip, total, offset, byte):
        assert scaled_sum(chip, total, words([0.5], [offset]), np.int8) == byte

    @pytest.mark.parametrize(("total", "byte"), [(400, 200), (-8, 0)])
    def test_unsigned_int8(self, chip, total, byte):
        assert scaled_sum(chip, total, words([0.5]) ^ np.uint64(1 << 46), np.int8) == byte

    def test_only_a2_shifts_the_sum(self, chip):
        by_four = words([1.0]) | np.uint64(0b10001 << 32)
        assert scaled_sum(chip, 103, by_four, np.int8) == (25 if chip == A2 else 103)

    def test_the_sum_saturates(self, chip):
        call = {"x1": np.ones((1, 2), np.int8), "x2": np.ones((2, 1), np.int8), "x2Scale": np.ones(1, F32)}
        call |= {"bias": np.array([2**31 - 1], np.int32), "out": sparse(np.int32, (1, 1))}
        assert run(chip, call).item() == 2**31 - 1


def test_bfloat16_through_fixpipe_always_saturates():
    assert scaled_sum(A5, 2**30, words([1e35]), BF16, fixpipe_overflow="inf") == 0x7F7F


@pytest.mark.parametrize(("chip", "length", "bits"), [(A2, 1, 0x407A), (A5, 1, 0x4079), (A5, 2, 0x407A)])
def test_only_950_cuts_a_single_float_scale(chip, length, bits):
    assert scaled_sum(chip, 13, np.full(length, 0.3, F32), BF16) == bits


@pytest.mark.parametrize(
    ("chip", "dtype", "length", "bits"),
    [(A2, F32, 2, 0), (A2, BF16, 1, 0), (A2, BF16, 2, 0x8000), (A5, F32, 2, 0x8000)],
)
def test_a_scale_of_minus_zero(chip, dtype, length, bits):
    assert scaled_sum(chip, 1, np.full(length, -0.0, dtype), BF16) == bits


@pytest.mark.parametrize(
    ("chip", "order", "bits"),
    [(A2, "sequential", 0x429B), (A2, "premultiplied", 0x429A), (A2, "auto", 0x429A), (A5, "premultiplied", 0x429B)],
)
def test_per_token_orders(chip, order, bits):
    assert scaled_sum(chip, 2575, np.array([0.3], F32), BF16, np.array([0.1], F32), scale_order=order) == bits


@pytest.mark.parametrize(
    ("dtype", "batch", "m", "k", "n", "expected"),
    [
        (np.int8, (), 256, 64, 8, True),
        (np.int8, (), 257, 64, 8, False),
        (np.int8, (9,), 256, 64, 8, True),
        (INT4, (), 1, 64, 8, False),
        (np.int8, (), 16, 13000, 1500, False),
        (np.int8, (1,), 16, 18944, 1500, False),
        (np.int8, (2,), 16, 13000, 1500, True),
        (np.int8, (), 17, 13000, 1500, True),
        (np.int8, (), 16, 12999, 1500, True),
        (np.int8, (), 16, 18945, 1500, True),
        (np.int8, (), 16, 13000, 1499, True),
    ],
)
def test_automatic_order(dtype, batch, m, k, n, expected):
    shapes = {"x1": (dtype, (*batch, m, k)), "x2": (dtype, (k, n)), "x1Scale": (F32, m), "x2Scale": (F32, n)}
    call = {name: np.broadcast_to(np.ones((), kind), shape) for name, (kind, shape) in shapes.items()}
    with soc(A2):
        executor = phase_one(call | {"out": blank(F16, *batch, m, n)})[1]
    assert (next(executor.plan().jobs()).steps[0].factor is not None) is expected


def test_a8w4_adds_its_groups_in_float16():
    call = {"x1": sparse(np.int8, (1, 512), {(0, 0): 100, (0, 256): -105}), "x1Scale": np.ones((1, 1), F32)}
    call |= {"x2": pack_int4(sparse(INT4, (512, 8), {(0, 0): 7, (256, 0): 5})), "x2Scale": np.tile(WORD, (2, 8))}
    call |= {"yOffset": np.full(8, 28.78125, F32), "groupSize": 256, "out": sparse(F16, (1, 8))}
    assert first_bits(run(A2, call)) == 0x5290


@pytest.mark.parametrize(("chip", "bits"), [(A2, 0x0000), (A5, 0x3F80)])
def test_a_block_bias_goes_in_first_on_a2_and_last_on_950(chip, bits):
    call = {"x1": sparse(np.int8, (1, 512), {(0, 0): 1, (0, 128): -1}), "x2": np.ones((512, 256), np.int8, "F")}
    call |= {"x1Scale": np.full((1, 4), 4096, F32), "x2Scale": np.full((4, 2), 4096, F32), "bias": np.ones(256, F32)}
    assert first_bits(run(chip, call | {"groupSize": BLOCKS, "out": sparse(BF16, (1, 256))})) == bits


@pytest.mark.parametrize("chip", [A2, A5])
def test_a_group_offset_is_multiplied_in_float32(chip):
    call = {"x1": sparse(INT4, (1, 1024), {(0, 0): 5}), "x2": sparse(INT4, (1024, 256), {(0, 0): 1}, "F")}
    call |= {"x1Scale": np.ones((1, 1), F32), "x2Scale": np.full((4, 256), 0.3, F32), "groupSize": 256}
    call |= {"x2Offset": np.full((4, 256), 0x3C66, np.uint16).view(F16), "out": sparse(BF16, (1, 256))}
    assert first_bits(run(chip, call)) == 0xBE19


def test_a_scaled_fp4_weight_is_rounded_twice():
    call = {"x1": sparse(E4M3, (1, 64), {(0, 0): 1}), "x2": sparse(FP4, (64, 2), {(0, 0): 3}, "F"), "groupSize": 32}
    call |= {"x2Scale": np.full((2, 2), 0x3F9B, np.uint16).view(BF16), "yScale": words([[1, 1]])}
    assert first_bits(run(A5, call | {"out": sparse(BF16, (1, 2))})) == 0x4060


def test_an_mx_a8w4_bias_is_divided_in_its_own_dtype():
    call = {"x1": sparse(E4M3, (1, 64)), "x2": sparse(FP4, (64, 2), order="F"), "out": sparse(F16, (1, 2))}
    call |= {"x1Scale": np.ones((1, 1, 2), E8M0), "x2Scale": np.ones((1, 2, 2), E8M0), "groupSize": 32}
    assert first_bits(run(A5, call | {"bias": np.full((1, 2), 0x1401, np.uint16).view(F16)})) == 0x1400


@pytest.mark.parametrize(
    ("columns", "bias", "bits"), [(1, None, 0x3E998000), (2, None, 0x3E99999A), (1, 0, 0x3E99999A)]
)
def test_two_single_float8_scales_go_through_fixpipe(columns, bias, bits):
    call = {"x1": np.ones((2, 1), E4M3), "x2": np.ones((1, 2), E4M3), "out": sparse(F32, (2, 2))}
    call |= {"x1Scale": np.array([0.5], F32), "x2Scale": np.full(columns, 0.6, F32)}
    assert first_bits(run(A5, call | {"bias": None if bias is None else np.zeros(2, F32)})) == bits


@pytest.mark.parametrize(("accumulator", "excess"), [("truncating", 2**-22), ("fp32", 2**-21), ("rounded", 2**-21)])
@pytest.mark.parametrize(
    "scales",
    [
        {"x2Scale": words([1])},
        {"x1Scale": np.ones(1, F32), "x2Scale": np.ones(1, F32)},
        {"x1Scale": np.ones((1, 1), F32), "x2Scale": np.ones((1, 1), F32), "groupSize": BLOCKS},
        {"x1Scale": np.ones((1, 1, 2), E8M0), "x2Scale": np.ones((1, 1, 2), E8M0), "groupSize": MX},
    ],
)
def test_the_accumulator_option_reaches_each_float_mode(accumulator, excess, scales):
    call = {"x1": np.array([[1, 1, 3 * 2**-12]], E5M2), "x2": np.array([[1], [1], [2**-11]], E5M2)}
    assert run(A5, call | scales | {"out": sparse(F32, (1, 1))}, accumulator=accumulator).item() == 2 + excess


def test_mx_scale_bytes_0_and_255():
    call = {"x1": np.ones((4, 32), E4M3), "x2": np.ones((32, 1), E4M3), "groupSize": MX, "out": sparse(F32, (4, 1))}
    call["x1Scale"] = np.array([[[0, 254]], [[0, 255]], [[255, 127]], [[254, 127]]], np.uint8).view(E8M0)
    out = run(A5, call | {"x2Scale": np.ones((1, 1, 2), E8M0)})
    np.testing.assert_array_equal(out[:, 0], [2.0**-122, np.nan, np.nan, np.inf])
