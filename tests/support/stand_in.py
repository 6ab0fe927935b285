"""Helpers for the tests of quantemu.torch. Importing this skips the importing module if torch is absent."""

from contextlib import contextmanager
from importlib import import_module

import pytest

torch = pytest.importorskip("torch")
npu = import_module("quantemu.torch")

A2, A5 = "Ascend910B", "Ascend950"
NZ = 29


def gaussian(rng, shape, dtype=torch.float32, spread=1.0):
    return torch.from_numpy(rng.standard_normal(shape) * spread).to(dtype)


def integers(rng, shape, dtype=torch.int8, limit=128):
    return torch.from_numpy(rng.integers(-limit, limit, shape)).to(dtype)


def scales(rng, shape, dtype=torch.float32):
    return torch.from_numpy(rng.uniform(0.001, 0.01, shape)).to(dtype)


def bytes_of(value):
    tensor = value if isinstance(value, torch.Tensor) else npu.as_tensor(value)
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # torch 2.8 can't copy FP4
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same(got, wanted):
    """Compare a tensor with a tensor or an array: dtype, shape and bits."""
    wanted = wanted if isinstance(wanted, torch.Tensor) else npu.as_tensor(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(bytes_of(got), bytes_of(wanted))


def exact_sums(x1, x2):
    return (x1.long() @ x2.long()).int()


def cut19(scale):
    return (scale.view(torch.int32) & ~0x1FFF).view(torch.float32)


def nibbles(values, carrier=torch.int32):
    """Pack the low four bits of each element along the last axis, first value lowest."""
    low_bits = values.to(torch.int32) & 15
    return (low_bits[..., 0::2] | low_bits[..., 1::2] << 4).to(torch.uint8).contiguous().view(carrier)


def fp4_bytes(array):
    return nibbles(npu.as_tensor(array.view("uint8")), torch.uint8)


@contextmanager
def refused(match, status=161002):
    with pytest.raises(npu.NpuError, match=match) as caught:
        yield caught
    assert caught.value.status == status
