"""A stand-in for torch_npu's quantized operators, on CPU tensors."""

from quantemu.torch.bridge import as_array, as_tensor

__all__ = ["as_array", "as_tensor"]
