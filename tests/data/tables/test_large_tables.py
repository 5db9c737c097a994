"""A table that is buffered on disk and read in slices must give the store of one that is read at once."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from table_inputs import generate_noise, join_import_notes, preview_import

from blocknas import BlocknasError
from blocknas.data.tables import buffering, delimited_text, files, table

SUBJECT_COUNT = 4
ROW_COUNT = 256


def make_cohort(is_interleaved=False):
    size = SUBJECT_COUNT * ROW_COUNT
    labels = np.arange(size) // 64 % 2
    columns = {
        "subject": np.repeat(["10", "2", "3", "2.0"], ROW_COUNT),
        "time_s": np.arange(size) / 32,
        "emg": generate_noise(size),
        "counts": np.random.default_rng(1).integers(-99, 99, size),
        "late": np.where(np.arange(size) < 2 * ROW_COUNT, 0.5, generate_noise(size, seed=2)),
        "heat": np.arange(size) // 64 * 1.5,
        "lamp": np.where(np.arange(size) % 50, labels, 7),
        "label": np.where(labels, "None", np.where(np.arange(size) < ROW_COUNT, "1", "rest")),
    }
    frame = pd.DataFrame(columns)
    if not is_interleaved:
        return frame
    frame = frame.assign(subject=frame.subject.replace("2.0", "4"), label=np.arange(size) % ROW_COUNT // 64 % 2)
    return frame.iloc[np.arange(size).reshape(SUBJECT_COUNT, -1).T.ravel()]


def use_small_buffers(monkeypatch, cell_count=800):
    monkeypatch.setattr(buffering, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(delimited_text, "_BLOCK_LENGTH", 4 * cell_count)
    monkeypatch.setattr(table, "MAX_SLICE_CELL_COUNT", cell_count)
    monkeypatch.setattr(files, "MAX_SLICE_CELL_COUNT", cell_count)


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(
    ("name", "write_table"),
    [
        ("all.csv", lambda frame, path: frame.to_csv(path, index=False)),
        ("all.csv", lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=",", quoting=1)),
        ("all.txt", lambda frame, path: path.write_text(frame.to_string(index=False))),
        ("all.parquet", lambda frame, path: frame.astype({"subject": "category"}).to_parquet(path, index=False)),
    ],
)
def test_streamed_table_gives_same_store(tmp_path, monkeypatch, is_interleaved, name, write_table):
    write_table(make_cohort(is_interleaved), tmp_path / name)
    expected = preview_import(tmp_path / name)
    assert sum(subject.windows for subject in expected.subjects) == SUBJECT_COUNT * ROW_COUNT // 8
    if not is_interleaved:
        assert expected.channels == ["emg", "counts", "late"]
        assert "(heat, lamp): changes with the label" in join_import_notes(expected)
    use_small_buffers(monkeypatch)
    assert preview_import(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("emg", "broken", "data row 901: 'broken' in column 'emg' is not a number"),
        ("emg", "0,5", "data row 901: '0,5' in column 'emg' does not match"),
        ("subject", "", "data row 901: the subject is missing"),
    ],
)
def test_error_names_row_of_file(tmp_path, monkeypatch, column, cell, message):
    frame = make_cohort(is_interleaved=True).astype(str).reset_index(drop=True)
    frame.loc[900, column] = cell
    frame.to_csv(tmp_path / "all.csv", index=False)
    use_small_buffers(monkeypatch)
    with pytest.raises(BlocknasError, match=message):
        preview_import(tmp_path / "all.csv", channels="emg")


def test_import_holds_no_whole_column(tmp_path, monkeypatch):
    size = 400_000
    times, subjects = np.divmod(np.arange(size), 40)
    frame = pd.DataFrame({"subject": subjects, "time_s": times, "emg": generate_noise(size), "label": 1})
    frame.to_parquet(tmp_path / "all.parquet")
    frame[:400].to_parquet(tmp_path / "warm_up.parquet")
    options = {"window": 1, "stride": 1000, "allow_shared": True}
    preview_import(tmp_path / "warm_up.parquet", **options)
    use_small_buffers(monkeypatch, cell_count=60_000)
    tracemalloc.start()
    preview_import(tmp_path / "all.parquet", **options)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < frame.emg.nbytes / 2
