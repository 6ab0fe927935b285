"""One independent piece of a study, and how a worker carries it out."""

import copy
import hashlib
import json
import threading
import time
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

import quantemu
from quantemu.study.errors import StudyError
from quantemu.study.records import JobResult, WindowScore
from quantemu.study.settings import Settings
from quantemu.study.sources import Window, load_model, logits_of, model_digest
from quantemu.study.swap import Swap

_ROWS_AT_A_TIME = 16  # of float64 log-probabilities over the whole vocabulary
_KEPT_LOGIT_BYTES = 1 << 30


@dataclass(frozen=True)
class Job:
    """A few windows under one scheme. It takes nothing from the process that runs it."""

    source: str
    model_sha256: str
    settings: Settings
    windows: tuple[Window, ...]  # as tokens, which stand for both the text and the tokenizer
    threads: int  # PyTorch's float sums may depend on it
    packages: dict[str, str]

    @cached_property
    def key(self) -> str:
        content = asdict(self) | {"source": None}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


@cache
def packages() -> dict[str, str]:
    """Return the versions that a result depends on. Ours has a hash too, as a checkout changes under one number."""
    root = Path(quantemu.__file__).parent
    digest = hashlib.sha256(b"".join(path.read_text("utf-8").encode() for path in sorted(root.rglob("*.py"))))
    others = {name: metadata.version(name) for name in ("numpy", "ml_dtypes", "torch", "transformers")}
    return {"quantemu": f"{quantemu.__version__}+{digest.hexdigest()[:10]}", **others}


class Models:
    """The model that this process last worked on, so that it is loaded, quantized and run in float only once."""

    _SWAPS_KEPT = 2  # threads may be finishing one scheme and starting the next

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._float: dict[str, nn.Module] = {}
        self._swapped: dict[Settings, tuple[nn.Module, Swap]] = {}
        self._logits: dict[tuple[str, int, Window], torch.Tensor] = {}

    def keep(self, digest: str, model: nn.Module) -> None:
        with self._lock:
            self._float, self._swapped, self._logits = {digest: model}, {}, {}

    def clear(self) -> None:
        with self._lock:
            self._float, self._swapped, self._logits = {}, {}, {}

    def get(self, job: Job) -> tuple[nn.Module, nn.Module, Swap]:
        """Return the float model, and a swapped one that shares its parameters."""
        with self._lock:
            if job.model_sha256 not in self._float:
                self.clear()
                loaded = load_model(job.source)
                if model_digest(loaded) != job.model_sha256:
                    raise StudyError(f"{job.source} on this worker is not the model that the study began with")
                self.keep(job.model_sha256, loaded)
            model = self._float[job.model_sha256]
            if job.settings not in self._swapped:
                if len(self._swapped) == self._SWAPS_KEPT:
                    del self._swapped[next(iter(self._swapped))]
                twin = copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
                self._swapped[job.settings] = twin, Swap(twin, job.settings)
            return model, *self._swapped[job.settings]

    def float_logits(self, job: Job, model: nn.Module, window: Window) -> torch.Tensor:
        """Every scheme is compared with these, so the first windows' are kept, as many as fit."""
        key = job.model_sha256, job.threads, window
        if (logits := self._logits.get(key)) is None:
            logits = logits_of(model, window)
            with self._lock:
                if logits.nbytes + sum(kept.nbytes for kept in self._logits.values()) <= _KEPT_LOGIT_BYTES:
                    self._logits[key] = logits
        return logits


MODELS = Models()


def get_threads() -> tuple[int, int]:
    return quantemu.get_num_threads(), torch.get_num_threads()


def set_threads(ours: int, torchs: int) -> None:
    if get_threads() != (ours, torchs):
        quantemu.set_num_threads(ours)
        torch.set_num_threads(torchs)


def run_job(job: Job) -> JobResult:
    if job.packages != packages():
        raise StudyError(f"this worker has {packages()}, but the study began with {job.packages}")
    started = time.perf_counter()
    set_threads(job.threads, job.threads)
    model, swapped, swap = MODELS.get(job)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), swap.measure() as meter:
        scores = [
            score(MODELS.float_logits(job, model, window), logits_of(swapped, window), window) for window in job.windows
        ]
    seconds = time.perf_counter() - started
    return JobResult(key=job.key, windows=scores, layers=swap.layers, tallies=meter.tallies(), seconds=seconds)


def score(float_logits: torch.Tensor, logits: torch.Tensor, window: Window) -> WindowScore:
    """Compare two models' predictions of each token of a window from those before it."""
    float_loss = loss = kl = 0.0
    agreed = 0
    pieces = (tensor.split(_ROWS_AT_A_TIME) for tensor in (float_logits[:-1], logits[:-1], torch.tensor(window[1:])))
    for float_rows, rows, targets in zip(*pieces, strict=True):
        log_p, log_q = float_rows.log_softmax(1, torch.float64), rows.log_softmax(1, torch.float64)
        float_loss -= float(log_p.gather(1, targets[:, None]).sum())
        loss -= float(log_q.gather(1, targets[:, None]).sum())
        p = log_p.exp()
        kl += float((p * (log_p - log_q)).masked_fill_(p == 0, 0).sum())
        best = rows.max(1)
        agreed += int(((best.indices == float_rows.argmax(1)) & best.values.isfinite()).sum())
    return WindowScore(tokens=len(window) - 1, float_loss=float_loss, loss=loss, kl=kl, agreed=agreed)
