import ml_dtypes
import numpy as np
import pytest
from support.gelu_examples import GELU_CHECKSUM, GELU_STEPS, gelu_checksum

from quantemu.formats import E1M2, E2M1, E4M3, E5M2
from quantemu.jobs import MxRule, Quantize, ScaleRule
from quantemu.reference.activations import gelu
from quantemu.reference.mx import quantize_blocks, scale_bytes

FLOOR = MxRule(ScaleRule.FLOOR)
CARRY_6, CARRY_7 = MxRule(ScaleRule.CARRY, carry=0x3F), MxRule(ScaleRule.CARRY, carry=0x1F)


def ceiling(limit, **options):
    return MxRule(ScaleRule.CEILING, float(np.float32(1 / limit)), **options)


def from_bits(*bits):
    return np.array(bits, np.uint32).view(np.float32)


@pytest.mark.parametrize("row", GELU_STEPS)
def test_gelu_step_by_step(row):
    seen = {}
    gelu(from_bits(row[0]), lambda name, values, index: seen.update({name: values.view(np.uint32).item()}))
    assert [seen[f"gelu {name}"] for name in ("c3", "t", "u", "e", "q", "v")] == [*row[1:-1], row[-1] << 16]


def test_gelu_at_the_ends_of_the_range():
    v = gelu(from_bits(0x7F800000, 0x7F7FFFFF, 0x80FFFFFE, 0x00FFFFFF, 0x00000001, 0xFF800000))
    assert v[:-1].view(np.uint32).tolist() == [0x7F800000, 0x7F800000, 0x80000000, 0x00800000, 0]
    assert np.isnan(v[-1])


@pytest.mark.slow
def test_gelu_checksum():
    assert gelu_checksum(lambda c: gelu(c).view(np.uint32) >> 16) == GELU_CHECKSUM


@pytest.mark.parametrize(
    ("values", "dtype", "rule", "scale", "codes"),
    [
        ("3FF0 3F57 BE23 8000", E4M3, FLOOR, 0x77, "7E 75 E2 80"),
        ("3FF0 3F57 BE23 8000", E5M2, FLOOR, 0x70, "7B 77 ED 80"),
        ("3FF0 3F57 BE23 8000", E2M1, FLOOR, 0x7D, "07 05 09 08"),
        ("3FF0 3F57 BE23 8000", E1M2, FLOOR, 0x7F, "07 03 09 08"),
        ("3FF0 3F57 BE23 8000", E4M3, ceiling(448), 0x78, "77 6D DA 80"),
        ("3FF0 3F57 BE23 8000", E5M2, ceiling(57344), 0x71, "78 73 E9 80"),
        ("43E0 3F88", E4M3, ceiling(448), 0x7F, "7E 38"),
        ("43E1 3F88", E4M3, ceiling(448), 0x80, "76 30"),
        ("43F0", E4M3, FLOOR, 127, "7E"),
        ("43F0", E4M3, ceiling(448), 128, "77"),
        ("40C0 4020 BE23 3E80", E2M1, CARRY_6, 0x7F, "07 04 08 00"),
        ("40C1 4020 BE23 3E80", E2M1, CARRY_6, 0x80, "05 02 08 00"),
        ("40E0 4020 BE23 3E80", E2M1, CARRY_7, 0x7F, "07 04 08 00"),
        ("40E1 4020 BE23 3E80", E2M1, CARRY_7, 0x80, "06 02 08 00"),
        ("40E1 4020 BE23 3E80", E2M1, ceiling(8), 0x7F, "07 04 08 00"),
        ("0400 8380", E4M3, FLOOR, 0x00, "00 80"),
        ("0400 8380", E4M3, ceiling(448), 0x00, "78 F0"),
        ("7F80 BE23", E4M3, FLOOR, 0xFF, "00 00"),
        ("BE23 FFC0", E2M1, CARRY_6, 0xFF, "00 00"),
    ],
)
def test_mx_blocks(values, dtype, rule, scale, codes):
    block = np.array([int(word, 16) for word in values.split()], np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    found, scales = quantize_blocks(np.pad(block, (0, 32 - len(block))), 32, rule, Quantize(dtype))
    assert scales.tolist() == [scale]
    assert found.tobytes() == bytes.fromhex(codes).ljust(32, b"\0")


@pytest.mark.parametrize(
    ("amax", "rule", "scale"),
    [
        (0x40C0C000, CARRY_6, 128),
        (0x40C0C000, CARRY_6._replace(truncate_amax=True), 127),
        (0x01C00000, ceiling(8), 1),
        (0x01C00000, ceiling(8, subnormal_carry=False), 0),
        (0x01800000, ceiling(8), 0),
        (0x00000001, ceiling(8, lowest_amax=16.0), 128),
        (0x00000000, ceiling(8, lowest_amax=16.0), 0),
    ],
)
def test_options_of_the_scale_rules(amax, rule, scale):
    assert scale_bytes(from_bits(amax), rule, E2M1).tolist() == [scale]
