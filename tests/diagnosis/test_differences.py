import io

import matplotlib.image
import numpy as np
import pytest

from quantemu.diagnosis.differences import Span, measure
from quantemu.diagnosis.mismatch_map import draw, png
from quantemu.diagnosis.outputs import CodedArray, decode, ulp_distance
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, INT4, INT8

FAULTS = [np.s_[0, 0], (777,), np.s_[512:640, 1024:1280]]


@pytest.mark.parametrize("dtype", [FP16, BF16, E4M3, E5M2, HIF8, E8M0, E2M1, E1M2, INT8, INT4])
def test_every_value_is_one_ulp_from_the_next(dtype):
    bits = ELEMENTS[dtype].bits
    codes = np.arange(2**bits, dtype=np.uint16 if bits == 16 else np.uint8)
    codes = codes[np.isfinite(decode(codes, dtype))]
    rising = CodedArray("out", dtype, codes[np.unique(decode(codes, dtype), return_index=True)[1]])
    assert (ulp_distance(rising[:-1], rising[1:]) == 1).all()
    assert ulp_distance(rising[:1], rising[-1:]) == rising.codes.size - 1


def test_the_histogram_and_the_worst_elements_go_by_ulp():
    golden = np.ones((2, 3, 4), np.float32)
    golden[0, 0, :2] = 0, np.nan
    dump = golden.copy()
    dump[0, 0, :2] = -0.0, -np.nan
    dump[1, 2, 3] = np.inf
    dump.view(np.uint32)[1, 0, 1:3] += np.uint32([1, 300])
    found = measure(
        CodedArray("out", FP32, golden.view(np.uint32)), CodedArray("out", FP32, dump.view(np.uint32)), worst=3
    )
    assert {label: count for label, count in found.histogram.items() if count} == {
        "0": 1,
        "1": 1,
        ">256": 1,
        "NaN or Inf": 1,
    }
    assert (found.mismatches, found.other_nans) == (4, 1)
    assert [(each.at, each.ulp) for each in found.worst] == [((1, 2, 3), np.inf), ((1, 0, 2), 300), ((1, 0, 1), 1)]
    assert (found.worst[1].golden_bits, found.worst[1].dump_bits) == ("0x3F800000", "0x3F80012C")
    assert found.spans == (Span(0, 1, 2), Span(0, 2, 2), Span(0, 3, 4))


def test_pieces_add_up_to_the_whole(rng):
    golden = rng.uniform(1, 2, (50, 3000)).astype(np.float32)
    steps = rng.integers(0, 1000, golden.shape).astype(np.uint32)
    dump = golden.view(np.uint32) + steps
    found = measure(CodedArray("out", FP32, golden.view(np.uint32)), CodedArray("out", FP32, dump), worst=200)
    assert np.array_equal(found.different, steps > 0)
    assert found.histogram[">256"] == np.count_nonzero(steps > 256)
    furthest = np.argsort(-steps.astype(int), axis=None, kind="stable")[:200]
    assert [each.at for each in found.worst] == [divmod(at, 3000) for at in furthest]
    relative = (dump.view(np.float32) - golden) / golden.astype(np.float64)
    assert f"MERE {relative.mean():.3g} " in found.verdicts["stat_rel_err"].detail
    assert f"MARE {relative.max():.3g} " in found.verdicts["stat_rel_err"].detail


def test_mx_distance_takes_element_and_scale_together():
    golden = CodedArray("y", E4M3, np.uint8([0x40, 0x7E, 0x40, 0, 0x40]), np.uint8([127, 127, 127, 255, 127]))
    dump = CodedArray("y", E4M3, np.uint8([0x38, 0x77, 0x40, 0, 0]), np.uint8([128, 128, 128, 255, 255]))
    assert ulp_distance(golden, dump).tolist() == [0, 1, 8, 0, np.inf]


@pytest.mark.parametrize("fault", [np.s_[1999, 2047], *(pytest.param(at, marks=pytest.mark.slow) for at in FAULTS)])
def test_map_colours_the_fault_and_nothing_else(fault):
    golden = np.full((2000, 2048), 0x3C00, np.uint16)
    dump = golden.copy()
    dump[fault] += 1
    found = measure(CodedArray("out", FP16, golden), CodedArray("out", FP16, dump))
    figure = draw([found])
    figure.draw_without_rendering()
    pixels = matplotlib.image.imread(io.BytesIO(png([found])))[::-1, :, :3]

    def coloured(row, column):
        x, y = figure.axes[0].transData.transform((column // 16 * 16 + 8, row // 16 * 16 + 8))
        red, _, blue = pixels[int(y), int(x)]
        return blue - red > 0.3

    assert coloured(*np.argwhere(dump != golden)[-1])
    assert not coloured(1500, 300)
