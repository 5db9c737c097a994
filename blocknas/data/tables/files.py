"""Reading a table from delimited text or Parquet."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from blocknas.data.tables.buffering import BufferedTable, buffer_tables
from blocknas.data.tables.columns import KNOWN_COLUMN_PATTERN, ROLE_PATTERNS
from blocknas.data.tables.delimited_text import parse_delimited_text
from blocknas.data.tables.header import TableHeader, detect_header
from blocknas.data.tables.table import MAX_SLICE_CELL_COUNT, Table
from blocknas.errors import BlocknasError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
PARQUET_SUFFIXES = (".parquet", ".pq")
# No name, or one that pandas generates for an index.
_UNNAMED_COLUMN_PATTERN = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


def read_column_names(path: Path, known_columns: list[str], columns: list[str] | None) -> list[str]:
    """Read only the schema or the first lines. The parameters are those of `read_table`."""
    with _wrap_parse_errors(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            from pyarrow import parquet

            return list(parquet.read_schema(path).names)
        return detect_header(path, _build_known_name_regex(known_columns), columns).column_names


def read_table(
    path: Path,
    known_columns: str | list[str] | None = None,
    decimal: str | None = None,
    columns: list[str] | None = None,
    skip_rows: int = 0,
    string_columns: list[str] | None = None,
) -> Table:
    """Read a Parquet file, or detect the dialect of a text file and parse it.

    Args:
        path: The file. Any suffix other than `PARQUET_SUFFIXES` means delimited text.
        known_columns: Expected column names, which distinguish the header from a title.
        decimal: The decimal separator, "." or ",", for numbers that are ambiguous without it.
        columns: The column names of a table without a header. "_" skips a column.
        skip_rows: The number of lines to ignore at the top of the file.
        string_columns: The columns that must keep their exact text, in addition to label and subject columns. Other
            columns of plain numbers are converted to float64 once, which is faster. None keeps all columns as text.
    """
    with _wrap_parse_errors(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            data, memory_map = _read_parquet(path)
            return normalize_column_names(Table(path, data, decimal, memory_map=memory_map))
        header = detect_header(path, _build_known_name_regex(known_columns), columns, skip_rows)
        data, memory_map = parse_delimited_text(path, header, _select_float_columns(header, string_columns))
    skipped_lines = [index + 1 for index in header.skipped_lines]
    table = Table(path, data, decimal, units=header.units, skipped_lines=skipped_lines, memory_map=memory_map)
    return normalize_column_names(table)


@contextmanager
def _wrap_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise BlocknasError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (pa.ArrowException, csv.Error) as error:
        raise BlocknasError(f"{path} is truncated or corrupt: {error}.") from None


def _build_known_name_regex(known_columns: str | list[str] | None) -> str:
    if isinstance(known_columns, str):
        known_columns = [known_columns]
    words = [name for name in known_columns or [] if not name[:1].isdecimal()]
    return "|".join([KNOWN_COLUMN_PATTERN, *map(re.escape, words)])


def _select_float_columns(header: TableHeader, string_columns: list[str] | None) -> list[int]:
    if string_columns is None:
        return []
    regexes = [ROLE_PATTERNS["label"], ROLE_PATTERNS["subject"], *map(re.escape, string_columns)]
    pattern = re.compile("|".join(regexes), re.IGNORECASE)
    return [index for index in header.numeric_column_indices if not pattern.fullmatch(header.column_names[index])]


def _read_parquet(path: Path) -> BufferedTable:
    from pyarrow import parquet

    def convert_batch(batch: pa.RecordBatch) -> pa.Table:
        columns = batch.columns
        for index, column in enumerate(columns):
            # Nested and binary values can be neither signals nor labels.
            if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
                columns[index] = pa.repeat("", len(column))
        return pa.table(columns, batch.schema.names)

    # With `buffer_size`, a row group is streamed and not read whole.
    with parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
        schema = convert_batch(pa.RecordBatch.from_pylist([], file.schema_arrow)).schema
        batch_size = max(1, MAX_SLICE_CELL_COUNT // max(1, len(schema)) // 4)
        return buffer_tables(map(convert_batch, file.iter_batches(batch_size, use_threads=False)), schema)


def _is_empty_column(table: Table, index: int) -> bool:
    if not pa.types.is_string(table.data[index].type):
        return False
    return not any(pc.max(pc.binary_length(rows.data[index])).as_py() for rows in table.iter_slices())


def _are_equal_columns(table: Table, first_index: int, second_index: int) -> bool:
    return all(rows.data[first_index].equals(rows.data[second_index]) for rows in table.iter_slices())


def normalize_column_names(table: Table) -> Table:
    """Give each column a unique name. A column that repeats both the name and the values of another is dropped."""
    index_by_name: dict[str, int] = {}
    unnamed_columns = []
    repeated_columns: dict[str, str] = {}
    for index, header_name in enumerate(name.strip() for name in table.column_names):
        name = header_name
        if _UNNAMED_COLUMN_PATTERN.fullmatch(header_name):
            # A delimiter at the end of each row produces an empty, unnamed column.
            if _is_empty_column(table, index):
                continue
            name = f"column {index + 1}"
            unnamed_columns.append(name)
        elif header_name in index_by_name:
            if _are_equal_columns(table, index_by_name[header_name], index):
                continue
            name = f"{header_name} (column {index + 1})"
            repeated_columns |= {header_name: header_name, name: header_name}
        index_by_name[name] = index
    data = table.data.select(list(index_by_name.values())).rename_columns(list(index_by_name))
    return replace(table, data=data, unnamed_columns=tuple(unnamed_columns), repeated_columns=repeated_columns)
