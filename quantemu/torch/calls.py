"""A torch function's aclnn call: running it into new tensors, or only shaping them if the inputs hold no data."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from quantemu.errors import AclnnError
from quantemu.ops.operator import Kind, Operator
from quantemu.ops.plan import Result
from quantemu.tensor import Tensor, as_bytes, describe
from quantemu.torch.descriptors import meta_output, new_output

Returned = TypeVar("Returned")
Pair = tuple[torch.Tensor, torch.Tensor]


class AclnnCall(NamedTuple):
    """An operator's name and its phase-1 arguments, outputs included, by C name and in C order."""

    operator: str
    arguments: dict[str, Any]


def _as_they_are(*outputs: torch.Tensor) -> Any:
    return outputs if len(outputs) > 1 else outputs[0]


def with_e8m0_scale(codes: torch.Tensor, scale: torch.Tensor) -> Pair:
    return codes, scale.view(torch.float8_e8m0fnu)


class Translation(Generic[Returned]):
    """The aclnn call that a torch function makes of its arguments.

    `arguments` go by C name, begin with an input, and give an output as its DType or not at all. `finish` makes the
    function's result of the outputs. `spellings` has the caller's name for each C name that a refusal may use.
    """

    __slots__ = ("arguments", "finish", "operator", "spellings")

    def __init__(
        self,
        operator: Operator,
        arguments: dict[str, Any],
        finish: Callable[..., Returned] = _as_they_are,
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        self.operator, self.arguments, self.finish, self.spellings = operator, arguments, finish, spellings

    def run(self) -> Returned:
        first = next(iter(self.arguments.values()))
        try:
            if (first if type(first) is Tensor else first[0]).data is None:
                return self.finish(*[meta_output(result) for result in self.operator.infer(self.arguments).values()])
            plan = self.operator.plan(self.arguments, allocate=True)
            zeros, outputs, arrays = not plan.fills_outputs, [], []
            for result in plan.results.values():
                tensor, array = new_output(result, zeros)
                outputs.append(tensor)
                arrays.append(array)
            plan.compute(arrays)
        except AclnnError as error:
            raise self._explained(error) from None
        return self.finish(*outputs)

    def as_call(self) -> AclnnCall:
        """Return the call with new outputs, neither checked nor run. Outputs that can have no shape stay DTypes."""
        results: Mapping[str, Result] = {}
        with suppress(AclnnError):
            results = self.operator.infer(self.arguments)
        arguments = {}
        for parameter in self.operator.parameters:
            value = self.arguments.get(parameter.name, parameter.default)
            if result := results.get(parameter.key):
                value = Tensor(describe(result.dtype, result.shape), as_bytes(result.allocate(zeros=True), "output"))
                value = [value] if parameter.kind is Kind.OUTPUT_LIST else value
            arguments[parameter.name] = value
        return AclnnCall(self.operator.name, arguments)

    def _explained(self, error: AclnnError) -> AclnnError:
        message, spellings = f"{self.operator.name}: {error.message}", self.spellings or {}
        used = [f"{name} is {spelling}" for name, spelling in spellings.items() if re.search(rf"\b{name}\b", message)]
        return AclnnError(f"{message}. Here {', '.join(used)}" if used else message, error.status)
