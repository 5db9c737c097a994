"""The contract of a metric. A new metric is tested as soon as it is listed in `blocknas.metrics`."""

import numpy as np
import pytest
from sklearn import metrics

from blocknas.metrics import (
    CLASSIFICATION_METRICS,
    REGRESSION_METRICS,
    Predictions,
    compute_subject_metrics,
    get_metric,
)

WINDOW_COUNTS = (40, 25, 61)
METRIC_NAMES = [*CLASSIFICATION_METRICS, *REGRESSION_METRICS]
SEARCH_METRIC_NAMES = [
    name for name, metric in CLASSIFICATION_METRICS.items() if metric.class_weight_exponent is not None
]


def make_predictions(class_count, seed):
    """Every subject has every class, and the probabilities have ties."""
    rng = np.random.default_rng(seed)
    labels = np.concatenate(
        [np.append(np.arange(class_count), rng.integers(class_count, size=n - class_count)) for n in WINDOW_COUNTS]
    )
    weights = rng.integers(1, 5, (len(labels), class_count)) + 2 * np.eye(class_count)[labels]
    return Predictions(labels, weights / weights.sum(1, keepdims=True), WINDOW_COUNTS)


def make_task_predictions(metric_name):
    """Return noisy predictions and perfect predictions of the same labels, for the metric's task."""
    noisy = make_predictions(class_count=4, seed=0)
    if metric_name in CLASSIFICATION_METRICS:
        return noisy, Predictions(noisy.labels, np.eye(4)[noisy.labels], WINDOW_COUNTS)
    labels = noisy.labels.astype(float)
    values = noisy.probabilities @ np.arange(4)
    return Predictions(labels, values[:, None], WINDOW_COUNTS), Predictions(labels, labels[:, None], WINDOW_COUNTS)


@pytest.mark.parametrize("class_count", [2, 3, 18])
@pytest.mark.parametrize("seed", range(2))
def test_subject_metrics_match_scikit_learn(class_count, seed):
    predictions = make_predictions(class_count, seed)
    for index, row in enumerate(compute_subject_metrics(predictions)):
        mask = predictions.subject_indices == index
        labels = predictions.labels[mask]
        probabilities = predictions.probabilities[mask]
        predicted = probabilities.argmax(1)
        roc_scores = probabilities[:, 1] if class_count == 2 else probabilities
        expected = {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
            "macro_f1": metrics.f1_score(labels, predicted, average="macro"),
            "auroc": metrics.roc_auc_score(labels, roc_scores, multi_class="ovr"),
            "log_loss": metrics.log_loss(labels, probabilities),
            "majority_rate": np.bincount(labels).max() / len(labels),
        }
        assert row == pytest.approx(expected)


@pytest.mark.parametrize("name", METRIC_NAMES)
def test_subject_score_is_independent_of_other_subjects(name):
    predictions, _ = make_task_predictions(name)
    window_count = WINDOW_COUNTS[0]
    first_subject = Predictions(
        predictions.labels[:window_count], predictions.probabilities[:window_count], [window_count]
    )
    metric = get_metric(name)
    assert metric.compute_per_subject(predictions)[0] == metric.compute_per_subject(first_subject)[0]


@pytest.mark.parametrize("name", [name for name in METRIC_NAMES if get_metric(name).compute_chance_level])
def test_declared_range_and_direction_match_scores(name):
    metric = get_metric(name)
    noisy, perfect = make_task_predictions(name)
    best_score = metric.min_value if metric.is_lower_better else metric.max_value
    assert metric.compute_per_subject(perfect) == pytest.approx(best_score)
    for score in (*metric.compute_per_subject(noisy), metric.compute_chance_level(noisy)):
        assert metric.min_value < score < metric.max_value


@pytest.mark.parametrize("name", SEARCH_METRIC_NAMES)
@pytest.mark.parametrize(
    "labels", [[0, 0, 0, 1] * 3, [0] * 8 + [1] * 4, [0] * 12], ids=["mixed", "one label per subject", "one class"]
)
def test_search_scores_cover_all_subjects_and_prefer_true_labels(name, labels):
    labels = np.array(labels)
    metric = CLASSIFICATION_METRICS[name]
    perfect = Predictions(labels, np.eye(2)[labels], [4, 4, 4])
    constant = Predictions(labels, np.eye(2)[np.zeros_like(labels)], [4, 4, 4])
    assert metric.compute_search_scores(perfect) == [1, 1, 1]
    if metric.class_weight_exponent and labels.any():
        assert max(metric.compute_search_scores(constant)) <= 0.5
