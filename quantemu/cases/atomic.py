"""Moved to quantemu.io.atomic."""

from quantemu.io.atomic import write_files

__all__ = ["write_files"]
