"""Statistics of a classification: the confusion matrix, recall, and a diagnosis by majority vote per subject."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blocknas.metrics import Array, Predictions
from blocknas.results.statistics.intervals import compute_binomial_interval
from blocknas.results.statistics.scores import HeldOutScores

_NEGATIVE_CLASS_NAMES = {"control", "controls", "healthy", "hc", "normal", "negative", "no", "false", "0"}


def compute_confusion_matrix(labels: Array, predicted: Array, class_count: int) -> Array:
    counts = np.bincount(labels * class_count + predicted, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def compute_recall_by_subject(predictions: Predictions) -> Array:
    """Return the recall as (subjects, classes), with NaN where a subject lacks the class."""
    counts = predictions.count_class_windows()
    is_correct = predictions.probabilities.argmax(1) == predictions.labels
    correct_counts = np.bincount(predictions.encode_subject_class_pairs(predictions.labels), is_correct, counts.size)
    return np.where(counts > 0, correct_counts.reshape(counts.shape) / counts.clip(1), np.nan)


def get_positive_class_index(class_names: Sequence[str]) -> int:
    """Return 1 for two classes, or 0 if only the second is named like a control group."""
    first_is_negative, second_is_negative = (name.casefold() in _NEGATIVE_CLASS_NAMES for name in class_names)
    return 0 if second_is_negative and not first_is_negative else 1


def compute_majority_votes(predictions: Predictions) -> tuple[Array, Array, Array]:
    """Return each subject's label, most often predicted class, and mean probabilities, which break a tie."""
    labels = predictions.labels[np.cumsum(predictions.window_counts) - 1]
    class_means = [predictions.compute_subject_means(column) for column in predictions.probabilities.T]
    mean_probabilities = np.column_stack(class_means)
    pair_indices = predictions.encode_subject_class_pairs(predictions.probabilities.argmax(1))
    vote_counts = np.bincount(pair_indices, minlength=mean_probabilities.size).reshape(mean_probabilities.shape)
    votes = (vote_counts + mean_probabilities / 2).argmax(1)
    return labels, votes, mean_probabilities


def _summarize_proportion(correct_count: int, subject_count: int) -> dict[str, Any]:
    return {
        "value": correct_count / subject_count if subject_count else None,
        "interval": compute_binomial_interval(correct_count, subject_count) if subject_count else None,
        "right": correct_count,
        "subjects": subject_count,
    }


def summarize_diagnosis(scores: HeldOutScores, class_names: Sequence[str]) -> dict[str, Any]:
    """Return statistics over subjects instead of windows, for data with one label per subject."""
    labels, votes, mean_probabilities = compute_majority_votes(scores.predictions)
    matrix = compute_confusion_matrix(labels, votes, len(class_names))
    recalls = [_summarize_proportion(int(row[index]), int(row.sum())) for index, row in enumerate(matrix)]
    one_row_per_subject = {
        subject: (labels[[index]], mean_probabilities[[index]]) for index, subject in enumerate(scores.subjects)
    }
    subject_level_scores = HeldOutScores(one_row_per_subject, scores.block_by_subject, scores.metrics)
    diagnosis: dict[str, Any] = {
        "accuracy": _summarize_proportion(int(matrix.trace()), len(labels)),
        "recall": dict(zip(class_names, recalls, strict=True)),
        "auroc": {
            "value": subject_level_scores.get_overall_score("auroc"),
            "interval": subject_level_scores.compute_interval("auroc", chance=0.5),
        },
        "confusion_matrix": matrix.tolist(),
    }
    if len(class_names) == 2:
        positive_index = get_positive_class_index(class_names)
        diagnosis["positive"] = class_names[positive_index]
        diagnosis["sensitivity"] = recalls[positive_index]
        diagnosis["specificity"] = recalls[1 - positive_index]
    return diagnosis


def summarize_classification(scores: HeldOutScores, class_names: Sequence[str]) -> dict[str, Any]:
    """Return the keys of `summary.json` that a regression does not have."""
    if not scores.subjects:
        return {"confusion_matrix": [], "recall": {}, "diagnosis": None}
    predictions = scores.predictions
    matrix = compute_confusion_matrix(predictions.labels, predictions.probabilities.argmax(1), len(class_names))
    mean_recalls = {}
    for name, recalls in zip(class_names, compute_recall_by_subject(predictions).T, strict=True):
        defined_recalls = recalls[~np.isnan(recalls)]
        mean_recalls[name] = float(defined_recalls.mean()) if len(defined_recalls) else None
    return {
        "confusion_matrix": matrix.tolist(),
        "recall": mean_recalls,
        "diagnosis": summarize_diagnosis(scores, class_names) if scores.has_one_label_per_subject else None,
    }
