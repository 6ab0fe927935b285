"""Experiments for a device that settle the rules we could only infer."""

from quantemu.diagnosis.probes.folder import write_probes
from quantemu.diagnosis.probes.results import Finding, Findings, check_probes, play_probes

__all__ = ["Finding", "Findings", "check_probes", "play_probes", "write_probes"]
