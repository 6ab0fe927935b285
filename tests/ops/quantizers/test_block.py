"""aclnnDynamicBlockQuant."""

import ml_dtypes
import numpy as np
import pytest
from support.arrays import assert_all_same, assert_same_bits
from support.operator_calls import INVALID, NULLPTR, OK, assert_refused, blank, plan, run
from support.quantizer_formulas import F32, cast, hard_rows

import quantemu
from quantemu.formats import E2M1, E4M3, E5M2, ELEMENTS, FP16, FP32, HIF8, INT4, INT8

ONE = F32(1)


@np.errstate(all="ignore")
def formula(soc, x, dtype, tile=(1, 128), min_scale=0.0, limit=None):
    x, floor, limit = x.astype(F32), F32(min_scale), F32(limit or ELEMENTS[dtype].largest)
    scaled, scales = np.empty_like(x), np.empty((*x.shape[:-2], *-(-np.array(x.shape[-2:]) // tile)), F32)
    for *batch, row, column in np.ndindex(scales.shape):
        where = (*batch, slice(row * tile[0], (row + 1) * tile[0]), slice(column * tile[1], (column + 1) * tile[1]))
        amax = np.abs(x[where]).max()
        if soc == "A2":
            scale = np.minimum(amax * (ONE / limit), ONE / floor)
            scaled[where] = x[where] * np.maximum(ONE / amax * limit, floor)
        else:
            scale = min(amax / limit, ONE / floor) if np.isfinite(amax / limit) else amax / limit
            scaled[where] = x[where] / scale
        scales[(*batch, row, column)] = scale
    return cast(scaled, dtype), scales


@pytest.mark.parametrize("min_scale", [0.0, 300.1])
@pytest.mark.parametrize("array_type", [np.float16, ml_dtypes.bfloat16, F32])
@pytest.mark.parametrize(("soc", "dtype"), [("A2", INT8), *[("Ascend950", d) for d in (INT8, HIF8, E5M2, E4M3)]])
def test_against_the_formulas(soc, dtype, array_type, min_scale):
    x = hard_rows(array_type, 141)
    with quantemu.soc(soc):
        got = quantemu.dynamic_block_quant(x, dtype, min_scale=min_scale)
    assert_all_same(got, formula(soc, x, dtype, min_scale=min_scale))


@pytest.mark.parametrize("tile", [(1, 64), (64, 192), (128, 128), (256, 256), (512, 64)])
def test_ragged_tiles_in_a_batch(tile):
    x = np.random.default_rng(0).standard_normal((2, tile[0] + 3, 260)).astype(np.float16)
    with quantemu.soc("Ascend950"):
        assert_all_same(quantemu.dynamic_block_quant(x, E4M3, block=tile), formula("950", x, E4M3, tile))


@pytest.mark.parametrize("soc", ["A2", "Ascend950"])
@pytest.mark.parametrize("min_scale", [0.0, -0.0, 1e-60])
def test_tiles_of_zeros_infinity_and_nan_without_a_cap(soc, min_scale):
    with quantemu.soc(soc):
        y, scale = quantemu.dynamic_block_quant(np.array([[0, 0], [np.inf, 1], [np.nan, 1]], F32), min_scale=min_scale)
    assert_same_bits(scale, np.array([[0], [np.inf], [np.nan]], F32))
    assert not y.any()


def test_both_versions_of_the_aclnn_api():
    x = hard_rows(np.float16, 130)
    got = np.zeros(x.shape, np.uint8), np.zeros((len(x), 3), F32)
    with quantemu.soc("Ascend950"):
        run("aclnnDynamicBlockQuant", x, 0.5, "round", 34, 1, 64, *got)
        assert_all_same(got, formula("950", x, HIF8, (1, 64), 0.5))
        run("aclnnDynamicBlockQuantV2", x, 0, None, 34, 1, 64, 224.0, *got)
        assert_all_same(got, formula("950", x, HIF8, (1, 64), limit=224))


def arguments(**changes):
    head = {"x": blank(FP16, (4, 200)), "minScale": 0.0, "mode": "rint", "dstType": INT8, "rows": 1, "columns": 128}
    return (head | {"y": blank(INT8, (4, 200)), "scale": blank(FP32, (4, 2))} | changes).values()


@pytest.mark.parametrize(
    ("soc", "changes", "status", "words"),
    [
        ("A2", {"x": None}, NULLPTR, "x is"),
        ("A2", {"scale": None}, NULLPTR, "scaleOut"),
        ("A2", {"x": blank(FP16, (0, 200))}, INVALID, "x must not be empty"),
        ("A2", {"x": blank(FP16, (200,))}, INVALID, "rank 2 to 3"),
        ("A2", {"x": blank(FP16, (1, 1, 4, 200))}, INVALID, "rank 2 to 3"),
        ("A2", {"dstType": E4M3}, INVALID, "dstType must be ACL_INT8 on Ascend910B"),
        ("A2", {"rows": 128}, INVALID, "rowBlockSize must be 1 on"),
        ("A2", {"columns": 64}, INVALID, "colBlockSize must be 128 on"),
        *[("A2", {"minScale": value}, INVALID, "minScale") for value in (-1.0, np.nan, None)],
        *[("Ascend950", {"dstType": dtype}, INVALID, "dstType") for dtype in (INT4, E2M1)],
        ("Ascend950", {"rows": 32}, INVALID, "rowBlockSize"),
        ("Ascend950", {"columns": 512}, INVALID, "colBlockSize"),
        ("Ascend950", {"mode": "round"}, INVALID, "must be 'rint'"),
        ("Ascend950", {"dstType": HIF8}, INVALID, "must be 'round'"),
        ("Ascend950", {"dstType": E5M2}, INVALID, "dtype of yOut"),
        ("Ascend950", {"scale": blank(FP32, (4, 1))}, INVALID, "scaleOut must have shape (4, 2)"),
    ],
)
def test_illegal_calls(soc, changes, status, words):
    with quantemu.soc(soc):
        assert plan("aclnnDynamicBlockQuant", *arguments()) == (OK, None)
        assert_refused(plan("aclnnDynamicBlockQuant", *arguments(**changes)), status, words)
