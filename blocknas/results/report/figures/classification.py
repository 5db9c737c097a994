"""The figures of a classification: confusion matrix, recall, ROC curves and calibration."""

import numpy as np
from matplotlib.figure import Figure

from blocknas.results.report.figures.style import (
    HELD_OUT_COLOR,
    INNER_COLOR,
    MUTED_COLOR,
    REFERENCE_LINE_STYLE,
    add_top_legend,
    create_figure,
    format_score_axis,
    truncate_label,
)
from blocknas.results.run_results import RunResults
from blocknas.results.statistics.classification import (
    compute_majority_votes,
    compute_recall_by_subject,
    get_positive_class_index,
)

_MAX_TICK_LABELS = 24
_MAX_ANNOTATED_CLASSES = 10
_MAX_ROC_CURVES = 100
_CALIBRATION_BIN_COUNT = 10


def _get_class_labels(results: RunResults) -> list[str]:
    return [truncate_label(name) for name in results.run.data_info.class_names]


def plot_confusion(results: RunResults) -> Figure:
    names = _get_class_labels(results)
    matrix = np.array(results.summary["confusion_matrix"])
    fractions = matrix / matrix.sum(1, keepdims=True).clip(1)
    font_size = 8 if len(names) <= 6 else 5.5
    figure = create_figure(2.9)
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
    if len(names) <= _MAX_TICK_LABELS:
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor", fontsize=font_size)
        axes.set_yticks(range(len(names)), names, fontsize=font_size)
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        for row, column in zip(*np.nonzero(matrix), strict=True):
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, matrix[row, column], ha="center", va="center", color=color, fontsize=font_size)
    axes.set(xlabel="Predicted", ylabel="True", title="Number of windows")
    return figure


def plot_recall(results: RunResults) -> Figure:
    names = _get_class_labels(results)
    positions = np.arange(len(names))
    figure = create_figure(2.9)
    axes = figure.subplots()
    if len(names) <= _MAX_TICK_LABELS:
        recalls = compute_recall_by_subject(results.scores.predictions)
        jittered_positions = positions + np.linspace(-0.25, 0.25, len(recalls))[:, None]
        axes.plot(
            recalls.ravel(),
            jittered_positions.ravel(),
            "o",
            color=MUTED_COLOR,
            alpha=0.6,
            markeredgewidth=0,
            markersize=2.5,
            label="subjects",
        )
        axes.set_yticks(positions, names, fontsize=8 if len(names) <= 12 else 6)
    mean_recalls = np.array(list(results.summary["recall"].values()), float)
    axes.plot(mean_recalls, positions, "D", color=HELD_OUT_COLOR, markersize=4.5, label="mean")
    axes.set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5), ylabel="Class")
    format_score_axis(axes.xaxis, "Recall")
    add_top_legend(axes)
    return figure


def plot_roc(results: RunResults) -> Figure:
    """Plot one-vs-rest curves over the pooled windows, or over the subjects if each has only one label."""
    from sklearn.metrics import auc, roc_curve

    names = _get_class_labels(results)
    predictions = results.scores.predictions
    if results.scores.has_one_label_per_subject:
        title = "Subjects, by mean probability"
        labels, _, probabilities = compute_majority_votes(predictions)
    else:
        title = "Pooled windows, each class against the rest"
        labels = predictions.labels
        probabilities = predictions.probabilities
    if len(names) == 2:
        class_indices = [get_positive_class_index(results.run.data_info.class_names)]
    else:
        class_indices = np.unique(labels)[:_MAX_ROC_CURVES].tolist()
    has_legend = len(class_indices) <= _MAX_ANNOTATED_CLASSES
    color = None if has_legend and len(class_indices) > 1 else HELD_OUT_COLOR  # None cycles through the palette

    figure = create_figure(2.9)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    lines = []
    legend_labels = []
    for index in class_indices:
        false_positive_rates, true_positive_rates, _ = roc_curve(labels == index, probabilities[:, index])
        lines += axes.plot(false_positive_rates, true_positive_rates, color=color, alpha=1 if has_legend else 0.35)
        legend_labels.append(f"{names[index]}: {auc(false_positive_rates, true_positive_rates):.2f}")
    if has_legend:
        axes.legend(lines, legend_labels, loc="lower right", title="Area", title_fontsize=7, labelspacing=0.2)
    axes.set_title(title)
    format_score_axis(axes.xaxis, "False positive rate")
    format_score_axis(axes.yaxis, "True positive rate")
    return figure


def plot_calibration(results: RunResults) -> Figure:
    """Plot the reliability diagram of the positive class, or with more than two classes of the predicted class."""
    names = _get_class_labels(results)
    predictions = results.scores.predictions
    if len(names) == 2:
        positive_index = get_positive_class_index(results.run.data_info.class_names)
        class_indices = np.full(len(predictions.labels), positive_index)
        class_description = names[positive_index]
    else:
        class_indices = predictions.probabilities.argmax(1)
        class_description = "the predicted class"
    probabilities = predictions.probabilities[np.arange(len(class_indices)), class_indices]
    bin_indices = (probabilities * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
    counts = np.bincount(bin_indices, minlength=_CALIBRATION_BIN_COUNT)
    probability_sums = np.bincount(bin_indices, probabilities, _CALIBRATION_BIN_COUNT)
    match_counts = np.bincount(bin_indices, predictions.labels == class_indices, _CALIBRATION_BIN_COUNT)
    is_occupied = counts > 0
    mean_probabilities = probability_sums[is_occupied] / counts[is_occupied]
    observed_frequencies = match_counts[is_occupied] / counts[is_occupied]
    bin_centers = (np.arange(_CALIBRATION_BIN_COUNT) + 0.5) / _CALIBRATION_BIN_COUNT

    figure = create_figure(2.9)
    axes = figure.subplots()
    axes.bar(bin_centers, counts / counts.sum(), 0.09, color=INNER_COLOR, alpha=0.25, label="fraction of all windows")
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    axes.plot(mean_probabilities, observed_frequencies, "o-", color=HELD_OUT_COLOR, label="observed")
    format_score_axis(axes.xaxis, f"Probability given to {class_description}")
    format_score_axis(axes.yaxis, "Windows of that class")
    add_top_legend(axes)
    return figure
