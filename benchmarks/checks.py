"""Check a call's bits before it is timed. The references are too slow for whole results, so they redo a few rows."""

from unittest import mock

import numpy as np

from quantemu import _kernels, reference
from quantemu.jobs import ConvertJob, ExtremesJob, MatmulJob, MxJob
from quantemu.reference.run import convert_rows, encode, evaluate, whole_rows, windows, write

MOST_CHECKS = 12  # a whole model runs thousands of kernels
DIFFERENT = "the bits differ from the reference's"


def _check_windows(job, every_window, rewrite):
    outputs = [job.out, *([job.store.scales] if hasattr(job.store, "scales") else [])]
    for index in {0, len(every_window) // 2, len(every_window) - 1}:
        rows = every_window[index].rows
        window = every_window[index]._replace(rows=np.unique(rows[[0, len(rows) // 3, -1]]))
        found = [output[:, window.rows].tobytes() for output in outputs]
        rewrite(job, window)
        assert found == [output[:, window.rows].tobytes() for output in outputs], DIFFERENT


def _check_matmul(job):
    _check_windows(
        job,
        list(windows(job)),
        lambda job, window: write(job, window, *encode(evaluate(job, window), job.store, window)),
    )


def _check_convert(job):
    _check_windows(job, list(whole_rows(job)), convert_rows)


def _check_extremes(job):
    found = job.out[:, :1, :1]
    reference.extremes(head := job._replace(x=job.x[:1, : job.tile[0]], out=np.empty_like(found)))
    assert found.tobytes() == head.out.tobytes(), DIFFERENT


def _check_mx_quantize(job):
    x = job.x[:8] if job.x.shape[2] == 1 else job.x[:1, : 2 * job.block]
    found = [output.reshape(-1)[: output.size * x.size // job.x.size] for output in (job.out, job.scales)]
    reference.mx_quantize(head := job._replace(x=x, out=np.empty_like(found[0]), scales=np.empty_like(found[1])))
    assert [each.tobytes() for each in found] == [head.out.tobytes(), head.scales.tobytes()], DIFFERENT


def _check_copy(x, out, *arguments, **options):
    found = out[:1, ..., :40, :]
    reference.copy_elements(x[:1, ..., :40, :], expected := found.copy(), *arguments, **options)
    assert found.tobytes() == expected.tobytes(), DIFFERENT


def _check_job(job, workspace=None):
    checks = {MatmulJob: _check_matmul, ConvertJob: _check_convert, ExtremesJob: _check_extremes}
    (checks | {MxJob: _check_mx_quantize})[type(job)](job)


def check_bits(call):
    """Make a call, and compare what each kernel writes with its reference."""
    checked = []

    def checking(kernel, check):
        def run(*arguments, **options):
            kernel(*arguments, **options)
            if len(checked) < MOST_CHECKS:
                checked.append(check(*arguments, **options))

        return run

    run_job, copy_elements = checking(_kernels.run_job, _check_job), checking(_kernels.copy_elements, _check_copy)
    with mock.patch.multiple(_kernels, run_job=run_job, copy_elements=copy_elements):
        call()
    assert checked, "the call ran no kernel"
