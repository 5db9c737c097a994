"""Plots a few windows per class, so that users can see whether the labels are aligned with the signals."""

import math
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from blocknas.data.source import Array, SubjectData
from blocknas.data.store_info import StoreInfo
from blocknas.errors import BlocknasError
from blocknas.storage.owned_files import OwnedFiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CHANNELS = 8
_MAX_CLASSES = 18
_MAX_COLUMNS = 6
_WINDOWS_PER_CLASS = 3

_Sample = tuple[str, Array]  # a subject id and a window, (channels, samples)


class WindowPlotter:
    """Collects sample windows while the subjects are read. If `output_file` is None, all methods do nothing."""

    def __init__(self, output_file: Path | None) -> None:
        if output_file and output_file.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise BlocknasError(f"--plot takes a .png, .pdf or .svg file, not {output_file}.")
        self._output_file = output_file
        self._samples_by_label: dict[str, list[list[_Sample]]] = defaultdict(list)  # one inner list per subject

    def add_subject(self, subject: SubjectData) -> None:
        if not self._output_file:
            return
        assert subject.labels is not None
        for label in np.unique(subject.labels)[:_MAX_CLASSES].tolist():
            if len(self._samples_by_label[label]) < _WINDOWS_PER_CLASS:
                indices = np.flatnonzero(subject.labels == label)
                sample_indices = dict.fromkeys(indices[int(fraction * len(indices))] for fraction in (0.5, 0.25, 0.75))
                samples = [(subject.id, subject.signals[index, :_MAX_CHANNELS].copy()) for index in sample_indices]
                self._samples_by_label[label].append(samples)

    def save_plot(self, info: StoreInfo) -> None:
        if not self._output_file:
            return
        from blocknas.results.report.figures import render_figure, use_report_style

        with use_report_style():
            content = next(render_figure(self._create_figure(info), self._output_file.suffix.lower().lstrip(".")))
        OwnedFiles(self._output_file.parent).write_files({self._output_file.name: content})

    def _select_samples(self, label: str) -> list[_Sample]:
        """Take the windows round-robin, so that they are of different subjects if there are enough."""
        samples = []
        for index in range(_WINDOWS_PER_CLASS):
            for subject_samples in self._samples_by_label[label]:
                samples += subject_samples[index : index + 1]
        return samples[:_WINDOWS_PER_CLASS]

    def _create_figure(self, info: StoreInfo) -> "Figure":
        """Plot one column per class and one row per channel. After `_MAX_COLUMNS` classes, the grid wraps."""
        from matplotlib.figure import Figure

        from blocknas.results.report.figures import truncate_label

        options = info.options
        class_names = dict(zip(info.classes, info.class_names, strict=True))
        labels = [label for label in info.classes if label in self._samples_by_label][:_MAX_CLASSES]
        channels = info.channels[:_MAX_CHANNELS]
        column_count = min(len(labels), _MAX_COLUMNS)
        row_count = len(channels) * math.ceil(len(labels) / column_count)
        start_time = options.offset if options.offset and options.facts.cut == "points" else 0
        times = start_time + np.arange(info.length) / (info.rate_hz or 1)

        figure = Figure((1.5 + 2.6 * column_count, 1 + 1.1 * row_count), dpi=110, layout="constrained")
        grid = figure.subplots(row_count, column_count, sharex=True, sharey="row", squeeze=False)
        for index, label in enumerate(labels):
            row_group, column = divmod(index, column_count)
            panels = grid[row_group * len(channels) : (row_group + 1) * len(channels), column]
            for subject, window in self._select_samples(label):
                for axes, signal in zip(panels, window, strict=True):
                    axes.plot(times, signal, linewidth=0.7, label=truncate_label(subject))
            panels[0].set_title(truncate_label(class_names[label]))
            panels[0].legend(fontsize=6, ncols=_WINDOWS_PER_CLASS, loc="upper right", handlelength=1, columnspacing=0.8)

        for row, axes in enumerate(grid[:, 0]):
            channel = channels[row % len(channels)]
            unit = options.facts.units.get(channel)
            y_label = truncate_label(channel)
            if unit and not options.scale:
                y_label += f"\n({truncate_label(unit)})"
            axes.set_ylabel(y_label)
        x_label = "Samples"
        if info.rate_hz:
            x_label = "Seconds from the event" if start_time else "Seconds"
        for axes in grid[-1]:
            axes.set_xlabel(x_label)
        return figure
