"""A legal call of every aclnn operator, for the fuzz to spoil. Arguments that a version lacks are dropped."""

import numpy as np
from support.quant_matmul import A2, A5, BF16, E4M3, E8M0, F16, F32, FP4, INT4, MODES, example

from quantemu import to_nz

JUNK = (
    None,
    "mx",
    "",
    b"x",
    1.5,
    float("nan"),
    float("inf"),
    10**400,
    True,
    [],
    [None],
    {},
    np.zeros(()),
    np.array(["a"]),
)
OUTPUTS = {"out", "y", "yOut", "scaleOut", "offsetOut", "mxscaleOut", "weightInt4Pack", "dstTensor", "mmWeightRef"}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


def matmul(rng, nz=False, modes=MODES):
    mode, chip = pick(rng, *modes)
    call = example(mode, rng)
    if nz:
        call["x2"] = to_nz(
            call["x2"], transposed=call["x2"].flags.f_contiguous, c0=32 if call["x2"].dtype == FP4 else None
        )
    old_names = {"scale": call["x2Scale"], "pertokenScaleOptional": call.get("x1Scale")}
    return chip, {"transposeX1": False, "transposeX2": False, "groupSize": 0} | old_names | call


def grouped(rng):
    x, y = pick(rng, (E4M3, E4M3), (FP4, FP4), (FP4, E4M3))
    return A5, {
        "x": normal(rng, x, 5, 96),
        "groupList": np.array([2, 4]),
        "weight": [to_nz(normal(rng, x, 2, 96, 64))],
        "weightScale": [np.ones((2, 2, 64, 2), E8M0)],
        "xScaleOptional": np.ones((5, 2, 2), E8M0),
        "activationType": "gelu_tanh",
        "y": np.zeros((5, 64), y),
        "yScale": np.ones((5, 1, 2), E8M0),
    }


def dynamic(rng):
    number, dtype = pick(rng, (2, np.int8), (29, INT4))
    call = {"x": normal(rng, F16, 2, 3, 16), "smoothScalesOptional": normal(rng, F16, 16), "quantMode": "pertoken"}
    call |= {"dstType": number, "yOut": np.zeros((2, 3, 16), dtype), "scaleOut": np.zeros((2, 3), F32)}
    return pick(rng, A2, A5), call | pick(rng, {"isSymmetrical": True}, {"offsetOut": np.zeros((2, 3), F32)})


def mx(rng):
    number, dtype = pick(rng, (36, E4M3), (40, FP4))
    axis, scales = pick(rng, (-1, (34, 1, 2)), (0, (1, 40, 2)))
    call = {"x": normal(rng, BF16, 34, 40), "axis": axis, "dstType": number, "blocksize": 32}
    return A5, call | {"yOut": np.zeros((34, 40), dtype), "mxscaleOut": np.ones(scales, E8M0)}


def block(rng):
    call = {"x": normal(rng, F16, 3, 130), "dstType": 2, "rowBlockSize": 1, "colBlockSize": 128}
    return pick(rng, A2, A5), call | {"yOut": np.zeros((3, 130), np.int8), "scaleOut": np.zeros((3, 2), F32)}


def static(rng):
    scale, y = normal(rng, F16, 8), np.zeros((3, 8), np.int8)
    call = {"x": normal(rng, F16, 3, 8), "scale": scale, "scales": scale, "offset": scale, "roundMode": "round"}
    return pick(rng, A2, A5), call | {"dstType": 2, "dtype": 2, "axis": -1, "y": y, "out": y}


def scale_words(rng):
    return A2, {"scale": normal(rng, F32, 6), "offset": normal(rng, F32, 6), "out": np.zeros(6, np.uint64)}


def int4_pack(rng):
    packed = pick(rng, np.zeros((5, 2), np.int32), np.zeros((5, 16), INT4), to_nz(np.zeros((5, 16), INT4)))
    return A2, {"weight": normal(rng, np.int32, 5, 16), "weightInt4Pack": packed}


def format_cast(rng):
    plain = normal(rng, np.int8, 5, 40)
    source, target = pick(rng, (plain, to_nz(plain)), (to_nz(plain), plain))
    return pick(rng, A2, A5), {"srcTensor": source, "dstTensor": target}


# An operator takes the first entry that its name starts with.
SEEDS = {
    "aclnnQuantMatmulV5": matmul,
    "aclnnQuantMatmulWeightNz": lambda rng: matmul(rng, nz=True),
    "aclnnQuantMatmul": lambda rng: matmul(rng, nz=rng.random() < 0.3, modes=MODES[:14]),
    "aclnnGrouped": grouped,
    "aclnnDynamicQuant": dynamic,
    "aclnnDynamicMxQuant": mx,
    "aclnnDynamicBlockQuant": block,
    "aclnnAscendQuant": static,
    "aclnnQuantize": static,
    "aclnnTransQuantParam": scale_words,
    "aclnnTransMatmulWeight": lambda rng: (A2, {"mmWeightRef": normal(rng, np.int8, 16, 64)}),
    "aclnnConvertWeightToINT4Pack": int4_pack,
    "aclnnNpuFormatCast": format_cast,
}
