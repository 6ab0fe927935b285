"""What a study measures, in the form in which it is stored."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from quantemu.io.schema import Schema


class StudyRecord(Schema):
    # JSON has no NaN or infinity, so they are written as strings.
    model_config = ConfigDict(ser_json_inf_nan="strings")


class Estimate(StudyRecord):
    """A value with its 95% confidence interval, if it has one."""

    value: float
    low: float | None = None
    high: float | None = None


class WindowScore(StudyRecord):
    """Sums over the predicted tokens of one window. Losses and divergences are in nats."""

    tokens: int
    float_loss: float
    loss: float
    kl: float
    agreed: int


class Tally(StudyRecord):
    """Sums over the calls of one emulated layer."""

    signal: float = 0.0
    noise: float = 0.0
    compared: int = 0  # the outputs that those two cover
    inputs: int = 0
    saturated: int = 0
    underflowed: int = 0
    nonfinite_outputs: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in self})


class Layer(StudyRecord):
    """One weight matrix, or all of a layer's experts, and what became of it. A figure is None if not measured."""

    name: str
    k: int
    n: int
    status: Literal["emulated", "fused", "skipped", "unsupported", "not called", "router"]
    method: str = ""  # vllm-ascend's, if it would run the layer like this
    note: str = ""  # how the emulated calls depart from the deployed ones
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


class JobResult(StudyRecord):
    """What one job returns. Its format is part of the key that it is stored under."""

    key: str
    windows: list[WindowScore]
    layers: list[Layer]
    tallies: dict[str, Tally]
    seconds: float


class LayerGroup(StudyRecord):
    """Layers that must share a type, and the KL when only they are quantized."""

    name: str
    layers: list[str]
    share: float
    kl: Estimate


class KeptPoint(StudyRecord):
    """The KL with the first few groups of a ranking kept in float."""

    groups: int
    share: float
    kl: Estimate


class Sensitivity(StudyRecord):
    """What to keep in float."""

    groups: list[LayerGroup]  # by falling KL
    curve: list[KeptPoint]
    chosen: int  # how many groups the exclude list keeps
    exclude: list[str]  # for msmodelslim: those groups, and whatever else the row left in float


class Row(StudyRecord):
    """One scheme or checkpoint on one chip."""

    scheme: str  # or the checkpoint's folder
    method: str = ""  # vllm-ascend's names for its layers' methods
    deployable: bool | None = None  # not known of a version 1 row
    notes: list[str] = Field(default_factory=list)
    checkpoint_sha256: str | None = None
    dtype: str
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
    sensitivity: Sensitivity | None = None

    @property
    def label(self) -> str:
        return f"{self.scheme} on {self.soc}"


class Report(StudyRecord):
    """A finished study."""

    VERSION: ClassVar[int] = 2

    format: Literal["quantemu-study"] = "quantemu-study"
    version: Literal[2] = 2
    model: str
    model_sha256: str
    text: str
    text_sha256: str
    tokens: int
    window: int
    begin_tokens: int | None = None  # put before the text in each window
    dtype: str
    include: list[str]
    skip: list[str]
    head: bool
    threads: int
    packages: dict[str, str]
    rows: list[Row]

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, table: Any) -> Any:
        """Version 1 had one dtype for all rows, and its schemes did not make the deployed calls."""
        if not isinstance(table, dict) or table.get("version") != 1 or not isinstance(table.get("rows"), list):
            return table
        added = {"dtype": table.get("dtype"), "notes": ["Measured by quantemu 0.1, not with the deployed calls."]}
        return table | {"version": 2, "rows": [added | row if isinstance(row, dict) else row for row in table["rows"]]}
