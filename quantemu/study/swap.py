"""Swapping a model's layers for emulated ones, and back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from quantemu.study.discovery import (
    WeightMatrix,
    find_gelu_mlps,
    find_matrices,
    find_shared_experts,
    matching,
    swiglu_limit,
)
from quantemu.study.errors import StudyError
from quantemu.study.layers import (
    Assignment,
    EmulatedExperts,
    EmulatedGeluMlp,
    EmulatedLayer,
    EmulatedLinear,
    EmulatedSharedExpert,
    Tallies,
    tallying,
)
from quantemu.study.records import Layer, Tally
from quantemu.study.schemes import W4A8_DYNAMIC, W4A8_MXFP, W8A8_DYNAMIC, read_recipe
from quantemu.study.settings import Names, Settings, as_names, chosen_dtype, chosen_options, one_soc
from quantemu.study.summary import emulated_share, with_figures

# The methods of the routed experts and of the shared one under which vllm-ascend fuses the latter.
_FUSED_SHARED_EXPERTS = {(W8A8_DYNAMIC, W8A8_DYNAMIC), (W4A8_DYNAMIC, W8A8_DYNAMIC), (W4A8_MXFP, W4A8_MXFP)}


class LayerPlan:
    """What is to become of each of a model's matrices."""

    def __init__(self, matrices: list[WeightMatrix], wanted: set[str], assignments: Sequence[Assignment]) -> None:
        self.matrices, self._wanted = matrices, wanted
        self.assignments: dict[Any, Assignment] = {each.matrix.module: each for each in assignments}

    def describe(self, matrix: WeightMatrix) -> Layer:
        """Describe a matrix, as far as is known before its weights are."""
        status: Any = "router" if matrix.is_router else "unsupported" if matrix.name in self._wanted else "skipped"
        status = "emulated" if matrix.module in self.assignments else status
        return Layer(name=matrix.name, k=matrix.k, n=matrix.n, status=status)

    @property
    def layers(self) -> list[Layer]:
        return [self.describe(matrix) for matrix in self.matrices]


def plan_recipe(model: nn.Module, settings: Settings) -> LayerPlan:
    """Give each matrix that the settings choose the method of its scheme. Routers stay float, as when deployed."""
    matrices = find_matrices(model, settings.head)
    everything = {matrix.name for matrix in matrices}
    wanted = (matching(matrices, settings.include, "include") or everything) - matching(matrices, settings.skip, "skip")
    schemes = {
        name: scheme
        for pattern, scheme in read_recipe(settings.scheme).parts
        for name in (matching(matrices, [pattern], "the scheme's") if pattern else everything) & wanted
    }
    assignments = []
    for matrix in matrices:
        if matrix.module is not None and matrix.name in schemes and not matrix.is_router:
            if "forward" in vars(matrix.module):
                raise StudyError(f"{matrix.name} is already swapped; undo that swap first, or skip the layer")
            scheme = schemes[matrix.name]
            assignments.append(Assignment(matrix, (matrix.is_experts and scheme.experts) or scheme.method))
    if not assignments:
        raise StudyError("no layer is left to emulate; only plain linear layers and stacked experts can be")
    return LayerPlan(matrices, set(schemes), assignments)


def check_fusion(model: nn.Module, plan: LayerPlan) -> None:
    """Refuse a scheme that fuses GELU if it would fuse nothing."""
    fusing = {module for module, each in plan.assignments.items() if each.method.fuses_gelu}
    if fusing and not any(find_gelu_mlps(model, fusing)):
        raise StudyError("mxfp8-fused needs a linear, GELU, linear MLP among the chosen layers; use mxfp8")


def _fused_mlps(
    model: nn.Module, assigned: dict[Any, Assignment], settings: Settings
) -> Iterator[tuple[nn.Module, EmulatedGeluMlp | EmulatedSharedExpert]]:
    if fusing := {module for module, each in assigned.items() if each.method.fuses_gelu}:
        for mlp in find_gelu_mlps(model, fusing):
            yield mlp.module, EmulatedGeluMlp(assigned[mlp.up], assigned[mlp.down], settings)
    for shared, experts in find_shared_experts(model):
        parts = [shared.gate_proj, shared.up_proj, shared.down_proj]
        if all(part in assigned for part in (experts, *parts)) and all(part.bias is None for part in parts):
            routed, (gate, up, down) = assigned[experts].method, (assigned[part] for part in parts)
            limit = swiglu_limit(experts._apply_gate, getattr(experts, "config", None))
            is_fused = (routed, gate.method) in _FUSED_SHARED_EXPERTS and settings.chip in routed.expert_chips
            if is_fused and gate.method == up.method == down.method and limit is not None:
                yield shared, EmulatedSharedExpert(gate, up, down, settings, limit)


class Meter:
    """The statistics of the calls made inside `Swap.measure`."""

    def __init__(self, swap: "Swap", tallies: Tallies) -> None:
        self._swap, self._tallies = swap, tallies

    def tallies(self) -> dict[str, Tally]:
        return {layer.matrix.name: tally for layer, tally in self._tallies.by_layer.items() if self._swap.owns(layer)}

    def layers(self) -> list[Layer]:
        """Return each layer with its SQNR, saturation and underflow so far."""
        return with_figures(self._swap.layers, self.tallies())


class Swap:
    """The emulated layers of one model. As a context manager, it undoes itself at the end of the block.

    Each module stays in place with its parameters and hooks, and only its `forward` is replaced.
    """

    def __init__(self, model: nn.Module, plan: LayerPlan, settings: Settings, lazy: bool = False) -> None:
        self._plan = plan
        mlps = dict(_fused_mlps(model, plan.assignments, settings))
        fused = {layer.module: layer for mlp in mlps.values() for layer in mlp.layers}
        self._fused = set(fused)
        self._emulated: dict[nn.Module, EmulatedLayer[Any]] = {
            module: fused.get(module) or (EmulatedExperts if each.matrix.is_experts else EmulatedLinear)(each, settings)
            for module, each in plan.assignments.items()
        }
        with ExitStack() as undo:
            undo.callback(self.release, model)
            if not lazy:
                self.refresh()
            for module, forward in {**mlps, **self._emulated}.items():
                vars(module)["forward"] = forward
                undo.callback(vars(module).pop, "forward", None)
            _close_fast_paths(model, undo)
            self._undo = undo.pop_all()

    @property
    def layers(self) -> list[Layer]:
        """Every weight matrix of the model, and what became of it."""
        return [
            self._emulated[matrix.module].describe(matrix.module in self._fused)
            if matrix.module is not None and matrix.module in self._emulated
            else self._plan.describe(matrix)
            for matrix in self._plan.matrices
        ]

    @property
    def emulated_share(self) -> float:
        """The share of the linear weights that this swap emulates."""
        return emulated_share(self.layers)

    def owns(self, layer: EmulatedLayer[Any]) -> bool:
        return self._emulated.get(layer.module) is layer

    @contextmanager
    def measure(self, sqnr: bool = True) -> Iterator[Meter]:
        """Gather statistics on the calls that this thread makes in the block. SQNR costs each a float product more."""
        tallies = Tallies({}, sqnr)
        with tallying(tallies):
            yield Meter(self, tallies)

    def refresh(self) -> None:
        """Quantize the weights again, after a write through an alias of a parameter that was taken earlier."""
        for layer in self._emulated.values():
            layer.release()
            layer.prepared()

    def release(self, part: nn.Module) -> None:
        """Free the quantized weights in a part of the model, until it next runs."""
        for module in part.modules():
            if module in self._emulated:
                self._emulated[module].release()

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> "Swap":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _close_fast_paths(model: nn.Module, undo: ExitStack) -> None:
    """PyTorch's encoder layers skip their modules' `forward` when they run for inference, unless one has a hook."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            undo.enter_context(module.linear1.register_forward_pre_hook(_do_nothing))
        if isinstance(module, nn.TransformerEncoder):
            undo.callback(setattr, module, "use_nested_tensor", module.use_nested_tensor)
            module.use_nested_tensor = False


def _do_nothing(*_: object) -> None:
    pass


def swap_layers(
    model: nn.Module,
    scheme: str,
    *,
    soc: str | None = None,
    options: Mapping[str, str | int] | None = None,
    dtype: str | torch.dtype | None = None,
    include: Names = None,
    skip: Names = None,
    head: bool = False,
) -> Swap:
    """Make a model's linear layers and experts compute as the chip would under `scheme`, until undone.

    `scheme` may be a mixed recipe, such as "w8a8+experts=w4a8". `soc` and `options` default to those in force, and are
    fixed from now on. Activations enter and leave a layer as `dtype`, which is by default "float16" for a float16
    layer and else "bfloat16". `include` and `skip` are glob patterns over whole parts of layer names. A Hugging Face
    model's output head stays float unless `head` is set.
    """
    recipe = read_recipe(scheme)
    chip = one_soc(recipe.name, recipe.chips, soc)
    settings = Settings(
        recipe.name, chip, chosen_options(options), chosen_dtype(dtype), as_names(include), as_names(skip), head
    )
    plan = plan_recipe(model, settings)
    check_fusion(model, plan)
    return Swap(model, plan, settings)
