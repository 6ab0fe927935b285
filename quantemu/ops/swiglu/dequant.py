"""aclnnDequantSwigluQuant and V2: scale a matmul's int32 sums, apply SwiGLU, and quantize again."""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantemu.chips import ASCEND_910B, ASCEND_950
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, FP16, FP32, HIF8, INT8, INT32, INT64, DType
from quantemu.jobs import ROUND_TO, ConvertJob, Floats, Job, Op, Quantize, Role, Rounding, RowQuantize, Step
from quantemu.layouts import Shape
from quantemu.ops import examples
from quantemu.ops.checks import (
    as_float32,
    check_absent,
    check_choice,
    check_multiple,
    check_nd,
    check_rank,
    not_emulated,
)
from quantemu.ops.grouped.group_list import COUNTS, read_groups
from quantemu.ops.operator import Call, Kind, Mode, Operator, Parameter, TensorRole, tensor_in, tensor_out
from quantemu.ops.plan import Result, Run, Schedule
from quantemu.ops.quantizers.codes import ROUND_MODE, X, code_rows, codes_result
from quantemu.ops.scale_rules import RowRule
from quantemu.ops.swiglu.arithmetic import Halves, Steps, SwiGlu
from quantemu.tensor import TensorDesc, required

WEIGHT_SCALE, TOKEN_SCALE, BIAS, QUANT_SCALE, QUANT_OFFSET, GROUPS = (
    f"{name}Optional" for name in ("weightScale", "activationScale", "bias", "quantScale", "quantOffset", "groupIndex")
)
_RINT = {"rint": Rounding.NEAREST_EVEN}
_ANY_ROUNDING = _RINT | {
    "round": Rounding.NEAREST_AWAY,
    "floor": Rounding.DOWN,
    "ceil": Rounding.UP,
    "trunc": Rounding.TOWARD_ZERO,
}
_HIF8_ROUNDING = {"round": Rounding.NEAREST_AWAY}
ROUND_MODES = {
    ASCEND_910B: {INT8: _RINT},
    ASCEND_950: {INT8: _RINT, E4M3: _RINT, E5M2: _RINT, HIF8: _HIF8_ROUNDING, E2M1: _ANY_ROUNDING, E1M2: _ANY_ROUNDING},
}
_CHOICES = ("m", "n", "experts", "bias")
MODES = {
    "dynamic": Mode("dequant-swiglu-dynamic", "Dequantize, SwiGLU, and a scale for each row", choices=_CHOICES),
    "static": Mode("dequant-swiglu-static", "Dequantize, SwiGLU, and given scales", choices=_CHOICES),
}


class _ChipKernel:
    """Which of the chips' three kernels takes a call. They differ in their checks and their roundings."""

    def __init__(self, call: Call, is_vllm: bool) -> None:
        x, groups = call["x"], call[GROUPS]
        self.is_vllm, self.on_a2 = is_vllm, call.chip is ASCEND_910B
        wants_groups = groups is not None or (is_vllm and x.dtype is INT32 and call["swigluMode"] == 1)
        self.a2_grouped, self.a2_whole = self.on_a2 and wants_groups, self.on_a2 and not wants_groups
        self.when = f"on {call.chip}" + (f" {'with' if groups else 'without'} {GROUPS}" if self.on_a2 else "")
        self.groups = 1 if groups is None else groups.size
        self._takes_vectors = groups is None or (self.on_a2 and self.groups == 1)
        self.row_rule = RowRule.DIVIDE
        if self.on_a2:
            self.row_rule = RowRule.DIVIDE_WITH_INVERSE_LIMIT if wants_groups else RowRule.MULTIPLY

    def per_group(self, width: int) -> list[Shape]:
        """Return the shapes of a tensor that has `width` values for each group."""
        return [(self.groups, width)] + [(width,)] * self._takes_vectors


def _check_tensor(call: Call, key: str, dtypes: tuple[DType, ...], shapes: list[Shape], when: str = "") -> None:
    if (tensor := call[key]) is not None:
        check_nd(tensor, key, dtypes, when=when)
        check_choice(tensor.shape, f"the shape of {key}", dict.fromkeys(shapes), when)


def check_row_scales(scales: TensorDesc | None, name: str, rows: int) -> None:
    check_nd(scales, name, (FP32,))
    if scales is not None and scales.size != rows:
        raise AclnnError(f"{name} must hold one value for each of x's {rows} rows, got {scales}")


def _ignore(call: Call, key: str, why: str) -> None:
    if call[key] is not None:
        call.warnings.append(f"{key} is ignored {why}")
        call.read_as(key, None)


def _check_dequantization(call: Call, kernel: _ChipKernel) -> tuple[str, ...]:
    """Return the keys of the inputs that are read."""
    x, keys = call["x"], (WEIGHT_SCALE, TOKEN_SCALE, BIAS)
    if x.dtype is not INT32:
        for key in keys:
            if not kernel.on_a2:
                check_absent(call[key], key, f"for an {x.dtype.name} x {kernel.when}")
            _ignore(call, key, f"for an {x.dtype.name} x")
        return ()
    shapes = kernel.per_group(x.shape[-1])
    _check_tensor(call, WEIGHT_SCALE, (FP32,), shapes)
    _check_tensor(call, BIAS, (INT32, FP32, FP16, BF16), shapes)
    check_row_scales(call[TOKEN_SCALE], TOKEN_SCALE, prod(x.shape[:-1]))
    return tuple(key for key in keys if call[key] is not None)


def _check_quantization(call: Call, kernel: _ChipKernel, is_static: bool) -> tuple[str, ...]:
    """Return the keys of the inputs that are read."""
    scale, offset, half = call[QUANT_SCALE], call[QUANT_OFFSET], call["x"].shape[-1] // 2
    if kernel.a2_whole:  # it counts the values, whatever their shape
        shapes = [tensor.shape for tensor in (scale, offset) if tensor and tensor.size in (1, half)] or [(half,), (1,)]
    elif not is_static:
        shapes = kernel.per_group(half)
    elif kernel.on_a2:
        shapes = [(kernel.groups,), (kernel.groups, half)]
    else:
        shapes = [(kernel.groups,), (kernel.groups, 1), *kernel.per_group(half)]
    _check_tensor(call, QUANT_SCALE, (FP32,), shapes, kernel.when)
    if not is_static:
        if not kernel.a2_whole:
            check_absent(offset, QUANT_OFFSET, f"in dynamic mode {kernel.when}")
        _ignore(call, QUANT_OFFSET, "in dynamic mode")
        return () if scale is None else (QUANT_SCALE,)
    if offset is None:
        if kernel.on_a2:
            raise AclnnError(f"{QUANT_OFFSET} is needed in static mode on {call.chip}, got None")
        return (QUANT_SCALE,)
    _check_tensor(call, QUANT_OFFSET, (FP32,), shapes, kernel.when)
    if offset.size != scale.size:
        raise AclnnError(f"{QUANT_OFFSET} must be as large as {QUANT_SCALE} {scale.shape}, got shape {offset.shape}")
    return QUANT_SCALE, QUANT_OFFSET


def _check_grouped_width(call: Call, kernel: _ChipKernel, has_bias: bool, is_static: bool) -> None:
    """Ascend910B's grouped kernel holds a whole row in its buffer."""
    width = call["x"].shape[-1]
    widest = 64 * (6108 // (37 + 8 * has_bias + 5 * (call["swigluMode"] == 1) + 4 * is_static))
    if width % 64 or width > widest:
        raise AclnnError(f"the last axis of x must be a multiple of 64, at most {widest}, {kernel.when}, got {width}")
    if not is_static and width % 128 and not (kernel.is_vllm and width > 64):
        call.warnings.append(
            f"{call.chip} takes a row's largest magnitude over the wrong elements unless the last axis of x is a "
            f"multiple of 128, and it is {width}. The emulator takes the true one"
        )


def _activation(call: Call, kernel: _ChipKernel) -> SwiGlu:
    modes = (0, 1, 2, 3) if kernel.on_a2 and not kernel.is_vllm else (0, 1)
    mode, halves = call["swigluMode"], Halves.LEFT if call["activateLeft"] else Halves.RIGHT
    limit, alpha, bias = (as_float32(call[name], name) for name in ("clampLimit", "gluAlpha", "gluBias"))
    if not kernel.on_a2 and not 0 < limit < inf:
        raise AclnnError(f"clampLimit must be finite and positive {kernel.when}, got {limit:g}")
    if kernel.a2_whole and mode:
        call.warnings.append(f"swigluMode {mode} is ignored {kernel.when}, where the mode is always 0")
    if kernel.a2_whole or check_choice(mode, "swigluMode", modes, kernel.when) == 0:
        return SwiGlu(halves)
    if kernel.is_vllm:
        return SwiGlu(halves, limit if limit > 0 else None, alpha, bias)
    if mode == 3:
        return SwiGlu(halves, limit, limits_silu=True)
    return SwiGlu(Halves.INTERLEAVED if mode == 1 else halves, limit, alpha, bias)


def _static_steps(run: Run, kernel: _ChipKernel, of_groups: Callable[[str], Floats], keys: tuple[str, ...]) -> Steps:
    scale = of_groups(QUANT_SCALE)
    step = Step("quantScale", Op.DIVIDE, scale, role=Role.QUANT_SCALE)
    if kernel.on_a2 and scale.shape[2] == 1:
        divisor = np.where(scale == 0, np.float32(1), scale) if kernel.a2_grouped else scale
        step = Step("1 / quantScale", Op.MULTIPLY, run.divide(np.float32(1), divisor), role=Role.MULTIPLIER)
    if QUANT_OFFSET not in keys:
        return (step,)
    return step, Step("quantOffset", Op.ADD, of_groups(QUANT_OFFSET), role=Role.OFFSET)


def _precheck(call: Call) -> None:
    if call["x"] is not None and call["x"].dtype is INT32:
        required(call[WEIGHT_SCALE], f"{WEIGHT_SCALE}, for an ACL_INT32 x,")
    if call["quantModeOptional"] in (None, "static"):
        required(call[QUANT_SCALE], f"{QUANT_SCALE}, in static mode,")


def _results(call: Call) -> dict[str, Result]:
    *rows, width = call["x"].shape
    dtype = call["dstType"] if "dstType" in call.operator.by_name else INT8
    codes = codes_result(INT8 if dtype is DType.ACL_DT_UNDEFINED else dtype, (*rows, width // 2))
    return {"yOut": codes, "scaleOut": Result(FP32, tuple(rows))}


def _check(call: Call, is_vllm: bool = False) -> Schedule:
    x, kernel = call["x"], _ChipKernel(call, is_vllm)
    check_nd(x, "x", (INT32, BF16) if kernel.a2_grouped else (INT32, BF16, FP16), 2, 8, when=kernel.when)
    if (dim := call["activateDim"]) not in (-1, x.ndim - 1):
        if kernel.on_a2 or not -x.ndim <= dim < x.ndim:
            raise AclnnError(f"activateDim must name the last axis of x {x.shape}, got {dim}")
        raise not_emulated(f"activateDim {dim}", "only the last axis is, since another has a kernel of its own")
    check_multiple(x.shape[-1], "the last axis of x", 2)
    if (groups := call[GROUPS]) is not None:
        check_nd(groups, GROUPS, (INT64,) if kernel.on_a2 else (INT64, INT32), when=kernel.when)
        if groups.ndim == 2:
            raise not_emulated(f"a {GROUPS} of rank 2", "no framework that we follow passes one; give row counts")
        check_rank(groups, GROUPS, 1)
    quant_mode = "static" if call["quantModeOptional"] is None else call["quantModeOptional"]
    is_static = check_choice(quant_mode, "quantModeOptional", MODES) == "static"
    if call["dstType"] is not DType.ACL_DT_UNDEFINED and "dstType" in call.operator.by_name:
        check_choice(call["dstType"], "dstType", ROUND_MODES[call.chip], f"on {call.chip}")
    dtype = _results(call)["yOut"].dtype
    roundings = ROUND_MODES[call.chip][dtype]
    rounding = check_choice(call["roundModeOptional"] or "rint", "roundModeOptional", roundings, f"for {dtype.name}")
    cast, before_cast = Quantize(dtype, roundings[rounding]), (ROUND_TO[BF16],) * (dtype in (E2M1, E1M2))
    activation, row_store = _activation(call, kernel), kernel.row_rule.store(cast)._replace(steps=before_cast)
    keys = _check_dequantization(call, kernel) + _check_quantization(call, kernel, is_static)
    if kernel.a2_grouped:
        _check_grouped_width(call, kernel, BIAS in keys, is_static)
    rows, adds_integers = prod(x.shape[:-1]), BIAS in keys and call[BIAS].dtype is INT32

    def jobs(run: Run) -> list[Job]:
        counts = np.array([rows]) if groups is None else run.array(GROUPS).clip(min=0)
        if not (busy := read_groups(counts, COUNTS, rows, GROUPS)):
            return []

        def of_groups(key: str) -> NDArray[Any]:
            return busy.take(run.array(key).reshape(kernel.groups, 1, -1))

        values, before, owned = run.array("x").reshape(1, rows, -1), [], busy.ends[-1]
        if WEIGHT_SCALE in keys:
            before.append(Step("weightScale", Op.MULTIPLY, of_groups(WEIGHT_SCALE), role=Role.WEIGHT_SCALE))
        if TOKEN_SCALE in keys:
            tokens = run.array(TOKEN_SCALE).reshape(1, rows, 1)[:, :owned]
            before.append(Step("activationScale", Op.MULTIPLY, tokens, role=Role.TOKEN_SCALE))
        if adds_integers:  # the sum wraps
            values = values[:, :owned] + np.repeat(of_groups(BIAS)[:, 0], np.diff(busy.ends, prepend=0), axis=0)
        elif BIAS in keys:
            before.append(Step("bias", Op.ADD, run.widen(of_groups(BIAS)), role=Role.BIAS))
        a, steps = activation.of(values[:, :owned], tuple(before))
        store: Quantize | RowQuantize = cast
        if is_static:
            steps += (*_static_steps(run, kernel, of_groups, keys), *before_cast)
        else:
            store = row_store._replace(scales=run.outputs["scaleOut"].reshape(1, rows)[:, :owned])
            if QUANT_SCALE in keys:
                steps += (Step("quantScale", Op.MULTIPLY, of_groups(QUANT_SCALE), role=Role.SMOOTHING),)
        ends = None if groups is None else busy.ends
        return [ConvertJob(a, steps, store, code_rows(run.outputs["yOut"], 1, rows)[:, :owned], ends)]

    if not x.size:
        return Schedule()
    writes_all = groups is None and not is_static
    return Schedule(jobs, mode=MODES[quant_mode].name, writes_all=writes_all, static=writes_all and not adds_integers)


def _example(request: examples.Request) -> dict[str, Any]:
    m, n, groups, random = request.size("m", 32), request.size("n", 256, 2), request.size("experts", 1), request.random
    dtype, x_dtype = request.any_dtype("yOut", INT8), request.dtype("x", (INT32, BF16, FP16))
    x, is_static = examples.activations(request, (m, n)), request.mode is MODES["static"]
    examples.check_size((groups, n))
    call: dict[str, Any] = {"activateLeft": True, "quantModeOptional": "static" if is_static else "dynamic"}
    if x_dtype is INT32:  # sums of some thousands, which the two scales bring back to about 1
        x = x if request.dry else x * np.float32(4096)
        call[WEIGHT_SCALE] = examples.sample(random.uniform(0.5, 1.5, (groups, n)) / 64, FP32)
        call[TOKEN_SCALE] = examples.sample(random.uniform(0.5, 1.5, m) / 64, FP32)
        if request.bias:
            call[BIAS] = examples.sample(random.normal(0, 0.25, (groups, n)), request.dtype(BIAS, (FP32, FP16, BF16)))
    if request.experts:
        call[GROUPS] = examples.group_list(random, m, groups, 1)
    if is_static:
        call[QUANT_SCALE] = examples.sample(random.uniform(4, 8, (groups, n // 2)) / examples.peak(dtype), FP32)
        call[QUANT_OFFSET] = examples.sample(random.uniform(-1, 1, (groups, n // 2)), FP32)
    if dtype is not INT8:  # which asks for V2
        call |= {"dstType": dtype, "roundModeOptional": "round" if dtype is HIF8 else "rint"}
    return call | {"x": examples.sample(x, x_dtype), "yOut": dtype}


DEQUANT_SWIGLU_QUANT = Operator(
    "aclnnDequantSwigluQuantV2",
    "Dequantize, gate and quantize as the first form does, with a choice of output type and of SwiGLU's variant.",
    (
        X,
        tensor_in(WEIGHT_SCALE, TensorRole.WEIGHT_SCALE),
        tensor_in(TOKEN_SCALE, TensorRole.TOKEN_SCALE),
        tensor_in(BIAS, TensorRole.BIAS),
        tensor_in(QUANT_SCALE, TensorRole.SMOOTHING),
        tensor_in(QUANT_OFFSET, TensorRole.OFFSET),
        tensor_in(GROUPS, TensorRole.GROUP_LIST, list_type=1),
        Parameter("activateLeft", Kind.BOOL, False),
        Parameter("quantModeOptional", Kind.TEXT, "static", c_type="char*"),
        Parameter("dstType", Kind.DTYPE),
        ROUND_MODE,
        Parameter("activateDim", Kind.INT, -1),
        Parameter("swigluMode", Kind.INT, 0),
        Parameter("clampLimit", Kind.FLOAT, 7.0),
        Parameter("gluAlpha", Kind.FLOAT, 1.702),
        Parameter("gluBias", Kind.FLOAT, 1.0),
        tensor_out("yOut", TensorRole.VALUES),
        tensor_out("scaleOut", TensorRole.SCALE),
    ),
    _check,
    _results,
    modes=tuple(MODES.values()),
    precheck=_precheck,
    example=_example,
    const_outputs=True,
)
_LAYOUT = ("dstType", "roundModeOptional", "activateDim")
# vllm-ascend's copy of the Ascend910B kernels. Its mode 1 cuts a row into halves, and a limit of 0 means no clamp.
VLLM_DEQUANT_SWIGLU_QUANT = DEQUANT_SWIGLU_QUANT.version(
    "npu_dequant_swiglu_quant",
    "Dequantize, gate and quantize as vllm-ascend's own kernel does.",
    without=_LAYOUT,
    check=partial(_check, is_vllm=True),
    chips=(ASCEND_910B,),
)
OPERATORS = (
    DEQUANT_SWIGLU_QUANT.version(
        "aclnnDequantSwigluQuant",
        "Scale int32 sums, apply SwiGLU, and quantize to int8.",
        without=(*_LAYOUT, "swigluMode", "clampLimit", "gluAlpha", "gluBias"),
    ),
    DEQUANT_SWIGLU_QUANT,
)
