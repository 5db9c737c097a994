"""The figures of the search and the training: inner scores, learning curves and training time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from blocknas.metrics import get_metric
from blocknas.results.report.figures.style import (
    HELD_OUT_COLOR,
    INNER_COLOR,
    MUTED_COLOR,
    add_top_legend,
    create_figure,
    format_score_axis,
)
from blocknas.results.run_results import RunResults
from blocknas.storage.records import FitRecord, TrialRecord

_MAX_CURVES = 200


def _convert_search_scores(results: RunResults, search_scores: list[float]) -> list[float]:
    """Convert to the metric's own sign, since the search records an error as its negative."""
    sign = get_metric(results.run.config.resolved_recipe.metric).sign
    return [sign * score for score in search_scores]


def _format_inner_score_axis(axes: Axes, results: RunResults) -> None:
    format_score_axis(axes.yaxis, "Inner score (not a test result)", results.run.config.resolved_recipe.metric)


def _plot_trials(axes: Axes, results: RunResults) -> None:
    def plot_group(trials: list[TrialRecord], marker: str, color: str, label: str, marker_size: int = 3) -> None:
        if trials:
            trial_numbers = [trial.trial for trial in trials]
            scores = _convert_search_scores(results, [trial.scores[-1] for trial in trials])
            axes.plot(trial_numbers, scores, marker, color=color, markersize=marker_size, label=label)

    scored_trials = [trial for trial in results.all_trials if trial.scores]
    selected_trials = []
    for block_id, selection in results.selections.items():
        member_trials = {member.trial for member in selection.members}
        selected_trials += [
            trial for trial in results.trials[block_id] if trial.scores and trial.trial in member_trials
        ]
    plot_group([trial for trial in scored_trials if trial.state == "pruned"], "x", MUTED_COLOR, "pruned")
    plot_group([trial for trial in scored_trials if trial.state == "complete"], "o", MUTED_COLOR, "complete")
    plot_group(selected_trials, "*", INNER_COLOR, "selected", marker_size=6)
    _format_inner_score_axis(axes, results)
    if scored_trials:
        add_top_legend(axes)


def plot_search_history(results: RunResults) -> Figure:
    figure = create_figure()
    axes = figure.subplots()
    _plot_trials(axes, results)
    axes.set_xlabel("Trial, in each block")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def plot_score_by_budget(results: RunResults) -> Figure:
    curves = []  # (budgets, scores) of each block
    for selection in results.selections.values():
        if selection.by_budget:
            scores = _convert_search_scores(results, list(selection.by_budget.values()))
            curves.append((list(selection.by_budget), scores))
    all_budgets = np.arange(1, results.run.config.trial_count + 1)
    mean_scores = np.mean([np.interp(all_budgets, *curve) for curve in curves], axis=0)

    figure = create_figure()
    axes = figure.subplots()
    for budgets, scores in curves[:_MAX_CURVES]:
        axes.plot(budgets, scores, ".-", color=MUTED_COLOR, linewidth=0.8, alpha=0.6)
    axes.plot(all_budgets, mean_scores, color=INNER_COLOR, linewidth=2, label="mean of the blocks")
    axes.set(xlabel="Trials that the selection is made from")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _format_inner_score_axis(axes, results)
    add_top_legend(axes)
    return figure


def _plot_epoch_curves(axes: Axes, curves: list[list[float]], color: str, title: str) -> None:
    lines = [np.column_stack([np.arange(1, len(curve) + 1), curve]) for curve in curves[:_MAX_CURVES]]
    axes.add_collection(LineCollection(lines, colors=color, linewidths=0.8, alpha=0.5))
    axes.plot([line[-1, 0] for line in lines], [line[-1, 1] for line in lines], ".", color=color, alpha=0.5)
    axes.autoscale()
    axes.set(title=title, xlabel="Epoch", ylabel="Training loss")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def get_refit_loss_curves(results: RunResults) -> list[list[float]]:
    return [fit.losses for result in results.subject_results for fit in result.fits if fit.losses]


def _get_member_gradient_fits(results: RunResults) -> list[FitRecord]:
    """Return the inner-fold fits of the selected trials that were trained by gradient descent."""
    fits = []
    for block_id, selection in results.selections.items():
        member_trials = {member.trial for member in selection.members}
        for fit in results.fits[block_id]:
            if fit.stage == "search" and fit.losses and fit.trial in member_trials:
                fits.append(fit)
    return fits


def plot_learning_curves(results: RunResults) -> Figure:
    if results.run.config.has_search:
        figure = create_figure(6.2)
        loss_axes, score_axes, refit_axes = figure.subplots(3)
        fits = _get_member_gradient_fits(results)
        score_curves = [_convert_search_scores(results, fit.validation_curve) for fit in fits]
        _plot_epoch_curves(loss_axes, [fit.losses for fit in fits], INNER_COLOR, "Members' inner folds")
        _plot_epoch_curves(score_axes, score_curves, INNER_COLOR, "Members' inner folds")
        _format_inner_score_axis(score_axes, results)
    else:
        figure = create_figure(2.3)
        refit_axes = figure.subplots()
    _plot_epoch_curves(refit_axes, get_refit_loss_curves(results), HELD_OUT_COLOR, "Final fits")
    return figure


def plot_time_spent(results: RunResults) -> Figure:
    colors = {"Complete trials": INNER_COLOR, "Stopped trials": MUTED_COLOR, "Final fits": HELD_OUT_COLOR}
    if any(fit.stage == "teacher" for fit in results.all_fits):
        colors = {"Teachers": MUTED_COLOR, **colors}
    seconds = dict.fromkeys(colors, 0.0)
    for block_id, fits in results.fits.items():
        complete_trials = {trial.trial for trial in results.trials[block_id] if trial.state == "complete"}
        for fit in fits:
            if fit.stage == "teacher":
                seconds["Teachers"] += fit.seconds
            elif fit.stage != "search":
                seconds["Final fits"] += fit.seconds
            elif fit.trial in complete_trials:
                seconds["Complete trials"] += fit.seconds
            else:
                seconds["Stopped trials"] += fit.seconds
    figure = create_figure(1.4)
    axes = figure.subplots()
    bars = axes.barh(list(seconds), list(seconds.values()), color=list(colors.values()))
    axes.bar_label(bars, fmt="{:,.1f} s", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.set_xlabel("Seconds, summed over workers")
    return figure
