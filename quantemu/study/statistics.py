"""Confidence intervals that treat a window, not a token, as the independent unit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from quantemu.study.records import Estimate

CONFIDENCE = 0.95
_FEWEST_WINDOWS = 2.5  # a short one counts as part of one. The spread of two says next to nothing
_TIE = 1e-9  # a smaller error, relative to the mean, is rounding


def mean_per_token(
    sums: Sequence[float],
    tokens: Sequence[int],
    bounds: tuple[float, float] = (-math.inf, math.inf),
    least_error: float = 0.0,
) -> Estimate:
    """Return the mean over all tokens, from each window's sum and token count.

    The interval is Student's, with the cluster-robust standard error of a ratio. Two windows give none, and nor do
    windows that all tie.
    """
    totals, counts = np.array(sums, np.float64), np.array(tokens, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(totals.sum() / counts.sum())
        windows = counts.sum() ** 2 / (counts**2).sum()
        if windows < _FEWEST_WINDOWS or not math.isfinite(mean):
            return Estimate(value=mean)
        residuals = totals - mean * counts
        error = math.sqrt((residuals**2).sum() * len(counts) / (len(counts) - 1)) / counts.sum()
    if max(error, least_error) <= _TIE * abs(mean):
        return Estimate(value=mean)
    margin = float(stdtrit(windows - 1, (1 + CONFIDENCE) / 2) * max(error, least_error))
    return Estimate(value=mean, low=max(mean - margin, bounds[0]), high=min(mean + margin, bounds[1]))


def proportion(counts: Sequence[int], tokens: Sequence[int]) -> Estimate:
    """Return the share of tokens counted. Windows can tie by chance, so the error is at least a binomial sample's."""
    share = (sum(counts) + 1) / (sum(tokens) + 2)  # never 0 or 1, where that error would vanish
    return mean_per_token(counts, tokens, (0, 1), math.sqrt(share * (1 - share) / sum(tokens)))


def perplexity(losses: Sequence[float], tokens: Sequence[int]) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(sum(losses) / sum(tokens)))


def perplexity_change(losses: Sequence[float], baseline: Sequence[float], tokens: Sequence[int]) -> Estimate:
    """Return the ratio of two perplexities less one, with the windows paired."""
    mean = mean_per_token([loss - base for loss, base in zip(losses, baseline, strict=True)], tokens)
    with np.errstate(over="ignore"):
        return Estimate(**{name: float(np.expm1(value)) for name, value in mean if value is not None})
