"""The operators that a case can name: each one's phase-1 parameters, in order."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from quantemu.io.errors import InputError, unknown


class Kind(Enum):
    INPUT = "an input"
    INPUT_LIST = "an input list"  # an aclTensorList, which these operators want to hold one tensor
    OUTPUT = "an output"
    BOOL = "true or false"
    INT = "an integer"
    FLOAT = "a number"
    TEXT = "a string"
    INTS = "a list of integers"
    DTYPE = "a dtype"
    GROUP_SIZE = "an integer, or [m, n, k] with each from 0 to 65535"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: Any = None  # an attribute's value when a case leaves it out; a dtype then follows the first output
    required: bool = False  # tensors only
    is_weight: bool = False  # the right-hand matrix, which a checkpoint holds with its axes swapped


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: tuple[Parameter, ...]

    @property
    def inputs(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind in (Kind.INPUT, Kind.INPUT_LIST)}

    @property
    def outputs(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind is Kind.OUTPUT}

    @property
    def attributes(self) -> dict[str, Parameter]:
        return {p.name: p for p in self.parameters if p.kind not in (Kind.INPUT, Kind.INPUT_LIST, Kind.OUTPUT)}

    @property
    def is_matmul(self) -> bool:
        return self.name.startswith("aclnnQuantMatmul")

    @property
    def only_chip(self) -> str | None:
        return "Ascend950" if self.name.startswith(("aclnnGrouped", "aclnnDynamicMxQuant")) else None

    @property
    def takes_nz_only(self) -> bool:
        return self.name.endswith("WeightNz")


def _required(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, Kind.INPUT, required=True) for name in names)


def _optional(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, Kind.INPUT) for name in names)


def _outputs(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, Kind.OUTPUT, required=True) for name in names)


def _int(name: str, default: int = 0) -> Parameter:
    return Parameter(name, Kind.INT, default)


def _float(name: str) -> Parameter:
    return Parameter(name, Kind.FLOAT, 0.0)


_MATRICES = (*_required("x1"), Parameter("x2", Kind.INPUT, required=True, is_weight=True))
_TRANSPOSES = (Parameter("transposeX1", Kind.BOOL, False), Parameter("transposeX2", Kind.BOOL, False))
_V5 = (
    *_MATRICES,
    *_optional("x1Scale"),
    *_required("x2Scale"),
    *_optional("yScale", "x1Offset", "x2Offset", "yOffset", "bias"),
    *_TRANSPOSES,
    Parameter("groupSize", Kind.GROUP_SIZE, 0),
    *_outputs("out"),
)
_V3_HEAD = (*_MATRICES, *_required("scale"), *_optional("offset"))
_V3_TAIL = (*_optional("bias"), *_TRANSPOSES, *_outputs("out"))
_DST_TYPE = Parameter("dstType", Kind.DTYPE)
_DST_TYPE_MAX = _float("dstTypeMax")
_ROUND_MODE = Parameter("roundModeOptional", Kind.TEXT, "rint")
_ROW_HEAD = (*_required("x"), *_optional("smoothScalesOptional", "groupIndexOptional"), _DST_TYPE)
_ROW_MODE = (Parameter("isSymmetrical", Kind.BOOL, True), Parameter("quantMode", Kind.TEXT, "pertoken"))
_ROW_TAIL = (*_outputs("yOut", "scaleOut"), Parameter("offsetOut", Kind.OUTPUT))
_MX_HEAD = (*_required("x"), _int("axis", -1), _ROUND_MODE, _DST_TYPE, _int("blocksize", 32), _int("scaleAlg"))
_MX_TAIL = _outputs("yOut", "mxscaleOut")
_BLOCK_HEAD = (
    *_required("x"),
    _float("minScale"),
    _ROUND_MODE,
    _DST_TYPE,
    _int("rowBlockSize", 1),
    _int("colBlockSize", 128),
)

_PARAMETERS: dict[str, tuple[Parameter, ...]] = {
    "aclnnQuantMatmulV5": _V5,
    "aclnnQuantMatmulWeightNz": _V5,
    "aclnnQuantMatmulV4": (*_V3_HEAD, *_optional("pertokenScaleOptional"), *_V3_TAIL),
    "aclnnQuantMatmulV3": (*_V3_HEAD, *_V3_TAIL),
    "aclnnGroupedMatmulActivationQuantWeightNz": (
        *_required("x", "groupList"),
        Parameter("weight", Kind.INPUT_LIST, required=True, is_weight=True),
        Parameter("weightScale", Kind.INPUT_LIST, required=True),
        Parameter("bias", Kind.INPUT_LIST),
        *_required("xScaleOptional"),
        Parameter("activationType", Kind.TEXT, "gelu_tanh"),
        _int("groupListType"),
        Parameter("tuningConfig", Kind.INTS),
        Parameter("quantMode", Kind.TEXT, "mx"),
        Parameter("roundMode", Kind.TEXT, "rint"),
        _int("scaleAlg"),
        _DST_TYPE_MAX,
        *_outputs("y", "yScale"),
    ),
    "aclnnDynamicQuant": (*_required("x"), *_optional("smoothScalesOptional"), *_outputs("yOut", "scaleOut")),
    "aclnnDynamicQuantV2": (*_ROW_HEAD, *_ROW_TAIL),
    "aclnnDynamicQuantV3": (*_ROW_HEAD, *_ROW_MODE, *_ROW_TAIL),
    "aclnnDynamicQuantV4": (*_ROW_HEAD, *_ROW_MODE, _DST_TYPE_MAX, *_ROW_TAIL),
    "aclnnDynamicMxQuant": (*_MX_HEAD, *_MX_TAIL),
    "aclnnDynamicMxQuantV2": (*_MX_HEAD, _DST_TYPE_MAX, *_MX_TAIL),
    "aclnnDynamicMxQuantV3": (*_MX_HEAD, _DST_TYPE_MAX, _float("maxLowBound"), *_MX_TAIL),
    "aclnnDynamicBlockQuant": (*_BLOCK_HEAD, *_outputs("yOut", "scaleOut")),
    "aclnnDynamicBlockQuantV2": (*_BLOCK_HEAD, _DST_TYPE_MAX, *_outputs("yOut", "scaleOut")),
    "aclnnAscendQuantV3": (
        *_required("x", "scale"),
        *_optional("offset"),
        Parameter("sqrtMode", Kind.BOOL, False),
        Parameter("roundMode", Kind.TEXT, "round"),
        _DST_TYPE,
        _int("axis", -1),
        *_outputs("y"),
    ),
    "aclnnQuantize": (
        *_required("x", "scales"),
        *_optional("zeroPoints"),
        Parameter("dtype", Kind.DTYPE),
        _int("axis", -1),
        *_outputs("out"),
    ),
    "aclnnTransQuantParamV2": (*_required("scale"), *_optional("offset"), *_outputs("out")),
    "aclnnTransQuantParamV3": (*_required("scale"), *_optional("offset"), _int("roundMode"), *_outputs("out")),
    "aclnnConvertWeightToINT4Pack": (*_required("weight"), *_outputs("weightInt4Pack")),
    "aclnnNpuFormatCast": (*_required("srcTensor"), *_outputs("dstTensor")),
}
OPERATORS = {name: Operator(name, parameters) for name, parameters in _PARAMETERS.items()}


def find_operator(name: str) -> Operator:
    """Return an operator by its name, with or without `aclnn`, in any letter case."""
    wanted = name.strip().lower().removeprefix("aclnn").removesuffix("getworkspacesize")
    for operator in OPERATORS.values():
        if operator.name.lower() == f"aclnn{wanted}":
            return operator
    if wanted == "transmatmulweight":
        raise InputError(f"{name} works in place and has no output; aclnnNpuFormatCast gives the same bytes")
    raise unknown("operator", name, OPERATORS)
