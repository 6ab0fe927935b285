"""The compiled kernels. They carry out the records of `quantemu.jobs`, and know nothing of operators or chips."""

from quantemu._kernels.elementwise import convert, extremes, gelu
from quantemu._kernels.gemm import matmul, workspace_size
from quantemu._kernels.mx import mx_quantize
from quantemu._kernels.runtime import (
    HAS_OPENMP,
    MAX_THREADS,
    available_isas,
    get_isa,
    get_num_threads,
    ieee_mode,
    measure_peak,
    set_isa,
    set_num_threads,
    swap_crossing,
)

__all__ = [
    "HAS_OPENMP",
    "MAX_THREADS",
    "available_isas",
    "convert",
    "extremes",
    "gelu",
    "get_isa",
    "get_num_threads",
    "ieee_mode",
    "matmul",
    "measure_peak",
    "mx_quantize",
    "set_isa",
    "set_num_threads",
    "swap_crossing",
    "workspace_size",
]
