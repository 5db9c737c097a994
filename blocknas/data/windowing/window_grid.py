"""Computing where windows start. No window crosses a gap, a change of label or a span that is marked bad."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.source import Array
from blocknas.data.windowing.recording import Event, Recording
from blocknas.errors import BlocknasError

OptionalLabel = str | None  # None if the label is ignored, and an empty string if it is missing


class LabeledStarts(NamedTuple):
    starts: Array  # each window's first sample
    labels: Array


def get_point_event_mask(recording: Recording, events: Sequence[Event]) -> Array:
    """Flag the events without a duration. Some formats give such a marker the duration of one sample."""
    return np.array([event.duration * (recording.rate_hz or 1) <= 1.001 for event in events], bool)


def _get_event_times(events: Sequence[Event]) -> tuple[Array, Array]:
    """Return the onsets and the durations, in seconds."""
    return np.array([event.onset for event in events], float), np.array([event.duration for event in events], float)


@dataclass(frozen=True)
class WindowGrid:
    """Positions windows in recordings, and logs what is skipped. All lengths are in samples."""

    window_length: int
    stride: int
    offset: int
    import_log: ImportLog
    requires_labels: bool

    def get_starts_from_sample_labels(
        self, recording: Recording, label_names: Sequence[OptionalLabel], label_codes: Array | None
    ) -> LabeledStarts:
        """Tile each span of equally labelled samples. If `label_codes` is None, all samples have the first label."""
        label_changes = np.empty(0, int)
        if label_codes is not None:
            if len(set(label_names)) < len(label_names):
                # --rename can give several codes the same name.
                label_codes = np.array([label_names.index(name) for name in label_names])[label_codes]
            if self.offset < 0:
                # The labels move with the windows, within each segment.
                segments = [label_codes[segment] for segment in recording.iter_segments()]
                label_codes = np.concatenate(
                    [codes.take(np.arange(len(codes)) - self.offset, mode="clip") for codes in segments]
                )
            label_changes = np.flatnonzero(label_codes[1:] != label_codes[:-1]) + 1
        span_starts = np.union1d([0, *recording.gap_indices], label_changes).astype(int)
        span_stops = np.append(span_starts[1:], len(recording))
        span_lengths = span_stops - span_starts
        span_codes = np.zeros_like(span_starts) if label_codes is None else label_codes[span_starts]
        labels = np.array(label_names, object)[span_codes]
        is_usable = self._get_usable_label_mask(labels.tolist(), span_lengths, "sample")

        offsets = np.minimum(max(self.offset, 0), span_lengths)
        self.import_log.add_skipped_count(offsets[is_usable].sum(), "sample", "within --offset of the start of a span")
        boundary_text = "changes of label"
        if len(recording.gap_indices):
            boundary_text = "gaps in time (see --max-gap) or changes of label"
        span_starts = span_starts + offsets
        return self._tile_spans(span_starts[is_usable], span_stops[is_usable], labels[is_usable], boundary_text)

    def get_starts_from_epochs(
        self, recording: Recording, label_names: Sequence[OptionalLabel], label_codes: Array | None, indices: Array
    ) -> LabeledStarts:
        """Start a window at each of `indices` in each epoch. If `label_codes` is None, all have the first label."""
        epoch_starts = np.arange(0, len(recording), recording.epoch_length)
        epoch_codes = np.zeros_like(epoch_starts) if label_codes is None else label_codes[epoch_starts]
        labels = np.array(label_names, object)[epoch_codes]
        is_usable = self._get_usable_label_mask(labels.tolist(), np.ones(len(labels), int), "epoch")
        if not len(indices):
            self.import_log.add_skipped_count(is_usable.sum(), "epoch", "shorter than a window")
        starts = np.add.outer(epoch_starts[is_usable], indices).ravel()
        return LabeledStarts(starts, np.repeat(labels[is_usable], len(indices)))

    def get_starts_from_events(
        self,
        recording: Recording,
        events: Sequence[Event],
        event_labels: Sequence[OptionalLabel],
        per_event: bool,
        is_user_table: bool,
    ) -> LabeledStarts:
        """Tile each event that has a duration. A point event, or any event with `per_event`, gives one window.

        A negative offset moves all events. `is_user_table` means that the events' clock may not be the recording's.
        """
        rate_hz = recording.rate_hz or 1
        onsets, durations = _get_event_times(events)
        starts = recording.get_sample_indices(onsets)
        stops = recording.get_sample_indices(onsets + durations)
        labels = np.array(event_labels, object)
        is_point = get_point_event_mask(recording, events) | per_event
        is_usable = self._get_usable_label_mask(event_labels, np.ones(len(events), int), "event")

        is_outside = is_usable & ((starts >= len(recording)) | (np.maximum(stops, starts + 1) <= 0))
        max_seconds = 50 * len(recording) / rate_hz
        is_mostly_outside = is_outside.sum() > is_usable.sum() / 2
        has_other_clock = is_mostly_outside and (is_user_table or onsets.max() > max_seconds)
        if has_other_clock or (is_usable & (durations > max_seconds)).any():
            raise BlocknasError(
                f"{recording.source_name} lasts {len(recording) / rate_hz:g} s, and its events reach "
                f"{(onsets + durations).max():g}, far outside it. --events and events.tsv take seconds from the "
                "recording's start."
            )
        self.import_log.add_skipped_count(is_outside.sum(), "event", "outside the recording")
        is_usable &= ~is_outside

        shift = min(self.offset, 0)
        span_starts = starts + self.offset
        # The first window may last to the end of the event itself.
        span_stops = np.clip(span_starts + self.window_length, stops + shift, stops)
        is_too_short = is_usable & ~is_point & (stops - span_starts < self.window_length)
        self.import_log.add_skipped_count(
            is_too_short.sum(), "event", "shorter than a window (--per-event takes one window at each)"
        )
        span_mask = is_usable & ~is_point & ~is_too_short
        point_mask = is_usable & is_point
        if recording.timestamps is not None:
            start_times = recording.get_sample_times(np.clip(starts, 0, len(recording) - 1))
            delays = start_times - recording.time_origin - onsets
            is_in_gap = point_mask & np.isin(starts, recording.gap_indices) & (delays > 1 / rate_hz)
            self.import_log.add_skipped_count(is_in_gap.sum(), "event", "in a gap of the recording")
            point_mask &= ~is_in_gap

        windows = self._tile_events(recording, span_starts[span_mask], span_stops[span_mask], labels[span_mask])
        is_labeled_span = ~is_point & np.array([label != "" for label in event_labels])
        windows = self._drop_label_conflicts(
            windows, starts[is_labeled_span] + shift, stops[is_labeled_span] + shift, labels[is_labeled_span]
        )
        window_starts = np.concatenate([windows.starts, starts[point_mask] + self.offset])
        window_labels = np.concatenate([windows.labels, labels[point_mask]])
        return self._deduplicate_windows(window_starts, window_labels)

    def drop_invalid_windows(self, recording: Recording, windows: LabeledStarts) -> LabeledStarts:
        is_outside = (windows.starts < 0) | (windows.starts + self.window_length > len(recording))
        windows = self._drop_windows(windows, is_outside, "beyond an end of the recording")
        gap_indices = np.asarray(recording.gap_indices, int)
        crosses_gap = self._get_overlap_mask(windows.starts, gap_indices, gap_indices)
        windows = self._drop_windows(windows, crosses_gap, "across a gap in time")
        if recording.bad_spans:
            onsets, durations = _get_event_times(recording.bad_spans)
            bad_starts = recording.get_sample_indices(onsets)
            bad_stops = recording.get_sample_indices(onsets + durations)
            is_bad = self._get_overlap_mask(windows.starts, bad_starts, bad_stops)
            windows = self._drop_windows(windows, is_bad, "in a span that is marked bad")
        if recording.sampling_info:
            expected_duration = (self.window_length - 1) * recording.sampling_info.mean_step
            end_times = recording.get_sample_times(windows.starts + self.window_length - 1)
            durations = end_times - recording.get_sample_times(windows.starts)
            max_error = 0.2 * expected_duration + recording.sampling_info.tolerance
            has_other_rate = np.abs(durations - expected_duration) > max_error
            reason = "the timestamps show another rate there (see --resample and --max-gap)"
            windows = self._drop_windows(windows, has_other_rate, reason)
        return windows

    def _get_usable_label_mask(self, labels: Sequence[OptionalLabel], item_counts: Array, item_type: str) -> Array:
        """Flag the labels that are neither ignored nor missing, and log the `item_counts` of the others."""
        is_ignored = np.array([label is None for label in labels], bool)
        is_missing = np.array([label == "" and self.requires_labels for label in labels], bool)
        self.import_log.add_skipped_count(item_counts[is_ignored].sum(), item_type, "the label is one of --ignore")
        self.import_log.add_skipped_count(item_counts[is_missing].sum(), item_type, "no label")
        return np.asarray(~is_ignored & ~is_missing)

    def _get_overlap_mask(self, window_starts: Array, span_starts: Array, span_stops: Array) -> Array:
        """Flag the windows that overlap any span."""
        started_counts = np.searchsorted(np.sort(span_starts), window_starts + self.window_length)
        ended_counts = np.searchsorted(np.sort(span_stops), window_starts, "right")
        return np.asarray(started_counts > ended_counts)

    def _tile_spans(self, span_starts: Array, span_stops: Array, labels: Array, boundary_text: str) -> LabeledStarts:
        """Start a window every `stride` samples within each span. `boundary_text` names what delimits the spans."""
        span_lengths = np.maximum(span_stops - span_starts, 0)
        window_counts = np.maximum((span_lengths - self.window_length) // self.stride + 1, 0)
        self.import_log.add_skipped_count(
            span_lengths[window_counts == 0].sum(), "sample", f"in spans shorter than a window, between {boundary_text}"
        )
        remainders = span_lengths - self.window_length - (window_counts - 1) * self.stride
        self.import_log.add_skipped_count(
            remainders[window_counts > 0].sum(), "sample", "too few for another window at the end of a span"
        )
        first_window_indices = np.cumsum(window_counts) - window_counts
        indices_in_span = np.arange(window_counts.sum()) - np.repeat(first_window_indices, window_counts)
        starts = np.repeat(span_starts, window_counts) + indices_in_span * self.stride
        return LabeledStarts(starts, np.repeat(labels, window_counts))

    def _tile_events(self, recording: Recording, starts: Array, stops: Array, labels: Array) -> LabeledStarts:
        """Split the events at the recording's gaps, and tile each part."""
        gap_indices = np.asarray(recording.gap_indices, int)
        spans = []
        for event_index, (start, stop) in enumerate(zip(starts, np.minimum(stops, len(recording)), strict=True)):
            inner_gaps = gap_indices[(gap_indices > start) & (gap_indices < stop)]
            for span_start, span_stop in itertools.pairwise([start, *inner_gaps, stop]):
                spans.append((span_start, span_stop, event_index))
        span_starts, span_stops, event_indices = np.array(spans, int).reshape(-1, 3).T
        tiled_count = len(np.unique(event_indices[span_stops - span_starts >= self.window_length]))
        reason = "a gap or the end of the recording leaves less than a window"
        self.import_log.add_skipped_count(len(starts) - tiled_count, "event", reason)
        boundary_text = "gaps in time (see --max-gap) or the ends of events"
        return self._tile_spans(span_starts, span_stops, labels[event_indices], boundary_text)

    def _drop_label_conflicts(
        self, windows: LabeledStarts, event_starts: Array, event_stops: Array, event_labels: Array
    ) -> LabeledStarts:
        has_conflict = np.zeros(len(windows.starts), bool)
        for label in set(windows.labels.tolist()):
            window_mask = windows.labels == label
            event_mask = event_labels != label
            has_conflict[window_mask] = self._get_overlap_mask(
                windows.starts[window_mask], event_starts[event_mask], event_stops[event_mask]
            )
        return self._drop_windows(windows, has_conflict, "an event with another label overlaps")

    def _deduplicate_windows(self, starts: Array, labels: Array) -> LabeledStarts:
        """Sort the windows. Of those with the same start, keep one if their labels agree, and otherwise none."""
        order = np.argsort(starts, kind="stable")
        windows = LabeledStarts(starts[order], labels[order])
        is_repeat = np.diff(windows.starts, prepend=windows.starts[:1] - 1) == 0
        has_new_label = windows.labels != np.roll(windows.labels, 1)
        has_conflict = np.isin(windows.starts, windows.starts[is_repeat & has_new_label])
        windows = self._drop_windows(windows, has_conflict, "simultaneous events have different labels")
        return self._drop_windows(windows, is_repeat[~has_conflict], "the event is listed twice")

    def _drop_windows(self, windows: LabeledStarts, drop_mask: Array, reason: str) -> LabeledStarts:
        self.import_log.add_skipped_count(drop_mask.sum(), "window", reason)
        return LabeledStarts(windows.starts[~drop_mask], windows.labels[~drop_mask])
