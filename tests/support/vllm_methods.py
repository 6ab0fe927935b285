"""vllm-ascend's quantization methods as functions of a checkpoint's tensors. Choose the SoC before importing this."""

import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from support import vllm_stub

# isort: split
import vllm_ascend.ops  # noqa: F401
from vllm_ascend.ascend_config import init_ascend_config
from vllm_ascend.ascend_forward_context import MoECommType
from vllm_ascend.ops.fused_moe.moe_comm_method import AllGatherCommImpl
from vllm_ascend.quantization.methods import get_scheme_class


def _method(name, kind, dtype, options, *arguments):
    vllm_stub.config.model_config.dtype = dtype
    vllm_stub.config.additional_config = {"refresh": True, **(options or {})}
    init_ascend_config(vllm_stub.config)
    # With one card there is no group to ask for, which the methods learn from an AttributeError.
    with mock.patch("vllm_ascend.distributed.parallel_state._MC2", SimpleNamespace()):
        return get_scheme_class(name, kind)(*arguments)


def _loaded(method, parameters, tensors, **attributes):
    """Copy the tensors into the parameters that the method declares, as vllm's loader does. Others are zero."""
    layer = torch.nn.Module()
    for name, parameter in parameters.items():
        if isinstance(parameter, torch.Tensor):
            parameter.view(torch.uint8).zero_()
            if name in tensors:
                parameter.copy_(tensors[name].reshape(parameter.shape))
            layer.register_parameter(name, torch.nn.Parameter(parameter.npu(), requires_grad=False))
    vars(layer).update(attributes)
    method.process_weights_after_loading(layer)
    return layer


def linear(name, tensors, n, k, dtype=torch.bfloat16, kind="linear", arguments=(), options=None, **attributes):
    """Return f(x, bias=None) for a method such as "W8A8_DYNAMIC". `tensors` has "weight", "weight_scale" and so on."""
    method = _method(name, kind, dtype, options, *arguments)
    parameters = method.get_weight(k, n, dtype) | method.get_pertensor_param(dtype)
    parameters |= method.get_perchannel_param(n, dtype) | method.get_pergroup_param(k, n, dtype)
    layer = _loaded(method, parameters, tensors, params_dtype=dtype, prefix="layer", **attributes)
    return lambda x, bias=None: method.apply(layer, x.npu(), bias, 0)


def experts(name, tensors, count, hidden, intermediate, dtype=torch.bfloat16, kind="moe", options=None, limit=0.0):
    """Return f(x, weights, ids) for a method's experts. `tensors` has "w13_weight", "w2_weight_scale" and so on."""
    method = _method(name, kind, dtype, options)
    sizes = (count, intermediate, hidden, dtype)
    layer = _loaded(
        method,
        method.get_weight(*sizes) | method.get_dynamic_quant_param(*sizes),
        tensors,
        **dict.fromkeys(["ascend_expert_map", "ascend_mc2_mask", "ascend_pertoken_scale"]),
        global_redundant_expert_num=0,
        apply_router_weight_on_input=False,
        activation=vllm_stub.MoEActivation.SILU,
        swiglu_limit=limit,
    )

    def forward(x, weights, ids):
        top_k = ids.shape[1]
        moe = SimpleNamespace(experts_per_token=top_k, num_experts=count, num_local_experts=count, swiglu_limit=limit)
        vars(vllm_stub.forward_context).update(
            moe_comm_type=MoECommType.ALLGATHER, moe_comm_method=AllGatherCommImpl(moe)
        )
        if "router_logits" not in inspect.signature(method.apply).parameters:
            return method.apply(layer, x.npu(), weights, ids.int(), None, None).routed_out
        # Releases up to 0.23 choose the experts inside the method.
        chosen = {"num_experts": count, "custom_routing_function": lambda **_: (weights, ids)}
        return method.apply(layer, x.npu(), torch.zeros(len(x), count), top_k, False, **chosen).routed_out

    return forward
