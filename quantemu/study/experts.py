"""One layer's experts as the chip holds them, and vllm-ascend's calls of the grouped operators on one card."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import quantemu
import quantemu.torch as npu
from quantemu.chips import ASCEND_910B, Chip
from quantemu.formats import E2M1, E4M3, INT4, INT8, DType, Format
from quantemu.layouts import pair_mx_scales
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.study.products import Product
from quantemu.study.schemes import Method
from quantemu.study.weights import QuantizedWeight, joined, pad, round_up, tile_counts
from quantemu.torch import vllm_ascend
from quantemu.torch.bridge import as_array, as_tensor

_NZ = int(Format.ACL_FORMAT_FRACTAL_NZ)
_FP8, _FP4, _E8M0 = torch.float8_e4m3fn, npu.float4_e2m1fn_x2, npu.float8_e8m0fnu
_CODE_DTYPES: dict[DType, torch.dtype | int] = {INT8: torch.int8, E4M3: _FP8, E2M1: _FP4}
_ROUTING_COPIES, _ROUTING_INT8, _ROUTING_MXFP8 = -1, 1, 3  # quant_mode of npu_moe_init_routing_v2
_COUNTS = 1  # a group list of row counts, and not of their running totals
Expert = tuple[QuantizedWeight, QuantizedWeight]  # gate and up joined, and down


class _Projection:
    """One of the two stacked weights, laid out as vllm-ascend leaves it after loading."""

    def __init__(self, weights: Sequence[QuantizedWeight], method: Method, dtype: torch.dtype) -> None:
        codes, scales = np.stack([w.codes for w in weights]), np.stack([w.scales for w in weights])
        self.correction: list[Tensor] | None = None
        if method.scaling is Scaling.MX:
            self.weight = as_tensor(quantemu.pack_fp4(codes) if method.weights is E2M1 else codes)
            if method.activations is not method.weights:
                self.weight = npu.npu_format_cast(self.weight, _NZ, customize_dtype=_FP8, input_dtype=_FP4)
            self.weight, self.scale = self.weight.mT, as_tensor(pair_mx_scales(scales, 2)).transpose(1, 2)
        elif method.weights is INT4:
            pairs = as_tensor(quantemu.pack_int4(codes.swapaxes(1, 2), np.int8))
            self.weight = npu.npu_format_cast(pairs, _NZ).view(torch.int32)
            self.scale = as_tensor(scales.view(np.uint32).astype(np.int64).reshape(len(scales), 1, -1))
            self.correction = [_correction(weights, codes, scales)]
        else:
            self.weight, self.scale = as_tensor(codes).mT.contiguous(), as_tensor(scales[..., 0])
            if method.weights is INT8:
                self.weight, self.scale = npu.npu_format_cast(self.weight, _NZ), self.scale.to(dtype)


def _correction(weights: Sequence[QuantizedWeight], codes: Any, scales: Any) -> Tensor:
    """Sum in torch, along vllm-ascend's axis, as the order decides the last bit."""
    stored = [weight.correction for weight in weights if weight.correction is not None]
    if stored:
        return as_tensor(np.stack(stored)).mT.contiguous().sum(1)
    return 8 * (as_tensor(codes.astype(np.int8)).mT.contiguous().float() * as_tensor(scales).mT).sum(1)


class GroupedExperts:
    """Routing, the gate and up projection, the down projection, and the weighted sum. Choose its chip first.

    `activation` is SwiGLU's limit, 0 for none, to fuse that with the first projection; or a function of its result.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        method: Method,
        chip: Chip,
        dtype: torch.dtype,
        activation: float | Callable[[Tensor], Tensor],
        multiple: int,
    ) -> None:
        self._method, self._chip, self._dtype, self._activation = method, chip, dtype, activation
        # For FP8 and INT4 weights, vllm-ascend asks for bfloat16 whatever the model's dtype.
        self._sum_dtype = torch.bfloat16 if method.scaling is Scaling.CHANNEL and method.weights is not INT8 else dtype
        self._count, (self._outputs, inner) = len(experts), experts[0][1].codes.shape
        self._hidden, padded_inner = round_up(self._outputs, multiple), round_up(inner, multiple)
        self.notes = []
        if (self._hidden, padded_inner) != (self._outputs, inner):
            experts = [_padded(expert, method, self._hidden, padded_inner) for expert in experts]
            self.notes.append("padded with zeros")
        self._up, self._down = (_Projection(weights, method, dtype) for weights in zip(*experts, strict=True))
        if method.weights is INT8 and dtype is torch.float16:
            self._up.scale, self._down.scale = self._up.scale.float(), self._down.scale.float()
            self.notes.append("the scale is float32, as the chip takes no float16 one")

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        method = self._method
        mode = _ROUTING_INT8 if method.activations is INT8 else _ROUTING_COPIES
        if method.scaling is Scaling.MX and method.activations is E4M3:
            mode = _ROUTING_MXFP8
        rows, places, counts, scale = npu.npu_moe_init_routing_v2(
            torch.nn.functional.pad(x, (0, self._hidden - self._outputs)),
            ids.int(),
            active_num=ids.numel(),
            expert_num=self._count,
            expert_tokens_num_type=_COUNTS,
            expert_tokens_num_flag=True,
            active_expert_range=[0, self._count],
            quant_mode=mode,
        )
        if mode == _ROUTING_MXFP8:
            scale = scale.reshape(len(scale), -1, 2)
        elif mode == _ROUTING_COPIES:
            rows, scale = self._quantize(rows)
        if callable(self._activation):
            sums = self._multiply(rows, scale, self._up, counts, self._sum_dtype)
            hidden, scale = self._quantize(self._activation(sums))
        else:
            hidden, scale = self._fused(rows, scale, counts, self._activation)
        y = self._multiply(hidden, scale, self._down, counts, self._sum_dtype)
        return npu.npu_moe_token_unpermute(y, places, probs=weights.to(self._dtype))[:, : self._outputs]

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        method = self._method
        quantizer = npu.npu_dynamic_mx_quant if method.scaling is Scaling.MX else npu.npu_dynamic_quant
        return quantizer(x, dst_type=_CODE_DTYPES[method.activations])

    def _fused(self, x: Tensor, scale: Tensor, counts: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        """Return SwiGLU of the gate and up projections, quantized."""
        method, up, ends = self._method, self._up, counts.cumsum(0)
        outputs: tuple[Tensor, ...]
        if method.weights is INT4:
            outputs = vllm_ascend.grouped_matmul_swiglu_quant_v2(
                x, [up.weight], [up.scale[:, 0]], scale, counts, weight_assist_matrix=up.correction,
                dequant_mode=0, group_list_type=_COUNTS, swiglu_limit=limit,
            )  # fmt: skip
        elif self._chip is ASCEND_910B:
            outputs = vllm_ascend.grouped_matmul_swiglu_quant_weight_nz(
                x, up.weight, up.scale.float(), scale, ends, swiglu_limit=limit
            )
        elif method.activations is not method.weights:
            sums = self._multiply(x, scale, up, counts, torch.bfloat16)
            outputs = swiglu_to_mxfp8(sums, limit)
        else:
            labels: dict[str, Any] = {"quant_dtype": x.dtype}
            if method.scaling is Scaling.MX:
                labels |= {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": _E8M0, "x_scale_dtype": _E8M0}
            if method.weights is E2M1:
                labels |= {"quant_dtype": _FP4, "x_dtype": _FP4, "weight_dtype": _FP4}
            outputs = npu.npu_grouped_matmul_swiglu_quant_v2(
                x,
                [up.weight],
                [up.scale.float() if method.weights is INT8 else up.scale],
                scale,
                ends,
                dequant_dtype=torch.float32,
                **labels,
            )
        return outputs[0], outputs[1]

    def _multiply(self, x: Tensor, scale: Tensor, by: _Projection, counts: Tensor, dtype: torch.dtype) -> Tensor:
        method = self._method
        arguments: dict[str, Any] = {"scale": [by.scale], "bias": by.correction}
        if method.scaling is Scaling.MX:
            arguments = {"scale": [by.scale], "scale_dtype": _E8M0}
            if method.activations is not method.weights:
                arguments = {"antiquant_scale": [by.scale]}
            arguments |= {
                "per_token_scale_dtype": _E8M0,
                "x_dtype": _FP4 if method.activations is E2M1 else None,
                "weight_dtype": _FP4 if method.weights is E2M1 else None,
            }
        (y,) = npu.npu_grouped_matmul(
            [x], [by.weight], per_token_scale=[scale], group_list=counts, group_list_type=_COUNTS,
            split_item=2, group_type=0, output_dtype=dtype, **arguments,
        )  # fmt: skip
        return y


def swiglu_to_mxfp8(sums: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    codes, scale, _ = vllm_ascend.npu_swiglu_group_quant(sums, None, None, _FP8, quant_mode=2, clamp_value=limit)
    return codes, scale


def swiglu_to_int8(sums: Tensor, weight_scale: Tensor, token_scale: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    return vllm_ascend.npu_dequant_swiglu_quant(
        sums, weight_scale=weight_scale, activation_scale=token_scale, quant_mode=1, swiglu_mode=1, clamp_limit=limit
    )


def _padded(expert: Expert, method: Method, hidden: int, inner: int) -> Expert:
    def grown(weight: QuantizedWeight, rows: slice, n: int, k: int) -> QuantizedWeight:
        stored = weight.correction
        return QuantizedWeight(
            pad(weight.codes[rows], n, k),
            pad(weight.scales[rows], *tile_counts(method, n, k)),
            correction=None if stored is None else pad(stored[rows], n, stored.shape[1]),
        )

    gate_up, down = expert
    half = len(gate_up.codes) // 2
    halves = [grown(gate_up, rows, inner, hidden) for rows in (slice(half), slice(half, None))]
    return joined(halves), grown(down, slice(None), hidden, inner)


class SeparateExperts:
    """Each expert as two linear layers with the model's activation between, for a method with no grouped form."""

    def __init__(
        self, experts: Sequence[Expert], method: Method, chip: Chip, dtype: torch.dtype, gate: Callable[..., Tensor]
    ) -> None:
        self._products = [[Product(weight, method, chip, dtype) for weight in expert] for expert in experts]
        self._gate = gate
        self.notes = list(dict.fromkeys(note for product in self._products[0] for note in product.notes))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros(x.shape, dtype=torch.float32)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            up, down = self._products[expert]
            hidden = self._gate(as_tensor(up.apply(as_array(x[tokens]))[1]))
            y = as_tensor(down.apply(as_array(hidden))[1])
            total.index_add_(0, tokens, y.float() * weights[tokens, slots, None].to(x.dtype))
        return total.to(x.dtype)
