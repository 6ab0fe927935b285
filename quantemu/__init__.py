"""A CPU emulator for the bits of Huawei Ascend's quantized matmul operators."""

from quantemu import aclnn
from quantemu._kernels import available_isas, get_isa, get_num_threads, set_isa, set_num_threads
from quantemu.api.dequantizers import ascend_dequant, block_dequant, dequantize, dynamic_dequant, mx_dequant
from quantemu.api.grouped import grouped_matmul, grouped_matmul_activation_quant
from quantemu.api.packing import from_nz, pack_fp4, pack_int4, to_nz, unpack_fp4, unpack_int4
from quantemu.api.quant_matmul import quant_matmul, quant_matmul_activation_quant, trans_quant_param
from quantemu.api.quantizers import (
    ascend_quant,
    dynamic_block_quant,
    dynamic_mx_quant,
    dynamic_quant,
    dynamic_quant_asymmetric,
    quantize,
)
from quantemu.api.swiglu import dequant_swiglu_quant, grouped_matmul_swiglu_quant, swiglu
from quantemu.chips import SocNotChosenError, get_options, get_soc, set_soc, soc
from quantemu.errors import AclnnError, QuantemuWarning, Status
from quantemu.formats import DType
from quantemu.tensor import NzWeight

__version__ = "0.2.0"

__all__ = [
    "AclnnError",
    "DType",
    "NzWeight",
    "QuantemuWarning",
    "SocNotChosenError",
    "Status",
    "aclnn",
    "ascend_dequant",
    "ascend_quant",
    "available_isas",
    "block_dequant",
    "dequant_swiglu_quant",
    "dequantize",
    "dynamic_block_quant",
    "dynamic_dequant",
    "dynamic_mx_quant",
    "dynamic_quant",
    "dynamic_quant_asymmetric",
    "from_nz",
    "get_isa",
    "get_num_threads",
    "get_options",
    "get_soc",
    "grouped_matmul",
    "grouped_matmul_activation_quant",
    "grouped_matmul_swiglu_quant",
    "mx_dequant",
    "pack_fp4",
    "pack_int4",
    "quant_matmul",
    "quant_matmul_activation_quant",
    "quantize",
    "set_isa",
    "set_num_threads",
    "set_soc",
    "soc",
    "swiglu",
    "to_nz",
    "trans_quant_param",
    "unpack_fp4",
    "unpack_int4",
]
