"""Noticing, at little cost for each call, that a module's parameters have changed."""

from typing import Any

from numpy.typing import NDArray
from torch import nn

from quantemu.torch.bridge import as_array

_SAMPLES = 8


def _corner_to_corner(matrix: NDArray[Any]) -> NDArray[Any]:
    row_step, column_step = ((size - 1) // _SAMPLES or 1 for size in matrix.shape)
    return matrix[::row_step, ::column_step].diagonal()


class ParameterWatch:
    """Sees a parameter replaced or updated in place. PyTorch doesn't count writes through `.data`, so a few values are
    compared too.
    """

    def __init__(self, module: nn.Module) -> None:
        # A pruned layer's mask is a buffer.
        self._tables = [table for part in module.modules() for table in (part._parameters, part._buffers)]
        # These views also keep the parameters' memory from coming back as a new one's and passing for the old.
        arrays = [as_array(parameter) for parameter in module.parameters()]
        self._samples = [_corner_to_corner(array) if array.ndim == 2 else array for array in arrays]
        self._seen = self._state()

    def _state(self) -> list[object]:
        state: list[object] = [sample.tobytes() for sample in self._samples]
        for table in self._tables:
            for parameter in table.values():
                if parameter is not None:
                    state += parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version
        return state

    def changed(self) -> bool:
        return self._state() != self._seen
