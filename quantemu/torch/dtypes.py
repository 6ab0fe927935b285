"""The ways that torch_npu's callers name a dtype."""

import torch

from quantemu.errors import AclnnError
from quantemu.formats import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    ELEMENTS,
    FP16,
    FP32,
    HIF8,
    INT4,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
)

DTypeArgument = torch.dtype | int

ACL_BASE = 256  # numbers from here on are aclDataType codes; those below are torch's own

int4 = ACL_BASE + INT4
hifloat8 = ACL_BASE + HIF8
float8_e5m2 = ACL_BASE + E5M2
float8_e4m3fn = ACL_BASE + E4M3
float8_e8m0fnu = ACL_BASE + E8M0
float4_e2m1fn_x2 = ACL_BASE + E2M1
float4_e1m2fn_x2 = ACL_BASE + E1M2

# torch's dtypes that have an aclDataType, with their numbers in c10::ScalarType.
_TORCH_TYPES = (
    (torch.uint8, 0, UINT8),
    (torch.int8, 1, INT8),
    (torch.int16, 2, DType.ACL_INT16),
    (torch.int32, 3, INT32),
    (torch.int64, 4, INT64),
    (torch.float16, 5, FP16),
    (torch.float32, 6, FP32),
    (torch.float64, 7, DType.ACL_DOUBLE),
    (torch.bool, 11, DType.ACL_BOOL),
    (torch.qint8, 12, INT8),
    (torch.quint8, 13, UINT8),
    (torch.qint32, 14, INT32),
    (torch.bfloat16, 15, BF16),
    (torch.quint4x2, 16, INT4),
    (torch.float8_e5m2, 23, E5M2),
    (torch.float8_e4m3fn, 24, E4M3),
    (torch.uint16, 27, DType.ACL_UINT16),
    (torch.uint32, 28, DType.ACL_UINT32),
    (torch.uint64, 29, DType.ACL_UINT64),
    (torch.float8_e8m0fnu, 44, E8M0),
    (torch.float4_e2m1fn_x2, 45, E2M1),
)
_ACL_DTYPES: dict[DTypeArgument, DType] = {
    **{torch_dtype: dtype for torch_dtype, _, dtype in _TORCH_TYPES},
    **{number: dtype for _, number, dtype in _TORCH_TYPES},
    **{ACL_BASE + dtype: dtype for dtype in ELEMENTS},
}
# The dtype of the tensors that torch_npu allocates.
TENSOR_DTYPES = {dtype: torch_dtype for torch_dtype, _, dtype in reversed(_TORCH_TYPES)}
TENSOR_DTYPES |= dict.fromkeys((HIF8, E8M0, E2M1, E1M2, INT4), torch.uint8)


def acl_dtype(argument: DTypeArgument, name: str) -> DType:
    """Return the dtype that a torch.dtype, torch's number for one, or one of torch_npu's constants stands for."""
    if type(argument) is bool or not isinstance(argument, (torch.dtype, int)) or argument not in _ACL_DTYPES:
        raise AclnnError(
            f"{name} must be a dtype that the chip has, as a torch.dtype, its number in torch, or 256 plus its "
            f"aclDataType code, got {argument!r}"
        )
    return _ACL_DTYPES[argument]


def codes_dtype(argument: DTypeArgument, name: str) -> DType:
    """Return the dtype that a quantizer is asked for. torch_npu halves an FP4 output only for its own constants."""
    dtype = acl_dtype(argument, name)
    if dtype is E2M1 and argument != float4_e2m1fn_x2:
        raise AclnnError(
            f"{name} must be the constant torch_npu.float4_e2m1fn_x2 for FP4, got torch's own dtype, for which "
            "torch_npu allocates an output that the operator refuses"
        )
    return dtype
