"""Scoring a table of predictions against its labels, with the metrics of a run."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from blocknas.data.source import Array, group_indices_by_value
from blocknas.errors import format_list
from blocknas.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS
from blocknas.storage.data_info import DataInfo

log = logging.getLogger(__name__)


def _encode_labels(table: pd.DataFrame, data_info: DataInfo, class_names: dict[str, str]) -> Array:
    """Convert each label to its class index, or in a regression to its value. Other labels become NaN."""
    if data_info.is_regression:
        return np.asarray(pd.to_numeric(table.label, errors="coerce"), float)
    class_indices = {label: index for index, label in enumerate(data_info.classes)}
    indices = {name: index for index, name in enumerate(data_info.class_names)}
    indices |= class_indices
    indices |= {label: class_indices[name] for label, name in data_info.merged.items()}
    # A match of the label's class name takes precedence over a match of the label itself.
    labels = np.array([indices.get(class_names.get(label, ""), indices.get(label, np.nan)) for label in table.label])
    is_unknown = np.isnan(labels) & (table.label != "")
    if is_unknown.any():
        names = format_list(dict.fromkeys(table.label[is_unknown]))
        log.warning("%d windows are not scored, since the model has no class %s.", is_unknown.sum(), names)
    return labels


def score_predictions(table: pd.DataFrame, data_info: DataInfo, class_names: dict[str, str]) -> dict[str, Any] | None:
    """Score the windows that have a usable label, as a run scores its test subjects. Return None if there are none.

    `data_info` describes the training data, and `class_names` maps the labels of the new data to their names.
    """
    if "label" not in table:
        return None
    labels = _encode_labels(table, data_info, class_names)
    is_scored = np.isfinite(labels)
    if not is_scored.any():
        return None
    from blocknas.results.statistics.scores import HeldOutScores  # imports scipy, which unlabelled data does not need

    table = table[is_scored]
    labels = labels[is_scored].astype(float if data_info.is_regression else int)
    output_columns = [f"p_{name}" for name in data_info.classes] or ["predicted"]
    outputs = table[output_columns].to_numpy(float)
    subject_ids = table.subject.fillna("").to_numpy(str) if "subject" in table else np.full(len(table), "")
    by_subject = {name: (labels[rows], outputs[rows]) for name, rows in group_indices_by_value(subject_ids).items()}
    metrics = REGRESSION_METRICS if data_info.is_regression else CLASSIFICATION_METRICS
    scores = HeldOutScores(by_subject, dict.fromkeys(by_subject, 0), metrics)
    metric_names = ["mae"] if data_info.is_regression else ["accuracy", "balanced_accuracy"]
    overall_scores = {name: scores.get_overall_score(name) for name in metric_names}
    return overall_scores | {"windows": len(table), "subjects": len(by_subject)}
