"""The terminal output of `import`, `simulate`, `info` and `predict`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from blocknas.errors import format_list
from blocknas.launch.terminal import print_line, print_table
from blocknas.results.formatting import format_count_range, format_percent

if TYPE_CHECKING:
    import pandas as pd

    from blocknas.data.store_info import StoreInfo

_MAX_LISTED_CLASSES = 60
_MAX_CLASS_COLUMNS = 8


def _iter_overview_rows(info: "StoreInfo") -> Iterator[tuple[str, str]]:
    yield "Subjects", f"{len(info.subjects)}: {format_list(subject.id for subject in info.subjects)}"
    window_counts = [subject.windows for subject in info.subjects]
    per_subject = f"{format_count_range(window_counts)}, median {statistics.median(window_counts):g}"
    yield "Windows", f"{sum(window_counts):,}; per subject {per_subject}"
    scored_count = sum(subject.scored_windows for subject in info.subjects)
    if scored_count < sum(window_counts):
        yield "Scored", f"{scored_count:,}; the others are only used for training"
    if info.dropped_windows:
        yield "Dropped", f"{info.dropped_windows:,} bad windows"

    rate = f"{info.rate_hz:g} Hz, {info.window / info.rate_hz:.3g} s" if info.rate_hz else "rate unknown"
    shifts = f"; {info.length} are stored, for shifts of {info.shift_step}" if info.length > info.window else ""
    yield "Length", f"{info.window} samples ({rate}){shifts}"
    yield "Channels", f"{len(info.channels)}: {format_list(info.channels, 24)}"

    options = info.options
    units = dict.fromkeys(options.facts.units[name] for name in info.channels if name in options.facts.units)
    if units:
        suffix = ", before scaling" if options.scale else ""
        yield "Units", format_list(units) + suffix
    preprocessing_steps = options.describe_preprocessing()
    if preprocessing_steps:
        yield "Preprocessing", "; ".join(preprocessing_steps)


def _iter_class_rows(info: "StoreInfo") -> Iterator[Sequence[object]]:
    yield "Class", "Windows", "Fraction", "Per subject"
    total_count = sum(subject.windows for subject in info.subjects)
    classes = list(zip(info.classes, info.class_names, strict=True))
    for label, name in classes[:_MAX_LISTED_CLASSES]:
        title = label if name == label else f"{label} ({name})"
        counts = [subject.class_windows.get(label, 0) for subject in info.subjects]
        yield title, f"{sum(counts):,}", format_percent(sum(counts) / total_count), format_count_range(counts)
    if len(classes) > _MAX_LISTED_CLASSES:
        yield f"and {len(classes) - _MAX_LISTED_CLASSES:,} more", "", "", ""


def _iter_subject_rows(info: "StoreInfo") -> Iterator[Sequence[object]]:
    has_class_columns = len(info.classes) <= _MAX_CLASS_COLUMNS
    class_headers = info.class_names if has_class_columns else ["Per class"]
    yield "Subject", "Windows", *class_headers
    for subject in info.subjects:
        counts = subject.class_windows
        if has_class_columns:
            cells = [f"{counts.get(label, 0):,}" for label in info.classes]
        else:
            cells = [format_list((f"{label}: {count}" for label, count in counts.items()), _MAX_LISTED_CLASSES)]
        yield subject.id, f"{subject.windows:,}", *cells


def print_store_info(
    info: "StoreInfo", path: Path | str, plot: Path | None = None, verified: bool = False, show_subjects: bool = True
) -> None:
    """Print a store's tables. `verified` adds the checksums and the notes, which an import has logged already."""
    rows = [("Store", f"{path} ({info.layout})"), *_iter_overview_rows(info)]
    if verified:
        rows += [("Note", note) for note in info.notes]
        rows.append(("Checksums", f"all {len(info.subjects)} match"))
    if plot:
        rows.append(("Plot", str(plot)))
    print_table(rows)
    print_line()
    print_table(_iter_class_rows(info))
    if show_subjects:
        print_line()
        print_table(_iter_subject_rows(info))


def print_prediction_summary(table: "pd.DataFrame", output_path: Path) -> None:
    print_line(f"Wrote {len(table):,} predictions to {output_path}.")
    score = table.attrs["score"]
    if not score:
        return
    if "mae" in score:
        metrics = f"Mean absolute error {score['mae']:.4g}"
    else:
        balanced_accuracy = format_percent(score["balanced_accuracy"])
        metrics = f"Accuracy {format_percent(score['accuracy'])}, balanced accuracy {balanced_accuracy}"
    sample_size = f"{score['windows']:,} labelled windows"
    if score["subjects"] > 1:
        sample_size += f", mean of {score['subjects']} subjects"
    print_line(f"{metrics} ({sample_size}).")
