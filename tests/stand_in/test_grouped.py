import numpy as np
import pytest
from support.stand_in import A2, A5, NZ, assert_same, bytes_of, fp4_bytes, gaussian, npu, refused, torch

import quantemu

E, M, K, N = 3, 10, 192, 128
ENDS = torch.tensor([4, 4, 9])  # an empty expert, and a row that none owns


@pytest.fixture(autouse=True)
def _on_950():
    with quantemu.soc(A5):
        yield


def prepared(rng, element="e4m3", transposed=False):
    """Return the wrapper's tensors, and the logical arrays that the NumPy API takes."""
    x, x_scale = quantemu.dynamic_mx_quant(gaussian(rng, (M, K)).numpy(), element)
    weight, weight_scale = quantemu.dynamic_mx_quant(gaussian(rng, (E, K, N), spread=0.1).numpy(), element, axis=1)
    held = npu.as_tensor if element == "e4m3" else fp4_bytes
    if transposed:
        matrices = npu.npu_format_cast(held(weight.swapaxes(1, 2)), NZ).transpose(1, 2)
        scale = npu.as_tensor(weight_scale).transpose(1, 2).contiguous().transpose(1, 2)
    else:
        matrices, scale = npu.npu_format_cast(held(weight), NZ), npu.as_tensor(weight_scale)
    tensors = {"x": held(x), "weight": [matrices], "weight_scale": [scale], "x_scale": npu.as_tensor(x_scale)}
    return tensors | {"group_list": ENDS, "activation_type": "gelu_tanh"}, (
        x,
        weight,
        x_scale,
        weight_scale,
        ENDS.numpy(),
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("element", "keywords", "golden"),
    [
        ("e4m3", {}, {}),
        (
            "e4m3",
            {"y_dtype": 35, "scale_alg": 1, "bias": [], "quant_mode": "mx"},
            {"out_dtype": "e5m2", "scale_alg": 1},
        ),
        ("e4m3", {"y_dtype": torch.float8_e5m2, "tuning_config": [1]}, {"out_dtype": "e5m2"}),
        ("e4m3", {"group_list": torch.tensor([4, 0, 5]), "group_list_type": 1}, {}),
        ("e2m1", {"x_dtype": 40, "weight_dtype": 296}, {}),
        ("e2m1", {"x_dtype": 40, "weight_dtype": 40, "y_dtype": 292}, {"out_dtype": "e4m3"}),
        (
            "e2m1",
            {"x_dtype": 40, "weight_dtype": 40, "scale_alg": 2, "dst_type_max": 7.0},
            {"scale_alg": 2, "dst_type_max": 7.0},
        ),
    ],
)
def test_the_wrapper_gives_the_operators_bits(rng, transposed, element, keywords, golden):
    tensors, arrays = prepared(rng, element, transposed)
    y, y_scale = npu.grouped_matmul_activation_quant(**tensors | keywords)
    codes, scale = quantemu.grouped_matmul_activation_quant(*arrays, **golden)
    assert_same(y, fp4_bytes(codes) if codes.dtype.name == "float4_e2m1fn" else codes)
    assert_same(y_scale, scale)
    assert (y_scale.dtype, y_scale.shape) == (torch.float8_e8m0fnu, (M, N // 64, 2))
    assert [bool(row.any()) for row in bytes_of(y)] == [True] * 9 + [False]


def test_scales_may_be_relabelled_bytes(rng):
    tensors, arrays = prepared(rng)
    as_bytes = {
        "x_scale": tensors["x_scale"].view(torch.uint8),
        "weight_scale": [npu.as_tensor(arrays[3].view(np.uint8))],
    }
    y, _ = npu.grouped_matmul_activation_quant(**tensors | as_bytes, x_scale_dtype=37, weight_scale_dtype=293)
    assert_same(y, npu.grouped_matmul_activation_quant(**tensors)[0])


@pytest.mark.parametrize("name", ["weight", "weight_scale", "bias"])
def test_a_bare_tensor_is_a_type_error(rng, name):
    tensors, _ = prepared(rng)
    with pytest.raises(TypeError, match=f"{name} must be a list of tensors"):
        npu.grouped_matmul_activation_quant(**tensors | {name: tensors["weight"][0]})


@pytest.mark.parametrize(
    ("change", "message", "status"),
    [
        ({"x_scale": None}, "x_scale is required", 161001),
        ({"weight": [torch.zeros(E, K, N, dtype=torch.float8_e4m3fn)]}, "weight", 161002),
        ({"weight_scale": []}, "weightScale", 161002),
        ({"activation_type": "relu"}, "relu", 161002),
        ({"group_list": torch.tensor([4, 3, 9])}, "groupList", 161002),
        ({"y_dtype": 24}, "y_dtype", 161002),
    ],
)
def test_refusals(rng, change, message, status):
    with refused(message, status):
        npu.grouped_matmul_activation_quant(**prepared(rng)[0] | change)


def test_a2_lacks_the_operator(rng):
    tensors, _ = prepared(rng)
    with quantemu.soc(A2), refused("only on Ascend950", 361001):
        npu.grouped_matmul_activation_quant(**tensors)
