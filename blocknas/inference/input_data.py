"""Opening new data with the import options of a model's training data, and rejecting data that does not match."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from blocknas.data.channels import compute_scale_factors, resolve_channel_names
from blocknas.data.chunked_array import iter_chunk_slices
from blocknas.data.format_detection import open_data
from blocknas.data.options import PREPROCESSING_OPTIONS, ImportOptions, ModelInputSpec
from blocknas.data.source import DataSource, SubjectData, find_name_index
from blocknas.data.store import Store, is_store
from blocknas.data.validation.validator import iter_clean_subjects
from blocknas.data.window_arrays import is_dataframe, is_dataframe_list
from blocknas.data.windowing.epoch_timing import is_same_start
from blocknas.errors import BlocknasError, format_list
from blocknas.storage.data_info import DataInfo

_INHERITED_OPTIONS = (*PREPROCESSING_OPTIONS, "resample", "scale", "exclude", "rename", "ignore")
# These are inherited only if the training data consisted of continuous recordings.
_RECORDING_OPTIONS = (
    *("label", "subject", "pattern", "annotator", "columns", "decimal", "sensor", "time", "time_unit", "max_gap"),
    *("stride", "offset", "per_event", "trigger", "drop_bad"),
)


def resolve_import_options(data_info: DataInfo, user_options: ImportOptions) -> ImportOptions:
    """Complete `user_options` with the import options of the training data that `data_info` describes."""
    training_options = ImportOptions.model_validate(data_info.import_options)
    for key in PREPROCESSING_OPTIONS:
        expected = getattr(training_options, key)
        if key in user_options.model_fields_set and getattr(user_options, key) != expected:
            raise BlocknasError(f"--{key} cannot differ from the model's, which is {expected or 'none'}.")

    inherited_keys = set(_INHERITED_OPTIONS)
    if training_options.window:
        inherited_keys.update(_RECORDING_OPTIONS)
    if any(bool(getattr(training_options, key)) != bool(getattr(user_options, key)) for key in ("events", "labels")):
        inherited_keys.discard("label")  # it named a column in another kind of file
    inherited = {key: getattr(training_options, key) for key in inherited_keys - user_options.model_fields_set}

    metadata = training_options.facts.model_dump() | {
        "rate_hz": training_options.facts.rate_hz or data_info.rate_hz,
        "input_channels": data_info.channels,
        "stored_length": data_info.stored_length,
    }
    model_options = {"window": str(data_info.stored_length), "model_input": ModelInputSpec.model_validate(metadata)}
    return user_options.model_copy(update=inherited | model_options)


def _check_window_start(source: DataSource, expected_start: float | None) -> None:
    actual_start = source.options.window_start
    if actual_start is None or expected_start is None or not source.rate_hz:
        return
    if not is_same_start(actual_start, expected_start, source.rate_hz):
        raise BlocknasError(
            f"The store's windows start {actual_start:g} s from their event, and the model's {expected_start:g} s. "
            "Pass the source files to `predict`, or import them with the model's --offset."
        )


def _check_store_preprocessing(source: DataSource, options: ImportOptions, training_format: str) -> None:
    """Check that a store was imported with the model's preprocessing, which cannot be changed afterwards."""
    model_input = options.model_input
    assert model_input
    for key in PREPROCESSING_OPTIONS:
        actual = getattr(source.options, key)
        expected = getattr(options, key)
        if actual != expected:
            raise BlocknasError(
                f"The store was imported with --{key} {actual or 'none'}, and the model's data with "
                f"{expected or 'none'}. Pass the source files to `predict`, or import them with the same options."
            )
    if source.format == training_format == "biovid" and source.options.facts.eda_padding != model_input.eda_padding:
        raise BlocknasError(
            "The store and the model differ in BioVid's EDA filter. Pass the BioVid directory to `predict`."
        )
    _check_window_start(source, options.window_start)
    channels = model_input.input_channels
    unscaled_options = ImportOptions(model_input=model_input)
    factors = compute_scale_factors(
        channels, source.options.facts.units, model_input.units, unscaled_options, "The store"
    )
    if (factors != 1).any():
        raise BlocknasError(
            f"The store has channel {channels[(factors != 1).argmax()]} in another unit than the model. "
            "Pass the source files to `predict`."
        )


def is_same_rate(actual_hz: float, expected_hz: float) -> bool:
    return math.isclose(actual_hz, expected_hz, rel_tol=0.005)


def _open_frames(data: Any, y: Any, subject_ids: Any, data_info: DataInfo, options: ImportOptions) -> DataSource:
    """Open a DataFrame, which is a window or a recording, or a list of DataFrames with one window each."""
    from blocknas.data.tables import Table, frames

    model_input = (data_info.channels, (data_info.window, data_info.stored_length), options.rate or data_info.rate_hz)
    if is_dataframe_list(data):
        windows = frames.convert_window_frames(data, *model_input)
    else:
        converted = frames.convert_frame(data, *model_input)
        if isinstance(converted, Table):
            if y is not None or np.ndim(subject_ids):
                raise BlocknasError("A DataFrame of samples takes its labels and subjects as columns, not as arrays.")
            return frames.create_source_from_table(converted, subject_ids, options)
        windows = converted
    if windows.channels:
        options = options.model_copy(update={"channels": windows.channels, "axes": "channels-first"})
    return open_data(windows.signals, options, y, subject_ids)


def open_inference_data(data: Any, y: Any, subject_ids: Any, data_info: DataInfo, options: ImportOptions) -> DataSource:
    """Open `data` for `iter_input_chunks`."""
    if isinstance(data, str | os.PathLike) and is_store(Path(data).expanduser()):
        source = Store(Path(data).expanduser()).to_source(by_chunk=True)
    elif is_dataframe(data) or is_dataframe_list(data):
        source = _open_frames(data, y, subject_ids, data_info, options)
    else:
        source = open_data(data, options, y, subject_ids)
    if not source.options.model_input:  # only a store replaces `options`, with those of its import
        _check_store_preprocessing(source, options, data_info.layout)
    if source.rate_hz and data_info.rate_hz and not is_same_rate(source.rate_hz, data_info.rate_hz):
        raise BlocknasError(
            f"The data's rate is {source.rate_hz:g} Hz, and the model's is {data_info.rate_hz:g} Hz. "
            f"--resample {data_info.rate_hz:g} converts files and arrays."
        )
    return source


def get_channel_order(source: DataSource, channel_count: int, model_input: ModelInputSpec) -> list[int]:
    """Return the index in `source` of each input channel of the model."""
    names = resolve_channel_names(source.channels, channel_count, model_input)
    indices = {name: find_name_index(name, names) for name in model_input.input_channels}
    missing_channels = [name for name, index in indices.items() if index is None]
    if missing_channels:
        raise BlocknasError(
            f"The model needs channel {format_list(missing_channels)}, and the data has only {format_list(names, 20)}."
        )
    return [index for index in indices.values() if index is not None]


def iter_input_chunks(source: DataSource, data_info: DataInfo, model_input: ModelInputSpec) -> Iterator[SubjectData]:
    """Yield the validated test windows of `source` in chunks, with the model's channel order and window length.

    The chunks of one subject are consecutive.
    """
    for subject, _, _ in iter_clean_subjects(source):
        assert subject.test_mask is not None
        _, channel_count, sample_count = subject.signals.shape
        channel_order = get_channel_order(source, channel_count, model_input)
        has_model_length = sample_count in (data_info.window, data_info.stored_length)
        if not has_model_length and source.window_length != data_info.window:
            raise BlocknasError(f"The window length is {sample_count} samples, and the model's is {data_info.window}.")
        test_rows = np.flatnonzero(subject.test_mask)
        for rows in iter_chunk_slices(len(test_rows), subject.signals[0].nbytes):
            chunk = subject.select_windows(test_rows[rows])
            yield replace(chunk, signals=chunk.signals[:, channel_order, -data_info.window :])
