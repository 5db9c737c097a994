"""The figures of the held-out score: per subject, and against the baseline, permutations, seeds and ablations."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from blocknas.metrics import get_metric
from blocknas.results.formatting import format_p_value, uncapitalize_title
from blocknas.results.report.figures.style import (
    HELD_OUT_COLOR,
    MUTED_COLOR,
    REFERENCE_LINE_STYLE,
    add_top_legend,
    create_figure,
    format_score_axis,
    truncate_label,
)
from blocknas.results.run_results import RunResults

_MAX_TICK_LABELS = 36
_MAX_SCATTER_POINTS = 2000


def _select_per_subject_metric(results: RunResults) -> str:
    """Return the run's metric, or if that is pooled, the task's first metric, which is defined for every subject."""
    metric = results.run.config.resolved_recipe.metric
    return next(iter(results.scores.metrics)) if results.scores.is_pooled(metric) else metric


def plot_subjects(results: RunResults) -> Figure:
    metric = _select_per_subject_metric(results)
    metric_summary = results.summary["metrics"][metric]
    scores = results.scores.get_subject_scores(metric)
    subjects = sorted(scores, key=scores.__getitem__)
    positions = range(1, len(subjects) + 1)
    has_tick_labels = len(subjects) <= _MAX_TICK_LABELS

    figure = create_figure(2.9)
    axes = figure.subplots()
    axes.plot(positions, sorted(scores.values()), "o", color=HELD_OUT_COLOR, markersize=3.5 if has_tick_labels else 1.5)
    axes.axhline(metric_summary["mean"], color=HELD_OUT_COLOR, linewidth=0.8, label="mean")
    axes.axhline(metric_summary["chance"], **REFERENCE_LINE_STYLE, label="chance")
    if get_metric(metric).max_value == 1:
        axes.set_ylim(-0.02, 1.04)
    else:
        axes.set_ylim(bottom=0)
    if metric_summary["interval"]:
        axes.axhspan(*metric_summary["interval"], color=HELD_OUT_COLOR, alpha=0.12, linewidth=0, label="95% interval")
    if has_tick_labels:
        axes.set_xticks(positions, map(truncate_label, subjects), rotation=90, fontsize=5 if len(subjects) > 20 else 7)
    axes.set_xlabel("Subjects, from lowest to highest")
    format_score_axis(axes.yaxis, f"Held-out {uncapitalize_title(get_metric(metric).title)}", metric)
    add_top_legend(axes)
    return figure


def plot_predicted(results: RunResults) -> Figure:
    predictions = results.scores.predictions
    step = math.ceil(len(predictions.labels) / _MAX_SCATTER_POINTS)
    labels = predictions.labels[::step]
    figure = create_figure(3.1)
    axes = figure.subplots()
    axes.plot(labels, predictions.probabilities[::step, 0], ".", color=HELD_OUT_COLOR, alpha=0.35, markeredgewidth=0)
    axes.axline((labels[0], labels[0]), slope=1, **REFERENCE_LINE_STYLE)
    axes.set(xlabel="Label", ylabel="Held-out prediction")
    if step > 1:
        axes.set_title(f"One window in {step}")
    return figure


def plot_baseline(results: RunResults) -> Figure:
    assert results.baseline_scores
    metric = _select_per_subject_metric(results)
    run_scores = list(results.scores.get_subject_scores(metric).values())
    baseline_scores = list(results.baseline_scores.get_subject_scores(metric).values())
    diagonal = [min(run_scores + baseline_scores), max(run_scores + baseline_scores)]
    figure = create_figure(2.9)
    axes = figure.subplots()
    axes.plot(diagonal, diagonal, **REFERENCE_LINE_STYLE)
    axes.plot(baseline_scores, run_scores, "o", color=HELD_OUT_COLOR, alpha=0.6, markeredgewidth=0, markersize=4.5)
    axes.set_title(f"{get_metric(metric).title} of each subject")
    format_score_axis(axes.xaxis, "Baseline", metric)
    format_score_axis(axes.yaxis, "This run", metric)
    return figure


def plot_permutation(results: RunResults) -> Figure:
    permutation = results.summary["permutation"]
    metric = permutation["metric"]
    p_value = format_p_value(permutation["p_value"])
    figure = create_figure(2.3)
    axes = figure.subplots()
    axes.hist(permutation["scores"], bins="sturges", color=MUTED_COLOR, label="shuffled labels")
    axes.axvline(permutation["observed"], color=HELD_OUT_COLOR, label=f"real labels, {p_value}")
    axes.set_ylabel("Draws")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    format_score_axis(axes.xaxis, get_metric(metric).title, metric)
    add_top_legend(axes)
    return figure


def plot_seeds(results: RunResults) -> Figure:
    repeat = results.summary["repeat"]
    metric = repeat["metric"]
    figure = create_figure(2.3)
    axes = figure.subplots()
    axes.plot(repeat["seeds"][1:], repeat["scores"][1:], "o", color=MUTED_COLOR, label="other seeds")
    axes.plot(repeat["seeds"][:1], repeat["scores"][:1], "o", color=HELD_OUT_COLOR, label="this run")
    axes.axhline(repeat["mean"], **REFERENCE_LINE_STYLE, label="mean")
    axes.set_xlabel("Seed")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    format_score_axis(axes.yaxis, get_metric(metric).title, metric)
    add_top_legend(axes)
    return figure


def plot_ablation(results: RunResults) -> Figure:
    metric = results.summary["metric"]
    definition = get_metric(metric)
    rows = sorted(results.summary["ablation"]["without"], key=lambda row: -definition.sign * row["difference"])
    positions = np.arange(len(rows))
    intervals = np.array([row["interval"] or (row["difference"], row["difference"]) for row in rows])
    figure = create_figure(min(9, 1.1 + 0.16 * len(rows)))
    axes = figure.subplots()
    axes.hlines(positions, intervals[:, 0], intervals[:, 1], color=HELD_OUT_COLOR, linewidth=1)
    axes.plot([row["difference"] for row in rows], positions, "o", color=HELD_OUT_COLOR)
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    axes.set_yticks(positions, [truncate_label(row["name"]) for row in rows])
    axes.set(ylabel="Without", ylim=(-0.7, len(rows) - 0.3))
    format_score_axis(axes.xaxis, f"Change in {uncapitalize_title(definition.title)}", metric)
    return figure
