"""The quantization schemes, as data."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from quantemu.chips import Chip
from quantemu.formats import E2M1, E4M3, HIF8, INT4, INT8, DType
from quantemu.study.errors import StudyError


class Scaling(Enum):
    """Which values share a scale."""

    CHANNEL = "a token, or an output channel"
    GROUP = "a token, or 256 weights of an output channel"
    BLOCK = "128 values of a token, or 128 x 128 weights"
    MX = "32 values along k"


class Bias(Enum):
    """How a layer's bias is added."""

    FLOAT32 = "by the operator, from float32"
    NARROW = "by the operator, from the output's dtype"
    AFTER = "to the operator's rounded output, as the operator takes none"


@dataclass(frozen=True)
class Limits:
    """The shapes that a chip takes. Others are padded with zeros, and a longer k is split."""

    k_multiple: int = 1
    n_multiple: int = 1
    longest_k: int | None = None  # a multiple of k_multiple
    nz: bool = True  # whether the weight may be FRACTAL_NZ, in which case neither k nor n may be 1
    needs_bias: bool = False


@dataclass(frozen=True)
class Scheme:
    name: str
    recipe: str
    scaling: Scaling
    activations: DType
    weights: DType
    chips: dict[Chip, Limits]
    bias: Bias = Bias.FLOAT32
    amax_target: float = 0.0  # what the largest magnitude is scaled to, if not the format's largest value
    scale_alg: int = 0  # MX: 0 is the floor rule and 1 the ceiling rule
    fuse_gelu: bool = False


A2, A950 = Chip.ASCEND_910B, Chip.ASCEND_950
_MX_FLOOR = "a power-of-two scale for every 32 values by the floor rule (scaleAlg 0)"

_SCHEMES = (
    Scheme(
        "w8a8",
        "INT8 activations scaled per token, INT8 weights per output channel.",
        Scaling.CHANNEL, INT8, INT8, {A2: Limits(), A950: Limits()},
    ),
    Scheme(
        "w8a8-block",
        "INT8 activations scaled per 128 values of a token, INT8 weights per 128 x 128 block.",
        Scaling.BLOCK, INT8, INT8, {A2: Limits(512, 256, nz=False, needs_bias=True), A950: Limits(nz=False)},
    ),
    Scheme(
        "w4a8",
        "INT8 activations scaled per token, INT4 weights per 256 values of an output channel. A power of two moves "
        "from the token scales to the weight scales, so that the chip's float16 partial sums cannot overflow. "
        "A bias is added afterwards.",
        Scaling.GROUP, INT8, INT4, {A2: Limits(256, 8, longest_k=29440, nz=False)}, Bias.AFTER,
    ),
    Scheme(
        "w4a4",
        "INT4 activations scaled per token, INT4 weights per output channel.",
        Scaling.CHANNEL, INT4, INT4, {A2: Limits(8, longest_k=65528, nz=False), A950: Limits(8, nz=False)},
    ),
    Scheme(
        "fp8",
        "E4M3 activations scaled per token, E4M3 weights per output channel.",
        Scaling.CHANNEL, E4M3, E4M3, {A950: Limits()},
    ),
    Scheme(
        "fp8-block",
        "E4M3 activations scaled per 128 values of a token, E4M3 weights per 128 x 128 block. A bias is added "
        "afterwards.",
        Scaling.BLOCK, E4M3, E4M3, {A950: Limits()}, Bias.AFTER,
    ),
    Scheme(
        "hif8",
        "HiFloat8 activations scaled per token, HiFloat8 weights per output channel. The largest magnitude is scaled "
        "to 15, the top of the range where the format has three fraction bits.",
        Scaling.CHANNEL, HIF8, HIF8, {A950: Limits()}, amax_target=15.0,
    ),
    Scheme(
        "mxfp8",
        f"E4M3 activations and weights, with {_MX_FLOOR}.",
        Scaling.MX, E4M3, E4M3, {A950: Limits()},
    ),
    Scheme(
        "mxfp8-ceil",
        "E4M3 activations and weights, with a power-of-two scale for every 32 values by the ceiling rule (scaleAlg 1), "
        "under which nothing saturates.",
        Scaling.MX, E4M3, E4M3, {A950: Limits()}, scale_alg=1,
    ),
    Scheme(
        "mxfp8-fused",
        f"E4M3 activations and weights, with {_MX_FLOOR}. A GELU MLP's up-projection, GELU and quantization are one "
        "call of the grouped operator, whose output feeds the down-projection. That operator has no bias, so the bias "
        "rides in 32 more columns of k.",
        Scaling.MX, E4M3, E4M3, {A950: Limits()}, fuse_gelu=True,
    ),
    Scheme(
        "w4a8-mx",
        f"E4M3 activations and E2M1 weights, with {_MX_FLOOR}.",
        Scaling.MX, E4M3, E2M1, {A950: Limits(8, 8)}, Bias.NARROW,
    ),
    Scheme(
        "mxfp4",
        f"E2M1 activations and weights, with {_MX_FLOOR}.",
        Scaling.MX, E2M1, E2M1, {A950: Limits(4)},
    ),
)  # fmt: skip

SCHEMES = {scheme.name: scheme for scheme in _SCHEMES}


def find_scheme(name: str) -> Scheme:
    if not isinstance(name, str) or name.lower() not in SCHEMES:
        raise StudyError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
    return SCHEMES[name.lower()]


def as_names(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Take one name or several, without repeats."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))
