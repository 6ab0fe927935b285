"""Moved to quantemu.io.dtypes."""

from quantemu.io.dtypes import dtype_name, is_integer

__all__ = ["dtype_name", "is_integer"]
