"""`torch.ops._C_ascend`: vllm-ascend's own builds of the vendor's kernels."""
