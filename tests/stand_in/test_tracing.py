"""Meta tensors, FakeTensorMode, torch.compile and the tracers."""

import pytest
from support.stand_in import A2, A5, NZ, assert_same, gaussian, integers, npu, refused, scales, torch

import quantemu

E4M3, FP4, E8M0 = torch.float8_e4m3fn, npu.float4_e2m1fn_x2, npu.float8_e8m0fnu


def w8a8(ops, x, weight, scale):
    codes, token_scale = ops.npu_dynamic_quant(x * 2)
    return ops.npu_quant_matmul(codes, weight, scale, pertoken_scale=token_scale, output_dtype=x.dtype) + 1


def static_w4a4(ops, x, weight, scale):
    codes = ops.npu_quantize(x, x.new_ones(1), None, torch.quint4x2, -1, False)
    packed = ops.npu_convert_weight_to_int4pack(weight.int().contiguous())
    return ops.npu_quant_matmul(codes, packed, scale, output_dtype=torch.float16)


def mx_w4a8(ops, x, weight, scale):
    codes, x_scale = ops.npu_dynamic_mx_quant(x, dst_type=E4M3)
    packed, weight_scale = ops.npu_dynamic_mx_quant(weight.t().to(x.dtype))
    labels = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "x2_dtype": FP4, "group_sizes": [0, 0, 32]}
    nz = ops.npu_format_cast(packed, NZ, E4M3, FP4).t()
    return ops.npu_quant_matmul(
        codes, nz, weight_scale.transpose(0, 1), pertoken_scale=x_scale, output_dtype=x.dtype, **labels
    )


def mx_w4a8_experts(ops, x, weight, scale):
    codes, x_scale = ops.npu_dynamic_mx_quant(x, dst_type=E4M3)
    packed, weight_scale = ops.npu_dynamic_mx_quant(torch.cat([weight, -weight], 1).t()[None].to(x.dtype))
    operands = codes, [ops.npu_format_cast(packed, NZ, E4M3, FP4).mT], [weight_scale.transpose(1, 2)], x_scale
    modes = {"dequant_mode": 2, "quant_mode": 2, "dequant_dtype": torch.float32, "quant_dtype": E4M3}
    labels = {"weight_dtype": FP4, "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}
    return ops.npu_grouped_matmul_swiglu_quant_v2(*operands, x.new_full((1,), 4, dtype=torch.int64), **modes, **labels)


def experts(ops, x, weight, scale):
    ids, probs = x[:, :2].gt(0).int(), x[:, 2:4].abs()
    routing = {"expert_num": 2, "expert_tokens_num_flag": True, "active_num": ids.numel(), "quant_mode": 1}
    rows, row_idx, ends, row_scale = ops.npu_moe_init_routing_v2(x, ids, **routing)
    up, down = ops.npu_format_cast(torch.stack([weight, -weight]), NZ), torch.stack([weight[:32], weight[32:64]])
    hidden, hidden_scale, _ = ops.npu_grouped_matmul_swiglu_quant(rows, up, ends, scale.expand(2, -1), row_scale)
    grouped = {"group_list": ends, "split_item": 2, "group_type": 0, "output_dtype": torch.int32}
    (sums,) = ops.npu_grouped_matmul([hidden], [down], **grouped)
    codes, _ = ops.npu_dequant_swiglu_quant(sums, weight_scale=scale, activation_scale=hidden_scale, quant_mode=1)
    return ops.npu_swiglu(ops.npu_moe_token_unpermute(codes.to(x.dtype), row_idx, probs))


def other_quantizers(ops, x, weight, scale):
    return *ops.npu_dynamic_quant_asymmetric(x), *ops.npu_dynamic_block_quant(x), ops.npu_trans_quant_param(scale)


@pytest.fixture(
    params=[(w8a8, A2), (static_w4a4, A2), (mx_w4a8, A5), (mx_w4a8_experts, A5), (experts, A2), (other_quantizers, A5)],
    ids=lambda p: p[0].__name__,
)
def layer(request):
    function, chip = request.param
    with quantemu.soc(chip):
        yield function


def inputs(rng, rows=5):
    weight = npu.npu_format_cast(integers(rng, (128, 64), limit=8), NZ)
    return gaussian(rng, (rows, 128), torch.bfloat16), weight, scales(rng, 64)


def results(value):
    return value if isinstance(value, tuple) else (value,)


def layouts(value):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in results(value)]


def assert_same_results(got, wanted):
    for pair in zip(results(got), results(wanted), strict=True):
        assert_same(*pair)


def test_meta_tensors_get_the_real_shapes(rng, layer):
    real = inputs(rng)
    shaped = layer(npu, *(tensor.to("meta") for tensor in real))
    assert layouts(shaped) == layouts(layer(npu, *real))
    assert all(tensor.is_meta for tensor in results(shaped))


@pytest.mark.slow
def test_fake_tensors_get_the_real_shapes(rng, layer):
    real = inputs(rng)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = [mode.from_tensor(tensor) for tensor in real]
        inside = layer(npu, *fakes)
    assert layouts(inside) == layouts(layer(npu, *fakes)) == layouts(layer(npu, *real))
    assert all(isinstance(t, torch._subclasses.FakeTensor) and t.device.type == "cpu" for t in results(inside))


def test_a_meta_call_without_a_shape_is_refused():
    with quantemu.soc(A5), refused("axis must be"):
        npu.npu_dynamic_mx_quant(torch.ones(4, 64, device="meta"), axis=2)


@pytest.mark.slow
@pytest.mark.parametrize("through_torch_ops", [False, True])
def test_one_compiled_graph_serves_any_number_of_rows(rng, layer, through_torch_ops):
    torch.compiler.reset()
    with npu.installed(force=True):
        ops = torch.ops.npu if through_torch_ops else npu
        compiled = torch.compile(
            lambda x, *rest: layer(ops, x.npu().to(x.dtype).cpu(), *rest), fullgraph=True, backend="aot_eager"
        )
        for rows in (5, 7, 9, 33):
            arguments = inputs(rng, rows)
            with torch.compiler.set_stance("default" if rows < 9 else "fail_on_recompile"):
                assert_same_results(compiled(*arguments), layer(npu, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["jit", "make_fx", "export"])
def test_a_traced_graph_computes_on_new_inputs(rng, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Layer(torch.nn.Module):
        def forward(self, x, weight, scale):
            return w8a8(npu, x, weight, scale)

    with quantemu.soc(A2):
        example, arguments = inputs(rng), inputs(rng)
        traced = {
            "jit": lambda: torch.jit.trace(Layer(), example),
            "make_fx": lambda: make_fx(Layer())(*example),
            "export": lambda: torch.export.export(Layer(), example).module(),
        }[tracer]()
        assert_same(traced(*arguments), Layer()(*arguments))
