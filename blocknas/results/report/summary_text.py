"""Formats a summary as text for the terminal, the report and the model card. It must not import numpy."""

from collections.abc import Iterator, Mapping
from typing import Any

from blocknas.results.formatting import (
    format_difference,
    format_difference_interval,
    format_interval,
    format_p_value,
    format_percent,
    format_score,
    uncapitalize_title,
)

Summary = Mapping[str, Any]
LabeledRows = Iterator[tuple[str, str]]


def get_metric_title(summary: Summary, metric: str) -> str:
    return "Held-out accuracy" if metric == "accuracy" else str(summary["metrics"][metric]["title"])


def get_secondary_metrics(summary: Summary) -> list[str]:
    """Return the metrics that are shown next to the run's metric."""
    names = ("accuracy", "balanced_accuracy")
    return [name for name in names if name in summary["metrics"] and name != summary["metric"]]


def format_confidence_intervals(summary: Summary) -> str:
    """Format the 95% interval of the run's score."""
    if "interval" not in summary:
        return "not in this summary, which an earlier release wrote; `blocknas report` adds it"
    return format_interval(summary["interval"], summary["metric"])


def describe_proposals(counts_by_sampler: Mapping[str, int]) -> str:
    """Return a sentence with the number of trials per sampler, or "" if some trial's sampler is not recorded."""
    if not counts_by_sampler or "unrecorded" in counts_by_sampler:
        return ""
    if counts_by_sampler.keys() == {"reference"}:
        return "All trials were fixed reference models; none was sampled."
    phrases = {"reference": "fixed in advance", "random": "drawn at random", "tpe": "proposed by Optuna's TPE sampler"}
    clauses = []
    for sampler, phrase in phrases.items():
        if sampler in counts_by_sampler:
            verb = "was" if counts_by_sampler[sampler] == 1 else "were"
            clauses.append(f"{counts_by_sampler[sampler]} {verb} {phrase}")
    return f"Of the trials of all searches, {'; '.join(clauses)}."


def _describe_averaging(summary: Summary, metric: str) -> str:
    metric_summary = summary["metrics"][metric]
    subjects = "simulated subjects" if summary["data"]["simulated"] else "subjects"
    if metric_summary["n"] < summary["subjects"]:
        return f"pooled windows of {summary['subjects']} {subjects}"
    return f"mean of {summary['subjects']} {subjects}, sd {format_score(metric_summary['sd'], metric)}"


def _format_score_row(summary: Summary, metric: str) -> tuple[str, str]:
    metric_summary = summary["metrics"][metric]
    details = f"chance {format_score(metric_summary['chance'], metric)}"
    if metric == summary["metric"]:
        details = f"{_describe_averaging(summary, metric)}; {details}"
    return get_metric_title(summary, metric), f"{format_score(metric_summary['score'], metric)} ({details})"


def format_comparison(comparison: Summary, metric: str, use_holm: bool = False) -> str:
    difference = format_difference(comparison["difference"], metric)
    interval = format_difference_interval(comparison["interval"], metric)
    if use_holm:
        p_value = f"{format_p_value(comparison['p_holm'])} after Holm's correction"
    else:
        p_value = format_p_value(comparison["p"])
    return f"{difference} (95% interval {interval}, {p_value})"


def _format_proportion(proportion: Summary) -> str:
    counts = f"{proportion['right']} of {proportion['subjects']} subjects"
    interval = format_interval(proportion["interval"], "accuracy")
    return f"{format_percent(proportion['value'])} ({counts}, 95% interval {interval})"


def iter_diagnosis_rows(diagnosis: Summary) -> LabeledRows:
    yield "Accuracy by vote", _format_proportion(diagnosis["accuracy"])
    if "positive" in diagnosis:
        yield "Sensitivity", f"{_format_proportion(diagnosis['sensitivity'])} for class {diagnosis['positive']}"
        yield "Specificity", _format_proportion(diagnosis["specificity"])
    auroc = format_score(diagnosis["auroc"]["value"], "auroc")
    interval = format_interval(diagnosis["auroc"]["interval"], "auroc")
    yield "AUROC over subjects", f"{auroc} (95% interval {interval})"


def format_permutation_test(summary: Summary) -> str:
    permutation = summary["permutation"]
    metric = permutation["metric"]
    title = uncapitalize_title(summary["metrics"][metric]["title"])
    text = (
        f"{format_p_value(permutation['p_value'])}: {permutation['reached']} of {permutation['draws']} draws with "
        f"labels shuffled {permutation['shuffled']} reached the run's {title} "
        f"(their mean {format_score(permutation['mean'], metric)}, sd {format_score(permutation['sd'], metric)})"
    )
    if not permutation["complete"]:
        text += f"; UNFINISHED, {permutation['planned']} are planned"
    elif permutation["draws"] < permutation["planned"]:
        text += "; stopped early, since p is clearly large"
    return text


def format_seed_repeats(summary: Summary) -> str:
    repeat = summary["repeat"]
    metric = summary["metric"]
    scores = repeat["scores"]
    text = (
        f"{format_score(repeat['mean'], metric)} as the mean of {len(scores)} seeds "
        f"(sd {format_score(repeat['sd'], metric)}, "
        f"from {format_score(min(scores), metric)} to {format_score(max(scores), metric)})"
    )
    if not repeat["complete"]:
        text += "; UNFINISHED"
    return text


def _format_baseline(baseline: Summary, metric: str) -> str:
    text = format_score(baseline["mean_score"], metric)
    if "difference" in baseline:
        text += f"; the run differs by {format_comparison(baseline, metric)}"
    return text


def _iter_ablation_rows(ablation: Summary, metric: str) -> LabeledRows:
    for variant in ablation["without"]:
        score = format_score(variant["mean_score"], metric)
        yield f"Without {variant['name']}", f"{score}, {format_comparison(variant, metric, use_holm=True)}"
    if not ablation["complete"]:
        yield "Ablation", "UNFINISHED"


def describe_importance(importance: Summary) -> str:
    if not importance["hyperparameters"]:
        return f"No hyperparameter stood out from the noise in the ranks of the {importance['trials']} trials."
    return (
        f"The hyperparameters together predicted {importance['r_squared']:.0%} of the variance in the ranks of the "
        f"{importance['trials']} trials (leave-one-out R²). The most important was "
        f"{importance['hyperparameters'][0]['name']}."
    )


def describe_agreement(summary: Summary) -> str:
    agreement = summary["agreement"]
    has_ensembles = any(len(block["members"]) > 1 for block in summary["blocks"])
    models = "highest-weighted members" if has_ensembles else "networks"
    names = list(agreement["hyperparameters"])
    if names == ["family"]:
        text = f"The {models} of two searches were of the same family in {agreement['observed']:.0%} of the pairs"
    else:
        text = f"The {models} of two searches agreed on {agreement['observed']:.0%} of the varied hyperparameters"
    return f"{text}, where chance is {agreement['chance']:.0%} (kappa {agreement['kappa']:.2f})."


def describe_parameter_limit(max_parameters: int | None) -> str:
    return "no limit on parameters" if max_parameters is None else f"at most {max_parameters:,} parameters"


def iter_size_budget_rows(summary: Summary) -> LabeledRows:
    budgets = summary.get("size_budgets")
    if not budgets:
        return
    metric = summary["metric"]
    limit = describe_parameter_limit(summary["max_parameters"])
    yield "Size budgets", f"the result above is for the limit that was declared first ({limit})"
    for budget in budgets:
        if budget["mean_score"] is None:
            text = "no score, since a block has no complete trial that small"
        else:
            interval = format_interval(budget["interval"], metric)
            score = format_score(budget["mean_score"], metric)
            text = f"{score} (95% interval {interval}) with up to {budget['parameters']:,} parameters"
        yield f"At most {budget['max_parameters']:,}", text


def iter_analysis_rows(summary: Summary) -> LabeledRows:
    """Yield the rows for the diagnosis, the baseline and each analysis that `summary` has."""
    if summary.get("diagnosis"):
        yield from iter_diagnosis_rows(summary["diagnosis"])
    if summary["baseline"]:
        yield "Baseline", _format_baseline(summary["baseline"], summary["metric"])
    if "permutation" in summary:
        yield "Permutation test", format_permutation_test(summary)
    if "repeat" in summary:
        yield "Over seeds", format_seed_repeats(summary)
    if "ablation" in summary:
        yield from _iter_ablation_rows(summary["ablation"], summary["metric"])


def iter_headline_rows(summary: Summary) -> LabeledRows:
    """Yield the `(label, text)` rows that present a run's result, starting with the warnings."""
    if not summary["complete"]:
        scored_count = summary["subjects"] - len(summary["missing_subjects"])
        yield "PARTIAL RUN", f"{scored_count} of {summary['subjects']} subjects are scored"
        return
    for warning in summary["warnings"]:
        yield "WARNING", warning
    yield _format_score_row(summary, summary["metric"])
    if summary["adaptation"]:
        yield "Models", summary["adaptation"]
    yield "95% interval", format_confidence_intervals(summary)
    for metric in get_secondary_metrics(summary):
        yield _format_score_row(summary, metric)
    yield from iter_analysis_rows(summary)
    yield from iter_size_budget_rows(summary)
