"""What a study measures, in the form in which it is stored."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    # JSON has no NaN or infinity, so they are written as strings.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Estimate(Record):
    """A value with its 95% confidence interval, if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


class WindowScore(Record):
    """Sums over the predicted tokens of one window. Losses and divergences are in nats."""

    tokens: int
    float_loss: float
    loss: float
    kl: float
    agreed: int


class Tally(Record):
    """Sums over the calls of one emulated layer."""

    signal: float = 0.0
    noise: float = 0.0
    inputs: int = 0
    saturated: int = 0
    underflowed: int = 0
    nonfinite_outputs: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in self})


class Layer(Record):
    """One weight matrix and what became of it. The figures are None for one that stayed in float."""

    name: str
    k: int
    n: int
    status: Literal["emulated", "fused", "skipped", "unsupported", "not called"]
    padded_k: int | None = None
    padded_n: int | None = None
    sqnr_db: float | None = None
    input_saturation: float | None = None
    input_underflow: float | None = None
    weight_saturation: float | None = None
    weight_underflow: float | None = None
    nonfinite_outputs: int | None = None

    @property
    def emulated(self) -> bool:
        return self.status in ("emulated", "fused")


class JobResult(Record):
    """What one job returns. Its format is part of the key that it is stored under."""

    key: str
    windows: list[WindowScore]
    layers: list[Layer]
    tallies: dict[str, Tally]
    seconds: float


class Row(Record):
    """One scheme on one chip."""

    scheme: str
    soc: str
    options: dict[str, str | int]
    recipe: str
    emulated_share: float
    float_perplexity: float
    perplexity: float
    perplexity_change: Estimate
    kl: Estimate
    top1_agreement: Estimate
    seconds: float
    windows: list[WindowScore]
    layers: list[Layer]

    @property
    def label(self) -> str:
        return f"{self.scheme} on {self.soc}"


class Report(Record):
    """A finished study."""

    format: Literal["quantemu-study"] = "quantemu-study"
    version: Literal[1] = 1
    model: str
    model_sha256: str
    text: str
    text_sha256: str
    tokens: int
    window: int
    dtype: str
    include: list[str]
    skip: list[str]
    head: bool
    threads: int
    packages: dict[str, str]
    rows: list[Row]
