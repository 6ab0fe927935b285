"""Stubs of vllm and triton: enough to import vllm-ascend unchanged, and to run its methods on one card.

Importing this module installs them for the rest of the process, with quantemu's torch_npu.
"""

import enum
import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

import quantemu.torch
from quantemu.layouts import ceil_div

config = MagicMock(name="vllm_config", additional_config={}, use_v2_model_runner=False)
config.kv_transfer_config = config.speculative_config = None
config.quant_config.quant_description = {}
config.model_config.configure_mock(dtype=torch.bfloat16, max_model_len=1024, enforce_eager=True)
config.scheduler_config.max_num_batched_tokens = 1024
config.cache_config.block_size = 128
config.parallel_config.configure_mock(
    tensor_parallel_size=1,
    pipeline_parallel_size=1,
    data_parallel_size=1,
    prefill_context_parallel_size=1,
    decode_context_parallel_size=1,
    enable_expert_parallel=False,
)
forward_context = SimpleNamespace()
MoEActivation = enum.Enum("MoEActivation", ["SILU", "GELU", "GELU_TANH", "SWIGLUOAI", "SWIGLUSTEP"])
_operators = torch.library.Library("vllm", "FRAGMENT")


def _register_operator(op_name, op_func, mutates_args=(), **_):
    _operators.define(op_name + torch.library.infer_schema(op_func, mutates_args=mutates_args or ()))
    _operators.impl(op_name, op_func, "CPU")


class _Logger(logging.Logger):
    debug_once = info_once = warning_once = logging.Logger.debug


_NAMES = {
    "__version__": "0.23.0",
    "HAS_TRITON": False,
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_USE_V2_MODEL_RUNNER": False,
    "VLLM_CONFIGURE_LOGGING": False,
    "MoEActivation": MoEActivation,
    "cdiv": ceil_div,
    "direct_register_custom_op": _register_operator,
    "get_current_vllm_config": lambda: config,
    "get_forward_context": lambda: forward_context,
    "get_tensor_model_parallel_world_size": lambda: 1,
    "logger": _Logger("vllm", logging.INFO),
}


class _AnyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, MagicMock(name=name))
        return getattr(cls, name)

    def __getitem__(cls, _):
        return cls


class _StubModule(ModuleType):
    def __getattr__(self, name):
        if name in _NAMES:
            return _NAMES[name]
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "envs":
            return _StubModule("vllm.envs")
        is_class = name[0].isupper() and not name.isupper()
        setattr(self, name, _AnyClass(name, (), {}) if is_class else MagicMock(name=name))
        return getattr(self, name)


class _StubFinder:
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ("vllm", "triton") else None

    def create_module(self, spec):
        return _StubModule(spec.name)

    def exec_module(self, module):
        pass


import torch._dynamo  # noqa: E402  It must find that there is no triton before it meets the stub.

sys.meta_path.insert(0, _StubFinder())
quantemu.torch.install()
