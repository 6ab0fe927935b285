import copy
import gc
import io
import pickle

import pytest
from support.stand_in import A2, A5, NZ, assert_same, exact_sums, integers, nibbles, npu, refused, torch

import quantemu

SIDE = 48


@pytest.fixture(autouse=True)
def _on_a2():
    with quantemu.soc(A2):
        yield


@pytest.fixture
def values(rng):
    return integers(rng, (SIDE, SIDE))


def multiply(weight):
    x1 = (torch.arange(3 * weight.shape[-2]).reshape(3, -1) * 37).to(torch.int8)
    arguments = x1, weight, torch.ones(1)
    assert_same(npu.npu_quant_matmul(*arguments, output_dtype=torch.int32), exact_sums(x1, weight))
    return npu.quant_matmul_call(*arguments, output_dtype=torch.int32).operator


def assigned(tensor):
    parameter = torch.nn.Parameter(torch.zeros(1, dtype=tensor.dtype), requires_grad=False)
    parameter.data = tensor
    return parameter


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_a_moved_module(tensor):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(tensor, requires_grad=False)
    return module.to("cpu", torch.bfloat16).state_dict()["weight"]


KEEP_THE_TAG = {
    "itself": lambda w: w,
    "t": lambda w: w.t(),
    "transpose": lambda w: w.transpose(-1, -2),
    "t twice": lambda w: w.t().t(),
    "t_": lambda w: w.t_(),
    "data": lambda w: w.data,
    "data =": assigned,
    "data = t": lambda w: assigned(w.t()),
    "Parameter": lambda w: torch.nn.Parameter(w, requires_grad=False),
    "contiguous": lambda w: w.contiguous(),
    "detach": lambda w: w.detach(),
    "to": lambda w: w.to("cpu", torch.int8),
    "module": in_a_moved_module,
    "unsqueeze": lambda w: w.unsqueeze(0),
    "relabelled": lambda w: w.view(torch.uint8).view(torch.int8),
    "add_": lambda w: w.add_(1),
    "copy_": lambda w: w.copy_(torch.ones(SIDE)),
    "written through a slice": lambda w: (w[3:9].zero_(), w)[1],
    "written through NumPy": lambda w: (w.numpy().fill(5), w)[1],
    "shared memory": lambda w: w.share_memory_(),
}
DROP_THE_TAG = {
    "clone": lambda w: w.clone(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": saved_and_loaded,
    "t contiguous": lambda w: w.t().contiguous(),
    "other dtype": lambda w: w.int().char(),
    "arithmetic": lambda w: w + 1,
    "copied slice": lambda w: w[:, 16:].clone(),
}


@pytest.mark.parametrize("name", KEEP_THE_TAG | DROP_THE_TAG)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_values_are_right_whatever_torch_does(values, name, mode):
    action = (KEEP_THE_TAG | DROP_THE_TAG)[name]
    with mode():
        weight = npu.npu_format_cast(values, NZ)
        multiply(weight)  # anything cached here would be stale below
        weight = action(weight)
        assert torch.equal(weight, action(values.clone()))
        assert npu.get_npu_format(weight) == (NZ if name in KEEP_THE_TAG else 2)
        assert multiply(weight) == ("aclnnQuantMatmulWeightNz" if name in KEEP_THE_TAG else "aclnnQuantMatmulV5")


def test_the_tag_outlives_every_python_object_but_an_alias(values):
    alias = npu.npu_format_cast(values, NZ).t().data
    gc.collect()
    assert npu.get_npu_format(alias) == NZ


def test_reused_memory_has_no_tag(values):
    for _ in range(100):
        npu.npu_format_cast(values, NZ)
        assert npu.get_npu_format(values.clone()) == 2


def test_a_cast_copies_only_to_change_the_format(values):
    before = values.clone()
    weight = npu.npu_format_cast(values, NZ)
    assert npu.npu_format_cast(values, 2) is values
    assert npu.npu_format_cast(weight, NZ) is weight
    back = npu.npu_format_cast(weight, 2)
    weight.zero_()
    for untouched in (values, back):
        assert_same(untouched, before)
        assert npu.get_npu_format(untouched) == 2


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w[:32],
        lambda w: w[16:],
        lambda w: w[:, :32],
        lambda w: w.reshape(SIDE * 2, -1),
        lambda w: w.reshape(2, SIDE // 2, SIDE),
        lambda w: w.expand(2, SIDE, SIDE),
        lambda w: w.resize_(SIDE + 16, SIDE).fill_(1),
    ],
)
def test_a_view_that_the_chip_would_misread_is_refused(values, view):
    weight = view(npu.npu_format_cast(values, NZ))
    with refused("x2 must be a whole FRACTAL_NZ tensor or its transpose"):
        multiply(weight)
    assert multiply(npu.npu_format_cast(weight, NZ)) == "aclnnQuantMatmulWeightNz"


@pytest.mark.parametrize("chip", [A2, A5])
@pytest.mark.parametrize("shape", [(2, 33, 17), (3, 5), (100, 64)])
def test_padded_and_batched_weights(rng, chip, shape):
    with quantemu.soc(chip):
        weight = npu.npu_format_cast(integers(rng, shape), NZ)
        assert multiply(weight) == multiply(weight.transpose(-1, -2)) == "aclnnQuantMatmulWeightNz"


def test_int8_bytes_viewed_as_packed_int4_stay_usable(rng):
    x1, x2 = nibbles(integers(rng, (4, 64), limit=8)), nibbles(integers(rng, (64, 128), limit=8))
    weight = npu.npu_format_cast(x2.view(torch.int8), NZ).view(torch.int32)
    got, wanted = (npu.npu_quant_matmul(x1, w, torch.ones(1), output_dtype=torch.float16) for w in (weight, x2))
    assert_same(got, wanted)


def test_blocks_of_another_width_than_the_chip_reads_are_refused():
    packed = npu.npu_format_cast(torch.zeros(64, 16, dtype=torch.int32), NZ)
    with refused("blocks 8 elements wide, got 16.*customize_dtype=torch.int32"):
        npu.npu_quant_matmul(torch.zeros(4, 8, dtype=torch.int32), packed, torch.ones(1), output_dtype=torch.float16)
    fp4 = npu.npu_format_cast(torch.zeros(64, 64, dtype=torch.uint8), NZ).t()
    with quantemu.soc(A5), refused("blocks 32 elements wide, got 64.*input_dtype"):
        npu.npu_quant_matmul(torch.zeros(4, 128, dtype=torch.float8_e4m3fn), fp4, torch.ones(1), x2_dtype=296)


def test_only_the_weight_may_be_nz(values):
    with refused("x1.*FRACTAL_NZ"):
        npu.npu_quant_matmul(npu.npu_format_cast(values, NZ), values, torch.ones(1))


def test_gradients_pass_through_a_cast():
    weight = torch.ones(4, 4, requires_grad=True)
    cast = npu.npu_format_cast(weight, NZ)
    (cast * 3).sum().backward()
    assert npu.get_npu_format(cast) == NZ
    assert torch.equal(weight.grad, torch.full((4, 4), 3.0))


def test_torchs_own_fp4_dtype_can_be_cast(values):
    weight = npu.npu_format_cast(values.view(torch.float4_e2m1fn_x2).t(), NZ)
    assert (weight.dtype, npu.get_npu_format(weight)) == (torch.float4_e2m1fn_x2, NZ)
    assert_same(weight.view(torch.int8), values.t())


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ((torch.zeros(4), NZ), "rank 2 to 6", 161002),
        ((torch.zeros(4, 4).double(), NZ), "float64", 161002),
        ((torch.zeros(4, 4), 3), "acl_format must be 2 .* got 3", 361001),
        ((torch.zeros(4, 4), "NZ"), "acl_format must be an integer", 161002),
        ((torch.zeros(4, 4).byte(), NZ, torch.float8_e4m3fn, 296), "aclnnNpuFormatCast", 161002),
    ],
)
def test_cast_refusals(arguments, message, status):
    with refused(message, status):
        npu.npu_format_cast(*arguments)


def test_packed_fp4_reports_the_width_of_its_bytes():
    with quantemu.soc("Ascend950"):
        weight = npu.npu_format_cast(torch.zeros(16, 64).byte(), NZ, torch.float8_e4m3fn, npu.float4_e2m1fn_x2)
    assert npu.get_npu_format(weight) == npu.Format.FRACTAL_NZ_C0_16 == 50


def test_plain_formats_follow_the_rank_until_a_cast():
    assert [npu.get_npu_format(torch.zeros((2,) * rank)) for rank in range(7)] == [2, 2, 2, 2, 0, 30, 2]
    image = torch.rand(2, 3, 4, 5)
    cast = npu.npu_format_cast(image, npu.Format.NHWC)
    assert (npu.get_npu_format(image), npu.get_npu_format(cast)) == (npu.Format.NCHW, npu.Format.NHWC)
    assert_same(npu.npu_dynamic_quant(npu.npu_format_cast(image.half(), 1))[0], npu.npu_dynamic_quant(image.half())[0])


def test_a_cast_in_place(rng):
    values = integers(rng, (32, 32))
    weight = values.clone()
    assert npu.npu_format_cast_(weight, NZ) is weight
    assert_same(weight, values)
    npu.npu_format_cast_(weight, values // 2)
    assert npu.get_npu_format(weight) == NZ
    assert_same(weight, values // 2)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2])
def test_a_cast_follows_any_strides(rng, dtype):
    values = integers(rng, (2, 3, 40, 70))
    for view in (
        values,
        values.mT,
        values[:, ::2, 1:, ::3],
        values[:, :1].expand(2, 3, 40, 70),
        values.permute(3, 1, 0, 2),
    ):
        cast = npu.npu_format_cast(view.view(dtype), NZ)
        assert (cast.dtype, cast.is_contiguous(), npu.get_npu_format(cast)) == (dtype, True, NZ)
        assert torch.equal(cast.view(torch.int8), view)
