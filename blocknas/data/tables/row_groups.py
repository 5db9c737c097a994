"""Grouping the rows of a table in bounded memory and linear time, in whatever order the groups occur."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from blocknas.data.source import Array
from blocknas.data.tables.buffering import buffer_tables
from blocknas.data.tables.table import Table

# No column of a `Table` has an empty name.
_ROW_NUMBER_FIELD = pa.field("", pa.int64())


class RowGroups:
    """The rows of `table`, grouped by the integer that `encode_rows` returns for each row of a slice."""

    def __init__(self, table: Table, encode_rows: Callable[[Table], Array]) -> None:
        self._table = table
        self._encode_rows = encode_rows
        # Holds the rows of `table`, with each group's rows adjacent within every slice.
        self._grouped_table = table
        self._ranges_by_code: dict[int, list[range]] = defaultdict(list)
        if not self._index_adjacent_rows():
            self._ranges_by_code.clear()
            data, memory_map = buffer_tables(self._sort_slices(), table.data.schema.append(_ROW_NUMBER_FIELD))
            self._grouped_table = replace(table, data=data, memory_map=memory_map)

    def select_group(self, code: int) -> Table:
        """Return the group's rows in the order of the file. Call its `release_memory` after reading it."""
        ranges = self._ranges_by_code[code]
        data = pa.concat_tables([self._grouped_table.data[rows.start : rows.stop] for rows in ranges])
        if self._grouped_table is self._table:
            row_numbers = np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges]) + 1
        else:
            row_numbers = np.from_dlpack(data[_ROW_NUMBER_FIELD.name].combine_chunks())
            data = data.drop_columns(_ROW_NUMBER_FIELD.name)
        return replace(self._table.create_subtable(data, row_numbers), memory_map=self._grouped_table.memory_map)

    def _add_ranges(self, rows: Table, codes: Array) -> bool:
        """Record the range of each code in the slice `rows`. Return False if equal codes are not adjacent."""
        starts = np.flatnonzero(np.diff(codes, prepend=-1))
        if len(np.unique(codes[starts])) < len(starts):
            return False
        offset = rows.get_row_number(0) - 1
        for start, stop in itertools.pairwise([*starts.tolist(), len(codes)]):
            self._ranges_by_code[int(codes[start])].append(range(offset + start, offset + stop))
        return True

    def _index_adjacent_rows(self) -> bool:
        return all(self._add_ranges(rows, self._encode_rows(rows)) for rows in self._table.iter_slices())

    def _sort_slices(self) -> Iterator[pa.Table]:
        for rows in self._table.iter_slices():
            codes = self._encode_rows(rows)
            order = np.argsort(codes, kind="stable")
            self._add_ranges(rows, codes[order])
            yield rows.data.take(order).append_column(_ROW_NUMBER_FIELD, pa.array(rows.get_row_number(0) + order))
