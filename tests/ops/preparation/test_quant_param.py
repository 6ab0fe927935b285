"""aclnnTransQuantParam, V2 and V3."""

import numpy as np
import pytest
from support.arrays import LAYOUTS, WRITABLE_LAYOUTS
from support.operator_calls import INVALID, NULLPTR, assert_refused, blank, plan, run

import quantemu
from quantemu.formats import FP16, FP32, INT32, UINT64

F32 = np.float32
SIGNED = 1 << 46


@pytest.fixture(autouse=True)
def on_950():
    with quantemu.soc("Ascend950"):
        yield


@pytest.mark.parametrize("soc", ["A2", "Ascend950"])
def test_a_known_word(soc):
    scale, offset, out = np.array([0.3], F32), np.array([-2.5], F32), np.zeros(1, np.int64)
    with quantemu.soc(soc):
        run("aclnnTransQuantParamV2", scale, offset, out)
        assert out[0] == 0x00007FC03E998000
        run("aclnnTransQuantParamV3", scale, offset, 1, out)
        assert out[0] == 0x00007FC03E99A000
        assert quantemu.trans_quant_param([0.3]).tolist() == [0x000040003E998000]


@pytest.mark.parametrize(
    ("bits", "truncated", "rounded"),
    [
        (0x3F800FFF, 0x3F800000, 0x3F800000),
        (0x3F801000, 0x3F800000, 0x3F800000),
        (0x3F801001, 0x3F800000, 0x3F802000),
        (0xBF803000, 0xBF802000, 0xBF804000),
        (0x3FFFFFFF, 0x3FFFE000, 0x40000000),
        (0x7F7FFFFF, 0x7F7FE000, 0x7F800000),
        (0x807FFFFF, 0x807FE000, 0x80000000),
        (0xFF800000, 0xFF800000, 0xFF800000),
        (0xFFFFFFFF, 0xFFFFE000, 0xFFFFE000),
        (0x7F801FFF, 0x7F800000, 0x7F800000),
    ],
    ids=hex,
)
def test_scale_bits(bits, truncated, rounded):
    scale = np.array([bits], np.uint32).view(F32)
    words = [int(quantemu.trans_quant_param(scale, round_mode=mode)[0]) for mode in (0, 1)]
    assert words == [SIGNED | truncated, SIGNED | rounded]


def test_offsets_round_to_even_and_clamp_to_nine_bits():
    offsets = {0.5: 0, 1.5: 2, -0.5: 0, -1: -1, 255.5: 255, -256.5: -256, np.inf: 255, -1e30: -256, np.nan: 0}
    words = quantemu.trans_quant_param([0.0], list(offsets))
    assert words.tolist() == [SIGNED | offset % 512 << 37 for offset in offsets.values()]


@pytest.mark.parametrize(
    ("scale", "offset", "out"),
    [((3,), (1,), (3,)), ((1,), (3,), (3,)), ((1, 3), (3,), (1, 3)), ((2, 3), (1, 3), (2, 3)), ((2, 3), (1,), (2, 3))],
)
def test_shapes(scale, offset, out):
    assert quantemu.trans_quant_param(np.ones(scale), np.ones(offset)).shape == out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    scale, offset = np.linspace(1, 9, 6, dtype=F32).reshape(2, 3), np.array([[1, 2, 3]], F32)
    out = WRITABLE_LAYOUTS.get(layout, np.asarray)(np.zeros((2, 3), np.uint64))
    run("aclnnTransQuantParamV3", LAYOUTS[layout](scale), LAYOUTS[layout](offset), 1, out)
    np.testing.assert_array_equal(out, quantemu.trans_quant_param(scale, offset, round_mode=1))


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"scale": None}, NULLPTR, "scale"),
        ({"out": None}, NULLPTR, "out"),
        ({"mode": 2}, INVALID, "roundMode"),
        ({"scale": blank(FP16, (4,))}, INVALID, "dtype of scale"),
        ({"scale": blank(FP32, (0,))}, INVALID, "empty"),
        ({"scale": blank(FP32, (1, 1, 4))}, INVALID, "rank"),
        ({"scale": blank(FP32, (4,), format=0)}, INVALID, "format of scale"),
        ({"offset": blank(FP32, (0,))}, INVALID, "offset must not be empty"),
        ({"offset": blank(FP32, (2, 4))}, INVALID, "offset must have shape"),
        ({"offset": blank(FP32, (3,))}, INVALID, "first axis"),
        ({"scale": blank(FP32, (2, 4)), "offset": blank(FP32, (4,))}, INVALID, "first axis"),
        ({"scale": blank(FP32, (2, 4)), "offset": blank(FP32, (2,))}, INVALID, "broadcast"),
        ({"scale": blank(FP32, (1, 1)), "offset": blank(FP32, (4,))}, INVALID, "broadcast"),
        ({"offset": blank(FP32, (1, 4))}, INVALID, "broadcast"),
        ({"out": blank(INT32, (4,))}, INVALID, "dtype of out"),
        ({"out": blank(UINT64, (1, 4))}, INVALID, "out must have shape (4,)"),
        ({"out": blank(UINT64, (4,), format=47)}, INVALID, "format of out"),
    ],
)
def test_illegal_calls(changes, status, words):
    arguments = {"scale": blank(FP32, (4,)), "offset": None, "mode": 0, "out": blank(UINT64, (4,))} | changes
    assert_refused(plan("aclnnTransQuantParamV3", *arguments.values()), status, words)


def test_a2_takes_no_matrix_of_scales():
    with quantemu.soc("A2"), pytest.raises(quantemu.AclnnError, match="flatten"):
        quantemu.trans_quant_param(np.ones((2, 3)))


def test_the_first_version_keeps_every_bit_rounds_ties_away_and_pads():
    words, size, status = quantemu.aclnn.aclnnTransQuantParam([0.1, 1, 1], [2.5, -0.5, 0.49999997, 1000])
    tenth, one = 0x3DCCCCCD | SIGNED, 0x3F800000 | SIGNED
    assert (size, status) == (16, 0)
    assert words.tolist() == [tenth | 3 << 37, one | 0x1FF << 37, one, 255 << 37] + [0] * 12
    assert quantemu.aclnn.aclnnTransQuantParam(np.ones(1, F32))[0].tolist() == [one]


@pytest.mark.parametrize("bad", [[], 1.0, ["1"], np.ones((2, 2), F32), None])
def test_the_first_version_refuses_what_is_no_vector(bad):
    assert quantemu.aclnn.aclnnTransQuantParam(bad) == (None, 0, INVALID)
    assert "scaleArray must be" in quantemu.aclnn.aclGetRecentErrMsg()
