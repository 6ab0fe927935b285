"""Memory that can't be had is an error, and the process carries on."""

import ast
import sys

import ml_dtypes
import numpy as np
import pytest
from support.child_python import child_output

import quantemu


def vast(dtype, *shape):
    return np.broadcast_to(np.ones((), dtype), shape)


SIDE = 2**25  # a square of this is more than a process can address
VAST_CALLS = {
    "quant_matmul": lambda: quantemu.quant_matmul(
        vast(np.int8, SIDE, 1), vast(np.int8, 1, SIDE), np.ones(1, np.float32), out_dtype=np.float16
    ),
    "dynamic_quant": lambda: quantemu.dynamic_quant(vast(np.float16, SIDE, SIDE)),
    "dynamic_mx_quant": lambda: quantemu.dynamic_mx_quant(vast(np.float16, SIDE, SIDE)),
    "dynamic_block_quant": lambda: quantemu.dynamic_block_quant(vast(np.float16, SIDE, SIDE)),
    "ascend_quant": lambda: quantemu.ascend_quant(vast(np.float16, SIDE, SIDE), 2.0, 0.0),
    "dynamic_dequant": lambda: quantemu.dynamic_dequant(vast(np.int8, SIDE, SIDE), vast(np.float32, SIDE)),
    "to_nz": lambda: quantemu.to_nz(vast(np.int8, SIDE, SIDE)),
    "pack_int4": lambda: quantemu.pack_int4(vast(ml_dtypes.int4, SIDE, SIDE)),
}


@pytest.mark.parametrize("call", VAST_CALLS)
def test_a_result_beyond_the_address_space(call):
    with quantemu.soc("Ascend950"), pytest.raises(MemoryError):
        VAST_CALLS[call]()


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space, and reads its size from /proc")
def test_every_public_call_as_memory_runs_out(usual_digests):
    """Each call is given more and more room, so that one allocation after another is the first to fail."""
    code = """
        import resource
        from pathlib import Path
        from support.public_calls import digest, digests, public_calls
        digests()  # starts the workers
        usual_limits, found, failures = resource.getrlimit(resource.RLIMIT_AS), {}, 0
        for call in public_calls():
            for room in (0, *(2**power for power in range(14, 28))):
                used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + room, usual_limits[1]))
                try:
                    found[call[0]] = digest(call)
                    break
                except MemoryError:
                    failures += 1
                finally:
                    resource.setrlimit(resource.RLIMIT_AS, usual_limits)
        print((found, failures))
    """
    # With these, glibc asks the system for every large block, instead of reusing freed ones or a reserved arena.
    tight = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "2"}
    found, failures = ast.literal_eval(child_output(code, **tight))
    assert found == usual_digests
    assert failures > len(found) / 2
