import numpy as np
import pytest
from support.arrays import assert_same_bits
from support.quant_matmul import A2, A5, F16, F32, example, run, words

from quantemu import QuantemuWarning

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("mode", "change", "named"),
    [
        ("pertoken-bf16", lambda call: {"x1Scale": call["x1Scale"][:, None]}, "x1Scale"),
        ("int8-bf16", lambda call: {"groupSize": 256}, "groupSize"),
        ("int8-block", lambda call: {"x2": np.ascontiguousarray(call["x2"])}, "not transposed"),
    ],
)
def test_what_only_the_manual_allows_warns_each_time_at_the_caller(rng, mode, change, named):
    call = example(mode, rng)
    wanted = run(A2, call)
    for _ in range(2):
        with pytest.warns(QuantemuWarning, match=named) as caught:
            assert_same_bits(run(A2, call | change(call)), wanted)
        assert caught[0].filename == run.__code__.co_filename


@pytest.mark.parametrize(("change", "named"), [({"bias": None}, "bias"), ({"out": np.zeros((3, 256), F16)}, "float16")])
def test_block_calls_that_only_a2_refuses(rng, change, named):
    call = example("int8-block", rng) | change
    run(A5, call)
    with pytest.warns(QuantemuWarning, match=named):
        run(A2, call)


def test_a_row_of_scales_is_per_tensor_in_the_older_calls(rng):
    call = example("int8-bf16", rng)
    with pytest.warns(QuantemuWarning, match="per-tensor"):
        out = run(A2, call | {"x2Scale": call["x2Scale"][None]}, "V4")
    assert_same_bits(out, run(A2, call | {"x2Scale": call["x2Scale"][:1]}, "V4"))


def test_only_the_offset_in_the_word_counts(rng):
    call = example("int8-requant", rng) | {"x2Scale": words([0.001], [-256])}
    wanted = run(A2, call | {"x2Offset": np.array([-999.5], F32)})
    with pytest.warns(QuantemuWarning, match="x2Offset is never read"):
        assert_same_bits(run(A2, call | {"x2Offset": np.array([3], F32)}), wanted)


def test_a8w4_without_its_correction(rng):
    call = example("a8w4-group", rng)
    call["yOffset"][...] = 0
    with pytest.warns(QuantemuWarning, match="x1 - 8"):
        run(A2, call)
    call["x2"][...] = 0
    run(A2, call)


@pytest.mark.parametrize(("k", "n", "named"), [(32, 65536, "x2"), (65536, 8, "x1")])
def test_a_last_axis_above_65535_names_the_release_that_takes_it(k, n, named):
    call = {"x1": np.ones((1, k), np.int8), "x2": np.ones((k, n), np.int8), "out": np.zeros((1, n), F16)}
    call |= {"x1Scale": np.ones(1, F32), "x2Scale": np.full(n, 2 / k, F32)}
    assert (run(A5, call) == 2).all()
    with pytest.warns(QuantemuWarning, match=f"CANN 9.1.*{named} to 65535"):
        assert (run(A2, call) == 2).all()
