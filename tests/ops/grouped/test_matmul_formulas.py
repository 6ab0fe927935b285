"""GroupedMatmul's modes against their formulas, written out in NumPy, and against hand-worked values."""

import tracemalloc

import numpy as np
import pytest
from support.arrays import LAYOUTS, assert_same_bits
from support.grouped_matmul import COUNTS, MODES, PER_EXPERT, as_lists, example, run, unwritten_like
from support.quant_matmul import A2, A5, BF16, E4M3, F16, F32, INT4, descriptor, words

from quantemu import NzWeight, QuantemuWarning, aclnn, pack_fp4, pack_int4, to_nz
from quantemu.ops.grouped.matmul import modes

ZERO = F32(0)
CUT, BARE = 0x000040003E998000, 0x3E99999A  # 0.3 as TransQuantParam packs it, and its float32 bits alone


def cut(scales):
    return (np.asarray(scales, F32).view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


def low(word):
    return word.astype(np.uint32).view(F32)


def deqf16(total, scale):
    return np.clip(total.astype(F32) * cut(scale), -65504, 65504).astype(F16)


def by_groups(x, weight, size):
    return [x[:, at : at + size] @ weight[at : at + size] for at in range(0, len(weight), size)]


def chain(x, weight, scale):
    scale = np.atleast_2d(scale)
    terms = list(map(deqf16, by_groups(x, weight, len(weight) // len(scale)), low(scale)))
    return sum(terms[1:], terms[0]).astype(F32)


def a8w4(x, weight, token, own, out, kernel):
    whole = low(own["scale"]) + low(own["scale"] >> np.uint64(32))
    if kernel == "direct":
        return chain(x, weight, own["scale"]) * token
    if kernel == "channel":
        if out == BF16:
            unit = 2.0 ** (np.frexp(whole)[1] - 8)
            whole = (np.floor(whole / unit) * unit).astype(F32)
        return ((x @ weight).astype(F32) * whole + ZERO) * token
    halves = []
    for half in (x // 16, x % 16 - 8):
        if kernel == "wide":
            terms = [
                part.astype(F16).astype(F32) * s for part, s in zip(by_groups(half, weight, 256), whole, strict=True)
            ]
            halves.append(sum(terms[1:], terms[0]))
        else:
            halves.append(chain(half, weight, own["scale"]))
    total = 16 * halves[0] + halves[1] + own["bias"]
    if "offset" in own:
        total = total + x.sum(axis=1, keepdims=True).astype(F32) * own["offset"]
    return total * token


def by_channel(chip, total, token, own, out, relu):
    is_integer, bias, scale = total.dtype.kind == "i", own.get("bias"), own.get("scale")
    if bias is not None and bias.dtype == np.int32:
        total, bias = total + bias, None
    if out == np.int32:
        return total
    if out == np.int8:
        offset = ((scale >> np.uint64(37)).astype(np.int64) + 256) % 512 - 256
        return np.clip(np.clip(np.rint(total.astype(F32) * cut(low(scale))), -256, 255) + offset, -128, 127)
    total, single = total.astype(F32), chip == A5 and scale.size == 1 and not relu and bias is None
    if scale.dtype == np.uint64 or (single and token is None):
        scale = low(scale) if scale.dtype == np.uint64 else scale.astype(F32)
        return deqf16(total, scale) if is_integer and out == F16 else total * cut(scale)
    if single and token.ndim < 2:
        return total * cut(token * scale)
    total = total * scale.astype(F32)
    if chip == A2 and (token is not None or relu or out != BF16):
        total = total + ZERO
    total = total if token is None else total * token
    total = total if bias is None else total + bias.astype(F32)
    return np.where(total <= 0, ZERO, total) if relu else total


def one_expert(chip, call, expert, rows, kernel):
    weights, out = call["weight"], call["out"].dtype
    weight = (weights.to_array() if isinstance(weights, NzWeight) else weights)[expert]
    exact = np.int64 if weight.dtype in (np.int8, INT4) else np.float64
    x, weight = call["x"][rows].astype(exact), weight.astype(exact)
    own = {key: call[key][expert] for key in PER_EXPERT[1:] if call.get(key) is not None}
    token, scale = call.get("perTokenScale"), own.get("scale", own.get("antiquantScale"))
    if token is not None and token.ndim == 3:
        left = token[rows].astype(np.float64).reshape(len(x), -1).repeat(32, axis=1)
        right = scale.astype(np.float64).swapaxes(1, 2).reshape(-1, weight.shape[1]).repeat(32, axis=0)
        return (x * left[:, : len(weight)]) @ (weight * right[: len(weight)]) + own.get("bias", ZERO).astype(np.float64)
    if exact is np.float64 and scale.ndim == 2:
        right = scale.repeat(128, axis=1)[:, : weight.shape[1]]
        terms = [v.astype(F32) * (token[rows][:, [g]] * right[g]) for g, v in enumerate(by_groups(x, weight, 128))]
        return sum(terms[1:], terms[0])
    if token is not None:
        token = token[rows].reshape(-1, 1) if len(token) == len(call["x"]) else token[expert]
    if weights.dtype == INT4 or getattr(weights.dtype, "name", "") == "ACL_INT4":
        is_a8w4 = call["x"].dtype == np.int8
        return a8w4(x, weight, token, own, out, kernel) if is_a8w4 else chain(x, weight, scale) * token
    return by_channel(chip, x @ weight, token, own, out, call.get("actType"))


@np.errstate(over="ignore")
def expected(chip, call, kernel="split"):
    out, lines, row = unwritten_like(call["out"]), call["groupList"], 0
    for expert, count in lines if lines.ndim == 2 else enumerate(lines):
        if count:
            rows = slice(row, row := row + count)
            out[rows] = one_expert(chip, call, expert, rows, kernel)
    return out


def assert_follows_formula(chip, call, kernel="split"):
    assert_same_bits(run(chip, call), expected(chip, call, kernel))


def test_every_mode_is_tested():
    assert {(f"gmm-{name}", chip) for name, chip in MODES} == {(m.name, str(c)) for m in modes.MODES for c in m.chips}


@pytest.mark.parametrize(("mode", "chip"), MODES)
@pytest.mark.parametrize("counts", [COUNTS, (0, 3, 0, 40), (7,), (0, 0)], ids=str)
def test_each_mode(rng, mode, chip, counts):
    assert_follows_formula(chip, example(mode, rng, counts, n=192 if "block" in mode else 64))


@pytest.mark.parametrize(("mode", "chip"), [each for each in MODES if not each[0].endswith("a8w4")])
def test_ends_and_pairs_in_any_order(rng, mode, chip):
    call = example(mode, rng, (2, 0, 3, 1), k=40, n=24)
    assert_same_bits(run(chip, call | {"groupList": np.array([2, 2, 5, 6]), "groupListType": 0}, "V4"), run(chip, call))
    assert_follows_formula(chip, call | {"groupList": np.array([[3, 2], [0, 1], [3, 1], [1, 3]]), "groupListType": 2})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mode", [mode for mode in modes.MODES if mode.nz], ids=lambda mode: mode.name)
def test_nz_weights(rng, mode, transposed):
    call, chip = example(mode.name.removeprefix("gmm-"), rng), str(mode.nz[0])
    if not mode.widens_weight:
        call["weight"] = to_nz(call["weight"], transposed=transposed and not mode.splits_x)
    assert_follows_formula(chip, call)


@pytest.mark.parametrize("mode", [mode for mode in modes.MODES if mode.lists], ids=lambda mode: mode.name)
def test_lists_give_the_bits_of_stacks(rng, mode):
    call, chip = example(mode.name.removeprefix("gmm-"), rng), str(mode.lists[0])
    if chip == A5 and not mode.widens_weight:
        call = {key: value for key, value in call.items() if key != "bias"} | {"weight": to_nz(call["weight"])}
    assert_same_bits(run(chip, as_lists(call)), run(chip, call))


@pytest.mark.parametrize("mode", ["int8-fp16", "a8w4"])
def test_each_array_may_have_a_layout_of_its_own(rng, mode):
    call = example(mode, rng, (1, 2, 0, 1, 3, 1, 1))
    lists = as_lists(call)
    for key in ("weight", "scale", "bias"):
        lists[key] = [layout(part) for layout, part in zip(LAYOUTS.values(), lists[key], strict=True)]
    assert_same_bits(run(A2, lists), run(A2, call))


def test_descriptors_and_carriers(rng):
    call = example("a4w4", rng)
    packed = {key: descriptor(pack_int4(call[key])) for key in ("x", "weight")}
    assert_same_bits(run(A2, call | packed), run(A2, call))

    call = example("mx-a8w4", rng)
    nz = to_nz(pack_fp4(call["weight"].to_array().swapaxes(1, 2), np.float32), c0=4).T
    scale = descriptor(call["antiquantScale"].swapaxes(1, 2).copy().swapaxes(1, 2))
    assert_same_bits(run(A5, call | {"weight": nz, "antiquantScale": scale}), run(A5, call))


def test_int4_pairs_cast_to_nz_as_int8_and_viewed_as_int32(rng):
    call = example("a8w4", rng, groups=1)
    nz = to_nz(pack_int4(call["weight"], np.int8))
    viewed = aclnn.aclCreateTensor(
        (9, 256, 8), aclnn.ACL_INT32, None, 0, aclnn.ACL_FORMAT_FRACTAL_NZ, nz.storage_shape, nz.data
    )
    assert_same_bits(run(A2, call | {"weight": viewed}, "WeightNz"), run(A2, call))


@pytest.mark.parametrize(("mode", "chip"), [("int8-bf16", A2), ("int8-fp16", A2), ("int8-float", A5)])
@pytest.mark.parametrize("relu", [0, 1])
@pytest.mark.parametrize("per_token", [False, True])
def test_int8_zeros_and_relu(rng, mode, chip, relu, per_token):
    call = example(mode, rng) | {"bias": None, "actType": relu}
    call["x"][0] = 0  # a negative scale then gives -0, unless +0 is added
    assert_follows_formula(chip, call if per_token else call | {"perTokenScale": None})


@pytest.mark.parametrize(
    ("mode", "chip", "dtype"), [("int8-bf16", A2, BF16), ("int8-float", A5, F32), ("int8-float", A5, BF16)]
)
def test_float_biases(rng, mode, chip, dtype):
    call = example(mode, rng) | {"actType": 1}
    assert_follows_formula(chip, call | {"weight": to_nz(call["weight"]), "bias": (call["bias"] / 99).astype(dtype)})


@pytest.mark.parametrize("shape", [(9,), (9, 1)])
@pytest.mark.parametrize(
    ("mode", "token"),
    [("int8-static", None), ("int8-float", None), ("int8-float", "M"), ("fp8-static", None)]
    + [("fp8-dynamic", token) for token in (None, "M", (9,), (9, 1))],
)
def test_scales_per_expert(rng, mode, token, shape):
    call = example(mode, rng, spare_rows=2)
    if token != "M":
        call["perTokenScale"] = token and rng.uniform(0.5, 2, token).astype(F32)
    assert_follows_formula(A5, call)
    assert_follows_formula(A5, call | {"scale": call["scale"][:, 0].reshape(shape)})


@pytest.mark.parametrize(("k", "groups"), [(64, 32), (192, 2), (192, 3), (1280, 2), (1024, 1)])
@pytest.mark.parametrize("mode", ["a8w4", "a4w4"])
def test_any_even_group_length(rng, mode, k, groups):
    assert_follows_formula(A2, example(mode, rng, k=k, n=24, groups=groups))


@pytest.mark.parametrize("out", [F16, BF16])
@pytest.mark.parametrize(
    ("kernel", "groups", "n", "hint", "has_bias"),
    [
        ("split", 2, 64, 0, True),
        ("split", 4, 64, 12, True),
        ("split", 2, 72, 1, True),
        ("split", 2, 384, 65, True),
        ("wide", 2, 384, 64, True),
        ("wide", 2, 64, 12, True),
        ("direct", 2, 64, 13, True),
        ("direct", 2, 64, 0, False),
        ("channel", 1, 64, 13, True),
        ("channel", 1, 64, 0, False),
    ],
)
def test_the_four_a8w4_kernels(rng, kernel, groups, n, hint, has_bias, out):
    call = example("a8w4", rng, (30, 0, 40), 512, n, groups) | {"tuningConfig": [hint]}
    call |= {"out": call["out"].astype(out), "bias": call["bias"] if has_bias else None}
    assert_follows_formula(A2, call, kernel)


def test_a_listed_shape_gets_the_wide_kernel_only_in_nz(rng):
    call = example("a8w4", rng, (15,), 256, 512, groups=1)
    assert_follows_formula(A2, call, "split")
    assert_follows_formula(A2, call | {"weight": to_nz(call["weight"])}, "wide")


def test_a8w4_with_an_offset_ignores_the_hint(rng):
    call = example("a8w4", rng, (9, 0, 9), groups=1)
    offset = rng.normal(size=(3, 1, 64)).astype(F32)
    changes = {"offset": offset, "perTokenScale": call["perTokenScale"][:, None], "out": call["out"].astype(F16)}
    assert_follows_formula(A2, call | changes | {"tuningConfig": [16]})


def test_a8w4_reads_counts_whatever_the_type_says(rng):
    call = example("a8w4", rng, groups=1)
    with pytest.warns(QuantemuWarning, match="as counts"):
        assert_follows_formula(A2, call | {"groupListType": 0})
    ends = {"bias": None, "groupListType": 0, "groupList": np.cumsum(COUNTS)}
    assert_same_bits(run(A2, call | ends), expected(A2, call, "channel"))


@pytest.mark.parametrize("form", [dict, as_lists])
def test_a8w4_warns_of_a_bias_of_zeros(rng, form):
    call = example("a8w4", rng)
    with pytest.warns(QuantemuWarning, match="bias is all zero, so the result is the product of x - 8"):
        run(A2, form(call | {"bias": np.zeros_like(call["bias"])}))


@pytest.mark.parametrize(("mode", "chip"), [("int8-bf16", A2), ("a8w4", A2), ("mxfp8", A5)])
def test_memory_follows_the_experts_that_have_rows(rng, mode, chip):
    peaks = []
    for experts in (8, 1024):
        call = example(mode, rng, (1,) * 8, k=64, n=1024)
        call |= {
            key: np.broadcast_to(call[key][0], (experts, *call[key].shape[1:])) for key in PER_EXPERT if key in call
        }
        call["groupList"] = (np.arange(experts) % (experts // 8) == 0).astype(np.int64)
        run(chip, call)
        tracemalloc.start()
        run(chip, call)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 300_000  # one copy of every expert's scales would take 2 MB or more


def worked(chip, x, weight, out, k=64, n=8, m=1, types=(np.int8, np.int8), **others):
    """Return the bits of the first output of one expert. `x` and `weight` give the nonzero values by k."""
    call = {"x": np.zeros((m, k), types[0]), "weight": np.zeros((1, k, n), types[1]), "out": np.zeros((m, n), out)}
    call["x"][0, list(x)], call["weight"][0, list(x), 0] = list(x.values()), weight
    result = run(chip, call | {"groupList": np.array([m]), "perTokenScale": np.ones(m, F32)} | others)
    return result.view(f"u{result.itemsize}")[0, 0]


def test_pairs_stop_at_the_first_count_of_zero():
    weight, lines = np.arange(1, 5, dtype=np.int8).reshape(4, 1, 1), np.array([(2, 1), (0, 2), (3, 0), (1, 1)])
    call = {"x": np.ones((5, 1), np.int8), "weight": weight, "groupList": lines, "out": np.zeros((5, 1), np.int32)}
    assert run(A2, call | {"groupListType": 2}).view(np.uint32).ravel().tolist() == [3, 1, 1, 0xA5A5A5A5, 0xA5A5A5A5]


def test_int8_is_scaled_in_sequence_even_for_one_row():
    scales = {"scale": np.full((1, 8), 0.3, F32), "perTokenScale": F32([0.1])}
    assert worked(A2, {0: 127, 1: 127, 2: 1}, [127, 35, 1], F16, **scales) == 0x60D3


def test_a4w4_passes_through_float16():
    scales = {"scale": np.full((1, 8), CUT, np.uint64), "perTokenScale": F32([0.1])}
    assert worked(A2, {0: 7, 1: 2}, [3, 1], BF16, types=(INT4, INT4), **scales) == 0x3F30


@pytest.mark.parametrize(("hint", "bits"), [(0, 0x5317), (1, 0x5316), (16, 0x5314)])
def test_the_hint_changes_a8w4s_bits(hint, bits):
    inputs = {"scale": np.full((1, 2, 64), BARE, np.uint64), "bias": np.full((1, 64), 0x41E66666, np.uint32).view(F32)}
    found = worked(A2, {0: 102, 256: -105}, [7, 5], F16, 512, 64, 16, (np.int8, INT4), tuningConfig=[hint], **inputs)
    assert found == bits


@pytest.mark.parametrize(("word", "bits"), [(BARE, 0x4351), (BARE | 1 << 31, 0xC353)])
def test_the_channel_kernel_rounds_its_scale_down(word, bits):
    assert worked(A2, {0: 100}, [7], BF16, types=(np.int8, INT4), scale=np.full((1, 1, 8), word, np.uint64)) == bits


@pytest.mark.parametrize(("shape", "bits"), [((1,), 0x3DB851EC), ((1, 1), 0x3DB85000)])
def test_shapes_and_not_lengths_say_that_a_scale_is_per_expert(shape, bits):
    scales = {"scale": F32([[0.3]]), "perTokenScale": np.full(shape, 0.1, F32)}
    assert worked(A5, {0: 3}, [1], F32, types=(E4M3, E4M3), **scales) == bits


@pytest.mark.parametrize(("overflow", "bits"), [("saturate", 0x7BFF), ("inf", 0x7C00)])
def test_fixpipe_overflow_acts_on_a_groups_term(overflow, bits):
    call = {"x": np.full((1, 8), 7, INT4), "weight": np.full((1, 8, 8), 7, INT4), "scale": words(np.full((1, 8), 999))}
    call |= {"perTokenScale": F32([1]), "groupList": np.array([1]), "out": np.zeros((1, 8), F16)}
    assert (run(A2, call, fixpipe_overflow=overflow).view(np.uint16) == bits).all()
