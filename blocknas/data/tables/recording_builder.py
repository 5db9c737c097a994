"""Converting one subject's rows of a table to recordings, each with its own timestamps."""

import math
from dataclasses import dataclass

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array
from blocknas.data.tables.columns import ColumnRoles
from blocknas.data.tables.dates import DateOrder
from blocknas.data.tables.table import Table
from blocknas.data.tables.timestamps import read_timestamps
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.sampling_info import (
    SECONDS_PER_UNIT,
    SamplingInfo,
    infer_sampling_info,
    infer_time_unit,
    interpolate_repeated_timestamps,
)
from blocknas.errors import BlocknasError


def make_channel_name(sensor: str, column: str, is_only_channel: bool) -> str:
    if not sensor or sensor.casefold() in column.casefold():
        return column
    return sensor if is_only_channel else f"{sensor}_{column}"


@dataclass(frozen=True)
class TableLayout:
    """How the rows of one table are interpreted."""

    roles: ColumnRoles
    channel_columns: list[str]
    file_sensor: str  # the sensor that the file's path names, or ""
    date_order: DateOrder | None
    options: ImportOptions
    import_log: ImportLog


class RecordingBuilder:
    """Parses the columns of `table`, which holds one subject's rows, and builds the recording of each sensor."""

    def __init__(self, table: Table, layout: TableLayout, label_names: list[str], label_codes: Array | None) -> None:
        roles = layout.roles
        options = layout.options
        self._table = table
        self._roles = roles
        self._channel_columns = layout.channel_columns
        self._options = options
        self._import_log = layout.import_log
        # --rate cannot describe several sensors, whose rates come from their timestamps.
        self._declared_rate_hz = None if layout.file_sensor or roles.sensor else options.rate
        self._signals = np.empty((len(layout.channel_columns), table.data.num_rows))
        for index, name in enumerate(layout.channel_columns):
            self._signals[index] = table.parse_numbers(name)

        self._timestamps: Array | None = None
        self._time_unit: str | None = None
        if roles.time:
            self._timestamps, self._time_unit = read_timestamps(table, roles.time, layout.date_order)
        # The unit that a model stored at training does not override one that the new file states.
        if options.time_unit and not (options.model_input and self._time_unit in SECONDS_PER_UNIT):
            self._time_unit = options.time_unit

        self._label_names = [] if label_codes is None else label_names
        self._label_codes = label_codes
        self._segment_codes = [table.factorize_column(name)[1] for name in roles.segment_columns]
        table.release_memory()

    def select_sample_rows(self) -> Array:
        """In a table with timestamps, a row with neither a signal nor a label is not a sample."""
        row_indices = np.arange(self._table.data.num_rows)
        if self._timestamps is None:
            return row_indices
        is_blank = np.isnan(self._signals).all(axis=0)
        if not is_blank.any():
            return row_indices
        if self._label_codes is not None:
            is_blank &= np.array([not name for name in self._label_names])[self._label_codes]
        self._import_log.add_skipped_count(is_blank.sum(), "row", "neither a signal nor a label")
        return np.asarray(row_indices[~is_blank])

    def _sort_rows(self, row_indices: Array, timestamps: Array) -> Array:
        """Reverse rows that are in descending order of time, and drop duplicated rows."""
        with np.errstate(invalid="ignore"):
            steps = np.diff(timestamps[row_indices])
        if (steps < 0).sum() > max(2, 9 * int((steps > 0).sum())):
            self._import_log.add_message("Where the newest row comes first, the rows are read in reverse order.")
            return self._sort_rows(row_indices[::-1], timestamps)
        same_time = steps == 0
        if not same_time.any():
            return row_indices
        same_values = (self._signals[:, row_indices[1:]] == self._signals[:, row_indices[:-1]]).all(axis=0)
        if not same_time.all() and same_values[same_time].mean() > 0.9 and same_values[~same_time].mean() < 0.5:
            is_duplicate = same_values & same_time
            reason = "a duplicate of the previous row, timestamp included"
            self._import_log.add_skipped_count(is_duplicate.sum(), "row", reason)
            return np.delete(row_indices, np.flatnonzero(is_duplicate) + 1)
        self._check_single_sensor(row_indices, same_time)
        self._import_log.add_message("Some timestamps repeat. Their rows are read as consecutive samples.")
        return row_indices

    def _check_single_sensor(self, row_indices: Array, same_time: Array) -> None:
        """Rows of interleaved sensors differ much more from the next row than from the next timestamp's row."""
        rows_per_timestamp = round(len(same_time) / max(1, (~same_time).sum() + 0.5))
        values = self._signals[:, row_indices[:5000]]
        if not 1 < rows_per_timestamp <= min(16, values.shape[1] / 4):
            return

        def compute_mean_difference(lag: int) -> Array:
            return np.asarray(np.abs(values[:, lag:] - values[:, :-lag]).mean(axis=1))

        if (compute_mean_difference(1) > 3 * compute_mean_difference(rows_per_timestamp)).any():
            raise BlocknasError(
                f"{self._table.path}: each timestamp has {rows_per_timestamp} rows, which seem to be of different "
                "sensors. Name the sensor column with --sensor, or ignore the timestamps with --time none."
            )

    def _infer_seconds_per_unit(self, sampling_info: SamplingInfo, max_timestamp: float) -> float | None:
        rate_hz = self._declared_rate_hz
        seconds_per_unit = SECONDS_PER_UNIT.get(self._time_unit or "")
        if rate_hz:
            period = 1 / rate_hz
            has_unit = seconds_per_unit is not None
            if seconds_per_unit is None:
                seconds_per_unit = sampling_info.infer_unit_factor(period)
            if sampling_info.scale_steps(seconds_per_unit).has_step(period):
                return seconds_per_unit
            if not has_unit and sampling_info.nominal_step == 1:
                return period  # the timestamps are sample numbers
            step = sampling_info.mean_step
            raise BlocknasError(
                f"{self._table.path}: the timestamps in column {self._roles.time!r} step by {step:.4g}, which is "
                f"{1 / (step * seconds_per_unit):.4g} Hz and not the {rate_hz:g} of --rate. Correct --rate or give "
                "--time-unit; --resample changes the rate, and --time none ignores the timestamps."
            )
        if self._time_unit:
            return seconds_per_unit
        inferred_unit = infer_time_unit(sampling_info, max_timestamp)
        if not inferred_unit:
            return None
        self._import_log.add_message(f"The timestamps are assumed to be in {inferred_unit}; --time-unit overrides it.")
        return SECONDS_PER_UNIT[inferred_unit]

    def build_recording(self, subject: str, sensor: str, row_indices: Array) -> Recording:
        if self._timestamps is not None:
            row_indices = self._sort_rows(row_indices, self._timestamps)
        # Indexing with a slice avoids a copy.
        is_whole_table = len(row_indices) == self._table.data.num_rows and row_indices[0] == 0
        selection: slice | Array = slice(None) if is_whole_table else row_indices

        row_numbers = np.asarray(self._table.row_numbers)[selection]
        timestamps = None
        sampling_info = None
        rate_hz = self._declared_rate_hz
        is_gap = np.diff(row_numbers) > 1
        if self._timestamps is not None and len(row_indices) > 1:
            sampling_info, is_gap = infer_sampling_info(self._timestamps[selection], self._options.max_gap)
        if self._timestamps is not None and sampling_info:
            timestamps = interpolate_repeated_timestamps(self._timestamps[selection], sampling_info.mean_step)
            if sampling_info.has_jitter:
                self._import_log.add_message(
                    "The timestamps jitter, so only steps far above the typical step are gaps; see --max-gap."
                )
            seconds_per_unit = self._infer_seconds_per_unit(sampling_info, float(np.nanmax(timestamps)))
            if seconds_per_unit:
                timestamps = timestamps * seconds_per_unit
                sampling_info = sampling_info.scale_steps(seconds_per_unit)
                rate_hz = rate_hz or sampling_info.rate_hz
        for codes in self._segment_codes:
            is_gap = is_gap | (np.diff(codes[selection]) != 0)

        signals = self._signals[:, selection]
        # Sensors that share a table need not fill all of its value columns.
        channel_indices = [
            index for index, values in enumerate(signals) if not self._roles.sensor or not np.isnan(values).all()
        ]
        channels = [make_channel_name(sensor, column, len(channel_indices) == 1) for column in self._channel_columns]
        units = {
            channel: self._table.units[column].strip("[]()")
            for channel, column in zip(channels, self._channel_columns, strict=True)
            if self._table.units.get(column)
        }
        recording = Recording(
            str(self._table.path),
            channels,
            signals,
            rate_hz,
            units,
            subject,
            timestamps,
            sampling_info,
            time_origin=0.0 if timestamps is None else next(filter(math.isfinite, timestamps)),
            gap_indices=np.flatnonzero(is_gap) + 1,
            label_names=self._label_names,
            label_codes=None if self._label_codes is None else self._label_codes[selection],
            row_numbers=row_numbers,
        )
        return recording.pick_channels(channel_indices)
