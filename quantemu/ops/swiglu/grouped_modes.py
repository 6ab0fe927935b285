"""The modes of aclnnGroupedMatmulSwigluQuant: what each takes, how it scales its sums, and an example."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, HIF8, INT4, INT8, INT32, DType
from quantemu.ops.examples import Request
from quantemu.ops.grouped.examples import expert_example
from quantemu.ops.operator import Mode
from quantemu.ops.quant_matmul import arithmetic
from quantemu.ops.quant_matmul.modes import WORD, Scaling
from quantemu.ops.quant_matmul.problem import Inputs, Problem
from quantemu.ops.scale_rules import RowRule

V1, V1_NZ, V2, V2_NZ, TENSOR_LIST = (
    f"aclnnGroupedMatmulSwigluQuant{version}" for version in ("", "WeightNZ", "V2", "WeightNzV2", "WeightNzTensorList")
)
PER_CHANNEL, PER_GROUP, MX = 0, 1, 2  # the values of dequantMode
_FP8, _FP4 = (E4M3, E5M2), (E2M1, E1M2)
_CHOICES = ("m", "k", "n", "experts")


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedSwigluMode(Mode):
    """Dtypes go together in any mix. Those for an ND or an NZ weight are empty if the mode refuses that format."""

    recipe: Callable[[Problem, Inputs], arithmetic.Recipe]  # up to SwiGLU's input
    row_rule: RowRule | None  # None stands for MX
    x: tuple[DType, ...]
    weight_scale: tuple[Any, ...]
    weight: tuple[DType, ...]
    output: tuple[DType, ...]
    nz_x: tuple[DType, ...] | None = None  # None means as beside an ND weight
    nz_weight: tuple[DType, ...] | None = None
    nz_output: tuple[DType, ...] | None = None
    k_multiple: int = 1
    n_multiple: int = 2
    nz_k_multiple: int = 1
    nz_n_multiple: int = 64
    most_k: int | None = None
    needs_transposed: bool = False

    def dtypes(self, key: str, nz: bool) -> tuple[DType, ...]:
        """Return what x, weight or output may be."""
        special = getattr(self, f"nz_{key}") if nz else None
        dtypes: tuple[DType, ...] = getattr(self, key) if special is None else special
        return dtypes

    def multiples(self, nz: bool) -> tuple[int, int]:
        """Return what K and N are multiples of."""
        if nz:
            return max(self.k_multiple, self.nz_k_multiple), self.nz_n_multiple
        return self.k_multiple, self.n_multiple


def _weight_scale_first(problem: Problem, inputs: Inputs) -> arithmetic.Recipe:
    total = arithmetic.integer_sum(inputs) if problem.x1_dtype is INT8 else arithmetic.cube_sum(problem)
    return total, arithmetic.vector_steps(inputs), arithmetic.CAST[FP32]


def _token_scale_first(problem: Problem, inputs: Inputs) -> arithmetic.Recipe:
    total, steps, store = _weight_scale_first(problem, inputs)
    return total, steps[::-1], store


# fmt: off
A8W8_V1 = GroupedSwigluMode("grouped-swiglu-a8w8-v1", "Experts in INT8, then SwiGLU to INT8, first form",
    (ASCEND_910B,), _CHOICES, V1_NZ, recipe=_token_scale_first, row_rule=RowRule.MULTIPLY_VIA_FLOAT16,
    x=(INT8,), weight=(), nz_weight=(INT8,), weight_scale=(FP32, FP16, BF16), output=(INT8,),
    nz_k_multiple=16, nz_n_multiple=32, most_k=65535)
A8W4_V1 = GroupedSwigluMode("grouped-swiglu-a8w4-v1", "Experts in INT8 x INT4, then SwiGLU to INT8, first form",
    (ASCEND_910B,), (*_CHOICES, "nz"), recipe=arithmetic.a8w4, row_rule=RowRule.MULTIPLY_VIA_FLOAT16,
    x=(INT8,), weight=(INT32, INT4), weight_scale=WORD, output=(INT8,), k_multiple=64, n_multiple=32, most_k=19999)
A8W8 = replace(A8W8_V1, name="grouped-swiglu-a8w8", title="Experts in INT8, then SwiGLU to INT8", version=V2_NZ,
    choices=(*_CHOICES, "weight_list"), recipe=_weight_scale_first, row_rule=RowRule.DIVIDE_WITH_INVERSE_LIMIT,
    weight_scale=(FP32,))
A8W4 = replace(A8W4_V1, name="grouped-swiglu-a8w4", title="Experts in INT8 x INT4, then SwiGLU to INT8",
    choices=(*_CHOICES, "nz", "weight_list"))
_INT8 = GroupedSwigluMode("grouped-swiglu-int8", "Experts in INT8, then SwiGLU, per token",
    (ASCEND_950,), (*_CHOICES, "nz", "transpose_x2"), recipe=_weight_scale_first,
    row_rule=RowRule.DIVIDE_WITH_INVERSE_LIMIT,
    x=(INT8,), weight=(INT8,), weight_scale=(FP32, BF16, FP16), output=(INT8, *_FP8, HIF8), nz_output=(INT8,))
_MXFP8 = replace(_INT8, name="grouped-swiglu-mxfp8", title="Experts in MXFP8, then SwiGLU and MX", recipe=arithmetic.mx,
    row_rule=None, x=_FP8, weight=_FP8, weight_scale=(E8M0,), output=_FP8, nz_x=(E4M3,), nz_weight=(E4M3,),
    nz_output=None)
V1_MODES = (A8W8_V1, A8W4_V1)
V2_MODES = (
    A8W8,
    A8W4,
    _INT8,
    replace(_INT8, name="grouped-swiglu-fp8", title="Experts in FP8, then SwiGLU, per token", x=_FP8, weight=_FP8,
        weight_scale=(FP32, BF16), output=(*_FP8, INT8, HIF8), nz_weight=(E4M3,), nz_output=_FP8),
    replace(_INT8, name="grouped-swiglu-hifloat8", title="Experts in HiFloat8, then SwiGLU, per token", x=(HIF8,),
        weight=(HIF8,), weight_scale=(FP32, BF16), output=(HIF8, INT8, *_FP8), nz_output=(HIF8,)),
    _MXFP8,
    replace(_MXFP8, name="grouped-swiglu-mxfp4", title="Experts in MXFP4, then SwiGLU and MX", x=(E2M1,),
        weight=(E2M1,), output=(E2M1, *_FP8), nz_x=_FP4, nz_weight=_FP4, nz_output=(*_FP4, E4M3),
        k_multiple=2, n_multiple=4, nz_n_multiple=128),
    replace(_MXFP8, name="grouped-swiglu-mx-a8w4", title="Experts in MXFP8 x MXFP4, then SwiGLU and MX",
        choices=_CHOICES, version=V2_NZ, recipe=arithmetic.mx_a8w4, x=(E4M3,), weight=(), nz_weight=(E2M1,),
        output=(E4M3,), k_multiple=32, nz_n_multiple=128, needs_transposed=True),
)
# fmt: on


def example(request: Request) -> dict[str, Any]:
    mode: GroupedSwigluMode = request.mode
    nz, is_mx = (
        bool(request.nz or not mode.weight or request.operator in (V1_NZ, V2_NZ, TENSOR_LIST)),
        not mode.row_rule,
    )
    x_dtype, w_dtype, y_dtype = (request.dtype(key, mode.dtypes(key, nz)) for key in ("x", "weight", "output"))
    tensors = {"x1": ("x", x_dtype), "x2": ("weight", w_dtype), "x1Scale": ("xScale", E8M0 if is_mx else FP32)}
    tensors["x2Scale"] = "weightScale", request.dtype("weightScale", mode.weight_scale)
    if INT4 in mode.weight:
        tensors["yOffset"] = "bias" if mode in V1_MODES else "weightAssistMatrix", FP32
    k, n = map(request.size, ("k", "n"), (256, 128), mode.multiples(nz))
    transposed, as_list = (
        request.transpose_x2 or mode.needs_transposed,
        request.weight_list or request.operator == TENSOR_LIST,
    )
    request = replace(request, nz=nz, transpose_x2=transposed, weight_list=as_list)
    call = expert_example(request, Scaling.MX if is_mx else Scaling.CHANNEL, tensors, k, n)
    return call | ({"dequantMode": MX, "quantMode": MX} if is_mx else {}) | {"output": y_dtype}
