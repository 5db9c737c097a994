"""The reader of recordings in tables: dialects, subjects and corrupt files."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import REAL_DATA_DIRECTORY, requires_real_data

import blocknas
from blocknas import BlocknasError
from blocknas.data.store import Store


def make_recording(offset=0):
    """In windows of 10 samples: two of `rest`, one of `skip`, and one of `work` on each side of a gap in time."""
    rows = np.arange(70)
    labels = ["rest"] * 25 + ["skip"] * 10 + ["work"] * 35
    return pd.DataFrame(
        {"time": (rows + 5 * (rows >= 52)) / 10, "a": offset + rows + 0.5, "b": -rows / 4, "label": labels}
    )


def summarize_import(path, **options):
    options = {"window": 10, "ignore": "skip"} | options
    store = Store(blocknas.import_data(path, path.parent / "out.zarr", **options))
    return [
        (subject.id, subject.labels.tolist(), subject.signals[:, 0, 0].tolist(), subject.signals.shape[1:])
        for subject in store.to_source().subjects
    ]


EXPECTED_SUMMARY = [
    ("07", ["rest", "rest", "work", "work"], [0.5, 10.5, 35.5, 52.5], (2, 10)),
    ("08", ["rest", "rest", "work", "work"], [100.5, 110.5, 135.5, 152.5], (2, 10)),
]


def format_time_column(table, date_format):
    return table.assign(
        time=(pd.Timestamp("2024-02-01 23:00") + pd.to_timedelta(table.time, "s")).dt.strftime(date_format)
    )


DIALECTS = {
    "plain": lambda table: table.to_csv(index=False),
    "tabs": lambda table: table.to_csv(index=False, sep="\t"),
    "decimal commas": lambda table: table.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": lambda table: table.to_csv(index=False, decimal=","),
    "BOM and CRLF": lambda table: "\ufeff" + table.to_csv(index=False, lineterminator="\r\n"),
    "empty rows": lambda table: "\n" + table.to_csv(index=False).replace("\n", "\n\n,,,\n \n"),
    "title": lambda table: "Study 3, exported 1 May\n\n" + table.to_csv(index=False),
    "padded title": lambda table: "Study 3;;;\n;;;\n" + table.to_csv(index=False, sep=";"),
    "capitals and spaces": lambda table: table.rename(columns=str.upper).to_csv(index=False).replace(",", ", "),
    "a unit in the time's name": lambda table: table.rename(columns={"time": "Time (s)"}).to_csv(index=False),
    "row numbers": lambda table: table.to_csv(),
    "ISO times": lambda table: format_time_column(table, "%Y-%m-%dT%H:%M:%S.%f").to_csv(index=False),
    "German times": lambda table: format_time_column(table, "%d.%m.%Y %H:%M:%S,%f").to_csv(index=False, sep=";"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_same_windows(tmp_path, dialect):
    (tmp_path / "in").mkdir()
    for name, offset in (("07", 0), ("08", 100)):
        (tmp_path / "in" / f"{name}.csv").write_bytes(DIALECTS[dialect](make_recording(offset)).encode())
    assert summarize_import(tmp_path / "in") == EXPECTED_SUMMARY


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_interleaved_subjects_are_separated(tmp_path, suffix):
    table = pd.concat([make_recording().assign(who="07"), make_recording(100).assign(who="08")]).sort_values(
        "time", kind="stable"
    )
    getattr(table, f"to_{suffix}")(tmp_path / f"all.{suffix}", index=False)
    assert summarize_import(tmp_path / f"all.{suffix}", subject="Who", window="1s", rate=10) == EXPECTED_SUMMARY


def test_overlapping_windows_do_not_cross_files(tmp_path):
    (tmp_path / "in/07").mkdir(parents=True)
    make_recording()[:15].to_csv(tmp_path / "in/07/1.csv", index=False)
    make_recording()[15:25].to_csv(tmp_path / "in/07/2.csv", index=False)
    assert summarize_import(tmp_path / "in", stride=4)[0][2] == [0.5, 4.5, 15.5]


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:-12], "07.csv is truncated"),
        (lambda text: text.replace(",3.5,", ",oops,"), "data row 4: 'oops' in column 'a'"),
        (lambda text: text.replace(",3.5,", ",,"), "NaN.*07.csv from data row 1"),
        (lambda text: text.replace(",3.5,", ',"1,234",'), "--decimal"),
        (lambda text: text.replace("label", "state"), "--label"),
        (lambda text: text.replace("a,b", "a,a"), "more than one column named a"),
        (lambda text: text.replace("rest", "Rest", 1), "'rest' beside 'Rest'"),
        (lambda text: "", "empty"),
    ],
)
def test_corrupt_file_error_names_cause(tmp_path, corrupt_text, message):
    (tmp_path / "07.csv").write_text(corrupt_text(make_recording().to_csv(index=False)))
    with pytest.raises(BlocknasError, match=message):
        summarize_import(tmp_path / "07.csv")
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.parametrize("number", ["1,234.5", "1.234,5", "1 234,5", "1'234.5"])
def test_unambiguous_thousands_separators_are_parsed(tmp_path, number):
    (tmp_path / "07.csv").write_text("a;label\n" + f"{number};rest\n" * 10)
    assert summarize_import(tmp_path / "07.csv")[0][2] == [1234.5]


@requires_real_data
def test_real_emg_window_counts_match_label_segments(tmp_path):
    directory = REAL_DATA_DIRECTORY / "recordings/emg"
    store = Store(
        blocknas.import_data(directory, tmp_path / "emg.zarr", label="class", window=200, stride=100, ignore="0")
    )
    assert len(store.info.channels) == 8
    for subject in store.info.subjects:
        expected = dict.fromkeys(subject.class_windows, 0)
        (path,) = (directory / subject.id).iterdir()
        for label, rows in itertools.groupby(line.split()[-1] for line in path.read_text().splitlines()[1:]):
            if label != "0":
                expected[label] += len(range(0, len(list(rows)) - 199, 100))
        assert subject.class_windows == expected
