"""torch_npu's SwiGLU operators."""

import torch

from quantemu.ops.swiglu.plain import SWIGLU
from quantemu.torch.calls import Translation
from quantemu.torch.descriptors import descriptor
from quantemu.torch.library import torch_function


@torch_function
def npu_swiglu(self: torch.Tensor, dim: int = -1) -> Translation[torch.Tensor]:
    """Cut a tensor in two along `dim`, and multiply SiLU of the first half by the second."""
    return Translation(SWIGLU, {"x": descriptor(self, "self"), "dim": dim})
