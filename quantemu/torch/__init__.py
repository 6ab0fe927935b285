"""A stand-in for torch_npu's quantized operators, on CPU tensors. `install()` makes `import torch_npu` give it."""

from types import SimpleNamespace

import torch

from quantemu.torch import npu
from quantemu.torch.bridge import as_array, as_tensor
from quantemu.torch.calls import AclnnCall
from quantemu.torch.cann_ops_transformer import grouped_matmul_activation_quant
from quantemu.torch.dtypes import (
    float4_e1m2fn_x2,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    hifloat8,
    int4,
)
from quantemu.torch.experts import npu_grouped_matmul, npu_moe_init_routing_v2, npu_moe_token_unpermute
from quantemu.torch.installation import install, installed, uninstall
from quantemu.torch.library import FUNCTIONS, NpuError, aclnn_call, missing_attribute
from quantemu.torch.matmul import npu_quant_matmul, quant_matmul_call
from quantemu.torch.preparation import (
    Format,
    get_npu_format,
    npu_convert_weight_to_int4pack,
    npu_format_cast,
    npu_format_cast_,
    npu_trans_quant_param,
)
from quantemu.torch.quantizers import (
    npu_dynamic_block_quant,
    npu_dynamic_mx_quant,
    npu_dynamic_quant,
    npu_dynamic_quant_asymmetric,
    npu_quantize,
)
from quantemu.torch.swiglu import (
    npu_dequant_swiglu_quant,
    npu_grouped_matmul_swiglu_quant,
    npu_grouped_matmul_swiglu_quant_v2,
    npu_swiglu,
)

__version__ = f"{torch.__version__.partition('+')[0]}+quantemu"  # torch_npu's releases follow torch's
_C = SimpleNamespace(_npu_getOption={"ALLOW_INTERNAL_FORMAT": b"enable"}.get)  # the vendor's tests ask it
__all__ = [
    "FUNCTIONS",
    "AclnnCall",
    "Format",
    "NpuError",
    "aclnn_call",
    "as_array",
    "as_tensor",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "get_npu_format",
    "grouped_matmul_activation_quant",
    "hifloat8",
    "install",
    "installed",
    "int4",
    "npu",
    "npu_convert_weight_to_int4pack",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_block_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_quant",
    "npu_dynamic_quant_asymmetric",
    "npu_format_cast",
    "npu_format_cast_",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_moe_init_routing_v2",
    "npu_moe_token_unpermute",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_swiglu",
    "npu_trans_quant_param",
    "quant_matmul_call",
    "uninstall",
]


def __getattr__(name: str) -> object:
    raise missing_attribute("torch_npu", name)
