"""Every mode that we emulate, as the data that phase 1 checks, and the reasons for leaving out the others."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from quantemu.chips import ASCEND_910B, ASCEND_950, Chip
from quantemu.errors import AclnnError
from quantemu.formats import BF16, E1M2, E2M1, E4M3, E5M2, E8M0, FP16, FP32, HIF8, INT4, INT8, INT32, DType
from quantemu.ops.checks import choose_by_dtypes, listed, not_emulated
from quantemu.ops.grouped.experts import ExpertInputs, GroupedProblem, code_dtype, members
from quantemu.ops.grouped.matmul import arithmetic
from quantemu.ops.operator import Call, Mode
from quantemu.ops.quant_matmul import arithmetic as shared
from quantemu.ops.quant_matmul.modes import WORD, Choices, Scaling

WEIGHT_NZ = "aclnnGroupedMatmulWeightNz"
_A2, _950, _BOTH = (ASCEND_910B,), (ASCEND_950,), tuple(Chip)
_HALVES, _FLOATS = (BF16, FP16), (BF16, FP16, FP32)
_INT8 = ((INT8, INT8),)
_FP8 = tuple(product((E4M3, E5M2), (E4M3, E5M2)))
_FP4 = tuple(product((E2M1, E1M2), (E2M1, E1M2)))
_FLOAT8 = (*_FP8, (HIF8, HIF8))
_ACTIVATIONS = {2: "tanh GELU", 4: "fast GELU", 5: "SiLU"}  # by actType


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedMode(Mode):
    """The dtypes that select a mode, the rules on its shapes, and its arithmetic.

    A 16-bit float scale or bias must also have the dtype of out.
    """

    choices: tuple[str, ...] = ("m", "k", "n", "experts", "nz", "weight_list", "transpose_x2", "bias")
    recipe: Callable[[GroupedProblem, ExpertInputs], shared.Recipe]
    pairs: tuple[tuple[DType, DType], ...]  # x and weight, after unpacking
    scale: Choices
    out: tuple[DType, ...]
    token_scale: Choices = (None,)
    bias: Choices = (None,)
    offset: Choices = (None,)
    scaling: Scaling | None = Scaling.CHANNEL  # None if neither scale is read
    scale_key: str = "scale"  # the argument that holds the weight's scale
    per_expert: tuple[str, ...] = ()  # the scales that may have one value for each expert
    nz: tuple[Chip, ...] = ()  # the chips that take an NZ weight
    lists: tuple[Chip, ...] = ()  # and a list of weights
    relu: bool = False
    k_multiple: int = 1
    n_multiple: int = 1
    any_layout: bool = False  # an array needn't be NZ or transposed where the chip wants that

    @property
    def splits_x(self) -> bool:
        return self.pairs == ((INT8, INT4),)

    @property
    def widens_weight(self) -> bool:
        return self.pairs == ((E4M3, E2M1),)

    @property
    def keys(self) -> dict[str, str]:
        """The side inputs that are read, by QuantMatmul's names for them."""
        offsets = {"yOffset": "bias", "x2Offset": "offset"} if self.splits_x else {"bias": "bias"}
        return offsets | ({"x1Scale": "perTokenScale", "x2Scale": self.scale_key} if self.scaling else {})

    def dtypes(self) -> dict[str, Choices]:
        """Return each side argument's choices. They narrow the modes in this order, which puts the blame well."""
        scales: dict[str, Choices] = {"scale": (None,), "antiquantScale": (None,), self.scale_key: self.scale}
        return {"out": self.out, **scales, "perTokenScale": self.token_scale, "bias": self.bias, "offset": self.offset}


# fmt: off
MODES = (
    GroupedMode("gmm-int8-bf16", "INT8 to bfloat16, per channel and per token", _A2,
        recipe=arithmetic.integer_float_scale, pairs=_INT8, scale=(BF16,), token_scale=(FP32, None),
        bias=(None, INT32, BF16), out=(BF16,), nz=_A2, lists=_A2, relu=True),
    GroupedMode("gmm-int8-fp16", "INT8 to float16, per channel and per token", _A2,
        recipe=arithmetic.integer_float_scale, pairs=_INT8, scale=(FP32,), token_scale=(FP32, None),
        bias=(None, INT32), out=(FP16,), nz=_A2, lists=_A2, relu=True),
    GroupedMode("gmm-int8-float", "INT8, float scales per channel or expert, and per token", _950,
        recipe=arithmetic.integer_float_scale, pairs=_INT8, scale=(FP32, BF16), token_scale=(FP32, None),
        bias=(None, INT32, FP32, *_HALVES), out=_HALVES, per_expert=("scale",), nz=_950, relu=True),
    GroupedMode("gmm-int8-static", "INT8, scale word per channel or expert", _950,
        recipe=shared.integer_words, pairs=_INT8, scale=WORD, bias=(None, INT32), out=_HALVES, per_expert=("scale",),
        nz=_950),
    GroupedMode("gmm-int8-requant", "INT8 to INT8, scale word with an offset",
        recipe=shared.integer_words, pairs=_INT8, scale=WORD, bias=(None, INT32), out=(INT8,), lists=_A2),
    GroupedMode("gmm-int8-int32", "INT8 to INT32, scales unused",
        recipe=shared.unscaled, pairs=_INT8, scale=(None, *WORD), token_scale=(None, FP32), bias=(None, INT32),
        out=(INT32,), scaling=None, nz=_BOTH, lists=_A2),
    GroupedMode("gmm-a8w4", "INT8 x INT4, per token and per channel or group", _A2,
        recipe=arithmetic.a8w4, pairs=((INT8, INT4),), scale=WORD, token_scale=(FP32,), bias=(FP32, None),
        offset=(None, FP32), out=_HALVES, scaling=Scaling.GROUP, nz=_A2, lists=_A2, k_multiple=64, n_multiple=8),
    GroupedMode("gmm-a4w4", "INT4, per token and per channel or group", _A2,
        recipe=arithmetic.chained, pairs=((INT4, INT4),), scale=WORD, token_scale=(FP32,), out=_HALVES,
        scaling=Scaling.GROUP, nz=_A2, n_multiple=8),
    GroupedMode("gmm-fp8-dynamic", "FP8 or HiFloat8, float scales per channel, token or expert", _950,
        recipe=arithmetic.float_dynamic, pairs=_FLOAT8, scale=(FP32,), token_scale=(FP32, None), out=_FLOATS,
        per_expert=("scale", "perTokenScale")),
    GroupedMode("gmm-fp8-static", "FP8 or HiFloat8, scale word per channel or expert", _950,
        recipe=shared.float_words, pairs=_FLOAT8, scale=WORD, out=_FLOATS, per_expert=("scale",)),
    GroupedMode("gmm-fp8-block", "FP8 or HiFloat8, per block", _950,
        recipe=shared.blocks, pairs=_FLOAT8, scale=(FP32,), token_scale=(FP32,), out=_FLOATS, scaling=Scaling.BLOCK),
    GroupedMode("gmm-mxfp8", "MXFP8", _950,
        recipe=shared.mx, pairs=_FP8, scale=(E8M0,), token_scale=(E8M0,), out=_FLOATS, scaling=Scaling.MX,
        nz=_950, lists=_950),
    GroupedMode("gmm-mxfp4", "MXFP4", _950,
        recipe=shared.mx, pairs=_FP4, scale=(E8M0,), token_scale=(E8M0,),
        bias=(None, FP32), out=_FLOATS, scaling=Scaling.MX, nz=_950, lists=_950, k_multiple=2),
    GroupedMode("gmm-mx-a8w4", "MXFP8 x MXFP4", _950,
        recipe=shared.mx_a8w4, pairs=((E4M3, E2M1),), scale=(E8M0,), token_scale=(E8M0,), bias=(None, *_HALVES),
        out=_HALVES, scaling=Scaling.MX, scale_key="antiquantScale", nz=_950, lists=_950, k_multiple=64, n_multiple=64,
        version=WEIGHT_NZ),
)
# fmt: on


def _refuse_what_is_left_out(call: Call) -> None:
    x, weight, scale = call["x"][0], call["weight"][0], members(call, "scale")
    pair, activation = (x.dtype, code_dtype(weight)), _ACTIVATIONS.get(call["actType"])
    unknown = "its bits have not been established from public sources"
    if x.dtype in _FLOATS:
        what = f"an x of {x.dtype.name}, as in the unquantized and weight-only modes,"
        raise not_emulated(what, "the chip's 16-bit sums are known only roughly")
    if pair == (INT8, INT8) and activation and call.dtype("out") in _HALVES:
        raise not_emulated(f"actType {call['actType']}, {activation},", unknown)
    if call.chip is ASCEND_950:
        if call["groupType"] == 2 and x.dtype in (E4M3, E5M2, HIF8):
            raise not_emulated("groupType 2, the split along K,", unknown)
        if pair[1] is INT4 or pair == (E4M3, E1M2):
            raise not_emulated(f"a weight of {weight.dtype.name} beside an x of {x.dtype.name} on {call.chip}", unknown)
        if scale and scale[0].is_nz:
            raise not_emulated(f"a scale in {scale[0].format.name}", unknown)
    elif pair == (INT8, INT8) and (call["groupType"] == -1 or len(call["x"]) > 1):
        raise not_emulated("INT8 with groupType -1 or several x tensors", "the manuals and the kernel disagree on it")
    elif pair == (INT8, INT4):
        if (call["tuningConfig"] or ())[1:2] == (1,):
            raise not_emulated("tuningConfig[1] = 1, which selects another weight layout,", unknown)
        grouped = scale and scale[0].ndim == 3 and scale[0].shape[1] > 1
        if members(call, "offset") and (grouped or len(call["weight"]) > 1):
            raise not_emulated("an offset beside several groups along K or a list of weights", unknown)


def choose_mode(call: Call) -> GroupedMode:
    """Return the one mode that the call's dtypes and its scale's rank select."""
    _refuse_what_is_left_out(call)
    x, weight, scale = call["x"][0], call["weight"][0], members(call, "scale")
    pair = (code_dtype(x), code_dtype(weight))
    known = [mode for mode in call.operator.modes if isinstance(mode, GroupedMode) and pair in mode.pairs]
    if not (modes := [mode for mode in known if call.chip in mode.chips]):
        raise AclnnError(
            f"x and weight must have dtypes that {call.chip} multiplies, got {x.dtype.name} and {weight.dtype.name}"
            + (", which the other chip does" if known else "")
        )
    if pair in _FLOAT8:
        by_block = bool(scale) and scale[0].dtype is FP32 and scale[0].ndim == 3
        modes = [mode for mode in modes if (mode.scaling is Scaling.BLOCK) == by_block]
    out = call.dtype("out", x.dtype)
    dtypes = {
        key: out if key == "out" else next((t.dtype for t in members(call, key)), None) for key in modes[0].dtypes()
    }
    if dtypes["perTokenScale"] is None and pair[1] is INT4 and x.shape[:1] == (0,):
        del dtypes["perTokenScale"]  # with no rows, the chip doesn't ask for it
    when = f"on {call.chip} when x is {pair[0].name}, weight is {pair[1].name}"
    mode = choose_by_dtypes(modes, dtypes, lambda mode, key: mode.dtypes()[key], when)
    for key, dtype in dtypes.items():
        if dtype in _HALVES and dtype is not out:
            raise AclnnError(f"a 16-bit {key} must have the dtype of out, {out.name}, got {listed([dtype])}")
    return mode
