"""The compiled activations on their own."""

import numpy as np
import pytest
from support.bitwise import PATHS, running_on
from support.gelu_examples import GELU_CHECKSUM, GELU_STEPS, gelu_checksum
from support.kernel_data import ODD_FLOATS

from quantemu import _kernels
from quantemu.formats import BF16, FP32
from quantemu.jobs import GELU, CastFloat, ConvertJob, Op, Step
from quantemu.reference.activations import gelu, logistic


@pytest.fixture(autouse=True, params=PATHS)
def _path(request):
    with running_on(request.param, 2):
        yield


def gelu_bits(c):
    out = np.empty(c.shape, np.uint16)
    _kernels.convert(ConvertJob(c.reshape(1, 1, -1), (GELU,), CastFloat(BF16), out.reshape(1, 1, -1)))
    return out


def test_known_values():
    table = np.array(GELU_STEPS, np.uint32)
    assert gelu_bits(table[:, 0].copy().view(np.float32)).tolist() == table[:, -1].tolist()


def test_matches_the_reference_over_the_whole_range(rng):
    anywhere = np.arange(2**16, dtype=np.uint32) << 16 | rng.integers(2**16, size=2**16, dtype=np.uint32)
    where_exp_overflows = np.arange(0xC1200000, 0xC1220000, dtype=np.uint32)
    ties_near_zero = np.arange(0x00800000, 0x03000000, 0x8000, dtype=np.uint32)
    c = np.concatenate([anywhere, where_exp_overflows, ties_near_zero, ODD_FLOATS.view(np.uint32)]).view(np.float32)
    found, expected = gelu_bits(c), gelu(c)
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(found & 0x7FFF > 0x7F80, is_nan)
    np.testing.assert_array_equal(found[~is_nan], expected[~is_nan].view(np.uint32) >> 16)


@pytest.mark.slow
def test_checksum():
    assert gelu_checksum(gelu_bits) == GELU_CHECKSUM


def assert_silu_matches_reference(bits):
    t, out = bits.view(np.float32), np.empty(bits.shape, np.float32)
    silu = Step("SiLU", Op.SILU, np.full(1, -1, np.float32))
    _kernels.convert(ConvertJob(t.reshape(1, 1, -1), (silu,), CastFloat(FP32), out.reshape(1, 1, -1)))
    expected = logistic(t, -t)
    wrong = (out.view(np.uint32) != expected.view(np.uint32)) & ~(np.isnan(out) & np.isnan(expected))
    assert not wrong.any(), [hex(each) for each in bits[wrong][:8]]


def test_silu_over_the_whole_range(rng):
    anywhere = np.arange(2**16, dtype=np.uint32) << 16 | rng.integers(2**16, size=2**16, dtype=np.uint32)
    where_exp_overflows = np.arange(0xC2B00000, 0xC2B20000, dtype=np.uint32)
    assert_silu_matches_reference(np.concatenate([anywhere, where_exp_overflows, ODD_FLOATS.view(np.uint32)]))


@pytest.mark.slow
@pytest.mark.parametrize("sign", [0, 1])
def test_silu_of_every_value_that_exp_can_change(sign):
    """SiLU is not rounded to 16 bits, so a polynomial that rounded one exponential the wrong way would show."""
    for first in range(0x32800000, 0x43000000, 2**16):
        assert_silu_matches_reference(np.arange(first, first + 2**16, dtype=np.uint32) | np.uint32(sign << 31))
