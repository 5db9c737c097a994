"""Statistics of a table's numeric columns, which tell signals from counters and from copies of the label."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from blocknas.data.source import Array
from blocknas.data.tables.table import Table

_SAMPLE_ROW_COUNT = 2**17


@dataclass
class ColumnStatistics:
    """A change is a row whose value differs from that of the previous row."""

    first_finite_value: float | None = None
    is_integer: bool = True
    finite_change_count: int = 0  # ignoring rows without a finite value
    change_count: int = 0  # with NaN counted as 0
    same_label_change_count: int = 0  # the changes at which the label does not change

    def add_values(self, values: Array, label_changes: Array | None) -> None:
        is_finite = np.isfinite(values)
        finite_values = values if is_finite.all() else values[is_finite]
        if self.first_finite_value is None and len(finite_values):
            self.first_finite_value = float(finite_values[0])
        self.is_integer = self.is_integer and bool((finite_values == np.rint(finite_values)).all())
        changes = finite_values[1:] != finite_values[:-1]
        self.finite_change_count += int(np.count_nonzero(changes))
        if label_changes is None:
            return
        if len(finite_values) < len(values):
            values = np.nan_to_num(values)
            changes = values[1:] != values[:-1]
        self.change_count += int(np.count_nonzero(changes))
        self.same_label_change_count += int(np.count_nonzero(changes & ~label_changes))


def compute_column_statistics(table: Table, names: list[str], label: str | None) -> dict[str, ColumnStatistics]:
    statistics = {name: ColumnStatistics() for name in names}
    for rows in table.iter_slices(overlap=1):
        label_changes = np.diff(rows.factorize_column(label)[1]) != 0 if label else None
        for name in names:
            statistics[name].add_values(rows.parse_numbers(name), label_changes)
    return statistics


def _sample_rows(table: Table, names: list[str]) -> Table:
    """Return the columns `names` of about `_SAMPLE_ROW_COUNT` rows. Evenly spaced rows could alias with a protocol."""
    rng = np.random.default_rng(0)
    parts = []
    row_numbers = []
    for rows in table.iter_slices():
        row_indices = np.flatnonzero(rng.random(rows.data.num_rows) < _SAMPLE_ROW_COUNT / table.data.num_rows)
        parts.append(rows.data.select(names).take(row_indices))
        row_numbers.append(rows.get_row_number(0) + row_indices)
    return table.create_subtable(pa.concat_tables(parts), np.concatenate(row_numbers))


def leaks_label(table: Table, name: str, label: str, statistics: ColumnStatistics) -> bool:
    """Detect a column that changes only when the label does, or that nearly always has one value per label."""
    if not 0 < statistics.change_count <= 0.3 * (table.data.num_rows - 1):
        return False
    if not statistics.same_label_change_count:
        return True
    sample = _sample_rows(table, [name, label])
    labels, label_codes = sample.factorize_column(label)
    if len(labels) > 1001:
        return False
    values = np.nan_to_num(sample.parse_numbers(name))
    modes = set()
    mode_row_count = 0
    for code in range(len(labels)):
        levels, counts = np.unique(values[label_codes == code], return_counts=True)
        modes.add(levels[counts.argmax()])
        mode_row_count += int(counts.max())
    return bool(len(modes) > 1 and mode_row_count > 0.9 * len(values))
