"""A Hugging Face model's files, and the tensor in them that stands behind each of its parameters."""

import copy
import hashlib
import json
import math
import os
import re
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from pydantic import BaseModel
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from quantemu.io import StrPath, with_home
from quantemu.io.schema import read_json
from quantemu.study.errors import StudyError
from quantemu.study.records import Report
from quantemu.study.settings import layer_dtype

JSON_LIMIT = 256 << 20
DESCRIPTION = "quant_model_description.json"  # msmodelslim's
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MOST_MAPPED = 8 << 20
_LARGEST_PIECE = 128 << 20
_building = threading.Lock()  # Transformers patches torch while it builds a model


class _ShardIndex(BaseModel):
    weight_map: dict[str, str]


class Origin(NamedTuple):
    """The stored tensors that make a parameter, and Transformers' rule for it if they are more than a renaming."""

    keys: list[str]
    patterns: list[str]  # the rule's, one for each key
    converter: Any
    target: str  # the first parameter that the rule makes


def locate(model: StrPath) -> str:
    """Return a hub name as it is, and a folder as a path that holds in any working directory."""
    path = with_home(model)
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or path.is_absolute() or not isinstance(model, str) or model.startswith("."):
        raise StudyError(f"model must be a Hugging Face name or a folder, and {model} is not a folder")
    return model


@contextmanager
def loading_from(source: object) -> Iterator[None]:
    """Turn whatever a library raises on a model's files into a StudyError."""
    try:
        yield
    except (MemoryError, StudyError):
        raise
    except Exception as error:  # each file format and each library below has errors of its own
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error) or "weights_only" in str(error):
            reason = "it needs code from its own files, which quantemu never runs"
        raise StudyError(f"cannot load {source}: {reason}") from error


def _stamp(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hash_tensor(digest: Any, name: str, tensor: Tensor) -> None:
    digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data)


class _Reader:
    """An open file of tensors. What was read counts as memory while the file stays mapped, so `budget` limits that."""

    def __init__(self, path: Path) -> None:
        self.path, self.budget = path, float(_MOST_MAPPED)
        self.get: Callable[[str], Tensor]
        if path.suffix == ".safetensors":
            file: Any = safe_open(path, "pt")
            self.keys, self.get = file.keys(), file.get_tensor
        else:
            maps = zipfile.is_zipfile(path)  # PyTorch's oldest format can only be read whole
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=maps)
            self.keys, self.get = list(tensors), tensors.__getitem__
            self.budget = self.budget if maps else math.inf


class StoredModel:
    """A causal language model on disk, read a tensor at a time. No code from its files runs."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._subject: dict[str, bool] = {}  # by the hash of a version 1 report, as checking one reads every weight
        with loading_from(source):
            self.config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            self.quantization = vars(self.config).pop("quantization_config", None)
            if hasattr(self.config, "rescale_every"):
                self.config.rescale_every = 0  # RWKV would rescale every block's weights at once, for float16's sake
            self._stamps = {path: _stamp(path) for path in self._weight_files()}
            self._reader: _Reader | None = None
            self.files: dict[str, Path] = {}
            for path in self._stamps:
                for key in _Reader(path).keys:
                    if self.files.setdefault(key, path) != path:
                        raise StudyError(f"{source} has {key} in both {self.files[key].name} and {path.name}")
            self.origins = self._find_origins(self.skeleton())

    def _weight_files(self) -> list[Path]:
        fetch = partial(transformers.utils.cached_file, self.source, _raise_exceptions_for_missing_entries=False)
        folder = Path(self.source)
        # msmodelslim's two savers name their files in several ways.
        names = [path.name for path in sorted(folder.glob("quant_model_weight*.safetensors.index.json"))]
        for name in (*names, *_WEIGHT_FILES) if names or not (folder / DESCRIPTION).exists() else ():
            if found := fetch(name):
                if not name.endswith(".json"):
                    return [Path(found)]
                shards = sorted(set(read_json(Path(found), _ShardIndex, JSON_LIMIT).weight_map.values()))
                return [Path(fetch(shard) or folder / shard) for shard in shards]
        if paths := sorted(folder.glob("*.safetensors")):
            return paths
        raise StudyError(f"{self.source} has no weights, neither as safetensors nor as pytorch_model.bin")

    def has_changed(self) -> bool:
        return any(not path.exists() or _stamp(path) != stamp for path, stamp in self._stamps.items())

    def read(self, key: str) -> Tensor:
        """Return a tensor as it is stored."""
        if key not in self.files:
            raise StudyError(f"{self.source} lacks the tensor {key}")
        path = self.files[key]
        with loading_from(path):
            if _stamp(path) != self._stamps[path]:
                raise StudyError(f"{path} changed while it was in use")
            reader = self._reader
            if reader is None or reader.path != path:
                reader = _Reader(path)
            tensor = reader.get(key)
        reader.budget -= tensor.nbytes
        self._reader = reader if reader.budget > 0 else None
        return tensor

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}  # an open file cannot be copied

    def skeleton(self) -> Any:
        """Return the float32 model, with NaN that takes no memory in place of each parameter."""
        with _building:
            with torch.device("meta"):
                # Every model has the eager forms, and a config can't then name a kernel to download.
                model = transformers.AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config),
                    trust_remote_code=False,
                    dtype=torch.float32,
                    attn_implementation="eager",
                    experts_implementation="eager",
                )
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            model.initialize_weights()  # computes the buffers that no file holds
            if model._supports_sdpa:
                model.set_attn_implementation("sdpa")
        placeholders = {parameter: placeholder(parameter.shape) for parameter in model.parameters()}
        for module in model.modules():
            module._parameters.update({name: placeholders.get(old) for name, old in module._parameters.items()})
        return model.eval()

    def _find_origins(self, model: Any) -> dict[str, Origin]:
        """Name the stored tensors as Transformers does when it loads them. Those it would drop go to `spare`."""
        state, rules = model.state_dict(keep_vars=True), get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        ignored = "|".join([*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq"])
        origins: dict[str, Origin] = {}
        self.spare: dict[str, str] = {}  # by key, what the parameter would be called
        for key in sorted(self.files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                if not re.search(ignored, name):
                    self.spare[key] = name
                continue
            origin = origins.setdefault(name, Origin([], [], by_pattern.get(pattern), name))
            origin.keys.append(key)
            origin.patterns.append(pattern)
            targets = origin.converter.target_patterns if origin.converter else []
            origins |= {name.replace(targets[0], other): origin for other in targets[1:]}
        tied = {id(state[name]): origin for name, origin in origins.items() if name in state}
        origins = {name: tied[id(tensor)] for name, tensor in state.items() if id(tensor) in tied} | origins
        optional = "|".join([*(model._keys_to_ignore_on_load_missing or ()), "^$"])
        buffers = dict(model.named_buffers())
        self.missing = [n for n in state if n not in origins and not (n in buffers and re.search(optional, n))]
        return origins

    def check_complete(self) -> None:
        if self.missing:
            count, first = len(self.missing), self.missing[0]
            raise StudyError(f"{self.source} lacks {count} of its weights, such as {first}, which would be random")

    def parameter(self, name: str, like: Tensor) -> Tensor:
        """Return a parameter or buffer of the model in memory of its own, with the dtype of `like`."""
        origin = self.origins[name]
        if origin.converter is None:
            tensor = self.read(origin.keys[0])
        else:
            converter = copy.deepcopy(origin.converter)
            for key, pattern in zip(origin.keys, origin.patterns, strict=True):
                converter.add_tensor(origin.target, key, pattern, partial(self.read, key))
            with loading_from(self.source):
                made = converter.convert(origin.target, config=self.config)
            tensor = made.get(name, made[origin.target])
            tensor = tensor[0] if isinstance(tensor, list) else tensor
        if tensor.shape != like.shape:
            raise StudyError(f"{name} of {self.source} must have shape {tuple(like.shape)}, got {tuple(tensor.shape)}")
        if like.is_floating_point() and (not tensor.is_floating_point() or tensor.element_size() < 2):
            raise StudyError(f"{name} of {self.source} must be floats of 16 bits or more, got {tensor.dtype}")
        if origin.converter is not None or tensor.nbytes <= _LARGEST_PIECE:
            return tensor.to(like.dtype, copy=True, memory_format=torch.contiguous_format)
        # Embeddings are copied in pieces, so that their file is never in memory whole beside the copy.
        whole, rows = torch.empty(like.shape, dtype=like.dtype), math.ceil(len(tensor) * _LARGEST_PIECE / tensor.nbytes)
        for at in range(0, len(whole), rows):
            whole[at : at + rows] = self.read(origin.keys[0])[at : at + rows]
        return whole

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or (Path(self.source) / DESCRIPTION).exists()

    @cached_property
    def dtype(self) -> str:
        """The 16-bit dtype in which the model is deployed."""
        stated = self.config.dtype or self.config.get_text_config().dtype
        return layer_dtype(stated or self.read(next(iter(self.origins.values())).keys[0]).dtype)

    @cached_property
    def sha256(self) -> str:
        """A hash of the configuration and the tensors, however the files are named, dated or sharded."""
        folder = Path(self.source)
        config = transformers.PreTrainedConfig.get_config_dict(self.source)[0]
        config = {key: value for key, value in config.items() if not key.startswith(("_", "transformers_version"))}
        digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
        if (folder / DESCRIPTION).exists():
            digest.update((folder / DESCRIPTION).read_bytes())
        for key in sorted(self.files):
            _hash_tensor(digest, key, self.read(key))
        return digest.hexdigest()

    def is_subject_of(self, report: Report) -> bool:
        """Whether a report's hash shows it to be on this very model."""
        if report.model_sha256 not in self._subject and report.packages.get("quantemu", "").startswith("0.1."):
            self._subject[report.model_sha256] = report.model_sha256 == self._version_1_sha256(report)
        return report.model_sha256 == self.sha256 or self._subject.get(report.model_sha256, False)

    def _version_1_sha256(self, report: Report) -> str:
        """Version 1 hashed the model as it was loaded in float32, with the version of Transformers."""
        model = self.skeleton()
        config = {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}
        config["transformers_version"] = report.packages.get("transformers")
        digest = hashlib.sha256(json.dumps([type(model).__name__, config], default=str).encode())
        for name, like in (*model.named_parameters(), *model.named_buffers()):
            _hash_tensor(digest, name, self.parameter(name, like) if name in self.origins else like)
        return digest.hexdigest()

    def stored_name(self, layer: str) -> str:
        """Return the pattern by which a tool that reads these files knows a layer, or all of a layer's experts."""
        weight, experts = self.origins.get(f"{layer}.weight"), self.origins.get(f"{layer}.down_proj")
        if experts is not None:
            return re.sub(r"(\.\d+\.[^.]+)?\.[^.]+$", ".*", experts.keys[0])
        # Some files leave out the base model's prefix, which the tool's model has.
        if weight is None or weight.converter or layer.endswith(weight.keys[0].removesuffix(".weight")):
            return layer
        return weight.keys[0].removesuffix(".weight")


def placeholder(shape: torch.Size) -> nn.Parameter:
    return nn.Parameter(torch.full((), torch.nan, dtype=torch.float32).expand(shape), requires_grad=False)
