"""A call's tensors, and x1 and x2 as the chip sees them."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from quantemu.errors import AclnnError
from quantemu.formats import E2M1, E4M3, FP32, INT4, INT32, DType, Format
from quantemu.layouts import CARRIED, Shape, is_transposed_view, swapped
from quantemu.ops.operator import Call
from quantemu.ops.quant_matmul.modes import V5, WEIGHT_NZ
from quantemu.tensor import TensorDesc


def tensors(call: Call) -> dict[str, TensorDesc]:
    return {key: value for key, value in call.items() if isinstance(value, TensorDesc)}


def is_v5(call: Call) -> bool:
    return call.operator.name == V5


def is_weight_nz(call: Call) -> bool:
    return call.operator.name == WEIGHT_NZ


def reads_nz(call: Call) -> bool:
    label = call["x2"].format
    alias = is_v5(call) and label is Format.ACL_FORMAT_FRACTAL_NZ_C0_32
    return is_weight_nz(call) or alias or label is Format.ACL_FORMAT_FRACTAL_NZ


@dataclass(frozen=True)
class Matrix:
    """x1 or x2. The stored matrix is the view, or its transpose if `is_swapped`; its last axis is the inner one."""

    name: str
    desc: TensorDesc
    dtype: DType  # after unpacking
    flag: bool  # transposeX1 or transposeX2, as passed
    is_swapped: bool  # the chip reads a transposed view as the dense matrix, and inverts the flag
    either_way: bool = False  # a bare transposed view, whose values are the same swapped or not

    @property
    def transposed(self) -> bool:
        return self.flag != self.is_swapped

    @property
    def batch(self) -> Shape:
        return self.desc.shape[:-2]

    @property
    def carried(self) -> int:
        """The codes in one element."""
        return 1 if self.dtype is self.desc.dtype else CARRIED

    @property
    def stored(self) -> tuple[int, int]:
        *_, rows, columns = swapped(self.desc.shape) if self.is_swapped else self.desc.shape
        return rows, columns * self.carried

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
        """Return the matrix with that value of `transposed`, or raise if it can't be read so."""
        plain = self.desc.is_array and not self.desc.is_nz and self.dtype is self.desc.dtype
        if self.transposed == transposed or self.either_way or (any_layout and plain):
            return replace(self, is_swapped=self.flag != transposed, either_way=False)
        flag = f"transpose{self.name.upper()}"
        seen = f"{flag} = {self.flag} with strides {self.desc.strides}"
        if self.is_swapped:
            seen += ", a transposed view, which inverts the flag"
        if self.desc.from_numpy and self.desc.is_nz:
            seen += "; choose the other layout with to_nz(..., transposed=...)"
        wanted = f"be transposed, by {flag} or as a transposed view," if transposed else "not be transposed"
        raise AclnnError(f"{self.name} must {wanted} {why}, got {seen}")


def _matrix(name: str, desc: TensorDesc, dtype: DType, flag: bool) -> Matrix:
    is_swapped = is_transposed_view(desc.shape, desc.strides)
    if not desc.from_numpy or desc.is_nz:
        return Matrix(name, desc, dtype, flag, is_swapped)
    is_swapped = is_swapped or 0 < abs(desc.live_strides[-2]) < abs(desc.live_strides[-1])
    return Matrix(name, desc, dtype, flag, is_swapped, either_way=is_swapped and dtype is desc.dtype)


def matrices(call: Call) -> tuple[Matrix, Matrix]:
    """Return x1 and x2, with transposed views recognised and carriers unpacked."""
    for name in ("x1", "x2"):
        if len(call[name].shape) < 2:
            raise AclnnError(f"{name} must have 2 to 6 axes, got shape {call[name].shape}")
    left, right = call["x1"], call["x2"]
    carried = {INT32: INT4}
    x1 = _matrix("x1", left, carried.get(left.dtype, left.dtype), call["transposeX1"])
    if is_weight_nz(call) and left.dtype is E4M3:
        carried[FP32] = E2M1
    x2 = _matrix("x2", right, carried.get(right.dtype, right.dtype), call["transposeX2"])

    # Swapping a carrier changes which axis is packed. A bare one's memory order must not decide that, so it is
    # swapped only if the call would otherwise be wrong.
    if left.from_numpy and x1.dtype is not left.dtype and not x1.flag:
        x1 = replace(x1, is_swapped=False)
    if right.from_numpy and not right.is_nz and x2.dtype is not right.dtype and replace(x2, is_swapped=False).k == x1.k:
        x2 = replace(x2, is_swapped=False)
    return x1, x2


def batch_shape(x1: Matrix, x2: Matrix) -> Shape:
    """Check that the matrices can be multiplied, and return their broadcast batch axes."""
    if x1.k != x2.k:
        raise AclnnError(
            f"x1 and x2 must have the same k, got {x1.k} from x1 ({x1.desc}, transposeX1 = {x1.flag}) "
            f"and {x2.k} from x2 ({x2.desc}, transposeX2 = {x2.flag})"
        )
    pairs = list(zip_longest(reversed(x1.batch), reversed(x2.batch), fillvalue=1))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise AclnnError(f"the batch axes of x1 and x2 must broadcast, got {x1.batch} and {x2.batch}")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))
