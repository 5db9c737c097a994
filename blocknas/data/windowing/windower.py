"""Selecting the channels of one recording at a time, preprocessing it and cutting it into windows."""

import itertools
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from blocknas.config.host_resources import check_available_memory
from blocknas.data.channels import (
    compute_scale_factors,
    expand_sensor_names,
    get_channel_indices,
    stack_channels_as_float32,
)
from blocknas.data.filters import require_sampling_rate
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions, SignalMetadata, parse_sample_count
from blocknas.data.source import Array, SubjectData, find_name_index
from blocknas.data.triggers import find_event_copies, find_trigger_channels
from blocknas.data.validation.duplicates import DuplicateDetector
from blocknas.data.windowing.alignment import align_recordings, filter_recording, resample_recording
from blocknas.data.windowing.common_rate import has_sampling_rate, reconcile_sampling_rate
from blocknas.data.windowing.epoch_timing import compute_baseline_means
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles
from blocknas.data.windowing.window_grid import WindowGrid
from blocknas.data.windowing.window_locator import WindowLocator
from blocknas.errors import BlocknasError, format_list


class Windower:
    """Cuts the recordings of one import into windows.

    The first recording, or in inference the model, is the reference for the channels, units and rate of all others.
    """

    def __init__(self, options: ImportOptions, import_log: ImportLog) -> None:
        self.options = options
        self.channels: list[str] = []
        self.rate_hz: float | None = None
        self._import_log = import_log
        self._duplicate_detector = DuplicateDetector(detect_partial=not options.allow_shared)
        self._reference: SignalMetadata | None = options.model_input
        self._reference_name = "the model's data"
        self._grid: WindowGrid | None = None
        self._locator = WindowLocator(options, import_log)

    def extract_windows(self, file_group: RecordingFiles, sensors: list[Recording]) -> SubjectData:
        """Return the windows of one recording, which `sensors` holds with one entry per sensor or rate."""
        subject_id = file_group.subject
        if subject_id is None:
            subject_id = sensors[0].subject or ""
        selected_sensors = self._locator.attach_events(file_group, subject_id, sensors, self._select_channels(sensors))
        recording = self._preprocess_sensors(self._restore_training_rate(selected_sensors, sensors), subject_id)
        if self._grid is None:
            self._grid = self._make_grid(recording)
            self.rate_hz = recording.rate_hz
        grid = self._grid
        starts, labels = grid.drop_invalid_windows(
            recording, self._locator.find_starts(grid, file_group, recording, subject_id)
        )

        window_count = len(starts)
        byte_count = 2 * (4 * len(recording.channels) + 16) * window_count * grid.window_length
        check_available_memory(
            f"Cutting {window_count:,} windows from {recording.source_name} (see --stride)", byte_count
        )
        if window_count:
            windows = sliding_window_view(recording.signals, grid.window_length, axis=1)
            baseline_means = compute_baseline_means(recording, starts, self.options)

            def get_channel_windows(index: int) -> Array:
                channel_windows: Array = windows[index][starts]
                return channel_windows if baseline_means is None else channel_windows - baseline_means[index, :, None]

            signals = stack_channels_as_float32(get_channel_windows, self.channels, self.options, recording.source_name)
        else:
            self._import_log.add_skipped_item("recording", file_group.name, "no usable window")
            signals = np.empty((0, len(self.channels), 0), np.float32)
        times = np.full(window_count, np.nan)
        if recording.rate_hz:
            times = np.round(recording.get_sample_times(starts) - recording.time_origin, 6)
        rows = np.zeros_like(starts) if recording.row_numbers is None else recording.row_numbers[starts]
        files = np.full(window_count, file_group.name, object)
        return SubjectData(subject_id, signals, labels.astype(str), files=files, times=times, rows=rows)

    def finalize_options(self) -> ImportOptions:
        """Run the checks that need all recordings, and return the options with the values that inference needs."""
        assert self._grid and self._reference
        metadata = self._locator.finalize_metadata()
        self._duplicate_detector.check_duplicates()
        resolved_values = {
            "window": str(self._grid.window_length),
            "stride": None if metadata["cut"] == "points" else str(self._grid.stride),
            "channels": self.channels,
            "facts": self._reference,
        }
        return self.options.model_copy(update=resolved_values).copy_with_metadata(**metadata)

    def _select_channels(self, sensors: list[Recording]) -> list[Recording]:
        """Reduce `sensors` to `self.channels`, which the first call sets. A sensor with labels is always returned."""
        source_name = sensors[0].source_name
        is_inference = bool(self.options.model_input)
        available = list(itertools.chain.from_iterable(sensor.channels for sensor in sensors))
        requested = expand_sensor_names(self.options.requested_channels or [], available)
        excluded = expand_sensor_names(self.options.exclude, available)
        triggers = [*find_trigger_channels(sensors, self.options)]
        if not self.channels:
            if not requested:
                triggers += itertools.chain.from_iterable(map(find_event_copies, sensors))
            candidates = requested or [name for name in available if name not in triggers]
            if not candidates:
                raise BlocknasError(f"{source_name} has only triggers, in {format_list(triggers)}. See --channels.")
            self.channels = [name for name in candidates if find_name_index(name, excluded) is None]
            if not self.channels:
                raise BlocknasError("--exclude leaves no channel.")
            if not is_inference:
                self._log_unknown_exclusions(excluded, available, source_name)
        missing = [name for name in self.channels if find_name_index(name, available) is None]
        if missing:
            hint = "which the model needs" if is_inference else "so select the common channels with --channels"
            raise BlocknasError(
                f"{source_name} has {format_list(available, 20)} but no channel {format_list(missing)}, {hint}."
            )

        selected = [available[index] for index in get_channel_indices("channels", self.channels, available)]
        for name in available:
            if name not in selected and not is_inference:
                is_deselected = bool(requested) or find_name_index(name, excluded) is not None
                reason = "not chosen" if is_deselected else f"{self._reference_name} lacks it"
                self._import_log.add_skipped_item("channel", name, "holds triggers" if name in triggers else reason)
        selected_sensors = []
        for sensor in sensors:
            indices = [index for index, name in enumerate(sensor.channels) if name in selected]
            if indices or sensor.label_codes is not None:
                selected_sensors.append(sensor.pick_channels(indices))
        return selected_sensors

    def _log_unknown_exclusions(self, excluded: list[str], available: list[str], source_name: str) -> None:
        known_names = [*available, *self._import_log.get_skipped_names()]
        for name in excluded:
            if not any(known_name.casefold().startswith(name.casefold()) for known_name in known_names):
                self._import_log.add_message(f"--exclude names {name!r}, which is no channel of {source_name}.")

    def _restore_training_rate(self, sensors: list[Recording], all_sensors: list[Recording]) -> list[Recording]:
        """Resample to the model's rate if that came from a sensor which the import read and the model does not take."""
        rate_hz = self.options.model_input.rate_hz if self.options.model_input else None
        other_rates = {sensor.rate_hz for sensor in all_sensors} - {sensors[0].rate_hz}
        if rate_hz and len(sensors) == 1 and rate_hz in other_rates:
            return [resample_recording(sensors[0], rate_hz)]
        return sensors

    def _preprocess_sensors(self, sensors: list[Recording], subject_id: str) -> Recording:
        """Align `sensors`, then scale, filter and resample the aligned recording."""
        options = self.options
        if options.rate and len(sensors) == 1 and not has_sampling_rate(sensors[0], options.rate):
            raise BlocknasError(
                f"{sensors[0].source_name} has {sensors[0].rate_hz:g} Hz, not the {options.rate:g} of --rate. "
                "Omit --rate, or give --resample to change the rate."
            )
        if not options.model_input and (options.has_signal_transform or len(sensors) > 1):
            for sensor in sensors:
                self._duplicate_detector.add_unfiltered_signals(subject_id, sensor.signals[None], sensor.source_name)
        recording = align_recordings(sensors, self._get_alignment_rate(), self._import_log)
        recording = recording.pick_channels(get_channel_indices("channels", self.channels, recording.channels))
        if self._reference is None:
            self._reference = self._build_metadata(recording)
            self._reference_name = recording.source_name
        recording = reconcile_sampling_rate(
            recording, self._reference, self._reference_name, bool(options.resample), self._import_log
        )
        scale_factors = compute_scale_factors(
            self.channels, recording.units, self._reference.units, options, recording.source_name
        )
        if (scale_factors != 1).any():
            recording = replace(recording, signals=recording.signals * scale_factors[:, None])
        if options.has_filter:
            recording = filter_recording(recording, options)
        if options.resample:
            recording = resample_recording(recording, options.resample)
        return recording

    def _get_alignment_rate(self) -> float | None:
        """Return the rate at which sensors are aligned, or None for the highest of their rates."""
        options = self.options
        if options.resample:
            # Filters must run before --resample.
            return None if options.has_filter else options.resample
        return options.model_input.rate_hz if options.model_input else None

    def _build_metadata(self, recording: Recording) -> SignalMetadata:
        timestamp_step = None
        if recording.sampling_info and not recording.rate_hz:
            timestamp_step = recording.sampling_info.nominal_step
        units = {name: unit for name, unit in recording.units.items() if name in recording.channels}
        return SignalMetadata(
            channels=self.channels,
            units=units,
            rate_hz=recording.rate_hz,
            stamp_step=timestamp_step,
            epoch_baseline=recording.epoch_baseline,
        )

    def _make_grid(self, recording: Recording) -> WindowGrid:
        options = self.options
        rate_hz = recording.rate_hz
        offset_seconds = options.window_start or options.offset
        offset = 0
        if offset_seconds:
            offset = round(offset_seconds * require_sampling_rate(rate_hz, recording.source_name, "--offset"))
        if options.window:
            window_length = parse_sample_count("window", options.window, rate_hz)
        elif recording.epoch_length and rate_hz:
            skipped_seconds = 0 if options.offset is None else max(options.offset - recording.epoch_start, 0)
            window_length = max(recording.epoch_length - round(skipped_seconds * rate_hz), 1)
        else:
            raise BlocknasError("Recordings need --window, in samples (200) or as a duration (2s).")
        stride = parse_sample_count("stride", options.stride, rate_hz) if options.stride else window_length
        return WindowGrid(window_length, stride, offset, self._import_log, requires_labels=not options.model_input)
