"""The same work in other libraries. Each maker returns a `Work`, and those that could be wrong are checked."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

import quantemu

from .targets import THREADS
from .workloads import BFLOAT16, SIZE, Work, expert_inputs, gaussian, grouped, integers, laid_out, mx_quantize


class InexactPeerError(Exception):
    """The peer's integer sums saturate on this CPU, so its speed doesn't count."""


def _integer_work(call, m):
    expected = integers(m, SIZE)[[0, -1]].astype(np.int32) @ integers(SIZE, SIZE).T
    if not np.array_equal(np.asarray(call())[[0, -1]], expected):
        raise InexactPeerError
    return Work(call, 2 * m * SIZE * SIZE, "int8")


def numpy_matmul(m, layout, k=SIZE, n=SIZE):
    return Work(partial(np.matmul, gaussian(m, k), laid_out(gaussian(n, k), layout)), 2 * m * k * n, "float32")


def torch_int_mm(m, layout):
    x, weight = torch.from_numpy(integers(m, SIZE)), torch.from_numpy(laid_out(integers(SIZE, SIZE), layout))
    return _integer_work(partial(torch._int_mm, x, weight), m)


def onnxruntime_matmul(m, weight_type):
    """MatMulInteger on uint8 activations. Zero points of 128 give unsigned operands their signed values."""
    x, weight, zero = integers(m, SIZE).view(np.uint8) ^ 128, laid_out(integers(SIZE, SIZE), "plain"), np.uint8(128)
    constants = {"weight": weight, "x_zero": zero}
    if weight_type == "u8":
        constants |= {"weight": weight.view(np.uint8) ^ 128, "weight_zero": zero}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["x", *constants], ["y"])],
        "matmul",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT32, x.shape)],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return _integer_work(lambda: session.run(None, {"x": x})[0], m)


def torch_grouped(counts, size, dtype):
    """Dequantize, multiply, apply GELU and quantize, expert by expert, in float32 or bfloat16."""
    (x, x_scales), (weights, weight_scales) = (
        (torch.from_numpy(codes.view(np.uint8)), torch.from_numpy(scales.view(np.uint8)))
        for codes, scales in expert_inputs(counts, size)
    )

    def dequantize(codes, scales):
        values = codes.view(torch.float8_e4m3fn).to(dtype)
        values.view(-1, 32).mul_(scales.view(torch.float8_e8m0fnu).to(dtype).view(-1, 1))
        return values

    def call():
        experts = zip(dequantize(x, x_scales).split(counts), weights, weight_scales, strict=True)
        sums = torch.cat([rows @ dequantize(weight, scales).T for rows, weight, scales in experts])
        return to_mx(torch.nn.functional.gelu(sums, approximate="tanh").bfloat16(), torch.float8_e4m3fn, 32)

    scales, codes = (tensor.float().numpy() for tensor in call())
    theirs = codes * scales.reshape(len(codes), -1).repeat(32, axis=1)
    ours = quantemu.mx_dequant(*grouped(counts, size, "NZ").call())
    assert np.linalg.norm(theirs - ours) < 0.05 * np.linalg.norm(ours), "the peer computes something else"
    return Work(call, 2 * sum(counts) * size * size, "float32")


def _bfloat16_matrix():
    return torch.from_numpy(gaussian(SIZE, SIZE).astype(BFLOAT16).view(np.int16)).view(torch.bfloat16)


def torchao_to_mx():
    call = partial(to_mx, _bfloat16_matrix(), torch.float8_e4m3fn, 32)
    theirs = [tensor.view(torch.uint8).numpy().tobytes() for tensor in reversed(call())]
    assert theirs == [array.tobytes() for array in mx_quantize().call()], "the peer computes something else"
    return Work(call, SIZE * SIZE)


def torch_copy():
    source = _bfloat16_matrix()
    return Work(partial(torch.empty_like(source).copy_, source), SIZE * SIZE)
