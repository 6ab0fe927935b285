"""The grouped matmuls in one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import (
    as_if_nz,
    computed,
    group_tensor,
    input_tensor,
    is_python_integers,
    refuse_integer_bias,
    reshaped,
)
from quantemu.api.quant_matmul import check_words, side_input
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, E8M0, FP32, INT4, INT8, INT32, INT64, DType
from quantemu.ops.checks import check_dtype
from quantemu.ops.grouped.experts import check_alike, code_dtype
from quantemu.ops.grouped.gelu_quant import GELU_QUANT
from quantemu.ops.grouped.group_list import COUNTS, ENDS, row_ends
from quantemu.ops.grouped.matmul.arithmetic import a8w4
from quantemu.ops.grouped.matmul.modes import MODES, GroupedMode
from quantemu.ops.grouped.matmul.operator import GROUPED_MATMUL, GROUPED_MATMUL_NZ
from quantemu.ops.quant_matmul.modes import WORD
from quantemu.tensor import NzWeight, Tensor, as_bool, as_dtype, as_int, required

Weight = NDArray[Any] | NzWeight


def _lenient(mode: GroupedMode) -> GroupedMode:
    """Return the mode as if the weight's layout, the scale words and A8W4's correction had been prepared for it."""
    if mode.splits_x:
        mode = replace(mode, recipe=partial(a8w4, corrects=True))
    only_words = mode.out == (INT8,) or mode.pairs[0][1] is INT4
    return replace(mode, any_layout=True, scale=(*mode.scale, FP32) if only_words else mode.scale)


_ND, _NZ = (replace(version, modes=tuple(map(_lenient, MODES))) for version in (GROUPED_MATMUL, GROUPED_MATMUL_NZ))


def _holds_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(part, np.ndarray) for part in value)


def _like_weights(value: Any, name: str, is_list: bool, numbers: DType = FP32) -> list[Tensor]:
    """Return a stack or a sequence of the experts' side inputs in whichever of those forms the weights have."""
    if value is None:
        return []
    is_split = _holds_arrays(value) or (is_list and (isinstance(value, list | tuple) or np.ndim(value) > 0))
    parts = [
        required(side_input(part, name, numbers), f"each entry of {name}") for part in (value if is_split else [value])
    ]
    if is_list or not is_split:
        return parts
    check_alike(tuple(part.desc for part in parts), name)
    return [input_tensor(np.stack([part.array(name) for part in parts]), name)]


def grouped_matmul(
    x: NDArray[Any],
    weight: Weight | Sequence[Weight],
    x_scale: Any,
    weight_scale: Any,
    group_list: ArrayLike,
    *,
    out_dtype: Any,
    bias: Any = None,
    correction: Any = None,
    weight_offset: Any = None,
    group_list_type: int = 0,
    relu: bool = False,
    rows_per_expert: int = 0,
    x_dtype: Any = None,
    weight_dtype: Any = None,
) -> NDArray[Any]:
    """Multiply each expert's rows of x (M, K) by its weight as the chosen chip does, and return the (M, N) result.

    This is aclnnGroupedMatmulV5, or aclnnGroupedMatmulWeightNz if the weights come from `to_nz`. The dtypes and the
    scale's rank select the mode. Rows that no expert owns are zeros.

    Args:
        weight: (E, K, N), or a sequence of E that are (K, N). So may the other inputs of the experts be.
        x_scale: None; (M,) per token; (E, 1) per expert; (M, K/128) per block; (M, ceil(K/64), 2) for MX.
        weight_scale: (E, N); (E,) per expert; (E, G, N) for INT4 in G groups; (E, K/128, N/128) per block;
            (E, ceil(K/64), N, 2) for MX; None for an int32 result. Float32 serves where the chip needs scale words.
        group_list: Where each expert's rows end; their counts with `group_list_type=1`; (expert, count) pairs with 2.
        bias: (E, N). INT8 x INT4 has none.
        correction: (E, N), for INT8 x INT4: 8 * the sum over k of weight * scale, which the chip takes as its bias.
            If it is not given, each call works it out beside the product.
        weight_offset: (E, 1, N), for INT8 x INT4 with a correction: the weight is then weight * scale + offset.
        rows_per_expert: tuningConfig's hint, which changes the kernel and so the bits of INT8 x INT4.
        x_dtype, weight_dtype: What an array of uint8 codes holds, such as "hifloat8".

    Raises:
        AclnnError: The chip would refuse the call.
        SocNotChosenError: No chip has been chosen.
    """
    rows, groups = input_tensor(x, "x", x_dtype), group_tensor(group_list, "group_list")
    result = as_dtype(out_dtype, "out_dtype")
    given = weight if isinstance(weight, list | tuple) and weight else [weight]
    weights = [input_tensor(each, "weight", weight_dtype) for each in given]
    is_list, pair = weights[0].ndim == 2, (rows.dtype, code_dtype(weights[0].desc))
    scales, token_scale = _like_weights(weight_scale, "weight_scale", is_list), side_input(x_scale, "x_scale")
    if scales:
        check_words(scales[0], "weight_scale")
    list_type = as_int(group_list_type, "group_list_type")

    if pair == (INT8, INT4):
        if bias is not None:
            raise AclnnError("bias must be None for INT8 x INT4, where the chip takes only a correction, got one")
        biases = _like_weights(correction, "correction", is_list)
        if scales and scales[0].ndim == 2 - is_list:
            scales = [input_tensor(each.array("weight_scale")[..., None, :], "weight_scale") for each in scales]
        if token_scale and token_scale.ndim == 1:
            token_scale = reshaped(token_scale, "x_scale", token_scale.size, 1)
        if list_type == ENDS and groups.ndim == 1 and rows.ndim:  # most of these kernels read counts, whatever the type
            check_dtype(groups, "groupList", (INT64,))
            ends = row_ends(groups.array("group_list").tolist(), False, rows.shape[0])
            groups, list_type = group_tensor(np.diff([0, *ends]), "group_list"), COUNTS
    elif correction is not None:
        raise AclnnError(f"correction must be None unless x is int8 and weight int4, got one beside {weights[0].desc}")
    else:
        whole = rows.dtype is INT8 and not _holds_arrays(bias) and is_python_integers(bias, "bias")
        if whole and scales and scales[0].dtype not in WORD and result not in (INT8, INT32):
            refuse_integer_bias(bias)
        biases = _like_weights(bias, "bias", is_list, INT32 if whole else result if pair == (E4M3, E2M1) else FP32)

    arguments = {
        "x": [rows],
        "weight": weights,
        "antiquantScale" if pair == (E4M3, E2M1) else "scale": scales,
        "perTokenScale": [token_scale],
        "bias": biases,
        "offset": _like_weights(weight_offset, "weight_offset", is_list),
        "groupList": groups,
        "groupListType": list_type,
        "actType": int(as_bool(relu, "relu")),
        "tuningConfig": (as_int(rows_per_expert, "rows_per_expert"),),
        "out": result,
    }
    return (_NZ if weights[0].desc.is_nz else _ND).plan(arguments, allocate=True).compute()[0]


def grouped_matmul_activation_quant(
    x: NDArray[Any],
    weight: NDArray[Any] | NzWeight,
    x_scale: NDArray[Any],
    weight_scale: NDArray[Any],
    group_list: ArrayLike,
    *,
    group_list_type: int = 0,
    out_dtype: Any = None,
    scale_alg: int = 0,
    dst_type_max: float = 0.0,
    x_dtype: Any = None,
    weight_dtype: Any = None,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Multiply each expert's rows by its MX weight, apply GELU, and quantize to MX, as Ascend950 does.

    `x` is (M, K) and `weight` is (E, K, N), as an array with any strides or from `to_nz`. Their E8M0 scales, which
    may be uint8 codes, are (M, ceil(K/64), 2) and (E, ceil(K/64), N, 2). `group_list` gives the end of each expert's
    rows, or with `group_list_type=1` their count. `x_dtype` and `weight_dtype` say what uint8 codes hold.

    Returns y, which is (M, N) of `out_dtype` (by default x's), and its scales, (M, N/64, 2). Rows that no expert owns
    are zeros in both.
    """
    rows = input_tensor(x, "x", x_dtype)
    return computed(
        GELU_QUANT,
        x=rows,
        groupList=group_tensor(group_list, "group_list"),
        weight=[as_if_nz(input_tensor(weight, "weight", weight_dtype))],
        weightScale=[input_tensor(weight_scale, "weight_scale", E8M0)],
        xScaleOptional=input_tensor(x_scale, "x_scale", E8M0),
        groupListType=group_list_type,
        scaleAlg=scale_alg,
        dstTypeMax=dst_type_max,
        y=rows.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
    )
