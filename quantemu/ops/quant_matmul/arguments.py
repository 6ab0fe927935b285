"""A call's tensors, and x1 and x2 as the chip sees them after folding and unpacking."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from quantemu.chips import Chip
from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, FP32, INT4, INT32, DType, Format
from quantemu.layouts import Shape, is_transposed_view, swapped
from quantemu.ops.operands import CARRIED
from quantemu.ops.quant_matmul.entries import V3, V4, V5, WEIGHT_NZ, Entry
from quantemu.tensor import Tensor, TensorDesc

NAMES = ("x1", "x2", "x1Scale", "x2Scale", "yScale", "x1Offset", "x2Offset", "yOffset", "bias", "out")
_OLD_NAMES = {"x1Scale": "pertokenScaleOptional", "x2Scale": "scale", "x2Offset": "offset"}
_BOTH_NAMES = tuple(f"{name} ({_OLD_NAMES[name]})" if name in _OLD_NAMES else name for name in NAMES)


def names_in(entry: Entry) -> tuple[str, ...]:
    """Return `NAMES` for messages, with those that V3 and V4 give the arguments."""
    return _BOTH_NAMES if entry is V3 or entry is V4 else NAMES


class Arguments(NamedTuple):
    """The tensors of a call, in the order of `NAMES`."""

    x1: Tensor | None
    x2: Tensor | None
    x1_scale: Tensor | None
    x2_scale: Tensor | None
    y_scale: Tensor | None
    x1_offset: Tensor | None
    x2_offset: Tensor | None
    y_offset: Tensor | None
    bias: Tensor | None
    out: Tensor | None


@dataclass(frozen=True)
class Call:
    """All that phase 1 looks at. `descs` has a key for each of `NAMES` that is present."""

    entry: Entry
    chip: Chip
    descs: dict[str, TensorDesc]
    transpose_x1: bool
    transpose_x2: bool
    group_size: int | None  # None, from the NumPy API, is whichever fits

    @property
    def is_v5(self) -> bool:
        return self.entry.name == V5.name

    @property
    def is_weight_nz(self) -> bool:
        return self.entry.name == WEIGHT_NZ.name

    @property
    def reads_nz(self) -> bool:
        label = self.descs["x2"].format
        alias = self.is_v5 and label is Format.ACL_FORMAT_FRACTAL_NZ_C0_32
        return self.is_weight_nz or alias or label is Format.ACL_FORMAT_FRACTAL_NZ

    def called(self, name: str) -> str:
        """Return an argument's name for messages."""
        return names_in(self.entry)[NAMES.index(name)]


@dataclass(frozen=True)
class Matrix:
    """x1 or x2. The stored matrix is the view, or its transpose if `folded`; its last axis is the inner one."""

    name: str
    desc: TensorDesc
    dtype: DType  # after unpacking
    flag: bool  # transposeX1 or transposeX2, as passed
    folded: bool
    either_way: bool = False  # a bare transposed view, whose values are the same folded or not

    @property
    def transposed(self) -> bool:
        return self.flag != self.folded

    @property
    def batch(self) -> Shape:
        return self.desc.shape[:-2]

    @property
    def stored(self) -> tuple[int, int]:
        *_, rows, columns = swapped(self.desc.shape) if self.folded else self.desc.shape
        return rows, columns * (1 if self.dtype is self.desc.dtype else CARRIED)

    @property
    def k(self) -> int:
        return self.stored[(self.name == "x1") != self.transposed]

    @property
    def lines(self) -> int:
        """m for x1, and n for x2."""
        return self.stored[(self.name == "x1") == self.transposed]

    @property
    def inner_lengths(self) -> Shape:
        """The lengths that the inner axis may be taken to have."""
        return self.stored if self.either_way else self.stored[1:]

    def oriented(self, transposed: bool, why: str, any_layout: bool) -> "Matrix":
        """Return the matrix with that value of its folded flag, or raise if it can't be read so."""
        plain = self.desc.is_array and not self.desc.is_nz and self.dtype is self.desc.dtype
        if self.transposed == transposed or self.either_way or (any_layout and plain):
            return replace(self, folded=self.flag != transposed, either_way=False)
        flag = f"transpose{self.name.upper()}"
        seen = f"{flag} = {self.flag} with strides {self.desc.strides}"
        if self.folded:
            seen += ", a transposed view, which inverts the flag"
        if self.desc.from_numpy and self.desc.is_nz:
            seen += "; choose the other layout with to_nz(..., transposed=...)"
        wanted = f"be transposed, by {flag} or as a transposed view," if transposed else "not be transposed"
        raise AclnnError(f"{self.name} must {wanted} {why}, got {seen}")


def _matrix(name: str, desc: TensorDesc, dtype: DType, flag: bool) -> Matrix:
    folded = is_transposed_view(desc.shape, desc.strides)
    if not desc.from_numpy or desc.is_nz:
        return Matrix(name, desc, dtype, flag, folded)
    folded = folded or 0 < abs(desc.live_strides[-2]) < abs(desc.live_strides[-1])
    return Matrix(name, desc, dtype, flag, folded, either_way=folded and dtype is desc.dtype)


def matrices(call: Call) -> tuple[Matrix, Matrix]:
    """Fold and unpack x1 and x2."""
    for name in ("x1", "x2"):
        if len(call.descs[name].shape) < 2:
            raise AclnnError(f"{name} must have 2 to 6 axes, got shape {call.descs[name].shape}")
    left, right = call.descs["x1"], call.descs["x2"]
    carried = {INT32: INT4}
    x1 = _matrix("x1", left, carried.get(left.dtype, left.dtype), call.transpose_x1)
    if call.is_weight_nz and left.dtype is E4M3:
        carried[FP32] = E2M1
    x2 = _matrix("x2", right, carried.get(right.dtype, right.dtype), call.transpose_x2)

    # Folding a carrier changes which axis is packed. A bare one's memory order must not decide that, so it folds
    # only if the call would otherwise be wrong.
    if left.from_numpy and x1.dtype is not left.dtype and not x1.flag:
        x1 = replace(x1, folded=False)
    if right.from_numpy and not right.is_nz and x2.dtype is not right.dtype and replace(x2, folded=False).k == x1.k:
        x2 = replace(x2, folded=False)
    return x1, x2
