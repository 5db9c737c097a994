"""A BIDS recording's events.tsv and channels.tsv.

MNE-BIDS's reader is not used for them: it discards the recording's own pauses and bad spans, and it names a class
after the trigger values that it happens to have in one file.
"""

import csv
import math
from collections import defaultdict
from pathlib import Path

from blocknas.data.import_log import ImportLog
from blocknas.data.labels import decode_text, normalize_text
from blocknas.data.mne_io.bids_paths import find_sidecar, parse_entities
from blocknas.data.mne_io.conversion import ChannelMetadata
from blocknas.data.options import ImportOptions
from blocknas.data.readers import wrap_read_errors
from blocknas.data.source import find_name_index
from blocknas.data.windowing.events import classify_annotation
from blocknas.data.windowing.recording import Event
from blocknas.errors import BlocknasError, format_list

# In the order of preference. `stim_type` is the name in early versions of the standard.
_LABEL_COLUMNS = ("trial_type", "stim_type", "value")
_MISSING_VALUES = ("n/a", "nan")


def _read_sidecar(file: Path, suffix: str) -> tuple[Path | None, dict[str, list[str]]]:
    """Return the table's path and its columns, in which a missing value is an empty string."""
    path = find_sidecar(file, suffix)
    if path is None:
        return None, {}
    lines = decode_text(path.read_bytes()).splitlines()
    with wrap_read_errors(path, "a table"):
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter="\t") if "".join(row).strip()]
    names = rows[0] if rows else []
    for row_number, row in enumerate(rows[1:], 1):
        if len(row) < len(names) and any(names[len(row) :]):
            raise BlocknasError(f"{path} is truncated or ragged: data row {row_number} has only {len(row)} fields.")
    return path, {
        name: ["" if row[index].lower() in _MISSING_VALUES else row[index] for row in rows[1:]]
        for index, name in enumerate(names)
        if name
    }


def read_channel_metadata(file: Path) -> ChannelMetadata:
    _, columns = _read_sidecar(file, "channels")
    names = columns.get("name", [])

    def get_values(column: str) -> dict[str, str]:
        return dict(zip(names, columns.get(column, []), strict=False))

    return ChannelMetadata(
        units=get_values("units"),
        triggers={name for name, channel_type in get_values("type").items() if channel_type.upper() == "TRIG"},
        bads={name for name, status in get_values("status").items() if status.lower() == "bad"},
    )


class BidsEventReader:
    """Reads the events of one import. All recordings of a task take their labels from the same column."""

    def __init__(self, options: ImportOptions, import_log: ImportLog) -> None:
        self._options = options
        self._import_log = import_log
        self._column_by_task: dict[str | None, str] = {}
        self._values_by_type: dict[str, set[str]] = defaultdict(set)

    def read_events(self, file: Path) -> list[Event]:
        options = self._options
        path, columns = _read_sidecar(file, "events")
        requested_column = None if options.labels or options.events else options.label
        if requested_column and path is None and not options.model_input:
            raise BlocknasError(f"--label names a column of events.tsv, and {file} has none. See --pattern.")
        if path is None or not any(columns.values()):
            return []
        types = self._get_types(file, columns)
        labels = self._get_requested_labels(path, columns, requested_column) or types
        with wrap_read_errors(path, "a table with numbers in `onset` and `duration`"):
            onsets = [float(text.replace(",", ".") or "nan") for text in columns["onset"]]
            durations = [float(text.replace(",", ".") or 0) for text in columns.get("duration", [""] * len(onsets))]
        reserved_types = {name for name in set(types) if classify_annotation(name) in ("bad", "pause")}
        events = []
        for onset, duration, type_name, label in zip(onsets, durations, types, labels, strict=True):
            if math.isfinite(onset):
                events.append(Event(onset, max(duration, 0), type_name if type_name in reserved_types else label))
        self._import_log.add_skipped_count(len(onsets) - len(events), "event", "no onset")
        if not (requested_column or options.labels or options.events or options.model_input):
            self._log_finer_labels(types, columns)
        return events

    def _get_types(self, file: Path, columns: dict[str, list[str]]) -> list[str]:
        task = parse_entities(file).get("task")
        filled_columns = [name for name in _LABEL_COLUMNS if any(columns.get(name, []))]
        if filled_columns:
            self._column_by_task.setdefault(task, filled_columns[0])
        row_count = len(next(iter(columns.values())))
        return columns.get(self._column_by_task.get(task, ""), [""] * row_count)

    def _get_requested_labels(self, path: Path, columns: dict[str, list[str]], name: str | None) -> list[str] | None:
        if name is None:
            return None
        index = find_name_index(name, list(columns))
        if index is not None:
            return list(columns.values())[index]
        if not self._options.model_input:
            raise BlocknasError(f"--label {name}: {path} has only the columns {format_list(columns, 20)}.")
        return [""] * len(next(iter(columns.values())))

    def _log_finer_labels(self, types: list[str], columns: dict[str, list[str]]) -> None:
        for type_name, value in set(zip(types, columns.get("value", []), strict=False)):
            if type_name and value:
                self._values_by_type[type_name].add(normalize_text(value))
        if any(len(values) > 1 for values in self._values_by_type.values()):
            self._import_log.add_message(
                "The classes are the trial types of events.tsv, some of which have several values. --label value "
                "tells those apart."
            )
