"""Fixed legal calls of the aclnn API, for the digests and statuses in tests/pinned. Add calls, and change none."""

import inspect
import zlib
from itertools import product

import numpy as np
from support import grouped_matmul
from support.quant_matmul import A2, A5, BF16, E4M3, E5M2, E8M0, F16, F32, FP4, INT4, MODES, example

from quantemu import aclnn, to_nz

ACCUMULATORS = [{"accumulator": name} for name in ("truncating", "fp32", "rounded")]
ACCUMULATORS += [{"accumulator_bits": 19}]
INTEGER_OPTIONS = [{}, {"scale_order": "sequential"}, {"scale_order": "premultiplied"}, {"fixpipe_overflow": "inf"}]


def seeded(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def spread(rng, dtype, *shape):
    """Values over many binades, so that each accumulator rounds their sums in its own way."""
    exponents = rng.integers(-2, 1, shape) if dtype == FP4 else rng.integers(-8, 6, shape)
    return (rng.uniform(-6, 6, shape) * 2.0**exponents).astype(dtype)


def mx_scales(rng, *shape):
    return rng.integers(112, 126, shape, np.uint8).view(E8M0)


def matmuls():
    for (mode, chip), rows in product(MODES, (1, 70)):
        rng = seeded(mode, chip, rows)
        call = example(mode, rng, (rows, 256, 1024))
        is_float = call["x1"].dtype == E4M3
        if is_float:
            for name in ("x1", "x2"):
                call[name][...] = spread(rng, call[name].dtype, *call[name].shape)
            if call["x2Scale"].dtype == E8M0:
                call |= {name: mx_scales(rng, *call[name].shape) for name in ("x1Scale", "x2Scale")}
        call |= {"scale": call["x2Scale"], "pertokenScaleOptional": call.get("x1Scale")}
        options = ACCUMULATORS if is_float else INTEGER_OPTIONS
        yield "aclnnQuantMatmulV5", chip, f"{mode} m={rows}", call, options
        if rows == 1:
            x2 = call["x2"]
            nz = to_nz(x2, transposed=x2.flags.f_contiguous, c0=32 if x2.dtype == FP4 else None)
            yield "aclnnQuantMatmulWeightNz", chip, mode, call | {"x2": nz}, [{}]
            yield from ((f"aclnnQuantMatmul{version}", chip, mode, call, [{}]) for version in ("V3", "V4"))


def grouped_gelu():
    for x, y, algorithm in [(E4M3, E4M3, 0), (E4M3, E5M2, 1), (FP4, FP4, 0), (FP4, E4M3, 1)]:
        name = f"{np.dtype(x)} to {np.dtype(y)}, scaleAlg {algorithm}"
        rng = seeded(name)
        call = {
            "x": spread(rng, x, 40, 256),
            "groupList": np.array([9, 9, 37]),
            "weight": [to_nz(spread(rng, x, 3, 256, 128))],
            "weightScale": [mx_scales(rng, 3, 4, 128, 2)],
            "xScaleOptional": mx_scales(rng, 40, 4, 2),
            "activationType": "gelu_tanh",
            "scaleAlg": algorithm,
            "y": np.zeros((40, 128), y),
            "yScale": np.ones((40, 2, 2), E8M0),
        }
        yield "aclnnGroupedMatmulActivationQuantWeightNz", A5, name, call, [*ACCUMULATORS, {"mx_output_group": 64}]


def grouped_matmuls():
    for mode, chip in grouped_matmul.MODES:
        rng = seeded("grouped", mode, chip)
        call = grouped_matmul.example(mode, rng, (30, 0, 2), k=512)
        if is_float := call["x"].dtype not in (np.int8, INT4):
            call["x"] = spread(rng, call["x"].dtype, *call["x"].shape)
        variants = {"": {}}
        if mode == "a8w4":
            channel = {"bias": None, "scale": call["scale"][:, :1]}
            variants |= {", wide": {"tuningConfig": [1]}, ", direct": {"bias": None}, ", channel": channel}
        for name, changes in variants.items():
            operator, arguments = grouped_matmul.arguments(call | changes)
            yield operator, chip, mode + name, arguments, ACCUMULATORS if is_float else [{}]


def grouped_swiglu():
    name, rng = "aclnnGroupedMatmulSwigluQuant", seeded("grouped SwiGLU")
    m, k, n = 40, 256, 128
    x, weight = rng.integers(-128, 128, (m, k), np.int8), rng.integers(-128, 128, (3, k, n), np.int8)
    scales, int4 = rng.uniform(0.001, 0.002, (3, n)).astype(F32), rng.integers(-8, 8, (3, k, n)).astype(INT4)
    words = rng.uniform(0.01, 0.03, (3, 2, n)).astype(F32).view(np.uint32).astype(np.uint64)
    rows = dict.fromkeys(("dequantMode", "dequantDtype", "quantMode"), 0) | {
        "x": x,
        "xScale": rng.uniform(0.005, 0.02, m).astype(F32),
        "groupList": np.array([9, 9, 37]),
        "output": np.zeros((m, n // 2), np.int8),
        "outputScale": np.zeros(m, F32),
    }
    yield f"{name}WeightNZ", A2, "A8W8", rows | {"weight": to_nz(weight), "weightScale": scales}, [{}]
    yield name, A2, "A8W4", rows | {"weight": int4, "weightScale": words, "bias": scales}, [{}]
    each = {"weight": [to_nz(matrix) for matrix in weight], "weightScale": list(scales), "swigluLimit": 1.5}
    yield f"{name}WeightNzTensorList", A2, "A8W8", rows | each, [{}]
    yield (
        f"{name}V2",
        A2,
        "A8W4",
        rows | {"weight": [int4], "weightScale": [words[:, 0]], "weightAssistMatrix": [scales]},
        [{}],
    )
    for chip in (A2, A5):
        yield f"{name}WeightNzV2", chip, "A8W8", rows | {"weight": [to_nz(weight)], "weightScale": [scales]}, [{}]
    fp8 = {"x": spread(rng, E5M2, m, k), "weight": [spread(rng, E4M3, 3, k, n)], "weightScale": [scales]}
    yield f"{name}V2", A5, "FP8", rows | fp8 | {"dequantDtype": 27, "output": np.zeros((m, n // 2), E4M3)}, [{}]
    for label, x_type, weight_type in [("MXFP8", E4M3, E4M3), ("MXFP4", FP4, FP4), ("MX A8W4", E4M3, FP4)]:
        stored = to_nz(spread(rng, weight_type, 3, n, k), c0=32 if x_type == E4M3 else 64)
        call = {"x": spread(rng, x_type, m, k), "weight": [stored.T], "dequantMode": 2, "quantMode": 2}
        call |= {"weightScale": [mx_scales(rng, 3, 4, n, 2)], "xScale": mx_scales(rng, m, 4, 2)}
        call |= {"output": np.zeros((m, n // 2), x_type), "outputScale": np.ones((m, 1, 2), E8M0)}
        yield f"{name}WeightNzV2", A5, label, rows | call, ACCUMULATORS


def other_activations():
    rng = seeded("activations")
    for chip, dtype in product((A2, A5), (F16, BF16, F32)):
        call = {"x": spread(rng, dtype, 9, 140), "dim": -1, "out": np.zeros((9, 70), dtype)}
        yield "aclnnSwiGlu", chip, np.dtype(dtype).name, call, [{}]
    for chip, groups, quant_mode in product((A2, A5), (1, 3), ("dynamic", "static")):
        call = {
            "x": rng.integers(-9000, 9000, (20, 128), np.int32),
            "weightScaleOptional": rng.uniform(0.01, 0.05, (groups, 128)).astype(F32),
            "activationScaleOptional": rng.uniform(0.01, 0.05, 20).astype(F32),
            "biasOptional": rng.uniform(-1, 1, (groups, 128)).astype(F16),
            "quantScaleOptional": rng.uniform(0.2, 0.9, (groups, 64)).astype(F32),
            "quantOffsetOptional": rng.uniform(-9, 9, (groups, 64)).astype(F32) if quant_mode == "static" else None,
            "groupIndexOptional": np.array([7, 0, 11]) if groups > 1 else None,
            "quantModeOptional": quant_mode,
            "yOut": np.zeros((20, 64), np.int8),
            "scaleOut": np.zeros(20, F32),
        }
        call |= {
            "activateLeft": True,
            "dstType": 2,
            "activateDim": -1,
            "clampLimit": 7.0,
            "gluAlpha": 1.702,
            "gluBias": 1.0,
        }
        name = f"{quant_mode}, {groups} group(s)"
        yield "aclnnDequantSwigluQuant", chip, name, call, [{}]
        for mode in (1, 2, 3) if groups > 1 else ():
            yield "aclnnDequantSwigluQuantV2", chip, f"{name}, mode {mode}", call | {"swigluMode": mode}, [{}]
    for algorithm in (0, 1):
        call = {"x1": spread(rng, E4M3, 9, 128), "x2": to_nz(spread(rng, E4M3, 128, 88)), "scaleAlg": algorithm}
        call |= {"x1ScaleOptional": mx_scales(rng, 9, 2, 2), "x2Scale": mx_scales(rng, 2, 88, 2)}
        call |= {"activationType": "gelu_tanh", "quantMode": "mx", "roundMode": "rint"}
        call |= {"yOut": np.zeros((9, 88), E4M3), "yScaleOut": np.ones((9, 2, 2), E8M0)}
        yield "aclnnQuantMatmulActivationQuantWeightNz", A5, f"scaleAlg {algorithm}", call, ACCUMULATORS


def quantizers():
    codes = {np.int8: 2, INT4: 29, E4M3: 36, FP4: 40}
    for chip, (dtype, number) in product((A2, A5), codes.items()):
        name = np.dtype(dtype).name
        rng = seeded(chip, name)
        x, y, scale = spread(rng, F16, 34, 256), np.zeros((34, 256), dtype), rng.uniform(0.5, 9, 256).astype(F16)
        call = {"x": x, "y": y, "yOut": y, "out": y, "dstType": number, "dtype": number, "axis": -1}
        rows = call | {"smoothScalesOptional": scale, "quantMode": "pertoken", "scaleOut": np.zeros(34, F32)}
        blocks = call | {"rowBlockSize": 1, "colBlockSize": 128, "scaleOut": np.zeros((34, 2), F32)}
        mx = call | {"x": x.astype(BF16), "blocksize": 32, "mxscaleOut": np.ones((34, 4, 2), E8M0)}
        calls = {
            "aclnnDynamicQuant": rows,
            "aclnnDynamicQuantV2": rows | {"offsetOut": np.zeros(34, F32)},
            "aclnnDynamicQuantV3": rows
            | {"isSymmetrical": True, "quantMode": "pertensor", "scaleOut": np.zeros(1, F32)},
            "aclnnDynamicQuantV4": rows | {"isSymmetrical": True},
            "aclnnDynamicBlockQuant": blocks,
            "aclnnDynamicBlockQuantV2": blocks,
            "aclnnDynamicMxQuant": mx,
            "aclnnDynamicMxQuantV2": mx | {"axis": 0, "mxscaleOut": np.ones((1, 256, 2), E8M0)},
            "aclnnDynamicMxQuantV3": mx | {"scaleAlg": 2 if dtype is FP4 else 1},
            "aclnnAscendQuantV3": call | {"scale": scale, "offset": scale, "roundMode": "round"},
            "aclnnQuantize": call | {"scales": scale, "zeroPoints": np.arange(256).astype(np.int8) >> 4},
        }
        yield from ((operator, chip, name, arguments, [{}]) for operator, arguments in calls.items())


def preparations():
    for chip in (A2, A5):
        rng = seeded(chip)
        words = {"scale": spread(rng, F32, 64), "offset": spread(rng, F32, 64), "out": np.zeros(64, np.uint64)}
        weight = rng.integers(-8, 8, (48, 64), np.int8)
        calls = {
            "aclnnTransQuantParamV2": words,
            "aclnnTransQuantParamV3": words | {"roundMode": 1},
            "aclnnConvertWeightToINT4Pack": {
                "weight": weight.astype(np.int32),
                "weightInt4Pack": np.zeros((48, 8), "i4"),
            },
            "aclnnNpuFormatCast": {"srcTensor": to_nz(weight), "dstTensor": np.zeros_like(weight)},
        }
        yield from ((operator, chip, "plain", arguments, [{}]) for operator, arguments in calls.items())


def calls():
    """Yield (operator, chip, name, every argument in order, sets of options). A version may refuse its call."""
    blanks = {"transposeX1": False, "transposeX2": False, "sqrtMode": False, "isSymmetrical": False}
    blanks |= dict.fromkeys(("groupSize", "groupListType", "scaleAlg"), 0)
    blanks |= dict.fromkeys(("dstTypeMax", "minScale", "maxLowBound"), 0.0)
    for family in (matmuls, grouped_gelu, grouped_swiglu, other_activations, grouped_matmuls, quantizers, preparations):
        for operator, chip, name, call, options in family():
            parameters = inspect.signature(getattr(aclnn, f"{operator}GetWorkspaceSize")).parameters
            yield operator, chip, name, {key: call.get(key, blanks.get(key)) for key in parameters}, options
