"""What stands in for the `forward` of a linear layer or a GELU MLP."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from quantemu.jobs import Floats
from quantemu.study.errors import StudyError
from quantemu.study.products import GeluProduct, Product
from quantemu.study.quantized import Quantized, count_losses
from quantemu.study.records import Layer, Tally
from quantemu.study.schemes import Limits
from quantemu.study.settings import Settings
from quantemu.study.watch import ParameterWatch
from quantemu.torch.bridge import as_array, as_tensor
from quantemu.torch.tracing import untraced

GROUPED_N_MULTIPLE = 64
Tallies = dict["EmulatedLinear", Tally]
_open_tallies: ContextVar[tuple[Tallies, ...]] = ContextVar("quantemu_tallies", default=())


@contextmanager
def tallying(tallies: Tallies) -> Iterator[None]:
    """Have the layers that run in this thread add their statistics to `tallies`."""
    token = _open_tallies.set((*_open_tallies.get(), tallies))
    try:
        yield
    finally:
        _open_tallies.reset(token)


def weight_of(module: nn.Module) -> Tensor:
    """Return a Linear's or a Conv1D's weight as (n, k)."""
    return module.weight if isinstance(module, nn.Linear) else module.get_parameter("weight").T


class EmulatedLinear:
    """A module's product on the chip. The weight is prepared once, and again only if it changes."""

    def __init__(
        self, name: str, module: nn.Module, settings: Settings, limits: Limits, kind: type[Product] = Product
    ) -> None:
        self.name, self.module, self.settings = name, module, settings
        self._limits, self._kind = limits, kind
        self._prepare()

    def _prepare(self) -> None:
        weight, bias = weight_of(self.module), self.module.bias
        if weight.device.type != "cpu" or not weight.is_floating_point():
            raise StudyError(f"{self.name} must hold floats on the CPU, got {weight.dtype} on {weight.device}")
        values = _floats(weight)
        if not np.isfinite(values).all():
            raise StudyError(f"{self.name} has a weight that is NaN or infinite")
        dtype = self.settings.dtype or ("float16" if weight.dtype is torch.float16 else "bfloat16")
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.n, self.k = values.shape
        with self.settings.on_chip():
            self.product = self._kind(
                values, _floats(bias) if isinstance(bias, Tensor) else None, self.settings.scheme, self._limits, dtype
            )
        self._watch = ParameterWatch(self.module)

    def refresh(self, force: bool = False) -> None:
        if force or self._watch.changed():
            self._prepare()

    @untraced
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        self.refresh()
        rows = self.rows_of(x)
        if not len(rows):
            return x.new_empty((*x.shape[:-1], self.n))
        with self.settings.on_chip():
            narrow = rows.to(self.dtype)
            quantized = self.product.quantize(as_array(narrow))
            y = as_tensor(self.product.multiply(quantized))
        if _open_tallies.get():
            self.measure(rows, narrow, quantized, y)
        return _like_input(y, x)

    def rows_of(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.k,) or not x.is_floating_point():
            raise StudyError(f"{self.name} takes floats of shape (..., {self.k}), got {x.dtype} {tuple(x.shape)}")
        return x.detach().reshape(-1, self.k)

    def measure(self, rows: Tensor, narrow: Tensor, quantized: Quantized, y: Tensor) -> None:
        """Tally one call: `rows` were rounded to `narrow` and then `quantized`, and gave `y`."""
        bias = self.module.bias
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            exact = nn.functional.linear(
                rows.float(), weight_of(self.module).float(), bias.float() if isinstance(bias, Tensor) else None
            )
            signal, noise = _energy(exact), _energy(exact - y)
        saturated, underflowed = count_losses(_floats(narrow), quantized)
        tally = Tally(
            signal=signal,
            noise=noise,
            inputs=rows.numel(),
            saturated=saturated,
            underflowed=underflowed,
            nonfinite_outputs=0 if np.isfinite(noise) else int(y.numel() - y.isfinite().sum()),
        )
        for tallies in _open_tallies.get():
            tallies[self] = tallies.get(self, Tally()) + tally

    def describe(self, fused: bool) -> Layer:
        return Layer(
            name=self.name,
            k=self.k,
            n=self.n,
            status="fused" if fused else "emulated",
            padded_k=self.product.k,
            padded_n=self.product.n,
            weight_saturation=self.product.saturated / (self.k * self.n),
            weight_underflow=self.product.underflowed / (self.k * self.n),
        )


class EmulatedMlp:
    """The grouped operator with one expert, whose MX output goes straight into the down-projection."""

    def __init__(self, up: tuple[str, nn.Module], down: tuple[str, nn.Module], settings: Settings) -> None:
        self.up = EmulatedLinear(*up, settings, replace(settings.limits, n_multiple=GROUPED_N_MULTIPLE), GeluProduct)
        self.down = EmulatedLinear(*down, settings, replace(settings.limits, k_multiple=GROUPED_N_MULTIPLE))

    @untraced
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        up, down = self.up, self.down
        up.refresh()
        down.refresh()
        rows = up.rows_of(x)
        if not len(rows):
            return x.new_empty((*x.shape[:-1], down.n))
        assert isinstance(up.product, GeluProduct)
        with up.settings.on_chip():
            narrow = rows.to(up.dtype)
            quantized = up.product.quantize(as_array(narrow))
            hidden = up.product.activate(quantized)
            y = as_tensor(down.product.multiply(hidden))
            if _open_tallies.get():
                # The fused operator never shows its sums, so they are computed again to measure the halves apart.
                sums = as_tensor(up.product.multiply(quantized))
                activated = nn.functional.gelu(sums, approximate="tanh")
                up.measure(rows, narrow, quantized, sums)
                down.measure(activated, activated.bfloat16(), hidden, y)
        return _like_input(y, x)


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise go round the layer and give wrong gradients."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise StudyError("an emulated layer has no gradient; undo the swap to train")


def _like_input(y: Tensor, x: Tensor) -> Tensor:
    y = y.to(x.dtype).contiguous().view(*x.shape[:-1], y.shape[1])
    if torch.is_grad_enabled():
        y = _NoGradient.apply(y.requires_grad_(), x)  # type: ignore[no-untyped-call]
    return y


def _floats(tensor: Tensor) -> Floats:
    array: NDArray[Any] = as_array(tensor.detach().float().contiguous())
    return array


def _energy(rows: Tensor) -> float:
    return float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())
