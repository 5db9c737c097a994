"""Parsing dates with times. The order of day, month and year is decided once for all rows of a recording's files."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from blocknas.data.source import Array
from blocknas.data.tables.number_format import has_match, replace_na_values
from blocknas.data.tables.table import Table, is_string_column
from blocknas.errors import BlocknasError

DateOrder = Literal["day/month/year", "month/day/year", "year/month/day"]
_DATE_ORDERS: tuple[DateOrder, ...] = ("day/month/year", "month/day/year", "year/month/day")
# Three numbers whose order is not evident. Dates that start with four digits, or name the month, do not match.
_DATE_REGEX = r"\d\d?[./-] ?\d\d?[./-] ?(?:\d{4}|\d\d)"
_DATE_FIRST_REGEX = rf"^(?:\pL+\.?,? +)?(?P<date>{_DATE_REGEX})\.?(?:[,T_ -]+(?P<time>\d.*))?$"
_TIME_FIRST_REGEX = rf"^(\d+:\d\d.*?)[, ]+({_DATE_REGEX})$"
_EPOCH = datetime.date(1970, 1, 1)
_SECONDS_PER_DAY = 86400
# Rows of different dates continue each other if their times of day are at most this far apart, across midnight.
_MAX_MIDNIGHT_STEP_SECONDS = 3600
_SAMPLE_ROW_COUNT = 5000


class DateOrderChoice(NamedTuple):
    order: DateOrder
    ambiguous_dates: tuple[str, str] | None  # two successive dates whose interval depends on a guess of `order`


class _DateChange(NamedTuple):
    previous_date: str
    date: str
    midnight_direction: int  # 1 if the time of day passes midnight, -1 if it does so backwards, and otherwise 0


def _split_cells(cells: pa.ChunkedArray) -> tuple[list[str], Array, pa.Array]:
    """Return the distinct numeric dates, each cell's index into them, and the cells with that date set to `_EPOCH`.

    The date of any other cell is "", and the cell is unchanged.
    """
    cells = cells.cast(pa.string()).fill_null("").combine_chunks()
    if has_match(cells[:_SAMPLE_ROW_COUNT], _TIME_FIRST_REGEX):
        cells = pc.replace_substring_regex(cells, _TIME_FIRST_REGEX, r"\2 \1")
    groups = pc.extract_regex(cells, _DATE_FIRST_REGEX)
    dates = pc.struct_field(groups, "date").fill_null("").dictionary_encode()
    times = pc.struct_field(groups, "time")
    # Spreadsheets omit the time at midnight.
    times = pc.if_else(pc.equal(times, ""), "00:00:00", times)
    epoch_cells = pc.coalesce(pc.binary_join_element_wise(_EPOCH.isoformat(), times, " "), cells)
    return dates.dictionary.to_pylist(), np.from_dlpack(dates.indices), epoch_cells


def _has_numeric_dates(table: Table, name: str) -> bool:
    column = table.data[name]
    if not is_string_column(column) and not pa.types.is_dictionary(column.type):
        return False
    return has_match(column[:_SAMPLE_ROW_COUNT].cast(pa.string()), f"{_DATE_FIRST_REGEX}|{_TIME_FIRST_REGEX}")


def _count_days(date: str, order: DateOrder) -> int | None:
    """Return the days from `_EPOCH` to `date`, or None if it is no valid date in `order`."""
    fields = dict(zip(order.split("/"), map(int, re.findall(r"\d+", date)), strict=True))
    if fields["year"] < 100:
        fields["year"] += 2000 if fields["year"] < 69 else 1900
    try:
        return (datetime.date(**fields) - _EPOCH).days
    except ValueError:
        return None


def _parse_unambiguous_dates(cells: pa.Array, table: Table, name: str) -> Array:
    """Return Unix time in seconds."""
    import pandas as pd

    # pandas expects a point before the fraction of a second.
    cells = pc.replace_substring_regex(replace_na_values(cells), r"(:\d\d)(?:,(\d+)|:(\d{3,}))$", r"\1.\2\3")
    for date_format in ("ISO8601", None, "mixed"):
        try:
            with warnings.catch_warnings(action="ignore"):
                datetimes = pd.to_datetime(cells.to_pandas(), format=date_format, utc=True)
            return np.asarray((datetimes - pd.Timestamp(0, tz="UTC")).dt.total_seconds())
        except ValueError as error:
            reason = str(error).splitlines()[0]
    raise BlocknasError(
        f"{table.path}: column {name!r} holds neither numbers nor timestamps: {reason}. Give --time another column, "
        "or none."
    )


def _iter_date_changes(table: Table, name: str) -> Iterator[_DateChange]:
    """Yield each pair of adjacent rows with different dates, and each date paired with itself."""
    for rows in table.iter_slices(overlap=1):
        dates, codes, epoch_cells = _split_cells(rows.get_column(name))
        yield from (_DateChange(date, date, 0) for date in dates if date)
        row_indices = np.flatnonzero(np.array([bool(date) for date in dates])[codes])
        is_change = np.diff(codes[row_indices]) != 0
        if not is_change.any():
            continue
        row_pairs = np.stack([row_indices[:-1][is_change], row_indices[1:][is_change]])
        seconds = _parse_unambiguous_dates(epoch_cells.take(row_pairs.ravel()), table, name).reshape(2, -1)
        steps = seconds[1] - seconds[0]
        directions = np.where(np.abs(steps) >= _SECONDS_PER_DAY - _MAX_MIDNIGHT_STEP_SECONDS, -np.sign(steps), 0)
        changes = np.unique(np.vstack([codes[row_pairs], directions.astype(int)]), axis=1)
        for previous_code, code, direction in changes.T.tolist():
            yield _DateChange(dates[previous_code], dates[code], direction)


def infer_date_order(time_columns: Sequence[tuple[Table, str]]) -> DateOrderChoice | None:
    """Choose the order of numeric dates such as 01/02/2024, or return None if the columns have none.

    Every date must be valid in that order. Among such orders, the one wins in which time most often runs on through
    midnight, then the one in which dates most often advance by one day.
    """
    changes: set[_DateChange] = set()
    for table, name in time_columns:
        if _has_numeric_dates(table, name):
            changes.update(_iter_date_changes(table, name))
    dates = sorted({change.date for change in changes})
    if not dates:
        return None

    steps_by_order: dict[DateOrder, dict[_DateChange, int]] = {}
    invalid_dates: Counter[str] = Counter()
    for order in _DATE_ORDERS:
        days = {date: _count_days(date, order) for date in dates}
        valid_days = {date: day for date, day in days.items() if day is not None}
        invalid_dates.update(date for date in dates if date not in valid_days)
        if len(valid_days) == len(dates):
            steps_by_order[order] = {
                change: valid_days[change.date] - valid_days[change.previous_date] for change in sorted(changes)
            }
    if not steps_by_order:
        table, name = time_columns[0]
        examples = " and ".join(date for date, _ in invalid_dates.most_common(2))
        raise BlocknasError(
            f"{table.path}: no order of day, month and year fits all dates in column {name!r}, such as {examples}. "
            "Write the dates as YYYY-MM-DD."
        )

    def count_midnights(order: DateOrder) -> int:
        return sum(step == change.midnight_direction != 0 for change, step in steps_by_order[order].items())

    def count_next_days(order: DateOrder) -> int:
        return sum(abs(step) == 1 for step in steps_by_order[order].values())

    max_midnight_count = max(map(count_midnights, steps_by_order))
    candidates = [order for order in steps_by_order if count_midnights(order) == max_midnight_count]
    if "." in dates[0] and "month/day/year" in candidates and "day/month/year" in candidates:
        candidates.remove("month/day/year")  # dates with points start with the day
    order = max(candidates, key=count_next_days)
    for change, step in steps_by_order[order].items():
        if any(steps_by_order[candidate][change] != step for candidate in candidates):
            return DateOrderChoice(order, (change.previous_date, change.date))
    return DateOrderChoice(order, None)


def parse_dates(table: Table, name: str, order: DateOrder | None) -> Array:
    """Return Unix time in seconds. `order` is that of `infer_date_order`."""
    if order is None:
        return _parse_unambiguous_dates(table.data[name].cast(pa.string()), table, name)
    dates, codes, epoch_cells = _split_cells(table.data[name])
    days = np.array([_count_days(date, order) if date else 0 for date in dates], float)
    return np.asarray(_SECONDS_PER_DAY * days[codes] + _parse_unambiguous_dates(epoch_cells, table, name))
