"""Moved to quantemu.cases.specs and quantemu.io."""

from quantemu.cases.specs import parse_spec as parse_entry
from quantemu.io import with_home

__all__ = ["parse_entry", "with_home"]
