"""New data for a model as pandas DataFrames, with a row per sample and a column per channel."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array, DataSource, find_name_index
from blocknas.data.tables.columns import KNOWN_COLUMN_PATTERN, ROLE_PATTERNS, has_subject_column
from blocknas.data.tables.dates import infer_date_order
from blocknas.data.tables.files import normalize_column_names
from blocknas.data.tables.reader import TableReader
from blocknas.data.tables.table import Table
from blocknas.data.tables.timestamps import read_timestamps
from blocknas.data.windowing.pipeline import create_windowed_source
from blocknas.data.windowing.recording_files import RecordingFiles
from blocknas.data.windowing.sampling_info import SECONDS_PER_UNIT, infer_sampling_info, infer_time_unit
from blocknas.errors import BlocknasError

_SOURCE_NAME = "DataFrame"


class FrameWindows(NamedTuple):
    signals: Array
    channels: list[str] | None  # None if they match by position


def _count_channel_names(labels: pd.Index, channels: Sequence[str]) -> int:
    names = list(dict.fromkeys(map(str, labels)))
    return sum(find_name_index(channel, names) is not None for channel in channels)


def _convert_to_array(frame: pd.DataFrame) -> Array:
    if all(dtype.kind in "biuf" for dtype in frame.dtypes):
        return np.asarray(frame.to_numpy(float, na_value=np.nan))
    return np.asarray(frame)


def _convert_to_table(frame: pd.DataFrame) -> Table:
    """An index with a name, or of times, counts as a column."""
    if isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex) and "time" not in frame:
        frame = frame.rename_axis(frame.index.name or "time")
    index_names = [name for name in frame.index.names if name is not None and name not in frame]
    if index_names:
        frame = frame.reset_index(index_names)
    columns = []
    for _, column in frame.items():
        is_supported = column.dtype.kind in "biufmM" and not isinstance(column.dtype, pd.SparseDtype)
        columns.append(pa.array(column if is_supported else column.astype("string").fillna("")))
    return normalize_column_names(Table(Path(_SOURCE_NAME), pa.table(columns, list(map(str, frame.columns)))))


def _has_other_rate(table: Table, rate_hz: float | None) -> bool:
    """Whether `table` has a time column that contradicts `rate_hz`."""
    names = [name for name in table.column_names if re.fullmatch(ROLE_PATTERNS["time"], name, re.IGNORECASE)]
    if not rate_hz or len(names) != 1:
        return False
    date_order_choice = infer_date_order([(table, names[0])])
    timestamps, unit = read_timestamps(table, names[0], date_order_choice.order if date_order_choice else None)
    sampling_info, _ = infer_sampling_info(timestamps, max_gap=None)
    if sampling_info is None:
        return False
    seconds_per_unit = SECONDS_PER_UNIT.get(unit or infer_time_unit(sampling_info, np.nanmax(timestamps)) or "")
    return seconds_per_unit is not None and not sampling_info.scale_steps(seconds_per_unit).has_step(1 / rate_hz)


def convert_frame(
    frame: pd.DataFrame, channels: list[str], window_lengths: Collection[int], rate_hz: float | None
) -> FrameWindows | Table:
    """Convert `frame` for a model with these `channels`, `window_lengths` and `rate_hz`.

    The result is a `Table` if the rows are samples, but not exactly one window at that rate. Its `signals` are 2-D if
    the columns of `frame` are a window's samples.
    """
    has_channel_names = not all(map(str.isdecimal, channels))
    has_channel_columns = _count_channel_names(frame.columns, channels) > 0
    if has_channel_names and not has_channel_columns and _count_channel_names(frame.index, channels):
        return convert_frame(frame.T, channels, window_lengths, rate_hz)
    if frame.shape[1] in window_lengths and not (has_channel_names and has_channel_columns):
        return FrameWindows(_convert_to_array(frame), None)

    table = _convert_to_table(frame)
    if len(frame) not in window_lengths or _has_other_rate(table, rate_hz):
        return table
    if not has_channel_columns and (not has_channel_names or isinstance(frame.columns, pd.RangeIndex)):
        is_signal = [not re.fullmatch(KNOWN_COLUMN_PATTERN, str(name), re.IGNORECASE) for name in frame.columns]
        return FrameWindows(_convert_to_array(frame.loc[:, is_signal]).T[None], None)
    signals = np.stack([table.parse_numbers(table.require_column(channel)) for channel in channels])
    return FrameWindows(signals[None], channels)


def convert_window_frames(
    frames: Sequence[pd.DataFrame], channels: list[str], window_lengths: Collection[int], rate_hz: float | None
) -> FrameWindows:
    """Like `convert_frame`, for one window in each of `frames`."""
    windows = []
    for frame in frames:
        window = convert_frame(frame, channels, window_lengths, rate_hz)
        if isinstance(window, Table):
            rate_text = f" at {rate_hz:g} Hz" if rate_hz else ""
            raise BlocknasError(
                f"A DataFrame must hold one window: {max(window_lengths)} samples{rate_text}, one per row. This one "
                f"has {len(frame)} rows{' at another rate' if len(frame) in window_lengths else ''}."
            )
        windows.append(window)
    signals = [window.signals.reshape(window.signals.shape[-2:]) for window in windows]
    if len({values.shape for values in signals}) > 1 or len({bool(window.channels) for window in windows}) > 1:
        raise BlocknasError("The DataFrames differ in their shapes or in their columns' names.")
    return FrameWindows(np.stack(signals), windows[0].channels)


def create_source_from_table(table: Table, subject: Any, options: ImportOptions) -> DataSource:
    """Cut `table` into windows, like a file. `subject` is the id of all rows, unless they have a subject column."""
    if not table.data.num_rows:
        raise BlocknasError(f"{table.path} has no rows.")
    subject_id = "" if subject is None else str(subject)
    has_subjects = has_subject_column(table.column_names, options)
    file_group = RecordingFiles(_SOURCE_NAME, subject=None if has_subjects else subject_id)
    import_log = ImportLog()
    load_recordings = partial(TableReader(options, import_log).read_recordings, tables={"": table})
    return create_windowed_source("recordings", [file_group], load_recordings, options, import_log)
