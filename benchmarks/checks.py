"""Check a call's bits before it is timed."""

from unittest import mock

import numpy as np

from quantemu import _kernels, reference
from quantemu.reference.run import encode, evaluate, windows, write


def _check_matmul(job):
    """The twin is too slow for the whole result, so it redoes a few rows of the first, last and middle tiles."""
    tiles = list(windows(job))
    for tile in (tiles[0], tiles[len(tiles) // 2], tiles[-1]):
        window = tile._replace(rows=np.unique(tile.rows[[0, len(tile.rows) // 3, -1]]))
        outputs = [job.out, *([job.store.scales] if hasattr(job.store, "scales") else [])]
        found = [output[..., window.rows, :].tobytes() for output in outputs]
        write(job, window, *encode(evaluate(job, window), job.store, window))
        assert found == [output[..., window.rows, :].tobytes() for output in outputs], "the bits differ from the twin's"


def _check_mx_quantize(job):
    twin = job._replace(out=np.empty_like(job.out), scales=np.empty_like(job.scales))
    reference.mx_quantize(twin)
    assert twin.out.tobytes() == job.out.tobytes(), "the codes differ from the twin's"
    assert twin.scales.tobytes() == job.scales.tobytes(), "the scales differ from the twin's"


def check_bits(call):
    """Make a call, and hold each kernel that it runs to its twin."""
    checked = []

    def checking(kernel, check):
        def run(job, *arguments):
            kernel(job, *arguments)
            check(job)
            checked.append(job)

        return run

    kernels = {
        "matmul": checking(_kernels.matmul, _check_matmul),
        "mx_quantize": checking(_kernels.mx_quantize, _check_mx_quantize),
    }
    with mock.patch.multiple(_kernels, **kernels):
        call()
    assert checked, "the call ran no kernel"
