"""The expert MLP of Qwen3-30B-A3B: from rows sorted by expert, through SwiGLU, to the down projection."""

from functools import lru_cache
from itertools import cycle

import numpy as np

import quantemu

from .workloads import BFLOAT16, SCHEMES, Work, activations, gaussian, laid_out, layer_weight, mx_weight, on

EXPERTS, ACTIVE, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
SHAPES = (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
WEIGHT_SCHEMES = {"W8A8": "INT8", "W4A8": "A8W4", "MXFP8": "MXFP8"}


def _routings(tokens, count):
    """Return row counts for one call after another. They differ, so that no expert stays in the cache."""
    choices = np.random.default_rng(tokens).random((8, tokens, count)).argsort()[..., :ACTIVE]
    return cycle([np.bincount(each.ravel(), minlength=count) for each in choices])


def _stacked(array, count):
    return np.repeat(array.view(f"u{array.itemsize}")[None], count, axis=0).view(array.dtype)


def _projection(scheme, shape, count):
    """Return the weight, its scales and other options, in vllm-ascend's layouts. The experts are copies of one."""
    if scheme == "float32":
        return _stacked(gaussian(*shape) * shape[1] ** -0.5, count)
    codes, scales = layer_weight(WEIGHT_SCHEMES[scheme], *shape)
    if scheme == "MXFP8":
        return *mx_weight(_stacked(codes, count), _stacked(scales, count), "transposed"), {}
    weight = laid_out(np.broadcast_to(codes, (count, *shape)), "NZ")
    if scheme == "W8A8":
        return weight, _stacked(scales, count), {}
    correction = _stacked(8 * codes.astype(np.float32).sum(axis=1) * scales, count)
    return weight, _stacked(scales, count), {"correction": correction}


@lru_cache(maxsize=2)  # one scheme's, and float32's 2.4 GB
def _projections(scheme, count):
    return [_projection(scheme, shape, count) for shape in SHAPES]


def _operations(tokens):
    return 2 * tokens * ACTIVE * 3 * HIDDEN * INTERMEDIATE


def emulated(scheme, tokens, count=EXPERTS):
    (up, up_scales, up_options), (down, down_scales, down_options) = _projections(scheme, count)
    chip, _, is_mx = SCHEMES[WEIGHT_SCHEMES[scheme]]
    rows, routings = activations(tokens * ACTIVE, HIDDEN), _routings(tokens, count)
    if scheme == "W8A8":
        up_options, down_scales = {"version": 1}, down_scales.astype(BFLOAT16)
    elif scheme == "W4A8":
        down_scales = down_scales[:, None]

    def call():
        counts = next(routings)
        x, x_scales = quantemu.dynamic_mx_quant(rows) if is_mx else quantemu.dynamic_quant(rows)
        x, x_scales = quantemu.grouped_matmul_swiglu_quant(x, up, x_scales, up_scales, counts.cumsum(), **up_options)
        options = {"group_list_type": 1, "out_dtype": BFLOAT16, **down_options}
        return quantemu.grouped_matmul(x, down, x_scales, down_scales, counts, **options)

    return Work(on(chip, call), _operations(tokens), "float32" if is_mx else "int8")


def in_torch(tokens, count=EXPERTS):
    import torch  # the memory tests' processes don't need it

    up, down = map(torch.from_numpy, _projections("float32", count))
    rows, routings = torch.from_numpy(activations(tokens * ACTIVE, HIDDEN).astype(np.float32)), _routings(tokens, count)

    def call():
        results = []
        for expert, x in enumerate(rows.split(next(routings).tolist())):
            if len(x):
                gate, linear = (x @ up[expert].T).chunk(2, dim=1)
                results.append((torch.nn.functional.silu(gate) * linear) @ down[expert].T)
        return torch.cat(results)

    return Work(call, _operations(tokens), "float32")
