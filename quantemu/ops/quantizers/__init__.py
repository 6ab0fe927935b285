"""The operators that make a matmul's quantized inputs."""

from quantemu.ops.quantizers.base import Quantizer, QuantizerPlan
from quantemu.ops.quantizers.block import BlockQuantizer
from quantemu.ops.quantizers.dynamic import DynamicQuantizer
from quantemu.ops.quantizers.mx import MxQuantizer
from quantemu.ops.quantizers.static import DividingQuantizer, MultiplyingQuantizer

__all__ = [
    "BlockQuantizer",
    "DividingQuantizer",
    "DynamicQuantizer",
    "MultiplyingQuantizer",
    "MxQuantizer",
    "Quantizer",
    "QuantizerPlan",
]
