"""The scores in `summary.json`: each metric with its chance level and interval, the baseline, and the warnings."""

from dataclasses import asdict
from typing import Any

from blocknas.results.statistics import score_warnings
from blocknas.results.statistics.classification import summarize_classification
from blocknas.results.statistics.scores import HeldOutScores, compute_paired_difference, get_paired_scores
from blocknas.storage.run_directory import RunDirectory

BASELINE_DESCRIPTION = "linear ridge regression on each channel's mean and band powers"


def _summarize_metric(scores: HeldOutScores, metric: str) -> dict[str, Any]:
    chance = scores.compute_chance_level(metric)
    return {
        "title": scores.metrics[metric].title,
        "score": scores.get_overall_score(metric),
        "chance": chance,
        **scores.estimate_mean(scores.get_subject_scores(metric)),
        "pooled": scores.pooled_metrics[metric],
        "interval": None if chance is None else scores.compute_interval(metric, chance),
    }


def _summarize_baseline(scores: HeldOutScores, baseline: HeldOutScores, metric: str) -> dict[str, Any]:
    summary = {
        "description": BASELINE_DESCRIPTION,
        "mean_score": baseline.get_overall_score(metric),
        "scores": {name: baseline.get_overall_score(name) for name in baseline.metrics},
    }
    run_values, baseline_values = get_paired_scores(scores, baseline, metric)
    if run_values and baseline_values:
        summary |= asdict(compute_paired_difference(run_values, baseline_values, metric, scores.block_by_subject))
    return summary


def summarize_metrics(run: RunDirectory, scores: HeldOutScores, baseline: HeldOutScores | None) -> dict[str, Any]:
    """Return the score keys of `summary.json`. In a partial run, the top-level scores are None."""
    metric = run.config.resolved_recipe.metric
    class_names = run.data_info.class_names
    is_complete = len(scores.subjects) == len(run.subjects)
    metrics = {name: _summarize_metric(scores, name) for name in scores.metrics}
    classification = summarize_classification(scores, class_names) if class_names else {}

    def get_final_value(name: str, key: str = "score") -> Any:
        return metrics[name][key] if is_complete and name in metrics else None

    warnings = score_warnings.get_chance_warnings(scores, metric) if is_complete else []
    if is_complete and class_names:
        warnings += score_warnings.get_unpredicted_class_warnings(classification["confusion_matrix"], class_names)
        warnings += score_warnings.get_unscored_class_warnings(run, classification["confusion_matrix"])
    estimate = scores.estimate_mean(scores.get_scores_or_pseudovalues(metric) if is_complete else {})
    return {
        "warnings": warnings,
        "metric": metric,
        "mean_score": get_final_value(metric),
        "interval": get_final_value(metric, "interval"),
        "subject_interval": estimate["subject_interval"],
        "block_interval": estimate["block_interval"],
        "chance": get_final_value(metric, "chance"),
        "baseline": _summarize_baseline(scores, baseline, metric) if baseline and is_complete else None,
        "mean_accuracy": get_final_value("accuracy"),
        "balanced_accuracy": get_final_value("balanced_accuracy"),
        "majority_rate": get_final_value("majority_rate", "pooled"),
        "metrics": metrics,
        **classification,
    }
