import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from table_inputs import generate_noise, import_subjects, make_dataframe, preview_import, write_csv

from blocknas import BlocknasError

FRAME = make_dataframe()
NOISE = [generate_noise(32, seed=seed) for seed in (1, 2)]
TEXTS = [["good"] * 32, ["fine"] * 32]


def write_table(path, name, columns):
    """Write `FRAME`, followed by `columns`, which are all called `name`."""
    frame = pd.concat([FRAME, *(pd.Series(values, name=name) for values in columns)], axis=1)
    if path.suffix == ".csv":
        return write_csv(path, frame)
    parquet.write_table(pa.table([pa.array(values) for _, values in frame.items()], list(frame.columns)), path)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        ("quality", [*TEXTS, TEXTS[0]], {}),
        ("marker", [np.zeros(32), np.ones(32)], {}),
        ("aux", NOISE, {"channels": "emg"}),
        ("aux", NOISE, {"exclude": "AUX"}),
        ("time", NOISE, {"time": "none"}),
        ("label", [FRAME.label], {}),
        ("emg", [FRAME.emg], {}),
        ("emg", NOISE[:1], {"columns": "emg,label,_"}),
    ],
)
def test_unused_or_identical_columns_may_share_name(tmp_path, suffix, name, columns, options):
    if "columns" in options:
        suffix = ".csv"  # --columns applies to text only
    (subject,) = import_subjects(write_table(tmp_path / f"s1{suffix}", name, columns), tmp_path, **options)
    assert np.array_equal(subject.signals, FRAME.emg.to_numpy(np.float32).reshape(4, 1, 8))
    assert subject.labels.tolist() == ["0", "0", "1", "1"]


@pytest.mark.parametrize(
    ("name", "columns", "options"),
    [
        ("emg", NOISE[:1], {}),
        ("emg", NOISE[:1], {"channels": "emg"}),
        ("aux", [TEXTS[0], NOISE[0]], {}),
        ("label", [1 - FRAME.label], {}),
        ("subject", TEXTS, {}),
        ("time", [np.arange(32) / 8, np.arange(32) / 4], {}),
    ],
)
def test_used_column_with_repeated_name_raises(tmp_path, name, columns, options):
    with pytest.raises(BlocknasError, match=f"more than one column named {name},"):
        preview_import(write_table(tmp_path / "s1.csv", name, columns), **options)


def test_event_table_may_repeat_unused_name(tmp_path):
    events_path = write_csv(tmp_path / "events.csv", "onset,duration,label,note,note\n0,2,a,x,y\n2,2,b,x,z\n")
    info = preview_import(write_csv(tmp_path / "s1.csv", FRAME[["emg"]]), events=events_path, rate=8)
    assert info.subjects[0].class_windows == {"a": 2, "b": 2}
