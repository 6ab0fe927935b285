"""The grouped matmul with GELU and MX quantization."""

from typing import Any

from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import computed, group_tensor, input_tensor
from quantemu.formats import E8M0
from quantemu.ops.checks import check_rank
from quantemu.ops.grouped.gelu_quant import GELU_QUANT, weight_storage_shape
from quantemu.tensor import NzWeight, Tensor, as_dtype, pending_nz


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
    rows, weights = input_tensor(x, "x", x_dtype), input_tensor(weight, "weight", weight_dtype)
    if not weights.desc.is_nz:
        check_rank(weights, "weight", 3)
        weights = Tensor(pending_nz(weights.desc, weight_storage_shape(weights.desc)), weights.data)
    y, y_scale = computed(
        GELU_QUANT,
        x=rows,
        groupList=group_tensor(group_list, "group_list"),
        weight=[weights],
        weightScale=[input_tensor(weight_scale, "weight_scale", E8M0)],
        xScaleOptional=input_tensor(x_scale, "x_scale", E8M0),
        groupListType=group_list_type,
        scaleAlg=scale_alg,
        dstTypeMax=dst_type_max,
        y=rows.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
    )
    return y, y_scale
