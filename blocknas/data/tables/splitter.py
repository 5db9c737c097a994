"""Splitting a table's rows into one recording per subject and sensor. One subject's rows are in memory at a time."""

import numpy as np

from blocknas.config.host_resources import check_available_memory
from blocknas.data.labels import get_missing_mask, normalize_text
from blocknas.data.source import Array, group_indices_by_value
from blocknas.data.tables.recording_builder import RecordingBuilder, TableLayout
from blocknas.data.tables.row_groups import RowGroups
from blocknas.data.tables.table import Table
from blocknas.data.windowing.recording import Recording
from blocknas.errors import BlocknasError


class _ColumnEncoder:
    """Numbers the distinct values of a column in the whole table. A missing column has the one value ""."""

    def __init__(self, table: Table, column: str | None, id_role: str | None = None) -> None:
        """With `id_role`, the values are ids of subjects or sensors: they are normalized, and none may be missing."""
        self._column = column
        values = table.find_distinct_values(column) if column else [""]
        names = [normalize_text(value) for value in values] if id_role else values
        code_by_name = {name: code for code, name in enumerate(dict.fromkeys(names))}
        self.names = list(code_by_name)
        self._code_by_value = {value: code_by_name[name] for value, name in zip(values, names, strict=True)}
        if column and id_role:
            self._check_no_missing_id(table, id_role)

    def _check_no_missing_id(self, table: Table, id_role: str) -> None:
        is_missing = np.array(get_missing_mask(self.names))
        if not is_missing.any():
            return
        for rows in table.iter_slices():
            row_indices = np.flatnonzero(is_missing[self.encode_rows(rows)])
            if len(row_indices):
                raise BlocknasError(
                    f"{table.path}, data row {rows.get_row_number(int(row_indices[0]))}: the {id_role} is missing in "
                    f"column {self._column!r}."
                )

    def encode_rows(self, rows: Table) -> Array:
        if self._column is None:
            return np.zeros(rows.data.num_rows, np.int32)
        values, codes = rows.factorize_column(self._column)
        return np.array([self._code_by_value[value] for value in values], np.int32)[codes]


class TableSplitter:
    def __init__(self, table: Table, layout: TableLayout) -> None:
        roles = layout.roles
        self._layout = layout
        self._labels = _ColumnEncoder(table, roles.label)
        self._sensors = _ColumnEncoder(table, roles.sensor, "sensor")
        if roles.sensor and not roles.time:
            raise BlocknasError(f"{table.path}: the sensors of column {roles.sensor!r} need a --time column.")
        subjects = _ColumnEncoder(table, roles.subject, "subject")
        self._row_groups = RowGroups(table, subjects.encode_rows)
        self._code_by_subject = {name: code for code, name in enumerate(subjects.names)}
        self.subject_ids = subjects.names  # in order of appearance
        self.path = table.path
        self.has_samples = False  # among the subjects that have been read

    def read_recordings(self, subject_id: str) -> list[Recording]:
        """Return one recording per sensor, or none if the table has no sample of the subject."""
        if subject_id not in self._code_by_subject:
            return []
        layout = self._layout
        rows = self._row_groups.select_group(self._code_by_subject[subject_id])
        byte_count = 8 * (len(layout.channel_columns) + 8) * rows.data.num_rows
        check_available_memory(f"A subject with {rows.data.num_rows:,} rows in {self.path}", byte_count)
        label_codes = self._labels.encode_rows(rows) if layout.roles.label else None
        builder = RecordingBuilder(rows, layout, self._labels.names, label_codes)
        row_indices = builder.select_sample_rows()
        if not len(row_indices):
            return []
        self.has_samples = True
        if not layout.roles.sensor:
            return [builder.build_recording(subject_id, layout.file_sensor, row_indices)]
        sensor_codes = self._sensors.encode_rows(rows)[row_indices]
        rows.release_memory()
        return [
            builder.build_recording(subject_id, self._sensors.names[int(code)], row_indices[indices])
            for code, indices in group_indices_by_value(sensor_codes).items()
        ]
