from collections.abc import Iterable
from typing import Any

from quantemu.jobs import Job

class Unbindable(Exception): ...

class Template:
    def __init__(
        self,
        jobs: Iterable[Job],
        inputs: dict[str, Any],
        outputs: list[Any],
        derived: list[tuple[Any, ...]],
    ) -> None: ...
    def bind(self, inputs: dict[str, Any], outputs: list[Any]) -> tuple[Job, ...]: ...
