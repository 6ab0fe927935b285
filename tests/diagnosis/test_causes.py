"""Each known cause is planted by a plain NumPy kernel, and must be found. Other faults must stay unexplained."""

from dataclasses import replace

import numpy as np
import pytest
from support import plain_kernels as plain
from support.plain_kernels import BF16, F32, array

from quantemu import _kernels
from quantemu.cases import CaseTensor, new_case
from quantemu.diagnosis import compare
from quantemu.diagnosis.probes.inputs import gelu_probe, sensitive_sums

A2, A5 = "Ascend910B", "Ascend950"
LAST_BIT = "1-ULP exp or divide"


def whole_causes(case, dump):
    comparison = compare(case, dump)
    assert not comparison.exact
    assert all(cause.complete and cause.match_rate == 1 for cause in comparison.causes), comparison.causes
    return {cause.name: cause for cause in comparison.causes}


def only_cause(case, dump, name, detail=""):
    causes = whole_causes(case, dump)
    assert list(causes) == [name]
    assert detail in causes[name].detail
    return causes[name]


def unexplained(case, dump):
    comparison = compare(case, dump)
    assert not comparison.exact
    assert not comparison.explained
    return comparison


def per_token_case(soc=A5, **choices):
    return new_case("pertoken-fp16", soc=soc, **{"m": 96, "k": 64, "n": 512, **choices})


def mx_case(**choices):
    case = new_case("mx", **{"m": 24, "k": 256, "n": 32, "dtypes": {"out": "float32"}, **choices})
    return case, *plain.mx_matrices(*(case.inputs[name] for name in ("x1", "x1Scale", "x2", "x2Scale")))


@pytest.fixture(scope="module")
def grouped():
    case = new_case("grouped-mxfp8", m=40, k=64, n=128)
    return case, plain.gelu(plain.expert_sums(case))


def test_the_plain_kernels_are_right_without_a_fault(grouped):
    case = per_token_case()
    assert compare(case, plain.per_token(case).astype(np.float16)).exact
    case, a, b = mx_case()
    assert compare(case, plain.cube(a, b)).exact
    case, activations = grouped
    assert compare(case, plain.mxfp8(activations.astype(BF16))).exact


def test_the_other_chip_adds_a_block_bias_last():
    case = new_case("int8-block", soc=A2, m=256, k=512, n=1024)
    x1, x2, s1, s2 = (array(case, name) for name in ("x1", "x2", "x1Scale", "x2Scale"))
    groups = enumerate(zip(np.split(x1, 4, axis=1), np.split(x2.T, 4), strict=True))
    total = sum(plain.int_sums(*pair) * (s1[:, [g]] * np.repeat(s2[:, g], 128)) for g, pair in groups)
    causes = whole_causes(case, (total + array(case, "bias")).astype(BF16))
    assert list(causes) == ["other chip", "bias position"]
    assert A5 in causes["other chip"].detail


def test_the_other_chip_cuts_a_per_tensor_scale():
    case = new_case("int8-bf16", soc=A5, per_tensor=True, dtypes={"x2Scale": "float32"})
    dump = plain.int_sums(array(case, "x1"), array(case, "x2")) * array(case, "x2Scale")
    assert list(whole_causes(case, dump.astype(BF16))) == ["other chip", "untruncated scale"]


def test_the_other_chip_in_a_quantizer_is_found():
    case = new_case("dynamic-quant", soc=A2, m=64, k=1024)
    x = array(case, "x").astype(F32)
    scale = np.abs(x).max(axis=1) * (1 / F32(127))
    assert "other chip" in whole_causes(case, [np.rint(x / scale[:, None]).astype(np.int8), scale])


@pytest.mark.parametrize(
    ("soc", "m", "order", "detail", "possible"),
    [
        (A2, 96, lambda acc, s1, s2: acc * s2 * s1, "scale_order=sequential", True),
        (A2, 272, lambda acc, s1, s2: acc * (s1 * s2), "scale_order=premultiplied", True),
        (A2, 96, lambda acc, s1, s2: acc * s1 * s2, "(sum * x1Scale) * x2Scale", False),
        (A5, 96, lambda acc, s1, s2: acc * (s1 * s2), "sum * (x1Scale * x2Scale)", False),
    ],
)
def test_the_other_scale_order_is_found(soc, m, order, detail, possible):
    case = per_token_case(soc, m=m, n=2048)
    sums = plain.int_sums(array(case, "x1"), array(case, "x2"))
    dump = order(sums, array(case, "x1Scale")[:, None], array(case, "x2Scale")).astype(np.float16)
    cause = whole_causes(case, dump)["scale order"]
    assert detail in cause.detail
    assert cause.possible_on_chip is possible


@pytest.mark.parametrize("known", ["in the word", "before packing", "lost"])
@pytest.mark.parametrize("mode", ["int8-static", "int8-requant"])
def test_an_untruncated_scale_is_found(mode, known, rng):
    case = new_case(mode, soc=A2, m=64, k=64, n=128)
    words = array(case, "x2Scale")
    whole = words | rng.integers(0, 2**13, words.shape).astype(words.dtype)
    scale = whole.astype(np.uint32).view(F32)
    if known == "in the word":
        case = case.with_inputs(x2Scale=CaseTensor.from_array(whole))
    elif known == "before packing":
        case = replace(case, unpacked={"x2Scale": CaseTensor.from_array(scale)})
    dump = plain.int_sums(array(case, "x1"), array(case, "x2")) * scale
    if mode == "int8-requant":
        dump = np.clip(np.rint(dump) + np.rint(array(case, "x2Offset")), -128, 127)
    dump = dump.astype(np.int8 if mode == "int8-requant" else np.float16)
    only_cause(case, dump, "untruncated scale", "fitted" if known == "lost" else "all 23")


def test_a_scale_word_that_was_not_truncated_is_found():
    case = new_case("trans-quant-param", soc=A2, dtypes={"offset": None})
    only_cause(case, array(case, "scale").view(np.uint32) + np.uint64(1 << 46), "untruncated scale", "all 23")


def test_a_scale_that_was_truncated_needlessly_is_found():
    case = new_case("int8-bf16", soc=A2, dtypes={"x2Scale": "float32"})
    scale = (array(case, "x2Scale").view(np.uint32) >> 13 << 13).view(F32)
    only_cause(case, (plain.int_sums(array(case, "x1"), array(case, "x2")) * scale).astype(BF16), "truncated scale")


def test_a_scale_that_was_truncated_before_premultiplying_is_found():
    case = per_token_case(A2, n=64)
    scale = (array(case, "x2Scale").view(np.uint32) >> 13 << 13).view(F32)
    dump = plain.int_sums(array(case, "x1"), array(case, "x2")) * (array(case, "x1Scale")[:, None] * scale)
    only_cause(case, dump.astype(np.float16), "truncated scale")


def test_float16_overflow_to_infinity_is_found():
    case = new_case("int8-static", soc=A2)
    case = case.with_inputs(x2Scale=CaseTensor.from_array(np.full(64, F32(4).view(np.uint32), np.uint64)))
    with np.errstate(over="ignore"):
        dump = (plain.int_sums(array(case, "x1"), array(case, "x2")) * 4).astype(np.float16)
    assert only_cause(case, dump, "fixpipe overflow", "fixpipe_overflow=inf").possible_on_chip


@pytest.mark.parametrize("accumulator", ["fp32", "rounded"])
def test_another_accumulator_is_found(accumulator):
    case, a, b = mx_case()
    assert only_cause(case, plain.cube(a, b, accumulator), "accumulator", accumulator).possible_on_chip


def test_a_missing_bfloat16_step_is_found(grouped):
    case, activations = grouped
    only_cause(case, plain.mxfp8(activations), "no bf16 step")


@pytest.mark.parametrize(("name", "fault"), [("MX group size", {"group": 64}), ("other scaleAlg", {"ceiling": True})])
def test_other_mx_scales_are_found(grouped, name, fault):
    case, activations = grouped
    only_cause(case, plain.mxfp8(activations.astype(BF16), **fault), name)
    case = new_case("dynamic-mx-quant")
    only_cause(case, plain.mxfp8(array(case, "x"), **fault), name)


def test_a_kernel_written_from_the_manual_has_two_causes(grouped):
    case, activations = grouped
    (name,) = whole_causes(case, plain.mxfp8(activations, group=64))
    assert set(name.split(" + ")) == {"MX group size", "no bf16 step"}


@pytest.mark.parametrize("operand", ["x1", "x2"])
def test_swapped_nibbles_are_found(operand):
    case = per_token_case(n=64, dtypes={"x1": "int4", "x2": "int4"})
    dump = plain.per_token(case, **{operand: plain.swap_pairs(array(case, operand))})
    only_cause(case, dump.astype(np.float16), "swapped nibbles", f"{operand} was read")


def test_swapped_nibbles_in_carriers_are_found():
    case = new_case("a8w4-group")
    data = case.inputs["x2"].data
    dump = case.with_inputs(x2=replace(case.inputs["x2"], data=data >> 4 | data << 4)).run()
    only_cause(case, dump, "swapped nibbles", "x2 was read")


def test_swapped_nibbles_in_an_output_are_found():
    case = new_case("int4-pack", soc=A2)
    weight = array(case, "weight") & 15
    packed = (weight[:, ::2] << 4 | weight[:, 1::2]).astype(np.uint8).view(np.int32)
    only_cause(case, packed, "swapped nibbles", "written")


@pytest.mark.parametrize(("dtype", "c0"), [("int8", 32), ("int4", 64)])
def test_nd_read_as_nz_is_found(dtype, c0):
    case = per_token_case(n=128, dtypes={"x1": dtype, "x2": dtype})
    dump = plain.per_token(case, x2=plain.as_if_nz(array(case, "x2"), c0))
    only_cause(case, dump.astype(np.float16), "ND read as NZ", f"blocks of {c0}")


def test_nz_read_as_nd_is_found():
    case = per_token_case(n=128, nz=True)
    dump = plain.per_token(case, x2=case.inputs["x2"].data.view(np.int8).reshape(64, 128))
    only_cause(case, dump.astype(np.float16), "NZ read as ND")


@pytest.mark.parametrize("batch", [None, (3,)])
@pytest.mark.parametrize("operand", ["x1", "x2"])
def test_a_transposed_operand_is_found(operand, batch):
    case = per_token_case(n=48, batch=batch)
    *batch, rows, columns = (stored := array(case, operand)).shape
    dump = plain.per_token(case, **{operand: stored.reshape(*batch, columns, rows).swapaxes(-1, -2)})
    only_cause(case, dump.astype(np.float16), "transposed operand", f"{operand} was read")


def test_a_transposed_mx_operand_with_its_scales_is_found():
    case, _, _ = mx_case()
    x2, scale = case.inputs["x2"], case.inputs["x2Scale"]
    x2, scale = (t.with_array(t.codes().reshape(32, -1, *t.shape[2:]).swapaxes(0, 1)) for t in (x2, scale))
    dump = plain.cube(*plain.mx_matrices(case.inputs["x1"], case.inputs["x1Scale"], x2, scale))
    only_cause(case, dump, "transposed operand", "x2 and its scales")


def test_a_transposed_output_is_found():
    case = per_token_case(n=48)
    only_cause(case, plain.per_token(case).T.reshape(96, 48).astype(np.float16), "transposed output")


@pytest.mark.parametrize(
    ("dtype", "formula", "detail"),
    [
        ("int32", lambda acc, s1, s2, bias: acc * s2 * s1 + bias, "after scaling"),
        ("float32", lambda acc, s1, s2, bias: (acc + bias) * s2 * s1, "before the multiply by x2Scale"),
        ("float32", lambda acc, s1, s2, bias: (acc * s2 + bias) * s1, "before the multiply by x1Scale"),
    ],
)
def test_bias_on_the_wrong_side_of_the_scale_is_found(dtype, formula, detail):
    case = per_token_case(n=64, dtypes={"bias": dtype})
    sums = plain.int_sums(array(case, "x1"), array(case, "x2"))
    dump = formula(sums, array(case, "x1Scale")[:, None], array(case, "x2Scale"), array(case, "bias").astype(F32))
    with np.errstate(over="ignore"):
        assert not only_cause(case, dump.astype(np.float16), "bias position", detail).possible_on_chip


def test_a_bias_between_scales_that_the_chip_premultiplies_is_found():
    case = per_token_case(A2, n=64, dtypes={"bias": "float32"})
    scaled = plain.int_sums(array(case, "x1"), array(case, "x2")) * array(case, "x2Scale")
    dump = (scaled + array(case, "bias")) * array(case, "x1Scale")[:, None]
    only_cause(case, dump.astype(np.float16), "bias position", "before the multiply by x1Scale")


def test_an_mx_bias_added_last_is_possible_on_a_chip():
    case, a, b = mx_case(bias=True)
    assert only_cause(case, plain.cube(a, b) + array(case, "bias"), "bias position").possible_on_chip


@pytest.fixture(scope="module")
def sensitive():
    """A grouped case whose bytes hang on the last bit, as one in a million do in ordinary data."""
    case = gelu_probe(sensitive_sums()[:48]).case
    return case, plain.expert_sums(case)


@pytest.mark.parametrize("function", ["exp_ulps", "divide_ulps"])
def test_one_ulp_in_gelu_is_found(sensitive, function, rng):
    case, sums = sensitive
    activations = plain.gelu(sums, **{function: rng.integers(-1, 2, sums.shape)})
    assert only_cause(case, plain.mxfp8(activations.astype(BF16)), LAST_BIT).possible_on_chip


def test_more_than_one_ulp_in_gelu_is_not_excused():
    case = gelu_probe(plain.moved(sensitive_sums()[:16], -4)).case
    unexplained(case, plain.mxfp8(plain.gelu(plain.expert_sums(case), divide_ulps=8).astype(BF16)))


@pytest.mark.parametrize("ulps", [1, 3])
def test_one_ulp_in_a_quantizers_divide_is_excused_and_no_more(ulps, rng):
    case = new_case("dynamic-block-quant", soc=A5, m=64, k=512)
    x = array(case, "x").astype(F32).reshape(64, -1, 128)
    scale = plain.moved(np.abs(x).max(axis=-1) / F32(127), rng.integers(-ulps, ulps + 1, (64, 4)))
    quotients = plain.moved(x / scale[..., None], rng.integers(-1, 2, x.shape))
    dump = [np.rint(quotients).astype(np.int8).reshape(64, 512), scale]
    comparison = compare(case, dump)
    assert all(output.mismatches for output in comparison.outputs.values())
    assert (comparison.causes[0].name, comparison.explained) == (LAST_BIT, ulps == 1)


def test_one_ulp_in_the_reciprocal_of_ascend910b_is_found(rng):
    case = new_case("dynamic-quant", soc=A2, m=64, k=1024)
    x = array(case, "x").astype(F32)
    amax = np.abs(x).max(axis=1)
    multiplier = plain.moved(F32(127) / amax, rng.integers(-1, 2, 64))
    only_cause(case, [np.rint(x * multiplier[:, None]).astype(np.int8), amax * (1 / F32(127))], LAST_BIT)


WRONG_ROUNDINGS = {
    "away from zero": lambda t: np.copysign(np.floor(np.abs(t) + 0.5), t),
    "ties toward zero": lambda t: np.copysign(np.ceil(np.abs(t) - 0.5), t),
    "ties up": lambda t: np.floor(t + 0.5),
    "ties down": lambda t: np.ceil(t - 0.5),
    "rounded toward zero": np.trunc,
}


def halves_case(scale=1):
    """A call of aclnnQuantize whose quotients are all exact ties."""
    ties = np.arange(-32, 32, dtype=F32)[None].repeat(2, axis=0) + 0.5
    inputs = {"x": CaseTensor.from_array(ties * F32(scale)), "scales": CaseTensor.from_array(F32([scale]))}
    return replace(new_case("quantize", soc=A2, m=2, k=64, dtypes={"zeroPoints": None}), inputs=inputs), ties


@pytest.mark.parametrize("scale", [1, 0.75])
@pytest.mark.parametrize("rounding", WRONG_ROUNDINGS)
def test_wrong_rounding_of_exact_ties_is_a_fault(rounding, scale):
    case, ties = halves_case(scale)
    causes = compare(case, WRONG_ROUNDINGS[rounding](ties).astype(np.int8)).causes
    assert {(cause.name, cause.complete, cause.possible_on_chip) for cause in causes} == {
        ("rounding mode", True, False)
    }
    assert any(rounding in cause.detail for cause in causes)


def test_wrong_ties_in_a_part_of_the_dump_are_not_put_down_to_the_divide():
    case, ties = halves_case()
    dump = np.stack([np.rint(ties[0]), np.floor(ties[1] + 0.5)])
    assert LAST_BIT not in [cause.name for cause in unexplained(case, dump.astype(np.int8)).causes]


@pytest.mark.parametrize("soc", [A2, A5])
@pytest.mark.parametrize("rounding", WRONG_ROUNDINGS)
def test_wrong_rounding_in_a_dynamic_quantizer_is_named(rounding, soc):
    case = new_case("dynamic-quant", soc=soc, m=64, k=1024)
    x = array(case, "x").astype(F32)
    x[0, :4] = 127, 0.5, 1.5, -2.5
    case = case.with_inputs(x=case.inputs["x"].with_array(x.astype(array(case, "x").dtype)))
    amax = np.abs(x).max(axis=1, keepdims=True)
    scale = amax * (1 / F32(127))
    scaled = x * (F32(127) / amax) if soc == A2 else x / scale
    dump = [WRONG_ROUNDINGS[rounding](scaled.astype(np.float64)).astype(np.int8), scale[:, 0]]
    assert any(rounding in cause.detail and cause.complete for cause in compare(case, dump).causes)


def test_wrong_rounding_in_an_mx_quantizer_is_named():
    case = new_case("dynamic-mx-quant", dtypes={"yOut": "float4_e2m1fn"})
    only_cause(case, case.with_attributes(roundModeOptional="round").run(), "rounding mode", "away from zero")


def test_a_narrower_accumulator_is_possible_on_a_chip():
    case, _, _ = mx_case()
    dump = case.with_options(accumulator_bits=20).run()
    assert only_cause(case, dump, "accumulator", "accumulator_bits=20").possible_on_chip


def test_split_k_is_reproduced_where_the_parts_are_even():
    case, a, b = mx_case()
    only_cause(case, plain.cube(a[:, :128], b[:128]) + plain.cube(a[:, 128:], b[128:]), "split-K", "2 parts")


def test_split_k_is_mentioned_only_where_it_could_apply():
    case, a, b = mx_case()
    uneven = plain.cube(a[:, :32], b[:32]) + plain.cube(a[:, 32:], b[32:])
    assert "small enough" in unexplained(case, uneven).split_k
    assert "too large" in unexplained(case, uneven * 2).split_k
    for case in (new_case("mx", batch=(2,)), new_case("int8-static", soc=A2, per_tensor=True), per_token_case()):
        assert unexplained(case, case.run()["out"].codes() ^ 1).split_k is None
    case = new_case("int8-static", soc=A5, per_tensor=True)
    assert "integer sums" in unexplained(case, case.run()["out"].codes() ^ 1).split_k


def test_a_cause_in_one_tile_is_reported_as_a_part():
    case = per_token_case(n=128)
    dump = plain.per_token(case)
    dump[32:48, 64:96] = plain.per_token(case, x2=plain.as_if_nz(array(case, "x2"), 32))[32:48, 64:96]
    (cause,) = unexplained(case, dump.astype(np.float16)).causes
    assert (cause.name, cause.unexplained) == ("ND read as NZ", 0)
    assert cause.match_rate == 1 - cause.contradicted / dump.size < 0.1


@pytest.mark.parametrize("tile", [np.s_[80:], np.s_[41]])
def test_a_bad_tile_and_a_rare_cause_are_both_reported(tile):
    case = per_token_case(n=2048)
    sums = plain.int_sums(array(case, "x1"), array(case, "x2"))
    dump = sums * (array(case, "x1Scale")[:, None] * array(case, "x2Scale"))
    dump[tile] = plain.per_token(case, x2=plain.as_if_nz(array(case, "x2"), 32))[tile]
    names = [cause.name for cause in unexplained(case, dump.astype(np.float16)).causes]
    assert names[0] == "ND read as NZ"
    assert "scale order" in names


def test_one_more_wrong_element_spoils_a_cause():
    case = per_token_case(n=128)
    dump = plain.per_token(case, x2=plain.as_if_nz(array(case, "x2"), 32)).astype(np.float16)
    dump[37, 5] += 1
    (cause,) = unexplained(case, dump).causes
    assert (cause.name, cause.unexplained, cause.match_rate) == ("ND read as NZ", 1, 1 - 1 / dump.size)


def _last_k_skipped(case):
    return (plain.int_sums(array(case, "x1")[:, :-1], array(case, "x2")[:-1]) * plain.word_scales(case)).astype("f2")


def _rounded_away_from_zero(case):
    exact = plain.int_sums(array(case, "x1"), array(case, "x2")) * plain.word_scales(case)
    nearest = exact.astype(np.float16)
    return nearest.view(np.uint16) + (np.abs(nearest) < np.abs(exact))


def _rounded_through_bfloat16(case):
    return (plain.int_sums(array(case, "x1"), array(case, "x2")) * plain.word_scales(case)).astype(BF16).astype("f2")


@pytest.mark.parametrize("m", [4, 64])
@pytest.mark.parametrize("fault", [_last_k_skipped, _rounded_away_from_zero, _rounded_through_bfloat16])
def test_a_fault_outside_the_list_is_unexplained(fault, m):
    case = new_case("int8-static", soc=A2, m=m)
    comparison = unexplained(case, fault(case))
    assert comparison.causes == ()
    assert "untruncated scale" in comparison.tried


def test_another_gelu_is_unexplained(grouped):
    case, _ = grouped
    sums = plain.expert_sums(case)
    assert unexplained(case, plain.mxfp8((sums / (1 + np.exp(-1.702 * sums))).astype(BF16))).causes == ()


def test_the_search_runs_whole_only_what_fits_a_sample(monkeypatch):
    case = per_token_case(m=1024, n=64)
    dump = plain.per_token(case, x2=plain.as_if_nz(array(case, "x2"), 32)).astype(np.float16)
    rows, matmul = [], _kernels.matmul
    monkeypatch.setattr(_kernels, "matmul", lambda job, *rest: (rows.append(job.m), matmul(job, *rest)))
    only_cause(case, dump, "ND read as NZ")
    assert [m for m in rows if m > 16] == [1024, 1024]  # the golden, and the cause


@pytest.mark.parametrize("mode", ["pertoken-bf16", "pertoken-fp16"])
def test_an_output_cut_toward_zero_is_found(mode):
    case = new_case(mode, soc=A5, m=48, k=64, n=96)
    dropped = 16 if mode == "pertoken-bf16" else 13
    exact = plain.per_token(case).astype(F32)
    dump = (exact.view(np.uint32) >> dropped << dropped).view(F32)
    if dropped == 13:
        dump = np.where(np.abs(exact) < 2**-14, np.trunc(exact * 2**24) / 2**24, dump)
    only_cause(case, dump.astype(BF16 if dropped == 16 else np.float16), "truncated output")


@pytest.mark.parametrize(
    ("mode", "soc"), [("int8-static", A2), ("int8-int32", A2), ("pertoken-bf16", A2), ("int8-block", A2), ("mx", A5)]
)
def test_a_missing_bias_is_found(mode, soc):
    case = new_case(mode, soc=soc, bias=True)
    zeros = case.inputs["bias"].with_array(np.zeros_like(array(case, "bias")))
    only_cause(case, case.with_inputs(bias=zeros).run(), "missing bias")
