"""The scores of one model's held-out predictions, per subject and overall, and the paired test against another."""

import math
import statistics
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blocknas.metrics import CLASSIFICATION_METRICS, Array, Metric, Predictions, compute_subject_metrics, get_metric
from blocknas.results.statistics.intervals import (
    Interval,
    MeanEstimate,
    compute_confidence_intervals,
    compute_corrected_ttest,
    compute_jackknife_pseudovalues,
    compute_score_interval,
)

# The rounding error of a percentage with two decimals, as in another tool's table.
_PERCENTAGE_TIE_TOLERANCE = 5.1e-5


class HeldOutScores:
    """The metrics of a set of test subjects.

    Args:
        predictions_by_subject: Each subject's labels, (windows,), and probabilities, (windows, classes).
        block_by_subject: Each subject's outer block. Further subjects are ignored.
        metrics: The task's metrics, by name.
    """

    def __init__(
        self,
        predictions_by_subject: Mapping[str, tuple[Array, Array]],
        block_by_subject: Mapping[str, Hashable],
        metrics: Mapping[str, Metric],
    ) -> None:
        self.subjects = list(predictions_by_subject)
        self.block_by_subject = {subject: block_by_subject[subject] for subject in self.subjects}
        self.metrics = metrics
        self._predictions_by_subject = predictions_by_subject
        self._pseudovalue_cache: dict[str, dict[str, float]] = {}

    def select_subjects(self, subjects: Collection[str]) -> "HeldOutScores":
        selected = {subject: arrays for subject, arrays in self._predictions_by_subject.items() if subject in subjects}
        if len(selected) == len(self.subjects):
            return self
        return HeldOutScores(selected, self.block_by_subject, self.metrics)

    @cached_property
    def predictions(self) -> Predictions:
        labels, probabilities = zip(*self._predictions_by_subject.values(), strict=True)
        return Predictions(np.concatenate(labels), np.concatenate(probabilities), list(map(len, labels)))

    @cached_property
    def has_one_label_per_subject(self) -> bool:
        if not self.subjects:
            return False
        return all((labels == labels[0]).all() for labels, _ in self._predictions_by_subject.values())

    @cached_property
    def metrics_by_subject(self) -> dict[str, dict[str, float | None]]:
        if not self.subjects:
            return {}
        return dict(zip(self.subjects, compute_subject_metrics(self.predictions), strict=True))

    @cached_property
    def pooled_metrics(self) -> dict[str, float | None]:
        if not self.subjects:
            return dict.fromkeys(self.metrics)
        return compute_subject_metrics(self.predictions.pool_subjects())[0]

    def get_subject_scores(self, metric: str) -> dict[str, float]:
        """Return the scores of the subjects whose labels define `metric`."""
        scores = {subject: row[metric] for subject, row in self.metrics_by_subject.items()}
        return {subject: score for subject, score in scores.items() if score is not None}

    def is_pooled(self, metric: str) -> bool:
        """Whether `metric` is computed over the pooled windows, because it is undefined for some subject.

        Most metrics are undefined for a subject with only one class.
        """
        return len(self.get_subject_scores(metric)) < len(self.subjects)

    def get_overall_score(self, metric: str) -> float | None:
        if not self.subjects or self.is_pooled(metric):
            return self.pooled_metrics[metric]
        return statistics.fmean(self.get_subject_scores(metric).values())

    def compute_chance_level(self, metric: str) -> float | None:
        """Return the overall score that is reachable without the signals, or None if there is no such level."""
        compute_chance_level = self.metrics[metric].compute_chance_level
        if compute_chance_level is None or not self.subjects:
            return None
        if metric in CLASSIFICATION_METRICS and self.get_overall_score(metric) is None:
            return None  # all labels are of one class
        return compute_chance_level(self.predictions.pool_subjects() if self.is_pooled(metric) else self.predictions)

    def get_scores_or_pseudovalues(self, metric: str, force_pooled: bool = False) -> dict[str, float]:
        """Return one value per subject, such that their mean is the overall score.

        For a pooled metric these are jackknife pseudovalues. The result is empty if leaving out any one subject makes
        the metric undefined.
        """
        if not force_pooled and not self.is_pooled(metric):
            return self.get_subject_scores(metric)
        if metric not in self._pseudovalue_cache:
            self._pseudovalue_cache[metric] = self._compute_pseudovalues(metric)
        return self._pseudovalue_cache[metric]

    def _compute_pseudovalues(self, metric: str) -> dict[str, float]:
        pooled_score = self.pooled_metrics[metric]
        if pooled_score is None or len(self.subjects) < 2:
            return {}
        leave_one_out_scores = []
        for subject in self.subjects:
            predictions = self.select_subjects(set(self.subjects) - {subject}).predictions.pool_subjects()
            leave_one_out_scores.append(float(self.metrics[metric].compute_per_subject(predictions)[0]))
        if any(map(math.isnan, leave_one_out_scores)):
            return {}
        pseudovalues = compute_jackknife_pseudovalues(pooled_score, leave_one_out_scores)
        return dict(zip(self.subjects, pseudovalues, strict=True))

    def compute_interval(self, metric: str, chance: float, ignore_blocks: bool = False) -> Interval | None:
        """Return the 95% interval of the overall score, which every output shows.

        With `ignore_blocks`, each subject counts as its own block. That interval is too narrow to report, and only
        measures how much of the width is due to the blocks.
        """
        values = self.get_scores_or_pseudovalues(metric)
        blocks = [subject if ignore_blocks else self.block_by_subject[subject] for subject in values]
        return compute_score_interval(list(values.values()), blocks, chance, metric)

    def estimate_mean(self, values_by_subject: Mapping[str, float]) -> MeanEstimate:
        values = list(values_by_subject.values())
        blocks = [self.block_by_subject[subject] for subject in values_by_subject]
        estimate = compute_confidence_intervals(values, blocks)
        if self.has_one_label_per_subject and values:
            # All windows of a subject then tend to be correct or wrong together, depending on the other subjects'
            # labels. The uncorrected t intervals are far too narrow.
            estimate["subject_interval"] = compute_corrected_ttest(values).interval
            estimate["block_interval"] = compute_corrected_ttest(values, blocks).interval
        return estimate


@dataclass(frozen=True)
class PairedDifference:
    """A model's scores minus reference scores. `wins` counts the subjects for which the model is better."""

    difference: float
    interval: Interval | None
    p: float
    p_wilcoxon: float  # assumes independent subjects, and is therefore too small
    wins: int
    ties: int
    losses: int


def _compute_min_error(differences: list[float], scores: list[float], metric: Metric) -> float:
    """Return a lower bound of the standard error, which is 0 unless all `differences` are equal.

    Equal differences have no variance, so they get the standard error that one deviating subject would cause. It
    deviates by the common difference. If that is 0, it deviates by 1, or for an unbounded metric by the largest score.
    """
    largest_difference = max(map(abs, differences))
    if max(differences) - min(differences) > 1e-6 * largest_difference:
        return 0
    if largest_difference:
        return largest_difference / len(differences)
    if metric.max_value == 1 or not any(scores):
        return 1 / len(differences)
    return max(map(abs, scores)) / len(differences)


def _compute_wilcoxon_p_value(improvements: list[float]) -> float:
    from scipy.stats import wilcoxon

    if not any(improvements):
        return 1.0
    # With ties or zeros and up to 13 subjects, scipy's "auto" would enumerate all sign assignments, which is slow.
    has_ties = len({abs(improvement) for improvement in improvements} - {0}) < len(improvements)
    return float(wilcoxon(improvements, method="asymptotic" if has_ties else "auto").pvalue)


def compute_paired_difference(
    scores: Mapping[str, float], reference_scores: Mapping[str, float], metric: str, *splits: Mapping[str, Hashable]
) -> PairedDifference:
    """Compare two models over the subjects of `scores`. Each of `splits` maps the subjects to one run's blocks."""
    definition = get_metric(metric)
    # An error has the unit of the labels, which may be arbitrarily small, so it gets no tolerance.
    tolerance = _PERCENTAGE_TIE_TOLERANCE if definition.is_percentage else 0
    differences = []
    for subject, score in scores.items():
        difference = score - reference_scores[subject]
        differences.append(difference if abs(difference) > tolerance else 0.0)

    block_lists = []
    for split in splits:
        block_lists.append([split[subject] for subject in scores])
    min_error = _compute_min_error(differences, list(scores.values()), definition)
    ttest = compute_corrected_ttest(differences, *block_lists, min_error=min_error)

    # Round to 10 digits, so that differences that are equal except for floating-point error get the same rank.
    improvements = [definition.sign * float(f"{difference:.10g}") for difference in differences]
    return PairedDifference(
        difference=ttest.mean,
        interval=ttest.interval,
        p=ttest.p_value,
        p_wilcoxon=_compute_wilcoxon_p_value(improvements),
        wins=sum(improvement > 0 for improvement in improvements),
        ties=improvements.count(0),
        losses=sum(improvement < 0 for improvement in improvements),
    )


def get_paired_scores(
    first: HeldOutScores, second: HeldOutScores, metric: str
) -> tuple[dict[str, float], dict[str, float]]:
    """Return both models' values for their common subjects. If one needs pseudovalues, both get them."""
    first = first.select_subjects(second.block_by_subject)
    second = second.select_subjects(first.block_by_subject)
    is_pooled = first.is_pooled(metric) or second.is_pooled(metric)
    return first.get_scores_or_pseudovalues(metric, is_pooled), second.get_scores_or_pseudovalues(metric, is_pooled)
