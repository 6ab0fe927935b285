"""The vendor's accuracy rules: those of ops-test-kit (TTK), of the CANN precision standard and of msprobe."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from quantemu.diagnosis.outputs import WIDE_FLOATS, CodedArray, Doubles, Mask, decode
from quantemu.formats import BF16, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, DType
from quantemu.io.errors import InputError

TTK_VERSION = "ops-test-kit 36750932"  # the commit whose defaults `ttk` follows

Outcome = Literal["pass", "warn", "fail"]


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str  # the figures that decided it


class DtypeLimits(NamedTuple):
    relative: float
    rtol: float
    atol: float
    largest_error: float


_LIMITS = {
    FP16: DtypeLimits(2**-10, 2**-9, 2**-9, 0.1),
    BF16: DtypeLimits(2**-7, 2**-6, 2**-6, 1),
    FP32: DtypeLimits(2**-13, 2**-10, 2**-16, 0.01),
    E4M3: DtypeLimits(2**-3, 2**-2, 2**-4, 4),
    E5M2: DtypeLimits(2**-2, 2**-1, 2**-3, 8),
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
                raise InputError(f"{name} must be finite and not negative, but is {value}")
        if self.level not in CROSS_CHECK_LEVELS:
            raise InputError(f"level must be one of {', '.join(CROSS_CHECK_LEVELS)}, but is {self.level!r}")


class ErrorStats:
    """The counts, sums and maxima that the rules need, gathered a piece of an output at a time.

    MX errors are taken in units of the golden block's scale, which is what the FP8 limits are written for.
    """

    def __init__(self, dtype: DType, size: int, tolerances: Tolerances) -> None:
        self.dtype, self.size, self.tolerances = dtype, max(size, 1), tolerances
        default = 0.001 if dtype in (FP16, BF16) else 0.0001
        self.rtol, self.ptol = (default if value is None else value for value in (tolerances.rtol, tolerances.ptol))
        self.counts: dict[str, int] = defaultdict(int)
        self.sums: dict[str, float] = defaultdict(float)
        self.maxima: dict[str, float] = defaultdict(float)
        self.third: ErrorStats | None = None  # of the result from other hardware

    def add(self, golden: CodedArray, dump: CodedArray, different: Mask) -> None:
        wanted, got = golden[different], dump[different]
        # In int8, as the vendor has it: a pure sign flip differs by -128, whose absolute value wraps to -128 again.
        far = np.abs(got.codes.astype(np.int8) - wanted.codes.astype(np.int8)) > 1
        other_scale = np.asarray(wanted.scales != got.scales)
        self._count(mismatches=different, far_codes=far | other_scale, other_scales=other_scale)
        if dump.unrounded is None:  # equal elements add no error, so most figures need only the others
            self._add_equal(golden[~different].values())
            self._add_errors(wanted.values(), got.values(), wanted.scales)
        else:  # the file is TTK's reference, and the emulator's result is held to it
            unit = 1.0 if dump.scales is None else decode(dump.scales, E8M0)
            self._add_errors(dump.unrounded.astype(np.float64) * unit, golden.values(), dump.scales)

    def _count(self, **masks: Mask) -> None:
        for name, mask in masks.items():
            self.counts[name] += int(np.count_nonzero(mask))

    def _add_equal(self, values: Doubles) -> None:
        values = values[np.isfinite(values)]
        self.counts["finite"] += values.size
        self.sums["equal squares"] += np.square(values).sum()
        self._count(large=np.abs(values) >= _SMALL.get(self.dtype, (0, 0))[0])

    def _add_errors(self, wanted: Doubles, got: Doubles, scales: np.ndarray | None) -> None:
        finite = np.isfinite(wanted) & np.isfinite(got)
        self._count(finite=finite, special=~(finite | (wanted == got) | (np.isnan(wanted) & np.isnan(got))))
        wanted, got, unit = wanted[finite], got[finite], 1.0 if scales is None else decode(scales[finite], E8M0)
        size, error = np.abs(wanted) / unit, np.abs(got - wanted) / unit
        relative, atol = error / (size + 1e-7), 1e-8 if self.tolerances.atol is None else self.tolerances.atol
        sums = {"golden squares": wanted * wanted, "dump squares": got * got, "products": wanted * got}
        sums["relative"], maxima = relative, {"error": error, "relative": relative}
        self._count(close=error > atol + self.rtol * size, quant=error > 1)
        if limits := _LIMITS.get(self.dtype):
            self._count(mix_tolerance=error > limits.atol + limits.rtol * size)
        if self.dtype in WIDE_FLOATS:
            (small, noticed), guarded = _SMALL[self.dtype], error / (size + _EPSILON[self.dtype])
            self._count(**{f"1 in {parts}": guarded >= 1 / parts for parts in (100, 1000, 10000)})
            large = size >= small
            self._count(large=large, small_off=~large & (error > noticed))
            sums["large relative"] = maxima["large relative"] = relative * large
            sums["large squares"] = error * error * large
        for name, values in sums.items():
            self.sums[name] += values.sum()
        for name, values in maxima.items():
            self.maxima[name] = max(self.maxima[name], values.max(initial=0))

    def beyond(self, limit: str) -> int:
        """Count the elements beyond a limit, which a NaN or infinity mismatch always is."""
        return self.counts[limit] + self.counts["special"]

    def share(self, count: int) -> str:
        return f"{100 * count / self.size:.3g}%"

    def cosine(self) -> float:
        shared = self.sums["equal squares"]
        norms = np.sqrt(shared + self.sums["golden squares"]) * np.sqrt(shared + self.sums["dump squares"])
        return float((shared + self.sums["products"]) / norms) if norms else float(self.maxima["error"] == 0)


def _verdict(passed: bool | np.bool_, detail: str) -> Verdict:
    return Verdict("pass" if passed else "fail", detail)


def _unless_special(stats: ErrorStats, passed: bool | np.bool_, detail: str) -> Verdict:
    special = stats.counts["special"]
    return Verdict("fail", f"{special} NaN or infinity mismatches") if special else _verdict(passed, detail)


def _binary(stats: ErrorStats) -> Verdict:
    return _verdict(not stats.counts["mismatches"], f"{stats.counts['mismatches']} differ")


def _stat_rel_err(stats: ErrorStats) -> Verdict:
    limit = _LIMITS[stats.dtype].relative
    mere, mare = stats.sums["relative"] / max(stats.counts["finite"], 1), stats.maxima["relative"]
    detail = f"MERE {mere:.3g} (limit {limit:.3g}), MARE {mare:.3g} (limit {10 * limit:.3g})"
    return _unless_special(stats, mere < limit and mare < 10 * limit, detail)


def _mix_tolerance(stats: ErrorStats) -> Verdict:
    count, largest, limit = stats.beyond("mix_tolerance"), stats.maxima["error"], _LIMITS[stats.dtype].largest_error
    detail = f"{stats.share(count)} out (limit 1%), max error {largest:.3g} (limit {limit:g})"
    return _unless_special(stats, count * 100 <= stats.size and largest <= limit, detail)


def _close(stats: ErrorStats) -> Verdict:
    count = stats.beyond("close")
    detail = f"{stats.share(count)} beyond rtol {stats.rtol:g} (limit {100 * stats.ptol:g}%)"
    return _verdict(count / stats.size <= stats.ptol, detail)


def _cosine(stats: ErrorStats) -> Verdict:
    return _unless_special(stats, 1 - stats.cosine() <= 0.01, f"similarity {stats.cosine():.6f} (limit 0.99)")


def _requant(stats: ErrorStats) -> Verdict:
    count = stats.counts["far_codes"]
    return _verdict(count * 1000 <= stats.size, f"{stats.share(count)} over one code apart (limit 0.1%)")


def _quant(stats: ErrorStats) -> Verdict:
    count, ptol = stats.beyond("quant"), stats.tolerances.ptol or 0
    return _verdict(count / stats.size <= ptol, f"{stats.share(count)} over 1 apart (limit {100 * ptol:g}%)")


def _cross_check(stats: ErrorStats) -> Verdict:
    assert stats.third is not None

    def figures(of: ErrorStats) -> Doubles:
        count = max(of.counts["large"], 1)
        mean, mean_square = of.sums["large relative"] / count, of.sums["large squares"] / count
        return np.array([of.maxima["large relative"], mean, np.sqrt(mean_square)])

    ratios = figures(stats) / np.maximum(figures(stats.third), _SMALL[stats.dtype][0])
    limits = CROSS_CHECK_LEVELS[stats.tolerances.level]
    count, allowed = stats.counts["small_off"], 2 * max(stats.third.counts["small_off"], 1)
    named = zip(("MARE", "MERE", "RMSE"), ratios, limits, strict=True)
    detail = ", ".join(f"{name} ratio {ratio:.3g} (limit {limit:g})" for name, ratio, limit in named)
    detail += f", {count} small values off (limit {allowed})"
    return _unless_special(stats, (ratios <= limits).all() and count <= allowed, detail)


def _double(stats: ErrorStats, parts: int = 1000) -> Verdict:
    """Pass if fewer than one element in `parts` has a relative error of one in `parts` or more."""
    count = stats.beyond(f"1 in {parts}")
    return _verdict(
        count * parts < stats.size, f"{stats.share(count)} off by {100 / parts:g}% (limit {100 / parts:g}%)"
    )


def _msprobe(stats: ErrorStats) -> Verdict:
    if stats.cosine() < 0.99:
        return Verdict("fail", f"similarity {stats.cosine():.6f} (limit 0.99)")
    if stats.maxima["error"] < 0.001 and not stats.counts["special"]:
        return Verdict("pass", f"max error {stats.maxima['error']:.3g} (limit 0.001)")
    parts = 1000 if stats.dtype is FP32 else 100
    needed, wished = _double(stats, parts), _double(stats, 10 * parts)
    if needed.outcome == "fail":
        return needed
    return wished if wished.outcome == "pass" else Verdict("warn", wished.detail)


def _ttk(stats: ErrorStats) -> Verdict:
    """TTK's default rule for the dtype. It takes MX scales as a tensor of their own, which must be equal."""
    if stats.counts["other_scales"]:
        return Verdict("fail", f"binary on the scale bytes, as in {TTK_VERSION}")
    name = "mix_tolerance" if stats.dtype in _LIMITS else "requant" if stats.dtype is HIF8 else "binary"
    return Verdict(RULES[name].judge(stats).outcome, f"{name}, as in {TTK_VERSION}")


class Rule(NamedTuple):
    judge: Callable[[ErrorStats], Verdict]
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
    "double_thousandth": Rule(_double, WIDE_FLOATS),
    "msprobe": Rule(_msprobe, WIDE_FLOATS),
    "cross_check": Rule(_cross_check, WIDE_FLOATS),
}
ALIASES = {"bits": "binary", "mixed": "mix_tolerance"}


def rule_name(name: str) -> str:
    if ALIASES.get(name, name) not in RULES:
        raise InputError(f"verdict must be one of {', '.join([*ALIASES, *RULES])}, but is {name!r}")
    return ALIASES.get(name, name)


def judge(stats: ErrorStats) -> dict[str, Verdict]:
    """Apply every rule that is defined for the output's dtype. cross_check also needs a third result."""
    return {
        name: rule.judge(stats)
        for name, rule in RULES.items()
        if stats.dtype in rule.dtypes and (name != "cross_check" or stats.third is not None)
    }
