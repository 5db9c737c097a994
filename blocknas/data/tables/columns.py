"""Inferring the role of each column of a recording. Counters, times and protocol metadata are not channels."""

import re
from dataclasses import dataclass

import numpy as np

from blocknas.data.channels import SENSOR_NAME_PATTERN
from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions, is_disabled
from blocknas.data.source import Array, find_name_index
from blocknas.data.tables.column_statistics import ColumnStatistics, compute_column_statistics, leaks_label
from blocknas.data.tables.table import Table
from blocknas.errors import BlocknasError, format_list

_ID_SUFFIX_REGEX = r"([ _.-]?(id|no|nr|num|number|name|code|index|idx))?"
ROLE_PATTERNS = {
    "label": r"labels?|class",
    "subject": rf"(subject|participant|subj|sub|user|person|patient|proband|volunteer){_ID_SUFFIX_REGEX}|pid",
    "time": r"(t|time|time ?_?stamps?|seconds|date_?time)([ _]*[(\[]?(s|sec|seconds|ms|us|µs|μs|ns|min)[)\]]?)?",
    "sensor": r"(sensor|channel|signal|modality|axis|variable)([ _]?(id|name|type))?",
}
KNOWN_COLUMN_PATTERN = "|".join(ROLE_PATTERNS[role] for role in ("label", "subject", "time"))
_TIME_LIKE_REGEX = (
    r".*(time|stamp|elapsed|clock|epoch[ _]?[mun]?s|unix|utc|zeit|tiempo).*|date|ts|ms|millis\w*|secs?|ticks?"
)
_DATE_PART_REGEX = r"year|month|hours?|minutes?|seconds?|(milli|micro)seconds?"
_SEGMENT_REGEX = (
    rf"(trial|session|visit|day|run|block|epoch|segment|recording|rep|(re)?repetition|series){_ID_SUFFIX_REGEX}"
)
_METADATA_REGEX = (
    rf"{_SEGMENT_REGEX}|(sample|row|frame|packet|line|seq|sequence|event|marker|trigger|stim|(re)?stimulus|activity"
    rf"|gesture|condition|task|target|group|stage|exercise|label|class){_ID_SUFFIX_REGEX}"
    r"|id|index|idx|counter|#|age|sex|gender"
)
_MAX_SENSOR_COUNT = 256
_SAMPLE_ROW_COUNT = 5000
_MIN_UNIX_TIME = 9e8  # July 1998


@dataclass(frozen=True)
class ColumnRoles:
    label: str | None
    subject: str | None
    time: str | None
    sensor: str | None  # names each row's sensor if several sensors share the value columns
    segment_columns: list[str]  # no window crosses a change of value in these


def infer_column_roles(
    table: Table, options: ImportOptions, has_external_labels: bool, import_log: ImportLog
) -> ColumnRoles:
    """`has_external_labels` means that the labels come from --events, --labels or --pattern."""
    candidates = [
        name for name in table.column_names if find_name_index(name, options.requested_channels or []) is None
    ]
    label = _find_role_column(table, "label", None if has_external_labels else options.label, candidates, options)
    subject = _find_role_column(table, "subject", options.subject, candidates, options)
    time = _find_role_column(table, "time", options.time, candidates, options)
    candidates = [
        name for name in candidates if name not in (label, subject, time) and not _is_excluded(table, name, options)
    ]
    # A column with a repeated name may be inspected. Reading it in a role raises an error.
    table = table.unlock_repeated_columns()

    # If no channels are requested, the only remaining column must be the signal.
    if not time and not is_disabled(options.time) and (len(candidates) > 1 or options.requested_channels):
        time = _infer_time_column(table, candidates)
        if time:
            candidates.remove(time)
            import_log.add_message(f"The time is taken from {time!r}; --time names another column, or none.")
    if not (subject or options.subject or options.model_input or "{subject}" in (options.pattern or "")):
        _check_no_subject_column(table, candidates)
    if is_disabled(options.sensor):
        sensor = None
    elif options.sensor:
        sensor = table.require_column(options.sensor)
    else:
        sensor = _infer_sensor_column(table, candidates, time)
    segment_columns = [
        name for name in candidates if _matches_name(_SEGMENT_REGEX, name) and _compute_change_rate(table, name) < 0.5
    ]
    return ColumnRoles(label, subject, time, sensor, segment_columns)


def find_channel_columns(table: Table, roles: ColumnRoles, options: ImportOptions, import_log: ImportLog) -> list[str]:
    """Return the numeric columns that have no other role, and log why each other column is skipped."""
    names = [name for name in table.column_names if name not in (roles.label, roles.subject, roles.time, roles.sensor)]
    header_reasons = {name: _get_header_skip_reason(table, name, options) for name in names}
    numeric_names = [name for name in names if not header_reasons[name]]
    readable_table = table.unlock_repeated_columns()
    statistics = compute_column_statistics(readable_table, numeric_names, roles.label)
    channels = []
    for name in names:
        reason = header_reasons[name] or _get_value_skip_reason(
            readable_table, name, table.get_header_name(name), roles.label, statistics[name]
        )
        if reason:
            import_log.add_skipped_item("column", name, reason)
        else:
            channels.append(name)
    if not channels:
        messages = " ".join(import_log.format_messages())
        raise BlocknasError(f"{table.path} has no signal column. {messages} Select columns with --channels.")
    return channels


def has_subject_column(column_names: list[str], options: ImportOptions) -> bool:
    if is_disabled(options.subject):
        return False
    if options.subject and (not options.model_input or find_name_index(options.subject, column_names) is not None):
        return True
    return any(_matches_name(ROLE_PATTERNS["subject"], name.strip()) for name in column_names)


def _matches_name(regex: str, name: str) -> bool:
    return bool(re.fullmatch(regex, name, re.IGNORECASE))


def _is_excluded(table: Table, name: str, options: ImportOptions) -> bool:
    return find_name_index(table.get_header_name(name), options.exclude) is not None


def _find_role_column(
    table: Table, role: str, requested_name: str | None, candidates: list[str], options: ImportOptions
) -> str | None:
    if is_disabled(requested_name):
        return None
    # New data for a model need not use the column names of the training data.
    if requested_name and (not options.model_input or table.find_column(requested_name)):
        return table.require_column(requested_name)
    matching_names = [name for name in candidates if _matches_name(ROLE_PATTERNS[role], name)]
    if len(matching_names) > 1:
        raise BlocknasError(f"{table.path} has the columns {format_list(matching_names)}. Choose one with --{role}.")
    return matching_names[0] if matching_names else None


def _check_no_subject_column(table: Table, candidates: list[str]) -> None:
    for name in candidates:
        if _matches_name("id|name|who", name) and 1 < len(table.data[name].unique()) < table.data.num_rows / 4:
            raise BlocknasError(
                f"{table.path}: column {name!r} may hold subject ids. Give --subject {name} or --subject none."
            )


def _increases_uniformly(values: Array) -> bool:
    steps = np.diff(values[:_SAMPLE_ROW_COUNT])
    if len(steps) < 3:
        return False
    median_step = np.median(steps)
    is_near_median = np.abs(steps - median_step) <= 0.35 * median_step
    return bool(median_step > 0 and is_near_median.mean() > 0.9 and (steps >= 0).mean() > 0.9)


def _is_counter(values: Array) -> bool:
    """Detect a row counter, which may wrap around, or a trial or packet counter, which steps at a fixed interval."""
    values = values[:_SAMPLE_ROW_COUNT]
    steps = np.diff(values)
    if len(steps) < 3 or (values != np.rint(values)).any():
        return False
    if max((steps == 1).mean(), (steps == -1).mean()) > 0.8:
        return True
    step_indices = np.flatnonzero(steps)
    return bool(len(step_indices) > 2 and (steps[step_indices] == 1).all() and np.ptp(np.diff(step_indices)) == 0)


def _infer_time_column(table: Table, candidates: list[str]) -> str | None:
    time_like_first = sorted(candidates, key=lambda name: not _matches_name(_TIME_LIKE_REGEX, name))
    return next((name for name in time_like_first if _is_time_column(table, name)), None)


def _is_time_column(table: Table, name: str) -> bool:
    date_parts = [column for column in table.column_names if _matches_name(_DATE_PART_REGEX, column)]
    if name in date_parts and len(date_parts) > 1:
        return False
    if not table.is_numeric_column(name):
        cells = table.data[name][:_SAMPLE_ROW_COUNT]
        return bool(re.search(r"\d:\d\d", str(cells[0].as_py()))) and len(cells.unique()) > 1
    values = table.head().parse_numbers(name)
    if _matches_name(_TIME_LIKE_REGEX, name) and len(values) > 1:
        return bool((np.diff(values) >= 0).mean() > 0.9 and len(np.unique(values)) > len(values) / 100 + 1)
    if not _increases_uniformly(values):
        # A signal does not increase strictly for this long.
        return bool(len(values) >= 30 and (np.diff(values) > 0).all())
    if _is_counter(values):
        return False
    return name == table.column_names[0] or not 0 < abs(values[0]) < _MIN_UNIX_TIME


def _compute_change_rate(table: Table, name: str) -> float:
    """Return the fraction of the first rows whose value differs from the previous row's."""
    _, codes = table.head(1000).factorize_column(name)
    return float((np.diff(codes) != 0).sum() / len(codes))


def _infer_sensor_column(table: Table, candidates: list[str], time_column: str | None) -> str | None:
    for name in candidates:
        if _is_sensor_column(table, name):
            return name
    has_repeated_timestamps = time_column is not None and _compute_change_rate(table, time_column) < 0.7
    for name in candidates:
        if _may_interleave_sensors(table, name, has_repeated_timestamps, len(candidates)):
            raise BlocknasError(
                f"{table.path}: the rows alternate between the values of column {name!r}, as if several sensors "
                f"shared the value columns. Give --sensor {name} to make channels of each, or --sensor none."
            )
    return None


def _is_sensor_column(table: Table, name: str) -> bool:
    has_sensor_header = _matches_name(ROLE_PATTERNS["sensor"], name)
    # A numeric column that is just called `signal` or `channel` holds samples.
    if table.is_numeric_column(name) and not (has_sensor_header and re.search("id|type", name, re.IGNORECASE)):
        return False
    values = table.find_distinct_values(name, limit=_MAX_SENSOR_COUNT)
    if not 1 < len(values) <= _MAX_SENSOR_COUNT:
        return False
    return has_sensor_header or all(map(SENSOR_NAME_PATTERN.fullmatch, values))


def _may_interleave_sensors(table: Table, name: str, has_repeated_timestamps: bool, candidate_count: int) -> bool:
    first_values, _ = table.head(1000).factorize_column(name)
    value_count = sum(map(bool, first_values))
    is_numeric = table.is_numeric_column(name)
    if is_numeric and not has_repeated_timestamps and (value_count > 3 or candidate_count == 1):
        return False
    if not 1 < value_count <= min(16, table.data.num_rows / 4) or _compute_change_rate(table, name) <= 0.15:
        return False
    values, codes = table.head().factorize_column(name)
    is_cyclic = (codes[value_count:] == codes[:-value_count]).all()
    return bool(is_cyclic or (not is_numeric and "" not in values))


def _get_header_skip_reason(table: Table, name: str, options: ImportOptions) -> str | None:
    """Return why the column's name or type rules it out as a channel, or None."""
    if _is_excluded(table, name, options):
        return "not chosen"
    if name in table.unnamed_columns:
        return "no name in the header"
    if not table.is_numeric_column(name):
        return "no numbers"
    if _matches_name(f"{KNOWN_COLUMN_PATTERN}|{_TIME_LIKE_REGEX}|{_DATE_PART_REGEX}", table.get_header_name(name)):
        return "named like a time, a label or a subject (--channels includes it)"
    return None


def _get_value_skip_reason(
    table: Table, name: str, header_name: str, label: str | None, statistics: ColumnStatistics
) -> str | None:
    """Return why the column's values rule it out as a channel, or None."""
    if statistics.first_finite_value is None:
        return "no numbers"
    first_values = table.slice_rows(0, _SAMPLE_ROW_COUNT).parse_numbers(name)
    starts_like_time = statistics.first_finite_value == 0 or statistics.first_finite_value > _MIN_UNIX_TIME
    if _is_counter(first_values) or (
        _increases_uniformly(first_values) and (statistics.is_integer or starts_like_time)
    ):
        return "counts rows, trials or time (--channels includes it)"
    if _matches_name(_METADATA_REGEX, header_name) and statistics.finite_change_count < 0.3 * table.data.num_rows:
        return "describes the protocol (--channels includes it)"
    if label and leaks_label(table, name, label, statistics):
        return "changes with the label, and would leak it"
    return None
