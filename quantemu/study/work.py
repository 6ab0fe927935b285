"""One independent piece of a study, and how a worker carries it out."""

import hashlib
import json
import threading
import time
from contextlib import nullcontext
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import quantemu
from quantemu.study.checkpoints import Checkpoint
from quantemu.study.errors import StudyError
from quantemu.study.models import StoredModel
from quantemu.study.records import JobResult, WindowScore
from quantemu.study.settings import Settings
from quantemu.study.streaming import StreamedModel
from quantemu.study.swap import Swap, plan_recipe

_LOGIT_ROWS = 512  # for which the output head is read once
_ROWS_AT_A_TIME = 16  # of float64 log-probabilities over the whole vocabulary


class ModelId(NamedTuple):
    source: str
    sha256: str


@dataclass(frozen=True, eq=False)
class StudyJob:
    """A few windows under one scheme or checkpoint. It takes nothing from the process that runs it."""

    model: ModelId
    checkpoint: ModelId | None
    settings: Settings
    windows: NDArray[np.int32]  # as tokens, which stand for both the text and the tokenizer
    begin: int  # how many of each are not the text's
    measures: str | None  # of each layer: "losses", or those and "sqnr"
    threads: int  # PyTorch's float sums may depend on it
    packages: dict[str, str]

    @cached_property
    def float_key(self) -> str:
        """Covers all that the float model's output depends on."""
        return _digest(self.model.sha256, self.windows.tolist(), self.threads, self.packages)

    @cached_property
    def key(self) -> str:
        checkpoint = self.checkpoint and self.checkpoint.sha256
        return _digest(self.float_key, checkpoint, astuple(self.settings), self.begin, self.measures)


def _digest(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def code_digest(root: Path) -> str:
    """Hash the package's Python and its kernels, both as written and as compiled."""
    paths = {*root.rglob("*.py"), *(path for path in (root / "_kernels").rglob("*.*") if path.suffix != ".pyc")}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:10]


@cache
def packages() -> dict[str, str]:
    """Return the versions that a result depends on. Ours has a hash too, as a checkout changes under one number."""
    others = {name: metadata.version(name) for name in ("numpy", "ml_dtypes", "torch", "transformers")}
    return {"quantemu": f"{quantemu.__version__}+{code_digest(Path(quantemu.__file__).parent)}", **others}


class _WorkerMemory:
    """What this process keeps between jobs: the files that it has hashed, and the float model's latest output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: dict[ModelId, StoredModel] = {}
        self.decoded: dict[str, Any] = {}

    def keep(self, stored: StoredModel) -> ModelId:
        identity = ModelId(stored.source, stored.sha256)
        self._opened[identity] = stored
        return identity

    def open(self, identity: ModelId, kind: type[StoredModel]) -> Any:
        with self._lock:
            stored = self._opened.get(identity)
            if (stored is None or stored.has_changed()) and self.keep(stored := kind(identity.source)) != identity:
                raise StudyError(f"{identity.source} on this worker is not the model that the study began with")
            return stored

    def clear(self) -> None:
        self._opened, self.decoded = {}, {}


MEMORY = _WorkerMemory()


def get_threads() -> tuple[int, int]:
    return quantemu.get_num_threads(), torch.get_num_threads()


def set_threads(ours: int, torchs: int) -> None:
    if get_threads() != (ours, torchs):
        quantemu.set_num_threads(ours)
        torch.set_num_threads(torchs)


def run_job(job: StudyJob) -> JobResult:
    if job.packages != packages():
        raise StudyError(f"this worker has {packages()}, but the study began with {job.packages}")
    started = time.perf_counter()
    set_threads(job.threads, job.threads)
    original = stored = MEMORY.open(job.model, StoredModel)
    if job.checkpoint is None:
        model = stored.skeleton()
        plan = plan_recipe(model, job.settings)
    else:
        stored = MEMORY.open(job.checkpoint, Checkpoint)
        model, plan = stored.planned(job.settings.dtype)
    tokens = torch.from_numpy(job.windows.astype(np.int64))
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        Swap(model, plan, job.settings, lazy=True) as swap,
        swap.measure(job.measures == "sqnr") if job.measures else nullcontext() as meter,
    ):
        exact, emulated = StreamedModel(original, original.skeleton()), StreamedModel(stored, model, swap.release)
        if (expected := MEMORY.decoded.get(job.float_key)) is None:
            expected = exact.decode(tokens)
            MEMORY.decoded = {job.float_key: expected}
        decoded, first = emulated.decode(tokens), max(job.begin, 1)
        hidden = (output.last_hidden_state[:, first - 1 : -1].flatten(0, 1) for output in (expected, decoded))
        pieces = (tensor.split(_LOGIT_ROWS) for tensor in (*hidden, tokens[:, first:].flatten()))
        figures = [
            score(exact.logits(expected, float_rows), emulated.logits(decoded, rows), targets)
            for float_rows, rows, targets in zip(*pieces, strict=True)
        ]
    count = tokens.shape[1] - first
    windows = [
        WindowScore(tokens=count, float_loss=float_loss, loss=loss, kl=kl, agreed=round(agreed))
        for float_loss, loss, kl, agreed in torch.cat(figures).view(len(tokens), count, -1).sum(1).tolist()
    ]
    layers, tallies = (swap.layers, meter.tallies()) if meter else ([], {})
    return JobResult(
        key=job.key, windows=windows, layers=layers, tallies=tallies, seconds=time.perf_counter() - started
    )


def score(float_logits: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """Compare two models' predictions. Return each token's two losses, its KL, and whether both choose alike."""
    figures = []
    pieces = (tensor.split(_ROWS_AT_A_TIME) for tensor in (float_logits, logits, targets[:, None]))
    for float_rows, rows, wanted in zip(*pieces, strict=True):
        log_p, log_q = float_rows.log_softmax(1, torch.float64), rows.log_softmax(1, torch.float64)
        float_loss, loss = -log_p.gather(1, wanted)[:, 0], -log_q.gather(1, wanted)[:, 0]
        p, best = log_p.exp(), rows.max(1)
        kl = log_p.sub_(log_q).mul_(p).masked_fill_(p == 0, 0).sum(1)
        agreed = (best.indices == float_rows.argmax(1)) & best.values.isfinite()
        figures.append(torch.stack([float_loss, loss, kl, agreed.double()], 1))
    return torch.cat(figures)
