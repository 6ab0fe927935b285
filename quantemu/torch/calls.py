"""An aclnn call as data, and running it through the mirror."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from quantemu import aclnn
from quantemu.errors import AclnnError, Status


class AclnnCall(NamedTuple):
    """An operator's name and its phase-1 arguments, outputs included, by C name and in C order."""

    operator: str
    arguments: dict[str, Any]

    def run(self, spellings: Mapping[str, str] = MappingProxyType({})) -> None:
        """Run both phases. `spellings` gives the caller's name for each C name that a refusal may use."""
        size, executor, status = getattr(aclnn, f"{self.operator}GetWorkspaceSize")(*self.arguments.values())
        check_status(status, spellings)
        workspace = np.empty(size, np.uint8) if size else None
        check_status(getattr(aclnn, self.operator)(workspace, size, executor, None), spellings)


def check_status(status: Status, spellings: Mapping[str, str] = MappingProxyType({})) -> None:
    """Raise the mirror's most recent error if `status` is not success."""
    if status == Status.ACLNN_SUCCESS:
        return
    message = str(aclnn.aclGetRecentErrMsg()).removesuffix(f" ({status.name}, {status.value})")
    glossary = [f"{name} is {spelling}" for name, spelling in spellings.items() if re.search(rf"\b{name}\b", message)]
    raise AclnnError(f"{message}. Here {', '.join(glossary)}" if glossary else message, status)
