"""Each mode against its formula, written out in NumPy."""

import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.quant_matmul import (
    A2,
    A5,
    E4M3,
    E5M2,
    F16,
    F32,
    FP4,
    INT4,
    MODES,
    SQUARE_BLOCKS,
    descriptor,
    example,
    run,
    words,
)

from quantemu import pack_int4, to_nz, unpack_int4
from quantemu.ops.quant_matmul import modes

ZERO = F32(0)


def cut(scales):
    return (np.asarray(scales, F32).view(np.uint32) & np.uint32(0xFFFFE000)).view(F32)


def word_scale(word):
    return cut(word.astype(np.uint32).view(F32))


def deqf16(total, word):
    return np.clip(np.nan_to_num(total.astype(F32) * word_scale(word)), -65504, 65504).astype(F16)


def grouped(x1, x2, size):
    return [x1[:, at : at + size] @ x2[at : at + size] for at in range(0, len(x2), size)]


def a8w4(call, x1, x2):
    scales = np.atleast_2d(call["x2Scale"])
    halves = []
    for half in (x1 // 16, x1 % 16 - 8):
        terms = [deqf16(*pair) for pair in zip(grouped(half, x2, len(x2) // len(scales)), scales, strict=True)]
        halves.append(sum(terms[1:], terms[0]).astype(F32))
    return (16 * halves[0] + halves[1] + call["yOffset"]) * call["x1Scale"].reshape(-1, 1)


def per_block(chip, call, x1, x2):
    left = call["x1Scale"].repeat(128 if call["groupSize"] == SQUARE_BLOCKS else 1, axis=0)[: len(x1)]
    right = call["x2Scale"].repeat(128, axis=1)[:, : x2.shape[1]]
    terms = [part.astype(F32) * (left[:, [g]] * right[g]) for g, part in enumerate(grouped(x1, x2, 128))]
    if chip == A2:
        return sum(terms, ZERO + call.get("bias", ZERO))
    return sum(terms[1:], terms[0]) + call.get("bias", -ZERO)


def channels(chip, call, total, order):
    bias, scale, out = call.get("bias"), call["x2Scale"], call["out"].dtype
    if bias is not None and bias.dtype == np.int32:
        total, bias = total + bias, None
    if out == np.int32:
        return total
    if out == np.int8:
        offset = (scale >> np.uint64(37)).astype(np.int64) % 512
        rounded = np.rint(np.nan_to_num(total.astype(F32) * word_scale(scale)))
        return np.clip(np.clip(rounded, -256, 255) + (offset + 256) % 512 - 256, -128, 127)
    if scale.dtype == np.uint64:
        return deqf16(total, scale)
    total, scale = total.astype(F32), scale.astype(F32)
    zero = ZERO if chip == A2 else -ZERO
    if "x1Scale" not in call:
        total = total * scale + zero if bias is not None else total * (scale + zero)
    elif chip == A2 and order == "premultiplied":
        total = total * (call["x1Scale"][:, None] * scale)
    else:
        total = (total * scale + zero) * call["x1Scale"][:, None]
    return total if bias is None else total + bias.astype(F32)


@np.errstate(all="ignore")
def formula(mode, chip, call, order="premultiplied"):
    x2 = unpack_int4(call["x2"]) if call["x2"].dtype == np.int32 else call["x2"]
    x1, x2 = call["x1"].astype(np.float64), x2.astype(np.float64)
    if mode.startswith("a8w4"):
        result = a8w4(call, x1, x2)
    elif mode.endswith("block"):
        result = per_block(chip, call, x1, x2)
    elif mode == "a4w4-group":
        sums = zip(grouped(x1, x2, 256), grouped(x1, np.ones_like(x2), 256), strict=True)
        parts = zip(sums, call["x2Offset"].astype(F32), call["x2Scale"], strict=True)
        result = sum(((acc.astype(F32) - rows.astype(F32) * o) * s for (acc, rows), o, s in parts), ZERO)
        result = result * call["x1Scale"]
    elif mode == "fp8-static":
        result = (x1 @ x2 + call["bias"]).astype(F32) * word_scale(call["x2Scale"])
    elif mode.startswith("mx"):
        left = call["x1Scale"].astype(np.float64).reshape(len(x1), -1).repeat(32, axis=1)[:, : len(x2)]
        right = call["x2Scale"].astype(np.float64).swapaxes(1, 2).reshape(-1, x2.shape[1]).repeat(32, axis=0)
        result = (x1 * left) @ (x2 * right[: len(x2)]) + call["bias"].astype(F32)
    elif mode == "fp8-fp4-group":
        scales = call["x2Scale"].repeat(32, axis=0)
        weight = (x2 * scales.astype(np.float64)).astype(scales.dtype).astype(F32).astype(E4M3)
        result = (x1 @ weight.astype(np.float64)).astype(F32) * word_scale(call["yScale"])
    else:
        result = channels(chip, call, x1 @ x2 + 0.0, order)
    return result.astype(call["out"].dtype)


def test_the_examples_cover_every_row_on_each_of_its_chips():
    assert sorted(MODES) == sorted((mode.name, chip.value) for mode in modes.MODES for chip in mode.chips)


@pytest.mark.parametrize(("mode", "chip"), MODES)
def test_mode(rng, mode, chip):
    call = example(mode, rng)
    wanted = formula(mode, chip, call)
    assert len(np.unique(wanted.astype(F32))) > 20
    assert_same_bits(run(chip, call), wanted)


@pytest.mark.parametrize(("mode", "chip"), MODES)
def test_descriptors_give_what_arrays_give(rng, mode, chip):
    call = example(mode, rng)
    described = dict(call)
    if mode in ("int8-block", "mx-a8w4", "fp8-fp4-group"):  # a descriptor's scale is transposed with its matrix
        described["x2Scale"] = call["x2Scale"].swapaxes(0, 1).copy().swapaxes(0, 1)
    described |= {name: descriptor(a) for name, a in described.items() if name not in ("out", "groupSize")}
    assert_same_bits(run(chip, described), formula(mode, chip, call))


@pytest.mark.parametrize(("mode", "chip"), MODES)
def test_special_scales_and_biases(rng, mode, chip):
    call = example(mode, rng)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, -3e38, 1 - 2**-24], F32)
    call["x1"][0] = 0
    for name in ("x1Scale", "x2Scale", "yScale", "yOffset", "bias"):
        if name in call and call[name].dtype in (F32, np.uint64) and (name, mode) not in EXACT_SUMS_ONLY:
            values = call[name].reshape(-1)
            places = rng.permutation(values.size)[: min(len(special), values.size // 2)]
            chosen = rng.permutation(special)[: len(places)]
            values[places] = chosen if values.dtype == F32 else words(chosen)
    assert_same_bits(run(chip, call), formula(mode, chip, call))


EXACT_SUMS_ONLY = {("bias", "fp8-static"), ("bias", "mx")}  # these biases enter the accumulator


@pytest.mark.parametrize("chip", [A2, A5])
@pytest.mark.parametrize("order", ["sequential", "premultiplied"])
@pytest.mark.parametrize("operands", [np.int8, INT4])
def test_scale_order(rng, chip, order, operands):
    call = example("pertoken-fp16", rng, (3, 64, 8))
    call |= {name: call[name].astype(operands) for name in ("x1", "x2")}
    call["x1Scale"] *= 10000
    # A bias that cancels the first row leaves only that row's rounding errors.
    call["bias"] = -(call["x1"][0].astype(F32) @ call["x2"].astype(F32)) * call["x2Scale"] * call["x1Scale"][0]
    assert (formula("pertoken", A2, call, "sequential") != formula("pertoken", A2, call)).any()
    assert_same_bits(run(chip, call, scale_order=order), formula("pertoken", chip, call, order))


NZ_MODES = [(m, c) for m, c in MODES if "group" not in m and m != "int8-block" and (m, c) != ("a4w4-static", A5)]


@pytest.mark.parametrize(("mode", "chip"), [*NZ_MODES, ("fp8-fp4-group", A5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_nz_weights_whatever_their_padding_holds(rng, mode, chip, transposed):
    call = example(mode, rng)
    transposed = {"mx-a8w4": True, "fp8-fp4-group": False}.get(mode, transposed)
    x2 = unpack_int4(call["x2"]) if mode == "a8w4-channel" else call["x2"]
    layout = {"transposed": transposed, "c0": 32 if x2.dtype == FP4 else None}
    weight = to_nz(x2, **layout)
    used = to_nz(np.full(x2.shape, 0xFF, np.uint8).view(x2.dtype), **layout).data
    weight.data[...] |= ~used
    assert_same_bits(run(chip, call | {"x2": weight}, "WeightNz"), formula(mode, chip, call))


@pytest.mark.parametrize(("op", "mode"), [("V3", "int8-requant"), ("V4", "pertoken-fp16")])
@pytest.mark.parametrize("chip", [A2, A5])
@pytest.mark.parametrize("prepare", [np.asarray, to_nz])
def test_older_calls(rng, op, mode, chip, prepare):
    call = example(mode, rng)
    assert_same_bits(run(chip, call | {"x2": prepare(call["x2"])}, op), formula(mode, chip, call))


@pytest.mark.parametrize("transposed", ["flag", "view", "no"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_int32_carriers(rng, transposed, order):
    call = example("a4w4-static", rng)
    x2 = np.array(pack_int4(call["x2"] if transposed == "no" else call["x2"].T), order=order)
    packed = {"x1": np.array(pack_int4(call["x1"]), order=order), "x2": x2, "transposeX2": transposed == "flag"}
    if transposed == "view":
        packed["x2"] = np.ascontiguousarray(x2).T
    assert_same_bits(run(A2, call | packed), formula("a4w4-static", A2, call))


def test_square_blocks(rng):
    call = example("fp8-block", rng, (130, 5, 130))
    call |= {"x1Scale": call["x1Scale"][:2], "groupSize": SQUARE_BLOCKS, "x2": call["x2"].astype(E5M2)}
    assert_same_bits(run(A5, call), formula("fp8-block", A5, call))


@pytest.mark.parametrize("mode", ["pertoken-fp16", "int8-block", "fp8-block", "mx"])
@pytest.mark.parametrize(("left", "right"), [((2,), ()), ((), (2,)), ((2, 1), (3,)), ((1, 2, 1, 2), (2, 1, 1))])
def test_batches_broadcast(rng, mode, left, right):
    base = example(mode, rng, (2, 3, 130))
    grouped_scales = mode != "pertoken-fp16"
    batches = {"x1": left, "x2": right} | ({"x1Scale": left, "x2Scale": right} if grouped_scales else {})
    batch = np.broadcast_shapes(left, right)
    if len(batch) == 1 and "bias" in base:
        batches["bias"] = batch
    call = base | {"out": np.zeros((*batch, 2, 3), base["out"].dtype)}
    for name, shape in batches.items():
        parts = [np.atleast_2d(example(mode, rng, (2, 3, 130))[name]) for _ in np.ndindex(shape)]
        call[name] = np.stack(parts).reshape(*shape, *parts[0].shape)
    out = run(A5, call)
    for index in np.ndindex(batch):
        single = {n: np.broadcast_to(call[n], batch + call[n].shape[len(s) :])[index] for n, s in batches.items()}
        assert_same_bits(out[index], formula(mode, A5, base | single))


@pytest.mark.parametrize("mode", ["fp8-block", "mx"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_flags_transpose_the_scales_too(rng, mode, order):
    call = example(mode, rng, (2, 200, 256))  # square block scales, where only the values can tell
    turned = {name: np.array(call[name].swapaxes(0, 1), order=order) for name in ("x1", "x2", "x1Scale", "x2Scale")}
    turned |= {"transposeX1": True, "transposeX2": True}
    assert_same_bits(run(A5, call | turned), formula(mode, A5, call))


def test_a_square_descriptor_scale_is_read_as_its_matrix_is_stored(rng):
    call = example("fp8-block", rng, (3, 256, 256))
    mismatched = call | {"x2": descriptor(np.asfortranarray(call["x2"])), "x2Scale": descriptor(call["x2Scale"])}
    assert_same_bits(run(A5, mismatched), formula("fp8-block", A5, call | {"x2Scale": call["x2Scale"].T}))
    for bare in ({"x2": np.asfortranarray(call["x2"])}, {"x2Scale": call["x2Scale"]}):
        assert_same_bits(run(A5, mismatched | bare), formula("fp8-block", A5, call))
