import error_rates
import numpy as np
import pytest
from scipy import stats

from blocknas.results.statistics.intervals import (
    apply_holm_correction,
    compute_confidence_intervals,
    compute_corrected_ttest,
    compute_score_interval,
)


def test_uncorrected_intervals_match_scipy():
    values = np.random.default_rng(0).normal(0.02, 0.1, 20)
    block_means = values.reshape(5, 4).mean(1)
    estimate = compute_confidence_intervals(values.tolist(), np.arange(20) // 4)
    assert estimate["subject_interval"] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    assert estimate["block_interval"] == pytest.approx(tuple(stats.ttest_1samp(block_means, 0).confidence_interval()))


def test_holm_correction_is_monotonic_and_keeps_order():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.6])


@pytest.mark.parametrize(("block_sd", "expected_subject_coverage"), [(0, (0.93, 0.97)), (0.04, (0.7, 0.87))])
def test_only_block_interval_keeps_coverage_under_block_effects(block_sd, expected_subject_coverage):
    rng = np.random.default_rng(0)
    blocks = np.arange(87) % 5
    is_covered = []
    for _ in range(1500):
        scores = rng.normal(0.8, 0.14, 87) + rng.normal(0, block_sd, 5)[blocks]
        estimate = compute_confidence_intervals(scores.tolist(), blocks.tolist())
        intervals = (estimate["subject_interval"], estimate["block_interval"])
        is_covered.append([low < 0.8 < high for low, high in intervals])
    subject_coverage, block_coverage = np.mean(is_covered, axis=0)
    assert expected_subject_coverage[0] < subject_coverage < expected_subject_coverage[1]
    assert 0.93 < block_coverage < 0.97


@pytest.mark.parametrize("case", ["no signal", "strong block effects", "nearly perfect, 5% nonresponders"])
def test_score_interval_covers_95_percent_where_uncorrected_does_not(case):
    uncorrected, _, corrected = error_rates.measure_coverage(300, 33, **error_rates.COVERAGE_CASES[case])
    assert uncorrected < 0.92
    assert corrected >= 0.95


@pytest.mark.parametrize(
    ("metric", "score", "chance"),
    [("accuracy", 1, 0.5), ("accuracy", 0.5, 0.5), ("auroc", 0, 0.5), ("mae", 0, 2), ("mae", 3, 2)],
)
@pytest.mark.parametrize("subject_count", [2, 10, 200])
def test_equal_scores_give_nonzero_interval_width(metric, score, chance, subject_count):
    low, high = compute_score_interval([score] * subject_count, np.arange(subject_count) % 5, chance, metric)
    assert 0 <= low <= score <= high
    assert high - low > 1e-3


@pytest.mark.parametrize("case", ["no signal, other sensor", "strong block effects, other blocks"])
def test_corrected_ttest_keeps_false_positive_rate_where_uncorrected_does_not(case):
    uncorrected, corrected = error_rates.estimate_error_rates(
        error_rates.simulate_comparison, 300, 33, **error_rates.COMPARISON_SCENARIOS[case]
    )
    assert corrected <= 0.05
    assert uncorrected > 0.09


def test_intervals_cover_chance_with_random_label_per_subject():
    uncorrected, *corrected = error_rates.estimate_error_rates(error_rates.simulate_chance_test, 300, 16)
    assert max(corrected) <= 0.065
    assert uncorrected > 0.1


def test_corrected_ttest_detects_real_difference_and_matches_its_interval():
    rng = np.random.default_rng(0)
    blocks = (np.arange(33) % 5).tolist()
    ttests = [compute_corrected_ttest(rng.normal(0.06, 0.08, 33).tolist(), blocks) for _ in range(200)]
    assert all((ttest.p_value < 0.05) == (ttest.interval[0] > 0) for ttest in ttests)
    assert np.mean([ttest.p_value < 0.05 for ttest in ttests]) > 0.6
