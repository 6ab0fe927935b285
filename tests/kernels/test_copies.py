"""The kernel that moves elements between layouts."""

import numpy as np
import pytest
from support.bitwise import PATHS, running_on
from support.kernel_memory import GUARD, choose, guarded, scattered

from quantemu import _kernels, reference
from quantemu.layouts import ceil_div

every_view = pytest.mark.parametrize("view", ["dense", "transposed", "reversed", "spaced", "unaligned"])
SHAPES = [(1, 1, 2), (3, 5, 6), (1, 64, 64), (2, 67, 130), (1, 300, 2), (1, 2, 70002), (1, 530, 650)]


def noise(rng, shape, width, view):
    values = rng.integers(0, 256, (*shape[:-1], shape[-1] * width), np.uint8).view(f"u{width}")
    # Only the last two axes change places, as in a transposed weight.
    if view == "transposed":
        return scattered(rng, values.swapaxes(-1, -2), "dense").swapaxes(-1, -2)
    return scattered(rng, values, view)


def assert_copies_like_reference(rng, x, shape, **packing):
    gap, offset = choose(rng, [(0, 64), (0, 65), (3, 67)])
    expected, found = (guarded(shape, x.dtype, gap, offset) for _ in range(2))
    reference.copy_elements(x, expected, **packing)
    assert (expected.base != GUARD).any()
    for path in PATHS:
        for threads in (1, 2):
            found.base[...] = GUARD
            with running_on(path, threads):
                _kernels.copy_elements(x, found, **packing)
            assert np.array_equal(found.base, expected.base), (path, threads, x.shape, x.strides, shape)


@every_view
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_elements_of_every_width(rng, view, width):
    for p, m, n in SHAPES:
        strips = (p, ceil_div(n, 32 // width), m + 3, 32 // width)
        assert_copies_like_reference(rng, noise(rng, (p, m, n), width, view), (p, m, n))
        assert_copies_like_reference(rng, noise(rng, (p, m, n), width, view), strips)
        assert_copies_like_reference(rng, noise(rng, strips, width, view), (p, m, n))


@every_view
@pytest.mark.parametrize("c0", [16, 32, 64])
def test_nibbles(rng, view, c0):
    for p, m, n in SHAPES:
        for packed in [(p, m, n // 2), (p, ceil_div(n, c0), m + 3, c0 // 2)]:
            assert_copies_like_reference(rng, noise(rng, (p, m, n), 1, view), packed, out_packed=True)
            assert_copies_like_reference(rng, noise(rng, packed, 1, view), (p, m, n), x_packed=True)


@pytest.mark.parametrize(
    ("x", "out", "packing"),
    [
        (np.zeros((2, 4, 4), np.uint8), np.zeros((1, 4, 4), np.uint8), {}),
        (np.zeros((1, 4, 4), np.uint16), np.zeros((1, 4, 4), np.uint8), {}),
        (np.zeros((1, 4, 4), np.uint8), np.zeros((1, 4, 8), np.uint8)[..., ::2], {}),
        (np.zeros((1, 4, 4), np.uint8), np.broadcast_to(np.zeros(4, np.uint8), (1, 4, 4)), {}),
        (np.zeros((1, 4, 3), np.uint8), np.zeros((1, 4, 2), np.uint8), {"out_packed": True}),
        (np.zeros((1, 4, 4), np.uint16), np.zeros((1, 4, 8), np.uint16), {"x_packed": True}),
        (np.zeros((1, 4, 4), object), np.zeros((1, 4, 4), object), {}),
        (np.zeros((4, 4), np.uint8), np.zeros((4, 4), np.uint8), {}),
    ],
)
def test_arrays_that_do_not_fit_are_refused(x, out, packing):
    with pytest.raises(ValueError, match="copy"):
        _kernels.copy_elements(x, out, **packing)
