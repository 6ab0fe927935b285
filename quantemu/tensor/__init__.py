"""Tensors as operators see them: a description that phase 1 checks, and data that phase 2 reads or writes."""
# ruff: noqa: F401

from quantemu.tensor.arguments import (
    TensorLike,
    as_bool,
    as_dtype,
    as_float,
    as_group_size,
    as_int,
    as_ints,
    as_str,
    as_tensor,
    as_tensor_list,
    required,
)
from quantemu.tensor.data import Tensor, as_bytes
from quantemu.tensor.descriptor import TensorDesc, describe, dtype_of, pending_nz, relabelled
from quantemu.tensor.output import OutputBuffer
from quantemu.tensor.weight import NzWeight
