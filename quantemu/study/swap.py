"""Swapping a model's linear layers for emulated ones, and back."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from quantemu.study.discovery import Matrix, find_gelu_mlps, find_matrices, matching
from quantemu.study.errors import StudyError
from quantemu.study.layers import EmulatedLinear, EmulatedMlp, Tallies, tallying
from quantemu.study.records import Layer, Tally
from quantemu.study.schemes import find_scheme
from quantemu.study.settings import Names, Settings, choose_settings, chosen_socs, socs_for
from quantemu.study.summary import emulated_share, with_figures


class Meter:
    """The statistics of the calls made inside `Swap.measure`."""

    def __init__(self, swap: "Swap") -> None:
        self._swap = swap
        self._tallies: Tallies = {}

    def tallies(self) -> dict[str, Tally]:
        return {layer.name: tally for layer, tally in self._tallies.items() if self._swap.owns(layer)}

    def layers(self) -> list[Layer]:
        """Return each layer with its SQNR, saturation and underflow so far."""
        return with_figures(self._swap.layers, self.tallies())


class Swap:
    """The emulated layers of one model. As a context manager, it undoes itself at the end of the block.

    Each module stays in place with its parameters and hooks, and only its `forward` is replaced.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self._matrices = find_matrices(model, settings.head)
        names = choose_layers(self._matrices, settings)
        forwards: dict[nn.Module, EmulatedLinear | EmulatedMlp] = {}
        self._emulated: dict[nn.Module, EmulatedLinear] = {}
        if settings.scheme.fuse_gelu:
            for module, up, down in find_gelu_mlps(model, set(names)):
                mlp = forwards[module] = EmulatedMlp((names[up], up), (names[down], down), settings)
                self._emulated |= {up: mlp.up, down: mlp.down}
            if not forwards:
                raise no_mlp_error(settings)
        self._fused = set(self._emulated)
        for module, name in names.items():
            if module not in self._fused:
                self._emulated[module] = EmulatedLinear(name, module, settings, settings.limits)
        # Nothing is changed until every weight is ready.
        self._undo = ExitStack()
        for module, forward in (forwards | self._emulated).items():
            vars(module)["forward"] = forward
            self._undo.callback(vars(module).pop, "forward", None)
        self._close_fast_paths(model)

    def _close_fast_paths(self, model: nn.Module) -> None:
        """PyTorch's encoder layers skip their modules' `forward` when they run for inference, unless one has a hook."""
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoderLayer):
                self._undo.enter_context(module.linear1.register_forward_pre_hook(_do_nothing))
            if isinstance(module, nn.TransformerEncoder):
                self._undo.callback(setattr, module, "use_nested_tensor", module.use_nested_tensor)
                module.use_nested_tensor = False

    @property
    def layers(self) -> list[Layer]:
        """Every weight matrix of the model, and what became of it."""
        return [self._describe(matrix) for matrix in self._matrices]

    def _describe(self, matrix: Matrix) -> Layer:
        if matrix.module is not None and matrix.module in self._emulated:
            return self._emulated[matrix.module].describe(matrix.module in self._fused)
        unsupported = matrix.module is None
        return Layer(name=matrix.names[0], k=matrix.k, n=matrix.n, status="unsupported" if unsupported else "skipped")

    @property
    def emulated_share(self) -> float:
        """The share of the linear multiply-adds that this swap emulates."""
        return emulated_share(self.layers)

    def owns(self, layer: EmulatedLinear) -> bool:
        return self._emulated.get(layer.module) is layer

    @contextmanager
    def measure(self) -> Iterator[Meter]:
        """Gather statistics on the calls that this thread makes in the block. Each costs a float product more."""
        meter = Meter(self)
        with tallying(meter._tallies):
            yield meter

    def refresh(self) -> None:
        """Quantize the weights again, after a write that PyTorch keeps no count of, such as one through `.data`."""
        for layer in self._emulated.values():
            layer.refresh(force=True)

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> "Swap":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _do_nothing(*_: object) -> None:
    pass


def choose_layers(matrices: list[Matrix], settings: Settings) -> dict[nn.Module, str]:
    """Return the modules to emulate, with their names."""
    wanted = matching(matrices, settings.include, "include") or {matrix.names[0] for matrix in matrices}
    wanted -= matching(matrices, settings.skip, "skip")
    names = {m.module: m.names[0] for m in matrices if m.module is not None and m.names[0] in wanted}
    if not names:
        raise StudyError("no layer is left to emulate; only nn.Linear and Conv1D with their own forward can be")
    for module, name in names.items():
        if "forward" in vars(module):
            raise StudyError(f"{name} is already swapped; undo that swap first, or skip the layer")
    return names


def no_mlp_error(settings: Settings) -> StudyError:
    return StudyError(f"{settings.scheme_name} needs a linear, GELU, linear MLP among the chosen layers; use mxfp8")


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
    """Make a model's nn.Linear and Conv1D layers compute as the chip would under `scheme`, until undone.

    `soc` and `options` default to those in force, and are fixed from now on. Activations enter and leave a layer
    as `dtype`, which is by default "float16" for a float16 layer and else "bfloat16". `include` and `skip` are glob
    patterns over whole parts of layer names. A Hugging Face model's output head stays float unless `head` is set.
    """
    found = find_scheme(scheme)
    chip, *others = socs_for(found, chosen_socs(soc))
    if others:
        raise StudyError(f"soc must be one chip, got {soc!r}")
    return Swap(model, choose_settings(found, chip, options, dtype, include, skip, head))
