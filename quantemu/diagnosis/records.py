"""What every JSON report has in common."""

import math
from typing import Any

from quantemu import __version__
from quantemu.cases import Case
from quantemu.chips import Options

VERSION = 1


def case_record(case: Case) -> dict[str, Any]:
    """Say what computed a report."""
    head = {"version": VERSION, "quantemu": __version__, "case": case.name, "operator": case.operator}
    return {**head, "soc": case.soc, "options": Options(**case.options)._asdict()}


def plain(value: Any) -> Any:
    """Turn named tuples into objects, and the numbers that JSON lacks into "nan", "inf" and "-inf"."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
