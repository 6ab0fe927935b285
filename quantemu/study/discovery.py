"""Finding a model's weight matrices, and the parts of it that run as one."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantemu.study.errors import StudyError

# Their parameters have two axes or more, but are not the matrices of linear layers.
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)
_GELU_TOLERANCE = 1e-3  # the erf form is within half of this of the chip's tanh form
_ROUTERS = ("gate", "router", "shared_expert_gate")  # beside a module named "experts"
# vLLM joins each of these into one matrix.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))


class WeightMatrix(NamedTuple):
    """A linear layer, all of one layer's experts, or a matrix that is applied in some other way."""

    names: list[str]  # more than one if the module is shared, or has several parameters
    k: int
    n: int
    module: nn.Module | None  # None if it is not applied by a layer that can be swapped
    is_router: bool = False
    is_experts: bool = False

    @property
    def name(self) -> str:
        return self.names[0]


def weight_of(module: nn.Module) -> torch.Tensor:
    """Return a Linear's or a Conv1D's weight as (n, k)."""
    weight: Any = module.weight
    matrix: torch.Tensor = weight if isinstance(module, nn.Linear) else weight.T
    return matrix


def _is_experts(module: nn.Module) -> bool:
    """Whether it is Transformers' usual stack of gated MLPs without biases."""
    axes = {name: parameter.ndim for name, parameter in module.named_parameters()}
    usual = {"is_concatenated": True, "is_transposed": False, "has_post_expert_norm": False}
    return (
        axes == {"gate_up_proj": 3, "down_proj": 3}
        and hasattr(module, "_apply_gate")
        and all(getattr(module, flag, value) == value for flag, value in usual.items())
    )


def find_matrices(model: nn.Module, head: bool) -> list[WeightMatrix]:
    """Return every weight matrix, in the model's order. The output head is left out unless `head` is set."""
    if not isinstance(model, nn.Module):
        raise StudyError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    get_head = getattr(model, "get_output_embeddings", None)
    left_out = get_head() if callable(get_head) and not head else None
    # Attention reads this layer's weight without calling it.
    never_called = {module.out_proj for module in names if isinstance(module, nn.MultiheadAttention)}
    mixtures = [dict(module.named_children()) for module in names if "experts" in module._modules]
    routers = {
        part for children in mixtures for name in _ROUTERS if name in children for part in children[name].modules()
    }
    matrices = []
    for module, aliases in names.items():
        if module is left_out or isinstance(module, (*_NOT_LINEAR, nn.utils.parametrize.ParametrizationList)):
            continue
        own = dict(module.named_parameters(aliases[0], recurse=False))
        if any(map(nn.parameter.is_lazy, own.values())):
            raise StudyError(f"{aliases[0] or 'the model'} is lazy, and has no weights yet; run the model once first")
        aliases = [alias or type(module).__name__ for alias in aliases]
        if _is_plain_linear(module) and module not in never_called:
            n, k = weight_of(module).shape
            matrices.append(WeightMatrix(aliases, k, n, module, module in routers))
        elif own and _is_experts(module):
            k = module.get_parameter("gate_up_proj").shape[-1]
            n = sum(parameter.numel() for parameter in own.values()) // k
            matrices.append(WeightMatrix([*aliases, *own], k, n, module, is_experts=True))
        else:
            matrices += [
                WeightMatrix([name], parameter.shape[-1], parameter.shape[:-1].numel(), None, module in routers)
                for name, parameter in own.items()
                if sum(size > 1 for size in parameter.shape) > 1
            ]
    return matrices


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether its forward is x @ weight + bias and nothing more."""
    own_forward = vars(module).get("forward")
    return (
        isinstance(module, nn.Linear | Conv1D)
        and (own_forward is None or getattr(own_forward, "is_emulated", False))
        and weight_of(module).numel() > 0
        and (type(module).forward in (nn.Linear.forward, Conv1D.forward) or _computes_a_product(module))
    )


def _computes_a_product(module: nn.Module) -> bool:
    """Judge a subclass with its own forward by running a small copy. Any quantizer or clamp in it would show."""
    if module._modules or module._buffers or not set(module._parameters) <= {"weight", "bias"}:
        return False
    x, weight = torch.linspace(-900, 700, 30).reshape(2, 3, 5), torch.linspace(-9, 11, 35).reshape(7, 5)
    small, bias = copy.copy(module), None if module.bias is None else torch.linspace(-50, 60, 7)
    vars(small).update(_parameters={"weight": weight, "bias": bias}, in_features=5, out_features=7)
    try:
        return torch.allclose(type(module).forward(small, x), nn.functional.linear(x, weight, bias), atol=0.01)
    except Exception:  # whatever it raises on such an input, it is something else
        return False


def matching(matrices: Sequence[WeightMatrix], patterns: Sequence[str], argument: str) -> set[str]:
    """Return the name of each matrix in which a pattern matches a run of whole dotted parts."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {m.name for m in matrices if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in m.names)}
        if not found:
            examples = ", ".join(matrix.name for matrix in matrices[:4])
            raise StudyError(
                f"{argument} pattern {pattern!r} matches no layer; names look like {examples}, and the output head "
                "counts only with head (--head)"
            )
        matched |= found
    return matched


def group_of(name: str) -> str:
    """Return a name for the layers that must share a type with this one, as in "mlp.{gate_proj,up_proj}"."""
    parent, dot, last = name.rpartition(".")
    return next((f"{parent}{dot}{{{','.join(group)}}}" for group in _JOINED if last in group), name)


def swiglu_limit(gate: Any, config: Any) -> float | None:
    """Return the limit, 0 for none, under which `gate` is SwiGLU of its input's halves; or None if it is not."""
    sums = torch.linspace(-40, 40, 256)
    for limit in (0.0, float(getattr(config, "swiglu_limit", None) or 0)):
        left, right = sums.clamp(max=limit or 99), sums.flip(0).clamp(-(limit or 99), limit or 99)
        if torch.allclose(gate(torch.cat([sums, sums.flip(0)])[None]), nn.functional.silu(left) * right, atol=1e-5):
            return limit
    return None


def find_shared_experts(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield each SwiGLU MLP that every token passes through, with the routed experts beside it."""
    for module in model.modules():
        children = module._modules
        shared: Any = children.get("shared_expert") or children.get("shared_experts")
        experts = children.get("experts")
        if experts is not None and shared is not None and "forward" not in vars(shared):
            parts, x = dict(shared.named_children()), torch.linspace(-9, 9, 64)
            activation = getattr(shared, "act_fn", None)
            is_mlp = set(parts) - {"act_fn"} == {"gate_proj", "up_proj", "down_proj"} and callable(activation)
            if is_mlp and torch.allclose(shared.act_fn(x), nn.functional.silu(x), atol=1e-5):
                yield shared, experts


class Mlp(NamedTuple):
    module: nn.Module
    up: nn.Module
    down: nn.Module


def find_gelu_mlps(model: nn.Module, layers: set[nn.Module]) -> Iterator[Mlp]:
    """Yield the modules that compute down(gelu(up(x))), with both projections among `layers`."""
    for module in model.modules():
        inner = [child for child in module.modules() if child in layers]
        if len(inner) == 2 and set(inner) <= set(module.children()) and "forward" not in vars(module):
            candidates = (Mlp(module, *inner), Mlp(module, *reversed(inner)))
            if mlp := next(filter(_is_gelu_mlp, candidates), None):
                yield mlp


def _is_gelu_mlp(mlp: Mlp) -> bool:
    """Judge by running it, since neither names nor types tell a residual, a gate or a clipped GELU from the plain."""
    up_weight, down_weight = weight_of(mlp.up), weight_of(mlp.down)
    if up_weight.shape[0] != down_weight.shape[1] or len(inspect.signature(mlp.module.forward).parameters) != 1:
        return False
    x = up_weight.new_ones((1, 64, up_weight.shape[1]))
    sums = torch.linspace(-12, 12, 64 * up_weight.shape[0]).reshape(1, 64, -1).to(x.dtype)
    answer = torch.linspace(-50, 50, 64 * down_weight.shape[0]).reshape(1, 64, -1).to(x.dtype)
    seen: list[torch.Tensor] = []

    def stand_in(result: torch.Tensor) -> object:
        def forward(given: torch.Tensor) -> torch.Tensor:
            seen.append(given)
            return result.clone()

        return forward

    training = {module: module.training for module in mlp.module.modules()}
    vars(mlp.up)["forward"], vars(mlp.down)["forward"] = stand_in(sums), stand_in(answer)
    try:
        with torch.no_grad():
            result = mlp.module.eval().forward(x.clone())
    except Exception:  # whatever it raises on such an input, it is something else
        return False
    finally:
        del mlp.up.forward, mlp.down.forward
        for module, mode in training.items():
            module.training = mode
    expected = nn.functional.gelu(sums, approximate="tanh")
    rounding = 2 * torch.finfo(x.dtype).eps
    return (
        isinstance(result, torch.Tensor)
        and [given.shape for given in seen] == [x.shape, sums.shape]
        and torch.equal(seen[0], x)
        and torch.equal(result, answer)
        and torch.allclose(seen[1], expected, rtol=rounding, atol=_GELU_TOLERANCE + rounding)
    )
