"""Run the up-projection of distilgpt2's first MLP as two Ascend chips would, on activations from real text.

    python examples/distilgpt2_mlp.py [MODEL] [--text FILE]

It needs the `study` extra, for PyTorch and Transformers.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import GPT2LMHeadModel

import quantemu
from quantemu.study import StudyError
from quantemu.study.models import StoredModel, locate
from quantemu.study.texts import cut_windows, load_text

Floats = NDArray[np.float32]
Result = TypeVar("Result")

# Isaac Newton, Opticks, 1730.
TEXT = """My Design in this Book is not to explain the Properties of Light by Hypotheses, but to propose and prove \
them by Reason and Experiments: In order to which I shall premise the following Definitions and Axioms. By the Rays \
of Light I understand its least Parts, and those as well Successive in the same Lines, as Contemporary in several \
Lines. For it is manifest that Light consists of Parts, both Successive and Contemporary; because in the same place \
you may stop that which comes one moment, and let pass that which comes presently after; and in the same time you may \
stop it in any one place, and let it pass in any other."""


def first_mlp(name: str, text: str) -> tuple[Floats, Floats, Floats]:
    """Return the up-projection's input (m, k), weight (k, n) and bias (n)."""
    stored = StoredModel(locate(name))
    if stored.config.model_type != "gpt2":
        raise StudyError(f"model must be a GPT-2, but {name} is a {stored.config.model_type}")
    length = stored.config.n_positions
    tokens = cut_windows(stored, text, window=length, max_tokens=length).tokens[0].tolist()
    model = GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    layer: Any = model.get_submodule("transformer.h.0.mlp.c_fc")
    inputs = []
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    model.transformer(torch.tensor([tokens]))
    return inputs[0].numpy(), layer.weight.numpy(), layer.bias.numpy()


def w8a8(x: Floats, weight: Floats, bias: Floats) -> tuple[Floats, float]:
    """aclnnQuantMatmulV5 on Atlas A2, with a scale for each token and each output channel."""
    with quantemu.soc("Ascend910B"):
        weight_scale = np.abs(weight).max(axis=0) / 127
        weight_codes = quantemu.quantize(weight, weight_scale, dtype="int8")
        codes, scale = quantemu.dynamic_quant(x.astype(ml_dtypes.bfloat16), "int8")
        y, seconds = timed(
            lambda: quantemu.quant_matmul(
                codes, weight_codes, weight_scale, x1_scale=scale, bias=bias, out_dtype="bfloat16"
            )
        )
    return y.astype(np.float32), seconds


def mxfp8_gelu(x: Floats, weight: Floats, bias: Floats) -> tuple[Floats, float]:
    """aclnnGroupedMatmulActivationQuantWeightNz on Ascend 950, with one expert that owns every row."""
    # The operator has no bias, so it becomes one more row of the weight, against a column of ones.
    x = np.hstack([x, np.ones((len(x), 1), np.float32)])
    weight = np.vstack([weight, bias])
    with quantemu.soc("Ascend950"):
        weight_codes, weight_scale = quantemu.dynamic_mx_quant(weight[None], "float8_e4m3fn", axis=1)
        weight_nz = quantemu.to_nz(weight_codes)
        codes, scale = quantemu.dynamic_mx_quant(x.astype(ml_dtypes.bfloat16), "float8_e4m3fn")
        (y, y_scale), seconds = timed(
            lambda: quantemu.grouped_matmul_activation_quant(codes, weight_nz, scale, weight_scale, [len(x)])
        )
    return quantemu.mx_dequant(y, y_scale), seconds


def timed(call: Callable[[], Result]) -> tuple[Result, float]:
    """Return a call's result and the best of three times."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return result, min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a GPT-2's hub name or folder")
    parser.add_argument("--text", type=Path, help="a text file; the default is a passage of Newton's Opticks")
    arguments = parser.parse_args()
    try:
        x, weight, bias = first_mlp(arguments.model, load_text(arguments.text) if arguments.text else TEXT)
    except StudyError as refusal:
        parser.error(str(refusal))

    exact = x @ weight + bias
    activated = torch.nn.functional.gelu(torch.from_numpy(exact), approximate="tanh").numpy()
    print(f"{arguments.model}, first MLP: m = {len(x)}, k = {weight.shape[0]}, n = {weight.shape[1]}")
    print(f"{'':30}{'error':>8}{'SQNR':>10}{'time':>11}")
    for title, run, expected in (
        ("W8A8 on Ascend910B", w8a8, exact),
        ("MXFP8 + GELU on Ascend950", mxfp8_gelu, activated),
    ):
        y, seconds = run(x, weight, bias)
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        print(f"{title:30}{error:8.2%}{-20 * np.log10(error):7.1f} dB{1000 * seconds:8.1f} ms")
    print("The error is the norm of the difference from float32, over the norm of the float32 result.")


if __name__ == "__main__":
    main()
