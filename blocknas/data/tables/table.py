"""A table's columns as strings or as numbers, with support for decimal commas and thousands separators."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blocknas.data.source import Array, find_name_index
from blocknas.data.tables.number_format import (
    DECIMAL_COMMA_REGEX,
    GROUPED_NUMBER_REGEX,
    NUMBER_REGEX,
    SeparatorUsage,
    has_match,
    normalize_digits,
    normalize_separators,
    replace_na_values,
)
from blocknas.errors import BlocknasError, format_list

MAX_SLICE_CELL_COUNT = 2**21
_SAMPLE_ROW_COUNT = 200


@dataclass(frozen=True)
class Table:
    """A table may be larger than memory, so code that reads all rows of a recording table uses `iter_slices`."""

    path: Path
    data: pa.Table
    decimal: str | None = None
    unnamed_columns: tuple[str, ...] = ()  # the generated names of columns that have none in the file
    units: Mapping[str, str] = field(default_factory=dict)
    skipped_lines: Sequence[int] = ()  # 1-based line numbers of titles, units and comments
    # Maps each column that shares its name in the header with a different column to that name. They cannot be read.
    repeated_columns: Mapping[str, str] = field(default_factory=dict)
    memory_map: mmap.mmap | None = None  # backs `data`, unless it is in memory
    # Set if `data` has only some of the file's rows: the table of all rows, and each row's 1-based number in it.
    parent: "Table | None" = None
    row_numbers: Array | range | None = None

    @property
    def column_names(self) -> list[str]:
        return list(self.data.column_names)

    def head(self, row_count: int = 5000) -> "Table":
        """Return the first rows as an independent table."""
        return replace(self, data=self.data[:row_count])

    def create_subtable(self, data: pa.Table, row_numbers: Array | range) -> "Table":
        """`data` holds some rows of this table. They are parsed with the number formats of all rows."""
        return replace(self, data=data, parent=self.parent or self, row_numbers=row_numbers)

    def slice_rows(self, start: int, stop: int) -> "Table":
        data = self.data[start:stop]
        return self.create_subtable(data, range(start + 1, start + 1 + data.num_rows))

    @property
    def slice_length(self) -> int:
        return max(2, MAX_SLICE_CELL_COUNT // max(1, self.data.num_columns))

    def iter_slices(self, overlap: int = 0) -> Iterator["Table"]:
        """Yield consecutive ranges of rows, each extended by the next `overlap` rows."""
        for start in range(0, self.data.num_rows, self.slice_length):
            yield self.slice_rows(start, start + self.slice_length + overlap)
            self.release_memory()

    def release_memory(self) -> None:
        """Drop the mapped pages that have been read, so that resident memory does not grow with the table."""
        if self.memory_map:
            self.memory_map.madvise(mmap.MADV_DONTNEED)

    def unlock_repeated_columns(self) -> "Table":
        """Return a table in which all columns can be read, for inferring whether they are used."""
        return replace(self, repeated_columns={}) if self.repeated_columns else self

    def get_header_name(self, name: str) -> str:
        return self.repeated_columns.get(name, name)

    def find_column(self, name: str) -> str | None:
        """Return the column's name as the file spells it, or None if there is no such column."""
        index = find_name_index(name, self.column_names)
        return None if index is None else self.column_names[index]

    def require_column(self, name: str) -> str:
        """Like `find_column`, but a missing column is an error."""
        column_name = self.find_column(name)
        if column_name is None:
            raise BlocknasError(f"{self.path} has no column {name!r}, only {format_list(self.column_names, 20)}.")
        return column_name

    def get_column(self, name: str) -> pa.ChunkedArray:
        if name in self.repeated_columns:
            raise BlocknasError(
                f"{self.path} has more than one column named {self.repeated_columns[name]}, with different values. "
                "Rename them in the file or with --columns, or omit them with --exclude."
            )
        return self.data[name]

    def factorize_column(self, name: str) -> tuple[list[str], Array]:
        """Return the distinct values as strings, and each row's index into them."""
        column = self.get_column(name)
        # Numbers are converted to strings after encoding, which is faster.
        if not pa.types.is_integer(column.type) and not pa.types.is_float64(column.type):
            column = column.cast(pa.string()).fill_null("")
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        values = encoded.dictionary.cast(pa.string()).to_pylist()
        return [value or "" for value in values], np.from_dlpack(encoded.indices)

    def find_distinct_values(self, name: str, limit: float = np.inf) -> list[str]:
        """Return the values as strings, in order of appearance. The search stops once it has more than `limit`."""
        values: dict[str, None] = {}
        for rows in self.iter_slices():
            values.update(dict.fromkeys(rows.factorize_column(name)[0]))
            if len(values) > limit:
                break
        return list(values)

    def find_first_match(self, name: str, regex: str) -> tuple[int, str] | None:
        """Return the 1-based row number and the text of the first cell that matches `regex`."""
        for rows in self.iter_slices():
            row_index = pc.index(pc.match_substring_regex(rows.data[name], regex), True).as_py()
            if row_index >= 0:
                return rows.get_row_number(row_index), rows.data[name][row_index].as_py()
        return None

    def get_row_number(self, row_index: int) -> int:
        return row_index + 1 if self.row_numbers is None else int(self.row_numbers[row_index])

    def is_numeric_column(self, name: str) -> bool:
        if self.parent:
            return self.parent.is_numeric_column(name)
        if name not in self._numeric_flags:
            self._numeric_flags[name] = self._has_numbers(name)
        return self._numeric_flags[name]

    def _has_numbers(self, name: str) -> bool:
        column = self.data[name]
        if not is_string_column(column):
            type_checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
            return any(is_type(column.type) for is_type in type_checks)
        # The first rows usually decide, which saves a scan of the whole column.
        if has_match(column[:100], NUMBER_REGEX):
            return True
        return self.find_first_match(name, f"{NUMBER_REGEX}|{GROUPED_NUMBER_REGEX}") is not None

    def parse_numbers(self, name: str) -> Array:
        """Return the column as float64, with NaN for `NA_VALUES`."""
        column = self.get_column(name)
        if is_string_column(column):
            decimal_separator = (self.parent or self)._get_decimal_separator(name)
            if decimal_separator:
                column = normalize_separators(column, decimal_separator)
            with suppress(pa.ArrowInvalid):  # fast path for plain numbers
                return _convert_to_numpy(column.cast(pa.float64()))
            column = replace_na_values(normalize_digits(column))
        try:
            return _convert_to_numpy(column.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            is_number = pc.match_substring_regex(column.cast(pa.string()), NUMBER_REGEX)
            row_index = max(0, pc.index(is_number, False).as_py())
            cell = self.data[name][row_index].as_py()
            raise BlocknasError(
                f"{self.path}, data row {self.get_row_number(row_index)}: {cell!r} in column {name!r} is not a number."
            ) from None

    def parse_percentages(self, name: str) -> tuple[Array, bool]:
        """Return the numbers, and whether any has a percent sign. They are at most 100, so a comma is decimal."""
        cells = self.get_column(name).cast(pa.string())
        numbers = pc.replace_substring(pc.utf8_rtrim(cells, "% \N{NO-BREAK SPACE}"), ",", ".")
        return Table(self.path, pa.table({name: numbers})).parse_numbers(name), has_match(cells, "%$")

    @cached_property
    def _numeric_flags(self) -> dict[str, bool]:
        return {}

    @cached_property
    def _decimal_separators(self) -> dict[str, str | None]:
        return {}

    @cached_property
    def _has_decimal_commas(self) -> bool:
        if self.decimal:
            return self.decimal == ","
        string_columns = filter(is_string_column, self.data.columns)
        return any(has_match(column[:_SAMPLE_ROW_COUNT], DECIMAL_COMMA_REGEX) for column in string_columns)

    def _get_decimal_separator(self, name: str) -> str | None:
        """Return None if the column's separators need no conversion."""
        if name not in self._decimal_separators:
            # 1.234 can mean 1234 only in a table with decimal commas.
            separators = ",." if self._has_decimal_commas else ","
            is_plain = not any(_contains_any(rows.data[name], separators) for rows in self.iter_slices())
            self._decimal_separators[name] = None if is_plain else self._infer_decimal_separator(name)
        return self._decimal_separators[name]

    def _infer_decimal_separator(self, name: str) -> str:
        """Unambiguous values, such as 0.75, take precedence over `decimal`."""
        usage = SeparatorUsage()
        for rows in self.iter_slices():
            usage.add_cells(rows.data[name])
        separators = usage.decimal_separators
        has_conflict = len(separators) > 1 or (usage.has_both and self.decimal and separators - {self.decimal})
        if not has_conflict and separators and (usage.last_separators or not usage.has_both):
            return separators.pop()
        if not has_conflict and self.decimal:
            return self.decimal

        example = self.find_first_match(name, f"[{usage.rarer_separator}]")
        assert example
        row_number, cell = example
        if has_conflict:
            expected = f"--decimal {self.decimal}" if self.decimal else "the --decimal separator of the other rows"
            raise BlocknasError(
                f"{self.path}, data row {row_number}: {cell!r} in column {name!r} does not match {expected}. "
                "Write all numbers in one format."
            )
        raise BlocknasError(
            f"{self.path}: {cell!r} in column {name!r} has either a decimal or a thousands separator. "
            "Give the decimal separator with --decimal , or --decimal ."
        )


def is_string_column(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def _contains_any(column: pa.ChunkedArray, characters: str) -> bool:
    """Search the raw bytes first, which is much faster. They may include rows that were sliced away."""
    for chunk in column.chunks:
        text = bytes(chunk.buffers()[2] or b"")
        for character in characters:
            if character.encode() in text and pc.any(pc.match_substring(chunk, character)).as_py():
                return True
    return False


def _convert_to_numpy(column: pa.ChunkedArray) -> Array:
    """Avoids `ChunkedArray.to_numpy`, which imports pandas."""
    array = column.combine_chunks()
    return np.from_dlpack(array.fill_null(np.nan) if array.null_count else array)
