"""The compiled kernels. They carry out the records of `quantemu.jobs`, and know nothing of operators or chips."""

from quantemu._kernels.copies import copy_elements
from quantemu._kernels.elementwise import convert, extremes
from quantemu._kernels.gemm import gemm_kernels, kernels_for, matmul, workspace_size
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
)
from quantemu.jobs import Bytes, ConvertJob, ExtremesJob, Job, MatmulJob

__all__ = [
    "HAS_OPENMP",
    "MAX_THREADS",
    "available_isas",
    "convert",
    "copy_elements",
    "extremes",
    "gemm_kernels",
    "get_isa",
    "get_num_threads",
    "ieee_mode",
    "kernels_for",
    "matmul",
    "measure_peak",
    "mx_quantize",
    "run_job",
    "set_isa",
    "set_num_threads",
    "workspace_size",
]


def run_job(job: Job, workspace: Bytes | None = None) -> None:
    """Carry out a job of any kind. Only a matmul uses the workspace."""
    if isinstance(job, MatmulJob):
        matmul(job, workspace)
    elif isinstance(job, ConvertJob):
        convert(job)
    elif isinstance(job, ExtremesJob):
        extremes(job)
    else:
        mx_quantize(job)
