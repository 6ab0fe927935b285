"""Each entry of the table of GEMM kernels by itself, to show where it pays. See docs/kernels.md."""

from functools import partial
from unittest import mock

import pytest

from quantemu import _kernels

from . import workloads

SIZES = {"k": 1024, "n": 1024}
# A kernel is timed on the first of these that it applies to. Each takes the number of rows.
WORKS = {
    "INT8 transposed": partial(workloads.int8, layout="transposed", **SIZES),
    "INT8 NZ": partial(workloads.int8, layout="NZ", **SIZES),
    "A4W4 transposed": partial(workloads.a4w4, layout="transposed"),
    "A4W4 NZ": partial(workloads.a4w4, layout="NZ"),
    "MXFP8": partial(workloads.mx_matmul, layout="transposed", **SIZES),
    "MXFP8 fp32": partial(workloads.mx_matmul, layout="transposed", accumulator="fp32", **SIZES),
    "MXFP4": partial(workloads.mx_matmul, layout="transposed", dtype="float4_e2m1fn", **SIZES),
}


def job_of(work):
    with mock.patch.object(_kernels, "run_job") as run_job:
        work.call()
    return run_job.call_args.args[0]


@pytest.mark.benchmark(max_time=0.1, min_rounds=2)
@pytest.mark.parametrize("rows", [1, 4, 64])
@pytest.mark.parametrize("kernel", _kernels.gemm_kernels())
def test_gemm_kernel(benchmark, kernel, rows):
    for name, make in WORKS.items():
        if kernel in _kernels.kernels_for(job := job_of(make(rows))):
            benchmark.group = f"Kernels on {name}, M={rows}"
            assert benchmark(_kernels.matmul, job, kernel=kernel) == [kernel]
            return
    pytest.skip("it applies to none of the works with so many rows")
