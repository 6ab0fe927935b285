import json

import ml_dtypes
import numpy as np
import pytest

from quantemu.cases import MODES, Case, CaseError, CaseTensor, new_case
from quantemu.diagnosis import explain
from quantemu.diagnosis.pipeline import Pipeline
from quantemu.diagnosis.probes.inputs import Column, Terms, cube_probe, integer_probe, scale_order_probe
from quantemu.formats import INT8

A2, A5 = "Ascend910B", "Ascend950"
TRACED = [(name, chip.value, {}) for name, mode in MODES.items() for chip in mode.chips]
TRACED = [each for each in TRACED if each[0] not in ("int4-pack", "format-cast")] + [
    ("pertoken-bf16", A2, {"batch": (2, 3), "bias": True, "options": {"scale_order": "sequential"}}),
    ("mx", A5, {"batch": (2,), "bias": True, "k": 96, "options": {"accumulator": "fp32"}}),
    ("mx-a8w4", A5, {"bias": True, "options": {"accumulator": "rounded"}}),
    ("fp8-dynamic", A5, {"per_tensor": True}),
    ("grouped-mxfp8", A5, {"options": {"mx_output_group": 64}}),
    ("dynamic-quant", A2, {"batch": (2,), "dtypes": {"yOut": "int32", "smoothScalesOptional": "bfloat16"}}),
    ("dynamic-quant", A5, {"batch": (2,), "attributes": {"quantMode": "perchannel"}}),
    ("dynamic-quant", A5, {"attributes": {"quantMode": "pertensor"}}),
    ("dynamic-mx-quant", A5, {"m": 40, "attributes": {"axis": 0}, "dtypes": {"yOut": "float4_e2m1fn"}}),
    ("dynamic-block-quant", A5, {"m": 100, "attributes": {"rowBlockSize": 64}}),
]


def steps(case, *at):
    return [(stage.step, stage.hex) for stage in explain(case, at).stages]


@pytest.mark.parametrize(("mode", "soc", "choices"), TRACED)
def test_a_trace_ends_in_the_bits_that_the_kernel_stores(mode, soc, choices, rng):
    case = new_case(mode, soc=soc, **choices)
    golden = Pipeline.of(case).read(case.run())[0]
    for at in (tuple(rng.integers(golden.codes.shape)), tuple(length - 1 for length in golden.codes.shape)):
        explanation = explain(case, at)
        assert int(explanation.stages[-1].hex, 16) == golden.codes[at]
        assert explanation.stages[-1].evidence is not None
        if golden.scales is not None:
            assert dict(steps(case, *at))["the group's scale"] == f"0x{golden.scales[at]:02X}"
        json.dumps(explanation.to_dict(), allow_nan=False)


def test_both_scale_orders_are_shown_step_by_step():
    case = scale_order_probe(A2, 16).case
    head = [("sum of the products", "0x00000A0F"), ("as int32", "0x00000A0F"), ("as float32", "0x4520F000")]
    assert steps(case, 1, 2) == [
        *head,
        ("x1Scale", "0x3DCCCCCD"),
        ("x2Scale", "0x3E99999A"),
        ("x1Scale * x2Scale", "0x3CF5C290"),
        ("times that product", "0x429A8000"),
        ("stored as bfloat16", "0x429A"),
    ]
    sequential = steps(case.with_options(scale_order="sequential"), 1, 2)
    assert sequential[-2:] == [("times x1Scale", "0x429A8001"), ("stored as bfloat16", "0x429B")]


def test_the_cut_of_a_scale_is_shown():
    arrays = {"x1": np.int8([[13]]), "x2": np.int8([[1]]), "x2Scale": np.float32([0.3])}
    inputs = {name: CaseTensor.from_array(array) for name, array in arrays.items()}
    case = Case("QuantMatmulV5", A5, inputs, {"out": CaseTensor.empty(ml_dtypes.bfloat16, (1, 1))})
    assert steps(case, 0, 0)[3:5] == [("x2Scale", "0x3E99999A"), ("cut to 10 fraction bits", "0x3E998000")]


def test_the_nine_bit_clamp_is_shown():
    stages = explain(integer_probe(A2, INT8, [Column(1000, 0.5, -200)]).case, (0, 0)).stages
    assert [stage.value for stage in stages[-5:]] == [500, 255, -200, 55, 55]


def test_blocks_carry_their_place_and_evidence_and_wide_values_stay_exact():
    stages = explain(cube_probe("mx", [Terms({0: 1, 32: 1, 33: 1, 34: 2.0**-23})]).case, (0, 0)).stages
    second = {stage.step: stage for stage in stages if stage.k == (32, 63)}
    assert second["sum of the products"][1:3] == (2 + 2**-23, "0x1.0000010000000p+1")
    assert (second["the block's term"].value, second["running sum"].value) == (2, 3)
    assert {stage.level for stage in second.values()} == {"device, in part"}


def test_a_quantizer_shows_what_sets_its_scale():
    case = new_case("dynamic-block-quant", soc=A5)
    tile = case.inputs["x"].array()[5, 128:].astype(np.float32)
    values = {stage.step: stage.value for stage in explain(case, (5, 200)).stages}
    assert values["the highest that shares its scale"] == tile.max()
    assert values["the lowest that shares its scale"] == tile.min()
    assert values["scaleOut"] == np.abs(tile).max() / np.float32(127)


@pytest.mark.parametrize("at", [(32, 0), (0, -1), (1,), (0, 0, 0), (0.5, 1), "3,4"])
def test_a_bad_index_is_refused(at):
    with pytest.raises(CaseError, match="at must"):
        explain(new_case("mx"), at)


def test_elements_that_nothing_computes_are_refused():
    case = new_case("grouped-mxfp8").with_inputs(groupList=CaseTensor.from_array(np.int64([2, 2, 4, 5])))
    with pytest.raises(CaseError, match="no expert owns row 5"):
        explain(case, (5, 0))
    with pytest.raises(CaseError, match="no arithmetic"):
        explain(new_case("format-cast", soc=A2), (0, 0))


def test_a_weights_offset_is_shown_with_the_sum_of_the_row():
    case = new_case("gmm-a8w4", soc="Ascend910B", dtypes={"offset": "float32", "out": "float16"})
    shown = {stage.step: stage.value for stage in explain(case, (0, 3)).stages}
    assert shown["the sum of the row"] == case.inputs["x"].array()[0].sum(dtype=np.int64)
    assert shown["offset"] in case.inputs["offset"].array()[:, 0, 3]
