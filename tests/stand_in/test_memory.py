"""Tensors cross to NumPy and to the operators without copies, and come to no harm."""

import ml_dtypes
import numpy as np
import pytest
from support.stand_in import A2, NZ, assert_same, exact_sums, gaussian, integers, npu, refused, scales, torch

import quantemu

DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int8", "uint64", "bool"]


@pytest.fixture(autouse=True)
def _on_a2():
    with quantemu.soc(A2):
        yield


@pytest.mark.parametrize("name", DTYPES)
def test_the_bridge_shares_memory_and_keeps_strides(name):
    tensor = torch.arange(1, 41).reshape(5, 8).to(getattr(torch, name))[1:, ::2].t()
    array = npu.as_array(tensor)
    back = npu.as_tensor(array)
    assert array.dtype.name == name
    assert array.astype(np.float32).tolist() == tensor.float().tolist()
    assert array.ctypes.data == back.data_ptr() == tensor.data_ptr()
    assert (back.dtype, back.stride()) == (tensor.dtype, tensor.stride())


def test_the_bridge_copies_what_torch_cannot_share():
    array = np.arange(6, dtype=np.float32)
    assert npu.as_tensor(array[::-1]).tolist() == [5, 4, 3, 2, 1, 0]
    npu.as_tensor(np.broadcast_to(array, (2, 6))).zero_()
    assert array.sum() == 15


def test_the_bridge_names_a_dtype_that_cannot_cross():
    with pytest.raises(TypeError, match="int4"):
        npu.as_tensor(np.zeros(2, ml_dtypes.int4))
    with pytest.raises(TypeError, match="float4_e2m1fn_x2"):
        npu.as_array(torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))


def test_descriptors_point_at_the_tensors(rng):
    x1, scale = integers(rng, (9, 64))[1:, ::2], scales(rng, 16, torch.bfloat16)
    x2 = npu.npu_format_cast(integers(rng, (16, 32)), NZ).t()
    arguments = npu.quant_matmul_call(x1, x2, scale, output_dtype=torch.bfloat16).arguments
    for name, tensor in {"x1": x1, "x2": x2, "x2Scale": scale}.items():
        assert arguments[name].array(name).ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("acl_format", [2, NZ])
def test_a_call_copies_no_weight(acl_format, monkeypatch):
    x1, weight = torch.ones(1, 2048).char(), npu.npu_format_cast(torch.ones(2048, 2048).char(), acl_format)
    seen = []
    matmul = quantemu._kernels.matmul
    monkeypatch.setattr(quantemu._kernels, "matmul", lambda job, *rest: seen.append(job) or matmul(job, *rest))
    y = npu.npu_quant_matmul(x1, weight, torch.ones(1), output_dtype=torch.int32)
    (job,) = seen
    assert [a.ctypes.data for a in (job.a.data, job.b.data, job.out)] == [t.data_ptr() for t in (x1, weight, y)]
    assert y.unique().tolist() == [2048]


def test_inputs_stay_resizable_and_a_freed_one_is_refused(rng):
    x1, x2 = integers(rng, (4, 32)), integers(rng, (32, 8))
    assert_same(npu.npu_quant_matmul(x1, x2, torch.ones(1), output_dtype=torch.int32), exact_sums(x1, x2))
    x2.untyped_storage().resize_(0)
    with refused("x2.*buffer has 0"):
        npu.npu_quant_matmul(x1, x2, torch.ones(1), output_dtype=torch.int32)


def test_lazy_negation_gradients_and_the_default_device_change_nothing(rng):
    x = gaussian(rng, (4, 32), torch.float16)
    wanted, _ = npu.npu_dynamic_quant(x)
    assert_same(npu.npu_dynamic_quant(torch._neg_view(-x))[0], wanted)
    assert_same(npu.npu_dynamic_quant(torch.nn.Parameter(x) * 1)[0], wanted)
    with torch.device("meta"):
        y, _ = npu.npu_dynamic_quant(x)
    assert_same(y, wanted)
