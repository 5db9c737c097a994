"""Parsing a column of timestamps into numbers, with their unit if the file states it."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blocknas.data.source import Array
from blocknas.data.tables.dates import DateOrder, parse_dates
from blocknas.data.tables.number_format import has_match
from blocknas.data.tables.table import Table

_UNIT_REGEXES = {
    "ms": r"ms|msec|milli\w*",
    "us": r"[uµμ]s|[uµμ]sec|micro\w*",
    "ns": r"ns|nano\w*",
    "s": r"s|secs?|seconds?",
    "min": r"mins?|minutes?",
}
# The unit of a value such as 10:05, which is either hours:minutes or minutes:seconds.
AMBIGUOUS_UNIT = "minutes or seconds"
_TIME_OF_DAY_REGEX = r"^(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d\d)(?:[.,:](?P<fraction>\d+))?$"


def read_timestamps(table: Table, name: str, date_order: DateOrder | None) -> tuple[Array, str | None]:
    """Return the column as float64, and its unit or None."""
    column = table.get_column(name)
    if pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type):
        return np.asarray(column.cast(pa.int64()).cast(pa.float64(), safe=False)), column.type.unit
    if table.is_numeric_column(name):
        return table.parse_numbers(name), _find_time_unit(f"{name} {table.units.get(name, '')}")
    cells = column.cast(pa.string())
    if pc.all(pc.match_substring_regex(cells, f"^$|{_TIME_OF_DAY_REGEX}")).as_py():
        return _parse_times_of_day(cells)
    if has_match(cells[:1], r"^\d+ days? "):
        import pandas as pd

        return np.asarray(pd.to_timedelta(cells.to_pandas(), errors="coerce").dt.total_seconds()), "s"
    return parse_dates(table, name, date_order), "s"


def _find_time_unit(text: str) -> str | None:
    spaced_text = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", text)  # splits camelCase
    for word in re.findall(r"[^\W\d_]+", spaced_text.lower()):
        for unit, regex in _UNIT_REGEXES.items():
            if re.fullmatch(regex, word):
                return unit
    return None


def _parse_times_of_day(cells: pa.ChunkedArray) -> tuple[Array, str]:
    """Parse [hours:]minutes:seconds[.fraction], and unwrap the rollover at midnight or at the full hour."""
    groups = pc.extract_regex(cells, _TIME_OF_DAY_REGEX).combine_chunks()

    def parse_group(name: str, prefix: str = "0") -> Array:
        return np.asarray(pc.binary_join_element_wise(prefix, pc.struct_field(groups, name), "").cast(pa.float64()))

    def has_group(name: str) -> bool:
        return bool(pc.max(pc.binary_length(groups.field(name))).as_py())

    seconds = 3600 * parse_group("hours") + 60 * parse_group("minutes") + parse_group("seconds")
    seconds += parse_group("fraction", "0.")
    period_seconds = 86400 if has_group("hours") else 3600
    rollover_counts = np.cumsum(np.diff(seconds, prepend=seconds[0]) < 1.5 - period_seconds)
    unit = "s" if has_group("hours") or has_group("fraction") else AMBIGUOUS_UNIT
    return seconds + period_seconds * rollover_counts, unit
