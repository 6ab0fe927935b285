"""Each scheme's layer against its recipe, worked out here in float64 with other casts, whatever its shape."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.deployed import min_max
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantemu
from quantemu.formats import HIF8, code_values
from quantemu.study import SCHEMES, swap_layers
from quantemu.study.products import _octal_digits

pytestmark = pytest.mark.filterwarnings("error::quantemu.QuantemuWarning")

PAIRS = [(name, str(soc)) for name, scheme in SCHEMES.items() for soc in scheme.chips if not scheme.method.fuses_gelu]


def integers(largest):
    return lambda v: np.clip(np.rint(v), -largest - 1, largest)


def floats(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return lambda v: np.clip(v, -largest, largest).astype(np.float32).astype(dtype).astype(np.float64)


def hifloat8(v):
    grid = np.unique(code_values(HIF8)[np.isfinite(code_values(HIF8))])
    return grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, v)]


def fake(cast, scale_of, rows, columns):
    def quantize(matrix):
        out = np.zeros_like(matrix)
        for i in range(0, matrix.shape[0], rows):
            for j in range(0, matrix.shape[1], columns):
                tile = matrix[i : i + rows, j : j + columns]
                if tile.any():
                    scale = scale_of(np.abs(tile).max())
                    out[i : i + rows, j : j + columns] = cast(tile / scale) * scale
        return out

    return quantize


def to(largest):
    return lambda amax: amax / largest


def word_to_7(amax):
    fraction, exponent = np.frexp(amax / 7)
    return np.ldexp(np.floor(fraction * 2048) / 2048, exponent)


# MXFP4 activations round ties away from zero.
E4M3, E2M1, ROW = floats(ml_dtypes.float8_e4m3fn), lambda v: floats(ml_dtypes.float4_e2m1fn)(v * (1 + 1e-6)), 10**9
INT8_ROWS, INT4_ROWS = fake(integers(127), to(127), 1, ROW), fake(integers(7), to(7), 1, ROW)
MXFP8 = fake(E4M3, lambda amax: 2 ** (np.floor(np.log2(amax)) - 8), 1, 32)
MXFP4 = fake(E2M1, lambda amax: 2 ** (np.floor(np.log2(amax)) - 2), 1, 32)
# For activations and weights. A deployed scheme takes its weights from `min_max`.
RECIPES = {
    "w8a8": (INT8_ROWS, None),
    "w8a8-block": (fake(integers(127), to(127), 1, 128), fake(integers(127), to(127), 128, 128)),
    "w4a8": (INT8_ROWS, fake(integers(7), word_to_7, 1, 256)),
    "w4a4": (INT4_ROWS, None),
    "fp8": (fake(E4M3, to(448), 1, ROW), None),
    "fp8-block": (fake(E4M3, to(448), 1, 128), fake(E4M3, to(448), 128, 128)),
    "hif8": (fake(hifloat8, to(15), 1, ROW),) * 2,
    "mxfp8": (MXFP8, MXFP8),
    "mxfp8-ceil": (fake(E4M3, lambda amax: 2 ** np.ceil(np.log2(amax / 448)), 1, 32),) * 2,
    "w4a8-mx": (MXFP8, None),
    "mxfp4": (MXFP4, None),
}


def doubles(tensor):
    return tensor.detach().double().numpy()


def min_max_values(kind, weight):
    k = weight.shape[1]
    codes, scales = min_max(kind, nn.functional.pad(weight, (0, -k % 32))).values()
    if codes.dtype is torch.uint8:
        codes = torch.tensor(quantemu.unpack_fp4(codes.numpy()).astype(np.float64))
    scales = 2 ** (doubles(scales) - 127).repeat(32, 1) if "MX" in kind else doubles(scales)
    return (doubles(codes) * scales)[:, :k]


def by_recipe(scheme, layer, x, dtype=torch.float16, deployed=True):
    activations, weights = RECIPES[scheme]
    kind = deployed and SCHEMES[scheme].method.name.replace("W8A8FP8", "WFP8AFP8")
    weight = min_max_values(kind, layer.weight.detach().to(dtype)) if kind else weights(doubles(layer.weight))
    product = activations(doubles(x.to(dtype))) @ weight.T
    return product if layer.bias is None else product + doubles(layer.bias)


def error(actual, expected):
    return np.linalg.norm(doubles(actual) - expected) / np.linalg.norm(expected)


def random_layer(k, n, bias=True, rows=5):
    torch.manual_seed(k + n)
    layer = nn.Linear(k, n, bias=bias)
    with torch.no_grad():
        layer.weight.mul_(torch.randn(k).exp() * torch.randn(n, 1).exp())
    return layer, torch.randn(rows, k) * torch.randn(k).exp()


def test_every_scheme_has_a_recipe_here():
    assert set(RECIPES) == {scheme for scheme, _ in PAIRS}


@pytest.mark.parametrize(("k", "n", "bias"), [(512, 256, False), (301, 131, True), (33, 1, True), (1, 3, False)])
@pytest.mark.parametrize(("scheme", "soc"), PAIRS)
def test_a_layer_follows_its_recipe_whatever_its_shape(scheme, soc, k, n, bias):
    layer, x = random_layer(k, n, bias)
    # The chip's INT8 per-block kernel stores bfloat16 only.
    dtype, tolerance = (
        (torch.bfloat16, 4e-3) if (scheme, soc) == ("w8a8-block", "Ascend910B") else (torch.float16, 1e-3)
    )
    if scheme == "w4a8":
        tolerance = 6e-3  # its partial sums are float16 too
    with swap_layers(layer, scheme, soc=soc, dtype=str(dtype).removeprefix("torch.")), torch.no_grad():
        y = layer(x)
    assert (y.shape, y.dtype) == ((5, n), torch.float32)
    assert error(y, by_recipe(scheme, layer, x, dtype)) < tolerance


@pytest.mark.parametrize(("scheme", "soc"), PAIRS)
def test_conv1d_gives_the_bits_of_linear(scheme, soc):
    linear, x = random_layer(40, 24)
    conv = Conv1D(24, 40)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    with swap_layers(linear, scheme, soc=soc), swap_layers(conv, scheme, soc=soc):
        assert torch.equal(conv(x), linear(x))


@pytest.mark.parametrize(("scheme", "soc"), PAIRS)
def test_zero_rows_and_channels_give_the_bias(scheme, soc):
    layer, x = random_layer(64, 8)
    with torch.no_grad():
        layer.weight[3], x[2] = 0, 0
        layer.bias.copy_(torch.arange(8.0))
    with swap_layers(layer, scheme, soc=soc):
        y = layer(x)
    assert y[2].tolist() == list(range(8))
    assert y[:, 3].tolist() == [3] * 5


@pytest.mark.parametrize(("scheme", "k"), [("w4a8", 29576 + 300), ("w4a4", 65535 + 300)])
def test_a_k_past_the_chips_limit_is_split(scheme, k):
    layer, x = random_layer(k, 3, rows=2)
    with swap_layers(layer, scheme, soc="A2", dtype="float16"):
        assert error(layer(x), by_recipe(scheme, layer, x)) < 0.03


@pytest.mark.parametrize("size", [1e-12, 1e-6, 1.0, 1e6])
def test_w4a8_partial_sums_stay_in_range_on_the_worst_input(size):
    layer = nn.Linear(4096, 8, bias=False)
    nn.init.constant_(layer.weight, size)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 4096)
    with swap_layers(layer, "w4a8"):
        assert torch.allclose(layer(x), 4096 * size * x[:, :8], rtol=0.01, atol=0)


def test_the_chips_differ():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.eye_(layer.weight)
    results = []
    for soc in ("A2", "Ascend950"):
        with swap_layers(layer, "w8a8", soc=soc, dtype="float16"):
            results.append(round(layer(torch.tensor([11.0, 5.5]))[1].item() * 127 / 11))
    assert results == [64, 63]


@pytest.mark.parametrize(("k", "hidden", "bias"), [(64, 128, True), (50, 70, True), (50, 70, False)])
def test_the_fused_mlp_follows_its_recipe(k, hidden, bias):
    (up, x), (down, _) = random_layer(k, hidden, bias), random_layer(hidden, 9)
    if bias:
        nn.init.normal_(up.bias, std=3)
    mlp = nn.Sequential(up, nn.GELU("tanh"), down)
    activated = nn.functional.gelu(torch.tensor(by_recipe("mxfp8", up, x, deployed=False)), approximate="tanh")
    with swap_layers(mlp, "mxfp8-fused", dtype="float16") as swap:
        assert error(mlp(x), by_recipe("mxfp8", down, activated, torch.bfloat16, deployed=False)) < 1e-3
        assert [layer.status for layer in swap.layers] == ["fused", "fused"]


def test_bias_digits_are_exact_in_mxfp8_and_add_up():
    bias = np.float32([0, 1.9999999, -1.875, 3e-7, -12345.678, *np.random.default_rng(0).normal(size=200)])
    digits = _octal_digits(bias).astype(np.float64)
    np.testing.assert_array_equal(MXFP8(digits), digits)
    np.testing.assert_allclose(digits @ 0.125 ** np.arange(6), bias, rtol=2**-17)
