"""The warnings that accompany a complete run's score. They name no subject, since the model card repeats them."""

from collections.abc import Sequence

from blocknas.errors import format_list
from blocknas.metrics import Metric
from blocknas.results.formatting import format_interval, format_score, uncapitalize_title
from blocknas.results.statistics.intervals import Interval
from blocknas.results.statistics.scores import HeldOutScores
from blocknas.storage.run_directory import RunDirectory


def _is_better_than_chance(interval: Interval | None, chance: float, metric: Metric) -> bool:
    """Whether both bounds are on the better side of `chance`, by more than floating-point error."""
    return interval is not None and all(metric.sign * (bound - chance) > 1e-12 * bound for bound in interval)


def _is_limited_by_blocks(scores: HeldOutScores, metric: str, chance: float, interval: Interval) -> bool:
    """Whether the blocks make `interval` include `chance`, or account for more than half of its width."""
    subject_interval = scores.compute_interval(metric, chance, ignore_blocks=True)
    assert subject_interval
    if _is_better_than_chance(subject_interval, chance, scores.metrics[metric]):
        return True
    return interval[1] - interval[0] > 2 * (subject_interval[1] - subject_interval[0])


def get_chance_warnings(scores: HeldOutScores, metric: str) -> list[str]:
    """Return a warning unless the 95% interval of `metric` is entirely better than its chance level."""
    chance = scores.compute_chance_level(metric)
    if chance is None:
        return []
    interval = scores.compute_interval(metric, chance)
    if _is_better_than_chance(interval, chance, scores.metrics[metric]):
        return []

    subject_count = len(scores.subjects)
    title = uncapitalize_title(scores.metrics[metric].title)
    comparison = (
        f"{title} is {format_score(scores.get_overall_score(metric), metric)} "
        f"(95% interval {format_interval(interval, metric)}) and chance is {format_score(chance, metric)}"
    )
    if interval is None or not _is_limited_by_blocks(scores, metric, chance, interval):
        return [f"No better than chance, as far as {subject_count} subjects can show: {comparison}."]
    block_count = len(set(scores.block_by_subject.values()))
    return [
        f"No better than chance, as far as {block_count} blocks can show: {comparison}. The interval is this wide "
        f"because of protocol.blocks = {block_count}, not because of the {subject_count} subjects: the variance "
        f"between blocks is estimated from only {block_count} block means. More blocks give a more precise estimate."
    ]


def get_unpredicted_class_warnings(confusion_matrix: Sequence[Sequence[int]], class_names: Sequence[str]) -> list[str]:
    columns = zip(*confusion_matrix, strict=True)
    unpredicted_classes = [name for name, column in zip(class_names, columns, strict=True) if not any(column)]
    if not unpredicted_classes:
        return []
    return [f"No held-out window was predicted to be of class {format_list(unpredicted_classes)}."]


def get_unscored_class_warnings(run: RunDirectory, confusion_matrix: Sequence[Sequence[int]]) -> list[str]:
    """Return a warning for each class that loses all windows of some subject to `protocol.adapt`."""
    adapt = run.config.protocol.adapt
    if isinstance(adapt, str):
        return []
    subject_counts = run.manifest.unscored_classes
    warnings = []
    for name, row in zip(run.data_info.class_names, confusion_matrix, strict=True):
        if not any(row):
            warnings.append(f"With protocol.adapt = {adapt}, no window of class {name} is scored.")
        elif name in subject_counts:
            warnings.append(
                f"In {subject_counts[name]} of {len(run.subjects)} subjects, calibration (protocol.adapt = {adapt}) "
                f"took every window of class {name}, so their scores leave that class out."
            )
    return warnings
