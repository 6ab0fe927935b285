"""Print the bytes that one call needs beyond its inputs and outputs: `python -m benchmarks.memory NAME`. Linux only."""

import ctypes
import re
import sys
from pathlib import Path

from quantemu.formats import E4M3, INT4, INT8

from . import conversions, experts, workloads

# How to make each call, and its activations' dtype and rows.
CALLS = {
    "INT8 M=1024": (lambda: workloads.int8(1024, "NZ"), INT8, 1024),
    "INT8 M=16": (lambda: workloads.int8(16, "NZ"), INT8, 16),
    "A4W4 M=256": (lambda: workloads.a4w4(256, "NZ"), INT4, 256),
    "MXFP8 M=256": (lambda: workloads.mx_matmul(256, "transposed"), E4M3, 256),
    "Grouped M=1024": (lambda: workloads.grouped((1024,), workloads.SIZE, "NZ"), E4M3, 1024),
    "Expert MLP, W4A8, 1 token": (lambda: experts.emulated("W4A8", 1, count=16), INT8, 8),
    "MX quantize": (workloads.mx_quantize, E4M3, 0),
    "dynamic_quant, transposed": (lambda: conversions.convert("dynamic_quant", True, rows=1024), INT8, 0),
}


def _peak_resident():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def extra_bytes(call):
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _peak_resident()
    result = call()
    return _peak_resident() - before - sum(array.nbytes for array in (result if type(result) is tuple else [result]))


if __name__ == "__main__":
    print(extra_bytes(CALLS[sys.argv[1]][0]().call))
