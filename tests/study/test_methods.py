"""A deployed scheme gives the bits of vllm-ascend's calls on msmodelslim's weights."""

import pytest
import torch
from support.deployed import deployed_linear, min_max
from torch import nn

import quantemu
from quantemu.study import SCHEMES, swap_layers

pytestmark = pytest.mark.filterwarnings("error::quantemu.QuantemuWarning")

KINDS = {"w8a8": "W8A8_DYNAMIC", "w4a4": "W4A4_DYNAMIC", "fp8": "WFP8AFP8_DYNAMIC"}
KINDS |= {"mxfp8": "W8A8_MXFP8", "w4a8-mx": "W4A8_MXFP", "mxfp4": "W4A4_MXFP4"}
PAIRS = [(name, str(soc)) for name in KINDS for soc in SCHEMES[name].chips]


def test_every_deployed_scheme_is_here():
    assert set(KINDS) == {name for name, scheme in SCHEMES.items() if scheme.method.name}


@torch.no_grad()
@pytest.mark.parametrize(("rows", "bias"), [(1, True), (5, False), (300, True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("scheme", "soc"), PAIRS)
def test_a_layer_makes_the_deployed_calls(scheme, soc, dtype, rows, bias):
    torch.manual_seed(rows)
    layer, x = nn.Linear(192, 96, bias), torch.randn(rows, 192) * torch.randn(192).exp()
    layer.weight.mul_(torch.randn(192).exp() * torch.randn(96, 1).exp())
    layer.weight[0, :32], layer.weight[1, :64:2] = 0, -0.0
    half = torch.bfloat16 if dtype is torch.float32 else dtype
    with quantemu.soc(soc):
        tensors = min_max(KINDS[scheme], layer.to(dtype).weight.to(half))
        expected = deployed_linear(KINDS[scheme], tensors, x.to(half), layer.bias.to(half) if bias else None)
        with swap_layers(layer, scheme):
            assert torch.equal(layer(x.to(dtype)), expected.to(dtype))


@torch.no_grad()
@pytest.mark.parametrize("scheme", list(KINDS))
def test_float16_weights_that_break_the_tool_keep_their_values(scheme):
    layer = nn.Linear(64, 8, bias=False, dtype=torch.float16)
    layer.weight.zero_()
    layer.weight[1], layer.weight[2, 0] = 2**-19, 60000
    with swap_layers(layer, scheme, soc="950"):
        y = layer(torch.full((1, 64), 0.5, dtype=torch.float16))
    assert y[0, :3].tolist() == pytest.approx([0, 2**-14, 30000], rel=0.2, abs=0)


@pytest.mark.parametrize(
    ("scheme", "dtype", "k", "note"),
    [
        ("w8a8", "bfloat16", 64, ""),
        ("w8a8", "float16", 64, "the scale is float32, as the chip takes no float16 one"),
        ("w4a8-mx", "bfloat16", 64, "the bias is [1, N], as the chip refuses [N]"),
        ("w4a4", "bfloat16", 63, "padded with zeros"),
    ],
)
def test_a_call_that_had_to_be_mended_says_so(scheme, dtype, k, note):
    with swap_layers(nn.Linear(k, 8), scheme, soc="950", dtype=dtype) as swap:
        assert [(layer.method, layer.note) for layer in swap.layers] == [(KINDS[scheme], note)]
