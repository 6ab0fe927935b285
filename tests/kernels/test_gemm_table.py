"""Which kernel the dispatcher picks. A wrong choice changes no bit, so only these tests would notice it."""

import numpy as np
import pytest
from support.bitwise import PATHS, running_on
from support.kernel_jobs import grouped_job, job_from_codes, label, matmul_job

from quantemu import _kernels
from quantemu.formats import INT8
from quantemu.jobs import IntegerSum

K_MAJOR, N_MAJOR, NZ = ("dense", True), ("dense", False), ("nz32", False)
# The sum, the rows, k, the weights' layout, and the kernel.
CHOICES = [
    ("int8", 1, 128, K_MAJOR, "int8_gemv_k_major"),
    ("int8", 32, 128, K_MAJOR, "int8_gemv_k_major"),
    ("int8", 33, 128, K_MAJOR, "int8"),
    ("int8", 8, 128, ("nz32", True), "int8_gemv_k_major"),
    ("int8", 1, 96, K_MAJOR, "int8"),
    ("int8", 2, 96, N_MAJOR, "int8_gemv_n_major"),
    ("int8", 16, 96, NZ, "int8_gemv_n_major"),
    ("int8", 2, 100, NZ, "int8"),
    ("int8 blocks", 1, 128, K_MAJOR, "int8"),
    ("mxfp8", 1, 128, N_MAJOR, "fp8_gemv"),
    ("fp8 blocks", 2, 70, K_MAJOR, "fp8_gemv"),
    ("e5m2", 1, 70, K_MAJOR, "fp8_truncating"),
    ("mxfp8", 3, 128, N_MAJOR, "fp8_truncating"),
    ("hifloat8 blocks", 30, 128, K_MAJOR, "fp8_truncating"),
    ("mx a8w4", 8, 128, NZ, "fp8_truncating"),
    ("scaled weights", 8, 128, NZ, "fp8_truncating"),
    ("mxfp8 fp32", 8, 128, NZ, "fp8_fp32"),
    ("mxfp8 rounded", 8, 128, NZ, "float_fallback"),
    ("mxfp4", 8, 128, K_MAJOR, "fp4"),
    ("mxfp4 fp32", 8, 128, K_MAJOR, "fp4"),
]
INT4_GEMV = {
    ("dense", True, 8): "int4_gemv_k_major",
    ("dense", False, 8): "int4_gemv_n_major",
    ("nz64", True): "packed_gemv_k_major",
    ("carrier", False): "packed_gemv_n_major",
}
SOME_PATHS = {"int4", "int4_winograd", "int8_maddubs", *INT4_GEMV.values()}  # not every path has these


@pytest.fixture(params=PATHS, autouse=True)
def path(request):
    with running_on(request.param, 1):
        yield request.param


@pytest.mark.parametrize("choice", CHOICES, ids=label)
def test_the_dispatcher_picks_the_expected_kernel(rng, choice):
    name, m, k, layout, kernel = choice
    assert _kernels.matmul(matmul_job(rng, name, (1, m, 64, k), b_layout=layout)) == [kernel]


@pytest.mark.parametrize(
    ("m", "n", "layout", "kernel"),
    [
        (8, 1024, N_MAJOR, "int8_gemv_n_major"),
        (9, 1024, N_MAJOR, "int8"),
        (9, 1088, N_MAJOR, "int8_gemv_n_major"),
        (9, 1024, NZ, "int8_gemv_n_major"),
    ],
)
def test_plain_weights_whose_rows_share_cache_sets_are_packed_sooner(rng, m, n, layout, kernel):
    assert _kernels.matmul(matmul_job(rng, "int8", (1, m, n, 128), b_layout=layout)) == [kernel]


def test_every_kernel_of_the_table_is_expected_somewhere():
    assert set(_kernels.gemm_kernels()) - SOME_PATHS == {choice[-1] for choice in CHOICES}


@pytest.mark.parametrize("name", ["int4", "split", "offset"])
def test_a_path_offers_its_own_int4_kernel_first(rng, path, name):
    own = {"avx2": ["int4"], "avx512": ["int4_winograd"]}.get(path, [])
    assert _kernels.kernels_for(matmul_job(rng, name, (1, 40, 64, 256))) == [*own, "int8"]


@pytest.mark.parametrize("layout", INT4_GEMV, ids=label)
@pytest.mark.parametrize("name", ["int4", "split", "split whole"])
def test_few_rows_read_int4_weights_in_place(rng, path, name, layout):
    expected = "int8" if path == "portable" else INT4_GEMV[layout]
    assert _kernels.matmul(matmul_job(rng, name, (1, 8, 64, 512), b_layout=layout)) == [expected]


@pytest.mark.parametrize(("m", "spread", "on_avx2"), [(100, 10, "int8_maddubs"), (100, 60, "int8"), (4, 10, None)])
def test_avx2_multiplies_bytes_where_many_rows_have_few_large_values(rng, path, m, spread, on_avx2):
    a = rng.laplace(0, spread, (1, m, 1024)).clip(-128, 127).astype(np.int8).view(np.uint8)
    job = job_from_codes(rng, a, a, (INT8, INT8), IntegerSum())
    expected = "int8_gemv_k_major" if on_avx2 is None else on_avx2 if path == "avx2" else "int8"
    assert _kernels.matmul(job) == [expected]


def test_each_expert_gets_the_kernel_for_its_own_rows(rng):
    job = grouped_job(rng, "int8", (1, 40), 64, 128)
    job = job._replace(b=matmul_job(rng, "int8", (2, 1, 64, 128), b_layout=K_MAJOR).b)
    assert _kernels.matmul(job) == ["int8_gemv_k_major", "int8"]


def test_a_kernel_that_does_not_apply_cannot_be_forced(rng):
    with pytest.raises(ValueError, match="fp4 does not apply"):
        _kernels.matmul(matmul_job(rng, "mxfp8", (1, 2, 64, 64)), kernel="fp4")
