"""Legal GroupedMatmul calls as dicts of stacked arrays, and ways to send them through the aclnn API."""

import inspect

import numpy as np
from support.operator_calls import UNWRITTEN
from support.quant_matmul import A2, A5, BF16, E4M3, E5M2, E8M0, F16, F32, FP4, INT4, words

from quantemu import NzWeight, aclnn, soc, to_nz

COUNTS = (2, 0, 0, 0, 0, 0, 5, 0, 1)
PER_EXPERT = ("weight", "bias", "scale", "offset", "antiquantScale")
MODE_CHIPS = (
    dict.fromkeys(("int8-bf16", "int8-fp16", "a8w4", "a4w4"), (A2,))
    | dict.fromkeys(("int8-requant", "int8-int32"), (A2, A5))
    | dict.fromkeys(("int8-float", "int8-static", "fp8-dynamic", "fp8-static", "fp8-block"), (A5,))
    | dict.fromkeys(("mxfp8", "mxfp4", "mx-a8w4"), (A5,))
)
MODES = [(mode, chip) for mode, chips in MODE_CHIPS.items() for chip in chips]
_DEFAULTS = {"splitItem": 2, "groupType": 0, "groupListType": 1, "actType": 0, "quantGroupSize": 0}


def example(mode, rng, counts=COUNTS, k=256, n=64, groups=2, spare_rows=1):
    """Return a call. Its float products are so coarse that every accumulator sums them exactly."""
    experts, m = len(counts), sum(counts) + spare_rows

    def scales(*shape):
        return rng.uniform(-0.02, 0.05, shape).astype(F32)

    def matrices(x_type, weight_type, x_limit, weight_limit):
        return {
            "x": rng.integers(-x_limit, x_limit, (m, k), np.int8).astype(x_type),
            "weight": rng.integers(-weight_limit, weight_limit, (experts, k, n), np.int8).astype(weight_type),
        }

    def powers(*shape):
        return rng.integers(126, 129, shape, np.uint8).view(E8M0)

    scale, token, pairs = scales(experts, n), scales(m), -(-k // 64)
    out = F16 if mode in ("int8-fp16", "int8-static", "a4w4") else F32 if "fp" in mode else BF16
    if mode.startswith("int8"):
        call = matrices(np.int8, np.int8, 128, 128) | {"bias": rng.integers(-999, 999, (experts, n), np.int32)}
        if mode == "int8-requant":
            call, out = call | {"scale": words(scale / 50, rng.integers(-20, 20, scale.shape))}, np.int8
        elif mode == "int8-int32":
            out = np.int32
        elif mode == "int8-static":
            call["scale"] = words(scale)
        else:
            call |= {"scale": scale.astype(BF16 if mode == "int8-bf16" else F32), "perTokenScale": token}
    elif mode.endswith("w4") and not mode.startswith("mx"):
        call = matrices(*((np.int8, INT4, 128, 8) if mode == "a8w4" else (INT4, INT4, 8, 8)))
        call |= {"scale": words(scales(experts, groups, n)), "perTokenScale": token}
        call |= {"bias": scale * 100} if mode == "a8w4" else {}
    elif mode.startswith("fp8"):
        call = matrices(E5M2, E4M3, 4, 4)
        if mode == "fp8-block":
            call |= {"scale": scales(experts, -(-k // 128), -(-n // 128)), "perTokenScale": scales(m, -(-k // 128))}
        else:
            call |= {"scale": words(scale)} if mode == "fp8-static" else {"scale": scale, "perTokenScale": token}
    else:
        call = matrices(FP4 if mode == "mxfp4" else E4M3, E4M3 if mode == "mxfp8" else FP4, 4, 4)
        call["antiquantScale" if mode == "mx-a8w4" else "scale"] = powers(experts, pairs, n, 2)
        call["perTokenScale"] = powers(m, pairs, 2)
        if mode != "mxfp8":
            call["bias"] = rng.integers(-9, 9, (experts, n)).astype(out)
        if mode == "mx-a8w4":
            call["weight"] = to_nz(call["weight"], transposed=True, c0=32)
    return call | {"groupList": np.array(counts), "out": np.zeros((m, n), out)}


def as_lists(call):
    """Return a call with a tensor for each expert, each in memory of its own."""
    lists = {key: [part.copy() for part in call[key]] for key in PER_EXPERT[1:] if key in call}
    weight = call["weight"]
    if isinstance(weight, NzWeight):
        parts = [to_nz(part, transposed=weight.transposed, c0=weight.c0) for part in weight.to_array()]
        return call | lists | {"weight": parts}
    return call | lists | {"weight": [part.copy() for part in weight]}


def arguments(call, version=None):
    """Return the operator's name and all its arguments in order. A tensor stands for a list of one."""
    first = call["weight"][0] if isinstance(call["weight"], list) and call["weight"] else call["weight"]
    name = f"aclnnGroupedMatmul{version or ('WeightNz' if isinstance(first, NzWeight) else 'V5')}"
    keys = inspect.signature(getattr(aclnn, f"{name}GetWorkspaceSize")).parameters
    values = {key: call.get(key, _DEFAULTS.get(key)) for key in keys}
    alone = [key for key, value in values.items() if hasattr(value, "shape") and key != "groupList"]
    return name, values | {key: [values[key]] for key in alone}


def phase_one(chip, call, version=None, **options):
    name, values = arguments(call, version)
    with soc(chip, **options):
        return getattr(aclnn, name), *getattr(aclnn, f"{name}GetWorkspaceSize")(**values)


def unwritten_like(array):
    return np.full(array.nbytes, UNWRITTEN, np.uint8).view(array.dtype).reshape(array.shape)


def attempt(chip, call, version=None, **options):
    """Run both phases into unwritten bytes. Return the status, the message and the output."""
    out = unwritten_like(call["out"])
    phase_two, size, executor, status = phase_one(chip, call | {"out": out}, version, **options)
    status = status or phase_two(np.empty(size, np.uint8), size, executor, None)
    return status, aclnn.aclGetRecentErrMsg() if status else None, out


def run(chip, call, version=None, **options):
    status, message, out = attempt(chip, call, version, **options)
    assert status == 0, message
    return out
