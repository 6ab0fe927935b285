"""Element types and storage formats, as data."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


class DType(IntEnum):
    """aclDataType."""

    ACL_DT_UNDEFINED = -1
    ACL_FLOAT = 0
    ACL_FLOAT16 = 1
    ACL_INT8 = 2
    ACL_INT32 = 3
    ACL_UINT8 = 4
    ACL_INT16 = 6
    ACL_UINT16 = 7
    ACL_UINT32 = 8
    ACL_INT64 = 9
    ACL_UINT64 = 10
    ACL_DOUBLE = 11
    ACL_BOOL = 12
    ACL_BF16 = 27
    ACL_INT4 = 29
    ACL_HIFLOAT8 = 34
    ACL_FLOAT8_E5M2 = 35
    ACL_FLOAT8_E4M3FN = 36
    ACL_FLOAT8_E8M0 = 37
    ACL_FLOAT4_E2M1 = 40
    ACL_FLOAT4_E1M2 = 41


class Format(IntEnum):
    """aclFormat."""

    ACL_FORMAT_UNDEFINED = -1
    ACL_FORMAT_NCHW = 0
    ACL_FORMAT_NHWC = 1
    ACL_FORMAT_ND = 2
    ACL_FORMAT_NC1HWC0 = 3
    ACL_FORMAT_FRACTAL_Z = 4
    ACL_FORMAT_NC1HWC0_C04 = 12
    ACL_FORMAT_FRACTAL_NZ = 29
    ACL_FORMAT_NCDHW = 30
    ACL_FORMAT_NDC1HWC0 = 32
    ACL_FORMAT_FRACTAL_Z_3D = 33
    ACL_FORMAT_NCL = 47
    ACL_FORMAT_FRACTAL_NZ_C0_16 = 50
    ACL_FORMAT_FRACTAL_NZ_C0_32 = 51
    ACL_FORMAT_FRACTAL_NZ_C0_2 = 52
    ACL_FORMAT_FRACTAL_NZ_C0_4 = 53
    ACL_FORMAT_FRACTAL_NZ_C0_8 = 54


FP32 = DType.ACL_FLOAT
FP16 = DType.ACL_FLOAT16
BF16 = DType.ACL_BF16
INT4 = DType.ACL_INT4
INT8 = DType.ACL_INT8
UINT8 = DType.ACL_UINT8
INT32 = DType.ACL_INT32
INT64 = DType.ACL_INT64
UINT64 = DType.ACL_UINT64
HIF8 = DType.ACL_HIFLOAT8
E5M2 = DType.ACL_FLOAT8_E5M2
E4M3 = DType.ACL_FLOAT8_E4M3FN
E8M0 = DType.ACL_FLOAT8_E8M0
E2M1 = DType.ACL_FLOAT4_E2M1
E1M2 = DType.ACL_FLOAT4_E1M2


@dataclass(frozen=True)
class Element:
    """What one element of a dtype is."""

    name: str  # NumPy's, ml_dtypes' or en_dtypes' name for it
    bits: int
    array_type: Any  # the scalar type of arrays that hold it; uint8 codes where ml_dtypes has none
    largest: float | None = None  # given for the types that a quantizer saturates to
    lowest: float | None = None  # integers only; floats are symmetric
    fraction_bits: int | None = None  # small floats with a fixed fraction field
    min_exponent: int | None = None  # and the exponent of their smallest normal value


ELEMENTS: dict[DType, Element] = {
    FP32: Element("float32", 32, np.float32),
    FP16: Element("float16", 16, np.float16),
    BF16: Element("bfloat16", 16, ml_dtypes.bfloat16),
    DType.ACL_DOUBLE: Element("float64", 64, np.float64),
    DType.ACL_BOOL: Element("bool", 8, np.bool_),
    INT4: Element("int4", 4, ml_dtypes.int4, largest=7, lowest=-8),
    INT8: Element("int8", 8, np.int8, largest=127, lowest=-128),
    UINT8: Element("uint8", 8, np.uint8, largest=255, lowest=0),
    DType.ACL_INT16: Element("int16", 16, np.int16),
    DType.ACL_UINT16: Element("uint16", 16, np.uint16),
    INT32: Element("int32", 32, np.int32, largest=2**31 - 1, lowest=-(2**31)),
    DType.ACL_UINT32: Element("uint32", 32, np.uint32),
    INT64: Element("int64", 64, np.int64),
    UINT64: Element("uint64", 64, np.uint64),
    HIF8: Element("hifloat8", 8, np.uint8, largest=32768),
    E5M2: Element("float8_e5m2", 8, ml_dtypes.float8_e5m2, largest=57344, fraction_bits=2, min_exponent=-14),
    E4M3: Element("float8_e4m3fn", 8, ml_dtypes.float8_e4m3fn, largest=448, fraction_bits=3, min_exponent=-6),
    E8M0: Element("float8_e8m0fnu", 8, ml_dtypes.float8_e8m0fnu),
    E2M1: Element("float4_e2m1fn", 4, ml_dtypes.float4_e2m1fn, largest=6, fraction_bits=1, min_exponent=0),
    E1M2: Element("float4_e1m2", 4, np.uint8, largest=1.75, fraction_bits=2, min_exponent=0),
}

# HiFloat8's prefix code: prefix, its length, then the widths of the exponent and fraction fields.
_HIF8_FIELDS = ((0b11, 2, 4, 1), (0b10, 2, 3, 2), (0b01, 2, 2, 3), (0b001, 3, 1, 3), (0b0001, 4, 0, 3))


def _hifloat8_magnitude(code: int) -> float:
    for prefix, length, exponent_bits, fraction_bits in _HIF8_FIELDS:
        if code >> (7 - length) == prefix:
            field = (code >> fraction_bits) % 2**exponent_bits
            half = 2**exponent_bits // 2
            exponent = field + half if field < half else -field
            significand = 2**fraction_bits + code % 2**fraction_bits
            return math.ldexp(significand, exponent - fraction_bits)
    return math.ldexp(1, code - 23) if code else 0.0


@cache
def code_values(dtype: DType) -> NDArray[np.float32]:
    """Return the value of every code of a 4-bit or 8-bit dtype, indexed by the code."""
    if dtype is HIF8:
        magnitudes = np.array([_hifloat8_magnitude(code) for code in range(128)], np.float32)
        magnitudes[0x6F] = np.inf
        values = np.concatenate([magnitudes, -magnitudes])
        values[0x80] = np.nan
    elif dtype is E1M2:
        magnitudes = (np.arange(8) / 4).astype(np.float32)
        values = np.concatenate([magnitudes, -magnitudes])
    else:
        element = ELEMENTS[dtype]
        values = np.arange(2**element.bits, dtype=np.uint8).view(element.array_type).astype(np.float32)
    values.flags.writeable = False
    return values
