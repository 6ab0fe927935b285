"""Compare a job's result with the reference's bit for bit, on every code path, thread count and GEMM kernel."""

import os
from contextlib import contextmanager

import numpy as np
from support.kernel_memory import GUARD

from quantemu import _kernels, reference
from quantemu.jobs import MatmulJob, MxJob

# A forced path is the only one tested. That is how the emulated runs spend their time on theirs.
PATHS = (_kernels.get_isa(),) if os.environ.get("QUANTEMU_ISA") else tuple(_kernels.available_isas())


@contextmanager
def running_on(path, threads):
    before = _kernels.get_isa(), _kernels.get_num_threads()
    _kernels.set_isa(path)
    _kernels.set_num_threads(threads)
    try:
        yield
    finally:
        _kernels.set_isa(before[0])
        _kernels.set_num_threads(before[1])


def _outputs(job):
    scales = job.scales if isinstance(job, MxJob) else getattr(getattr(job, "store", None), "scales", None)
    return {"out": job.out} if scales is None else {"out": job.out, "scales": scales}


def results(module, job, kernel=None, **options):
    """Run a job with guarded outputs. Return copies of them, and of their whole buffers, as integers."""
    outputs = _outputs(job)
    for output in outputs.values():
        output.base[...] = GUARD
    if kernel is None:
        module.run_job(job, **options)
    else:
        assert set(module.matmul(job, kernel=kernel, **options)) <= {kernel}
    copies = {name: output.view(f"u{output.itemsize}").copy() for name, output in outputs.items()}
    return copies | {f"the buffer around {name}": output.base.copy() for name, output in outputs.items()}


def difference(found, expected):
    """Describe the first result that differs, or return None."""
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            return f"{name} has shape {found[name].shape}, not {wanted.shape}"
        wrong = np.argwhere(found[name] != wanted)
        if len(wrong):
            first = [tuple(index) for index in wrong[:4].tolist()]
            details = ", ".join(f"{index} is {found[name][index]:#x}, not {wanted[index]:#x}" for index in first)
            return f"{len(wrong)} of {wanted.size} in {name} differ: {details}"
    return None


def describe(value):
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}/{list(value.strides)}"
    if hasattr(value, "_fields"):
        fields = (f"{name}={describe(each)}" for name, each in value._asdict().items() if each is not None)
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    return getattr(value, "name", str(value))


def assert_gives(job, expected, **options):
    __tracebackhide__ = True
    faults = []
    for path in PATHS:
        with running_on(path, 1):
            forced = _kernels.kernels_for(job) if isinstance(job, MatmulJob) else [None]
        # The dispatcher's own choice runs on two threads, and each kernel that applies on one.
        for threads, kernel in [(2, None), *((1, name) for name in forced)]:
            with running_on(path, threads):
                if fault := difference(results(_kernels, job, kernel, **options), expected):
                    faults.append(f"{path}, {threads} thread(s), {kernel=}: {fault}")
    if faults:
        raise AssertionError("\n".join([*faults, describe(job)]))


def assert_matches_reference(job, **options):
    __tracebackhide__ = True
    assert_gives(job, results(reference, job), **options)
