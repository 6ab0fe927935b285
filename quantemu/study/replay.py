"""A layer's two operator calls, checked once and run many times.

With the few tokens of a decoding step, checking the calls would take longer than their arithmetic.
"""

import numpy as np
import torch

from quantemu import _kernels
from quantemu.chips import current_target
from quantemu.ops.quant_matmul import Arguments, plan_quant_matmul
from quantemu.ops.quant_matmul.entries import LOGICAL_NZ
from quantemu.ops.quantizers import DynamicQuantizer
from quantemu.study.products import Product
from quantemu.study.schemes import Scaling
from quantemu.tensor import NzWeight, as_tensor, required
from quantemu.torch import bridge

_MOST_TOKENS = 32  # each layer keeps its buffers, so they stay small


def can_replay(product: Product, x: torch.Tensor) -> bool:
    """Whether `x` is a few tokens that one per-token quantizer and one matmul handle, with no padding."""
    return (
        product.scheme.scaling is Scaling.CHANNEL
        and isinstance(product.parts[0].weight, NzWeight)
        and product.is_one_call
        and x.shape[-1:] == (product.k,)
        and 0 < x.numel() <= _MOST_TOKENS * product.k
    )


class Replay:
    """The calls for inputs of one shape, on buffers of their own. Make it with its chip chosen."""

    def __init__(self, product: Product, shape: torch.Size) -> None:
        target, scheme, (part,) = current_target(), product.scheme, product.parts
        x, y = (np.empty((shape[:-1].numel(), width), product.dtype) for width in (product.k, product.n))
        with torch.inference_mode(False):  # or they could be written only in that mode
            self._x, self._y = (bridge.as_tensor(array).view(*shape[:-1], -1) for array in (x, y))
        self._quantizer = DynamicQuantizer(
            target.chip,
            required(as_tensor(x, "x"), "x"),
            None,
            None,
            scheme.activations,
            dst_type_max=scheme.amax_target,
        )
        self._quantized = codes, token_scales = self._quantizer.allocate()
        given = {"x2": part.weight, "x1Scale": token_scales, "x2Scale": part.scales, "bias": product.bias, "out": y}
        x2, x1_scale, x2_scale, bias, out = (as_tensor(value, name) for name, value in given.items())
        x1 = as_tensor(codes, "x1", scheme.activations)
        tensors = Arguments(x1, x2, x1_scale, x2_scale, None, None, None, None, bias, out)
        self._matmul = plan_quant_matmul(LOGICAL_NZ, target, tensors, False, False, None)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        self._x.copy_(x)
        with _kernels.ieee_mode(), np.errstate(all="ignore"):
            self._quantizer.fill(self._quantized)
            self._matmul.run(None)
        return self._y.to(x.dtype, copy=True)
