"""Ctrl-C stops a long call. The delay is counted in CPU time, which a busy machine doesn't stretch."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from support.bitwise import running_on

import quantemu
from quantemu import _kernels
from quantemu.formats import E5M2, FP16, INT8
from quantemu.jobs import CastFloat, ConvertJob, CubeSum, IntegerSum, MatmulJob, Operand
from quantemu.ops.quantizers.codes import extremes_job

K = 2**16
ONES = np.broadcast_to(np.ones(K, np.float32), (1, 2**22, K))


def output(m, n):
    return np.lib.stride_tricks.as_strided(np.empty(n, np.float16), (1, m, n), (0, 0, 2))


def product(dtype, rule, m, n):
    line = Operand(np.arange(K).astype(np.uint8) % 123, dtype, 8, np.zeros(1, np.int64), True, 0, 1)
    _kernels.matmul(MatmulJob(line, line, m, n, K, rule, (), CastFloat(FP16), output(m, n)))


def public_product():
    x, weight = np.zeros((2**14, 2**15), np.int8), np.zeros((2**15, 2**15), np.int8)
    with quantemu.soc("Ascend950"):
        quantemu.quant_matmul(x, weight.T, np.ones(1, np.float32), out_dtype=np.float16)


# Each would run for a minute or more. Their operands repeat one line or are untouched pages, so they need no memory.
LONG_CALLS = {
    "int8": lambda: product(INT8, IntegerSum(), 1024, 2**19),
    "one row": lambda: product(INT8, IntegerSum(), 1, 2**25),
    "truncating": lambda: product(E5M2, CubeSum("truncating"), 1024, 2**14),
    "rounded": lambda: product(E5M2, CubeSum("rounded"), 1024, 2**14),
    "convert": lambda: _kernels.convert(ConvertJob(ONES, (), CastFloat(FP16), output(*ONES.shape[1:]))),
    "extremes": lambda: _kernels.run_job(extremes_job(ONES, (), ONES.shape[1:])),
    "quant_matmul": public_product,
}


@pytest.fixture
def press_ctrl_c():
    """Send SIGINT once the process has worked for a while, and yield a list that then holds the CPU time."""
    pressed, done, start = [], threading.Event(), time.process_time()

    def press():
        while not done.wait(0.01):
            if time.process_time() > start + 0.25:
                pressed.append(time.process_time())
                return os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=press)
    thread.start()
    yield pressed
    done.set()
    thread.join()
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("call", LONG_CALLS)
def test_ctrl_c_stops_a_long_call(press_ctrl_c, call, threads):
    with running_on(quantemu.get_isa(), threads):
        with pytest.raises(KeyboardInterrupt):
            LONG_CALLS[call]()
        assert (time.process_time() - press_ctrl_c[0]) / threads < 1.5
        _kernels.run_job(job := extremes_job(ONES[:, :64], (), (64, K)))
    assert job.out[0].item() == 1, "the next call must work"
