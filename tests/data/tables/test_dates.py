import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from table_inputs import import_subjects, join_import_notes, make_dataframe, preview_import, write_csv

from blocknas import BlocknasError
from blocknas.data.tables import Table
from blocknas.data.tables.dates import infer_date_order
from blocknas.data.tables.timestamps import read_timestamps

DATE_FORMATS = [
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %H:%M:%S",
    "%d.%m.%Y %H:%M:%S,%f",
    "%d-%m-%y %H:%M:%S.%f",
    "%y/%m/%d %H:%M:%S",
    "%-d/%-m/%Y %-H:%M:%S",
    "%-m/%-d/%y, %I:%M:%S %p",
    "%d/%m/%Y %I:%M:%S.%f %p",
    "%H:%M:%S %d/%m/%Y",
    "%a %d/%m/%Y %H:%M:%S",
    "%d/%m/%YT%H:%M:%S+00:00",
    "%d-%b-%Y %H:%M:%S",
    "%Y/%m/%d %H:%M:%S",
]


def make_times(midnight, row_count=32, rows_before_midnight=12):
    return pd.Timestamp(midnight) + pd.to_timedelta(np.arange(row_count) - rows_before_midnight, "s")


def parse_cells(cells, tmp_path):
    table = Table(tmp_path, pa.table({"time": list(cells)}))
    choice = infer_date_order([(table, "time")])
    return read_timestamps(table, "time", choice and choice.order)[0]


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_time_runs_on_through_midnight(tmp_path, date_format):
    for midnight in ("2024-02-02", "2024-03-06", "2024-02-13", "2024-03-01", "2025-01-01", "2011-12-12"):
        times = make_times(midnight)
        for step in (1, -1):
            seconds = parse_cells(times.strftime(date_format)[::step], tmp_path)[::step]
            assert seconds.tolist() == [time.timestamp() for time in times]


def test_midnight_outweighs_monthly_visits_and_may_lack_its_time(tmp_path):
    cells = ["1/2/2024 10:00", "1/3/2024 10:00", "1/4/2024 10:00", "1/5/2024 23:59", "", "2/5/2024", "2/5/2024 0:01"]
    assert np.diff(parse_cells(cells, tmp_path)[[3, 5, 6]]).tolist() == [60, 60]


def test_window_spans_midnight(tmp_path):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(time=make_times("2024-02-02").strftime(DATE_FORMATS[0])))
    (subject,) = import_subjects(path, tmp_path)
    assert subject.times.tolist() == [0, 8, 16, 24]


def test_sensor_files_share_date_order(tmp_path):
    """The dates of the second file alone do not show their order."""
    for seed, (sensor, rows_before_midnight) in enumerate([("acc", 16), ("eda", 0)]):
        times = make_times("2024-03-06", 48, rows_before_midnight).strftime(DATE_FORMATS[1])
        write_csv(tmp_path / f"data/s1_{sensor}.csv", make_dataframe(48, seed=seed, time=times, label=1))
    (subject,) = import_subjects(tmp_path / "data", tmp_path)
    assert subject.signals.shape == (4, 2, 8)


def test_ambiguous_interval_is_reported_and_cannot_locate_events(tmp_path):
    times = [f"01/0{2 + row // 16}/2024 10:00:{row % 16:02}" for row in range(32)]
    path = write_csv(tmp_path / "s1.csv", make_dataframe(time=times))
    assert "Ambiguous dates are read as" in join_import_notes(preview_import(path))
    events_path = write_csv(tmp_path / "events.csv", "onset,duration,label\n0,8,a\n86400,8,b\n")
    with pytest.raises(BlocknasError, match="from 01/02/2024 to 01/03/2024 depends on the order"):
        preview_import(path, events=events_path)


def test_dates_in_conflicting_orders_raise(tmp_path):
    with pytest.raises(BlocknasError, match="no order of day, month and year fits"):
        parse_cells(["13/02/2024 10:00:00", "02/14/2024 10:00:00"], tmp_path)
