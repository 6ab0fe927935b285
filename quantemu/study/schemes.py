"""The methods by which a layer can run, and the schemes and recipes that choose among them, as data."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.formats import E2M1, E4M3, HIF8, INT4, INT8, DType
from quantemu.ops.quant_matmul.modes import MODES, MatmulMode, Scaling
from quantemu.study.errors import StudyError

_MODES = {mode.name: mode for mode in MODES}


class Bias(Enum):
    """How a layer's bias is added."""

    FLOAT32 = "by the operator, from float32"
    HALF = "by the operator, from the layer's dtype"
    AFTER = "to the operator's rounded output"


@dataclass(frozen=True)
class Method:
    """The operator calls of one quantized layer."""

    name: str  # vllm-ascend's, or empty if it has no such method
    mode: str  # of the quantized matmul
    activations: DType
    weights: DType
    bias: Bias = Bias.FLOAT32
    nz: bool = True  # whether the weight is held as FRACTAL_NZ
    half_scale: bool = False  # the weight's scale is held in the layer's dtype
    static: bool = False  # the activations' scale comes with the weight
    float16_output: bool = False
    amax_target: float = 0.0  # what the largest magnitude is scaled to, if not the format's largest value
    scale_alg: int = 0  # MX: 0 is the floor rule and 1 the ceiling rule
    round_mode: str = "rint"  # of MX activations
    fuses_gelu: bool = False
    linear: bool = True  # whether vllm-ascend has the method for linear layers
    expert_chips: tuple[Chip, ...] = ()  # where it has it for experts

    @property
    def chips(self) -> tuple[Chip, ...]:
        return _MODES[self.mode].chips

    @cached_property
    def scaling(self) -> Scaling:
        return _MODES[self.mode].scaling

    def mode_on(self, chip: Chip) -> MatmulMode:
        return _MODES[self.mode].on(chip)


_A2, _A950 = (ASCEND_910B,), (ASCEND_950,)
# fmt: off
W8A8 = Method("W8A8", "int8-bf16", INT8, INT8, Bias.HALF, static=True)
W8A8_DYNAMIC = Method("W8A8_DYNAMIC", "pertoken-bf16", INT8, INT8, Bias.HALF, half_scale=True, expert_chips=_A2)
W4A8_DYNAMIC = Method("W4A8_DYNAMIC", "a8w4-channel", INT8, INT4, Bias.AFTER, nz=False, linear=False, expert_chips=_A2)
W4A4_DYNAMIC = Method("W4A4_DYNAMIC", "pertoken-fp16", INT4, INT4, Bias.AFTER, nz=False, float16_output=True)
W8A8FP8_DYNAMIC = Method("W8A8FP8_DYNAMIC", "fp8-dynamic", E4M3, E4M3, Bias.AFTER, expert_chips=_A950)
W8A8_MXFP8 = Method("W8A8_MXFP8", "mx", E4M3, E4M3, expert_chips=_A950)
W4A8_MXFP = Method("W4A8_MXFP", "mx-a8w4", E4M3, E2M1, Bias.HALF, expert_chips=_A950)
W4A4_MXFP4 = Method("W4A4_MXFP4", "mx", E2M1, E2M1, round_mode="round", expert_chips=_A950)
# Static on a node that only decodes, and dynamic everywhere else.
W8A8_MIX = replace(W8A8_DYNAMIC, name="W8A8_MIX", expert_chips=())
# fmt: on


class Scheme(NamedTuple):
    """Round a float model's weights without calibration, and run them by a method."""

    name: str
    recipe: str
    method: Method
    experts: Method | None = None  # if another than for linear layers

    @property
    def chips(self) -> tuple[Chip, ...]:
        return self.method.chips


_MX = "with a power-of-two scale for every 32 values"
# fmt: off
_SCHEMES = (
    Scheme("w8a8", "INT8 activations scaled per token, INT8 weights per output channel.", W8A8_DYNAMIC),
    Scheme("w4a4", "INT4 activations scaled per token, INT4 weights per output channel.", W4A4_DYNAMIC),
    Scheme("fp8", "E4M3 activations scaled per token, E4M3 weights per output channel.", W8A8FP8_DYNAMIC),
    Scheme("mxfp8", f"E4M3 activations and weights, {_MX}.", W8A8_MXFP8),
    Scheme("w4a8-mx", f"E4M3 activations and E2M1 weights, {_MX}.", W4A8_MXFP),
    Scheme("mxfp4", f"E2M1 activations and weights, {_MX}.", W4A4_MXFP4),
    Scheme(
        "w4a8",
        "INT8 activations scaled per token, INT4 weights per output channel in experts and per 256 values elsewhere.",
        Method("", "a8w4-group", INT8, INT4, Bias.AFTER, nz=False), W4A8_DYNAMIC,
    ),
    Scheme(
        "w8a8-block",
        "INT8 activations scaled per 128 values of a token, INT8 weights per 128 x 128 block.",
        Method("", "int8-block", INT8, INT8, nz=False),
    ),
    Scheme(
        "fp8-block",
        "E4M3 activations scaled per 128 values of a token, E4M3 weights per 128 x 128 block.",
        Method("", "fp8-block", E4M3, E4M3, Bias.AFTER),
    ),
    Scheme(
        "hif8",
        "HiFloat8 activations scaled per token, HiFloat8 weights per output channel, the largest magnitude to 15.",
        Method("", "fp8-dynamic", HIF8, HIF8, amax_target=15.0),
    ),
    Scheme(
        "mxfp8-ceil",
        f"E4M3 activations and weights, {_MX} by the ceiling rule (scaleAlg 1), under which nothing saturates.",
        Method("", "mx", E4M3, E4M3, scale_alg=1),
    ),
    Scheme(
        "mxfp8-fused",
        f"E4M3 activations and weights, {_MX}. A GELU MLP's up-projection, GELU and quantization are one call of the "
        "grouped GELU operator, whose output feeds the down-projection.",
        Method("", "mx", E4M3, E4M3, fuses_gelu=True),
    ),
)
# fmt: on

SCHEMES = {scheme.name: scheme for scheme in _SCHEMES}


class MixedRecipe(NamedTuple):
    """Which scheme each layer takes. Written "w8a8+experts=w4a8", where a later part overrules the earlier."""

    parts: tuple[tuple[str, Scheme], ...]  # a layer pattern, which is empty for every layer, and its scheme

    @property
    def name(self) -> str:
        return "+".join(f"{pattern}={scheme.name}" if pattern else scheme.name for pattern, scheme in self.parts)

    @property
    def description(self) -> str:
        return " ".join(
            f"In {pattern}: {scheme.recipe}" if pattern else scheme.recipe for pattern, scheme in self.parts
        )

    @property
    def chips(self) -> tuple[Chip, ...]:
        return tuple(chip for chip in Chip if all(chip in scheme.chips for _, scheme in self.parts))


def read_recipe(text: str) -> MixedRecipe:
    """Read a scheme's name, or a mixed recipe."""
    parts: list[tuple[str, Scheme]] = []
    for part in text.split("+") if isinstance(text, str) else [repr(text)]:
        pattern, _, name = (piece.strip() for piece in part.rpartition("="))
        if name.lower() not in SCHEMES:
            raise StudyError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
        if parts and not pattern:
            raise StudyError(f"each scheme after the first needs a pattern, as in w8a8+experts=w4a8, got {text!r}")
        parts.append((pattern, SCHEMES[name.lower()]))
    return MixedRecipe(tuple(parts))
