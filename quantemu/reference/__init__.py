"""Slow, readable NumPy twins of the compiled kernels. They share no arithmetic with them.

The pieces in the submodules are public, so that a result can be traced or recomputed under another rule.
Unlike the kernels, the twins trust the calling thread to round to nearest and to keep subnormals.
"""

from quantemu.reference.run import convert, extremes, matmul, mx_quantize

__all__ = ["convert", "extremes", "matmul", "mx_quantize"]
