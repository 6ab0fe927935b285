"""Hold a kernel to its reference on every code path and thread count."""

import os
from contextlib import contextmanager
from itertools import product

import numpy as np
from support.kernel_memory import GUARD

from quantemu import _kernels, reference
from quantemu.formats import INT4
from quantemu.jobs import MatmulJob, MxJob

# A forced path is the only one tested. That is how the emulated runs spend their time on theirs.
PATHS = (_kernels.get_isa(),) if os.environ.get("QUANTEMU_ISA") else tuple(_kernels.available_isas())


@contextmanager
def running_on(path, threads, crossing=False):
    before = _kernels.get_isa(), _kernels.get_num_threads(), _kernels.swap_crossing(crossing)
    _kernels.set_isa(path)
    _kernels.set_num_threads(threads)
    try:
        yield
    finally:
        _kernels.set_isa(before[0])
        _kernels.set_num_threads(before[1])
        _kernels.swap_crossing(before[2])


def _outputs(job):
    scales = job.scales if isinstance(job, MxJob) else getattr(getattr(job, "store", None), "scales", None)
    return {"out": job.out} if scales is None else {"out": job.out, "scales": scales}


def results(module, job, **options):
    """Run a job with guarded outputs. Return copies of them, and of their whole buffers, as integers."""
    outputs = _outputs(job)
    for output in outputs.values():
        output.base[...] = GUARD
    module.run_job(job, **options)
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
    crossings = (False, True) if isinstance(job, MatmulJob) and job.b.dtype is INT4 else (False,)
    for path, threads, crossing in product(PATHS, (1, 2), crossings):
        with running_on(path, threads, crossing):
            if fault := difference(results(_kernels, job, **options), expected):
                faults.append(f"{path}, {threads} thread(s), {crossing=}: {fault}")
    if faults:
        raise AssertionError("\n".join([*faults, describe(job)]))


def assert_matches_reference(job, **options):
    __tracebackhide__ = True
    assert_gives(job, results(reference, job), **options)
