"""Phase 1: which calls pass, which status the others get, and what the message names."""

import numpy as np
import pytest
from support.operator_calls import INVALID, NULLPTR, RUNTIME
from support.quant_matmul import (
    A2,
    A5,
    BF16,
    BLOCKS,
    E4M3,
    E5M2,
    E8M0,
    F16,
    F32,
    FP4,
    INT4,
    MODES,
    MX,
    SQUARE_BLOCKS,
    blank,
    phase_one,
)

from quantemu import aclnn, soc

I8, I32, U64 = np.int8, np.int32, np.uint64
NZ, NCHW = aclnn.ACL_FORMAT_FRACTAL_NZ, aclnn.ACL_FORMAT_NCHW
EMPTY = blank(F32, 0)


def static(m=4, n=16, k=64, x=I8, out=F16):
    return {"x1": blank(x, m, k), "x2": blank(x, k, n), "x2Scale": blank(U64, n), "out": blank(out, m, n)}


def token(m=4, n=16, k=64, x=I8):
    return static(m, n, k, x) | {"x1Scale": blank(F32, m), "x2Scale": blank(F32, n)}


def a4w4(m=4, n=256, k=1024):
    call = static(m, n, k, INT4) | {"x2": blank(INT4, n, k), "transposeX2": True, "groupSize": 256}
    return call | {"x1Scale": blank(F32, m, 1), "x2Scale": blank(F32, k // 256, n), "x2Offset": blank(F16, k // 256, n)}


def block(m=4, n=256, k=512, x=I8):
    call = static(m, n, k, x, BF16) | {"x2": blank(x, n, k), "transposeX2": True, "groupSize": BLOCKS}
    call |= {"x1Scale": blank(F32, m, -(-k // 128)), "x2Scale": blank(F32, -(-n // 128), -(-k // 128))}
    return call | {"bias": blank(F32, n) if x is I8 else None}


def a8w4(m=4, n=16, k=512, grouped=False):
    call = static(m, n, k) | {"x2": blank(I32, k, n // 8), "x1Scale": blank(F32, m), "yOffset": blank(F32, n)}
    per_group = {"x1Scale": blank(F32, m, 1), "x2Scale": blank(U64, k // 256, n), "groupSize": 256}
    return call | per_group if grouped else call


def mx(m=4, n=16, k=128, x=E4M3):
    pairs = -(-k // 64)
    return static(m, n, k, x) | {
        "x1Scale": blank(E8M0, m, pairs, 2),
        "x2Scale": blank(E8M0, pairs, n, 2),
        "groupSize": MX,
    }


def mx_a8w4(m=4, n=16, k=128):
    return mx(m, n, k) | {"x2": blank(FP4, n, k), "transposeX2": True, "x2Scale": blank(E8M0, n, -(-k // 64), 2)}


def tcg(m=4, n=16, k=128):
    return mx_a8w4(m, n, k) | {"x1Scale": None, "x2Scale": blank(BF16, n, k // 32), "yScale": blank(U64, 1, n)}


def nz(dtype=I8, shape=(64, 16), storage=(1, 4, 16, 32), format=NZ):
    return {"x2": blank(dtype, *shape, format=format, storage=storage)}


ACCEPTED = [
    (A2, "V5", static() | {"x1Offset": EMPTY, "yOffset": EMPTY, "yScale": EMPTY}),
    (A2, "V5", static() | {"groupSize": 12345}),
    (A2, "V5", static() | {"out": blank(F16, 4, 1, 16), "x1": blank(I8, 4, 64, format=NCHW)}),
    (A2, "V5", static(k=65535)),
    (A2, "V5", token(k=65536, n=65536)),
    (A2, "V5", static(n=65536) | {"x2": blank(I8, 64, 65536, strides=(1, 64))}),
    (A5, "V5", static(k=65536, out=BF16)),
    (A2, "V5", static() | nz(format=aclnn.ACL_FORMAT_FRACTAL_NZ_C0_32)),
    (A2, "V5", static(x=INT4) | {"x1": blank(I32, 3, 4, 8), "out": blank(F16, 3, 4, 16)}),
    (A2, "V5", a4w4() | {"groupSize": 7 << 32 | 9 << 16 | 256}),
    (A2, "V5", a4w4() | {"x2": blank(INT4, 1024, 256, strides=(1, 1024)), "transposeX2": False}),
    (A2, "V5", a8w4(k=29576, n=65536 + 8)),
    (A2, "V5", block() | {"groupSize": 0}),
    (A2, "WeightNz", static() | nz(storage=(2048,), format=aclnn.ACL_FORMAT_ND)),
    (A2, "WeightNz", a8w4(k=64) | nz(INT4, storage=(1, 4, 16, 64)) | {"x2Scale": blank(np.int64, 16)}),
    (A2, "V4", static(n=1) | nz(shape=(64, 1))),
    (A5, "V5", block(n=100, k=100) | {"groupSize": BLOCKS | 1 << 50, "bias": None}),
    (A5, "V5", block(m=256, x=E5M2) | {"x1Scale": blank(F32, 2, 4), "groupSize": 0}),
    (A5, "V5", token(x=E4M3) | {"x1Scale": blank(F32, 1), "x2": blank(E5M2, 64, 16)}),
    (A5, "V5", mx(k=64) | {"x1Scale": blank(E8M0, 1, 4, 2), "x2Scale": blank(E8M0, 16, 1, 2), "groupSize": 0}),
    (A5, "V5", mx(k=4, x=FP4)),
    (A5, "V5", mx_a8w4(k=8) | {"bias": blank(F16, 1, 16), "groupSize": 32}),
    (A5, "V5", tcg(k=64)),
    (A5, "V4", mx()),
    (A5, "V3", static(x=E4M3, out=F32)),
    (A5, "WeightNz", mx_a8w4() | nz(F32, (16, 16), (4, 1, 16, 4), aclnn.ACL_FORMAT_FRACTAL_NZ_C0_4)),
    (A5, "WeightNz", mx(x=FP4) | nz(FP4, (128, 16), (1, 8, 16, 64))),
]

REFUSED = [
    # Null arguments, and arguments that should have been null.
    *[(A2, "V5", static() | {name: None}, NULLPTR, name) for name in ("x1", "x2", "x2Scale", "out")],
    (A5, "V5", static() | nz() | {"x1": None}, INVALID, "WeightNz"),
    *[(A2, "V5", static() | {name: blank(F32, 16)}, NULLPTR, name) for name in ("x1Offset", "yScale", "yOffset")],
    *[(A2, "WeightNz", static() | nz() | {n: blank(F32, 16)}, INVALID, n) for n in ("x1Offset", "yScale", "yOffset")],
    (A2, "V5", a8w4() | {"x2Offset": EMPTY}, NULLPTR, "x2Offset"),
    (A2, "V5", a8w4() | {"x2": blank(INT4, 512, 16)}, NULLPTR, "packed into INT32"),
    (A2, "V5", a8w4() | {"x2": blank(INT4, 512, 16), "yOffset": None}, INVALID, "packed into INT32"),
    (A2, "V5", a8w4() | {"yOffset": None}, INVALID, "yOffset"),
    (A2, "V5", a8w4() | {"yScale": blank(U64, 1, 16)}, INVALID, "yScale"),
    (A5, "V5", tcg() | {"yOffset": blank(F32, 16)}, NULLPTR, "yOffset"),
    (A5, "V5", tcg() | {"yScale": EMPTY}, INVALID, "yScale"),
    # What comes before the shortcut for empty calls, or doesn't get it.
    (A2, "V5", static(m=0), INVALID, "empty"),
    (A5, "V5", static(k=0), INVALID, "empty"),
    (A5, "V5", static(m=0) | {"yScale": blank(U64, 16)}, NULLPTR, "yScale"),
    (A5, "V5", tcg(m=0), INVALID, "empty"),
    (A5, "V4", static(m=0) | {"x2": blank(INT4, 64, 16)}, INVALID, "empty"),
    (A5, "V4", static(n=0) | nz(shape=(64, 0), storage=(0, 4, 16, 32)), INVALID, "empty"),
    (A5, "WeightNz", static(m=0) | nz() | {"groupSize": 32}, INVALID, "groupSize"),
    (A5, "WeightNz", static(m=0) | nz() | {"x2Scale": blank(U64, 1, 16)}, INVALID, "x2Scale"),
    (A5, "WeightNz", static(m=0) | nz(storage=(1024,)), INVALID, "storage"),
    (A5, "V5", static() | {"bias": blank(I32, 0)}, INVALID, "bias"),
    # The other chip's A8W4.
    (A5, "V5", a8w4(), RUNTIME, "Ascend910B"),
    (A5, "V5", a8w4(m=0, grouped=True), RUNTIME, "Ascend910B"),
    (A5, "V5", a8w4() | {"x2": blank(INT4, 512, 16), "yOffset": None}, RUNTIME, "Ascend910B"),
    (A5, "V5", a8w4() | {"groupSize": 256}, INVALID, "groupSize"),
    (A5, "V5", a8w4(grouped=True) | {"transposeX2": True}, INVALID, "transposeX2"),
    (A5, "V5", a8w4() | {"out": blank(F16, 4, 1, 16)}, INVALID, "out"),
    (A2, "V5", mx_a8w4(k=12), RUNTIME, "Ascend950"),
    (A2, "V5", tcg() | {"x1": blank(E5M2, 4, 128)}, RUNTIME, "Ascend950"),
    (A2, "V5", tcg() | {"x2Scale": blank(F32, 16, 4)}, INVALID, "x2Scale"),
    (A2, "V5", tcg() | {"transposeX1": True}, INVALID, "transposeX1"),
    (A2, "V5", mx_a8w4() | {"groupSize": 0}, INVALID, "groupSize"),
    (A2, "V5", token(x=E4M3), INVALID, "other chip"),
    # Dtypes.
    (A2, "V5", static(x=F16), INVALID, "x1 must be"),
    (A2, "V5", static(out=BF16), INVALID, "x2Scale"),
    (A2, "V5", static(x=INT4, out=I8), INVALID, "out"),
    (A2, "V4", token() | {"x2Scale": blank(F16, 16)}, INVALID, "(scale)"),
    (A2, "V4", token() | {"x2Scale": blank(U64, 16)}, INVALID, "x2Scale"),
    (A2, "V5", token() | {"bias": blank(BF16, 16)}, INVALID, "bias"),
    (A2, "V5", token() | {"x2Offset": blank(F32, 16)}, INVALID, "x2Offset"),
    (A2, "V5", a4w4() | {"x2Offset": None}, INVALID, "x2Offset"),
    (A5, "V5", block(x=E4M3) | {"bias": blank(F32, 256)}, INVALID, "bias"),
    (A5, "V5", mx_a8w4() | {"bias": blank(BF16, 1, 16)}, INVALID, "bias"),
    (A5, "V5", mx_a8w4() | {"x1": blank(E5M2, 4, 128)}, INVALID, "x2 must be"),
    # Rows that a call doesn't reach.
    (A2, "V4", block(), INVALID, "aclnnQuantMatmulV5 does"),
    (A2, "V4", a8w4(), INVALID, "yOffset"),
    (A2, "V5", static(x=INT4) | nz(INT4, storage=(1, 4, 16, 64)), INVALID, "WeightNz does"),
    (A5, "WeightNz", static(x=INT4) | nz(INT4, storage=(1, 4, 16, 64)), INVALID, "ND"),
    (A5, "WeightNz", token(x=E5M2) | nz(E4M3), INVALID, "E5M2"),
    # Formats.
    (A2, "V5", static() | {"x1": blank(I8, 4, 64, format=NZ)}, INVALID, "x1"),
    (A2, "V5", static() | {"out": blank(F16, 4, 16, format=NZ)}, INVALID, "out"),
    (A2, "V5", static(out=I8) | {"x2Offset": blank(F32, 16, format=NCHW)}, INVALID, "x2Offset"),
    (A2, "V4", static() | nz(format=aclnn.ACL_FORMAT_FRACTAL_NZ_C0_32), INVALID, "format"),
    (A5, "WeightNz", static() | nz(format=aclnn.ACL_FORMAT_ND), INVALID, "format"),
    (A2, "WeightNz", static() | {"x2": np.zeros((64, 32), I8)}, INVALID, "to_nz"),
    (A2, "V4", static() | nz(storage=(4, 1, 16, 32)), INVALID, "storage"),
    (A2, "V4", static() | nz(storage=(2, 4, 16, 32)), INVALID, "storage"),
    (A2, "V5", static(n=1) | nz(shape=(64, 1)), INVALID, "k or n of 1"),
    (A5, "WeightNz", token(m=64, x=E4M3) | nz(E4M3) | {"transposeX1": True}, INVALID, "transposeX1"),
    # Shapes.
    (A2, "V5", static() | {"x1": blank(I8, 64)}, INVALID, "x1"),
    (A2, "V5", static() | {"x1": blank(I8, 1, 1, 1, 1, 1, 4, 64)}, INVALID, "x1"),
    (A2, "V5", static() | {"x1": blank(I8, 4, 32)}, INVALID, "same k"),
    (A2, "V5", static() | {"x1": blank(I8, 2, 4, 64), "x2": blank(I8, 3, 64, 16)}, INVALID, "broadcast"),
    (A2, "V5", static() | {"out": blank(F16, 1, 4, 16)}, INVALID, "out"),
    (A2, "V5", a8w4() | {"out": blank(F16, 4, 1, 16)}, INVALID, "out"),
    (A2, "V5", static() | {"x2Scale": blank(U64, 1, 16)}, INVALID, "x2Scale"),
    (A5, "V4", static() | {"x2Scale": blank(U64, 1, 16)}, INVALID, "x2Scale"),
    (A5, "V5", token() | {"x1Scale": blank(F32, 4, 1)}, INVALID, "x1Scale"),
    (A5, "V5", token() | {"x1Scale": blank(F32, 1)}, INVALID, "x1Scale"),
    (A5, "V5", mx() | {"bias": blank(F32, 1, 16)}, INVALID, "bias"),
    (A5, "V5", mx_a8w4() | {"bias": blank(F16, 16)}, INVALID, "bias"),
    (A2, "V5", static(k=65536), INVALID, "65535"),
    (A2, "V3", static(n=65536), INVALID, "65535"),
    (A2, "V5", token(k=65536, x=INT4) | {"x1": blank(I32, 4, 8192)}, INVALID, "65535"),
    (A2, "WeightNz", a8w4(k=64, n=65536) | nz(INT4, (64, 65536), (1024, 4, 16, 64)), INVALID, "65535"),
    (A2, "V5", static(k=63, x=INT4), INVALID, "multiple of 2"),
    (A2, "V5", static(n=15, x=INT4), INVALID, "even"),
    (A2, "V5", static(x=INT4) | {"x1": blank(INT4, 4, 64, strides=(1, 4))}, INVALID, "transposed view"),
    (A2, "V5", static(x=INT4) | {"x2": blank(INT4, 1, 64, 16), "out": blank(F16, 1, 4, 16)}, INVALID, "2 axes"),
    (A2, "V5", a4w4(k=512), INVALID, "1024"),
    (A5, "V5", a4w4(n=128), INVALID, "256"),
    (A2, "V5", a4w4() | {"x2": blank(INT4, 1024, 256), "transposeX2": False}, INVALID, "transposeX2"),
    (A2, "V5", block(k=256), INVALID, "512"),
    (A2, "V5", block() | {"x1": blank(I8, 1, 4, 512)}, INVALID, "2 axes"),
    (A2, "V5", a8w4(k=29578), INVALID, "29576"),
    (A2, "V5", a8w4(k=384, grouped=True), INVALID, "256"),
    (
        A5,
        "V5",
        block() | {"x2": blank(I8, 512, 256, strides=(1, 512)), "transposeX2": False, "x2Scale": blank(F32, 4, 2)},
        INVALID,
        "x2Scale",
    ),
    (A5, "V5", mx() | {"x1": blank(E4M3, 2, 4, 128), "out": blank(F16, 2, 4, 16)}, INVALID, "x1Scale"),
    (A5, "V5", mx() | {"x2Scale": blank(E8M0, 1, 16, 2)}, INVALID, "x2Scale"),
    (A5, "V5", mx(k=2, x=FP4), INVALID, "at least 3"),
    (A5, "V5", mx(n=15, x=FP4), INVALID, "even"),
    (A5, "V5", mx_a8w4(k=12), INVALID, "multiple of 8"),
    (A5, "WeightNz", mx_a8w4(n=12) | nz(FP4, (12, 128), (4, 1, 16, 32)), INVALID, "multiple of 8"),
    (A5, "V5", tcg(k=32), INVALID, "at least 64"),
    (A5, "WeightNz", tcg() | nz(FP4, (16, 128), (4, 1, 16, 32)), INVALID, "transposeX2"),
    # groupSize.
    (A5, "V5", static() | {"groupSize": 1 << 50}, INVALID, "groupSize"),
    (A2, "WeightNz", static() | nz() | {"groupSize": 256}, INVALID, "groupSize"),
    (A2, "V5", a8w4(grouped=True) | {"groupSize": 1 << 16 | 256}, INVALID, "groupSize"),
    (A5, "V5", block(m=128) | {"x1Scale": blank(F32, 1, 4), "groupSize": SQUARE_BLOCKS}, INVALID, "groupSize"),
    (A5, "V5", block(k=500) | {"groupSize": 0}, INVALID, "inferred"),
    (A5, "V5", block(m=100, x=E4M3) | {"x1Scale": blank(F32, 1, 4), "groupSize": 0}, INVALID, "x1Scale"),
    (A5, "V4", mx(k=96), INVALID, "inferred"),
    (A5, "V5", tcg() | {"groupSize": 1 << 32 | 32}, INVALID, "groupSize"),
]


@pytest.mark.parametrize(("chip", "op", "call"), ACCEPTED)
@pytest.mark.filterwarnings("ignore:this call needs CANN")
def test_accepted(chip, op, call):
    with soc(chip):
        _, executor, status = phase_one(call, op)
    assert status == 0, aclnn.aclGetRecentErrMsg()
    assert (executor.plan().mode, chip) in MODES


@pytest.mark.parametrize(("chip", "op", "call", "status", "named"), REFUSED)
def test_refused(chip, op, call, status, named):
    with soc(chip):
        assert phase_one(call, op) == (0, None, status)
    assert named in aclnn.aclGetRecentErrMsg().partition(": ")[2]


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("V5", static(m=0, x=F32) | {"out": blank(I8, 7), "groupSize": 9}),
        ("V5", static(m=0) | {"x2": blank(INT4, 64, 16)}),
        ("V3", static(n=0)),
        ("WeightNz", static(m=0) | nz()),
    ],
)
def test_950_checks_no_more_of_an_empty_call(op, call):
    with soc(A5):
        size, executor, status = phase_one(call, op)
    assert (size, status) == (0, 0)
    assert getattr(aclnn, f"aclnnQuantMatmul{op}")(None, 0, executor, None) == 0
