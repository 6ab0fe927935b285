"""Which inputs and attributes the grouped operator takes."""

from typing import NamedTuple

from quantemu.chips import Target
from quantemu.errors import AclnnError
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, INT64, DType, Format
from quantemu.jobs import MxRule
from quantemu.layouts import Shape, ceil_div, nz_shape, swapped
from quantemu.ops.checks import (
    as_float32,
    check_choice,
    check_dtype,
    check_format,
    check_rank,
    check_shape,
    check_storage,
    check_unblocked,
)
from quantemu.ops.grouped.operation import GroupedMatmul
from quantemu.ops.mx_rules import HIGHEST_DST_TYPE_MAX, LOWEST_DST_TYPE_MAX, SCALE_ALGS, mx_rule
from quantemu.tensor import Tensor, TensorDesc, as_int


class Variant(NamedTuple):
    """Dtypes that go together, in any mix."""

    name: str
    x: tuple[DType, ...]
    weight: tuple[DType, ...]
    y: tuple[DType, ...]
    c0: int  # elements in a row of one of the weight's fractals


_FP8 = Variant("FP8", x=(E4M3, E5M2), weight=(E4M3,), y=(E4M3, E5M2), c0=32)
_FP4 = Variant("FP4", x=(E2M1, E1M2), weight=(E2M1, E1M2), y=(E4M3, E5M2, E2M1, E1M2), c0=64)
N_MULTIPLE = 64
VARIANTS = (_FP8, _FP4)
VARIANT_OF_X = {dtype: variant for variant in VARIANTS for dtype in variant.x}

MOST_EXPERTS = 1024
_ZERO_TOLERANCE = 1e-6  # of dstTypeMax


def _is_transposed(weight: TensorDesc) -> bool:
    # The chip compares strides literally, even on an axis of length 1.
    _, k, n = weight.shape
    return weight.strides == (k * n, 1, k)


def weight_storage_shape(weight: TensorDesc, x_dtype: DType) -> Shape:
    """Return the FRACTAL_NZ storage shape that an (E, K, N) weight with these strides must have."""
    stored = swapped(weight.shape) if _is_transposed(weight) else weight.shape
    return nz_shape(stored, VARIANT_OF_X.get(x_dtype, _FP8).c0)


def _scale_rule(y_dtype: DType, scale_alg: object, dst_type_max: object) -> MxRule:
    algorithm = check_choice(as_int(scale_alg, "scaleAlg"), "scaleAlg", SCALE_ALGS[y_dtype], f"for an {y_dtype.name} y")
    limit = as_float32(dst_type_max, "dstTypeMax")
    if abs(limit) <= _ZERO_TOLERANCE:
        limit = 0.0
    elif algorithm != 2 or not LOWEST_DST_TYPE_MAX <= limit <= HIGHEST_DST_TYPE_MAX:
        raise AclnnError(f"dstTypeMax must be 0, or 6 to 12 with scaleAlg 2, got {limit:g} with scaleAlg {algorithm}")
    return mx_rule(y_dtype, algorithm, limit)


def _check_weight_kind(weight: Tensor, variant: Variant) -> None:
    if weight.desc.is_array and not weight.desc.is_nz:
        raise AclnnError("weight must be FRACTAL_NZ, got a bare array; convert it with quantemu.to_nz")
    check_rank(weight, "weight", 3)
    check_dtype(weight, "weight", variant.weight, f"for an {variant.name} x")
    check_format(weight, "weight", Format.ACL_FORMAT_FRACTAL_NZ)


def _check_transposition(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> bool:
    """Return whether the weight is transposed."""
    transposed = _is_transposed(weight.desc)
    if not weight_scale.desc.from_numpy and transposed != (
        weight_scale.strides[1:] == (2, 2 * weight_scale.shape[1], 1)
    ):
        raise AclnnError(
            "weight and weightScale must both be transposed, with strides (K*N, 1, K) and (any, 2, 2*ceil(K/64), 1), "
            f"or both be plain, got weight {weight.shape} with strides {weight.strides} and weightScale "
            f"{weight_scale.shape} with strides {weight_scale.strides}"
        )
    if not x.desc.from_numpy and x.strides == (1, x.shape[0]) and (1, 1) not in (x.shape, x_scale.shape[:2]):
        raise AclnnError(f"x must not be transposed, got shape {x.shape} with strides {x.strides}")
    return transposed


def _check_sizes(variant: Variant, experts: int, m: int, k: int, n: int) -> None:
    if experts > MOST_EXPERTS:
        raise AclnnError(f"groupList must have at most {MOST_EXPERTS} groups, got {experts}")
    if m and n and not k:
        raise AclnnError(f"K, the last axis of x, must be positive unless M or N is 0, got M = {m}, K = 0, N = {n}")
    if n % N_MULTIPLE:
        raise AclnnError(f"N, axis 2 of weightScale and of weight, must be a multiple of {N_MULTIPLE}, got {n}")
    if variant is _FP4 and (k % 2 or k == 2):
        raise AclnnError(f"K, the last axis of x, must be even and not 2 for FP4, got {k}")


def check_grouped(
    target: Target,
    x: Tensor,
    group_list: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    y_dtype: DType,
    group_list_type: object,
    scale_alg: object,
    dst_type_max: object,
) -> GroupedMatmul:
    """Return the computation that these arguments ask for, or raise."""
    check_dtype(x, "x", VARIANT_OF_X)
    variant = VARIANT_OF_X[x.dtype]
    check_choice(y_dtype, "the dtype of y", variant.y, f"for an {variant.name} x")
    list_type = check_choice(as_int(group_list_type, "groupListType"), "groupListType", (0, 1))
    rule = _scale_rule(y_dtype, scale_alg, dst_type_max)

    for tensor, name, rank, dtype in (
        (x, "x", 2, x.dtype),
        (x_scale, "xScaleOptional", 3, E8M0),
        (weight_scale, "weightScale", 4, E8M0),
        (group_list, "groupList", 1, INT64),
    ):
        check_rank(tensor, name, rank)
        check_dtype(tensor, name, (dtype,))
        check_unblocked(tensor, name)
    _check_weight_kind(weight, variant)
    transposed = _check_transposition(x, x_scale, weight, weight_scale)

    (m, k), (experts,) = x.shape, group_list.shape
    # The two must agree on N. Trusting a weight that fits x puts the blame on the tensor whose axes are misplaced.
    n = (weight if weight.shape[1] == k else weight_scale).shape[2]
    _check_sizes(variant, experts, m, k, n)
    pairs = ceil_div(k, 64)
    check_shape(x_scale, "xScaleOptional", (m, pairs, 2), "(M, ceil(K/64), 2)")
    check_shape(weight_scale, "weightScale", (experts, pairs, n, 2), "(len(groupList), ceil(K/64), N, 2)")
    check_shape(weight, "weight", (experts, k, n), "(len(groupList), K, N)")
    layout = "when its strides say that it is transposed" if transposed else "when it is not transposed"
    check_storage(weight, "weight", weight_storage_shape(weight.desc, x.dtype), layout)

    return GroupedMatmul(
        target, x, group_list, weight, weight_scale, x_scale, y_dtype, rule, list_type == 1, transposed
    )
