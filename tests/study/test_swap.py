import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.study import tiny_gpt2, tiny_llama
from torch import nn
from torch.nn.utils import prune

import quantemu
from quantemu.study import StudyError, layers, swap_layers

TOKENS = torch.arange(2, 14)[None]


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def statuses(swap):
    return {layer.name: layer.status for layer in swap.layers}


def emulated(swap):
    return [layer.name for layer in swap.layers if layer.emulated]


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp8-fused"])
def test_undo_restores_the_model_and_its_state_is_never_touched(scheme):
    model = tiny_gpt2()
    state, before = copy.deepcopy(model.state_dict()), model(TOKENS).logits
    with swap_layers(model, scheme) as swap:
        assert not torch.equal(model(TOKENS).logits, before)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert swap.emulated_share == 1
    assert torch.equal(model(TOKENS).logits, before)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    with swap_layers(model, "mxfp4"):
        swap.undo()  # a second time, which must leave the new swap alone
        assert not torch.equal(model(TOKENS).logits, before)


def test_the_head_stays_float_unless_asked():
    model = tiny_gpt2()
    with swap_layers(model, "fp8") as swap:
        assert "lm_head" not in statuses(swap)
    with swap_layers(model, "fp8", head=True) as swap:
        assert statuses(swap)["lm_head"] == "emulated"


def test_patterns_match_whole_parts_of_names():
    model = tiny_llama()
    with swap_layers(model, "fp8", include="mlp", skip=["layers.0", "*te_proj"]) as swap:
        assert emulated(swap) == ["model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"]
        assert swap.emulated_share == 2 * 32 * 48 / (2 * (4 * 32 * 32 + 3 * 32 * 48))
    with pytest.raises(StudyError, match=r"skip pattern 'proj' matches no layer; names look like model\.layers\.0"):
        swap_layers(model, "fp8", skip="proj")
    with pytest.raises(StudyError, match="no layer is left"):
        swap_layers(model, "fp8", skip="*")


def test_schemes_mix_but_a_layer_takes_only_one(mlp):
    with swap_layers(mlp, "fp8", include="0") as first, swap_layers(mlp, "mxfp4", include="2") as second:
        with first.measure() as one, second.measure() as other:
            mlp(torch.randn(4, 32))
        assert (list(one.tallies()), list(other.tallies())) == (["0"], ["2"])
        with pytest.raises(StudyError, match="0 is already swapped"):
            swap_layers(mlp, "fp8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "w8a8"}, "different bits on Ascend910B and Ascend950"),
        ({"scheme": "w3a3"}, "unknown scheme 'w3a3'"),
        ({"scheme": "fp8+mxfp4"}, "each scheme after the first needs a pattern"),
        ({"scheme": "fp8+0=w4a8"}, "no one chip runs all of"),
        ({"scheme": "fp8+mlp=mxfp4"}, "pattern 'mlp' matches no layer"),
        ({"scheme": "fp8", "soc": "A2"}, "fp8 runs only on Ascend950, but soc is Ascend910B"),
        ({"scheme": "fp8", "soc": "H100"}, "unknown SoC"),
        ({"scheme": "fp8", "dtype": "float32"}, "dtype must be bfloat16 or float16"),
        ({"scheme": "fp8", "options": {"accumulator": "exact"}}, "accumulator must be one of"),
    ],
)
def test_bad_choices(mlp, arguments, message):
    with pytest.raises(StudyError, match=message):
        swap_layers(mlp, **arguments)


def test_a_failed_swap_changes_nothing(mlp):
    with torch.no_grad():
        mlp[2].weight[0, 0] = math.nan
    with pytest.raises(StudyError, match="2: a weight is NaN"):
        swap_layers(mlp, "fp8")
    assert not any("forward" in vars(module) for module in mlp.modules())


def test_a_mixed_recipe_is_its_schemes_swapped_apart():
    model = tiny_llama()
    with swap_layers(model, "FP8 + mlp=mxfp4 + down_proj=mxfp8", skip="o_proj") as swap:
        mixed = model(TOKENS).logits
        assert [layer.method for layer in swap.layers[2:7]] == [
            "W8A8FP8_DYNAMIC",
            "",
            *["W4A4_MXFP4"] * 2,
            "W8A8_MXFP8",
        ]
    for scheme, include in [("fp8", "[qkv]_proj"), ("mxfp4", ["gate_proj", "up_proj"]), ("mxfp8", "down_proj")]:
        swap_layers(model, scheme, include=include)
    assert torch.equal(model(TOKENS).logits, mixed)


@torch.no_grad()
def test_a_copy_stays_emulated_and_follows_its_own_weights(mlp):
    x = torch.randn(4, 32)
    with swap_layers(mlp, "fp8"):
        other, expected = copy.deepcopy(mlp), mlp(x)
    assert torch.equal(other(x), expected)
    for parameter in other[2].parameters():
        parameter.data.mul_(2)
    assert torch.equal(other(x), 2 * expected)


def test_the_chip_is_fixed_at_the_swap(mlp):
    x = torch.randn(4, 32)
    with quantemu.soc("Ascend950"):
        swap_layers(mlp, "fp8")
        expected = mlp(x)
    with quantemu.soc("A2"):
        assert torch.equal(mlp(x), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 3, 32)])
@pytest.mark.parametrize("scheme", ["fp8", "mxfp8-fused"])
def test_shapes_and_dtypes_are_the_float_layers(mlp, scheme, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    expected, kept = mlp.to(dtype)(x), x.clone()
    with swap_layers(mlp, scheme):
        torch.testing.assert_close(mlp(x), expected, rtol=0, atol=0.1)
        with pytest.raises(StudyError, match=r"0 takes floats of shape \(\.\.\., 32\)"):
            mlp(torch.randn(4, 16))
    assert torch.equal(x, kept)


def test_weights_are_quantized_once_and_again_when_they_change(mlp, monkeypatch):
    calls = []
    original = layers.round_weight
    monkeypatch.setattr(layers, "round_weight", lambda *arguments: calls.append(1) or original(*arguments))
    x = torch.randn(4, 32)
    with swap_layers(mlp, "fp8") as swap, swap.measure():
        before = mlp(x)
        mlp(x)
        assert (mlp[0].weight.dtype, mlp[0].weight.grad, mlp[0].weight.sum().shape) == (torch.float32, None, ())
        mlp(x)
        assert len(calls) == 2
        mlp[2].load_state_dict({name: 2 * value for name, value in mlp[2].state_dict().items()})
        assert torch.equal(mlp(x), 2 * before)
        assert len(calls) == 3


@torch.no_grad()
def test_a_write_through_data_is_seen():
    layer, x = nn.Linear(32, 64, bias=False), torch.randn(4, 32)
    with swap_layers(layer, "fp8"):
        before = layer(x)
        layer.weight.data.mul_(2)
        assert torch.equal(layer(x), 2 * before)


def test_threads_can_share_a_layer(mlp):
    steps = torch.randn(300, 1, 32)
    with swap_layers(mlp, "w8a8", soc="A2"), ThreadPoolExecutor(3) as pool:
        step = torch.no_grad()(mlp)
        assert all(map(torch.equal, list(pool.map(step, steps)), map(step, steps)))


def test_backward_fails_instead_of_going_round_the_layer(mlp):
    x = torch.randn(4, 32, requires_grad=True)
    with swap_layers(mlp, "fp8"), pytest.raises(StudyError, match="no gradient"):
        (x + mlp(x)).sum().backward()


def test_inference_mode():
    with torch.inference_mode():
        layer, x = nn.Linear(8, 8), torch.randn(2, 8)
        expected = layer(x)
        swap_layers(layer, "fp8")
        torch.testing.assert_close(before := layer(x), expected, rtol=0, atol=0.2)
        for parameter in layer.parameters():
            parameter.mul_(2)
        assert torch.equal(layer(x), 2 * before)


def test_what_cannot_be_emulated_counts_against_the_share():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict({"plain": nn.Linear(8, 8), "custom": Doubled(8, 8), "attention": nn.MultiheadAttention(8, 2)})
    with swap_layers(model, "fp8") as swap:
        assert emulated(swap) == ["plain"]
        assert statuses(swap)["attention.in_proj_weight"] == "unsupported"
        assert swap.emulated_share == 1 / 6


def test_pytorchs_encoder_does_not_slip_past_the_swap():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    with swap_layers(model, "fp8") as swap, swap.measure() as meter, torch.no_grad():
        model(torch.randn(1, 4, 16), src_key_padding_mask=torch.tensor([[False, False, False, True]]))
    assert list(meter.tallies()) == ["layers.0.linear1", "layers.0.linear2"]
    assert model.use_nested_tensor
    assert not model.layers[0].linear1._forward_pre_hooks


def test_only_a_plain_gelu_mlp_is_fused(mlp):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def variant(kind, *middle):
        return kind(nn.Linear(32, 64), *middle, nn.Linear(64, 32))

    others = [
        variant(Residual, nn.GELU()),
        variant(nn.Sequential, nn.SiLU()),
        variant(nn.Sequential, nn.GELU(), nn.Hardtanh(-10, 10)),
        variant(nn.Sequential, nn.GELU(), nn.LayerNorm(64)),
    ]
    model = nn.Sequential(mlp, variant(nn.Sequential, nn.GELU("tanh"), nn.Dropout()), *others)
    with swap_layers(model, "mxfp8-fused") as swap:
        assert list(statuses(swap).values()) == ["fused"] * 4 + ["emulated"] * 8
    assert all(module.training for module in model.modules())
    for unfit, skip in [(tiny_llama(), None), (mlp, "2")]:
        with pytest.raises(StudyError, match="needs a linear, GELU, linear MLP"):
            swap_layers(unfit, "mxfp8-fused", skip=skip)


def test_sqnr_is_each_layers_own_error_and_measuring_changes_no_bit(mlp):
    x = torch.randn(16, 32)
    exact = mlp[0](x).double()
    with swap_layers(mlp, "mxfp4") as swap:
        plain = mlp[0](x)
        with swap.measure() as meter:
            measured = torch.cat([mlp[0](x[:5]), mlp[0](x[5:])])
    first, second = meter.layers()
    assert torch.equal(measured, plain)
    assert first.sqnr_db == pytest.approx(
        10 * math.log10((exact.square().sum() / (exact - plain).square().sum()).item())
    )
    assert (second.status, second.sqnr_db) == ("not called", None)


@pytest.mark.parametrize(
    ("scheme", "values", "saturated", "underflowed"),
    [
        ("w8a8", [127, 0.25, -0.25, 0.75], 0, 2),
        ("w4a8", [7, 0.01, 1, 1], 0, 1),
        ("w4a4", [7, 0.25, 1, -1], 0, 1),
        ("mxfp8", [480, -496, 456, 2**-11], 2, 1),
        ("mxfp8-ceil", [480, -496, 456, 1], 0, 0),
        ("mxfp4", [7.5, 6.5, -0.125, 0.125], 1, 2),
    ],
)
def test_saturation_and_underflow_count_real_values_not_padding(scheme, values, saturated, underflowed):
    row = torch.tensor([[*values, 0.0]])
    layer = nn.Linear(5, 1, bias=False)
    layer.load_state_dict({"weight": row})
    with swap_layers(layer, scheme, soc="A2" if scheme[0] == "w" else None) as swap, swap.measure() as meter:
        layer(row)
    (figures,) = meter.layers()
    assert (figures.input_saturation, figures.input_underflow) == (saturated / 5, underflowed / 5)
    saturated *= scheme != "mxfp4"  # its weights' scale is rounded up before they would saturate
    assert (figures.weight_saturation, figures.weight_underflow) == (saturated / 5, underflowed / 5)


def test_float16_overflow_is_reported():
    layer = nn.Linear(2, 2, bias=False)
    nn.init.ones_(layer.weight)
    with swap_layers(layer, "fp8", dtype="float16") as swap, swap.measure() as meter:
        layer(torch.tensor([[1e5, 1], [1, 1]]))
    (figures,) = meter.layers()
    assert (figures.input_saturation, figures.nonfinite_outputs) == (0.25, 2)


def test_a_meter_sees_only_its_own_thread(mlp):
    with swap_layers(mlp, "fp8") as swap, swap.measure() as meter, ThreadPoolExecutor(1) as pool:
        pool.submit(mlp, torch.randn(7, 32)).result()
        mlp(torch.randn(2, 32))
    assert meter.tallies()["0"].inputs == 2 * 32


@torch.no_grad()
@pytest.mark.parametrize(
    "change", ["last rows", "one bias", "pruning", "one value", "numpy", "view", "new data", "held alias", "old alias"]
)
def test_a_change_to_part_of_a_layer_is_followed(change):
    layer, other, x = nn.Linear(32, 256), nn.Linear(32, 256), torch.randn(4, 32)
    if change == "pruning":
        prune.identity(layer, "weight")
    old_alias = layer.weight.data
    swap = swap_layers(layer, "fp8")
    held_alias = layer.weight.data
    before = layer(x)
    if change == "last rows":
        layer.weight.data[200:] = 0
    elif change == "one bias":
        layer.bias.data[5] = 9
    elif change == "pruning":
        prune.l1_unstructured(layer, "weight", 0.5)
    elif change == "one value":
        layer.weight.data[1, 20] = 9
    elif change == "numpy":
        layer.weight.data.numpy()[1, 20] = 9
    elif change == "view":
        layer.weight[1].data[20] = 9
    elif change == "new data":
        layer.weight.data = 2 * old_alias
    elif change == "held alias":
        held_alias[1, 20] = 9
    else:
        old_alias[1, 20] = 9
        swap.refresh()
    after = layer(x)
    other.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    swap_layers(other, "fp8")
    assert torch.equal(after, other(x))
    assert not torch.equal(after, before)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("gpt2", {}, "must be a torch.nn.Module, got str"),
        (nn.Sequential(nn.LazyLinear(4)), {}, "0 is lazy"),
        (nn.Linear(4, 4), {"soc": ["A2", "950"]}, "soc must be one chip"),
        (nn.Linear(4, 4), {"scheme": ["w8a8"]}, "unknown scheme"),
    ],
)
def test_arguments_of_the_wrong_kind(model, arguments, message):
    with pytest.raises(StudyError, match=message):
        swap_layers(model, **{"scheme": "w8a8", "soc": "A2", **arguments})


def test_dtype_may_be_torchs(mlp):
    x = torch.randn(4, 32)
    with swap_layers(mlp, "fp8", dtype="float16"):
        expected = mlp(x)
    with swap_layers(mlp, "fp8", dtype=torch.float16):
        assert torch.equal(mlp(x), expected)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scheme", ["fp8", "mxfp8-fused"])
def test_compiling_keeps_the_bits_and_tracing_is_refused(mlp, scheme):
    x = torch.randn(40, 32)
    swap_layers(mlp, scheme)
    assert torch.equal(torch.compile(mlp, backend="eager")(x), mlp(x))
    with pytest.raises(RuntimeError, match="cannot record it"):
        torch.jit.trace(mlp, x)
