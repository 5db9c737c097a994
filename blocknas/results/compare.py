"""Paired comparisons of a run with other runs and with score tables, over their common subjects."""

import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from blocknas.errors import BlocknasError, format_list
from blocknas.results.audit.validity import audit_validity
from blocknas.results.run_results import RunResults
from blocknas.results.score_tables import ScoreTable
from blocknas.results.statistics.intervals import apply_holm_correction
from blocknas.results.statistics.scores import PairedDifference, compute_paired_difference, get_paired_scores
from blocknas.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class ComparedModel:
    name: str
    scores: dict[str, float]  # of the common subjects; jackknife pseudovalues if the metric is pooled
    parameter_counts: Sequence[int] = ()
    compute_seconds: float | None = None

    @property
    def mean_score(self) -> float:
        return statistics.fmean(self.scores.values())


@dataclass(frozen=True)
class Comparison(PairedDifference):
    """The scores of `run` minus those of `other`."""

    run: ComparedModel
    other: ComparedModel
    metric: str
    p_holm: float  # `p`, corrected for the number of comparisons
    notes: list[str]


def _read_valid_results(path: Path) -> RunResults:
    results = RunResults(RunDirectory(path))
    audit_validity(results).require_valid(path)
    return results


def _read_reference(source: Any, position: int) -> tuple[str, RunResults | ScoreTable]:
    """Return the name and content of a run directory, table file or DataFrame."""
    if not isinstance(source, str | os.PathLike):
        name = f"table {position}"
        return name, ScoreTable.from_dataframe(source, name)
    path = Path(source)
    if path.is_dir():
        return str(path), _read_valid_results(path)
    return str(path), ScoreTable.from_file(path)


def _create_compared_model(name: str, results: RunResults, scores: dict[str, float]) -> ComparedModel:
    return ComparedModel(name, scores, results.parameter_counts, results.resource_usage["seconds"])


def _select_metric(results: RunResults, tables: Sequence[ScoreTable], requested_metric: str | None) -> str:
    """Return `requested_metric`, or else the first metric that all `tables` have, starting with the run's.

    With tables, pooled metrics come last, because a table has scores of single subjects.
    """
    available_metrics = list(results.scores.metrics)
    if requested_metric is None:
        candidates = list(dict.fromkeys([results.run.config.resolved_recipe.metric, *available_metrics]))
    elif requested_metric in available_metrics:
        candidates = [requested_metric]
    else:
        raise BlocknasError(f"The metric must be one of {format_list(available_metrics)}, not {requested_metric!r}.")
    if not tables:
        return candidates[0]
    for metric in sorted(candidates, key=results.scores.is_pooled):
        if all(table.has_metric(metric) for table in tables):
            return metric
    columns = "; ".join(f"{table.name} has {format_list(table.columns, 20)}" for table in tables)
    raise BlocknasError(f"The tables need the same column for one of {format_list(candidates)}, but {columns}.")


def _check_common_subjects(
    name: str, subjects: Collection[str], other_name: str, other_subjects: Collection[str]
) -> None:
    if len(set(subjects) & set(other_subjects)) < 2:
        raise BlocknasError(
            f"{name} and {other_name} share fewer than 2 subjects: {format_list(subjects)} against "
            f"{format_list(other_subjects)}."
        )


def _get_fitted_families(results: RunResults) -> set[str]:
    families = {trial.family for trial in results.all_trials} | {member.family for member in results.members}
    return {family for family in families if family}


def _iter_fusion_notes(name: str, results: RunResults, other_name: str, other: RunResults) -> Iterator[str]:
    """Most families have no late fusion, so a change of `model.fusion` may also change the families."""
    unshared_families = sorted(_get_fitted_families(results) ^ _get_fitted_families(other))
    if unshared_families and results.run.config.model.fusion != other.run.config.model.fusion:
        yield (
            f"{name} and {other_name} differ in their families as well as in model.fusion: only one of them tried "
            f"{format_list(unshared_families)}. So the difference is not the effect of the fusion. To measure that, "
            'give both recipe = "nas", or the same search.families.'
        )


def _compare_pair(
    name: str, results: RunResults, other_name: str, other: RunResults | ScoreTable, metric: str
) -> Comparison:
    subjects = results.run.subjects
    splits = [results.scores.block_by_subject]
    configs = {name: results.run.config}
    notes = []
    if isinstance(other, RunResults):
        other_subjects = other.scores.subjects
        _check_common_subjects(name, subjects, other_name, other_subjects)
        if metric not in other.scores.metrics:
            raise BlocknasError(f"{other_name} has no {metric}: only one of the two runs is a regression.")
        scores, other_scores = get_paired_scores(results.scores, other.scores, metric)
        other_model = _create_compared_model(other_name, other, other_scores)
        splits.append(other.scores.block_by_subject)
        configs[other_name] = other.run.config
        other_classes = other.run.data_info.class_names
        if sorted(other_classes) != sorted(results.run.data_info.class_names):
            notes.append(f"{other_name} has other classes: {format_list(other_classes)}.")
        notes += _iter_fusion_notes(name, results, other_name, other)
    else:
        table_scores = other.get_subject_scores(metric, subjects)
        other_subjects = list(table_scores)
        _check_common_subjects(name, subjects, other_name, other_subjects)
        run_scores = results.scores.get_subject_scores(metric)
        scores = {subject: score for subject, score in run_scores.items() if subject in table_scores}
        other_model = ComparedModel(other_name, {subject: table_scores[subject] for subject in scores})
    if len(scores) < 2 or not other_model.scores:
        raise BlocknasError(f"The labels of the subjects that {name} shares with {other_name} do not define {metric}.")

    unpaired_subjects = [subject for subject in dict.fromkeys([*subjects, *other_subjects]) if subject not in scores]
    if unpaired_subjects:
        notes.append(
            f"Excluded from the comparison with {other_name}, since only one of the two has a score: "
            f"{format_list(unpaired_subjects)}."
        )
    for run_name, config in configs.items():
        if config.has_adaptation:
            notes.append(f"{run_name} was {config.adaptation_description}.")
    difference = compute_paired_difference(scores, other_model.scores, metric, *splits)
    model = _create_compared_model(name, results, scores)
    return Comparison(
        **asdict(difference), run=model, other=other_model, metric=metric, p_holm=difference.p, notes=notes
    )


def compare_results(path: Path, others: Sequence[Any], metric: str | None = None) -> list[Comparison]:
    """Compare the run at `path` with each of `others`: run directories, table files or DataFrames."""
    results = _read_valid_results(path)
    references = [_read_reference(source, position) for position, source in enumerate(others, 1)]
    tables = [reference for _, reference in references if isinstance(reference, ScoreTable)]
    metric = _select_metric(results, tables, metric)
    comparisons = [_compare_pair(str(path), results, name, reference, metric) for name, reference in references]
    p_values = apply_holm_correction([comparison.p for comparison in comparisons])
    return [replace(comparison, p_holm=p_value) for comparison, p_value in zip(comparisons, p_values, strict=True)]
