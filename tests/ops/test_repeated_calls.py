"""A repeated call binds a template of its jobs. It must give what a first call gives, and keep nothing."""

import weakref

import numpy as np
import pytest
from support import pinned_calls
from support.quant_matmul import A2, BF16, F16, F32, descriptor, words

import quantemu
from quantemu import AclnnError
from quantemu.formats import FP32
from quantemu.ops import operator
from quantemu.ops.registry import OPERATORS
from quantemu.tensor import Tensor, describe

pytestmark = pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")


@pytest.fixture(autouse=True)
def nothing_cached():
    operator._cache.clear()


def run(name, call, change=lambda array: array, wrap=lambda array: array):
    """Run on new arrays of the same layouts. Return the plan, and the bytes of the arrays afterwards."""
    arrays = {key: np.empty_like(value) for key, value in call.items() if isinstance(value, np.ndarray)}
    for key, array in arrays.items():
        array[...] = call[key] if key == "groupList" else change(call[key])
    plan = OPERATORS[name].plan(call | {key: wrap(array) for key, array in arrays.items()})
    plan.run()
    return plan, [array.tobytes() for array in arrays.values()]


@pytest.mark.parametrize("wrap", [np.asarray, descriptor])
def test_a_template_gives_the_bits_of_a_first_call(wrap):
    bound = set()
    for name, chip, _, call, _ in pinned_calls.calls():
        with quantemu.soc(chip):
            try:
                _, wanted = run(name, call, wrap=wrap)
            except AclnnError:
                continue
            run(name, call, np.flip, wrap)
            plan, got = run(name, call, wrap=wrap)
        assert got == wanted, (name, chip, plan.mode)
        if plan.checked.template:
            bound.add(plan.mode or name)
    assert bound >= {
        "int8-static",
        "int8-bf16",
        "pertoken-bf16",
        "fp8-dynamic",
        "mx",
        "aclnnDynamicQuant",
        "aclnnDynamicMxQuant",
        "aclnnQuantize",
    }


def per_token(x1_scale, x2_scale):
    ones = np.ones((2, 2), np.int8)
    with quantemu.soc(A2):
        return quantemu.quant_matmul(ones, ones.copy(), x2_scale, x1_scale=x1_scale, out_dtype=BF16).tolist()


def test_one_array_for_two_arguments_does_not_tie_them():
    both = np.array([1, 2], F32)
    for _ in range(3):
        assert per_token(both, both) == [[2, 4], [4, 8]]
    assert per_token(both, np.array([1, 4], F32)) == [[2, 8], [4, 16]]


def test_read_only_inputs_and_widened_copies_are_neither_reused_nor_kept():
    for value in range(1, 5):
        token, channel = np.full(2, value, F32), np.full(2, value, BF16)
        token.flags.writeable = channel.flags.writeable = False
        assert per_token(token, channel) == [[2 * value**2] * 2] * 2
        references = [weakref.ref(token), weakref.ref(channel)]
        del token, channel
        assert [reference() for reference in references] == [None, None]


def test_a_shift_in_the_words_is_seen_whenever_it_comes():
    x, plain = np.full((1, 8), 4, np.int8), words([1.0])
    shifted = plain | np.uint64(1 << 36)
    with quantemu.soc(A2):
        for order in ([plain] * 3 + [shifted, plain], [shifted] * 3 + [plain, shifted]):
            operator._cache.clear()
            got = [quantemu.quant_matmul(x, x.copy().T, scale, out_dtype=F16).item() for scale in order]
            assert got == [128 if scale is plain else 64 for scale in order]


def test_a_longer_or_shorter_buffer_is_judged_anew():
    def quantized(size):
        x = quantemu.aclnn.aclCreateTensor([1, 8], quantemu.DType.ACL_FLOAT16, tensorData=np.ones(size, F16))
        with quantemu.soc(A2):
            return quantemu.dynamic_quant(x)[0].tolist()

    assert [quantized(size) for size in (16, 16, 16, 8, 32)] == [[[127] * 8]] * 5
    with pytest.raises(AclnnError, match="its buffer has 14"):
        quantized(7)


def test_an_unread_input_without_data_moves_no_other(rng):
    x, smoothing = rng.normal(size=(4, 64)).astype(np.float16), rng.uniform(1, 2, 32).astype(np.float32)

    def scales(lacking):
        unread = {name: Tensor(describe(FP32, (32,)), np.zeros(128, np.uint8)) for name in ("bias", "quantOffset")}
        unread[lacking].data = None
        call = {"x": x, "biasOptional": unread["bias"], "quantScaleOptional": smoothing}
        call |= {"quantOffsetOptional": unread["quantOffset"], "quantModeOptional": "dynamic"}
        with quantemu.soc("A2"):
            return OPERATORS["aclnnDequantSwigluQuant"].plan(call, allocate=True).compute()[1].tolist()

    first, *later = map(scales, ["quantOffset"] * 3 + ["bias"])
    assert later == [first] * 3
