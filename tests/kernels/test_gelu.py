"""The compiled GELU on its own."""

import numpy as np
import pytest
from support.gelu_examples import GELU_CHECKSUM, GELU_STEPS, gelu_checksum
from support.kernel_data import ODD_FLOATS
from support.twins import PATHS, running_on

from quantemu import _kernels
from quantemu.formats import BF16
from quantemu.jobs import GELU, CastFloat, ConvertJob
from quantemu.reference.gelu import gelu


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


def test_matches_the_twin_over_the_whole_range(rng):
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
