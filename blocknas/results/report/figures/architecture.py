"""The figures of the selected architectures: score against size, and the importance of the hyperparameters."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from blocknas.metrics import get_metric
from blocknas.results.report.figures.style import (
    HELD_OUT_COLOR,
    INNER_COLOR,
    MUTED_COLOR,
    add_top_legend,
    create_figure,
    format_score_axis,
    truncate_label,
)
from blocknas.results.run_results import RunResults

_MAX_BARS = 8
_MIN_PLOTTED_IMPORTANCE = 0.005


def _format_parameter_count(count: float, _tick_index: int) -> str:
    return f"{count / 1e6:g} M" if count >= 1e6 else f"{count / 1e3:g} k"


def _plot_held_out_scores(axes: Axes, points: list[dict[str, Any]], label: str, face_color: str) -> None:
    """Each of `points` has the keys of a size budget in the summary."""
    if not points:
        return
    for point in points:
        if point["interval"]:
            axes.vlines(point["parameters"], *point["interval"], color=HELD_OUT_COLOR, linewidth=0.8, zorder=3)
    counts = [point["parameters"] for point in points]
    scores = [point["mean_score"] for point in points]
    axes.plot(
        counts, scores, "o", color=HELD_OUT_COLOR, markerfacecolor=face_color, markersize=5, label=label, zorder=4
    )


def plot_score_by_size(results: RunResults) -> Figure:
    """Plot each limit's held-out score at its largest selection, over the inner scores of the complete trials."""
    summary = results.summary
    metric = get_metric(summary["metric"])
    metric_summary = summary["metrics"][summary["metric"]]
    figure = create_figure()
    axes = figure.subplots()
    trials = [trial for trial in results.all_trials if trial.state == "complete"]
    trial_counts = [trial.parameters or 1 for trial in trials]
    inner_scores = [metric.sign * trial.scores[-1] for trial in trials]
    axes.plot(trial_counts, inner_scores, ".", color=MUTED_COLOR, alpha=0.6, label="trials (inner)")
    if metric_summary["score"] is not None:
        run_point = {
            "parameters": max(results.parameter_counts),
            "mean_score": metric_summary["score"],
            "interval": summary["interval"],
        }
        _plot_held_out_scores(axes, [run_point], "held-out", HELD_OUT_COLOR)
    budgets = [budget for budget in summary["size_budgets"] if budget["mean_score"] is not None]
    _plot_held_out_scores(axes, budgets, "held-out, size budget", "white")

    counts = [*trial_counts, max(results.parameter_counts), *(budget["parameters"] for budget in budgets)]
    axes.set(xscale="log", xlabel="Parameters", xlim=(min(counts) / 1.7, max(counts) * 1.7))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(counts) < 30 * min(counts) else (1,), numticks=20))
    axes.xaxis.set_major_formatter(FuncFormatter(_format_parameter_count))
    axes.xaxis.set_minor_formatter(NullFormatter())
    format_score_axis(axes.yaxis, metric_summary["title"], summary["metric"])
    add_top_legend(axes)
    return figure


def get_important_hyperparameters(results: RunResults) -> list[dict[str, Any]]:
    importance = results.summary["hyperparameter_importance"]
    rows = importance["hyperparameters"] if importance else []
    return [row for row in rows if row["importance"] >= _MIN_PLOTTED_IMPORTANCE][:_MAX_BARS]


def plot_hyperparameters(results: RunResults) -> Figure:
    rows = get_important_hyperparameters(results)
    figure = create_figure(0.9 + 0.22 * len(rows))
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), [row["importance"] for row in rows], color=INNER_COLOR)
    axes.set_yticks(range(len(rows)), [truncate_label(row["name"]) for row in rows])
    axes.bar_label(bars, [f"best: {truncate_label(row['best'])}" for row in rows], padding=3, fontsize=7)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.9 * rows[0]["importance"]), xlabel="Variance explained (inner scores)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params("x", nbins=4)
    return figure
