"""Putting the stand-in where code written for an NPU looks for torch_npu, and taking it away again."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import ModuleType

from quantemu.torch import cann_ops_transformer, npu, testing, vllm_ascend
from quantemu.torch.device import npu_device
from quantemu.torch.library import registered_operators

_PACKAGES = {"torch_npu": sys.modules["quantemu.torch"], "cann_ops_transformer": cann_ops_transformer}
_SUBMODULES = {
    "torch_npu.npu": npu,
    **dict.fromkeys(["torch_npu.testing", "torch_npu.testing.testcase", "torch_npu.testing.common_utils"], testing),
    # vllm-ascend uses its own kernels only if it can import the extension that defines them, and their fake kernels.
    **dict.fromkeys(["vllm_ascend.vllm_ascend_C", "vllm_ascend.meta_registration"], vllm_ascend),
}
_undo = ExitStack()


def install(*, force: bool = False) -> ModuleType:
    """Make `import torch_npu` and `import cann_ops_transformer` give the stand-in, add the "npu" device, and return it.

    If either name already leads to something else, real or mocked, this raises RuntimeError unless `force` is true.
    """
    if not _is_installed():
        if not force:
            _check_nothing_is_hidden()
        uninstall()
        with ExitStack() as steps:
            for name, stand_in in (_PACKAGES | _SUBMODULES).items():
                steps.enter_context(_replaced_module(name, stand_in))
            steps.enter_context(registered_operators())
            steps.enter_context(npu_device())
            _undo.push(steps.pop_all())
    return sys.modules["torch_npu"]


def uninstall() -> None:
    """Undo `install`, and bring back whatever it hid. Modules that have imported the stand-in keep it."""
    _undo.close()


@contextmanager
def installed(*, force: bool = False) -> Iterator[ModuleType]:
    """Install the stand-in for a `with` block. If it was installed before the block, it stays."""
    was_installed = _is_installed()
    try:
        yield install(force=force)
    finally:
        if not was_installed:
            uninstall()


def _is_installed() -> bool:
    return all(sys.modules.get(name) is stand_in for name, stand_in in _PACKAGES.items())


def _check_nothing_is_hidden() -> None:
    for name, stand_in in _PACKAGES.items():
        found: object = sys.modules.get(name)
        # A bare folder of that name, such as a checkout beside the script, has no origin and is no package.
        if found is None and (spec := find_spec(name)):
            found = spec.origin
        if found is not None and found is not stand_in:
            raise RuntimeError(
                f"{name} already exists ({found}), and the stand-in won't hide it unasked. Call "
                "install(force=True), give pytest --quantemu-force, or use quantemu.torch under its own name."
            )


@contextmanager
def _replaced_module(name: str, stand_in: ModuleType) -> Iterator[None]:
    def remove_package() -> dict[str, ModuleType]:
        return {key: sys.modules.pop(key) for key in list(sys.modules) if f"{key}.".startswith(f"{name}.")}

    hidden = remove_package()
    sys.modules[name] = stand_in
    try:
        yield
    finally:
        if sys.modules.get(name, stand_in) is stand_in:
            remove_package()
            sys.modules.update(hidden)
