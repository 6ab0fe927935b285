"""A matmul under some hypothesis, and how to run it on the kernels."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantemu import _kernels
from quantemu.diagnosis.outputs import Output
from quantemu.diagnosis.slices import problems, stored_dtype, take_depth, take_rows
from quantemu.formats import ELEMENTS, FP32, DType
from quantemu.jobs import MX_BLOCK, CastFloat, ConvertJob, Floats, MatmulJob, MxJob, MxQuantize, Quantize
from quantemu.layouts import unpack_nibbles
from quantemu.reference.activations import gelu_quotient
from quantemu.reference.trace import Indices


class Model(NamedTuple):
    """A job, and the departures from it that a job cannot express."""

    job: MatmulJob
    part_depth: int = 0  # k is summed in parts of this length, which are then added in float32
    skips_bfloat16: bool = False  # GELU's float32 result is quantized as it is
    truncates: bool = False  # the 16-bit store rounds toward zero

    def changed(self, **fields: Any) -> "Model":
        return self._replace(job=self.job._replace(**fields))

    def rows(self, rows: Indices | None) -> "Model":
        return self if rows is None else self._replace(job=take_rows(self.job, rows))

    def run(self) -> Output:
        """Return the result as (problems, m, n)."""
        job = self.job
        if self.truncates:
            return _toward_zero(self._replace(truncates=False))
        if self.skips_bfloat16:
            return _quantize_quotients(job)
        out = _allocate(job, stored_dtype(job))
        if self.part_depth:
            parts = (take_depth(job, at, min(at + self.part_depth, job.k)) for at in range(0, job.k, self.part_depth))
            total = float_sums(next(parts))
            for part in parts:
                total += float_sums(part)
            assert isinstance(job.store, CastFloat)
            _kernels.convert(ConvertJob(total, job.steps, job.store, out))
            return _output(job, out)
        if isinstance(job.store, MxQuantize):
            scales = np.zeros((1, job.m, job.n // MX_BLOCK), np.uint8)
            _kernels.matmul(job._replace(out=out, store=job.store._replace(scales=scales)))
            return _output(job, out, np.repeat(scales, MX_BLOCK, axis=-1))
        _kernels.matmul(job._replace(out=out))
        return _output(job, out)


def _toward_zero(model: Model) -> Output:
    """Take one step back wherever rounding to nearest went away from zero."""
    nearest, exact = model.run(), model.changed(store=CastFloat(FP32)).run()
    return replace(nearest, codes=nearest.codes - (np.abs(nearest.values()) > np.abs(exact.values())))


def float_sums(job: MatmulJob) -> Floats:
    """Return the sums as the first step, or GELU, sees them."""
    out = _allocate(job, FP32).view(np.float32)
    _kernels.matmul(job._replace(steps=(), store=CastFloat(FP32), out=out))
    return out


def _allocate(job: MatmulJob, dtype: DType) -> NDArray[Any]:
    bits = ELEMENTS[dtype].bits
    return np.zeros((problems(job), job.m, job.n // 2 if bits == 4 else job.n), f"uint{max(bits, 8)}")


def _output(job: MatmulJob, out: NDArray[Any], scales: NDArray[np.uint8] | None = None) -> Output:
    dtype = stored_dtype(job)
    return Output("", dtype, unpack_nibbles(out) if ELEMENTS[dtype].bits == 4 else out, scales)


def _quantize_quotients(job: MatmulJob) -> Output:
    store = job.store
    assert isinstance(store, MxQuantize)
    values = float_sums(job)[0]
    for begin in range(0, job.m, 16):
        values[begin : begin + 16] = gelu_quotient(values[begin : begin + 16])
    out, groups = _allocate(job, store.dtype), job.n // store.group
    scales = np.zeros((job.m, -(-groups // 2), 1, 2), np.uint8)
    _kernels.mx_quantize(MxJob(values[..., None], store.group, store.rule, Quantize(store.dtype), out, scales))
    return _output(job, out, np.repeat(scales.reshape(1, job.m, -1)[..., :groups], store.group, axis=-1))
