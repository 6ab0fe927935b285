"""Slow, readable NumPy references for the compiled kernels. They share no arithmetic with them.

The pieces in the submodules are public, so that a result can be traced or recomputed under another rule.
Unlike the kernels, they trust the calling thread to round to nearest and to keep subnormals.
"""

from quantemu.reference.copies import copy_elements
from quantemu.reference.run import convert, extremes, matmul, mx_quantize, run_job

__all__ = ["convert", "copy_elements", "extremes", "matmul", "mx_quantize", "run_job"]
