"""Splitting delimited text into records and fields."""

import csv
import re
from collections.abc import Iterable, Iterator

Row = list[str]

# DOS programs end a file with this character (Ctrl-Z).
DOS_EOF = "\x1a"
_UNCLOSED_QUOTE_PATTERN = re.compile(r'(^|[\t;|,])"[^"]*$')
_MAX_CONTINUATION_LINES = 20


def iter_records(lines: Iterable[str]) -> Iterator[str]:
    """Join the lines of each record whose quoted field contains line breaks.

    An empty string is yielded for each continuation line, so that positions in the output are line numbers.
    """
    lines = iter(lines)
    for record in lines:
        continuation_count = 0
        while continuation_count < _MAX_CONTINUATION_LINES and _has_unclosed_quote(record):
            record = record.rstrip("\n") + " " + next(lines, '"')
            continuation_count += 1
        yield record
        yield from [""] * continuation_count


def _has_unclosed_quote(record: str) -> bool:
    return record.count('"') % 2 == 1 and _UNCLOSED_QUOTE_PATTERN.search(record) is not None


def split_fields(record: str, delimiter: str) -> Row:
    """Return the fields without padding. A semicolon that terminates a record with another delimiter is dropped."""
    padding = f" \r\n{DOS_EOF}" if delimiter == ";" else f" \r\n{DOS_EOF};"
    record = record.strip(padding)
    if '"' in record or delimiter == " ":
        fields = next(csv.reader([record], delimiter=delimiter, skipinitialspace=True), [])
    else:
        fields = record.split(delimiter)
    return [field.strip() for field in fields]
