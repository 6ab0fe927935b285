"""The kernel jobs behind a case."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case
from quantemu.jobs import MatmulJob
from quantemu.ops.grouped import GroupedPlan
from quantemu.ops.quant_matmul import QuantMatmulPlan
from quantemu.ops.quantizers.base import Quantizer, QuantizerPlan
from quantemu.ops.quantizers.block import BlockQuantizer
from quantemu.ops.quantizers.dynamic import DynamicQuantizer


def matmul_job(case: Case, *, cut_scales: bool = True) -> MatmulJob | None:
    """Return None if the operator is no matmul or has nothing to do. A grouped job has only the rows that are owned."""
    plan, _ = case.plan()
    if isinstance(plan, QuantMatmulPlan):
        return plan.job(cut_scales=cut_scales)
    if isinstance(plan, GroupedPlan) and not plan.operation.is_empty and (ends := plan.operation.row_ends())[-1]:
        y, y_scale = (result.allocate(zeros=True)[: ends[-1]] for result in plan.operation.results)
        return plan.operation.job(y, y_scale, ends)
    return None


def quantizer_of(case: Case) -> Quantizer | None:
    """Return None if the operator is no quantizer or has nothing to do."""
    plan, _ = case.plan()
    return plan.quantizer if isinstance(plan, QuantizerPlan) and plan.quantizer.x.desc.size else None


def scale_owners(quantizer: Quantizer) -> NDArray[Any] | None:
    """Return, in the shape of x, each element's flat position in the float32 scales that a quantizer works out."""
    if not isinstance(quantizer, BlockQuantizer | DynamicQuantizer):
        return None
    shape, scales = quantizer.x.shape, quantizer.results[1].shape
    owners = np.arange(np.prod(scales)).reshape(scales)
    if isinstance(quantizer, BlockQuantizer):
        rows, columns = (np.arange(length) // size for length, size in zip(shape[-2:], quantizer.tile, strict=True))
        return owners[..., rows[:, None], columns]
    return np.broadcast_to(np.expand_dims(owners, -2 if quantizer.mode == "perchannel" else -1), shape)
