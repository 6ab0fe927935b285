"""The known causes of a mismatch, and the search for those that give a dump's bits."""

from quantemu.diagnosis.causes.candidate import Cause
from quantemu.diagnosis.causes.catalogue import Search, find_causes

__all__ = ["Cause", "Search", "find_causes"]
