"""SwiGLU, alone or between a matmul and a quantizer.

Each row is cut in two, and SiLU of one half multiplies the other.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import (
    as_if_nz,
    computed,
    group_tensor,
    input_tensor,
    is_python_integers,
    numbers_tensor,
    refuse_integer_bias,
)
from quantemu.api.quant_matmul import check_words, side_input
from quantemu.chips import ASCEND_910B, ASCEND_950, current_target
from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E4M3, E8M0, FP32, HIF8, INT4, INT8, INT32
from quantemu.ops.checks import check_choice, check_rank
from quantemu.ops.operator import Operator
from quantemu.ops.quant_matmul.arithmetic import a8w4
from quantemu.ops.swiglu.dequant import DEQUANT_SWIGLU_QUANT
from quantemu.ops.swiglu.grouped import GROUPED_SWIGLU, GROUPED_SWIGLU_NZ, with_limit
from quantemu.ops.swiglu.grouped_modes import A8W4, A8W8, A8W8_V1, MX, PER_CHANNEL, PER_GROUP, V2_MODES
from quantemu.ops.swiglu.plain import SWIGLU
from quantemu.tensor import NzWeight, as_dtype, as_int, required

Array = NDArray[Any]


def swiglu(x: Array, axis: int = -1) -> Array:
    """Cut x in two along `axis`, and return SiLU of the first half times the second, as aclnnSwiGlu does."""
    return np.asarray(computed(SWIGLU, x=input_tensor(x, "x"), dim=axis)[0])


def dequant_swiglu_quant(
    x: Array,
    weight_scale: ArrayLike | None = None,
    x_scale: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    quant_scale: ArrayLike | None = None,
    quant_offset: ArrayLike | None = None,
    group_counts: ArrayLike | None = None,
    activate_left: bool = True,
    quant_mode: str = "dynamic",
    dtype: Any = "int8",
    round_mode: str | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Array, Array]:
    """Scale a matmul's int32 sums, apply SwiGLU and quantize, as aclnnDequantSwigluQuantV2 does.

    `x` is (..., 2H). An int32 one needs `weight_scale`, (2H,), and may have `x_scale`, one for each row, and `bias`.
    `group_counts` gives each of G experts its number of rows; the scales and the bias then have a first axis of G.
    `quant_scale`, (H,), multiplies before a "dynamic" scale is found, and is itself the scale in "static" mode.
    The last three arguments count only when `swiglu_mode` is not 0.

    Returns the codes, (..., H), and the float32 scales, (...). Rows that no expert owns, and static scales, are zeros.
    """
    if is_python_integers(bias, "bias"):
        refuse_integer_bias(bias)
    out = as_dtype(dtype, "dtype")
    return computed(
        DEQUANT_SWIGLU_QUANT,
        x=input_tensor(x, "x"),
        weightScaleOptional=numbers_tensor(weight_scale, "weight_scale"),
        activationScaleOptional=numbers_tensor(x_scale, "x_scale"),
        biasOptional=numbers_tensor(bias, "bias"),
        quantScaleOptional=numbers_tensor(quant_scale, "quant_scale"),
        quantOffsetOptional=numbers_tensor(quant_offset, "quant_offset"),
        groupIndexOptional=None if group_counts is None else group_tensor(group_counts, "group_counts"),
        activateLeft=activate_left,
        quantModeOptional=quant_mode,
        dstType=out,
        roundModeOptional="round" if round_mode is None and out is HIF8 else round_mode,
        swigluMode=swiglu_mode,
        clampLimit=clamp_limit,
        gluAlpha=glu_alpha,
        gluBias=glu_bias,
    )


@cache
def _grouped_operator(nz: bool, version: int, corrects: bool) -> Operator:
    """Return V2 with a limit, and float scales for A8W4. It may have the first form's bits, or find the correction."""
    operator = GROUPED_SWIGLU_NZ if nz else GROUPED_SWIGLU
    int4 = replace(A8W4, recipe=partial(a8w4, corrects=corrects), weight_scale=(*A8W4.weight_scale, FP32))
    changed = {A8W8: A8W8_V1 if version == 1 else A8W8, A8W4: int4}
    return replace(
        operator,
        parameters=with_limit(operator.parameters),
        modes=tuple(changed.get(mode, mode) for mode in V2_MODES),
        chips=(ASCEND_910B,) if version == 1 else operator.chips,
    )


def grouped_matmul_swiglu_quant(
    x: Array,
    weight: Array | NzWeight,
    x_scale: ArrayLike,
    weight_scale: ArrayLike,
    group_list: ArrayLike,
    *,
    group_list_type: int = 0,
    out_dtype: Any = None,
    version: int = 2,
    limit: float = 0.0,
    correction: ArrayLike | None = None,
    dequant_dtype: Any = "float32",
    x_dtype: Any = None,
    weight_dtype: Any = None,
) -> tuple[Array, Array]:
    """Multiply each expert's rows by its weight, apply SwiGLU and quantize, as aclnnGroupedMatmulSwigluQuantV2 does.

    `x` is (M, K) and `weight` is (E, K, N), as an array with any strides or from `to_nz`. The first N/2 columns are
    activated. `group_list` gives the end of each expert's rows, or with `group_list_type=1` their count.

    Args:
        x_scale: (M,), or E8M0 (M, ceil(K/64), 2) for MX.
        weight_scale: (E, N); (E, G, N) for an int4 weight in groups; E8M0 (E, ceil(K/64), N, 2) for MX.
        version: 1 gives the bits of Ascend910B's first form, which vllm-ascend runs for int8 weights.
        limit: If positive, it clamps both halves before SwiGLU, as vllm-ascend's Ascend910B kernels do.
        correction: For an int4 weight, the (E, N) that a checkpoint stores: 8 * the sum over K of weight * scale.
            By default it is worked out, which takes a pass over the weights of the experts that have rows.
        dequant_dtype: What Ascend950 rounds SwiGLU's result to before it finds a row's scale.
        x_dtype, weight_dtype: What an array of uint8 codes holds.

    Returns the codes, (M, N/2) of `out_dtype` (by default x's), and their scales: float32 (M,), or E8M0
    (M, ceil(N/128), 2). Rows that no expert owns are zeros in both.
    """
    rows, weights = input_tensor(x, "x", x_dtype), input_tensor(weight, "weight", weight_dtype)
    check_rank(weights, "weight", 3)
    form = check_choice(as_int(version, "version"), "version", (1, 2))
    chip = current_target(ASCEND_910B if form == 1 else None).chip
    scales = required(side_input(weight_scale, "weight_scale"), "weight_scale")
    mode, is_int4 = MX if scales.dtype is E8M0 else PER_CHANNEL, weights.dtype in (INT4, INT32)
    corrections = numbers_tensor(correction, "correction")
    if is_int4:
        check_words(scales, "weight_scale")
        mode = PER_GROUP if scales.ndim == 3 else PER_CHANNEL
        zeros = np.broadcast_to(np.float32(0), (weights.shape[0], scales.shape[-1]))
        corrections = corrections or input_tensor(zeros, "correction")
    elif correction is not None:
        raise AclnnError(f"correction is for an int4 weight only, got one of {weights.dtype.name}")
    pair = rows.dtype, weights.dtype
    needs_nz = pair == (E4M3, E2M1) or E1M2 in pair if chip is ASCEND_950 else weights.dtype is INT8
    weights = as_if_nz(weights) if needs_nz else weights
    rounded_to = as_dtype(dequant_dtype, "dequant_dtype")
    if chip is ASCEND_910B:
        check_choice(rounded_to, "dequant_dtype", (FP32,), f"on {chip}")
    return computed(
        _grouped_operator(weights.desc.is_nz, form, correction is None),
        x=rows,
        weight=[weights],
        weightScale=[scales],
        weightAssistMatrix=corrections and [corrections],
        xScale=side_input(x_scale, "x_scale"),
        groupList=group_tensor(group_list, "group_list"),
        dequantMode=mode,
        dequantDtype=int(rounded_to),
        quantMode=mode,
        groupListType=group_list_type,
        swigluLimit=limit,
        output=rows.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
    )
