"""The same work in other libraries. Each maker returns a `Work`, and those that could be wrong are checked."""

import timeit
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

import quantemu

from .workloads import (
    BFLOAT16,
    SIZE,
    THREADS,
    Work,
    expert_inputs,
    gaussian,
    grouped,
    integers,
    laid_out,
    layer_input,
    layer_weight,
    mx_quantize,
)


class UnfitPeerError(Exception):
    """The peer doesn't count on this CPU."""


def _integer_operands(m, of_layer):
    """Return x and the (n, k) weight: a language model's, or uniform ones."""
    return (
        (layer_input("INT8", m)[0], layer_weight("INT8")[0]) if of_layer else (integers(m, SIZE), integers(SIZE, SIZE))
    )


def _integer_work(bind, x, weight):
    """`bind` gives the call for an x. Uniform codes show whether its sums saturate, as small ones might not."""
    trial = integers(*x.shape)
    if not np.array_equal(np.asarray(bind(trial)())[-1], weight @ trial[-1].astype(np.int32)):
        raise UnfitPeerError("its sums saturate")
    return Work(bind(x), 2 * len(x) * weight.size, "int8")


def numpy_matmul(m, layout, k=SIZE, n=SIZE):
    return Work(partial(np.matmul, gaussian(m, k), laid_out(gaussian(n, k), layout)), 2 * m * k * n, "float32")


@cache
def _int_mm_is_fast():
    """Without VNNI it falls back on plain loops, which would take minutes and never be the faster peer."""
    codes = torch.from_numpy(integers(256, 256))
    calls = partial(torch._int_mm, codes, codes), partial(torch.mm, codes.float(), codes.float())
    on_codes, on_floats = (min(timeit.repeat(call, number=1, repeat=8)) for call in calls)
    return on_codes < 4 * on_floats


def torch_int_mm(m, layout, of_layer):
    if not _int_mm_is_fast():
        raise UnfitPeerError("it has no fast kernel")
    x, stored = _integer_operands(m, of_layer)
    weight = torch.from_numpy(laid_out(stored, layout))
    return _integer_work(lambda x: partial(torch._int_mm, torch.from_numpy(x), weight), x, stored)


def onnxruntime_matmul(m, weight_type, of_layer):
    """MatMulInteger on uint8 activations. Zero points of 128 give unsigned operands their signed values."""
    x, stored = _integer_operands(m, of_layer)
    weight, zero = laid_out(stored, "plain"), np.uint8(128)
    constants = {"weight": weight, "x_zero": zero}
    if weight_type == "u8":
        constants |= {"weight": weight.view(np.uint8) ^ 128, "weight_zero": zero}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulInteger", ["x", *constants], ["y"])],
        "matmul",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT32, (m, len(stored)))],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 13)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bind(x):
        inputs = {"x": x.view(np.uint8) ^ 128}
        return lambda: session.run(None, inputs)[0]

    return _integer_work(bind, x, stored)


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
