"""aclnnGroupedMatmulActivationQuantWeightNz."""

from collections.abc import Sequence
from typing import Any

from quantemu.aclnn.phases import phase_one, phase_two
from quantemu.chips import ASCEND_950, current_target
from quantemu.errors import AclnnError
from quantemu.ops.checks import check_choice, given_tensor
from quantemu.ops.grouped import GroupedPlan, check_grouped
from quantemu.ops.plan import Plan
from quantemu.tensor import Tensor, TensorLike, as_str, as_tensor_list, required

__all__ = ["aclnnGroupedMatmulActivationQuantWeightNz", "aclnnGroupedMatmulActivationQuantWeightNzGetWorkspaceSize"]


def _only_tensor(value: Any, name: str) -> Tensor:
    tensors = required(as_tensor_list(value, name), name)
    if len(tensors) != 1:
        raise AclnnError(f"{name} must be a list of one tensor that holds every expert, got {len(tensors)} tensors")
    return required(tensors[0], f"{name}[0]")


def _check_no_bias(value: Any) -> None:
    shapes = [None if tensor is None else tensor.shape for tensor in as_tensor_list(value, "bias") or ()]
    if shapes not in ([], [(0,)]):
        raise AclnnError(f"bias must be None, an empty list or one tensor of shape (0,), got shapes {shapes}")


@phase_one
def aclnnGroupedMatmulActivationQuantWeightNzGetWorkspaceSize(
    x: TensorLike,
    groupList: TensorLike,
    weight: Sequence[TensorLike] | None,
    weightScale: Sequence[TensorLike] | None,
    bias: Sequence[TensorLike] | None,
    xScaleOptional: TensorLike,
    activationType: str | None,
    groupListType: int,
    tuningConfig: Sequence[int] | None,
    quantMode: str | None,
    roundMode: str | None,
    scaleAlg: int,
    dstTypeMax: float,
    y: TensorLike,
    yScale: TensorLike,
) -> Plan:
    """Plan each expert's MX product, followed by GELU and MX quantization. Ascend950 only."""
    target = current_target(only=ASCEND_950)
    # The order matters down to the x scale: before that, a null gives 161001 and other faults 161002.
    rows, groups = given_tensor(x, "x"), given_tensor(groupList, "groupList")
    weights, weight_scales = _only_tensor(weight, "weight"), _only_tensor(weightScale, "weightScale")
    codes, scales = given_tensor(y, "y"), given_tensor(yScale, "yScale")
    activation = required(as_str(activationType, "activationType"), "activationType")
    check_choice(activation, "activationType", ("gelu_tanh",))
    if as_str(quantMode, "quantMode"):
        check_choice(quantMode, "quantMode", ("mx",))
    elif xScaleOptional is None:
        raise AclnnError(f'xScaleOptional is needed to infer the quantMode "mx" from {quantMode!r}, got None')
    row_scales = given_tensor(xScaleOptional, "xScaleOptional")

    check_choice(as_str(roundMode, "roundMode") or "rint", "roundMode", ("rint",))
    _check_no_bias(bias)
    operation = check_grouped(
        target, rows, groups, weights, weight_scales, row_scales, codes.dtype, groupListType, scaleAlg, dstTypeMax
    )
    return GroupedPlan(operation, codes, scales)


aclnnGroupedMatmulActivationQuantWeightNz = phase_two("aclnnGroupedMatmulActivationQuantWeightNz")
