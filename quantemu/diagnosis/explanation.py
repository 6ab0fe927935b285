"""Tracing one output element through every rounding of a call's jobs, on the NumPy reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from quantemu.cases import Case
from quantemu.cases.attributes import is_ints
from quantemu.diagnosis.outputs import decode, hex_code
from quantemu.diagnosis.pipeline import Pipeline, RowJob, stored_dtype, width
from quantemu.diagnosis.records import case_record, plain
from quantemu.evidence import EVIDENCE, Evidence, evidence_for
from quantemu.formats import E8M0, INT8, INT32, INT64, UINT8, UINT64, DType
from quantemu.io.dtypes import dtype_name, is_integer
from quantemu.io.errors import InputError
from quantemu.jobs import (
    MX_BLOCK,
    OFFSET_GROUP,
    SCALE_BLOCK,
    BlockSum,
    ChainSum,
    ConvertJob,
    CubeSum,
    Floats,
    IntegerSum,
    MatmulJob,
    MxJob,
    MxQuantize,
    MxRule,
    OffsetSum,
    Op,
    Quantize,
    Requantize,
    Role,
    RowQuantize,
    SplitSum,
    Step,
    StoreInt32,
)
from quantemu.ops.operator import TensorRole
from quantemu.ops.plan import exact_arithmetic
from quantemu.ops.scale_words import word_offsets
from quantemu.reference.casts import round_to
from quantemu.reference.mx import quantize_blocks
from quantemu.reference.operands import read_values
from quantemu.reference.run import encode, scale_rows
from quantemu.reference.steps import operate
from quantemu.reference.sums import scale_weights, sum_products
from quantemu.reference.trace import Window, pick

# The wording of each value that the reference reports of a sum.
_BLOCKS = {
    "start": "the sum's start",
    "block scale": "the two MX scales' product",
    "block big": "largest product",
    "block s": "sum of the products",
    "block t": "the block's term",
    "block u": "aligned with the running sum, and added",
    "block acc": "running sum",
    "sum": "the whole sum",
}
_GROUPS = _BLOCKS | {"group sum": "the group's sum as float32", "group total": "running total"}
_CHAIN = {"sum": "integer sum", "product": "times the weight's scale", "term": "the term", "total": "running sum"}
_SUM_LABELS: dict[type, dict[str, str]] = {
    IntegerSum: {"dot": "sum of the products", "dot plus bias": "plus bias", "sum": "as int32"},
    CubeSum: _BLOCKS,
    BlockSum: _GROUPS | {"group scale": "the two scales' product", "group term": "the sum times that product"},
    ChainSum: _BLOCKS | {f"group {name}": label for name, label in _CHAIN.items()},
    SplitSum: {f"{half} {name}": f"{half} half: {label}" for half in ("high", "low") for name, label in _CHAIN.items()}
    | {"sum": "16 * high + low"},
    OffsetSum: _GROUPS
    | {
        "group correction": "the weight's offset * the sum of the activations",
        "group difference": "the sum minus that product",
        "group term": "times the weight's scale",
    },
}
# And of an activation, with the key of its evidence.
_ACTIVATION_LABELS = {
    "gelu c3": ("GELU of c: c * c * c", "gelu"),
    "gelu t": ("plus c / 0.044715", "gelu"),
    "gelu u": ("times -0.0713548", "gelu"),
    "gelu e": ("exp of that", "exp"),
    "gelu d": ("plus 1", "gelu"),
    "gelu q": ("c divided by that", "divide"),
    "the exponent": ("SiLU of a: the exponent", "swiglu"),
    "exp of that": ("exp of that", "exp"),
    "plus 1": ("plus 1", "swiglu"),
}
_RESULT_LABELS = {
    Op.MULTIPLY: "times {}",
    Op.ADD: "plus {}",
    Op.DIVIDE: "divided by {}",
    Op.DIVIDE_INTO: "{} divided by that",
    Op.MINIMUM: "at most {}",
    Op.MAXIMUM: "at least {}",
    Op.SILU: "a divided by that",
    Op.SIGMOID: "1 divided by that",
    Op.GATE: "times {}",
    Op.GELU: "rounded to bfloat16",
    Op.ROUND_FLOAT16: "rounded to float16",
    Op.ROUND_BFLOAT16: "rounded to bfloat16",
}
_ROUNDED_TO = {Op.GELU: ml_dtypes.bfloat16, Op.ROUND_BFLOAT16: ml_dtypes.bfloat16, Op.ROUND_FLOAT16: np.float16}


class Stage(NamedTuple):
    step: str
    value: int | float
    hex: str  # the bit pattern; or a C99 hexadecimal float, for an exact value that no float32 holds
    evidence: Evidence | None  # None for an input
    k: tuple[int, int] | None = None  # the first and last position along k, for a stage within a block or group

    @property
    def level(self) -> str:
        return "input" if self.evidence is None else str(self.evidence.level)


@dataclass(frozen=True)
class Explanation:
    case: Case = field(repr=False)
    output: str
    at: tuple[int, ...]
    stages: tuple[Stage, ...]  # the last is the element as it is stored

    @property
    def evidence(self) -> tuple[Evidence, ...]:
        """What the stages rest on, each once."""
        return tuple(dict.fromkeys(stage.evidence for stage in self.stages if stage.evidence))

    def to_dict(self) -> dict[str, Any]:
        stages = [
            {**stage._asdict(), "evidence": stage.evidence and {**stage.evidence._asdict(), "level": stage.level}}
            for stage in self.stages
        ]
        return dict(plain({**case_record(self.case), "output": self.output, "at": self.at, "stages": stages}))


class _Trace:
    """Collects the stages of one element. It is computed with all `columns` of its row that share a scale."""

    def __init__(self, pipeline: Pipeline, problem: int = 0, row: int = 0, column: int = 0, columns: range = range(1)):
        self.pipeline, self.column = pipeline, column
        self.window = Window(problem, np.array([row]), np.array(columns))
        self.stages: list[Stage] = []

    def own(self, values: Any) -> Any:
        return np.broadcast_to(values, (1, len(self.window.columns)))[0, self.column - self.window.columns[0]]

    def add(self, step: str, values: Any, evidence: Evidence | None, k: tuple[int, int] | None = None) -> None:
        value = self.own(values)
        if value.dtype.kind in "iu":
            whole = int(value)
            bits = f"0x{whole % 2**32:08X}" if -(2**31) <= whole < 2**31 else f"0x{whole % 2**64:016X}"
            self.stages.append(Stage(step, whole, bits, evidence, k))
            return
        if value.itemsize == 8 and (np.isnan(value) or np.float32(value) == value):
            value = np.float32(value)
        size = value.itemsize
        bits = float(value).hex() if size == 8 else f"0x{int(value.view(f'u{size}')):0{2 * size}X}"
        self.stages.append(Stage(step, float(value), bits, evidence, k))

    def add_code(self, codes: NDArray[Any], dtype: DType, evidence: Evidence, step: str | None = None) -> None:
        code = np.array(self.own(codes))
        value, step = decode(code, dtype).item(), step or f"stored as {dtype_name(dtype)}"
        self.stages.append(
            Stage(step, int(value) if is_integer(dtype) else value, hex_code(code.item(), dtype), evidence)
        )

    def source(self, array: NDArray[Any]) -> Floats:
        """Read the window from a job's input. If an earlier job wrote that, trace the element there first."""
        problem, rows, _ = self.window
        writers = (job for job in self.pipeline.jobs if np.may_share_memory(job.out, array))
        if (earlier := next(writers, None)) is None:
            name, bias = map(self.pipeline.input_name, (TensorRole.VALUES, TensorRole.BIAS))
            has_bias = bias is not None and self.pipeline.case.inputs[bias].dtype is INT32 and array.dtype == np.int32
            self.add(f"{name} plus {bias}" if has_bias else str(name), self.window.take(array), None)
        else:
            element = array[problem if len(array) > 1 else 0, rows[0], self.column :]
            self.stages += _trace_job(
                self.pipeline, earlier, (element.ctypes.data - earlier.out.ctypes.data) // array.itemsize
            )
        return self.window.take(array).astype(np.float32)

    def sum(self, job: MatmulJob) -> NDArray[Any]:
        rule, begun = job.sum, set()
        group = getattr(rule, "group", SCALE_BLOCK if isinstance(rule, BlockSum) else OFFSET_GROUP)

        def observe(name: str, values: NDArray[Any], index: int | None) -> None:
            evidence, label, in_block = evidence_for(rule), _SUM_LABELS[type(rule)][name], name.startswith("block")
            if in_block and isinstance(rule, BlockSum):
                evidence = evidence_for(CubeSum(rule.accumulator))
            if name == "sum" and isinstance(rule, IntegerSum) and rule.shifts is not None:
                evidence, label = EVIDENCE["pre_shift"], "shifted as the scale word asks"
            length = MX_BLOCK if in_block else group
            k = None if index is None else (index * length, min((index + 1) * length, job.k) - 1)
            if k and isinstance(rule, CubeSum) and rule.weight_scales is not None and k not in begun:
                begun.add(k)
                self._weights(job, rule.weight_scales, k)
            self.add(label, values, evidence, k)

        return sum_products(job, self.window, observe)

    def _weights(self, job: MatmulJob, scales: NDArray[Any], k: tuple[int, int]) -> None:
        """Show both roundings of each magnitude among a block's FP4 weights."""
        problem, _, columns = self.window
        weights = read_values(job.b, problem, columns, job.k)[0, k[0] : k[1] + 1]
        scale, evidence = pick(scales, problem, k[0] // MX_BLOCK, columns), EVIDENCE["weight_cast"]
        self.add("the weight's scale", scale, None, k)
        for weight in np.unique(np.abs(weights[weights != 0])):
            product = round_to(weight * scale.astype(np.float64), scale.dtype).astype(scale.dtype)
            self.add(f"times the weight {weight:g}, as {scale.dtype}", product, evidence, k)
            self.add("as float8_e4m3fn", scale_weights(weight, scale).astype(ml_dtypes.float8_e4m3fn), evidence, k)

    def steps(self, values: Floats, steps: Iterable[Step]) -> Floats:
        def observe(name: str, values: NDArray[Any], index: int | None) -> None:
            if name in _ACTIVATION_LABELS:
                self.add(_ACTIVATION_LABELS[name][0], values, EVIDENCE[_ACTIVATION_LABELS[name][1]])

        for step in steps:
            values = operate(step, values, self._operand(step), observe)
            name = "that product" if step.factor is not None else step.name.removeprefix("+")
            shown = values.astype(_ROUNDED_TO.get(step.op, np.float32))
            self.add(_RESULT_LABELS[step.op].format(name), shown, evidence_for(step))
        return values

    def _operand(self, step: Step) -> Floats:
        operand, pipeline = self.window.take(step.values, step.tile), self.pipeline
        if step.op is Op.GATE:
            first = len(self.stages)
            operand = self.steps(self.source(step.values), step.steps)
            self.stages[first:] = [stage._replace(step=f"{step.name}: {stage.step}") for stage in self.stages[first:]]
        elif step.factor is not None:
            factor, is_offset = self.window.take(step.factor), step.role is Role.OFFSET
            if is_offset:
                self.add("the sum of the row", factor, EVIDENCE["integer_sum"])
            else:
                self.add(str(pipeline.input_name(TensorRole.TOKEN_SCALE)), factor, None)
            self.add(
                str(pipeline.input_name(TensorRole.OFFSET if is_offset else TensorRole.WEIGHT_SCALE)), operand, None
            )
            self.add(step.name, operand := operand * factor, EVIDENCE["vector" if is_offset else "scale_order"])
        elif step.fixpipe:
            uncut = pipeline.variant(cut_scales=False).matmul
            assert uncut is not None
            whole = next(each for each in uncut.steps if each.fixpipe).values
            self.add(step.name, self.window.take(whole), EVIDENCE["vector"] if step.role is Role.BOTH_SCALES else None)
            self.add("cut to 10 fraction bits", operand, evidence_for(step))
        elif pipeline.extremes and step.role in (Role.QUANT_SCALE, Role.MULTIPLIER):
            owner = self.own(self.window.take(np.arange(step.values.size).reshape(step.values.shape), step.tile))
            highest, lowest = np.concatenate([job.out.reshape(2, -1) for job in pipeline.extremes], axis=1)[:, owner]
            self.add("the highest that shares its scale", highest, None)
            self.add("the lowest that shares its scale", lowest, None)
            for output in pipeline.outputs()[1:]:
                self.add(output.name, output.flat()[owner].values(), EVIDENCE["quant_scale"])
            if step.role is Role.MULTIPLIER:
                self.add(step.name, operand, EVIDENCE["divide"])
        elif step.role not in (Role.CONSTANT, Role.ACTIVATION) and not (pipeline.extremes and step.role is Role.OFFSET):
            self.add(step.name, operand, None)
        return operand.astype(np.float32)

    def mx_store(self, values: Floats, rule: MxRule, cast: Quantize) -> None:
        def observe(name: str, values: NDArray[Any], index: int | None) -> None:
            if name == "code":
                self.add_code(values, cast.dtype, evidence_for(cast))
            elif name == "mx scale":
                self.add_code(values, E8M0, evidence_for(rule), "the group's scale")
            else:
                label = "the group's largest magnitude" if name == "mx amax" else "divided by the scale, exactly"
                self.add(label, values, evidence_for(rule))

        quantize_blocks(values, values.size, rule, cast, observe)

    def store(self, values: NDArray[Any], job: RowJob) -> None:
        store, dtype, window = job.store, stored_dtype(job), self.window
        if isinstance(store, MxQuantize):
            self.mx_store(values, store.rule, Quantize(dtype))
            return
        if isinstance(store, RowQuantize):
            seen: dict[str, NDArray[Any]] = {}
            values, _ = scale_rows(
                values, store._replace(steps=()), window, lambda name, of, _: seen.update({name: of})
            )
            *found, _ = seen.items()
            for name, value in found:
                self.add(name, value, evidence_for(store))
            op, name = (Op.DIVIDE, "the scale") if store.multiplier is None else (Op.MULTIPLY, "the multiplier")
            self.add(
                _RESULT_LABELS[op].format(name), values, evidence_for(Step(name, op, exact_divide=store.exact_divide))
            )
            values, store = self.steps(values, store.steps), store.cast
        elif isinstance(store, Requantize):
            clamped = np.clip(np.rint(np.where(np.isnan(values), 0, values)), -256, 255).astype(np.int32)
            self.add("rounded, and clamped to 9 bits", clamped, evidence_for(store))
            self.add("the scale word's offset", window.take(store.offsets), None)
            self.add("plus the offset", clamped + window.take(store.offsets), evidence_for(store))
            dtype = INT8 if self.own(window.take(store.signed)) else UINT8
        self.add_code(encode(values, store, window)[0], dtype, evidence_for(store))


def _trace_job(pipeline: Pipeline, job: RowJob | MxJob, flat: int) -> list[Stage]:
    """Trace the element at a position in a job's output."""
    if isinstance(job, MxJob):
        outer, along, inner = map(int, np.unravel_index(flat, job.x.shape))
        block = range(first := along - along % job.block, min(first + job.block, job.x.shape[1]))
        trace = _Trace(pipeline, outer, inner, along, block)
        trace.mx_store(trace.source(job.x.swapaxes(1, 2)), job.rule, job.store)
        return trace.stages
    problem, row, column = map(int, np.unravel_index(flat, (*job.out.shape[:2], width(job))))
    if job.row_ends is not None:
        problem = int(np.searchsorted(job.row_ends, row, side="right"))
    shared = width(job) if isinstance(job.store, RowQuantize) else getattr(job.store, "group", 1)
    first = column - column % shared
    trace = _Trace(pipeline, problem, row, column, range(first, min(first + shared, width(job))))
    values: NDArray[Any] = trace.source(job.x) if isinstance(job, ConvertJob) else trace.sum(job)
    if not isinstance(job.store, StoreInt32) and values.dtype != np.float32:
        values = values.astype(np.float32)
        trace.add("as float32", values, evidence_for(job.steps[0] if job.steps else job.store))
    trace.store(trace.steps(values, job.steps), job)
    return trace.stages


def _trace_scale_word(pipeline: Pipeline, word: np.uint64, flat: int) -> list[Stage]:
    trace, evidence = _Trace(pipeline), EVIDENCE["fixpipe_scale"]
    for role in (TensorRole.SCALE, TensorRole.OFFSET):
        if name := pipeline.input_name(role):
            given = pipeline.case.inputs[name].array()
            trace.add(name, value := given.flat[flat % given.size], None)
            if role is TensorRole.SCALE:
                trace.add("with 10 fraction bits", np.array(word).astype(np.uint32).view(np.float32), evidence)
            else:
                trace.add("rounded, and clamped to 9 bits", word_offsets(value), EVIDENCE["requantize"])
    trace.add("stored as a word", word, evidence)
    return trace.stages


def explain(case: Case, at: Sequence[int]) -> Explanation:
    """Trace the element of a case's first output that has the logical index `at`, batch axes first."""
    if not is_ints(at):
        raise InputError(f"at must be a sequence of integers, such as (3, 17), got {at!r:.60}")
    case.check()
    with exact_arithmetic():
        pipeline = Pipeline.of(case)
        output = pipeline.outputs()[0]
        name, shape = output.name, output.codes.shape
        if not pipeline.jobs and output.dtype not in (UINT64, INT64):
            why = (
                "does no arithmetic" if pipeline.plan.checked.schedule.writes_all else "has no row that an expert owns"
            )
            raise InputError(f"this call of {case.operator} {why}, so there is nothing to trace")
        if len(at) != len(shape) or not all(0 <= i < length for i, length in zip(at, shape, strict=True)):
            raise InputError(f"at must have an index from 0 for each axis of {name}, {list(shape)}, got {list(at)}")
        flat, (matrices, rows) = int(np.ravel_multi_index(tuple(at), shape)), pipeline.row_shape
        if output.dtype in (UINT64, INT64):
            return Explanation(
                case, name, tuple(map(int, at)), tuple(_trace_scale_word(pipeline, output.codes.flat[flat], flat))
            )
        if not isinstance(job := pipeline.jobs[-1], MxJob):
            if (row := flat // width(job)) >= matrices * rows:
                raise InputError(f"no expert owns row {row}, so nothing is written there; they own the first {rows}")
            pipeline.run(np.array([row % rows]))  # for a job that reads what an earlier one wrote
        return Explanation(case, name, tuple(map(int, at)), tuple(_trace_job(pipeline, job, flat)))
