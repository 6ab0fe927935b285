"""Noticing, at little cost for each call, that a module's parameters have changed."""

from torch import nn

from quantemu.torch.bridge import as_array

_SAMPLES = 8


class ParameterWatch:
    """Sees a parameter replaced or updated in place. PyTorch doesn't count writes through `.data`, so a few values are
    compared too.
    """

    def __init__(self, module: nn.Module) -> None:
        self._tables = [part._parameters for part in module.modules()]
        # These views also keep the parameters' memory from coming back as a new one's and passing for the old.
        arrays = [as_array(parameter) for parameter in module.parameters()]
        lines = [array.diagonal() if array.ndim == 2 else array.reshape(-1) for array in arrays]
        self._samples = [line[:: len(line) // _SAMPLES or 1] for line in lines]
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
