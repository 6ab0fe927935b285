"""The quantized matmul in one call, alone or with GELU and MX quantization, and the scale words that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quantemu.api.arrays import (
    as_if_nz,
    at_least_1d,
    computed,
    input_tensor,
    is_python_integers,
    numbers_as,
    refuse_integer_bias,
    reshaped,
)
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E2M1, E8M0, FP16, FP32, INT4, INT8, INT32, UINT8, DType
from quantemu.ops.checks import check_dtype
from quantemu.ops.operator import Operator
from quantemu.ops.preparation.quant_param import QUANT_PARAM
from quantemu.ops.quant_matmul import arithmetic
from quantemu.ops.quant_matmul.gelu_quant import MATMUL_GELU_QUANT
from quantemu.ops.quant_matmul.modes import MODES, WORD, MatmulMode
from quantemu.ops.quant_matmul.operator import QUANT_MATMUL, QUANT_MATMUL_NZ
from quantemu.ops.scale_words import build_scale_words, with_offsets
from quantemu.tensor import NzWeight, Tensor, as_bool, as_dtype, as_group_size, as_tensor, required
from quantemu.tensor.descriptor import describe_array

_FLOAT32 = np.dtype(np.float32)
_SMALLEST_WORD = 1 << 28  # below it, a word's scale is under 1e-28


def _lenient_mode(mode: MatmulMode) -> MatmulMode:
    mode = replace(mode, any_layout=True, needs_carrier=False, x2_scale_row=False)
    if mode.recipe is arithmetic.a8w4:
        recipe = partial(arithmetic.a8w4, corrects=True)
        mode = replace(mode, x2_scale=(FP32, *WORD), y_offset=(None, FP32), recipe=recipe)
    return mode


def _lenient(operator: Operator) -> Operator:
    """Return the operator as if the layouts, groupSize and A8W4's correction had been prepared for it."""
    parameters = tuple(replace(p, default=None) if p.name == "groupSize" else p for p in operator.parameters)
    return replace(operator, parameters=parameters, modes=tuple(map(_lenient_mode, MODES)), version_of=None)


_ND, _NZ = _lenient(QUANT_MATMUL), _lenient(QUANT_MATMUL_NZ)


def side_input(value: Any, name: str, numbers: DType = FP32) -> Tensor | None:
    """Return an optional scale, offset or bias with at least one axis. Python numbers stand for `numbers`."""
    if value is None:
        return None
    if type(value) is np.ndarray and value.dtype is _FLOAT32 and value.ndim:  # the usual case, with nothing to convert
        return Tensor(describe_array(_FLOAT32, value.shape, value.strides), value)
    tensor = input_tensor(numbers_as(value, name, numbers), name)
    desc = tensor.desc
    if desc.is_nz:
        raise AclnnError(f"{name} must be an array, got an NZ tensor")
    if desc.dtype is UINT8 and name.endswith("scale"):
        return as_tensor(tensor.array(name), name, E8M0)
    return at_least_1d(tensor, name)


def _as_row(tensor: Tensor | None, name: str) -> Tensor | None:
    return reshaped(tensor, name, 1, tensor.size) if tensor is not None and tensor.ndim == 1 else tensor


def check_words(scale: Tensor, name: str) -> None:
    """Refuse plain integers, which have the words' dtypes too, and as words would scale everything to nothing."""
    if scale.dtype not in WORD:
        return
    words = scale.array(name).view(np.int64)
    if (
        words.size
        and abs(words.item(0)) < _SMALLEST_WORD
        and words.any()
        and words.min() > -_SMALLEST_WORD
        and words.max() < _SMALLEST_WORD
    ):
        raise AclnnError(
            f"{name} must be floats, or the 64-bit words that trans_quant_param makes, "
            f"got plain integers such as {words[words != 0][0]}"
        )


def _as_words(scale: Tensor, name: str, offset: Tensor | None = None) -> Tensor:
    """Pack a float32 scale and its offset, or put the offset into words that exist. Phase 1 refuses the rest."""
    offsets = None
    if offset is not None and offset.dtype is FP32 and offset.ndim == scale.ndim == 1:
        offsets = offset.array("x2_offset") if offset.size == scale.size or 1 in (offset.size, scale.size) else None
    if scale.dtype is FP32:
        return input_tensor(build_scale_words(scale.array(name), offsets), name)
    if scale.dtype in (FP16, BF16):
        check_dtype(
            scale, "x2Scale" if name == "x2_scale" else "yScale", (FP32, *WORD), "to be packed into scale words"
        )
    check_words(scale, name)
    if scale.dtype in WORD and offsets is not None:
        return input_tensor(with_offsets(scale.array(name).view(np.uint64), offsets), name)
    return scale


def _bias_numbers(bias: Any, activations: DType, x2_scale: Tensor, takes_floats: bool) -> DType:
    """Return the dtype that a bias of Python numbers stands for. Only one integer sum over k takes an integer bias."""
    if activations not in (INT8, INT4, INT32) or x2_scale.ndim != 1 or not is_python_integers(bias, "bias"):
        return FP32
    if takes_floats:
        refuse_integer_bias(bias)
    return INT32


def quant_matmul(
    x1: NDArray[Any],
    x2: NDArray[Any] | NzWeight,
    x2_scale: Any,
    *,
    out_dtype: Any,
    x1_scale: Any = None,
    x2_offset: Any = None,
    y_scale: Any = None,
    y_offset: Any = None,
    bias: Any = None,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    group_size: int | Sequence[int] | None = None,
    x1_dtype: Any = None,
    x2_dtype: Any = None,
) -> NDArray[Any]:
    """Multiply x1 (..., m, k) by x2 (..., k, n) as the chosen chip does, and return the (..., m, n) result.

    This is aclnnQuantMatmulV5, or aclnnQuantMatmulWeightNz if x2 comes from `to_nz`. The dtypes and the shapes of the
    scales select the mode. Arrays may have any strides, and 4-bit ones hold one value to an element.

    Args:
        x2_scale: (n,) or one value; (k/256, n) per group; (k/128, n/128) per block; (ceil(k/64), n, 2) for MX.
            Where the mode needs scale words, a float32 scale is packed into them, which truncates it.
        x1_scale: (m,) per token; (m, k/128) or (m/128, k/128) per block; (m, ceil(k/64), 2) for MX.
        x2_offset: The zero point of an int8 result, or the (k/256, n) float16 offsets of grouped INT4 weights.
        y_scale: (n,), for FP8 x FP4 with 16-bit group scales.
        y_offset: (n,), for INT8 x INT4: out = (x1 @ (x2 * x2_scale) + y_offset) * x1_scale.
        transpose_x1, transpose_x2: The matrix's last two axes are the other way round, as are its block or MX scales'.
        group_size: (gM, gN, gK) or the packed groupSize. By default it follows from the scales.
        x1_dtype, x2_dtype: What an array of uint8 codes holds, such as "hifloat8".

    Raises:
        AclnnError: The chip would refuse the call.
        SocNotChosenError: No chip has been chosen.
    """
    left, right = input_tensor(x1, "x1", x1_dtype), input_tensor(x2, "x2", x2_dtype)
    result_dtype = as_dtype(out_dtype, "out_dtype")
    activations, weights = left.desc.dtype, right.desc.dtype
    int4_weight = weights in (INT4, INT32)
    fp4_weight = weights in (E2M1, FP32) and activations is not E2M1
    fp4_numbers = FP16 if result_dtype is FP16 else BF16  # what such a weight's scales and bias are rounded to

    left_scale = side_input(x1_scale, "x1_scale")
    right_scale = side_input(x2_scale, "x2_scale", fp4_numbers if fp4_weight else FP32) or required(None, "x2_scale")
    offset = output_scale = addend = None
    if x2_offset is not None or y_scale is not None:
        offset = side_input(x2_offset, "x2_offset", FP32 if left_scale is None else FP16)
        output_scale = _as_row(side_input(y_scale, "y_scale"), "y_scale")
    if bias is not None:
        takes_floats = left_scale is not None or (result_dtype is BF16 and right_scale.dtype not in WORD)
        numbers = fp4_numbers if fp4_weight else _bias_numbers(bias, activations, right_scale, takes_floats)
        addend = side_input(bias, "bias", numbers)
    if fp4_weight:
        addend, output_scale = _as_row(addend, "bias"), output_scale and _as_words(output_scale, "y_scale")
    elif activations is INT8 and int4_weight:
        right_scale = right_scale if right_scale.dtype is FP32 else _as_words(right_scale, "x2_scale")
    elif left_scale is None and not (activations is INT8 and result_dtype in (BF16, INT32)):
        right_scale = _as_words(right_scale, "x2_scale", offset)
    if int4_weight and left_scale is not None and left_scale.ndim == 1 and right_scale.ndim == 2:
        left_scale = reshaped(left_scale, "x1_scale", left_scale.size, 1)

    arguments: dict[str, Any] = {
        "x1": left,
        "x2": right,
        "x1Scale": left_scale,
        "x2Scale": right_scale,
        "out": result_dtype,
    }
    if transpose_x1 is not False or transpose_x2 is not False:
        arguments["transposeX1"] = as_bool(transpose_x1, "transpose_x1")
        arguments["transposeX2"] = as_bool(transpose_x2, "transpose_x2")
    if output_scale or offset or addend or y_offset is not None:
        arguments.update(yScale=output_scale, x2Offset=offset, yOffset=side_input(y_offset, "y_offset"), bias=addend)
    if group_size is not None:
        arguments["groupSize"] = as_group_size(group_size, "group_size")
    return (_NZ if right.desc.is_nz else _ND).plan(arguments, allocate=True).compute()[0]


def quant_matmul_activation_quant(
    x1: NDArray[Any],
    x2: NDArray[Any] | NzWeight,
    x1_scale: NDArray[Any],
    x2_scale: NDArray[Any],
    *,
    bias: Any = None,
    out_dtype: Any = None,
    scale_alg: int = 0,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Multiply MXFP8 matrices, apply GELU and quantize to MXFP8, as aclnnQuantMatmulActivationQuantWeightNz does.

    `x1` is (..., m, k) and `x2` is (..., k, n), as an array with any strides or from `to_nz`. Their E8M0 scales are
    (..., m, ceil(k/64), 2) and (..., ceil(k/64), n, 2), and `bias` is float32 (n,).

    Returns the codes, (..., m, n) of `out_dtype` (by default x1's), and their scales, (..., m, ceil(n/64), 2).
    """
    left = input_tensor(x1, "x1")
    return computed(
        MATMUL_GELU_QUANT,
        x1=left,
        x2=as_if_nz(input_tensor(x2, "x2")),
        x1ScaleOptional=side_input(x1_scale, "x1_scale"),
        x2Scale=side_input(x2_scale, "x2_scale"),
        biasOptional=side_input(bias, "bias"),
        scaleAlg=scale_alg,
        yOut=left.dtype if out_dtype is None else as_dtype(out_dtype, "out_dtype"),
    )


def trans_quant_param(scale: ArrayLike, offset: ArrayLike | None = None, *, round_mode: int = 0) -> NDArray[np.uint64]:
    """Return the 64-bit words of float32 scales and offsets, as aclnnTransQuantParamV3 does.

    A word keeps ten of a scale's fraction bits: `round_mode` 0 truncates and 1 rounds to nearest. `quant_matmul` packs
    float scales by itself, so this is for the aclnn API and for mode 1.
    """
    scales, offsets = side_input(scale, "scale"), side_input(offset, "offset")
    return np.asarray(computed(QUANT_PARAM, scale=scales, offset=offsets, roundMode=round_mode)[0])
