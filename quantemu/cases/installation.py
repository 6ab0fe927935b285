"""What this installation can do."""

import platform
from typing import Any

import numpy as np

import quantemu
from quantemu import _kernels, chips
from quantemu.cases.attributes import checked_soc, chosen_soc
from quantemu.cases.modes import MODES


def describe_installation(soc: str | None = None) -> dict[str, Any]:
    """Return what `quantemu info` shows. With `soc`, only that chip's modes are listed."""
    chosen = chosen_soc(soc)
    return {
        "version": 1,
        "quantemu": quantemu.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "isa": _kernels.get_isa(),
        "available_isas": list(_kernels.available_isas()),
        "threads": _kernels.get_num_threads(),
        "openmp": bool(_kernels.HAS_OPENMP),
        "soc": chosen,
        "modes": [
            {"name": mode.name, "title": mode.title, "chips": [chip.value for chip in mode.chips]}
            for mode in MODES.values()
            if not soc or chips.SOCS[checked_soc(soc)][0] in mode.chips
        ],
    }
