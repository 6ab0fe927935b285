import math

import numpy as np
import pytest
import torch
from scipy import stats

from quantemu.study import StudyError, difference
from quantemu.study.statistics import mean_per_token, perplexity_change, proportion
from quantemu.study.work import score


def test_equal_windows_give_students_interval():
    sums = np.random.default_rng(0).normal(size=6)
    estimate = mean_per_token(list(sums), [10] * 6)
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(sums / 10, 0).confidence_interval())


def test_the_interval_covers_the_truth_when_tokens_move_together():
    rng = np.random.default_rng(0)
    tokens = np.array([100] * 11 + [30])
    covered = 0
    for _ in range(2000):
        sums = tokens * rng.normal(1, 0.5, 12) + rng.normal(0, np.sqrt(tokens))
        estimate = mean_per_token(list(sums), list(tokens))
        covered += estimate.low <= 1 <= estimate.high
    assert 0.93 < covered / 2000 < 0.97


@pytest.mark.parametrize("count", [80, 100])
def test_windows_that_tie_by_chance_still_give_a_proportion_an_interval(count):
    estimate = proportion([count] * 10, [100] * 10)
    assert estimate.value == count / 100
    assert estimate.value - estimate.low == pytest.approx({80: 0.0286, 100: 0.00226}[count], rel=0.01)


def test_pairing_removes_what_the_windows_share():
    baseline = [100.0, 900.0, 400.0]
    estimate = perplexity_change([101.0, 901.1, 400.9], baseline, [100] * 3)
    assert [value for _, value in estimate] == pytest.approx([0.01005, 0.00754, 0.01256], abs=1e-5)


@pytest.mark.parametrize(
    ("sums", "tokens"),
    [
        ([3.0], [5]),
        ([3.0, 4.0], [5, 5]),
        ([30.0, 40.0, 1.0], [500, 500, 9]),
        ([0.0, 0.0, 0.0], [5, 5, 5]),
        ([0.7, 0.7, 0.7, 0.6], [7, 7, 7, 6]),
        ([math.inf, 1.0, 2.0], [5, 5, 5]),
        ([math.nan, 1.0, 2.0], [5, 5, 5]),
    ],
)
def test_no_interval_from_two_windows_from_ties_or_from_a_broken_model(sums, tokens):
    estimate = perplexity_change(sums, [0.0] * len(sums), tokens)
    assert (estimate.low, estimate.high) == (None, None)


def test_scores_match_pytorchs_losses():
    torch.manual_seed(0)
    exact = torch.randn(40, 11, dtype=torch.float64)
    rough, tokens = exact + torch.randn(40, 11), torch.randint(11, (40,))
    _, loss, kl, agreed = score(exact, rough, tokens).sum(0).tolist()
    functional = torch.nn.functional
    assert loss == pytest.approx(functional.cross_entropy(rough, tokens, reduction="sum").item())
    assert kl == pytest.approx(functional.kl_div(rough.log_softmax(1), exact.softmax(1), reduction="sum").item())
    assert agreed == (exact.argmax(1) == rough.argmax(1)).sum()


def test_masked_logits_add_nothing_and_nan_agrees_with_nothing():
    logits, targets = torch.tensor([[1, 0, -math.inf]]), torch.tensor([1])
    assert score(logits, logits, targets)[0, 2:].tolist() == [0, 1]
    assert score(logits, logits * math.nan, targets)[0, 3] == 0


def test_rows_are_compared_in_pairs(report):
    fine, coarse = report.rows
    step = difference(coarse, fine)
    assert step.kl.value == pytest.approx(coarse.kl.value - fine.kl.value)
    assert step.kl.low > 0
    assert step.perplexity_change.value == pytest.approx(coarse.perplexity / fine.perplexity - 1)
    with pytest.raises(StudyError, match="cannot be paired"):
        difference(coarse, fine.model_copy(update={"windows": fine.windows[::-1]}))
