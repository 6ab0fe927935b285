"""The compiled casts against ml_dtypes and en_dtypes, and in the rounding modes that only the reference has."""

import numpy as np
import pytest
from support.bitwise import assert_gives, assert_matches_reference
from support.cast_oracles import CHECKED_STORES, cast_inputs, library_codes
from support.kernel_jobs import NARROW_STORES, QUANTIZE_STORES, label, stored_bits
from support.kernel_memory import guarded_codes

from quantemu import _kernels
from quantemu.formats import E2M1, E4M3, E5M2
from quantemu.jobs import ConvertJob, Quantize
from quantemu.reference.casts import to_bytes


@pytest.fixture(scope="module")
def inputs():
    return [values.reshape(1, -1, 512) for values in cast_inputs()]


@pytest.mark.parametrize("store", CHECKED_STORES, ids=label)
def test_against_the_libraries(rng, inputs, store):
    for x in inputs:
        out = guarded_codes(rng, x.shape, stored_bits(store))
        expected = to_bytes(library_codes(x, store), store.dtype).view(out.dtype)
        assert_gives(ConvertJob(x, (), store, out), {"out": expected})


@pytest.mark.parametrize("store", NARROW_STORES + QUANTIZE_STORES, ids=label)
def test_against_the_reference(rng, inputs, store):
    for x in inputs:
        assert_matches_reference(ConvertJob(x, (), store, guarded_codes(rng, x.shape, stored_bits(store))))


@pytest.mark.slow
def test_every_float32_to_the_small_floats():
    """Their ties all lie on bfloat16 values, so one code serves every float32 strictly between two of those."""
    heads = np.arange(2**16, dtype=np.uint32).reshape(-1, 1, 4, 1) << 16
    tails = np.maximum(np.arange(2**16, dtype=np.uint32), 1)
    checks = []
    for dtype, width in [(E4M3, 2**16), (E5M2, 2**16), (E2M1, 2**15)]:
        ends = library_codes((heads | tails[[1, -1]]).view(np.float32), Quantize(dtype))
        assert (ends[..., 0] == ends[..., 1]).all()
        checks.append((Quantize(dtype), np.empty((1, 4, width), np.uint8), to_bytes(ends, dtype)[..., :1]))
    x = np.empty((1, 4, 2**16), np.uint32)
    for index, head in enumerate(heads):
        np.bitwise_or(head, tails, out=x)
        for store, out, expected in checks:
            _kernels.convert(ConvertJob(x.view(np.float32), (), store, out))
            assert (out == expected[index]).all(), f"{store} from {head.min():#x}"
