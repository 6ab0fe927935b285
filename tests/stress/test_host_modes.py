"""The host's rounding mode and flush-to-zero neither reach a result nor get changed."""

import ast
import ctypes
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from support.bitwise import PATHS, assert_gives, results, running_on
from support.child_python import child_output
from support.kernel_data import floats
from support.kernel_jobs import SUMS, extremes_job, matmul_job, step, stored_bits, with_gelu, with_store
from support.kernel_memory import guarded_codes
from support.public_calls import digests

import quantemu
from quantemu import _kernels, reference
from quantemu.formats import BF16, E4M3, FP16, FP32, INT8
from quantemu.jobs import CastFloat, ConvertJob, Op, Quantize

# Which 32-bit word of glibc's fenv_t is the control register, and the bits that select each mode.
CONTROL = {
    "x86_64": (7, {"flush": 0x8040, "down": 0x2000, "up": 0x4000, "toward zero and flush": 0xE040}),
    "aarch64": (0, {"flush": 1 << 24, "down": 2 << 22, "up": 1 << 22, "toward zero and flush": 7 << 22}),
}
if platform.libc_ver()[0] != "glibc" or platform.machine() not in CONTROL:
    pytest.skip("the layout of fenv_t is not known here", allow_module_level=True)
WORD, MODES = CONTROL[platform.machine()]
MODE_BITS = MODES["toward zero and flush"]
libm = ctypes.CDLL("libm.so.6")

every_mode = pytest.mark.parametrize("mode", MODES)


def swap_mode(bits=None):
    """Return this thread's mode bits, and set new ones if given."""
    environment = (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    before = environment[WORD] & MODE_BITS
    if bits is not None:
        environment[WORD] ^= before ^ bits
        libm.fesetenv(environment)
    return before


def on_the_team(function):
    """Call a function on this thread and on its OpenMP worker, as another library in the process might."""
    modules = [module for name, module in sys.modules.items() if name.startswith("quantemu._kernels.")]
    libraries = [ctypes.CDLL(module.__file__) for module in modules if module.__file__.endswith(".so")]
    parallel = next((library.GOMP_parallel for library in libraries if hasattr(library, "GOMP_parallel")), None)
    seen = {}
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.update({threading.get_ident(): function()}))
    if parallel:
        parallel(task, None, 2, 0)
    else:
        task(None)
    return seen


@contextmanager
def host_mode(mode):
    on_the_team(lambda: swap_mode(MODES[mode]))
    try:
        yield
    finally:
        left = on_the_team(lambda: swap_mode(0))
    assert set(left.values()) == {MODES[mode]}, "a thread's mode was changed"


def probe():
    return (np.array([1e-30, 1, 5], np.float32) / np.array([1e10, 3, 3], np.float32)).tobytes()


@every_mode
def test_the_modes_do_change_arithmetic_except_under_ieee_mode(mode):
    usual = probe()
    with host_mode(mode):
        changed = probe()
        with _kernels.ieee_mode():
            shielded = probe()
    assert changed != usual == shielded


@pytest.fixture(scope="module")
def jobs():
    rng = np.random.default_rng(0)
    made = []
    for name in SUMS:
        tiny = step(rng, (1, 40, 256), Op.MULTIPLY, "column", np.resize([1, 1e-41], 256))
        made.append(with_store(rng, matmul_job(rng, name, (1, 40, 256, 256)), CastFloat(FP32), (tiny,)))
    job = matmul_job(rng, "mxfp8", (1, 64, 512, 128))
    made.append(with_gelu(rng, job))
    x = floats(rng, (1, 512, 1024), np.resize([30, 1e-6, 1e-39], (512, 1)))
    steps = (step(rng, x.shape, Op.DIVIDE, "column"),)
    for store in (CastFloat(FP16), CastFloat(BF16), Quantize(INT8), Quantize(E4M3)):
        made.append(ConvertJob(x, steps, store, guarded_codes(rng, x.shape, stored_bits(store))))
    made.append(extremes_job(x, steps, (1, 64)))
    return [(job, results(reference, job)) for job in made]


@every_mode
def test_kernels(jobs, mode):
    with host_mode(mode):
        for job, expected in jobs:
            assert_gives(job, expected)


@every_mode
@pytest.mark.parametrize("path", PATHS)
def test_the_public_api(usual_digests, mode, path):
    with running_on(path, 2), host_mode(mode):
        found = digests()
    assert found == usual_digests


@every_mode
def test_a_thread_whose_workers_do_not_exist_yet(usual_digests, mode):
    def in_new_thread():
        swap_mode(MODES[mode])
        return digests(), swap_mode()

    with running_on(quantemu.get_isa(), 2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_new_thread).result() == (usual_digests, MODES[mode])


@every_mode
def test_a_failed_call_leaves_the_mode_too(mode):
    with host_mode(mode), pytest.raises(quantemu.AclnnError):
        quantemu.dynamic_mx_quant(np.ones((2, 64), np.float32), block_size=7)


@every_mode
def test_importing_and_first_calls_under_the_mode(usual_digests, mode):
    """Tables and constants that are worked out once must not take on the mode of that moment."""
    code = f"""
        import ctypes, ml_dtypes, numpy.random
        libm, usual, changed = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
        libm.fegetenv(usual), libm.fegetenv(changed)
        changed[{WORD}] |= {MODES[mode]}
        libm.fesetenv(changed)
        import quantemu
        libm.fesetenv(usual)
        from support.public_calls import digests, public_calls
        public_calls()
        libm.fesetenv(changed)
        print(digests())
    """
    assert ast.literal_eval(child_output(code)) == usual_digests
