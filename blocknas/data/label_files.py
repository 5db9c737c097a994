"""Labels in a separate file: a table of events, or a table with one label per subject."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.labels import normalize_text
from blocknas.data.mne_io.edf import EDF_SUFFIXES, read_annotation_file
from blocknas.data.options import ImportOptions
from blocknas.data.source import Array
from blocknas.data.tables import Table, read_table
from blocknas.data.tables.columns import ROLE_PATTERNS
from blocknas.data.validation.subject_ids import normalize_id
from blocknas.data.windowing.recording import Event
from blocknas.errors import BlocknasError, format_list

# The columns of an event table that identify a recording.
_KEY_COLUMN_PATTERNS = {
    "subject": ROLE_PATTERNS["subject"],
    "session": "session",
    "file": "file([ _]?name)?|record(ing)?",
}
_RecordingKey = tuple[str, ...]  # a row's values in those columns


def _find_column(table: Table, pattern: str) -> str | None:
    return next((name for name in table.column_names if re.fullmatch(pattern, name, re.IGNORECASE)), None)


def _read_text_column(table: Table, column: str) -> list[str]:
    texts, codes = table.factorize_column(column)
    return [normalize_text(texts[code]) for code in codes]


def _read_time_column(table: Table, base_name: str) -> Array | None:
    """Read the column `base_name`, whose name may end in a unit as in `onset (ms)`, in seconds."""
    column = _find_column(table, rf"{base_name}([ _]*[(\[]?(s|sec|seconds|ms)[)\]]?)?")
    if column is None:
        return None
    units_per_second = 1000 if re.search(r"ms\W?$", column.lower()) else 1
    return table.parse_numbers(column) / units_per_second


def _group_by_normalized_id(subject_ids: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for subject_id in dict.fromkeys(subject_ids):
        groups[normalize_id(subject_id)].append(subject_id)
    return groups


def _matches_file(file_name: str, table_value: str) -> bool:
    """Whether one path is a suffix of the other, ignoring case. `table_value` may omit the file extension."""
    path = PurePosixPath(file_name.casefold())
    table_parts = PurePosixPath(table_value.casefold().replace("\\", "/")).parts
    shorter, longer = sorted((path.parts, table_parts), key=len)
    if not shorter:
        return False
    return longer[-len(shorter) :] == shorter or path.with_suffix("").parts[-len(table_parts) :] == table_parts


class SubjectLabelTable:
    """The table of --labels, with one row per subject, such as BIDS's participants.tsv."""

    def __init__(self, path: Path, options: ImportOptions) -> None:
        table = read_table(path.expanduser(), options.label, options.decimal)
        subject_column = _find_column(table, ROLE_PATTERNS["subject"]) or table.column_names[0]
        other_columns = [name for name in table.column_names if name != subject_column]
        label_column = _find_column(table, ROLE_PATTERNS["label"])
        if options.label:
            label_column = table.require_column(options.label)
        if label_column is None and len(other_columns) != 1:
            raise BlocknasError(f"Name the label column with --label. {path} has {format_list(other_columns, 20)}.")
        subject_ids = _read_text_column(table, subject_column)
        labels = _read_text_column(table, label_column or other_columns[0])
        self.path = path
        self._label_by_subject: dict[str, str] = {}
        for subject_id, label in zip(subject_ids, labels, strict=True):
            if not subject_id:
                continue
            first_label = self._label_by_subject.setdefault(subject_id, label)
            if label != first_label:
                raise BlocknasError(
                    f"{path} gives subject {subject_id} two labels. For labels that change over time, use --events."
                )
        self._id_groups = _group_by_normalized_id(self._label_by_subject)

    def get_label(self, subject_id: str) -> str:
        """Return the label of the row with this id, or else of the only row with the same normalized id."""
        similar_ids = self._id_groups.get(normalize_id(subject_id), [])
        if subject_id in similar_ids:
            return self._label_by_subject[subject_id]
        if len(similar_ids) == 1:
            return self._label_by_subject[similar_ids[0]]
        raise BlocknasError(
            f"{self.path} has no row for subject {subject_id!r}, only for {format_list(self._label_by_subject, 4)}. "
            "Add one, with an empty label to leave the subject out, or set the subject ids with --pattern."
        )


def _read_events(table: Table, path: Path, options: ImportOptions) -> list[Event]:
    """Return one event per row of `table`."""
    onsets = _read_time_column(table, "onset")
    durations = _read_time_column(table, "duration")
    ends = _read_time_column(table, "end")
    if onsets is not None and durations is None and ends is not None:
        durations = ends - onsets
    label_column = _find_column(table, "label") or _find_column(table, f"trial[_ ]type|{ROLE_PATTERNS['label']}")
    if options.label and not options.labels:
        label_column = table.require_column(options.label)
    if onsets is None or durations is None or not (label_column or options.model_input or options.labels):
        raise BlocknasError(
            f"--events {path} needs the columns onset, duration and label, and has "
            f"{format_list(table.column_names, 20)}. --label names another column of labels, and --labels takes a "
            "table with one label per subject."
        )
    is_invalid = ~np.isfinite(onsets) | (durations < 0) | np.isinf(durations)
    if is_invalid.any():
        raise BlocknasError(f"{path}, data row {is_invalid.argmax() + 1}: an event needs an onset, and a duration ≥ 0.")
    labels = _read_text_column(table, label_column) if label_column else [""] * len(onsets)
    return list(map(Event, onsets.tolist(), np.nan_to_num(durations).tolist(), labels))


class EventTable:
    """The table of --events: `onset`, `duration` and `label`. `subject`, `session` or `file` identify the recording.

    The annotations of an EDF+ file, such as a hypnogram, are a table for one recording.
    """

    def __init__(self, path: Path, options: ImportOptions) -> None:
        key_columns = {}
        self.start_time = None  # the Unix time from which the onsets count, if it is not the recording's start
        if path.suffix.lower() in EDF_SUFFIXES:
            events, self.start_time = read_annotation_file(path.expanduser())
        else:
            table = read_table(path.expanduser(), "onset", options.decimal)
            events = _read_events(table, path, options)
            for role, pattern in _KEY_COLUMN_PATTERNS.items():
                column = _find_column(table, pattern)
                if column:
                    key_columns[role] = _read_text_column(table, column)
        self.path = path
        self._key_roles = list(key_columns)
        self._uses_exact_ids = options.ids == "exact"
        self._id_groups = _group_by_normalized_id(key_columns.get("subject", []))
        self._events_by_key: dict[_RecordingKey, list[Event]] = defaultdict(list)
        for row, event in enumerate(events):
            key = tuple(values[row] for values in key_columns.values())
            self._events_by_key[key].append(event)
        # This index spares each recording a scan of all keys.
        self._key_index: dict[str, list[_RecordingKey]] = defaultdict(list)
        for key in self._events_by_key:
            fields = dict(zip(self._key_roles, key, strict=True))
            self._key_index[self._get_lookup_key(fields.get("subject", ""), fields.get("file", ""))].append(key)
        self._recording_by_key: dict[_RecordingKey, str] = {}

    def _get_lookup_key(self, subject_id: str, file_name: str) -> str:
        if "file" in self._key_roles:
            base_name = re.split(r"[/\\]", file_name.casefold())[-1]
            return base_name.partition(".")[0]
        return normalize_id(subject_id) if "subject" in self._key_roles else ""

    def _matches_recording(
        self, key: _RecordingKey, subject_ids: list[str], file_name: str, session: str | None
    ) -> bool:
        fields = dict(zip(self._key_roles, key, strict=True))
        if "file" in fields and not _matches_file(file_name, fields["file"]):
            return False
        if session and normalize_id(fields.get("session", session)) != normalize_id(session):
            return False
        return "subject" not in fields or fields["subject"] in subject_ids

    def get_events(self, subject_id: str, file_name: str, session: str | None) -> list[Event]:
        """Return one recording's events. Raises if the same rows have already matched another recording."""
        subject_ids = self._id_groups.get(normalize_id(subject_id), [])
        if self._uses_exact_ids and subject_id in subject_ids:
            subject_ids = [subject_id]
        candidate_keys = self._key_index[self._get_lookup_key(subject_id, file_name)]
        keys = [key for key in candidate_keys if self._matches_recording(key, subject_ids, file_name, session)]
        recording_name = f"{file_name} (subject {subject_id})"
        events = []
        for key in keys:
            first_recording_name = self._recording_by_key.setdefault(key, recording_name)
            if first_recording_name != recording_name:
                missing_column = "`file`" if self._key_roles else "`subject` or `file`"
                raise BlocknasError(
                    f"--events {self.path}: the same rows would label {first_recording_name} and {recording_name}. "
                    f"Add a column {missing_column} that identifies the recording."
                )
            events.extend(self._events_by_key[key])
        if len(keys) > 1 and "session" in self._key_roles and not session and "file" not in self._key_roles:
            raise BlocknasError(
                f"--events {self.path} has several sessions for {file_name}. Put {{session}} in --pattern."
            )
        return events

    def log_unused_events(self, import_log: ImportLog) -> None:
        unused_keys = [key for key in self._events_by_key if key not in self._recording_by_key]
        event_count = sum(len(self._events_by_key[key]) for key in unused_keys)
        recording_names = format_list(map(" ".join, unused_keys), 4)
        import_log.add_skipped_count(event_count, "event", f"there is no recording for {recording_names}")
