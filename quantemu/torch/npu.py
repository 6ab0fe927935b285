"""torch.npu. Every operator has finished when it returns, so streams and events have nothing to do."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from quantemu.chips import current_target

# Each SoC's device name and torch_npu's number for it.
_MODELS = {
    "Ascend910B": ("Ascend910B1", 220),
    "Ascend910_93": ("Ascend910_9391", 250),
    "Ascend950": ("Ascend950PR", 260),
}

config = SimpleNamespace(allow_internal_format=True)


def _nothing(*args: object, **kwargs: object) -> None:
    """Do nothing: the emulated device has no such state."""


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        return 0.0


class Stream(nullcontext["Stream"]):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(self)

    wait_event = wait_stream = synchronize = _nothing

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


ExternalEvent = Event
_STREAM = Stream()

set_device = set_stream = set_compile_mode = set_option = synchronize = init = _nothing
empty_cache = reset_peak_memory_stats = manual_seed = manual_seed_all = set_rng_state = _nothing
stream = device = nullcontext


def current_stream(device: object = None) -> Stream:
    return _STREAM


default_stream = current_stream


def is_available() -> bool:
    """Return False. Told otherwise, PyTorch, transformers and accelerate call NPU kernels that are not emulated."""
    return False


def is_current_stream_capturing() -> bool:
    return False


is_initialized = _is_in_bad_fork = is_current_stream_capturing


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def get_device_name(device: object = None) -> str:
    return _MODELS[current_target().soc][0]


def get_soc_version() -> int:
    return _MODELS[current_target().soc][1]


def get_rng_state(device: object = None) -> torch.Tensor:
    """Return the CPU generator's state, from which the device's random numbers come too."""
    return torch.get_rng_state()
