"""Reading the recordings in tables: assigning the columns' roles, and joining the files of several sensors."""

from collections.abc import Iterator, Mapping

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.data.source import find_name_index
from blocknas.data.tables.columns import ColumnRoles, find_channel_columns, infer_column_roles
from blocknas.data.tables.dates import DateOrder, infer_date_order
from blocknas.data.tables.recording_builder import TableLayout, make_channel_name
from blocknas.data.tables.splitter import TableSplitter
from blocknas.data.tables.table import Table
from blocknas.data.windowing.recording import Recording
from blocknas.data.windowing.recording_files import RecordingFiles
from blocknas.errors import BlocknasError, format_list


def _iter_subject_recordings(splitters: list[TableSplitter], is_one_subject: bool) -> Iterator[list[Recording]]:
    """Yield each subject's recordings from all of `splitters`."""
    if is_one_subject:
        id_lists = [[splitter.subject_ids[0] for splitter in splitters]]
    else:
        subject_ids = dict.fromkeys(subject_id for splitter in splitters for subject_id in splitter.subject_ids)
        id_lists = [[subject_id for _ in splitters] for subject_id in subject_ids]
    # Subjects with one row come last: they have no rate, and the first recording sets the expected rate.
    single_row_subjects = []
    for ids in id_lists:
        recordings = []
        for splitter, subject_id in zip(splitters, ids, strict=True):
            recordings.extend(splitter.read_recordings(subject_id))
        if is_one_subject:
            _check_has_samples(splitters)
        if sum(map(len, recordings)) > 1:
            yield recordings
        elif recordings:
            single_row_subjects.append(recordings)
    _check_has_samples(splitters)
    yield from single_row_subjects


def _check_has_samples(splitters: list[TableSplitter]) -> None:
    for splitter in splitters:
        if not splitter.has_samples:
            raise BlocknasError(f"{splitter.path} has no row with a signal.")


class TableReader:
    """Reads the tables of one import. The first file of each sensor determines that sensor's channels."""

    def __init__(self, options: ImportOptions, import_log: ImportLog) -> None:
        self._options = options
        self._import_log = import_log
        self._columns_by_sensor: dict[str, list[str]] = {}
        self._classified_columns: set[str] = set()  # casefolded; these are channels or already logged as skipped

    def read_recordings(self, file_group: RecordingFiles, tables: Mapping[str, Table]) -> Iterator[list[Recording]]:
        """Yield the recordings of each subject. `tables` has the table of each sensor in `file_group`."""
        options = self._options
        has_external_labels = bool(options.events or options.labels or "label" in file_group.pattern_fields)
        selections = []
        for sensor, table in tables.items():
            roles = infer_column_roles(table, options, has_external_labels, self._import_log)
            _check_roles(table, roles, file_group.subject, sensor)
            selections.append((table, roles, self._select_channel_columns(table, roles, sensor), sensor))
        has_label_column = any(roles.label for _, roles, _, _ in selections)
        if not (has_label_column or has_external_labels or options.model_input):
            raise BlocknasError(
                f"Name the label column with --label. {table.path} has {format_list(table.column_names, 20)}. "
                "For labels outside the table, use --events, --labels or {label} in --pattern."
            )
        date_order = self._resolve_date_order([(table, roles.time) for table, roles, _, _ in selections if roles.time])
        splitters = [
            TableSplitter(table, TableLayout(roles, columns, sensor, date_order, options, self._import_log))
            for table, roles, columns, sensor in selections
        ]
        return _iter_subject_recordings(splitters, is_one_subject=file_group.subject is not None)

    def _resolve_date_order(self, time_columns: list[tuple[Table, str]]) -> DateOrder | None:
        choice = infer_date_order(time_columns)
        if choice is None:
            return None
        if choice.ambiguous_dates:
            table, _ = time_columns[0]
            first_date, second_date = choice.ambiguous_dates
            if self._options.events:
                raise BlocknasError(
                    f"{table.path}: the time from {first_date} to {second_date} depends on the order of day and "
                    "month, so --events cannot be located. Write the dates as YYYY-MM-DD."
                )
            self._import_log.add_message(f"Ambiguous dates are read as {choice.order}; YYYY-MM-DD is unambiguous.")
        return choice.order

    def _infer_channel_columns(self, table: Table, roles: ColumnRoles, sensor: str) -> list[str]:
        options = self._options
        requested_channels = options.requested_channels or []
        if requested_channels and not sensor and not roles.sensor:
            self._classified_columns = {name.casefold() for name in requested_channels}
            return requested_channels
        self._classified_columns.update(name.casefold() for name in table.column_names)
        # Columns that a model does not use are not reported.
        import_log = ImportLog() if options.model_input else self._import_log
        columns = find_channel_columns(table, roles, options, import_log)
        for name in table.column_names:
            channel = make_channel_name(sensor, name, is_only_channel=False)
            if name not in columns and find_name_index(channel, requested_channels) is not None:
                columns.append(name)
        return columns

    def _select_channel_columns(self, table: Table, roles: ColumnRoles, sensor: str) -> list[str]:
        """Return the sensor's channel columns as this table spells them."""
        options = self._options
        if sensor not in self._columns_by_sensor:
            self._columns_by_sensor[sensor] = self._infer_channel_columns(table, roles, sensor)
        expected_columns = self._columns_by_sensor[sensor]

        if not options.model_input:
            reason = "not chosen" if options.requested_channels else "the first file lacks it"
            for name in table.column_names:
                has_role = name in (roles.label, roles.subject, roles.time, roles.sensor)
                if not has_role and name.casefold() not in self._classified_columns:
                    self._import_log.add_skipped_item("column", name, reason)
        missing_columns = [name for name in expected_columns if table.find_column(name) is None]
        if missing_columns:
            hint = "" if options.model_input else " Select columns with --channels, or put {sensor} in --pattern."
            raise BlocknasError(
                f"{table.path} has no column {format_list(map(repr, missing_columns))}, only "
                f"{format_list(table.column_names, 20)}.{hint}"
            )
        columns = [table.require_column(name) for name in expected_columns]
        if roles.label in columns:
            raise BlocknasError(f"The label column {roles.label!r} cannot also be a channel.")
        return columns


def _check_roles(table: Table, roles: ColumnRoles, path_subject: str | None, path_sensor: str) -> None:
    """Check the columns against the subject and the sensor that the file's path names, if any."""
    if path_subject is None and roles.subject is None:
        raise BlocknasError(f"{table.path} has no subject column, unlike the first file. Name it with --subject.")
    if path_subject is not None and roles.subject and len(table.data[roles.subject].unique()) > 1:
        raise BlocknasError(
            f"{table.path} has several subjects in {roles.subject!r}. Give --subject {roles.subject} or none."
        )
    if path_sensor and roles.time is None:
        raise BlocknasError(
            f"{table.path} has no timestamps to align it with the other sensors. Name their column with --time."
        )
