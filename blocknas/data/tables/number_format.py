"""Recognising numbers in text, and inferring whether a point or a comma is the decimal separator."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

NA_VALUES = ["", "na", "n/a", "#n/a", "null", "none", "-"]
NUMBER_REGEX = r"^[+-]?((\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?|(?i:nan|inf|infinity))$"
GROUPED_NUMBER_REGEX = "^[+-]?\\d{1,3}([ ',.\u00a0\u202f]\\d{3})+([.,]\\d+)?$"
# A number whose comma cannot be a thousands separator.
DECIMAL_COMMA_REGEX = r"^-?(0,\d+|[\d.]+,(\d\d?|\d{4,}))$"
# A space or an apostrophe as the thousands separator.
_SPACE_GROUPED_REGEX = "(\\d)[ '\u00a0\u202f](\\d{3})"


def has_match(column: pa.ChunkedArray, regex: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, regex)).as_py())


def replace_na_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(NA_VALUES)), None, column)


def normalize_digits(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite the numbers with an ASCII minus, and without spaces or apostrophes between the thousands."""
    column = pc.replace_substring(column, "\N{MINUS SIGN}", "-")
    if has_match(column, _SPACE_GROUPED_REGEX):
        column = pc.replace_substring_regex(column, _SPACE_GROUPED_REGEX, r"\1\2")
    return column


def normalize_separators(column: pa.ChunkedArray, decimal_separator: str) -> pa.ChunkedArray:
    """Rewrite the numbers with a decimal point and no thousands separator."""
    if decimal_separator == ",":
        return pc.replace_substring(pc.replace_substring(column, ".", ""), ",", ".")
    return pc.replace_substring(column, ",", "")


def _can_separate_thousands(separator: str, cells: pa.ChunkedArray) -> bool:
    regex = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([^{separator}\d]\d+)?$"
    return bool(pc.all(pc.match_substring_regex(normalize_digits(cells), regex), min_count=0).as_py())


@dataclass
class SeparatorUsage:
    """How a column uses points and commas, accumulated over its slices."""

    cell_counts: dict[str, int] = field(default_factory=lambda: {".": 0, ",": 0})
    last_separators: set[str] = field(default_factory=set)  # of the numbers that have both
    decimal_separators: set[str] = field(default_factory=set)  # those that cannot be thousands separators

    def add_cells(self, column: pa.ChunkedArray) -> None:
        for separator, other_separator in (".,", ",."):
            cells = column.filter(pc.match_substring(column, separator))
            self.cell_counts[separator] += len(cells)
            if has_match(cells, f"[{separator}].*[{other_separator}]"):
                self.last_separators.add(other_separator)
                self.decimal_separators.add(other_separator)
            if separator not in self.decimal_separators and not _can_separate_thousands(separator, cells):
                self.decimal_separators.add(separator)

    @property
    def has_both(self) -> bool:
        return all(self.cell_counts.values())

    @property
    def rarer_separator(self) -> str:
        return min(".,", key=lambda separator: self.cell_counts[separator] or float("inf"))
