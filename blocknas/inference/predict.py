"""Applying a deployed model to new data."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from blocknas.data.dataset import split_calibration
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, DataSource, SubjectData, group_indices_by_value
from blocknas.errors import BlocknasError, format_list
from blocknas.inference.amplitudes import MIN_WINDOW_COUNT, check_amplitudes
from blocknas.inference.input_data import iter_input_chunks, open_inference_data, resolve_import_options
from blocknas.inference.model_card import ModelCard
from blocknas.inference.model_loader import LoadedModel, load_model
from blocknas.inference.prediction_score import score_predictions
from blocknas.inference.value_ranges import check_units, find_out_of_range_channels

log = logging.getLogger(__name__)

# A batch's intermediate values should stay in the CPU's cache, but each batch reads all of the model's weights again.
_VALUES_PER_BATCH = 2**16
_MIN_WINDOWS_PER_BATCH = 32
_MAX_VALUES_PER_BATCH = 2**19  # takes precedence over `_MIN_WINDOWS_PER_BATCH`


@dataclass
class _SubjectPredictions:
    """The lists have one entry per chunk. `minima` and `maxima` are windows × channels, for the check of units."""

    tables: list[pd.DataFrame] = field(default_factory=list)
    minima: list[Array] = field(default_factory=list)
    maxima: list[Array] = field(default_factory=list)
    files: list[Array] = field(default_factory=list)
    has_training_windows: bool = False


def predict_data(
    model_directory: Path, data: Any, user_options: ImportOptions, y: Any, subject_ids: Any, allow_unusual: bool
) -> pd.DataFrame:
    """Return one row per window of `data`, with the score in `attrs["score"]`."""
    model = load_model(model_directory)
    card = model.card
    options = resolve_import_options(card.data, user_options)
    assert options.model_input
    source = open_inference_data(data, y, subject_ids, card.data, options)
    subject_tables = []
    training_subject_ids = []
    subject_amplitudes = []
    chunks = iter_input_chunks(source, card.data, options.model_input)
    for subject_id, subject_chunks in itertools.groupby(chunks, lambda chunk: chunk.id):
        predictions = _predict_subject(model, subject_chunks)
        if subject_id in card.data.subjects or predictions.has_training_windows:
            training_subject_ids.append(subject_id)
        if predictions.minima and not allow_unusual:
            minima = np.concatenate(predictions.minima)
            maxima = np.concatenate(predictions.maxima)
            files = np.concatenate(predictions.files) if predictions.files else None
            _check_subject_units(subject_id, files, minima, maxima, card)
            subject_amplitudes.append(maxima - minima)
        subject_tables.extend(predictions.tables)

    if not subject_tables:
        message = f"The data holds no usable window of {card.data.stored_length} samples."
        raise BlocknasError(" ".join([message, *source.import_log.format_messages()]))
    if card.amplitudes and len(subject_amplitudes) > 1:
        check_amplitudes(subject_amplitudes, card.data.channels, card.amplitudes, "The data")
    table = pd.concat(subject_tables, ignore_index=True) if len(subject_tables) > 1 else subject_tables[0]
    if not table.window.is_monotonic_increasing:
        table = table.sort_values("window", kind="stable", ignore_index=True)
    if "label" in table and not table.label.any():
        del table["label"]
    _log_warnings(table, source, training_subject_ids)
    table.attrs["score"] = score_predictions(table, card.data, source.class_names)
    return table


def _predict_subject(model: LoadedModel, chunks: Iterator[SubjectData]) -> _SubjectPredictions:
    """Predict one chunk at a time. Only a model with `protocol.adapt` holds more: its calibration windows."""
    card = model.card
    predictions = _SubjectPredictions()

    def check_overlap(chunk: SubjectData) -> SubjectData:
        if card.training and not predictions.has_training_windows:
            predictions.has_training_windows = card.training.contains_any(chunk.signals)
        return chunk

    chunks = map(check_overlap, chunks)
    if model.adapt:
        chunks = _calibrate_model(model.adapt, chunks, card.job.protocol.adapt)
    for chunk in chunks:
        columns = _build_columns(chunk, _predict_in_batches(model, chunk.signals), card.data.classes)
        if model.adapt:
            columns["adapt"] = card.job.protocol.adapt
        elif card.ranges:
            minima = chunk.signals.min(axis=2)
            maxima = chunk.signals.max(axis=2)
            columns["unusual"] = find_out_of_range_channels(minima, maxima, card.data.channels, card.ranges)
            predictions.minima.append(minima)
            predictions.maxima.append(maxima)
            if chunk.files is not None:
                predictions.files.append(chunk.files)
        predictions.tables.append(pd.DataFrame(columns))
    return predictions


def _calibrate_model(
    adapt_model: Callable[[Array], object], chunks: Iterator[SubjectData], adapt: str | int
) -> Iterator[SubjectData]:
    """Adapt the model to one subject, and return the chunks of the windows that remain to be predicted."""
    first_chunks = []
    window_count = 0
    for chunk in chunks:
        first_chunks.append(chunk)
        window_count += len(chunk.signals)
        if isinstance(adapt, int) and window_count > adapt:
            break
    calibration_mask, prediction_mask = split_calibration(np.ones(window_count, bool), adapt)
    if not prediction_mask.any():
        raise BlocknasError(
            f"{_describe_subject(first_chunks[0].id)} has {window_count} windows. The model uses the first {adapt} "
            "for calibration (`protocol.adapt`), which leaves none to predict."
        )
    adapt_model(np.concatenate([chunk.signals for chunk in first_chunks])[calibration_mask])
    if isinstance(adapt, int):
        last_chunk = first_chunks[-1]
        first_chunks = [last_chunk.select_windows(prediction_mask[-len(last_chunk.signals) :])]
    return itertools.chain(first_chunks, chunks)


def _predict_in_batches(model: LoadedModel, windows: Array) -> Array:
    value_count = min(max(_VALUES_PER_BATCH, _MIN_WINDOWS_PER_BATCH * windows[0].size), _MAX_VALUES_PER_BATCH)
    batch_count = min(len(windows), math.ceil(windows.size / value_count))
    return np.concatenate([model.predict(batch) for batch in np.array_split(windows, batch_count)])


def _build_columns(subject: SubjectData, outputs: Array, classes: list[str]) -> dict[str, Any]:
    """Build the columns for the windows of one subject. `classes` is empty in a regression."""
    predicted = np.array(classes)[outputs.argmax(1)] if classes else outputs[:, 0]
    columns: dict[str, Any] = {"window": subject.window_indices, "predicted": predicted}
    columns |= {f"p_{name}": outputs[:, index] for index, name in enumerate(classes)}
    origins = None if subject.files is None else [subject.describe_window(index) for index in range(len(outputs))]
    optional_columns = {
        "subject": subject.id or None,
        "label": subject.labels,
        "source": origins,
        "file": subject.files,
        "time": subject.times,
    }
    return columns | {name: values for name, values in optional_columns.items() if values is not None}


def _describe_subject(subject_id: str) -> str:
    return f"Subject {subject_id}" if subject_id else "The data"


def _group_rows_by_recording(subject_id: str, files: Array | None) -> dict[str, Any]:
    """Return the window indices of each file, or one group of all windows if a file is too short to check its units."""
    if files is not None:
        rows_by_file = group_indices_by_value(files.astype(str))
        if len(rows_by_file) == 1 or min(map(len, rows_by_file.values()), default=0) >= MIN_WINDOW_COUNT:
            return rows_by_file
    return {_describe_subject(subject_id): slice(None)}


def _check_subject_units(subject_id: str, files: Array | None, minima: Array, maxima: Array, card: ModelCard) -> None:
    """Check each recording of a subject, and then all of them together. `files` has each window's file."""
    recordings = _group_rows_by_recording(subject_id, files)
    for source_name, rows in recordings.items():
        check_units(minima[rows], maxima[rows], card.data.channels, card.ranges, source_name)
    if not card.amplitudes:
        return
    if len(recordings) > 1:
        recordings = recordings | {_describe_subject(subject_id): slice(None)}
    for source_name, rows in recordings.items():
        check_amplitudes([maxima[rows] - minima[rows]], card.data.channels, card.amplitudes, source_name)


def _log_warnings(table: pd.DataFrame, source: DataSource, training_subject_ids: list[str]) -> None:
    for message in source.import_log.format_messages():
        log.warning("%s", message)
    flagged_channels = [channels for channels in np.asarray(table.get("unusual", [])) if channels]
    if flagged_channels:
        log.warning(
            "%d of %d windows lie far outside the training range, in channel %s. See the column `unusual`.",
            len(flagged_channels),
            len(table),
            format_list(dict.fromkeys(flagged_channels), 3),
        )
    if training_subject_ids:
        overlap = "some of these windows"
        if any(training_subject_ids):
            overlap = f"subject {format_list(training_subject_ids)}"
        log.warning("The model was trained on %s. These predictions are not a held-out test.", overlap)
