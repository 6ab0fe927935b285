"""The vendor's accuracy rules: those of ops-test-kit (TTK), of the CANN precision standard and of msprobe."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from quantemu.diagnosis.outputs import WIDE_FLOATS, Doubles, Mask, Output, decode, differing
from quantemu.formats import BF16, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, DType

Outcome = Literal["pass", "warn", "fail"]


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str  # the figures that decided it


class Limits(NamedTuple):
    relative: float
    rtol: float
    atol: float
    largest_error: float


_LIMITS = {
    FP16: Limits(2**-10, 2**-9, 2**-9, 0.1),
    BF16: Limits(2**-7, 2**-6, 2**-6, 1),
    FP32: Limits(2**-13, 2**-10, 2**-16, 0.01),
    E4M3: Limits(2**-3, 2**-2, 2**-4, 4),
    E5M2: Limits(2**-2, 2**-1, 2**-3, 8),
}
_EPSILON = {FP16: 2**-10, BF16: 2**-8, FP32: 2**-23}
# cross_check: the magnitude below which a value is small, and the error that counts there.
_SMALL = {FP16: (2**-11, 2**-16), BF16: (2**-8, 2**-16), FP32: (2**-14, 2**-30)}
CROSS_CHECK_LEVELS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}


@dataclass(frozen=True)
class Tolerances:
    """The settings that a TTK case may change. None is the vendor's default for the dtype."""

    rtol: float | None = None
    ptol: float | None = None
    atol: float | None = None
    level: str = "L1"

    def __post_init__(self) -> None:
        for name in ("rtol", "ptol", "atol"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < np.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {value}")
        if self.level not in CROSS_CHECK_LEVELS:
            raise ValueError(f"level must be one of {', '.join(CROSS_CHECK_LEVELS)}, but is {self.level!r}")


@dataclass
class Errors:
    """What the rules are computed from. Equal elements add no error, so most figures need only the others.

    MX values are taken in units of the golden block's scale, which is what the FP8 limits are written for.
    """

    golden: Output
    actual: Output
    different: Mask
    third: Output | None = None
    tolerances: Tolerances = field(default_factory=Tolerances)

    def __post_init__(self) -> None:
        self.dtype, self.total = self.golden.dtype, max(self.different.size, 1)
        self.wanted, self.got = self.golden[self.different], self.actual[self.different]
        wanted, got = self.wanted.values(), self.got.values()
        finite = np.isfinite(wanted) & np.isfinite(got)
        self.special = int(np.count_nonzero(~(finite | (wanted == got) | (np.isnan(wanted) & np.isnan(got)))))
        self.finite_wanted, self.finite_got = wanted[finite], got[finite]
        unit = 1.0 if self.wanted.scales is None else decode(self.wanted.scales[finite], E8M0)
        self.size: Doubles = np.abs(self.finite_wanted) / unit
        self.error: Doubles = np.abs(self.finite_got - self.finite_wanted) / unit

    @cached_property
    def equal_values(self) -> Doubles:
        values = self.golden[~self.different].values()
        return values[np.isfinite(values)]

    @cached_property
    def largest(self) -> float:
        return float(self.error.max(initial=0))

    @cached_property
    def cosine(self) -> float:
        shared = np.dot(self.equal_values, self.equal_values)
        wanted, got = self.finite_wanted, self.finite_got
        norms = np.sqrt(shared + np.dot(wanted, wanted)) * np.sqrt(shared + np.dot(got, got))
        return float((shared + np.dot(wanted, got)) / norms) if norms else float(self.largest == 0)

    def count(self, beyond: Mask) -> int:
        """Count the elements beyond a limit, which a NaN or infinity mismatch always is."""
        return int(np.count_nonzero(beyond)) + self.special

    def misses(self, parts: int) -> int:
        return self.count(self.error / (self.size + _EPSILON[self.dtype]) >= 1 / parts)

    def meets_double(self, parts: int) -> bool:
        """Tell whether fewer than one element in `parts` has a relative error of one in `parts` or more."""
        return self.misses(parts) * parts < self.total

    def share(self, count: int) -> str:
        return f"{100 * count / self.total:.3g}%"


def _verdict(passed: bool | np.bool_, detail: str) -> Verdict:
    return Verdict("pass" if passed else "fail", detail)


def _unless_special(errors: Errors, passed: bool | np.bool_, detail: str) -> Verdict:
    if errors.special:
        return Verdict("fail", f"{errors.special} NaN or infinity mismatches")
    return _verdict(passed, detail)


def _binary(errors: Errors) -> Verdict:
    count = errors.wanted.codes.size
    return _verdict(count == 0, f"{count} differ")


def _stat_rel_err(errors: Errors) -> Verdict:
    limit = _LIMITS[errors.dtype].relative
    relative = errors.error / (errors.size + 1e-7)
    mere, mare = relative.sum() / max(relative.size + errors.equal_values.size, 1), relative.max(initial=0)
    detail = f"MERE {mere:.3g} (limit {limit:.3g}), MARE {mare:.3g} (limit {10 * limit:.3g})"
    return _unless_special(errors, mere < limit and mare < 10 * limit, detail)


def _mix_tolerance(errors: Errors) -> Verdict:
    limits = _LIMITS[errors.dtype]
    count = errors.count(errors.error > limits.atol + limits.rtol * errors.size)
    detail = f"{errors.share(count)} out (limit 1%), max error {errors.largest:.3g} (limit {limits.largest_error:g})"
    return _unless_special(errors, count * 100 <= errors.total and errors.largest <= limits.largest_error, detail)


def _close(errors: Errors) -> Verdict:
    default = 0.001 if errors.dtype in (FP16, BF16) else 0.0001
    given = errors.tolerances
    rtol, ptol = (default if value is None else value for value in (given.rtol, given.ptol))
    atol = 1e-8 if given.atol is None else given.atol
    count = errors.count(errors.error > atol + rtol * errors.size)
    return _verdict(count / errors.total <= ptol, f"{errors.share(count)} beyond rtol {rtol:g} (limit {100 * ptol:g}%)")


def _cosine(errors: Errors) -> Verdict:
    return _unless_special(errors, 1 - errors.cosine <= 0.01, f"similarity {errors.cosine:.6f} (limit 0.99)")


def _requant(errors: Errors) -> Verdict:
    # In int8, as the vendor has it: a pure sign flip differs by -128, whose absolute value wraps to -128 again.
    far = np.abs(errors.got.codes.view(np.int8) - errors.wanted.codes.view(np.int8)) > 1
    if errors.wanted.scales is not None:
        far |= errors.wanted.scales != errors.got.scales
    count = int(np.count_nonzero(far))
    return _verdict(count * 1000 <= errors.total, f"{errors.share(count)} over one code apart (limit 0.1%)")


def _quant(errors: Errors) -> Verdict:
    count, ptol = errors.count(errors.error > 1), errors.tolerances.ptol or 0
    return _verdict(count / errors.total <= ptol, f"{errors.share(count)} over 1 apart (limit {100 * ptol:g}%)")


def _cross_check(errors: Errors) -> Verdict:
    assert errors.third is not None
    small, noticed = _SMALL[errors.dtype]
    large_count = max(np.count_nonzero(np.abs(errors.golden.values()) >= small), 1)

    def figures(of: Errors) -> tuple[Doubles, int]:
        large = of.size >= small
        error = of.error[large]
        relative = error / (of.size[large] + 1e-7)
        measures = [relative.max(initial=0), relative.sum() / large_count, np.sqrt(np.dot(error, error) / large_count)]
        return np.array(measures), int(np.count_nonzero(of.error[~large] > noticed))

    ours, our_count = figures(errors)
    theirs, their_count = figures(Errors(errors.golden, errors.third, differing(errors.golden, errors.third)))
    ratios, limits = ours / np.maximum(theirs, small), CROSS_CHECK_LEVELS[errors.tolerances.level]
    allowed = 2 * max(their_count, 1)
    named = zip(("MARE", "MERE", "RMSE"), ratios, limits, strict=True)
    detail = ", ".join(f"{name} ratio {ratio:.3g} (limit {limit:g})" for name, ratio, limit in named)
    detail += f", {our_count} small values off (limit {allowed})"
    return _unless_special(errors, (ratios <= limits).all() and our_count <= allowed, detail)


def _double_thousandth(errors: Errors) -> Verdict:
    return _verdict(errors.meets_double(1000), f"{errors.share(errors.misses(1000))} off by 0.1% (limit 0.1%)")


def _msprobe(errors: Errors) -> Verdict:
    if errors.cosine < 0.99:
        return Verdict("fail", f"similarity {errors.cosine:.6f} (limit 0.99)")
    if errors.largest < 0.001 and not errors.special:
        return Verdict("pass", f"max error {errors.largest:.3g} (limit 0.001)")
    needed = 1000 if errors.dtype is FP32 else 100
    stages: tuple[tuple[int, Outcome], ...] = ((needed, "fail"), (10 * needed, "warn"))
    for parts, outcome in stages:
        detail = f"{errors.share(errors.misses(parts))} off by {100 / parts:g}% (limit {100 / parts:g}%)"
        if not errors.meets_double(parts):
            return Verdict(outcome, detail)
    return Verdict("pass", detail)


def _ttk(errors: Errors) -> Verdict:
    """TTK's default rule for the dtype. It takes MX scales as a tensor of their own, which must be equal."""
    if errors.wanted.scales is not None and (errors.wanted.scales != errors.got.scales).any():
        return Verdict("fail", "binary on the scale bytes")
    name = "mix_tolerance" if errors.dtype in _LIMITS else "requant" if errors.dtype is HIF8 else "binary"
    return Verdict(RULES[name].judge(errors).outcome, f"as {name}")


class Rule(NamedTuple):
    judge: Callable[[Errors], Verdict]
    dtypes: tuple[DType, ...] = tuple(ELEMENTS)


RULES = {
    "binary": Rule(_binary),
    "ttk": Rule(_ttk),
    "mix_tolerance": Rule(_mix_tolerance, tuple(_LIMITS)),
    "stat_rel_err": Rule(_stat_rel_err, tuple(_LIMITS)),
    "close": Rule(_close),
    "cosine": Rule(_cosine),
    "requant": Rule(_requant, (E4M3, E5M2, HIF8)),
    "quant": Rule(_quant, (INT8, INT4)),
    "double_thousandth": Rule(_double_thousandth, WIDE_FLOATS),
    "msprobe": Rule(_msprobe, WIDE_FLOATS),
    "cross_check": Rule(_cross_check, WIDE_FLOATS),
}
ALIASES = {"bits": "binary", "mixed": "mix_tolerance"}


def rule_name(name: str) -> str:
    if ALIASES.get(name, name) not in RULES:
        raise ValueError(f"verdict must be one of {', '.join([*ALIASES, *RULES])}, but is {name!r}")
    return ALIASES.get(name, name)


def judge(errors: Errors) -> dict[str, Verdict]:
    """Apply every rule that is defined for the output's dtype. cross_check also needs a third result."""
    return {
        name: rule.judge(errors)
        for name, rule in RULES.items()
        if errors.dtype in rule.dtypes and (name != "cross_check" or errors.third is not None)
    }
