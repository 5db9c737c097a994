"""Parsing the rows of a text table one block at a time, given its dialect."""

import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from blocknas.data.tables.buffering import BufferedTable, buffer_tables
from blocknas.data.tables.header import TableHeader
from blocknas.data.tables.number_format import replace_na_values
from blocknas.data.tables.records import DOS_EOF, Row, iter_records, split_fields
from blocknas.errors import BlocknasError

_BATCH_ROW_COUNT = 20_000
_BLOCK_LENGTH = 4 * 2**20  # characters
_PADDING = DOS_EOF + "".join(filter(str.isspace, map(chr, range(ord("\N{IDEOGRAPHIC SPACE}") + 1))))
_LINE_BREAK_REGEX = r"\r\n?|\n"


class _FloatCastError(Exception):
    """A column whose first values are plain numbers has other text further down."""


def parse_delimited_text(path: Path, header: TableHeader, float_column_indices: Sequence[int]) -> BufferedTable:
    """Return the non-empty data rows as strings without padding.

    The columns in `float_column_indices` are float64 if all of their values are plain numbers or missing. Otherwise
    the file is parsed again as strings, since `Table.parse_numbers` needs all values to infer their format.
    """
    schema = _build_schema(header, float_column_indices)
    try:
        return buffer_tables((_cast_to_schema(part, schema) for part in _iter_parts(path, header)), schema)
    except _FloatCastError:
        return buffer_tables(_iter_parts(path, header), _build_schema(header))


def _build_schema(header: TableHeader, float_column_indices: Sequence[int] = ()) -> pa.Schema:
    types = [
        pa.float64() if index in float_column_indices else pa.string() for index in range(len(header.column_names))
    ]
    return pa.schema(zip(header.column_names, types, strict=True))


def _iter_parts(path: Path, header: TableHeader) -> Iterator[pa.Table]:
    """Yield consecutive rows as tables of strings."""
    line_number = header.first_data_line + 1
    with path.open(encoding="utf-8-sig") as file:
        for _ in range(header.first_data_line):
            file.readline()
        if not header.is_rectangular:
            for rows in itertools.batched(_iter_rows(path, header, file, line_number), _BATCH_ROW_COUNT):
                yield _build_table(header, rows)
            return
        for block in _iter_blocks(file):
            table, irregular_rows = _read_csv(block, header)
            _check_last_quote_closed(path, block, table)
            if irregular_rows:
                yield _drop_empty_rows(_insert_irregular_rows(path, header, table, irregular_rows, line_number))
            else:
                yield _drop_empty_rows(_strip_cells(table))
            line_number += _count_character(block, "\n")


def _count_character(block: bytearray, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _iter_blocks(file: TextIO) -> Iterator[bytearray]:
    """Yield whole lines as UTF-8. A block is extended, to twice its length at most, until its quotes are paired."""
    while True:
        block = bytearray((file.read(_BLOCK_LENGTH) + file.readline()).encode())
        if not block:
            return
        max_length = 2 * len(block)
        quote_count = _count_character(block, '"') if b'"' in block else 0
        while quote_count % 2 and len(block) < max_length:
            line = file.readline()
            if not line:
                break
            quote_count += line.count('"')
            block += line.encode()
        yield block


def _iter_rows(path: Path, header: TableHeader, lines: Iterable[str], first_line_number: int) -> Iterator[Row]:
    """Split lines that may be padded or ragged, and skip comments. Each row has one field per column."""
    column_count = len(header.column_names)
    for line_number, record in enumerate(iter_records(lines), first_line_number):
        row = split_fields(record, header.delimiter)
        is_comment = len(row) != column_count and record.startswith(("#", "```"))
        if is_comment or not any(row):
            continue
        if len(row) < header.min_field_count or any(row[column_count:]):
            raise BlocknasError(
                f"{path} is truncated or ragged: line {line_number} has {len(row)} of {column_count} fields: "
                f"{record.strip()[:60]!r}. Remove or complete the line."
            )
        yield row[:column_count] + [""] * (column_count - len(row))


def _build_table(header: TableHeader, rows: Sequence[Row]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=_build_schema(header))


def _read_csv(block: bytearray, header: TableHeader) -> tuple[pa.Table, list[pa.csv.InvalidRow]]:
    """Return the rows that have one field per column, and the text of all other rows."""
    irregular_rows = []

    def collect_row(row: pa.csv.InvalidRow) -> str:
        irregular_rows.append(row)
        return "skip"

    # The header's names may be empty or repeated.
    column_types = {str(index): pa.string() for index in range(len(header.column_names))}
    # Arrow numbers rows only in a single-threaded read, and counts empty lines only if it keeps them.
    read_options = pa.csv.ReadOptions(column_names=list(column_types), use_threads=False, block_size=len(block))
    parse_options = pa.csv.ParseOptions(
        delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=collect_row
    )
    convert_options = pa.csv.ConvertOptions(column_types=column_types, check_utf8=False)
    table = pa.csv.read_csv(pa.BufferReader(block), read_options, parse_options, convert_options)
    return table.rename_columns(header.column_names), irregular_rows


def _check_last_quote_closed(path: Path, block: bytearray, table: pa.Table) -> None:
    """After an unclosed quote in the last column, Arrow reads all remaining rows as one cell and reports no error."""
    last_cell = table.columns[-1][-1].as_py() if table.num_rows else ""
    lines = last_cell.strip().splitlines()
    if len(lines) > 1 and block.endswith(last_cell.replace('"', '""').encode()):
        raise BlocknasError(f"{path}: the quote before {lines[0][:60]!r} is never closed. Close or remove it.")


def _strip_cells(table: pa.Table) -> pa.Table:
    """Remove whitespace, the semicolon that terminates a row, and the quotes that Arrow keeps after a space."""
    columns = []
    for index, column in enumerate(table.columns):
        if _may_have_padding(column):
            if pc.any(pc.starts_with(column, " ")).as_py():
                column = pc.replace_substring_regex(column, r'^ +"([^"]*)"', r"\1")
            column = pc.utf8_trim(column, _PADDING)
        if index == table.num_columns - 1:
            column = pc.ascii_trim(column, f" \t;{DOS_EOF}")
        columns.append(column)
    return pa.table(columns, table.column_names)


def _may_have_padding(column: pa.ChunkedArray) -> bool:
    """Scan the raw bytes, which is much faster than trimming. As int8, non-ASCII bytes are negative."""
    buffers = (chunk.buffers()[2] or b"" for chunk in column.chunks)
    return any((np.frombuffer(buffer, np.int8) <= ord(" ")).any() for buffer in buffers)


def _insert_irregular_rows(
    path: Path, header: TableHeader, table: pa.Table, irregular_rows: list[pa.csv.InvalidRow], first_line_number: int
) -> pa.Table:
    """Split `irregular_rows` and merge them with the rows of `table`, in the order of the file."""
    # Arrow numbers records. A line number also includes the line breaks inside earlier quoted cells.
    break_counts = np.zeros(table.num_rows + 1, np.int64)
    for column in table.columns:
        break_counts[1:] += np.from_dlpack(pc.count_substring_regex(column, _LINE_BREAK_REGEX).combine_chunks())
    preceding_break_counts = break_counts.cumsum()
    if break_counts.any():
        columns = [pc.replace_substring_regex(column, _LINE_BREAK_REGEX, " ") for column in table.columns]
        table = pa.table(columns, table.column_names)

    rows = []
    insert_indices = []
    irregular_break_count = 0
    for irregular_index, irregular_row in enumerate(irregular_rows):
        record_index = irregular_row.number - 1
        insert_index = record_index - irregular_index
        line_number = first_line_number + record_index + preceding_break_counts[insert_index] + irregular_break_count
        lines = io.StringIO(irregular_row.text, newline=None).readlines()
        irregular_break_count += len(lines) - 1
        for row in _iter_rows(path, header, lines, line_number):
            rows.append(row)
            insert_indices.append(insert_index)

    table = _strip_cells(table)
    if not rows:
        return table
    row_order = np.insert(np.arange(table.num_rows), insert_indices, table.num_rows + np.arange(len(rows)))
    return pa.concat_tables([table, _build_table(header, rows)]).take(row_order)


def _get_filled_mask(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_length(column).cast(pa.bool_())


def _drop_empty_rows(table: pa.Table) -> pa.Table:
    is_filled = functools.reduce(pc.or_, map(_get_filled_mask, table.columns))
    return table if pc.all(is_filled).as_py() else table.filter(is_filled)


def _cast_to_float(column: pa.ChunkedArray) -> pa.ChunkedArray:
    # A failing cast is slow, so empty cells are replaced beforehand.
    is_filled = _get_filled_mask(column)
    if pc.all(is_filled).as_py():
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64())
    try:
        return replace_na_values(column).cast(pa.float64())
    except pa.ArrowInvalid:
        raise _FloatCastError from None


def _cast_to_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = []
    for column, column_type in zip(table.columns, schema.types, strict=True):
        columns.append(column if column.type == column_type else _cast_to_float(column))
    return pa.table(columns, schema=schema)
