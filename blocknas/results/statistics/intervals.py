"""Confidence intervals and tests over subjects. `benchmarks/error_rates.py` measures their coverage."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from scipy.special import betaincinv, stdtr, stdtrit

from blocknas.metrics import get_metric
from blocknas.protocol import compute_standard_error

Interval = tuple[float, float]


class MeanEstimate(TypedDict):
    mean: float | None
    sd: float | None
    n: int
    subject_interval: Interval | None
    block_interval: Interval | None


@dataclass(frozen=True)
class TTestResult:
    mean: float
    interval: Interval | None  # 95%
    p_value: float  # two-sided, against a mean of 0; below 0.05 exactly if `interval` excludes 0


def _compute_t_interval(center: float, values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    half_width = float(stdtrit(len(values) - 1, 0.975)) * compute_standard_error(values)
    return center - half_width, center + half_width


def compute_confidence_intervals(values: Sequence[float | None], blocks: Sequence[Hashable]) -> MeanEstimate:
    """Return the mean over subjects with two 95% t intervals: one over the subjects and one over the block means.

    The subjects of a block share an architecture and a checkpoint. Only the second interval accounts for that.
    """
    values_by_block = defaultdict(list)
    for value, block in zip(values, blocks, strict=True):
        if value is not None:
            values_by_block[block].append(value)
    defined_values = [value for value in values if value is not None]
    if not defined_values:
        return MeanEstimate(mean=None, sd=None, n=0, subject_interval=None, block_interval=None)
    mean = statistics.fmean(defined_values)
    block_means = [statistics.fmean(block_values) for block_values in values_by_block.values()]
    return MeanEstimate(
        mean=mean,
        sd=statistics.stdev(defined_values) if len(defined_values) > 1 else None,
        n=len(defined_values),
        subject_interval=_compute_t_interval(mean, defined_values),
        block_interval=_compute_t_interval(mean, block_means),
    )


def _compute_cluster_robust_variance(values: Sequence[float], blocks: Sequence[Hashable]) -> float:
    """Return the variance of the mean of `values`, with the blocks as clusters."""
    mean = statistics.fmean(values)
    residual_sums = defaultdict[Hashable, float](float)
    for value, block in zip(values, blocks, strict=True):
        residual_sums[block] += (value - mean) / len(values)
    block_count = len(residual_sums)
    return sum(residual_sum**2 for residual_sum in residual_sums.values()) * block_count / (block_count - 1)


def _normalize_split(split: Sequence[Hashable]) -> tuple[int, ...]:
    """Name each block by the index of its first subject, so that equal partitions compare equal."""
    blocks = list(split)
    return tuple(blocks.index(block) for block in blocks)


def compute_corrected_ttest(values: Sequence[float], *splits: Sequence[Hashable], min_error: float = 0) -> TTestResult:
    """Run a t test of the mean over subjects, corrected for two sources of correlation between their scores.

    First, each subject is in the training set of all others. Without a signal this doubles the variance of the mean,
    so the variance over subjects is added once more, as in Nadeau and Bengio's corrected test. Second, the subjects of
    a block share a selection, so the variance between blocks is added where it exceeds that over subjects.

    Args:
        values: One score or difference per subject.
        splits: For each run, the block of each subject.
        min_error: A lower bound of the standard error.
    """
    mean = statistics.fmean(values)
    subject_count = len(values)
    if subject_count < 2:
        return TTestResult(mean, None, 1.0)

    uncorrected_variance = compute_standard_error(values) ** 2
    variance = uncorrected_variance * (1 + subject_count / (subject_count - 1))
    degrees_of_freedom = float(subject_count - 1)
    distinct_splits = {_normalize_split(split) for split in splits if 1 < len(set(split)) < subject_count}
    if variance and distinct_splits:
        components = []  # (variance, degrees of freedom)
        for split in distinct_splits:
            block_variance = max(uncorrected_variance, _compute_cluster_robust_variance(values, split))
            components.append((block_variance, len(set(split)) - 1))
        remaining_variance = max(0, variance - uncorrected_variance * len(distinct_splits))
        components.append((remaining_variance, subject_count - 1))
        variance = sum(component for component, _ in components)
        satterthwaite_degrees = variance**2 / sum(component**2 / degrees for component, degrees in components)
        degrees_of_freedom = min(degrees_of_freedom, satterthwaite_degrees)

    standard_error = max(math.sqrt(variance), min_error)
    if not standard_error:
        return TTestResult(mean, (mean, mean), p_value=1.0 if mean == 0 else 0.0)
    half_width = float(stdtrit(degrees_of_freedom, 0.975)) * standard_error
    p_value = float(2 * stdtr(degrees_of_freedom, -abs(mean) / standard_error))
    return TTestResult(mean, (mean - half_width, mean + half_width), p_value)


def compute_score_interval(
    values: Sequence[float], blocks: Sequence[Hashable], chance: float, metric: str
) -> Interval | None:
    """Return the 95% interval of a run's score: the corrected t interval, extended for an unsampled subgroup.

    A t interval has zero width if all subjects score the same, as they do near a perfect score. But n subjects miss,
    with a probability of 1%, a group that makes up `1 - 0.01 ** (1 / n)` of the population. The interval therefore
    includes the population's mean if such a group scored at `chance`, and if it scored perfectly. The probability is
    below 2.5% so that the interval also holds where the sample has one or two members of such a group.
    """
    if len(values) < 2:
        return None
    ttest = compute_corrected_ttest(values, blocks)
    assert ttest.interval
    definition = get_metric(metric)
    best_score = definition.min_value if definition.is_lower_better else definition.max_value
    missed_fraction = 1 - 0.01 ** (1 / len(values))
    bounds = list(ttest.interval)
    for group_score in (best_score, chance):
        bounds.append(ttest.mean + missed_fraction * (group_score - ttest.mean))
    return float(max(min(bounds), definition.min_value)), float(min(max(bounds), definition.max_value))


def compute_binomial_interval(correct_count: int, subject_count: int) -> Interval:
    """Return the 95% Clopper-Pearson interval for half as many subjects.

    The counts are halved because overlapping training sets may double the variance; see `compute_corrected_ttest`.
    """
    successes = correct_count / 2
    failures = (subject_count - correct_count) / 2
    lower_bound = float(betaincinv(successes, failures + 1, 0.025)) if successes else 0.0
    upper_bound = float(betaincinv(successes + 1, failures, 0.975)) if failures else 1.0
    return lower_bound, upper_bound


def compute_jackknife_pseudovalues(pooled_score: float, leave_one_out_scores: Sequence[float]) -> list[float]:
    """Return one pseudovalue per subject for a metric of pooled windows, centred so their mean is `pooled_score`."""
    mean = statistics.fmean(leave_one_out_scores)
    return [pooled_score + (len(leave_one_out_scores) - 1) * (mean - score) for score in leave_one_out_scores]


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    test_count = len(p_values)
    adjusted_p_values = [0.0] * test_count
    running_max = 0.0
    for rank, index in enumerate(sorted(range(test_count), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, (test_count - rank) * p_values[index]))
        adjusted_p_values[index] = running_max
    return adjusted_p_values
