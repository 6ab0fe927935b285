"""What stands in for the `forward` of a linear layer, of a layer's experts, or of an MLP that the chip fuses."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from quantemu.formats import INT8
from quantemu.jobs import MX_BLOCK
from quantemu.ops.grouped.gelu_quant import N_MULTIPLE as GELU_MULTIPLE
from quantemu.study.discovery import WeightMatrix, swiglu_limit, weight_of
from quantemu.study.errors import StudyError, reading
from quantemu.study.experts import Expert, GroupedExperts, SeparateExperts, swiglu_to_int8, swiglu_to_mxfp8
from quantemu.study.products import Activations, GeluProduct, Product
from quantemu.study.records import Layer, Tally
from quantemu.study.schemes import Method
from quantemu.study.settings import Settings, layer_dtype
from quantemu.study.watch import ParameterWatch, unwatched
from quantemu.study.weights import Array, QuantizedWeight, joined, round_weight
from quantemu.torch import NpuError, npu_swiglu
from quantemu.torch.bridge import as_array, as_tensor
from quantemu.torch.tracing import untraced

_Prepared = TypeVar("_Prepared")
_EXPERT_PADDINGS = (1, 128)  # none, or else a multiple that every grouped operator takes


class Assignment(NamedTuple):
    """How one of a model's matrices is to run."""

    matrix: WeightMatrix
    method: Method
    # A checkpoint's weight, or each expert's gate, up and down. Without it, the module's own are rounded.
    stored: Callable[[], list[QuantizedWeight]] | None = None


class Tallies(NamedTuple):
    by_layer: dict["EmulatedLayer[Any]", Tally]
    sqnr: bool


_open_tallies: ContextVar[tuple[Tallies, ...]] = ContextVar("quantemu_tallies", default=())


@contextmanager
def tallying(tallies: Tallies) -> Iterator[None]:
    """Have the layers that run in this thread add their statistics to `tallies`."""
    token = _open_tallies.set((*_open_tallies.get(), tallies))
    try:
        yield
    finally:
        _open_tallies.reset(token)


class EmulatedLayer(Generic[_Prepared]):
    """A module on the chip. Its weights are prepared once, and again only if they change or were released."""

    is_emulated = True

    def __init__(self, assignment: Assignment, settings: Settings) -> None:
        (self.matrix, self.method, self.stored), self.settings = assignment, settings
        self.module: Any = self.matrix.module
        self.dtype = torch.bfloat16
        self._prepared: _Prepared | None = None
        self._watch: ParameterWatch | None = None
        self._figures: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None, "_watch": None}  # a copy of a tensor would lose its NZ format

    def _prepare(self) -> _Prepared:
        raise NotImplementedError

    def prepared(self) -> _Prepared:
        prepared = self._prepared
        if prepared is None or (self._watch is not None and self._watch.changed()):
            first: Any = next(self.module.parameters(), None)
            if self.stored is None and (first.device.type != "cpu" or not first.is_floating_point()):
                raise StudyError(f"{self.matrix.name} must hold floats on the CPU, got {first.dtype} on {first.device}")
            self.dtype = getattr(torch, self.settings.dtype or layer_dtype(first.dtype))
            with reading(self.matrix.name), torch.no_grad(), torch.autocast("cpu", enabled=False), unwatched():
                prepared = self.settings.on_chip(self._prepare)
            self._watch = None if self.stored else ParameterWatch(self.module)
            self._prepared = prepared
        return prepared

    def release(self) -> None:
        """Let go of the prepared weights, and of the module's."""
        if self._watch is not None:
            self._watch.close()
        self._prepared = self._watch = None

    def describe(self, fused: bool) -> Layer:
        matrix, status = self.matrix, "fused" if fused else "emulated"
        return Layer(name=matrix.name, k=matrix.k, n=matrix.n, status=status, **self._figures)  # type: ignore[arg-type]

    def _record(self, weights: list[QuantizedWeight], deployed: bool, notes: list[str], **figures: int) -> None:
        self._figures = {"method": self.method.name if deployed else "", "note": "; ".join(notes), **figures}
        if losses := [weight.losses for weight in weights if weight.losses is not None]:
            saturated, underflowed = np.sum(losses, axis=0) / (self.matrix.k * self.matrix.n)
            self._figures |= {"weight_saturation": saturated, "weight_underflow": underflowed}

    def check_input(self, x: Tensor) -> None:
        k = self.matrix.k
        if not (x.ndim and x.shape[-1] == k and x.is_floating_point()):
            raise StudyError(f"{self.matrix.name} takes floats of shape (..., {k}), got {x.dtype} {tuple(x.shape)}")

    def _tally(self, y: Tensor, exact: Callable[[], Tensor], **counts: int) -> None:
        """Add one call to the open tallies. A checkpoint has no float layer to compare with."""
        tally = Tally(nonfinite_outputs=int(y.numel() - y.isfinite().count_nonzero()), **counts)
        with_sqnr = tally
        if self.stored is None and any(tallies.sqnr for tallies in _open_tallies.get()):
            with torch.no_grad(), torch.autocast("cpu", enabled=False), unwatched():
                expected = exact().float()
                with_sqnr += Tally(signal=_energy(expected), noise=_energy(expected - y), compared=y.numel())
        for by_layer, sqnr in _open_tallies.get():
            by_layer[self] = by_layer.get(self, Tally()) + (with_sqnr if sqnr else tally)


class EmulatedLinear(EmulatedLayer[Product]):
    multiple = 1  # of k and n, beyond what the mode needs

    def _prepare(self) -> Product:
        module, method = self.module, self.method
        (weight,) = self.stored() if self.stored else [round_weight(weight_of(module), module.bias, method, self.dtype)]
        return self._recorded(weight, Product(weight, method, self.settings.chip, self.dtype, self.multiple))

    def _recorded(self, weight: QuantizedWeight, product: Product) -> Product:
        self._record([weight], self.method.linear, product.notes, padded_k=product.k, padded_n=product.n)
        return product

    @untraced
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        return _by_rows(self.run, x, self, self.matrix.n)

    def half_rows(self, x: Tensor) -> Array:
        """Return the input as 16-bit rows. Each step that NumPy can take costs less there than in PyTorch."""
        return as_array(x.to(self.dtype)).reshape(-1, self.matrix.k)

    def run(self, x: Tensor) -> Array:
        quantized, y = self.settings.on_chip(self.prepared().apply, self.half_rows(x))
        if _open_tallies.get():
            self.measure(x, quantized, y)
        return y

    def measure(self, x: Tensor, quantized: Activations, y: Array) -> None:
        """Tally one call: `x` became `quantized`, and gave `y`."""
        rows, module = x.reshape(-1, self.matrix.k), self.module

        def exact() -> Tensor:
            bias = None if module.bias is None else module.bias.float()
            return nn.functional.linear(rows.float(), weight_of(module).float(), bias)

        saturated, underflowed = self.prepared().count_losses(as_array(rows.to(self.dtype).float()), quantized)
        self._tally(as_tensor(y), exact, inputs=rows.numel(), saturated=saturated, underflowed=underflowed)


class EmulatedExperts(EmulatedLayer[Callable[[Tensor, Tensor, Tensor], Tensor]]):
    """All of a layer's routed experts. The model's own router chooses among them."""

    def _prepare(self) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        module, method, chip = self.module, self.method, self.settings.chip
        experts: list[Expert]
        if self.stored:
            parts = self.stored()
            experts = [(joined(parts[at : at + 2]), parts[at + 2]) for at in range(0, len(parts), 3)]
        else:
            experts = [
                (round_weight(gate_up, None, method, self.dtype), round_weight(down, None, method, self.dtype))
                for gate_up, down in zip(module.gate_up_proj, module.down_proj, strict=True)
            ]
        weights = [weight for expert in experts for weight in expert]
        if not method.expert_chips:
            separate = SeparateExperts(experts, method, chip, self.dtype, module._apply_gate)
            self._record(weights, False, ["each expert runs as linear layers", *separate.notes])
            return separate
        config, refusal = getattr(module, "config", None), ""
        limit = swiglu_limit(module._apply_gate, config)
        unfused = npu_swiglu if limit == 0 else module._apply_gate
        for activation, multiple in itertools.product(
            [unfused] if limit is None else [limit, unfused], _EXPERT_PADDINGS
        ):
            try:  # the operators know their own limits, so one token finds out whether they take these shapes
                grouped = GroupedExperts(experts, method, chip, self.dtype, activation, multiple)
                grouped(torch.ones(1, self.matrix.k, dtype=self.dtype), torch.zeros(1, 1), torch.ones(1, 1))
            except NpuError as error:
                refusal = error.message
                continue
            deployed, notes = chip in method.expert_chips, grouped.notes
            if not deployed:
                notes.append(f"vllm-ascend cannot run {method.name} experts on {chip}")
            if activation is unfused:  # which vllm-ascend can do with INT8 activations
                is_known = limit == 0 or "gelu" in str(getattr(config, "hidden_act", ""))
                deployed = deployed and is_known and method.activations is INT8
                why = "it is not SwiGLU" if limit is None else "the fused operator refuses these sizes"
                notes.append(f"the activation is a step of its own, as {why}")
            self._record(weights, deployed, notes)
            return grouped
        raise StudyError(f"the chip cannot run these experts: {refusal}")

    @untraced
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, experts = hidden_states, self.prepared()
        self.check_input(x)
        if not x.numel():
            return torch.empty_like(x)
        rows = x.detach().reshape(-1, self.matrix.k)
        y = self.settings.on_chip(experts, rows.to(self.dtype), top_k_index, top_k_weights.detach())
        if _open_tallies.get():
            self._tally(y, lambda: type(self.module).forward(self.module, rows, top_k_index, top_k_weights))
        return _like_input(as_array(y), x)


class _GeluLinear(EmulatedLinear):
    def _prepare(self) -> Product:
        product = GeluProduct(weight_of(self.module), self.module.bias, self.method, self.settings.chip, self.dtype)
        return self._recorded(product.weight, product)


class EmulatedGeluMlp:
    """The grouped GELU operator with one expert, whose MX output goes straight into the down-projection."""

    def __init__(self, up: Assignment, down: Assignment, settings: Settings) -> None:
        self.layers = _GeluLinear(up, settings), EmulatedLinear(down, settings)
        self.layers[1].multiple = GELU_MULTIPLE

    @untraced
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        return _by_rows(self._run, x, self.layers[0], self.layers[1].matrix.n)

    def _run(self, x: Tensor) -> Array:
        up, down = self.layers
        product, on_chip = up.prepared(), up.settings.on_chip
        assert isinstance(product, GeluProduct)
        quantized = on_chip(product.quantize, up.half_rows(x))
        hidden = on_chip(product.activate, quantized)
        y = on_chip(down.prepared().multiply, hidden)
        if _open_tallies.get():
            # The fused operator never shows its sums, so they are computed again to measure the halves apart.
            sums = on_chip(product.multiply, quantized)
            up.measure(x, quantized, sums)
            down.measure(nn.functional.gelu(as_tensor(sums), approximate="tanh"), hidden, y)
        return y


class EmulatedSharedExpert:
    """A SwiGLU MLP beside quantized experts, in which vllm-ascend fuses the activation with the next quantizer."""

    def __init__(self, gate: Assignment, up: Assignment, down: Assignment, settings: Settings, limit: float) -> None:
        self.layers = tuple(EmulatedLinear(assignment, settings) for assignment in (gate, up, down))
        self._limit = limit

    @untraced
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        return _by_rows(self._run, x, self.layers[0], self.layers[2].matrix.n)

    def _run(self, x: Tensor) -> Array:
        gate, up, down = self.layers
        products = [layer.prepared() for layer in self.layers]
        hidden, y = gate.settings.on_chip(self._calls, gate.half_rows(x), *products)
        if _open_tallies.get():
            down.measure(nn.functional.silu(as_tensor(gate.run(x)).float()) * as_tensor(up.run(x)), hidden, y)
        return y

    def _calls(self, x: Array, gate: Product, up: Product, down: Product) -> tuple[Activations, Array]:
        quantized = gate.quantize(x)
        if gate.method.weights is INT8:
            sums, scales = zip(gate.integer_sums(quantized), up.integer_sums(quantized), strict=True)
            token_scale = as_tensor(np.asarray(quantized[1]))
            codes, scale = swiglu_to_int8(torch.cat(sums, 1), torch.cat(scales), token_scale, self._limit)
        else:
            halves = [
                nn.functional.pad(as_tensor(half.multiply(quantized)), (0, -down.k % (2 * MX_BLOCK)))
                for half in (gate, up)
            ]
            codes, scale = swiglu_to_mxfp8(torch.cat(halves, 1), self._limit)
        hidden = as_array(codes)[:, : down.k], as_array(scale)
        return hidden, down.multiply(hidden)


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise go round the layer and give wrong gradients."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise StudyError("an emulated layer has no gradient; undo the swap to train")


def _by_rows(run: Callable[[Tensor], Array], x: Tensor, first: EmulatedLinear, outputs: int) -> Tensor:
    """Apply layers, of which `first` reads the input, along the last axis of x."""
    first.check_input(x)
    if not x.numel():
        return x.new_empty((*x.shape[:-1], outputs))
    if most := first.settings.rows_per_call:
        return _like_input(np.concatenate([run(rows) for rows in x.reshape(-1, x.shape[-1]).split(most)]), x)
    return _like_input(run(x), x)


def _like_input(rows: Array, x: Tensor) -> Tensor:
    y = as_tensor(np.ascontiguousarray(rows).reshape(*x.shape[:-1], -1)).to(x.dtype)
    if torch.is_grad_enabled():
        y = _NoGradient.apply(y.requires_grad_(), x)  # type: ignore[no-untyped-call]
    return y


def _energy(rows: Tensor) -> float:
    return float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())
