"""Every mode makes a legal case whose data means what it should."""

import itertools
import tracemalloc

import numpy as np
import pytest

import quantemu
from quantemu.cases import MODES, CaseError, load_case, new_case, save_case
from quantemu.chips import Chip
from quantemu.formats import INT4, INT8, INT32, code_values
from quantemu.ops.examples import Request, activations, weights
from quantemu.ops.quant_matmul.modes import SUPPORTED, modes_on, refused_dtypes

EVERY_MODE = [(mode.name, chip.value) for mode in MODES.values() for chip in mode.chips]
MATMUL_MODES = [pytest.param(mode, chip, id=f"{mode.name}-{chip.value}") for chip in Chip for mode in modes_on(chip)]


def layer_error(case, seed=0):
    """Return the output's error against the float layer that the case was quantized from, relative to its size."""
    request, (*batch, m, n) = Request(None, None, np.random.default_rng(seed)), case.outputs["out"].shape
    k = next(case.plan()[0].jobs()).k
    exact = activations(request, (*batch, m, k)) @ weights(request, (k, n))
    if "bias" in case.inputs:
        exact += request.random.normal(0, 0.25, n)
    out = case.run()["out"]
    values = out.array().astype(np.float64)
    if out.dtype is INT8:
        offset = case.inputs.get("x2Offset", case.inputs.get("offset"))
        values = (values - (0 if offset is None else offset.array())) * 4 / 127
        exact = exact.clip(-4, 4)
    if out.dtype is INT32:
        values *= case.inputs.get("x2Scale", case.inputs.get("scale")).array().astype(np.float64)
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


def error_limit(pair):
    return {("INT8", "INT8"): 0.04, ("INT4", "INT4"): 0.35}.get(tuple(dtype.name[4:] for dtype in pair), 0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("mode", "soc"), EVERY_MODE)
@pytest.mark.parametrize(
    "form", ["bin", *(pytest.param(form, marks=pytest.mark.slow) for form in ("npy", "safetensors"))]
)
def test_every_mode_runs_the_same_from_its_files(mode, soc, form, tmp_path):
    case = new_case(mode, soc=soc)
    loaded = load_case(save_case(case, tmp_path, form=form))
    outputs, again = case.run(), loaded.run()
    assert (loaded.operator, loaded.soc, loaded.attributes) == (case.operator, soc, case.attributes)
    for name, output in outputs.items():
        assert np.array_equal(output.data, again[name].data)
    assert len(np.unique(next(iter(outputs.values())).codes())) > 1


@pytest.mark.parametrize(("mode", "chip"), MATMUL_MODES)
def test_every_pair_of_a_matmul_mode_approximates_its_float_layer(mode, chip):
    for pair in mode.pairs:
        case = new_case(mode.name, soc=chip.value, dtypes={"x1": pair[0], "x2": pair[1]})
        assert case.plan()[0].mode == mode.name
        assert layer_error(case) < error_limit(pair)


@pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")
@pytest.mark.parametrize(("mode", "chip"), MATMUL_MODES)
def test_every_dtype_of_a_matmul_mode_approximates_its_float_layer(mode, chip):
    choices = [{"out": dtype} for dtype in mode.out] + [{"x2Scale": dtype} for dtype in mode.x2_scale]
    choices += [{"bias": dtype, "out": dtype if dtype and mode.is_a8w4 else mode.out[0]} for dtype in mode.bias]
    for dtypes in choices:
        # An int32 bias is scaled with each token, so it can only be right for the average one.
        slack = 0.05 if dtypes.get("bias") is INT32 and None not in mode.x1_scale else 0
        assert layer_error(new_case(mode.name, soc=chip.value, dtypes=dtypes)) < error_limit(mode.pairs[0]) + slack


@pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")
@pytest.mark.parametrize(("mode", "chip"), MATMUL_MODES)
def test_layouts_leave_the_layer_the_same(mode, chip):
    batch = None if mode.unbatched else (2, 3)
    shape = {"soc": chip.value, "m": 5, "batch": batch}
    wanted = new_case(mode.name, **shape)
    assert layer_error(wanted) < error_limit(mode.pairs[0])
    tried = 0
    for (version, on_chip, nz), t1, t2 in itertools.product(SUPPORTED, *[(False, True)] * 2):
        if on_chip is not chip or mode.name not in SUPPORTED[version, chip, nz]:
            continue
        if set(mode.pairs[0]) & set(refused_dtypes(version, chip, nz)):
            continue
        if (mode.transpose_nz if nz else mode.transpose_x2) not in (None, t2):
            continue
        if t1 and (mode.unbatched or INT4 in mode.pairs[0] or (nz and not mode.transposes_x1_beside_nz)):
            continue
        case = new_case(mode.name, **shape, operator=version, nz=nz, transpose_x1=t1, transpose_x2=t2)
        assert np.array_equal(case.run()["out"].data, wanted.run()["out"].data)
        tried += 1
    assert tried


@pytest.mark.parametrize("mode", ["int8-static", "int8-requant", "pertoken-bf16", "fp8-dynamic"])
def test_per_tensor_scales(mode):
    case = new_case(mode, soc="Ascend950", per_tensor=True, bias=mode != "pertoken-bf16")
    assert case.inputs["x2Scale"].shape == (1,)
    assert layer_error(case) < 0.06


def test_blocks_of_rows():
    case = new_case("fp8-block", m=130, k=200, n=140, attributes={"groupSize": [128, 128, 128]})
    assert case.inputs["x1Scale"].shape == (2, 2)
    assert layer_error(case) < 0.06


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("mode", "dtypes", "attributes", "limit"),
    [
        ("grouped-mxfp8", {}, {"groupListType": 1}, 0.1),
        ("grouped-mxfp8", {"x": "e5m2", "y": "e5m2"}, {"scaleAlg": 1}, 0.15),
        ("grouped-mxfp4", {"weight": "e1m2"}, {"scaleAlg": 2, "dstTypeMax": 7}, 0.3),
        ("grouped-mxfp4", {"x": "e1m2", "y": "e4m3"}, {}, 0.3),
    ],
)
def test_grouped_cases_approximate_their_experts(mode, dtypes, attributes, limit, transposed):
    case = new_case(mode, m=20, k=96, n=64, experts=3, transpose_x2=transposed, dtypes=dtypes, attributes=attributes)
    request = Request(None, None, np.random.default_rng(0))
    x, w = activations(request, (20, 96)), weights(request, (3, 96, 64))
    groups = case.inputs["groupList"].array()
    c = np.einsum(
        "mk,mkn->mn", x, w[np.repeat(range(3), groups if attributes.get("groupListType") else np.diff([0, *groups]))]
    )
    exact = c / (1 + np.exp(-1.5957691 * (c + 0.044715 * c**3)))
    y, scale = case.run().values()
    values = code_values(y.dtype)[y.codes()] * np.repeat(scale.array().astype(np.float32).reshape(20, 2), 32, axis=1)
    assert np.linalg.norm(values - exact) / np.linalg.norm(exact) < limit


@pytest.mark.parametrize(
    ("mode", "choices"),
    [
        ("dynamic-quant", {"dtypes": {"yOut": "int32", "smoothScalesOptional": "bf16"}, "batch": (2,)}),
        ("dynamic-quant", {"dtypes": {"yOut": "hifloat8"}, "attributes": {"quantMode": "perchannel"}}),
        ("dynamic-quant-asymmetric", {"attributes": {"quantMode": "pertensor"}}),
        ("dynamic-mx-quant", {"dtypes": {"yOut": "e2m1"}, "attributes": {"axis": 0, "scaleAlg": 2, "dstTypeMax": 7}}),
        ("dynamic-block-quant", {"dtypes": {"yOut": "hifloat8"}, "attributes": {"rowBlockSize": 128}}),
        ("ascend-quant", {"dtypes": {"y": "int4"}, "attributes": {"sqrtMode": True}}),
        ("quantize", {"dtypes": {"out": "uint8"}, "attributes": {"axis": 0}}),
        ("quantize", {"dtypes": {"out": "e4m3", "zeroPoints": None}, "per_tensor": True}),
        ("trans-quant-param", {"attributes": {"roundMode": 1}}),
        ("int4-pack", {"dtypes": {"weightInt4Pack": "int4"}}),
        ("format-cast", {"dtypes": {"srcTensor": "bf16"}, "k": 20, "n": 24}),
    ],
)
def test_quantizer_choices_use_their_range(mode, choices):
    first = next(iter(new_case(mode, soc="Ascend950", **choices).run().values()))
    assert len(np.unique(first.codes())) >= 15


def test_the_seed_decides_the_data():
    first, again, other = (new_case("mx", seed=seed).inputs["x1"].data for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("mode", "choices", "message"),
    [
        ("int8-blok", {}, "did you mean 'int8-block'"),
        ("int8-block", {"soc": None}, "pass --soc"),
        ("mx", {"soc": "A2"}, "only on Ascend950"),
        ("a4w4-group", {"k": 512}, "k must be a multiple of 1024, got 512"),
        ("mx", {"m": 0}, "m must be positive"),
        ("mx", {"m": 10**6, "k": 10**6}, "elements"),
        ("mx", {"experts": 2}, "no choice of experts"),
        ("mx", {"seed": -1}, "seed must be"),
        ("mx", {"dtypes": {"x1": "int8"}}, "x1 and x2 must be one of"),
        ("mx", {"dtypes": {"outt": "int8"}}, "did you mean 'out'"),
        ("mx", {"dtypes": {"x2": None}}, "x2"),
        ("int8-static", {"dtypes": {"out": "float32"}}, "one of bfloat16, float16, got float32"),
        ("fp8-block", {"bias": True}, "takes no bias"),
        ("int8-block", {"nz": True}, "nor does another call"),
        ("mx", {"operator": "QuantMatmulV3"}, "these do: aclnnQuantMatmulV5"),
        ("grouped-mxfp8", {"attributes": {"scale_alg": 1}}, "did you mean 'scaleAlg'"),
    ],
)
def test_bad_requests(mode, choices, message):
    with pytest.raises(CaseError, match=message):
        new_case(mode, **{"soc": "Ascend950", **choices})


def test_a_request_that_the_chip_refuses_gets_its_reason():
    with pytest.raises(quantemu.AclnnError, match="scaleAlg"):
        new_case("grouped-mxfp8", attributes={"scaleAlg": 2})


@pytest.mark.parametrize("mode", ["pertoken-bf16", "a8w4-group", "mx", "grouped-mxfp4", "quantize"])
def test_a_large_case_needs_little_more_than_its_floats(mode):
    sizes = {"m": 8, "n": 1024} if "n" in MODES[mode].choices else {"m": 1024}
    sizes |= {"experts": 1} if "experts" in MODES[mode].choices else {}
    tracemalloc.start()
    new_case(mode, soc=MODES[mode].chips[0].value, k=4096, **sizes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * 1024 * 4096


def test_a_call_is_checked_before_its_data_is_made():
    tracemalloc.start()
    with pytest.raises(quantemu.AclnnError, match="65535"):
        new_case("int8-bf16", soc="A2", m=2000, k=100_000, n=2000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24
