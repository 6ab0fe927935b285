"""aclnnGroupedMatmulActivationQuantWeightNz: each expert's MX product, then GELU and MX quantization."""

from quantemu.ops.grouped.checks import VARIANTS, check_grouped, weight_storage_shape
from quantemu.ops.grouped.operation import GroupedMatmul, GroupedPlan

__all__ = ["VARIANTS", "GroupedMatmul", "GroupedPlan", "check_grouped", "weight_storage_shape"]
