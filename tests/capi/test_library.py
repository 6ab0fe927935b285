"""The C library, loaded into this process: it answers as `quantemu.aclnn` does, and notices bad pointers."""

import ctypes
import weakref
from ctypes import byref, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.c_library import TO_DEVICE, TO_HOST, Library, ints
from support.fuzz_seeds import legal_calls
from support.operator_calls import INVALID, NULLPTR, assert_refused

import quantemu
from quantemu import aclnn
from quantemu.capi.memory import device_bytes
from quantemu.cases import CaseTensor
from quantemu.formats import BF16, E2M1, E4M3, FP16, FP32, HIF8, INT8, INT32, Format
from quantemu.ops.operator import Kind
from quantemu.ops.registry import OPERATORS

F32 = np.float32
DONE, BAD_PARAMETER, INNER = (0, None), 100000, 561000
NZ = Format.ACL_FORMAT_FRACTAL_NZ


@pytest.fixture(scope="module")
def c(home):
    return Library(home)


@pytest.fixture(autouse=True)
def on_950():
    with quantemu.soc("Ascend950"):
        yield


def call_both(c, operator, arguments):
    """Return the outcome and the bytes of every tensor afterwards, from C and from Python."""
    buffers = []

    def tensors(tensor):
        data = np.pad(tensor.data, (0, -len(tensor.data) % 32 + 32))
        buffers.append((address := c.upload(tensor.data), data))
        layout = tensor.strides, tensor.offset, tensor.format, tensor.storage_shape
        return (
            c.tensor(address, tensor.dtype, tensor.shape, *layout),
            aclnn.aclCreateTensor(tensor.shape, tensor.dtype, *layout, data),
        )

    def converted(parameter):
        value = arguments.get(parameter.name)
        if isinstance(value, CaseTensor):
            return tensors(value)
        if value is not None and parameter.kind in (Kind.INPUT_LIST, Kind.OUTPUT_LIST):
            handles, members = zip(*map(tensors, value), strict=True)
            return c.aclCreateTensorList(*ints(handles)), members
        if value is not None and parameter.kind is Kind.INTS:
            return c.aclCreateIntArray(*ints(value)), value
        return value.encode() if isinstance(value, str) else value, value

    for_c, for_python = zip(*map(converted, operator.parameters), strict=True)
    size, executor, status = getattr(aclnn, f"{operator.name}GetWorkspaceSize")(*for_python)
    status = status or getattr(aclnn, operator.name)(bytearray(size), size, executor)
    expected = (status, aclnn.aclGetRecentErrMsg()), [data.tobytes() for _, data in buffers]
    outcome = c.call(operator.name, *for_c)
    return (outcome, [c.download(address, len(data)).tobytes() for address, data in buffers]), expected


@pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")
@pytest.mark.parametrize("name", OPERATORS)
def test_bits_statuses_and_messages_are_those_of_python(c, name):
    operator = OPERATORS[name]
    for soc, arguments in legal_calls(operator)[::3]:
        with quantemu.soc(soc):
            got, expected = call_both(c, operator, arguments)
            assert got == expected
            assert got[0] == DONE
    first = next(iter(operator.inputs))
    given = arguments[first]
    wrong = [replace(t, dtype=quantemu.DType.ACL_BOOL) for t in (given if isinstance(given, list) else [given])]
    for spoiled in (None, wrong if isinstance(given, list) else wrong[0]):
        with quantemu.soc(soc):
            got, expected = call_both(c, operator, arguments | {first: spoiled})
        assert got == expected
        assert got[0][0] != 0


def swiglu(c, address, width=16):
    """Return the arguments of a call that reads `width` floats at `address`, and its output's address."""
    out = c.malloc(2 * width)
    return ("aclnnSwiGlu", c.tensor(address, FP32, (1, width)), -1, c.tensor(out, FP32, (1, width // 2))), out


@pytest.mark.parametrize(("size", "padded"), [(1, 64), (32, 64), (33, 96)])
def test_a_tensor_may_use_the_padding_and_no_more(c, size, padded):
    address = c.malloc(size)
    assert c.call(*swiglu(c, address, padded // 4)[0]) == DONE
    outcome = c.call(*swiglu(c, address, padded // 4 + 2)[0])
    assert_refused(outcome, INVALID, "x (ACL_FLOAT", f"0 to {padded + 8}", f"has {padded}")
    assert_refused(c.call(*swiglu(c, address + 4, padded // 4)[0]), INVALID, f"has {padded - 4}")


def test_freed_host_and_null_pointers_are_errors(c):
    address, host = c.malloc(64), np.ones(16, F32)
    _, planned_before = c.plan(*swiglu(c, address)[0])
    memory = weakref.ref(device_bytes(address, "x").base)
    assert c.aclrtFree(address) == 0
    assert memory() is None, "a tensor must not keep freed memory"
    c.malloc(64)
    assert_refused(c.outcome(c.aclnnSwiGlu(*planned_before)), INVALID, "x must", "freed")
    assert_refused(c.call(*swiglu(c, address)[0]), INVALID, "x must", "freed")
    assert_refused(c.call(*swiglu(c, host.ctypes.data)[0]), INVALID, "x must", "host pointer")
    assert_refused(c.call(*swiglu(c, None)[0]), NULLPTR, "x has no data")
    for pointer, words in (address, "freed"), (host.ctypes.data, "host"), (c.malloc(64) + 8, "start"):
        assert_refused(c.outcome(c.aclrtFree(pointer)), BAD_PARAMETER, "aclrtFree: devPtr", words)


def test_bad_copies_and_sizes_are_errors(c):
    device, host = c.upload(np.arange(8, dtype=np.uint8)), np.full(128, 7, np.uint8)
    c.aclrtMallocHost(byref(pinned := c_void_p()), 64)
    for arguments, words in [
        ((device, 128, host.ctypes.data, 128, TO_DEVICE), "128 bytes, but the allocation has 64 from dst"),
        ((host.ctypes.data, 128, device, 65, TO_HOST), "has 64 from src"),
        ((device, 4, host.ctypes.data, 8, TO_DEVICE), "destMax = 4"),
        ((device, 8, host.ctypes.data, 8, TO_HOST), "dst must be host memory"),
        ((host.ctypes.data, 8, host.ctypes.data, 8, TO_DEVICE), "dst must point into"),
        ((host.ctypes.data, 8, c.tensor(device, INT8, (8,)), 8, 0), "src must be host memory, got a handle"),
        ((host.ctypes.data, 2**64 - 1, host.ctypes.data, 2**64 - 1, 0), "count must be a size"),
        ((pinned.value + 8, 64, device, 64, TO_HOST), "has 56 from dst"),
        ((device, 8, None, 8, TO_DEVICE), "src is required"),
        ((device, 8, host.ctypes.data, 8, 9), "kind must be"),
        ((device, 2**64 - 1, host.ctypes.data, 2**64 - 1, TO_DEVICE), "has 64"),
    ]:
        assert_refused(c.outcome(c.aclrtMemcpy(*arguments)), BAD_PARAMETER, words)
    assert c.aclrtMemset(device + 2, 6, 0x1FF, 2) == 0
    assert c.download(device, 8).tolist() == [0, 1, 255, 255, 4, 5, 6, 7]
    assert (host == 7).all()
    statuses = [c.outcome(c.aclrtMalloc(byref(c_void_p()), size, 0))[0] for size in (0, 2**55, 2**64 - 1)]
    assert statuses == [BAD_PARAMETER, 207001, 207001]


def test_device_memory_is_not_read_as_the_hosts(c):
    device = c.malloc(64)
    assert not c.aclCreateIntArray(device, 2)
    assert_refused(c.outcome(c.aclrtGetDeviceCount(device)), BAD_PARAMETER, "count must be host memory")
    status = c.aclnnTransQuantParam(device, 4, None, 0, byref(c_void_p()), byref(c_uint64()))
    assert_refused(c.outcome(status), INVALID, "scaleArray must be host memory", "aclrtMalloc")


def test_stale_handles_and_null_results_are_errors(c):
    (name, x, dim, out), _ = swiglu(c, c.malloc(64))
    assert_refused(c.outcome(c.aclnnSwiGluGetWorkspaceSize(x, dim, out, None, None)), NULLPTR, "workspaceSize")
    _, second = c.plan(name, x, dim, out)
    assert_refused(c.outcome(c.aclnnSwiGlu(*second[:3], 1234)), INVALID, "stream must be a live")
    assert c.aclnnSwiGlu(*second) == 0
    assert_refused(c.outcome(c.aclnnSwiGlu(*second)), INNER, "executor has been freed")
    assert c.aclDestroyTensorList(c.aclCreateTensorList(*ints([x]))) == 0
    assert_refused(c.call(name, x, dim, out), INVALID, "x must be a live aclTensor")
    assert_refused(c.outcome(c.aclDestroyTensor(x)), INVALID, "tensor must be a live")
    assert c.aclDestroyTensor(None) == 0
    assert c.outcome(c.aclDestroyIntArray(c.aclCreateIntArray(None, 1))) == DONE
    assert_refused(c.call(name, c.tensor(None, 99, (2,)), dim, out), INVALID, "x is malformed", "got 99")


def test_a_repeatable_executor_follows_a_new_address(c, rng):
    first, second = rng.normal(size=(2, 1, 16)).astype(F32)
    call, out = swiglu(c, old := c.upload(first))
    _, run = c.plan(*call)
    assert c.aclSetAclOpExecutorRepeatable(run[2]) == c.aclnnSwiGlu(*run) == 0
    assert c.aclSetInputTensorAddr(run[2], 0, call[1], c.upload(second)) == c.aclrtFree(old) == 0
    assert c.aclnnSwiGlu(*run) == 0
    assert c.download(out, 8, F32).tobytes() == quantemu.swiglu(second).tobytes()
    assert c.aclDestroyAclOpExecutor(run[2]) == 0
    assert c.outcome(c.aclnnSwiGlu(*run))[0] == INNER


def test_a_tensor_is_described_anew_and_queried(c):
    x = c.tensor(c.upload(np.arange(6, dtype=np.int8)), INT8, (2, 3))
    assert c.aclInitTensor(x, *ints((3, 2)), INT8, ints((1, 3))[0], 0, 2, *ints((6,)), None) == 0
    values, length, dtype = ctypes.POINTER(c_int64)(), c_uint64(), c_int32()
    for get, expected in (c.aclGetViewShape, [3, 2]), (c.aclGetViewStrides, [1, 3]), (c.aclGetStorageShape, [6]):
        assert (get(x, byref(values), byref(length)), values[: length.value]) == (0, expected)
    assert (c.aclGetDataType(x, byref(dtype)), dtype.value) == (0, INT8)
    assert c.call("aclnnCast", x, INT32, c.tensor(out := c.malloc(24), INT32, (3, 2))) == DONE
    assert c.download(out, 6, np.int32).tolist() == [0, 3, 1, 4, 2, 5]


def test_the_calls_with_one_phase(c):
    size, words, scales = c_uint64(), ctypes.POINTER(c_uint64)(), F32([0.1, -2, 3])
    assert c.aclnnTransQuantParam(scales.ctypes.data, 3, scales.ctypes.data, 2, byref(words), byref(size)) == 0
    assert words[: size.value] == aclnn.aclnnTransQuantParam(scales, scales[:2])[0].tolist()
    assert c.outcome(c.aclnnTransQuantParam(scales.ctypes.data, 3, None, 2, byref(words), byref(size)))[0] == INVALID
    assert c.aclnnCalculateMatmulWeightSizeV2(c.aclCreateIntArray(*ints((17, 33))), INT8, byref(size)) == 0
    assert size.value == 32 * 64
    source, label = c.tensor(None, INT8, (17, 33)), c_int32()
    assert c.aclnnNpuFormatCastCalculateSizeAndFormat(source, NZ, INT8, byref(words), byref(size), byref(label)) == 0
    assert (words[: size.value], label.value) == ([2, 2, 16, 32], NZ)


def test_permute(c):
    x = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    source, out = c.tensor(c.upload(x), FP16, x.shape), c.tensor(address := c.malloc(48), FP16, (4, 2, 3))
    assert c.call("aclnnPermute", source, c.aclCreateIntArray(*ints((-1, 0, 1))), out) == DONE
    assert c.download(address, 48).tobytes() == x.transpose(2, 0, 1).tobytes()
    for dims, words in ((0, 0, 1), "dims must name each axis"), ((0, 1, 2), "out must have shape"):
        assert_refused(c.call("aclnnPermute", source, c.aclCreateIntArray(*ints(dims)), out), INVALID, words)


def test_cast(c):
    x = np.resize(F32([0.5, -6, 1.5, 3]), (16, 32))
    nz = {"format": NZ, "storage": (1, 1, 16, 32)}
    source, out = c.tensor(c.upload(x), FP32, x.shape, **nz), c.tensor(address := c.malloc(256), E2M1, x.shape, **nz)
    assert c.call("aclnnCast", source, E2M1, out) == DONE
    assert c.download(address, 256).tolist() == [0xF1, 0x53] * 128
    source = c.tensor(c.upload(x.astype(ml_dtypes.bfloat16)), BF16, (4,))
    assert c.call("aclnnCast", source, E4M3, c.tensor(address, E4M3, (4,))) == DONE
    assert c.download(address, 4).tolist() == [0x30, 0xCC, 0x3C, 0x44]
    assert_refused(c.call("aclnnCast", source, HIF8, c.tensor(address, HIF8, (4,))), 361001, "not emulated")
    assert_refused(c.call("aclnnCast", source, FP16, c.tensor(address, FP32, (4,))), INVALID, "dtype of out")


def test_float16_rounds_to_even_and_saturates(c):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(F32)
    assert [c.aclFloat16ToFloat(code) for code in range(0x7C00)] == halves.tolist()
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), F32([1e-9, 1e-40])])
    assert [*map(c.aclFloatToFloat16, values.tolist())] == values.astype(np.float16).view(np.uint16).tolist()
    assert [*map(c.aclFloatToFloat16, (65520, -1e30, np.inf, np.nan))] == [0x7BFF, 0xFBFF, 0x7BFF, 0x7BFF]
