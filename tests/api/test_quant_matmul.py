import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.quant_matmul import A2, A5, BF16, E4M3, F16, F32, INT4, MODES, example, run, words

import quantemu
from quantemu import AclnnError, quant_matmul, soc, to_nz, unpack_int4

pytestmark = pytest.mark.filterwarnings("error")
KEYWORDS = {"x1Scale": "x1_scale", "x2Scale": "x2_scale", "yScale": "y_scale", "x2Offset": "x2_offset"}


def keywords(call):
    named = {KEYWORDS.get(name, name): value for name, value in call.items() if name not in ("out", "groupSize")}
    return named | {"out_dtype": call["out"].dtype}


def scales_of(packed):
    return packed.astype(np.uint32).view(F32)


@pytest.mark.parametrize(("mode", "chip"), [(m, c) for m, c in MODES if not m.startswith("a8w4")])
def test_plain_arrays_and_float_scales_give_the_aclnn_apis_bits(rng, mode, chip):
    call = example(mode, rng)
    given = keywords(call)
    if (mode, chip) != ("int8-block", A2):
        given["x2"] = np.ascontiguousarray(call["x2"])
    if mode == "int8-requant":
        given["x2_offset"] = (((call["x2Scale"] >> np.uint64(37)).astype(int) + 256) % 512 - 256).astype(F32)
    given |= {name: scales_of(v).ravel() for name, v in given.items() if "scale" in name and v.dtype == np.uint64}
    given |= {"bias": call["bias"].ravel()} if "bias" in call else {}
    with soc(chip):
        assert_same_bits(quant_matmul(**given), run(chip, call))


@pytest.mark.parametrize("mode", ["a8w4-channel", "a8w4-group"])
@pytest.mark.parametrize("prepare", [unpack_int4, np.asarray, lambda x2: np.asfortranarray(unpack_int4(x2))])
def test_a8w4_gets_its_correction(rng, mode, prepare):
    call = example(mode, rng)
    call["x2Scale"] &= ~np.uint64(0x1FFF)
    scales = np.atleast_2d(scales_of(call["x2Scale"])).astype(np.float64)
    weight = unpack_int4(call["x2"]).astype(np.float64) * scales.repeat(len(call["x2"]) // len(scales), axis=0)
    x1_scale, dtype = call["x1Scale"].ravel(), call["out"].dtype
    with soc(A2):
        out = quant_matmul(
            call["x1"],
            prepare(call["x2"]),
            scales_of(call["x2Scale"]),
            x1_scale=x1_scale,
            y_offset=call["yOffset"],
            out_dtype=dtype,
        )
    exact = (call["x1"] @ weight + call["yOffset"]) * x1_scale[:, None]
    np.testing.assert_allclose(out.astype(F32), exact, atol=0.01 * abs(exact).max())
    assert_same_bits(out, run(A2, call | {"yOffset": (8 * weight.sum(axis=0) + call["yOffset"]).astype(F32)}))


@pytest.mark.parametrize("transposed", [False, True])
def test_a8w4_with_an_nz_weight(rng, transposed):
    x1, x2 = example("int8-static", rng)["x1"], example("a4w4-static", rng)["x2"]
    with soc(A2):
        results = [
            quant_matmul(x1, weight, np.full(24, 0.25), x1_scale=np.ones(5), out_dtype=F16)
            for weight in (x2, to_nz(x2, transposed=transposed))
        ]
    assert_same_bits(*results)


@pytest.mark.parametrize("prepare", [np.asarray, to_nz])
def test_repeated_a8w4_calls_see_changed_weights_and_scales(rng, prepare):
    x1, tokens = rng.integers(-128, 128, (1, 64), np.int8), np.ones(1, F32)
    weight, scales = prepare(example("a4w4-static", rng)["x2"][:1, :8].repeat(64, 0).repeat(8, 1)), np.empty(64, F32)
    for _ in range(4):
        codes = weight.view(np.uint8) if prepare is np.asarray else weight.data
        codes[...], scales[...] = rng.integers(0, 16, codes.shape), 2.0 ** rng.integers(-6, 0, 64)
        with soc(A2):
            out = quant_matmul(x1, weight, scales, x1_scale=tokens, out_dtype=F16)
        values = (weight if prepare is np.asarray else weight.to_array()).astype(np.int32)
        assert_same_bits(out, (x1 @ values * scales).astype(F16))


def test_an_offset_applies_to_ready_made_words_too():
    x = np.ones((2, 2), np.int8)
    with soc(A2):
        assert quant_matmul(x, x, words([1], [50]), x2_offset=[3, -4], out_dtype="int8").tolist() == [[5, -2]] * 2


def test_python_numbers_and_batches():
    with soc(A5):
        out = quant_matmul(np.ones((3, 1, 4), np.int8), np.ones((4, 2), np.int8), 0.5, bias=[2, 4], out_dtype="fp16")
    assert out.tolist() == [[[3, 4]]] * 3


def test_uint8_codes_with_the_format_named():
    codes = np.array([[0x08, 0x10]], np.uint8)  # 1 and 2
    with soc(A5):
        weight = to_nz(np.tile(codes.T, 2), dtype="hifloat8")
        assert quant_matmul(codes, weight, 1.0, x1_dtype="hifloat8", out_dtype=F32).tolist() == [[5, 5]]
        mx = np.full((1, 1, 2), 128, np.uint8)
        assert quant_matmul(np.ones((1, 2), E4M3), np.ones((2, 1), E4M3), mx, x1_scale=mx, out_dtype=F32).item() == 8


def test_en_dtypes_arrays():
    hifloat8 = pytest.importorskip("en_dtypes").hifloat8
    x = np.array([[1, 2]], F32).astype(hifloat8)
    with soc(A5):
        assert quant_matmul(x, x, 1.0, transpose_x2=True, out_dtype=F32).item() == 5


def test_square_blocks_are_inferred_or_named(rng):
    given = keywords(example("fp8-block", rng, (130, 4, 130)))
    with soc(A5):
        wanted = quant_matmul(**given | {"x1_scale": given["x1_scale"][:2].repeat(128, axis=0)[:130]})
        for group_size in (None, (128, 128, 128)):
            assert_same_bits(quant_matmul(**given | {"x1_scale": given["x1_scale"][:2]}, group_size=group_size), wanted)


def test_no_rows(rng):
    with soc(A5):
        assert quant_matmul(np.ones((0, 4), np.int8), np.ones((4, 2), np.int8), 1.0, out_dtype=BF16).shape == (0, 2)


@pytest.mark.parametrize(
    ("change", "named", "status"),
    [
        ({"x2_scale": None}, "x2_scale", 161001),
        ({"x1": [[1]]}, "x1", 161002),
        ({"x2_scale": ["a"]}, "x2_scale", 161002),
        ({"x2_scale": [[1], [1, 2]]}, "x2_scale", 161002),
        ({"x2": to_nz(np.ones((96, 24), np.int8)), "x2_scale": np.ones((1, 24), F32)}, "x2Scale", 161002),
        ({"bias": [2**40] * 24}, "bias", 161002),
        ({"out_dtype": "half precision"}, "out_dtype", 161002),
        ({"out_dtype": INT4}, "out", 161002),
        ({"x1_dtype": "hifloat8"}, "x1", 161002),
        ({"group_size": (1, 128)}, "group_size", 161002),
        ({"x2_offset": np.ones(3, F32), "out_dtype": np.int8}, "x2Offset", 161002),
        ({"transpose_x2": True}, "same k", 161002),
    ],
)
def test_errors(rng, change, named, status):
    with soc(A2), pytest.raises(AclnnError, match=named) as caught:
        quant_matmul(**keywords(example("int8-static", rng)) | change)
    assert caught.value.status == status


def test_a_result_too_large_to_allocate():
    x = np.broadcast_to(np.int8(1), (2**31, 2))
    with soc(A5), pytest.raises(MemoryError):
        quant_matmul(x, x.T, 1.0, out_dtype=F16)


def test_everything_exported_exists():
    assert all(hasattr(quantemu, name) for name in quantemu.__all__)


def test_whole_numbers_are_a_float_bias_beside_float_matrices():
    x = np.ones((2, 2), E4M3)
    with quantemu.soc(A5):
        out = quantemu.quant_matmul(x, x, 0.5, x1_scale=1.0, bias=[1, 2], out_dtype="float32")
    assert out.tolist() == [[2, 3], [2, 3]]


def test_float64_group_scales_of_fp4_weights_take_the_results_dtype(rng):
    call = keywords(example("fp8-fp4-group", rng)) | {"out_dtype": F16}
    with quantemu.soc(A5):
        assert_same_bits(quant_matmul(**call | {"x2_scale": call["x2_scale"].astype(float)}), quant_matmul(**call))
