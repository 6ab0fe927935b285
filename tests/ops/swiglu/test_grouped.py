"""The grouped SwiGLU operators' results. Float sums are exact here, so they don't depend on the accumulator."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.grouped_calls import Experts
from support.operator_calls import is_unwritten, run, unwritten
from support.quantizer_formulas import cast
from support.swiglu_formulas import BFLOAT16, F32, assert_outputs, block_rule, from_hex, row_rule, swiglu

import quantemu
from quantemu import QuantemuWarning, aclnn, grouped_matmul_swiglu_quant, soc, to_nz
from quantemu.api.arrays import computed
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, FP32, HIF8, INT8, code_values
from quantemu.ops.swiglu.grouped import VLLM_GROUPED_SWIGLU_NZ, VLLM_GROUPED_SWIGLU_V1_NZ

A2, A5, NAME = "Ascend910B", "Ascend950", "aclnnGroupedMatmulSwigluQuant"
COUNTS = [0, 9, 0, 0, 1, 0, 0, 20]
ENDS, OWNERS = np.cumsum(COUNTS), np.repeat(np.arange(len(COUNTS)), COUNTS)
ROWS = sum(COUNTS)


def int8_inputs(rng, k=48, n=160, largest=127):
    """Return x, weight and their scales. x has two rows that no expert owns."""
    x = rng.integers(-128, 128, (ROWS + 2, k), np.int8)
    weight = rng.integers(-largest - 1, largest + 1, (len(COUNTS), k, n), np.int8)
    weight_scale = (rng.uniform(0.5, 1.5, (len(COUNTS), n)) / largest).astype(F32)
    return x, weight, rng.uniform(0.005, 0.02, ROWS + 2).astype(F32), weight_scale


def products(x, weight):
    return np.einsum("mk,mkn->mn", x[:ROWS].astype(np.float64), weight[OWNERS].astype(np.float64)) + 0.0


def a8w8(x, weight, x_scale, weight_scale, version, limit=None):
    sums, tokens, channels = products(x, weight).astype(F32), x_scale[:ROWS, None], weight_scale[OWNERS].astype(F32)
    t = sums * tokens * channels if version == 1 else sums * channels * tokens
    return row_rule(swiglu(t, limit), "A" if version == 1 else "B", INT8)


def a8w4(x, weight, x_scale, scales, correction, limit=None):
    """`scales` are (E, G, N), with ten fraction bits."""
    halves = []
    for half in (x >> 4, (x & 15) - 8):
        parts = zip(np.split(half, scales.shape[1], 1), np.split(weight, scales.shape[1], 1), strict=True)
        terms = [(products(*part).astype(F32) * scales[OWNERS, g]).astype(np.float16) for g, part in enumerate(parts)]
        halves.append(sum(terms[1:], terms[0]).astype(F32))
    t = (16 * halves[0] + halves[1] + correction[OWNERS]) * x_scale[:ROWS, None]
    return row_rule(swiglu(t, limit), "A", INT8)


def a8w4_inputs(rng, groups, k=192, n=128):
    x, weight, x_scale, _ = int8_inputs(rng, k, n, largest=7)
    scales = rng.uniform(0.02, 0.1, (len(COUNTS), groups, n)).astype(np.float16).astype(F32)
    correction = 8 * (weight.reshape(len(COUNTS), groups, -1, n).sum(2) * scales.astype(np.float64)).sum(1)
    return x, weight, x_scale, scales, correction.astype(F32)


def words(scales):
    return scales.view(np.uint32).astype(np.uint64)


def through_aclnn(version, arguments, n, after=()):
    """Run into filled outputs, and check that the rows without an owner keep their bytes."""
    y, scale = unwritten(INT8, (ROWS + 2, n // 2)), unwritten(FP32, (ROWS + 2,))
    run(NAME + version, *arguments, y, scale, *after)
    assert is_unwritten(y[ROWS:])
    assert is_unwritten(scale[ROWS:])
    return y[:ROWS], scale[:ROWS]


@pytest.mark.parametrize(
    ("options", "codes", "scale"),
    [
        ({"version": 1}, [127, -16], "3D040E22"),
        ({}, [127, -17], "3D040E23"),
        ({"version": 1, "limit": 2}, [127, -16], "3CE3426F"),
    ],
)
def test_the_two_forms_give_different_bits(options, codes, scale):
    x, weight = np.zeros((1, 16), np.int8), np.zeros((1, 16, 32), np.int8)
    x[0, 0], weight[0, 0, [0, 1, 16, 17]] = 100, [67, -21, 77, 81]
    with soc(A2):
        found = grouped_matmul_swiglu_quant(x, weight, [0.1], np.full((1, 32), 0.003), [1], **options)
    assert_outputs(found, (np.array([codes + [0] * 14], np.int8), from_hex(scale)))


@pytest.mark.parametrize(("version", "scale_type"), [(1, F32), (1, np.float16), (1, BFLOAT16), (2, F32)])
@pytest.mark.parametrize("limit", [0, 1.5])
def test_int8_on_a2(rng, version, scale_type, limit):
    x, weight, x_scale, weight_scale = int8_inputs(rng)
    scales, options = (x_scale, weight_scale.astype(scale_type)), {"version": version, "limit": limit}
    expected = a8w8(x, weight, *scales, version, limit)
    with soc(A2):
        for each in (weight, np.ascontiguousarray(weight.swapaxes(1, 2)).swapaxes(1, 2), to_nz(weight)):
            assert_outputs(grouped_matmul_swiglu_quant(x, each, *scales, ENDS, **options), expected)


def test_every_int8_entry_on_a2(rng):
    x, weight, x_scale, weight_scale = inputs = int8_inputs(rng)
    nz, each, scales, n = to_nz(weight), [to_nz(matrix) for matrix in weight], list(weight_scale), weight.shape[2]
    fractals = aclnn.aclCreateTensor(nz.storage_shape, INT8, format=29, tensorData=nz.data)
    unlabelled = aclnn.aclCreateTensor(weight.shape, INT8, storageDims=nz.storage_shape, tensorData=nz.data)
    with soc(A2):
        for version, stack in (("", fractals), ("WeightNZ", fractals), ("WeightNZ", unlabelled)):
            found = through_aclnn(version, (x, stack, None, None, weight_scale, x_scale, ENDS), n, [None])
            assert_outputs(found, a8w8(*inputs, 1))
        for limit, clamp in ((1e-8, None), (2.0, 2.0)):
            found = through_aclnn("WeightNzTensorList", (x, each, None, None, scales, x_scale, ENDS, limit), n, [None])
            assert_outputs(found, a8w8(*inputs, 1, clamp))
        for version, lists in (("V2", ([fractals], [weight_scale])), ("WeightNzV2", (each, scales))):
            arguments = (x, *lists, None, None, x_scale, None, np.array(COUNTS), 7, 7, 7, 1, [1])
            assert_outputs(through_aclnn(version, arguments, n), a8w8(*inputs, 2))


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_int4_weights(rng, groups):
    x, weight, x_scale, scales, correction = inputs = a8w4_inputs(rng, groups)
    int4, given = weight.astype(ml_dtypes.int4), scales if groups > 1 else scales[:, 0]
    expected, packed = a8w4(*inputs), quantemu.pack_int4(int4)
    with soc(A2):
        for each in (int4, packed, to_nz(int4)):
            assert_outputs(grouped_matmul_swiglu_quant(x, each, x_scale, given, ENDS), expected)
        found = grouped_matmul_swiglu_quant(x, int4, x_scale, given, ENDS, correction=correction + 1, limit=2)
        assert_outputs(found, a8w4(*inputs[:4], correction + 1, 2))
        assert_outputs(
            through_aclnn("", (x, packed, correction, None, words(given), x_scale, ENDS), 128, [None]), expected
        )
        lists = list(packed), list(words(given)), list(correction)
        arguments = (x, *lists, None, x_scale, None, ENDS, int(groups > 1), 0, 0, 0, None)
        assert_outputs(through_aclnn("V2", arguments, 128), expected)


def test_only_vllm_ascends_v2_clamps_int4_weights(rng):
    x, weight, x_scale, scales, correction = inputs = a8w4_inputs(rng, 1)
    nz, scale = to_nz(weight.astype(ml_dtypes.int4)), words(scales[:, 0])
    shared = {"x": x, "xScale": x_scale, "groupList": ENDS, "swigluLimit": 2.0}
    found = computed(
        VLLM_GROUPED_SWIGLU_NZ, weight=[nz], weightScale=[scale], weightAssistMatrix=[correction], **shared
    )
    assert_outputs(found, a8w4(*inputs, 2))
    with pytest.warns(QuantemuWarning, match="swigluLimit = 2 is ignored"):
        found = computed(VLLM_GROUPED_SWIGLU_V1_NZ, weight=nz, weightScale=scale, bias=correction, **shared)
    assert_outputs(found, a8w4(*inputs))


@pytest.mark.parametrize("rounded_to", [F32, np.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "y_dtype"),
    [(INT8, INT8, INT8), (INT8, INT8, E4M3), (E4M3, E4M3, E4M3), (E5M2, E4M3, E5M2), (E4M3, E5M2, INT8), (HIF8,) * 3],
    ids=lambda dtype: dtype.name,
)
def test_per_token_on_950(rng, x_dtype, weight_dtype, y_dtype, rounded_to):
    x, weight, x_scale, weight_scale = int8_inputs(rng, 35, 70, largest=3)
    x, x_scale = x // 32, x_scale * 16
    t = products(x, weight).astype(F32) * weight_scale[OWNERS] * x_scale[:ROWS, None]
    options = {"out_dtype": y_dtype, "dequant_dtype": rounded_to, "x_dtype": x_dtype, "weight_dtype": weight_dtype}
    with soc(A5):
        found = grouped_matmul_swiglu_quant(
            cast(x, x_dtype), cast(weight, weight_dtype), x_scale, weight_scale, COUNTS, group_list_type=1, **options
        )
    assert_outputs(found, row_rule(swiglu(t).astype(rounded_to).astype(F32), "B", y_dtype))


@pytest.mark.parametrize(("dtype", "code"), [(INT8, 0), (E4M3, 0x7F), (E5M2, 0x7F), (HIF8, 0x80)])
def test_a_row_of_zeros_gives_nan_codes_on_950(dtype, code):
    x, weight = np.zeros((1, 8), np.int8), np.ones((1, 8, 4), np.int8)
    with soc(A5):
        found = grouped_matmul_swiglu_quant(x, weight, [1.0], np.ones((1, 4)), [1], out_dtype=dtype)
    assert_outputs(found, (np.full((1, 2), code, np.uint8), np.zeros(1, F32)))


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "y_dtype", "k", "n"),
    [
        (E4M3, E4M3, E4M3, 100, 128),
        (E5M2, E5M2, E5M2, 33, 202),
        (E2M1, E2M1, E2M1, 100, 76),
        (E1M2, E2M1, E1M2, 66, 128),
        (E4M3, E2M1, E4M3, 96, 256),
    ],
    ids=str,
)
def test_mx(x_dtype, weight_dtype, y_dtype, k, n):
    call = Experts.random(COUNTS, k, n, x_dtype, weight_dtype, spare_rows=2)
    call.x_scale[3], call.x_scale[4, 0] = 66, 255  # a row whose blocks have tiny scales, and one of NaN
    x_scale = np.where(call.x_scale == 255, np.nan, 2.0 ** (call.x_scale - 127.0)).reshape(ROWS + 2, -1)
    weight_scale = 2.0 ** (call.weight_scale.swapaxes(2, 3).reshape(len(COUNTS), -1, n) - 127.0)
    x = code_values(x_dtype)[call.x] * x_scale.repeat(32, 1)[:, :k]
    t = products(x, code_values(weight_dtype)[call.weight] * weight_scale.repeat(32, 1)[:, :k])
    dtypes = {"x_dtype": x_dtype, "weight_dtype": weight_dtype, "out_dtype": y_dtype}
    with soc(A5):
        found = grouped_matmul_swiglu_quant(call.x, call.weight, call.x_scale, call.weight_scale, ENDS, **dtypes)
    assert_outputs(found, block_rule(swiglu(t).astype(BFLOAT16), y_dtype))


@pytest.mark.parametrize(("weight_type", "scale_type"), [(np.int8, BFLOAT16), (ml_dtypes.int4, F32)])
def test_memory_follows_the_experts_that_have_rows(weight_type, scale_type):
    experts, k, n = 1024, 64, 4096
    weight, scales = np.broadcast_to(weight_type(1), (experts, k, n)), np.ones((experts, n), scale_type)
    counts = np.bincount([3, 900], minlength=experts)
    tracemalloc.start()
    with soc(A2):
        y, _ = grouped_matmul_swiglu_quant(np.ones((2, k), np.int8), weight, [1, 1], scales, counts.cumsum(), version=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (y == 127).all()
    assert peak < scales.nbytes / 16
