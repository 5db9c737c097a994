"""Detecting a text table's delimiter, header and first data row from the first lines of the file."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from blocknas.data.source import make_default_channel_names
from blocknas.data.tables.number_format import GROUPED_NUMBER_REGEX, NA_VALUES, NUMBER_REGEX
from blocknas.data.tables.records import Row, iter_records, split_fields
from blocknas.errors import BlocknasError

HEAD_LINE_COUNT = 200
# The delimiter of a table with one column: a character that does not occur in text.
NO_DELIMITER = "\x1f"
_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE_ROW_COUNT = 20
_MAX_UNIT_ROW_COUNT = 3
# A number or a timestamp.
_VALUE_PATTERN = re.compile(rf"{NUMBER_REGEX}|{GROUPED_NUMBER_REGEX}|^[\d./:T Z+-]*\d:\d\d.*")
_UNIT_PATTERN = re.compile(
    r"[\[(].*[\])]|[kmuµμn]?(v|s|g|t|sec|hz|pa|ohms?)|(no[_ ])?units?|a\.?u\.?"
    r"|°?[cf]|%|bpm|-|(m|deg|rad|°)/s.*|(un)?cal|raw",
    re.IGNORECASE,
)
# Excel's `sep=;` line, or a Markdown code fence.
_DIRECTIVE_PATTERN = re.compile(r'"?sep=|```')
_FLOAT_PATTERN = re.compile(r"-?\d+\.?\d*([eE][+-]?\d+)?")
# Numbers that could come from a column whose thousands separator is a point.
_POINT_GROUPED_PATTERN = re.compile(r"-?(0|[1-9]\d{0,2}(\.\d{3})?)")


@dataclass(frozen=True)
class TableHeader:
    """The dialect of a text table. Line indices start at 0."""

    delimiter: str
    column_names: list[str]  # "" for an unnamed column
    first_data_line: int
    min_field_count: int  # a row may omit empty fields at its end
    units: dict[str, str]
    skipped_lines: list[int]  # non-empty lines above the data, other than the header
    numeric_column_indices: list[int]  # columns whose first values are unambiguous floats
    is_rectangular: bool  # the first rows have one field per column, and no padding that changes how they are split


def detect_header(path: Path, known_name_regex: str, columns: Row | None = None, skip_rows: int = 0) -> TableHeader:
    """Detect the dialect from the first `HEAD_LINE_COUNT` lines, ignoring the first `skip_rows`.

    `known_name_regex` matches column names that distinguish the header from a title. `columns` names the columns of a
    table without a header.
    """
    with path.open(encoding="utf-8-sig") as file:
        lines = [""] * skip_rows + list(itertools.islice(iter_records(file), skip_rows, HEAD_LINE_COUNT))
    known_name_pattern = re.compile(known_name_regex, re.IGNORECASE)
    delimiters = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)]
    errors = []
    for delimiter in [*delimiters, NO_DELIMITER]:
        try:
            header = _HeaderParser(path, lines, delimiter, known_name_pattern).parse_header(columns)
        except BlocknasError as error:
            errors.append(error)
            continue
        if header and (delimiter != NO_DELIMITER or _is_value_column(lines[header.first_data_line :])):
            return header
    if errors:
        raise errors[0]
    nonempty_lines = [line.strip() for line in lines if line.strip()]
    if not nonempty_lines:
        raise BlocknasError(f"{path} is empty.")
    if columns:
        example = nonempty_lines[-1][:60]
        raise BlocknasError(f"--columns names {len(columns)} columns, but the rows of {path} are like {example!r}.")
    raise BlocknasError(f"{path} has no header, or is not a table. Name its columns with --columns a,b,c.")


class _HeaderParser:
    """Interprets the first lines of a file under one candidate delimiter."""

    def __init__(self, path: Path, lines: list[str], delimiter: str, known_name_pattern: re.Pattern[str]) -> None:
        self._path = path
        self._lines = lines
        self._delimiter = delimiter
        self._known_name_pattern = known_name_pattern
        self._rows = [split_fields(line, delimiter) for line in lines]
        self._content_indices = [
            index
            for index, row in enumerate(self._rows)
            if any(row) and not _DIRECTIVE_PATTERN.match(lines[index].lower())
        ]
        # Titles and the header are at the top, so the second half shows what a data row looks like.
        second_half = [self._rows[index] for index in self._content_indices[len(self._content_indices) // 2 :]]
        self._field_count = _compute_mode(map(len, second_half))
        self._filled_count = _compute_mode(map(_count_filled_fields, second_half))
        sample_rows = [row for row in second_half[-_SAMPLE_ROW_COUNT:] if len(row) >= self._field_count]
        self._value_columns = [
            column for column in range(self._field_count) if _are_mostly_values([row[column] for row in sample_rows])
        ]

    def parse_header(self, columns: Row | None) -> TableHeader | None:
        """Return None if the lines are not a table with this delimiter."""
        if not self._has_plausible_field_count(columns):
            return None
        scores = self._score_candidate_lines()
        first_value_line = next((index for index in scores if not scores[index] and self._is_data_line(index)), None)
        preamble = [index for index in scores if first_value_line is None or index < first_value_line]
        header_line = self._select_header_line(scores, preamble, has_data=first_value_line is not None)
        names = [] if header_line is None else self._get_names(header_line)

        if columns and not _contains_names(names, columns):
            names = ["" if name == "_" else name for name in columns]
            replaced_headers = [index for index in preamble if scores[index]]
            data_lines = (
                index
                for index in self._content_indices
                if not self._is_comment(index) and index not in replaced_headers and self._is_data_line(index)
            )
            return self._build_header(names, None, next(data_lines, 0))
        if header_line is None:
            return None
        return self._build_header(names, header_line, self._skip_unit_rows(header_line))

    def _has_plausible_field_count(self, columns: Row | None) -> bool:
        min_field_count = 1 if self._delimiter == NO_DELIMITER else 2
        if self._field_count < min_field_count:
            return False
        if not columns or self._field_count == len(columns):
            return True
        # A delimiter at the end of each row adds an empty field.
        return self._field_count == len(columns) + 1 and self._filled_count < self._field_count

    def _is_comment(self, index: int) -> bool:
        return self._lines[index].startswith("#")

    def _is_data_line(self, index: int) -> bool:
        """A row of NA values is data. A row of dashes is not: it states that the columns have no units."""
        row = self._rows[index]
        cells = {row[column].replace("\N{MINUS SIGN}", "-") for column in self._value_columns if column < len(row)}
        if any(map(_VALUE_PATTERN.match, cells)):
            return True
        return bool(cells - {"", "-"}) and all(cell.lower() in NA_VALUES for cell in cells)

    def _get_names(self, index: int) -> Row:
        """NumPy and Octave write the header as a comment."""
        line = self._lines[index]
        if line.startswith(("#", "%")):
            return split_fields(line.lstrip("#% \t"), self._delimiter)
        return self._rows[index]

    def _score_candidate_lines(self) -> dict[int, int]:
        """Map each line with enough fields to be the header to the number of known column names in it."""
        min_filled_count = max(min(2, self._filled_count), min(self._filled_count, self._field_count) - 1)
        scores = {}
        for index in self._content_indices:
            if _count_filled_fields(self._rows[index]) >= min_filled_count:
                words = [name for name in self._get_names(index) if not name[:1].isdigit()]
                scores[index] = sum(bool(self._known_name_pattern.fullmatch(word)) for word in words)
        # pandas names the columns of an array 0, 1, 2, ...
        first_line = min(scores, default=None)
        if first_line is not None and self._rows[first_line] == make_default_channel_names(max(self._field_count, 2)):
            scores[first_line] = 1
        return scores

    def _select_header_line(self, scores: dict[int, int], preamble: list[int], has_data: bool) -> int | None:
        """Prefer a full-width line with the most known names, and otherwise the line of words nearest to the data."""
        named_lines = [
            index for index in scores if scores[index] and (index in preamble or not self._is_data_line(index))
        ]
        if named_lines:
            return max(
                named_lines[:_SAMPLE_ROW_COUNT],
                key=lambda index: (len(self._get_names(index)) >= self._field_count - 1, scores[index]),
            )
        word_lines = [index for index in preamble if not _has_only_units(self._rows[index])]
        if word_lines:
            return word_lines[-1] if has_data else word_lines[0]
        return preamble[0] if preamble else None

    def _skip_unit_rows(self, header_line: int) -> int:
        """Return the index of the first line after the header and the rows of units below it."""
        last_header_line = header_line
        following_lines = [index for index in self._content_indices if index > header_line]
        for index in following_lines[:_MAX_UNIT_ROW_COUNT]:
            if not self._value_columns or self._is_data_line(index):
                break
            row = self._rows[index]
            if _count_filled_fields(row) > 1 or _UNIT_PATTERN.fullmatch("".join(row)):
                last_header_line = index
        return last_header_line + 1

    def _align_names(self, names: Row, data_rows: list[Row], first_data_line: int) -> Row:
        """Check `names` against the width of the data, and add the empty name of a column of R row names."""
        long_row_count = sum(any(row[len(names) :]) for row in data_rows)
        if self._field_count > len(names) and 2 * long_row_count > len(data_rows):
            if self._field_count != len(names) + 1 or not _has_row_names(data_rows):
                raise BlocknasError(
                    f"{self._path}, line {first_data_line + 1}: the rows have {self._field_count} fields, and the "
                    f"header names {len(names)}. Name every column with --columns; if numbers have decimal commas, "
                    "save the file with semicolons."
                )
            names = ["", *names]
        if self._delimiter == " " and data_rows and len(names) > max(map(len, data_rows)):
            raise BlocknasError(
                f"{self._path}: the header has more words than the rows have fields. Name the columns with --columns."
            )
        return names

    def _is_regular_line(self, line: str, column_count: int) -> bool:
        padded_delimiter = "  " if self._delimiter == " " else f'{self._delimiter} "'
        if padded_delimiter in line:
            return False
        return len(next(csv.reader([line], delimiter=self._delimiter))) == column_count

    def _build_header(self, names: Row, header_line: int | None, first_data_line: int) -> TableHeader:
        data_rows = [
            self._rows[index]
            for index in self._content_indices
            if index >= first_data_line and not self._is_comment(index)
        ]
        names = self._align_names(names, data_rows, first_data_line)
        named_field_count = max((index + 1 for index, name in enumerate(names) if name), default=0)
        names = names + [""] * (self._field_count - len(names))

        skipped_lines = [index for index in self._content_indices if index < first_data_line and index != header_line]
        unit_rows = [self._rows[index] for index in skipped_lines if header_line is not None and index > header_line]
        units = next((row for row in unit_rows if any(map(_UNIT_PATTERN.fullmatch, row))), [])

        first_lines = [line for line in self._lines[first_data_line : first_data_line + 5] if line.strip()]
        has_data = first_data_line < len(self._lines)
        return TableHeader(
            delimiter=self._delimiter,
            column_names=names,
            first_data_line=first_data_line,
            min_field_count=min(self._field_count, named_field_count),
            units=dict(zip(names, units, strict=False)),
            skipped_lines=skipped_lines,
            numeric_column_indices=_find_float_columns(data_rows, len(names)),
            is_rectangular=has_data and all(self._is_regular_line(line, len(names)) for line in first_lines),
        )


def _compute_mode(counts: Iterable[int]) -> int:
    """Return the most frequent count, or 0 if there is none."""
    frequencies = Counter(counts)
    return max(frequencies, key=frequencies.__getitem__, default=0)


def _count_filled_fields(row: Row) -> int:
    return len(row) - row.count("")


def _are_mostly_values(cells: list[str]) -> bool:
    return 2 * sum(bool(_VALUE_PATTERN.match(cell)) for cell in cells) > len(cells)


def _is_value_column(lines: list[str]) -> bool:
    """Distinguish a table with one column from prose."""
    return _are_mostly_values([line.strip().strip('"') for line in lines if line.strip()])


def _has_only_units(row: Row) -> bool:
    return all(_UNIT_PATTERN.fullmatch(cell) for cell in row if cell)


def _contains_names(header_names: Row, requested_names: Row) -> bool:
    """`_` in `requested_names` stands for a column to skip. A header that repeats a name is always replaced."""
    nonempty_names = list(filter(None, header_names))
    if len(set(nonempty_names)) < len(nonempty_names):
        return False
    required_names = {name.casefold() for name in requested_names} - {"_"}
    return required_names <= {name.casefold() for name in header_names}


def _has_row_names(rows: list[Row]) -> bool:
    """R writes row names as the first field, and omits that column from the header."""
    first_cells = [row[0] for row in rows]
    if all(map(str.isdecimal, first_cells)):
        return all(int(previous) < int(current) for previous, current in itertools.pairwise(first_cells))
    return len(set(first_cells)) == len(first_cells) and not any(map(_VALUE_PATTERN.match, first_cells))


def _find_float_columns(rows: list[Row], column_count: int) -> list[int]:
    """Return the columns that start with numbers in which a point can only be the decimal separator."""
    complete_rows = [row[:column_count] for row in rows[:_SAMPLE_ROW_COUNT] if len(row) >= column_count]
    return [
        index
        for index, cells in enumerate(zip(*complete_rows, strict=True))
        if all(map(_FLOAT_PATTERN.fullmatch, cells)) and not all(map(_POINT_GROUPED_PATTERN.fullmatch, cells))
    ]
