"""Deciding, for each recording of an import, what labels it and where its windows start."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from blocknas.data.filters import require_sampling_rate
from blocknas.data.import_log import ImportLog
from blocknas.data.labels import LabelResolver
from blocknas.data.options import ImportOptions, WindowingMode, is_disabled
from blocknas.data.source import Array
from blocknas.data.triggers import read_trigger_events
from blocknas.data.windowing.epoch_timing import check_same_start, find_window_in_epoch, is_event_locked
from blocknas.data.windowing.events import (
    choose_events,
    drop_listed_events,
    log_unused_events,
    shift_to_recording_start,
    sort_annotations,
)
from blocknas.data.windowing.recording import Event, Recording
from blocknas.data.windowing.recording_files import RecordingFiles
from blocknas.data.windowing.window_grid import LabeledStarts, OptionalLabel, WindowGrid, get_point_event_mask
from blocknas.errors import BlocknasError


def _check_time_is_monotonic(recording: Recording) -> None:
    if recording.timestamps is None:
        return
    is_monotonic = np.diff(recording.timestamps) >= 0
    if is_monotonic.all():
        return
    location = ""
    if recording.row_numbers is not None:
        location = f" at data row {recording.row_numbers[is_monotonic.argmin() + 1]}"
    raise BlocknasError(
        f"{recording.source_name}: time is missing or runs backwards{location}, so events cannot be located. "
        "Split the file there, or count time in samples with --time none and --rate."
    )


def _add_gaps(sensor: Recording, pauses: Sequence[Event]) -> Recording:
    if not pauses:
        return sensor
    rate_hz = require_sampling_rate(sensor.rate_hz, sensor.source_name, "--events")
    # EEGLAB puts a boundary halfway between two samples, and the gap precedes the later one.
    indices = sensor.get_sample_indices(np.array([pause.onset for pause in pauses]) + 0.25 / rate_hz)
    indices = indices[(indices > 0) & (indices < len(sensor))]
    return replace(sensor, gap_indices=np.union1d(sensor.gap_indices, indices).astype(int))


class WindowLocator:
    """Positions and labels the windows of one import, and records how for a model's inference data."""

    def __init__(self, options: ImportOptions, import_log: ImportLog) -> None:
        self._options = options
        self._import_log = import_log
        self._label_resolver = LabelResolver(options)
        self._mode: WindowingMode | None = None  # that of the first recording with labels
        self._has_point_events = False
        # The start of the windows relative to their event, and the first recording that has it.
        self._first_start: tuple[float, str] | None = None
        self._has_epochs = False
        self._windows_per_epoch: int | None = None
        self._event_table = None
        self._subject_label_table = None
        if options.events or options.labels:
            # Imported lazily, since it loads pyarrow.
            from blocknas.data.label_files import EventTable, SubjectLabelTable

            self._event_table = EventTable(options.events, options) if options.events else None
            self._subject_label_table = SubjectLabelTable(options.labels, options) if options.labels else None

    def attach_events(
        self, file_group: RecordingFiles, subject_id: str, all_sensors: list[Recording], sensors: list[Recording]
    ) -> list[Recording]:
        """Return `sensors` with the events that may give windows, with the bad spans, and with a gap at each pause.

        `all_sensors` also has the trigger channels. Bad spans and pauses apply whichever list of events is used.
        """
        options = self._options
        source = all_sensors[0]
        rate_hz = max(sensor.rate_hz or 0 for sensor in sensors)
        listed_events = source.listed_events
        if self._event_table:
            session = file_group.pattern_fields.get("session")
            table_events = self._event_table.get_events(subject_id, file_group.name, session)
            listed_events = shift_to_recording_start(table_events, self._event_table.start_time, source.clock_time)
        embedded_events = drop_listed_events(source.events, listed_events)
        embedded = sort_annotations(embedded_events, rate_hz, options, self._import_log)
        listed = sort_annotations(listed_events, rate_hz, options, self._import_log)
        events = listed.events + listed.comments
        has_requested_trigger = bool(options.trigger) and not is_disabled(options.trigger)
        if self._event_table or (events and not has_requested_trigger):
            triggers = read_trigger_events(all_sensors, ImportOptions(), ImportLog())
            unused_events = embedded.events + embedded.comments + triggers
            log_unused_events(unused_events, events, "a separate file lists the events", self._import_log)
        else:
            embedded.events.extend(events)
            events = choose_events(all_sensors, embedded, options, self._label_resolver, self._import_log)
        bad_spans = embedded.bad_spans + listed.bad_spans
        pauses = embedded.pauses + listed.pauses
        return [replace(_add_gaps(sensor, pauses), events=events, bad_spans=bad_spans) for sensor in sensors]

    def find_starts(
        self, grid: WindowGrid, file_group: RecordingFiles, recording: Recording, subject_id: str
    ) -> LabeledStarts:
        """Position the windows by events, or else by the label of the whole recording, or else by sample labels."""
        options = self._options
        recording_label = file_group.pattern_fields.get("label")
        if self._subject_label_table:
            recording_label = self._subject_label_table.get_label(subject_id)
        if recording.events or recording.bad_spans:
            require_sampling_rate(recording.rate_hz, recording.source_name, "--events")
        events = self._select_events(recording, recording_label is not None)
        if events:
            return self._find_event_starts(grid, recording, events, recording_label)
        needs_events = options.model_input is not None and options.model_input.takes_event_windows
        if needs_events and not options.stride and not recording.epoch_length:
            raise BlocknasError(
                f"The model takes windows around events, and {recording.source_name} has none. Give their times with "
                "--events, or --stride to slide over the whole recording."
            )

        label_codes = None
        if recording_label is not None and not self._event_table:
            self._mode = self._mode or "whole"
            label_names = [recording_label]
        elif recording.label_codes is not None and not self._event_table:
            self._mode = self._mode or "spans"
            label_names = list(recording.label_names)
            label_codes = recording.label_codes
        else:
            label_names = [""]
            if not options.model_input:
                reason = "no labels; give them with --events, --labels or {label} in --pattern"
                self._import_log.add_skipped_item("recording", file_group.name, reason)
        labels = self._label_resolver.resolve_labels(label_names, recording.source_name)
        if recording.epoch_length:
            return self._find_epoch_starts(grid, recording, labels, label_codes)
        return grid.get_starts_from_sample_labels(recording, labels, label_codes)

    def finalize_metadata(self) -> dict[str, object]:
        """Log the unused labels and events, and return the fields of `SignalMetadata` that describe the windows."""
        self._label_resolver.log_unused_options(self._import_log)
        if self._event_table:
            self._event_table.log_unused_events(self._import_log)
        mode = "points" if self._windows_per_epoch == 1 else self._mode
        return {
            "cut": mode,
            "has_point_events": self._has_point_events and mode == "spans",
            "epoch_start": self._first_start[0] if self._first_start and self._has_epochs else None,
            "windows_per_epoch": self._windows_per_epoch,
        }

    def _select_events(self, recording: Recording, has_recording_label: bool) -> list[Event]:
        options = self._options
        model_input = options.model_input
        events = list(recording.events)
        if self._event_table or (model_input and (model_input.takes_event_windows or model_input.has_point_events)):
            return events
        # Inference uses the training data's mode, so that stray markers do not position a span model's windows.
        training_mode = model_input.cut if model_input else None
        if training_mode == "spans":
            is_point = get_point_event_mask(recording, events)
            labels = (event.label for event in itertools.compress(events, is_point))
            self._import_log.add_skipped_events(labels, "no duration, unlike the events of the model's data")
            return list(itertools.compress(events, ~is_point))
        if training_mode != "whole" and (not has_recording_label or options.per_event or options.offset is not None):
            return events
        hint = "" if model_input else " (--per-event takes a window at each event)"
        self._import_log.add_skipped_events((event.label for event in events), f"the whole recording is cut{hint}")
        return []

    def _check_window_start(self, start: float, recording: Recording) -> None:
        """Check that all windows have one position relative to their event."""
        assert recording.rate_hz
        self._first_start = self._first_start or (start, recording.source_name)
        if not self._options.model_input:
            check_same_start(start, recording.source_name, *self._first_start, recording.rate_hz)

    def _find_event_starts(
        self, grid: WindowGrid, recording: Recording, events: list[Event], recording_label: str | None
    ) -> LabeledStarts:
        """Position the windows by `events`. `recording_label` replaces the label of each event that is not ignored."""
        options = self._options
        assert recording.rate_hz
        _check_time_is_monotonic(recording)
        windows_per_epoch = options.model_input.windows_per_epoch if options.model_input else None
        if windows_per_epoch:
            delays = np.arange(windows_per_epoch) * grid.stride / recording.rate_hz
            events = [Event(event.onset + delay, 0, event.label) for event in events for delay in delays.tolist()]
        texts = list(dict.fromkeys(event.label for event in events))
        labels = self._label_resolver.resolve_labels(texts, recording.source_name)
        if recording_label is not None:
            (replacement,) = self._label_resolver.resolve_labels([recording_label], recording.source_name)
            labels = [None if label is None else replacement for label in labels]
        label_by_text = dict(zip(texts, labels, strict=True))
        event_labels = [label_by_text[event.label] for event in events]

        is_labeled = np.array(list(map(bool, event_labels)))
        is_point = (get_point_event_mask(recording, events) | options.per_event)[is_labeled]
        if is_labeled.any():
            self._mode = self._mode or ("points" if is_point.all() else "spans")
        if is_point.any():
            self._has_point_events = True
            self._check_window_start(options.offset or 0, recording)
        return grid.get_starts_from_events(recording, events, event_labels, options.per_event, bool(self._event_table))

    def _find_epoch_starts(
        self, grid: WindowGrid, recording: Recording, labels: list[OptionalLabel], label_codes: Array | None
    ) -> LabeledStarts:
        options = self._options
        epoch_length = recording.epoch_length
        rate_hz = recording.rate_hz
        assert epoch_length and rate_hz and recording.timestamps is not None
        start = options.window_start
        first_index = max(grid.offset, 0)
        if start is None:
            start = recording.epoch_start
        else:
            first_index = find_window_in_epoch(
                recording.epoch_start, epoch_length, start, grid.window_length, rate_hz, recording.source_name
            )
        self._has_epochs = True
        self._check_window_start(start, recording)
        indices = np.arange(first_index, epoch_length - grid.window_length + 1, grid.stride)
        if options.per_event:
            indices = indices[:1]
        elif options.model_input and options.model_input.takes_event_windows:
            indices = indices[: options.model_input.windows_per_epoch or 1]
        if is_event_locked(recording.epoch_start, recording.timestamps[::epoch_length], epoch_length, rate_hz):
            self._windows_per_epoch = max(self._windows_per_epoch or 1, len(indices))
        return grid.get_starts_from_epochs(recording, labels, label_codes, indices)
