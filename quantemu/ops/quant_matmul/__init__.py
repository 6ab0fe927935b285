"""aclnnQuantMatmulV5, V4, V3 and WeightNz: four entries to one set of checks and one plan."""

from quantemu.ops.quant_matmul.arguments import Arguments
from quantemu.ops.quant_matmul.entries import ENTRIES, V3, V4, V5, WEIGHT_NZ, Entry
from quantemu.ops.quant_matmul.plan import QuantMatmulPlan, plan_quant_matmul
from quantemu.ops.quant_matmul.rows import ROWS, Row, Scaling, pack_group_size, rows_on

__all__ = [
    "ENTRIES",
    "ROWS",
    "V3",
    "V4",
    "V5",
    "WEIGHT_NZ",
    "Arguments",
    "Entry",
    "QuantMatmulPlan",
    "Row",
    "Scaling",
    "pack_group_size",
    "plan_quant_matmul",
    "rows_on",
]
