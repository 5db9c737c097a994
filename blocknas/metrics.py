"""Each metric's definition, chance level, class weights and display format.

Scores are computed per subject and agree with scikit-learn's. Numerical libraries are imported inside the functions,
because `blocknas status` formats scores on login nodes that have no numpy.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

type Array = NDArray[Any]


@dataclass(frozen=True)
class Predictions:
    """The labels and predictions of several subjects' windows, concatenated subject by subject."""

    labels: Array  # (windows,)
    probabilities: Array  # (windows, classes); in a regression, (windows, 1) with the predicted values
    window_counts: Sequence[int]  # per subject

    def pool_subjects(self) -> "Predictions":
        return Predictions(self.labels, self.probabilities, [len(self.labels)])

    @property
    def subject_indices(self) -> Array:
        import numpy as np

        return np.repeat(np.arange(len(self.window_counts)), self.window_counts)

    def compute_subject_means(self, values: Array) -> Array:
        import numpy as np

        return np.bincount(self.subject_indices, values) / self.window_counts

    def encode_subject_class_pairs(self, class_indices: Array) -> Array:
        """Return each window's flat index into (subjects, classes), so that one call can score all subjects."""
        pair_indices: Array = self.subject_indices * self.probabilities.shape[1] + class_indices
        return pair_indices

    def sum_by_subject_and_class(self, class_indices: Array, values: Array | None = None) -> Array:
        """Sum the `values` of the windows, or count the windows, as (subjects, classes)."""
        import numpy as np

        shape = (len(self.window_counts), self.probabilities.shape[1])
        return np.bincount(self.encode_subject_class_pairs(class_indices), values, math.prod(shape)).reshape(shape)

    def count_class_windows(self) -> Array:
        """Return the number of windows with each label, as (subjects, classes)."""
        return self.sum_by_subject_and_class(self.labels)

    def compute_class_fractions(self) -> Array:
        """Return the fraction of each subject's windows with each label, as (subjects, classes)."""
        counts = self.count_class_windows()
        fractions: Array = counts / counts.sum(1, keepdims=True)
        return fractions


@dataclass(frozen=True)
class Metric:
    """All properties of one metric.

    Attributes:
        title: The name in reports.
        compute_per_subject: Returns one score per subject, NaN where the subject's labels leave it undefined.
        compute_chance_level: Returns the score that is reachable without the signals. None if there is no such level.
        class_weight_exponent: A search for this metric weights each class by its inverse frequency to this power, so
            that predicting the most probable class is optimal. None if a search cannot optimise the metric.
        is_lower_better: Whether the metric is an error. A search then maximises its negative.
        format_spec: The argument to `format` that displays a score.
        min_value: The lowest possible score.
        max_value: The highest possible score.
    """

    title: str
    compute_per_subject: Callable[[Predictions], Array]
    compute_chance_level: Callable[[Predictions], float] | None = None
    class_weight_exponent: float | None = None
    is_lower_better: bool = False
    format_spec: str = ".1%"
    min_value: float = 0
    max_value: float = 1

    @property
    def sign(self) -> int:
        """The factor that turns a score into a value to maximise, and back."""
        return -1 if self.is_lower_better else 1

    @property
    def is_percentage(self) -> bool:
        return "%" in self.format_spec

    def compute_search_scores(self, predictions: Predictions) -> list[float]:
        """Return one value per subject for the search to maximise.

        If the metric is undefined for any subject, all subjects get the score of the pooled windows. If that is
        undefined too, each subject gets its accuracy.
        """
        import numpy as np

        scores = self.compute_per_subject(predictions)
        if np.isnan(scores).any():
            scores = self.compute_per_subject(predictions.pool_subjects()).repeat(len(scores))
        if np.isnan(scores).any():
            return [float(score) for score in _compute_accuracy(predictions)]
        return [self.sign * float(score) for score in scores]


def _compute_accuracy(predictions: Predictions) -> Array:
    return predictions.compute_subject_means(predictions.probabilities.argmax(1) == predictions.labels)


def _compute_accuracy_chance(predictions: Predictions) -> float:
    """Return the score of always predicting the most frequent class."""
    return float(predictions.compute_class_fractions().mean(0).max())


def _count_true_positives(predictions: Predictions) -> Array:
    is_correct = predictions.probabilities.argmax(1) == predictions.labels
    return predictions.sum_by_subject_and_class(predictions.labels, is_correct)


def _compute_macro_average(numerators: Array, denominators: Array, predictions: Predictions) -> Array:
    """Average a ratio of counts over the classes that define it. A subject with only one class gets NaN.

    scikit-learn is not used: a search scores every fold and epoch, and its import and input checks take seconds.
    """
    import numpy as np

    with np.errstate(invalid="ignore"):
        class_scores = numerators / denominators
    has_several_classes = (predictions.count_class_windows() > 0).sum(1) > 1
    return np.asarray(np.where(has_several_classes, np.nanmean(class_scores, 1), np.nan))


def _compute_balanced_accuracy(predictions: Predictions) -> Array:
    return _compute_macro_average(_count_true_positives(predictions), predictions.count_class_windows(), predictions)


def _compute_balanced_accuracy_chance(predictions: Predictions) -> float:
    """Return the best score of a constant prediction. It exceeds 1 / classes if subjects lack some classes."""
    has_class = predictions.count_class_windows() > 0
    return float((has_class / has_class.sum(1, keepdims=True)).mean(0).max())


def _compute_macro_f1(predictions: Predictions) -> Array:
    predicted_counts = predictions.sum_by_subject_and_class(predictions.probabilities.argmax(1))
    denominators = predictions.count_class_windows() + predicted_counts
    return _compute_macro_average(2 * _count_true_positives(predictions), denominators, predictions)


def _compute_macro_f1_chance(predictions: Predictions) -> float:
    """Return the expected score of predicting each class at random with its prior probability."""
    all_fractions = predictions.compute_class_fractions()
    is_present = all_fractions.any(0)
    fractions = all_fractions[:, is_present]
    priors = all_fractions.mean(0)[is_present]
    return float((2 * fractions * priors / (fractions + priors)).mean())


def _compute_auroc(predictions: Predictions) -> Array:
    """Compute the one-vs-rest AUROC from ranks. This takes one call per subject; scikit-learn takes one per class."""
    import numpy as np
    from scipy.stats import rankdata

    boundaries = np.cumsum(predictions.window_counts)[:-1]
    labels_by_subject = np.split(predictions.labels, boundaries)
    probabilities_by_subject = np.split(predictions.probabilities, boundaries)
    scores = []
    for labels, probabilities in zip(labels_by_subject, probabilities_by_subject, strict=True):
        classes, counts = np.unique(labels, return_counts=True)
        ranks = rankdata(probabilities[:, classes], axis=0)
        rank_sums = (ranks * (labels[:, None] == classes)).sum(0, dtype=float)
        areas = (rank_sums - counts * (counts + 1) / 2) / np.maximum(1, counts * (len(labels) - counts))
        if len(classes) < 2:
            scores.append(np.nan)
        elif probabilities.shape[1] == 2:
            # The two areas are equal except for rounding, so use only the positive class.
            scores.append(areas[1])
        else:
            scores.append(areas.mean())
    return np.array(scores)


def _compute_log_loss(predictions: Predictions) -> Array:
    import numpy as np

    label_probabilities = predictions.probabilities[np.arange(len(predictions.labels)), predictions.labels]
    return predictions.compute_subject_means(-np.log(label_probabilities.clip(np.finfo(float).eps)))


def _compute_log_loss_chance(predictions: Predictions) -> float:
    """Return the loss of always predicting the class priors."""
    import numpy as np

    fractions = predictions.compute_class_fractions()
    priors = fractions.mean(0)[fractions.any(0)]
    return float(-priors @ np.log(priors))


def _compute_majority_rate(predictions: Predictions) -> Array:
    rates: Array = predictions.compute_class_fractions().max(1)
    return rates


def _compute_constant_score(
    compute_per_subject: Callable[[Predictions], Array], predictions: Predictions, value: float
) -> float:
    """Return the mean score over subjects if `value` is predicted for every window."""
    import numpy as np

    constant_values = np.full((len(predictions.labels), 1), value)
    constant_predictions = Predictions(predictions.labels, constant_values, predictions.window_counts)
    return float(compute_per_subject(constant_predictions).mean())


def _compute_mae(predictions: Predictions) -> Array:
    return predictions.compute_subject_means(abs(predictions.probabilities[:, 0] - predictions.labels))


def _compute_mae_chance(predictions: Predictions) -> float:
    import numpy as np

    return _compute_constant_score(_compute_mae, predictions, np.median(predictions.labels))


def _compute_rmse(predictions: Predictions) -> Array:
    import numpy as np

    return np.sqrt(predictions.compute_subject_means(np.square(predictions.probabilities[:, 0] - predictions.labels)))


def _compute_rmse_chance(predictions: Predictions) -> float:
    return _compute_constant_score(_compute_rmse, predictions, predictions.labels.mean())


def _compute_correlation(predictions: Predictions) -> Array:
    """Compute Pearson's correlation between each subject's labels and predicted values."""
    import numpy as np

    subject_indices = predictions.subject_indices
    first_window_indices = np.cumsum(predictions.window_counts) - predictions.window_counts

    def remove_subject_means(values: Array) -> Array:
        # Subtracting the subject's first value makes constant values exactly zero; subtracting the mean might not.
        shifted: Array = values - values[first_window_indices][subject_indices]
        centered: Array = shifted - predictions.compute_subject_means(shifted)[subject_indices]
        return centered

    labels = remove_subject_means(predictions.labels)
    predicted = remove_subject_means(predictions.probabilities[:, 0])
    covariances = predictions.compute_subject_means(labels * predicted)
    variance_products = predictions.compute_subject_means(labels**2) * predictions.compute_subject_means(predicted**2)
    with np.errstate(invalid="ignore"):
        return np.asarray(covariances / np.sqrt(variance_products))


CLASSIFICATION_METRICS: Mapping[str, Metric] = {
    "accuracy": Metric("Accuracy", _compute_accuracy, _compute_accuracy_chance, class_weight_exponent=0),
    "balanced_accuracy": Metric(
        "Balanced accuracy", _compute_balanced_accuracy, _compute_balanced_accuracy_chance, class_weight_exponent=1
    ),
    "macro_f1": Metric("Macro F1", _compute_macro_f1, _compute_macro_f1_chance, class_weight_exponent=0.5),
    "auroc": Metric("AUROC", _compute_auroc, lambda _: 0.5, class_weight_exponent=1, format_spec=".3f"),
    "log_loss": Metric(
        "Log loss",
        _compute_log_loss,
        _compute_log_loss_chance,
        is_lower_better=True,
        format_spec=".3f",
        max_value=math.inf,
    ),
    "majority_rate": Metric("Majority rate", _compute_majority_rate),
}
REGRESSION_METRICS: Mapping[str, Metric] = {
    "mae": Metric(
        "Mean absolute error",
        _compute_mae,
        _compute_mae_chance,
        class_weight_exponent=0,
        is_lower_better=True,
        format_spec=".4g",
        max_value=math.inf,
    ),
    "rmse": Metric(
        "Root mean squared error",
        _compute_rmse,
        _compute_rmse_chance,
        class_weight_exponent=0,
        is_lower_better=True,
        format_spec=".4g",
        max_value=math.inf,
    ),
    "correlation": Metric("Correlation", _compute_correlation, lambda _: 0.0, format_spec=".3f", min_value=-1),
}


def get_task_metrics(task: str) -> Mapping[str, Metric]:
    return REGRESSION_METRICS if task == "regression" else CLASSIFICATION_METRICS


def get_metric(name: str) -> Metric:
    return {**CLASSIFICATION_METRICS, **REGRESSION_METRICS}[name]


def compute_subject_metrics(predictions: Predictions) -> list[dict[str, float | None]]:
    """Return every metric of the task for each subject, with None where it is undefined."""
    metrics = CLASSIFICATION_METRICS if predictions.probabilities.shape[1] > 1 else REGRESSION_METRICS
    rows: list[dict[str, float | None]] = [{} for _ in predictions.window_counts]
    for name, metric in metrics.items():
        for row, score in zip(rows, metric.compute_per_subject(predictions).tolist(), strict=True):
            row[name] = None if math.isnan(score) else score
    return rows


def compute_class_weights(labels: Array, class_count: int, exponent: float, max_imbalance: float = 1) -> Array:
    """Return `max(1, imbalance / max_imbalance) ** exponent` for each class.

    A class's imbalance is the window count of the most frequent class divided by its own. An absent class gets 1.
    """
    import numpy as np

    counts = np.bincount(labels, minlength=class_count).astype(np.float32)
    excess_imbalance = counts.max() / (np.float32(max_imbalance) * np.where(counts > 0, counts, counts.max()))
    return np.asarray(excess_imbalance.clip(1) ** exponent, np.float32)
