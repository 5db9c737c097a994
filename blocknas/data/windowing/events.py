"""What an annotation means, and which of a recording's lists of events gives its trials, in all formats."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.labels import LabelResolver
from blocknas.data.options import ImportOptions, is_disabled
from blocknas.data.source import Array
from blocknas.data.triggers import read_trigger_events
from blocknas.data.windowing.recording import Event, Recording

AnnotationKind = Literal["event", "comment", "pause", "bad", "status"]

# BrainVision's type for free text, as which MNE also exports all annotations.
_COMMENT_PREFIX = "Comment/"
_PAUSE_PATTERN = re.compile(r"((edge|bad)[ _])?boundary|new segment/.*", re.IGNORECASE)
# `bad` as a word of its own: BAD_blink, Bad Interval and BadSegment, but not badminton or BADGE.
_BAD_PATTERN = re.compile(r"(?i:bad)(?![^\W\d_])|[bB]ad[A-Z]|BAD[a-z]")
_STATUS_PATTERN = re.compile("(Time 0|SyncStatus|DC Correction)/")
_SKIP_REASONS: dict[AnnotationKind, str] = {
    "pause": "a pause, which no window crosses",
    "bad": "marks a bad span, which no window overlaps (--rename makes it a class)",
    "status": "a status message of the recorder",
}
# Events of two lists are the same event if their onsets are this close.
_SAME_EVENT_SECONDS = 0.02


class Annotations(NamedTuple):
    events: list[Event]
    comments: list[Event]
    bad_spans: list[Event]
    pauses: list[Event]


def classify_annotation(label: str) -> AnnotationKind:
    text = label.removeprefix(_COMMENT_PREFIX).strip()
    if _PAUSE_PATTERN.fullmatch(text):
        return "pause"
    if _BAD_PATTERN.match(text):
        return "bad"
    if _STATUS_PATTERN.match(text):
        return "status"
    return "comment" if label.startswith(_COMMENT_PREFIX) else "event"


def sort_annotations(
    annotations: Sequence[Event], rate_hz: float | None, options: ImportOptions, import_log: ImportLog
) -> Annotations:
    """Group `annotations` by kind. A marker that lasts one sample at `rate_hz` gets no duration."""
    labels = {annotation.label for annotation in annotations}
    lowercase_labels = {label.lower() for label in labels}
    kind_by_label: dict[str, AnnotationKind] = {}
    for label in labels:
        kind = classify_annotation(label)
        is_opposite_of_good = kind == "bad" and label.lower().replace("bad", "good", 1) in lowercase_labels
        is_renamed = kind != "comment" and label.removeprefix(_COMMENT_PREFIX) in options.rename
        kind_by_label[label] = "event" if is_opposite_of_good or is_renamed else kind
    min_duration = 1.5 / rate_hz if rate_hz else 0
    groups: dict[AnnotationKind, list[Event]] = defaultdict(list)
    text_by_label = {label: label.removeprefix(_COMMENT_PREFIX) for label in labels}
    for annotation in annotations:
        onset, duration, label = annotation
        kind = kind_by_label[label]
        is_marker = 0 < duration < min_duration and kind != "bad"
        if is_marker or text_by_label[label] != label:
            annotation = Event(onset, 0 if is_marker else duration, text_by_label[label])
        groups[kind].append(annotation)
    for kind, reason in _SKIP_REASONS.items():
        import_log.add_skipped_events((event.label for event in groups[kind]), reason)
    return Annotations(groups["event"], groups["comment"], groups["bad"], groups["pause"])


def _get_coincidence_mask(events: Sequence[Event], other_events: Sequence[Event]) -> Array:
    """Flag the `events` that have the onset of one of `other_events`."""
    onsets = np.array([event.onset for event in events])
    other_onsets = np.sort([event.onset for event in other_events])
    first_indices = np.searchsorted(other_onsets, onsets - _SAME_EVENT_SECONDS)
    return np.asarray(np.searchsorted(other_onsets, onsets + _SAME_EVENT_SECONDS) > first_indices)


def _rank_as_trials(events: Sequence[Event], recording_seconds: float) -> int:
    """Return 2 for events of several classes, 1 for one class that covers the recording, and 0 for stray events."""
    counts = Counter(event.label for event in events)
    covers_recording = sum(event.duration for event in events) > recording_seconds / 2
    repeated_count = sum(count > 1 for count in counts.values())
    if repeated_count > 1 or (covers_recording and len(counts) > 1):
        return 2
    return int(covers_recording)


def drop_listed_events(events: Sequence[Event], listed_events: Sequence[Event]) -> Sequence[Event]:
    """Return the `events` that `listed_events` does not repeat, so that each is counted once."""
    if not listed_events:
        return events

    def get_key(event: Event) -> tuple[float, float, str]:
        return round(event.onset, 3), round(event.duration, 3), event.label

    listed_keys = set(map(get_key, listed_events))
    return [event for event in events if get_key(event) not in listed_keys]


def log_unused_events(
    unused_events: Sequence[Event], used_events: Sequence[Event], reason: str, import_log: ImportLog
) -> None:
    """Count the `unused_events`, except those that `used_events` also lists."""
    if unused_events:
        is_used = _get_coincidence_mask(unused_events, used_events)
        labels = [event.label for event, used in zip(unused_events, is_used, strict=True) if not used]
        import_log.add_skipped_events(labels, reason)


def choose_events(
    sensors: Sequence[Recording],
    annotations: Annotations,
    options: ImportOptions,
    label_resolver: LabelResolver,
    import_log: ImportLog,
) -> list[Event]:
    """Return the markers, the comments or the triggers, whichever describe trials, and count the others.

    Lists are not merged, because they usually describe the same trials under different names.
    """
    triggers = []
    if sensors[0].label_codes is None and not is_disabled(options.trigger):
        triggers = read_trigger_events(sensors, options, import_log)
    if not triggers and not annotations.comments:
        return annotations.events
    recording_seconds = len(sensors[0]) / (sensors[0].rate_hz or 1)

    def drop_ignored(events: list[Event]) -> list[Event]:
        ignored_labels = set(filter(label_resolver.is_ignored, {event.label for event in events}))
        return [event for event in events if event.label not in ignored_labels]

    def rank(events: list[Event]) -> int:
        return _rank_as_trials(events, recording_seconds) if events else -1

    events = annotations.events
    if rank(drop_ignored(annotations.comments)) > rank(drop_ignored(events)):
        events = annotations.comments
        log_unused_events(annotations.events, events, "a stray marker among comments that name trials", import_log)
    else:
        import_log.add_skipped_events((event.label for event in annotations.comments), "a comment")

    kept_events = drop_ignored(events)
    kept_triggers = drop_ignored(triggers)
    names_triggers = _get_coincidence_mask(kept_events, triggers).sum() > max(1, len(kept_events) / 2)
    are_stray = rank(kept_events) <= 0 and len(kept_triggers) > len(kept_events)
    prefers_triggers = not names_triggers and (are_stray or rank(kept_triggers) > rank(kept_events))
    if triggers and (options.trigger or prefers_triggers or not events):
        reason = "the events are those of the trigger channel (see --trigger)"
        log_unused_events(events, triggers, reason, import_log)
        return triggers
    log_unused_events(triggers, events, "a trigger without an annotation (see --trigger)", import_log)
    return events


def shift_to_recording_start(
    events: Sequence[Event], events_start_time: float | None, recording_start_time: float | None
) -> list[Event]:
    """Convert onsets from another file's start to the recording's. Both start times are Unix times in seconds."""
    if events_start_time is None or recording_start_time is None:
        return list(events)
    shift = events_start_time - recording_start_time
    if abs(shift) >= 12 * 3600:  # one of the dates is anonymised
        return list(events)
    return [event._replace(onset=event.onset + shift) for event in events]
