"""quantemu.grouped_matmul gives the aclnn API's bits, and prepares what the chip needs."""

import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.grouped_matmul import COUNTS, MODES, as_lists, example, run
from support.quant_matmul import A2, A5, BF16, F16, F32, words

from quantemu import AclnnError, grouped_matmul, soc, to_nz


def through_api(chip, call, **changes):
    is_a8w4 = chip == A2 and "bias" in call and call["bias"][0].dtype == F32
    arguments = {
        "x": call["x"],
        "weight": call["weight"],
        "x_scale": call.get("perTokenScale"),
        "weight_scale": call.get("scale", call.get("antiquantScale")),
        "group_list": call["groupList"],
        "group_list_type": 1,
        "correction" if is_a8w4 else "bias": call.get("bias"),
        "out_dtype": call["out"].dtype,
    }
    with soc(chip):
        return grouped_matmul(**arguments | changes)


def through_aclnn(chip, call):
    out = run(chip, call)
    out[sum(COUNTS) :] = 0
    return out


@pytest.mark.parametrize(("mode", "chip"), MODES)
def test_each_mode_with_ends(rng, mode, chip):
    call = example(mode, rng)
    ends = np.cumsum(COUNTS, dtype=np.int32)
    assert_same_bits(through_api(chip, call, group_list=ends, group_list_type=0), through_aclnn(chip, call))


@pytest.mark.parametrize("mode", ["int8-bf16", "a8w4"])
def test_stacks_and_sequences_mix(rng, mode):
    call = example(mode, rng)
    lists, wanted = as_lists(call), through_aclnn(A2, call)
    for weight in (call["weight"], lists["weight"], tuple(map(to_nz, call["weight"]))):
        for others in (call, lists):
            assert_same_bits(through_api(A2, others, weight=weight), wanted)


@pytest.mark.parametrize(("mode", "groups"), [("int8-requant", 1), ("a4w4", 2), ("a8w4", 2), ("a8w4", 1)])
def test_float_scales_serve_as_words(rng, mode, groups):
    call = example(mode, rng, groups=groups)
    scale = call["scale"].astype(np.uint32).view(F32)
    wanted = through_aclnn(A2, call | {"scale": words(scale)})
    assert_same_bits(through_api(A2, call, weight_scale=scale.squeeze()), wanted)


@pytest.mark.parametrize("layout", [np.asarray, list, to_nz])
def test_the_correction_is_worked_out(rng, layout):
    call = example("a8w4", rng)
    scale = (call["scale"].astype(np.uint32) & np.uint32(0xFFFFE000)).view(F32).astype(np.float64)
    weight = call["weight"].astype(np.float64) * scale.repeat(128, axis=1)
    wanted = through_aclnn(A2, call | {"bias": (8 * weight.sum(axis=1)).astype(F32)})
    found = through_api(A2, call, weight=layout(call["weight"]), correction=None)
    assert_same_bits(found, wanted)
    exact = call["x"][2:7] @ weight[6] * call["perTokenScale"][2:7, None]
    assert np.linalg.norm(found[2:7].astype(F32) - exact) < 0.01 * np.linalg.norm(exact)


def test_the_hint_the_offset_and_relu_reach_the_chip(rng):
    call = example("a8w4", rng, groups=1)
    assert_same_bits(through_api(A2, call, rows_per_expert=1), through_aclnn(A2, call | {"tuningConfig": [1]}))
    call |= {"offset": rng.normal(size=(9, 1, 64)).astype(F32), "out": call["out"].astype(F16)}
    wanted = through_aclnn(A2, call | {"perTokenScale": call["perTokenScale"][:, None]})
    assert_same_bits(through_api(A2, call, weight_offset=call["offset"]), wanted)
    call = example("int8-fp16", rng)
    assert_same_bits(through_api(A2, call, relu=True), through_aclnn(A2, call | {"actType": 1}))


def test_python_integers_are_a_bias_where_it_can_only_join_the_sum(rng):
    call = example("int8-int32", rng)
    assert_same_bits(through_api(A2, call, bias=call["bias"].tolist()), through_aclnn(A2, call))


def test_an_array_stands_for_the_layout_that_a_mode_needs(rng):
    call = example("mx-a8w4", rng)
    changes = {"weight": call["weight"].to_array(), "weight_scale": call["antiquantScale"].view(np.uint8)}
    assert_same_bits(through_api(A5, call, **changes), through_aclnn(A5, call))
    call = example("int8-bf16", rng)
    call["bias"] = call["bias"].astype(BF16)
    assert_same_bits(through_api(A2, call), through_aclnn(A2, call | {"weight": to_nz(call["weight"])}))


@pytest.mark.parametrize(
    ("mode", "changes", "message"),
    [
        ("a8w4", {"bias": np.ones((9, 64), F32)}, "bias must be None"),
        ("a8w4", {"group_list": [3, 2, 3, 3, 3, 3, 3, 3, 3], "group_list_type": 0}, "must not fall"),
        ("a8w4", {"weight_scale": np.ones((9, 64), np.int64)}, "plain integers"),
        ("a8w4", {"weight_scale": None}, "scale must be"),
        ("int8-fp16", {"correction": np.ones((9, 64), F32)}, "correction must be None"),
        ("int8-fp16", {"weight_scale": [np.ones(64, F32), np.ones(3, F32)]}, "must agree"),
        ("int8-fp16", {"weight": []}, "weight must be"),
        ("int8-fp16", {"weight": [None]}, "weight is required"),
        ("int8-fp16", {"group_list": [0.5] * 9}, "group_list must hold"),
        ("int8-bf16", {"bias": [[1] * 64] * 9}, "Python integers"),
        ("int8-fp16", {"relu": 5}, "relu must be"),
    ],
)
def test_mistakes(rng, mode, changes, message):
    with pytest.raises(AclnnError, match=message):
        through_api(A2, example(mode, rng), **changes)


@pytest.mark.parametrize("stack", [list, np.stack])
@pytest.mark.parametrize("stray", [None, [1, [2]], np.ones(63, F32)])
def test_a_bad_entry_among_the_experts_scales_is_refused(stack, stray):
    x, weights, scale = np.ones((2, 64), np.int8), stack([np.ones((64, 64), np.int8)] * 2), np.ones(64, F32)
    for scales in ([scale, stray], [scale, stray, scale]):
        with soc(A2), pytest.raises(AclnnError, match="scale"):
            grouped_matmul(x, weights, None, scales, [1, 2], out_dtype=F16)
