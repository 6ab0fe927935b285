"""Why a dump differs from the golden: compare it, trace one element, or ask a device which rules it follows."""

from quantemu.diagnosis.causes import Cause
from quantemu.diagnosis.comparison import Comparison, compare
from quantemu.diagnosis.differences import Difference
from quantemu.diagnosis.explanation import Explanation, explain
from quantemu.diagnosis.probes.folder import write_probes
from quantemu.diagnosis.probes.results import Finding, Findings, check_probes, play_probes

__all__ = [
    "Cause",
    "Comparison",
    "Difference",
    "Explanation",
    "Finding",
    "Findings",
    "check_probes",
    "compare",
    "explain",
    "play_probes",
    "write_probes",
]
