"""Chance levels, warnings, diagnoses and paired differences of simulated predictions."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from blocknas.metrics import CLASSIFICATION_METRICS
from blocknas.results.statistics.classification import summarize_diagnosis
from blocknas.results.statistics.score_warnings import get_chance_warnings
from blocknas.results.statistics.scores import HeldOutScores, compute_paired_difference


def make_scores(labels, probabilities, block_count=3):
    """`labels` is (subjects, windows) and `probabilities` is (subjects, windows, classes)."""
    predictions = {str(index): arrays for index, arrays in enumerate(zip(labels, probabilities, strict=True))}
    block_by_subject = {subject: int(subject) % block_count for subject in predictions}
    return HeldOutScores(predictions, block_by_subject, CLASSIFICATION_METRICS)


def make_scores_with_accuracies(accuracies, block_count):
    """Each subject has 100 windows of 5 equally frequent classes, so chance is 20%."""
    labels = np.tile(np.arange(100) % 5, (len(accuracies), 1))
    is_correct = np.arange(100) < 100 * accuracies[:, None]
    predicted = np.where(is_correct, labels, (labels + 1) % 5)
    return make_scores(labels, np.eye(5)[predicted], block_count)


def test_chance_level_equals_score_of_guessing():
    rng = np.random.default_rng(0)
    priors = np.array([0.7, 0.2, 0.1])
    labels = rng.choice(3, (8, 4000), p=priors)
    constant_scores = make_scores(labels, np.broadcast_to(priors, (8, 4000, 3)))
    random_scores = make_scores(labels, np.eye(3)[rng.choice(3, (8, 4000), p=priors)])
    for metric in ("accuracy", "balanced_accuracy", "auroc", "log_loss", "macro_f1"):
        scores = random_scores if metric == "macro_f1" else constant_scores
        expected = scores.get_overall_score(metric)
        assert constant_scores.compute_chance_level(metric) == pytest.approx(expected, abs=0.005)
    assert constant_scores.compute_chance_level("accuracy") > 0.69
    assert constant_scores.compute_chance_level("balanced_accuracy") < 0.34


@pytest.mark.parametrize(
    ("block_accuracies", "expected_cause"),
    [
        pytest.param([0.4, 0.6], "blocks", id="far above chance, 2 blocks"),
        pytest.param([0.15, 0.25], "blocks", id="at chance, 2 blocks"),
        pytest.param([0.05, 0.35, 0.9], "blocks", id="above chance, 3 blocks"),
        pytest.param([0.2] * 5, "subjects", id="at chance, 5 blocks"),
        pytest.param([0.2] * 33, "subjects", id="at chance, nested"),
    ],
)
def test_chance_warning_names_cause_of_wide_interval(block_accuracies, expected_cause):
    block_count = len(block_accuracies)
    accuracies = np.resize(block_accuracies, 33) + np.random.default_rng(0).uniform(-0.05, 0.05, 33)
    (warning,) = get_chance_warnings(make_scores_with_accuracies(accuracies, block_count), "accuracy")
    if expected_cause == "blocks":
        assert warning.startswith(f"No better than chance, as far as {block_count} blocks can show")
        assert f"because of protocol.blocks = {block_count}, not because of the 33 subjects" in warning
    else:
        assert warning.startswith("No better than chance, as far as 33 subjects can show")
        assert "blocks" not in warning


def test_chance_warning_disappears_with_more_blocks():
    accuracies = np.resize([0.4, 0.6], 33)
    assert get_chance_warnings(make_scores_with_accuracies(accuracies, block_count=2), "accuracy")
    assert not get_chance_warnings(make_scores_with_accuracies(accuracies, block_count=5), "accuracy")


def test_diagnosis_uses_majority_vote_per_subject():
    positive_probabilities = np.array(
        [[0.6, 0.6, 0.0], [0.9, 0.8, 0.7], [0.1, 0.3, 0.9], [0.2, 0.1, 0.4], [0.6, 0.9, 0.1]]
    )
    is_positive = np.array([1, 1, 1, 0, 0])
    labels = np.repeat(1 - is_positive[:, None], 3, 1)
    scores = make_scores(labels, np.stack([positive_probabilities, 1 - positive_probabilities], 2))
    diagnosis = summarize_diagnosis(scores, ["alcoholic", "Control"])
    assert diagnosis["positive"] == "alcoholic"
    assert diagnosis["sensitivity"]["value"] == 2 / 3
    assert diagnosis["specificity"]["value"] == 0.5
    assert diagnosis["auroc"]["value"] == pytest.approx(roc_auc_score(is_positive, positive_probabilities.mean(1)))


@pytest.mark.parametrize("offset", [0, 0.1])
def test_equal_differences_give_nonzero_interval_width(offset):
    scores = np.linspace(0.6, 0.9, 12)
    difference = compute_paired_difference(dict(enumerate(scores)), dict(enumerate(scores - offset)), "accuracy")
    low, high = difference.interval
    assert low < offset - 0.01
    assert high > offset + 0.01
    assert difference.p > 0
    assert (difference.p < 0.05) == (low > 0) == (offset > 0)


def test_paired_difference_of_errors_is_scale_invariant():
    errors, reference_errors = np.random.default_rng(0).uniform([[1], [1.5]], 2, (2, 12))

    def compare_errors(scale):
        return compute_paired_difference(
            dict(enumerate(errors * scale)), dict(enumerate(reference_errors * scale)), "mae"
        )

    unscaled = compare_errors(1)
    scaled = compare_errors(1e-12)
    assert (scaled.p, scaled.p_wilcoxon) == pytest.approx((unscaled.p, unscaled.p_wilcoxon))
    assert scaled.wins == (errors < reference_errors).sum()
