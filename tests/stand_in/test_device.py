import io
import threading
import unittest

import numpy as np
import pytest
from support.stand_in import A2, A5, NZ, npu, torch

import quantemu

MOVES = {
    "npu": lambda x: x.npu(),
    "npu(0)": lambda x: x.npu(0, non_blocking=True),
    "to name": lambda x: x.to("npu"),
    "to device": lambda x: x.to(torch.device("npu:0"), x.dtype),
    "to tensor": lambda x: x.to(torch.ones(1, dtype=x.dtype, device="npu")),
    "to keyword": lambda x: x.to(device="npu:0"),
}


@pytest.fixture(autouse=True)
def _installed():
    with npu.installed(force=True), quantemu.soc(A2):
        yield


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_move_copies_unless_the_tensor_is_there_already(move):
    reference = torch.ones(32, 32, dtype=torch.float16)
    moved = move(reference).add_(1)
    assert (reference.unique().tolist(), moved.unique().tolist()) == ([1], [2])
    assert (reference.is_npu, moved.is_npu) == (False, True)
    for there in (moved, moved.t(), npu.npu_format_cast(reference, NZ), npu.npu_dynamic_quant(reference)[0]):
        assert move(there) is there


@pytest.mark.parametrize("move", [lambda x: x.cpu(), lambda x: x.to("cpu"), lambda x: x.to(torch.ones(1).char())])
def test_a_move_back_copies_and_drops_the_format(move):
    weight = npu.npu_format_cast(torch.ones(32, 32).char(), NZ)
    back = move(weight)
    assert (back.is_npu, npu.get_npu_format(back)) == (False, 2)
    assert back.data_ptr() != weight.data_ptr()
    assert move(back) is back
    assert weight.to(weight.device) is weight
    assert weight.to(torch.float16).is_npu


def test_a_move_is_the_same_under_a_default_device():
    weight = npu.npu_format_cast(torch.ones(32, 32).char(), NZ)
    with torch.device("npu"):
        assert weight.npu() is weight
        assert not weight.cpu().is_npu


def test_loading_onto_the_device():
    torch.save(torch.ones(2), saved := io.BytesIO())
    for location in ("npu", torch.device("npu:0"), "cpu"):
        loaded = torch.load(io.BytesIO(saved.getvalue()), map_location=location)
        assert (loaded.is_npu, loaded.tolist()) == (location != "cpu", [1, 1])


def test_factories_take_the_device_in_any_thread():
    if torch.device("npu").type != "npu":
        pytest.skip("PyTorch's backend is not ours here")
    made = []

    def make():
        made.extend([torch.ones(2, device="npu"), torch.tensor([1, 1], device="npu"), torch.arange(2, device="npu:0")])
        with torch.device("npu"):
            made.append(torch.full((2,), 1))

    thread = threading.Thread(target=make)
    thread.start()
    thread.join()
    assert [(t.is_npu, t.tolist()) for t in made] == [(True, [1, 1]), (True, [1, 1]), (True, [0, 1]), (True, [1, 1])]


def test_training_works_during_and_after():
    def train(layer):
        before = layer.weight.detach().clone()
        layer(torch.ones(1, 2)).sum().backward()
        torch.optim.Adam(layer.parameters()).step()
        assert not torch.equal(layer.weight, before)

    layer = torch.nn.Linear(2, 2)
    assert layer.npu() is layer
    assert layer.weight.is_npu
    train(layer)
    leaf = torch.ones(2, requires_grad=True)
    (leaf.npu() * 3).sum().backward()
    assert leaf.grad.tolist() == [3, 3]

    npu.uninstall()
    train(torch.nn.Linear(2, 2))
    assert not {"to", "cpu", "npu", "is_npu"} & set(vars(torch.Tensor))
    with pytest.raises(RuntimeError):
        torch.ones(1).to("npu")


def test_streams_and_events_are_always_done():
    import torch_npu.npu

    assert torch_npu.npu is torch.npu
    with torch.npu.stream(torch.npu.Stream()):
        event = torch.npu.current_stream().record_event()
    with torch.npu.Stream() as stream:
        stream.wait_event(event)
        torch.ones(1).npu().record_stream(stream)
    assert isinstance(event, torch.npu.Event | None)
    assert event.query()
    with quantemu.soc(A5):
        assert torch.npu.get_device_name(0).startswith(A5)


def test_a_mocked_torch_npu_module_is_hidden_for_a_while(monkeypatch):
    npu.uninstall()
    monkeypatch.setattr(torch, "npu", mock := object(), raising=False)
    with npu.installed(force=True):
        assert torch.npu is npu.npu
    assert torch.npu is mock


def test_the_vendors_test_helpers_skip_pass_and_fail():
    from torch_npu.testing.common_utils import SupportedDevices, create_common_tensor
    from torch_npu.testing.testcase import TestCase

    with pytest.raises(unittest.SkipTest, match=A5):
        SupportedDevices([A5])(pytest.fail)()
    case = TestCase()
    expected, got = create_common_tensor([np.float16, NZ, (50, 40)], 1, 2)
    case.assertEqual((expected, 1), (got, 1))  # noqa: PT009
    got[0, :2] = 9  # one in a thousand may be wrong
    case.assertRtolEqual(expected.numpy(), got.numpy())
    for wrong in (got.index_fill(0, torch.tensor(1), 9), got.float(), got[1:], got * float("nan"), got * float("inf")):
        with pytest.raises(AssertionError):
            case.assertRtolEqual(expected, wrong)
    with pytest.raises(AssertionError):
        case.assertEqual(expected, got)  # noqa: PT009
