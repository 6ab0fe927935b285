"""Quantized checkpoints, as msmodelslim and llm-compressor (compressed-tensors) write them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from pydantic import BaseModel, RootModel
from torch import Tensor

import quantemu
from quantemu.chips import Chip
from quantemu.formats import E2M1, E4M3, ELEMENTS, INT4
from quantemu.io import StrPath, with_home
from quantemu.io.errors import listing
from quantemu.io.schema import read_json, validate
from quantemu.ops.quant_matmul.modes import Scaling
from quantemu.study import schemes
from quantemu.study.discovery import WeightMatrix, find_matrices
from quantemu.study.errors import StudyError, reading
from quantemu.study.layers import Assignment
from quantemu.study.models import DESCRIPTION, JSON_LIMIT, Origin, StoredModel, loading_from, placeholder
from quantemu.study.schemes import Method
from quantemu.study.settings import Settings, chosen_dtype, chosen_options, one_soc
from quantemu.study.streaming import load_weights
from quantemu.study.swap import LayerPlan, Swap
from quantemu.study.weights import Array, QuantizedWeight, rounded_to, tile_counts
from quantemu.torch.bridge import as_array

_METHODS = {method.name: method for method in vars(schemes).values() if isinstance(method, Method)}
_METHODS["WFP8AFP8_DYNAMIC"] = schemes.W8A8FP8_DYNAMIC  # msmodelslim's name for it
# By the type and bits of the weights, and the strategy of the 8-bit activations.
_COMPRESSED_METHODS = {
    ("int", 8, "tensor"): schemes.W8A8,
    ("int", 8, "token"): schemes.W8A8_DYNAMIC,
    ("int", 4, "token"): schemes.W4A8_DYNAMIC,
    ("float", 8, "token"): schemes.W8A8FP8_DYNAMIC,
}
# What a quantized layer may hold beside its weight. The zero points must be zero.
_ZERO_POINTS = ("weight_offset", "weight_zero_point", "input_zero_point")
_LAYER_TENSORS = {"weight_scale", "scale_bias", "bias", "input_scale", "input_offset", "deq_scale", "quant_bias"}
_ROWS_COMPARED = 1024
_HARMLESS_KEYS = ("version", "model_quant_type", "group_size")
_FEATURES = {
    "kv_cache": "a quantized KV cache",
    "kv_quant": "a quantized KV cache",
    "fa_quant": "quantized attention, with its KV cache",
    "faquant": "quantized attention, with its KV cache",
    "flatquant": "FlatQuant",
    "a16": "weight-only quantization",
    "rot": "a rotation",
    "transform_": "a rotation or another transform",
    "sparsity": "compressed sparsity",
}


class _Arguments(BaseModel):
    num_bits: int
    type: str = "int"
    strategy: str | None = None
    symmetric: bool = True
    dynamic: bool | str = False


class _Group(BaseModel):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _CompressedConfig(BaseModel):
    config_groups: dict[str, _Group] = {}


def _not_emulated(what: str, value: object = "") -> StudyError:
    """Return the error for a feature of a checkpoint, with its plain name if it has one."""
    feature = next((f"{name} " for part, name in _FEATURES.items() if part in f"{what} {value}".lower()), "")
    shown = f"{what} = {value!s:.120}" if value != "" else what
    return StudyError(f"it uses {f'{feature}({shown})' if feature else shown}, which quantemu does not emulate")


class Checkpoint(StoredModel):
    """A model whose files hold codes and scales. Whatever in them would go unused is refused."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._methods: dict[str, Method] = {}  # by the layer's stored name
        self._biases: list[str] = []  # that the architecture lacks
        with reading(source):
            if (Path(source) / DESCRIPTION).exists():
                self._read_description()
            elif self.quantization:
                self._read_compressed_config(dict(self.quantization))
            else:
                raise StudyError(f"it is not quantized: it has no {DESCRIPTION}, and no quantization_config")
            self.check_complete()
            self._account_for_spare_tensors()
            if not self._methods:
                raise StudyError("it has no quantized layer")

    def _read_description(self) -> None:
        folder = Path(self.source)
        description = read_json(folder / DESCRIPTION, RootModel[dict[str, Any]], JSON_LIMIT).root
        for key, value in description.items():
            if "." not in key and key not in _HARMLESS_KEYS and value:
                raise _not_emulated(key, value)
        for path in sorted(folder.glob("optional/*.safetensors")):
            raise _not_emulated(f"optional/{path.name}")
        for key, kind in description.items():
            if "." in key and kind != "FLOAT":
                if str(kind) not in _METHODS:
                    raise _not_emulated(key, kind)
                if key.endswith(".weight") and (key in self.files or key not in self.origins):
                    self._methods[key.removesuffix(".weight")] = _METHODS[kind]
        if description.get("group_size") and schemes.W4A8_DYNAMIC in self._methods.values():
            raise _not_emulated("W4A8_DYNAMIC with group_size", description["group_size"])

    def _read_compressed_config(self, config: dict[str, Any]) -> None:
        if config.get("quant_method") != "compressed-tensors":
            raise _not_emulated("quant_method", config.get("quant_method"))
        for key, value in config.items():
            is_dense = isinstance(value, dict) and value.get("format") == "dense"  # its zeros are stored as codes
            if value and any(part in key for part in _FEATURES) and not is_dense:
                raise _not_emulated(key, value)
        groups = validate(_CompressedConfig, config).config_groups.values()
        targets = {target: _compressed_method(group) for group in groups for target in group.targets}
        for key in (key for key in self.files if key.endswith(".weight_packed")):
            raise _not_emulated(f"the pack-quantized format ({key})")
        for layer in (key.removesuffix(".weight_scale") for key in self.files if key.endswith(".weight_scale")):
            # A name overrules a pattern, and a pattern a class.
            with loading_from("its targets"):
                patterns = [target for target in targets if target.startswith("re:") and re.match(target[3:], layer)]
            target = next((target for target in (layer, *patterns, "Linear") if target in targets), None)
            if target is None:
                raise StudyError(f"{layer} has a weight_scale, but no group of the quantization_config targets it")
            self._methods[layer] = targets[target]

    def _account_for_spare_tensors(self) -> None:
        model = self.skeleton()
        modules = dict(model.named_modules())
        used = {key for origin in self.origins.values() for key in origin.keys}
        # These layers predict further tokens for speculative decoding, and play no part in a forward pass.
        config = self.config.get_text_config()
        further = range(getattr(config, "num_nextn_predict_layers", None) or 0)
        unused = [f"layers.{config.num_hidden_layers + at}." for at in further]
        self._methods = {layer: method for layer, method in self._methods.items() if f"{layer}.weight" in used}
        for key, name in self.spare.items():
            (layer, _, leaf), owner = key.rpartition("."), modules.get(name.removesuffix(".bias"))
            is_norm = getattr(getattr(owner, "weight", None), "ndim", 0) == 1
            if leaf == "bias" and (is_norm or isinstance(owner, torch.nn.Linear)):
                self._biases.append(name)  # smoothing adds these
                self.origins[name] = Origin([key], [], None, name)
            elif layer in self._methods and leaf in _ZERO_POINTS:
                if self.read(key).float().any():
                    raise _not_emulated(f"asymmetric quantization ({key} is not zero)")
            elif (layer not in self._methods or leaf not in _LAYER_TENSORS) and not any(part in key for part in unused):
                raise _not_emulated(f"the tensor {key}")

    @property
    def chips(self) -> tuple[Chip, ...]:
        return tuple(chip for chip in Chip if all(chip in method.chips for method in set(self._methods.values())))

    def planned(self, dtype: str) -> tuple[Any, LayerPlan]:
        """Return a skeleton with the checkpoint's added biases, and the method of each of its layers."""
        model = self.skeleton()
        for name in self._biases:
            module = model.get_submodule(name.removesuffix(".bias"))
            if not hasattr(module, "bias"):
                module.register_forward_hook(_add_bias)
            module.bias = placeholder(module.weight.shape[:1])
        matrices, head = find_matrices(model, head=True), model.get_output_embeddings()
        with reading(self.source):
            assignments = [found for matrix in matrices if (found := self._assign(matrix, getattr(torch, dtype)))]
        for matrix, _, _ in assignments:
            # The emulated layer holds the codes. What stays only tells its shape, and is neither loaded nor saved.
            layer: Any = matrix.module
            for name, parameter in list(layer.named_parameters()):
                delattr(layer, name)
                layer.register_buffer(name, parameter.data, persistent=False)
        quantized = {assignment.matrix.module for assignment in assignments}
        return model, LayerPlan([m for m in matrices if m.module is not head or head in quantized], set(), assignments)

    def check_tensors(self, dtype: str) -> None:
        """Read everything once, so that a bad tensor is found before any work."""
        model, plan = self.planned(dtype)
        for name, like in model.state_dict().items():
            if name in self.origins:
                self.parameter(name, like)
        with reading(self.source):
            for _, _, read in plan.assignments.values():
                if read is not None:
                    read()

    def check_made_from(self, original: StoredModel) -> None:
        """Refuse another model, whose differences a row would put down to quantization."""
        model = self.skeleton()
        ours, theirs = ({n: t.shape for n, t in each.state_dict().items()} for each in (model, original.skeleton()))
        if unlike := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
            raise StudyError(f"{self.source} was not made from this model: they differ in {unlike[0]}")
        # Quantizing and smoothing leave the embeddings as they are, but for a cast to 16 bits.
        name = next(name for name, tensor in model.named_parameters() if tensor is model.get_input_embeddings().weight)
        step = ours[name][0] // _ROWS_COMPARED + 1
        rows, expected = (each.read(each.origins[name].keys[0])[::step].float() for each in (self, original))
        if not torch.allclose(rows, expected, rtol=2**-7, atol=1e-6, equal_nan=True):
            raise StudyError(
                f"{self.source} was not made from this model, or has a rotation folded in: they differ in {name}"
            )

    def _assign(self, matrix: WeightMatrix, dtype: torch.dtype) -> Assignment | None:
        module: Any = matrix.module
        if matrix.is_experts:
            _, hidden, inner = module.down_proj.shape
            gate_up, down = (self.origins[f"{matrix.name}.{part}"] for part in ("gate_up_proj", "down_proj"))
            order = gate_up.converter.source_patterns if gate_up.converter else [None]
            halves = [[key for key, by in zip(*gate_up[:2], strict=True) if by == pattern] for pattern in order]
            keys = [key for expert in zip(*halves, down.keys, strict=False) for key in expert]
            shapes = [(inner, hidden), (inner, hidden), (hidden, inner)] * len(module.down_proj)
        else:
            origin = self.origins.get(matrix.name if module is None else f"{matrix.name}.weight")
            keys, shapes = origin.keys if origin else [], [(matrix.n, matrix.k)]
        layers = [key.removesuffix(".weight") for key in keys]
        method, *others = {self._methods.get(layer) for layer in layers} or {None}
        if others:
            raise StudyError(f"all of {matrix.name} must have one type, as vllm-ascend would not load it otherwise")
        if method is None:
            return None
        if module is None or len(layers) != len(shapes) or (matrix.is_experts and method.static):
            raise _not_emulated(f"{method.name} for {matrix.name}")
        if not (matrix.is_experts or method.linear):
            raise _not_emulated(f"{method.name} for {matrix.name}, though vllm-ascend has it only for experts")
        if matrix.is_experts and any(
            self.read(f"{layer}.bias").any() for layer in layers if f"{layer}.bias" in self.files
        ):
            raise _not_emulated(f"biases in {matrix.name}")
        return Assignment(matrix, method, partial(self._weights, layers, shapes, method, dtype))

    def _weights(
        self, layers: list[str], shapes: list[Any], method: Method, dtype: torch.dtype
    ) -> list[QuantizedWeight]:
        return [self._weight(layer, n, k, method, dtype) for layer, (n, k) in zip(layers, shapes, strict=True)]

    def _weight(self, layer: str, n: int, k: int, method: Method, dtype: torch.dtype) -> QuantizedWeight:
        """Read one layer, with its values in the dtypes in which vllm-ascend holds them."""

        def read(leaf: str, shape: tuple[int, ...], stored_dtype: torch.dtype | None = None) -> Array:
            tensor = self.read(f"{layer}.{leaf}")
            if tensor.numel() != np.prod(shape) or tensor.shape[:1] not in (shape[:1], ()):
                hint = "; only one scale for each output channel is emulated" * (leaf == "weight_scale")
                raise StudyError(
                    f"{layer}.{leaf} must have shape {shape} in {method.name}, got {tuple(tensor.shape)}{hint}"
                )
            if tensor.dtype != stored_dtype if stored_dtype else tensor.element_size() < 2 and "scale" in leaf:
                raise StudyError(
                    f"{layer}.{leaf} must be {stored_dtype or 'floats'} in {method.name}, got {tensor.dtype}"
                )
            return as_array(tensor if stored_dtype else tensor.float()).reshape(shape).copy()

        from_msmodelslim = not self.quantization or (Path(self.source) / DESCRIPTION).exists()
        codes = _read_codes(read, n, k, method, from_msmodelslim)
        bias = rounded_to(dtype, read("bias", (n,))) if f"{layer}.bias" in self.files else None
        if method.static:
            input_scale = rounded_to(dtype, read("input_scale", (1,)))
            if not from_msmodelslim:
                scales = rounded_to(dtype, input_scale * rounded_to(dtype, read("weight_scale", (n, 1))))
                return QuantizedWeight(codes, scales, bias, float(input_scale[0]))
            if self.read(f"{layer}.deq_scale").dtype is torch.int64:  # a float16 model's holds bare float32 bits
                scales = read("deq_scale", (n, 1), torch.int64).astype(np.uint32).view(np.float32)
            else:
                scales = read("deq_scale", (n, 1))
            offset = int(read("input_offset", (1,)).astype(np.int64).astype(np.int8)[0])
            return QuantizedWeight(codes, scales, read("quant_bias", (n,), torch.int32), float(input_scale[0]), offset)
        scales = read("weight_scale", tile_counts(method, n, k), torch.uint8 if method.scaling is Scaling.MX else None)
        if method != schemes.W4A8_DYNAMIC:
            return QuantizedWeight(codes, scales, bias)
        if not from_msmodelslim:
            return QuantizedWeight(codes, rounded_to(torch.bfloat16, scales))
        return QuantizedWeight(
            codes, scales, correction=read("scale_bias", (n, self.read(f"{layer}.scale_bias").numel() // n))
        )


def _read_codes(read: Callable[..., Array], n: int, k: int, method: Method, from_msmodelslim: bool) -> Array:
    if method.weights is E2M1:
        return quantemu.unpack_fp4(read("weight", (n, k // 2), torch.uint8))
    if method == schemes.W4A8_DYNAMIC and from_msmodelslim:  # two rows to a byte
        return quantemu.unpack_int4(read("weight", (n // 2, k), torch.int8).T).T
    codes = read("weight", (n, k), torch.float8_e4m3fn if method.weights is E4M3 else torch.int8)
    if method.weights is INT4 and not -8 <= codes.min() <= codes.max() <= 7:
        raise StudyError(f"the codes of {method.name} must be from -8 to 7, got {codes.min()} to {codes.max()}")
    return codes.astype(ELEMENTS[method.weights].array_type, copy=False)


def _compressed_method(group: _Group) -> Method:
    weights, inputs = group.weights, group.input_activations
    if weights is None or inputs is None or group.output_activations is not None:
        what = "quantized outputs" if group.output_activations else "weight-only or activation-only quantization"
        raise _not_emulated(f"{what} for {listing(group.targets)}")
    if not (weights.symmetric and inputs.symmetric):
        raise _not_emulated(f"asymmetric quantization for {listing(group.targets)}")
    method = _COMPRESSED_METHODS.get((weights.type, weights.num_bits, str(inputs.strategy)))
    is_usual = (weights.strategy, weights.dynamic, inputs.num_bits, inputs.type) == ("channel", False, 8, weights.type)
    if method is None or not is_usual or inputs.dynamic is method.static:
        raise _not_emulated(f"weights with {weights} and activations with {inputs}")
    return method


def _add_bias(norm: Any, _: object, output: Tensor) -> Tensor:
    biased: Tensor = output + norm.bias
    return biased


def open_checkpoint(folder: StrPath) -> Checkpoint:
    if not with_home(folder).is_dir():
        raise StudyError(f"a checkpoint must be a folder, and {folder} is not one")
    return Checkpoint(str(with_home(folder).resolve()))


def load_checkpoint(
    folder: StrPath,
    *,
    soc: str | None = None,
    options: Mapping[str, str | int] | None = None,
    dtype: str | torch.dtype | None = None,
) -> Any:
    """Return the Transformers model of a quantized checkpoint, with its quantized layers emulated.

    `soc` and `options` default to those in force, and are fixed from now on. Activations enter and leave those layers
    as `dtype`, which is by default the checkpoint's. The rest of the model is float32, as in a study.
    """
    checkpoint = open_checkpoint(folder)
    half = chosen_dtype(dtype) or checkpoint.dtype
    settings = Settings("", one_soc(str(folder), checkpoint.chips, soc), chosen_options(options), half)
    model, plan = checkpoint.planned(half)
    load_weights(checkpoint, model, set(model.state_dict()) & set(checkpoint.origins))
    Swap(model, plan, settings)
    if (Path(checkpoint.source) / "generation_config.json").exists():
        with loading_from(checkpoint.source):
            model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.source)
    return model
