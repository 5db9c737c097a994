"""The report's figures, each as wide as a journal column. Inner scores are grey and amber, held-out scores blue."""

from collections.abc import Callable

from matplotlib.figure import Figure

from blocknas.results.report.figures import architecture, classification, held_out, search
from blocknas.results.report.figures.style import render_figure, truncate_label, use_report_style
from blocknas.results.run_results import RunResults

__all__ = ["Figure", "get_available_plots", "render_figure", "truncate_label", "use_report_style"]


def get_available_plots(results: RunResults) -> dict[str, Callable[[RunResults], Figure]]:
    """Return the plot functions for which `results` has data, by figure name."""
    summary = results.summary
    has_scores = bool(results.subject_results)
    has_class_scores = has_scores and not results.run.data_info.is_regression
    has_trials = bool(results.all_trials)
    has_several_budgets = any(len(selection.by_budget) > 1 for selection in results.selections.values())
    # A key names the figure in `Result.figures` and its file in `paper/`.
    plots = {
        "subjects": (held_out.plot_subjects, has_scores),
        "predicted": (held_out.plot_predicted, has_scores and not has_class_scores),
        "confusion": (classification.plot_confusion, has_class_scores),
        "recall": (classification.plot_recall, has_class_scores),
        "roc": (classification.plot_roc, has_class_scores and results.scores.pooled_metrics["auroc"] is not None),
        "calibration": (classification.plot_calibration, has_class_scores),
        "baseline": (held_out.plot_baseline, results.baseline_scores),
        "permutation": (held_out.plot_permutation, summary.get("permutation", {}).get("scores")),
        "seeds": (held_out.plot_seeds, "repeat" in summary),
        "ablation": (held_out.plot_ablation, summary.get("ablation", {}).get("without")),
        "search_history": (search.plot_search_history, has_trials),
        "score_by_budget": (search.plot_score_by_budget, has_several_budgets),
        "score_by_size": (architecture.plot_score_by_size, has_scores and has_trials),
        "hyperparameters": (architecture.plot_hyperparameters, architecture.get_important_hyperparameters(results)),
        "learning_curves": (search.plot_learning_curves, search.get_refit_loss_curves(results)),
        "time_spent": (search.plot_time_spent, has_scores or has_trials),
    }
    return {name: plot for name, (plot, is_available) in plots.items() if is_available}
