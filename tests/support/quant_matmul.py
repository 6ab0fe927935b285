"""Legal QuantMatmul calls as dicts of V5's arguments, and ways to send them through the aclnn API."""

import inspect

import ml_dtypes
import numpy as np

from quantemu import aclnn, pack_int4, soc
from quantemu.layouts import pack_nibbles
from quantemu.tensor import dtype_of

A2, A5 = "Ascend910B", "Ascend950"
F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16
INT4, FP4, E8M0 = ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
BLOCKS, SQUARE_BLOCKS, MX = 4303356032, 549764202624, 4295032864

_V5_NAMES = {"scale": "x2Scale", "offset": "x2Offset", "pertokenScaleOptional": "x1Scale"}
_DEFAULTS = {"transposeX1": False, "transposeX2": False, "groupSize": 0}

MODE_CHIPS = (
    dict.fromkeys(("int8-static", "int8-requant", "int8-bf16", "int8-int32", "pertoken-bf16"), (A2, A5))
    | dict.fromkeys(("pertoken-fp16", "a4w4-static", "a4w4-group", "int8-block"), (A2, A5))
    | dict.fromkeys(("a8w4-channel", "a8w4-group"), (A2,))
    | dict.fromkeys(("fp8-static", "fp8-dynamic", "fp8-block", "mx", "mx-a8w4", "fp8-fp4-group"), (A5,))
)
MODES = [(mode, chip) for mode, chips in MODE_CHIPS.items() for chip in chips]
_SIZES = {"a4w4-group": (3, 256, 1024), "int8-block": (3, 256, 512), "a8w4-group": (3, 16, 512)}
_SIZES |= {"fp8-block": (3, 130, 200)}


def words(scales, offsets=0):
    bits = np.asarray(scales, F32).view(np.uint32).astype(np.uint64)
    return bits | (np.asarray(offsets) % 512).astype(np.uint64) << np.uint64(37) | np.uint64(1 << 46)


def example(mode, rng, size=None):
    """Return a legal call of bare arrays. Its float products sum exactly, so every accumulator agrees on it."""
    m, n, k = size or _SIZES.get(mode, (5, 24, 96))
    pairs, blocks = -(-k // 64), -(-k // 128)

    def ints(dtype, *shape, bound=128):
        return rng.integers(-bound, bound, shape, np.int32).astype(dtype)

    def scales(*shape, dtype=F32):
        return (rng.uniform(0.002, 0.01, shape) * rng.choice([-1, 1], shape)).astype(dtype)

    def mx(*shape):
        return rng.integers(126, 129, shape, np.uint8).view(E8M0)

    def x1_and_x2(left, right, bound):
        return {"x1": ints(left, m, k, bound=bound), "x2": ints(right, k, n, bound=bound)}

    def a8w4():
        x2 = pack_int4(ints(INT4, k, n, bound=8))
        return {"x1": ints(np.int8, m, k), "x2": x2, "yOffset": scales(n) * 100}

    def tokens():
        return {"x1Scale": scales(m), "x2Scale": scales(n)}

    int8, fp8 = x1_and_x2(np.int8, np.int8, 128), x1_and_x2(E4M3, E4M3, 4)
    int4, fp8_fp4 = x1_and_x2(INT4, INT4, 8), x1_and_x2(E4M3, FP4, 4)
    int_bias, bias = {"bias": ints(np.int32, n, bound=5000)}, {"bias": ints(F32, n, bound=8) / 2}
    per_block = {"x1Scale": scales(m, blocks), "x2Scale": scales(blocks, -(-n // 128)), "groupSize": BLOCKS}
    per_group = {"x1Scale": scales(m, 1), "x2Scale": scales(k // 256, n), "groupSize": 256}
    per_32 = {"x1Scale": mx(m, pairs, 2), "x2Scale": mx(pairs, n, 2), "groupSize": MX}
    out, call = {
        "int8-static": lambda: (F16, int8 | int_bias | {"x2Scale": words(scales(n))}),
        "int8-requant": lambda: (np.int8, int8 | int_bias | {"x2Scale": words(scales(n), ints(int, n, bound=200))}),
        "int8-bf16": lambda: (BF16, int8 | bias | {"x2Scale": scales(n)}),
        "int8-int32": lambda: (np.int32, int8 | int_bias | {"x2Scale": scales(n)}),
        "pertoken-bf16": lambda: (BF16, int8 | int_bias | tokens()),
        "pertoken-fp16": lambda: (F16, int8 | bias | tokens()),
        "a4w4-static": lambda: (F16, int4 | int_bias | {"x2Scale": words(scales(n))}),
        "a4w4-group": lambda: (BF16, int4 | per_group | {"x2Offset": scales(k // 256, n, dtype=F16) * F16(99)}),
        "int8-block": lambda: (BF16, int8 | bias | per_block),
        "a8w4-channel": lambda: (F16, a8w4() | {"x1Scale": scales(m), "x2Scale": words(scales(n))}),
        "a8w4-group": lambda: (BF16, a8w4() | per_group | {"x2Scale": words(per_group["x2Scale"])}),
        "fp8-static": lambda: (F32, fp8 | bias | {"x2Scale": words(scales(n))}),
        "fp8-dynamic": lambda: (F32, fp8 | bias | tokens()),
        "fp8-block": lambda: (F32, fp8 | per_block),
        "mx": lambda: (F32, fp8 | bias | per_32),
        "mx-a8w4": lambda: (F16, fp8_fp4 | per_32 | {"bias": bias["bias"].astype(F16)[None]}),
        "fp8-fp4-group": lambda: (
            BF16,
            fp8_fp4
            | {"x2Scale": rng.uniform(1, 2, (k // 32, n)).astype(F16), "yScale": words(scales(1, n)), "groupSize": 32},
        ),
    }[mode]()
    if mode in ("a4w4-group", "int8-block", "mx-a8w4", "fp8-fp4-group"):
        call["x2"] = np.asfortranarray(call["x2"])
    return call | {"out": np.zeros((m, n), out)}


def descriptor(array, format=aclnn.ACL_FORMAT_ND, storage=None):
    """Describe a dense array, of any axis order, as a device program would. 4-bit values are packed into a copy."""
    data = array.ravel(order="K")
    if array.dtype in (INT4, FP4):
        data = pack_nibbles(np.append(data, data[: data.size % 2]))
    strides = [stride // array.itemsize for stride in array.strides]
    return aclnn.aclCreateTensor(array.shape, dtype_of(array.dtype), strides, 0, format, storage, data)


def blank(dtype, *shape, strides=None, format=aclnn.ACL_FORMAT_ND, storage=None):
    """Return a descriptor without data."""
    return aclnn.aclCreateTensor(shape, dtype_of(np.dtype(dtype)), strides, 0, format, storage, None)


def phase_one(call, op="V5"):
    function = getattr(aclnn, f"aclnnQuantMatmul{op}GetWorkspaceSize")
    names = [_V5_NAMES.get(name, name) for name in inspect.signature(function).parameters]
    return function(*[call.get(name, _DEFAULTS.get(name)) for name in names])


def status_of(chip, call, op="V5", **options):
    """Return the status of phase 1, or of phase 2 if that passes."""
    with soc(chip, **options):
        size, executor, status = phase_one(call, op)
    return status or getattr(aclnn, f"aclnnQuantMatmul{op}")(np.empty(size, np.uint8), size, executor, None)


def run(chip, call, op="V5", **options):
    """Return the result in a new array; `out` only gives its shape and dtype."""
    out = np.zeros_like(call["out"])
    assert status_of(chip, call | {"out": out}, op, **options) == 0, aclnn.aclGetRecentErrMsg()
    return out
