"""The pytest plugin. pytest loads it on every run, so it lives outside quantemu and imports nothing until asked."""

from collections.abc import Iterator
from types import ModuleType

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("quantemu").addoption(
        "--quantemu-force",
        action="store_true",
        help="let the quantemu_torch_npu fixture hide a real or mocked torch_npu",
    )


@pytest.fixture
def quantemu_torch_npu(request: pytest.FixtureRequest) -> Iterator[ModuleType]:
    """Make `import torch_npu` give quantemu's CPU stand-in during this test, and return the stand-in."""
    from quantemu.torch import installed

    with installed(force=request.config.getoption("quantemu_force")) as stand_in:
        yield stand_in
