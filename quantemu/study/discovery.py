"""Finding a model's linear layers and GELU MLPs."""

import inspect
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from quantemu.study.errors import StudyError
from quantemu.study.layers import EmulatedLinear, weight_of

# Their parameters have two axes or more, but are not the matrices of linear layers.
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)
_GELU_TOLERANCE = 1e-3  # the erf form is within half of this of the chip's tanh form


class Matrix(NamedTuple):
    names: list[str]  # more than one if the module is shared
    k: int
    n: int
    module: nn.Module | None  # None if it is not applied by a layer that can be swapped


class Mlp(NamedTuple):
    module: nn.Module
    up: nn.Module
    down: nn.Module


def find_matrices(model: nn.Module, head: bool) -> list[Matrix]:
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
    matrices = []
    for module, aliases in names.items():
        if module is left_out or isinstance(module, (*_NOT_LINEAR, nn.utils.parametrize.ParametrizationList)):
            continue
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise StudyError(f"{aliases[0] or 'the model'} is lazy, and has no weights yet; run the model once first")
        if _is_plain_linear(module) and module not in never_called:
            n, k = weight_of(module).shape
            matrices.append(Matrix([alias or type(module).__name__ for alias in aliases], k, n, module))
            continue
        for name, parameter in module.named_parameters(aliases[0], recurse=False):
            if sum(size > 1 for size in parameter.shape) > 1:
                matrices.append(Matrix([name], parameter.shape[-1], parameter.numel() // parameter.shape[-1], None))
    return matrices


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether its forward is x @ weight + bias and nothing more."""
    own_forward = vars(module).get("forward")
    return (
        isinstance(module, nn.Linear | Conv1D)
        and type(module).forward in (nn.Linear.forward, Conv1D.forward)
        and (own_forward is None or isinstance(own_forward, EmulatedLinear))
        and weight_of(module).numel() > 0
    )


def matching(matrices: Sequence[Matrix], patterns: Sequence[str], argument: str) -> set[str]:
    """Return the first name of each matrix in which a pattern matches a run of whole dotted parts."""
    matched: set[str] = set()
    for pattern in patterns:
        found = {m.names[0] for m in matrices if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in m.names)}
        if not found:
            examples = ", ".join(matrix.names[0] for matrix in matrices[:4])
            raise StudyError(
                f"{argument} pattern {pattern!r} matches no layer; names look like {examples}, and the output head "
                "counts only with head (--head)"
            )
        matched |= found
    return matched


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
