"""Headers, columns, numbers and labels in the forms that common tools write."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_cli_checked
from table_inputs import (
    count_subject_windows,
    generate_noise,
    import_subjects,
    join_import_notes,
    make_dataframe,
    preview_import,
    write_csv,
)

import blocknas
from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.data.dataset import build_data_info
from blocknas.data.store import Store

TABLE = make_dataframe(time=np.arange(32) / 50, subject=np.repeat([1, 2], 16), label=np.arange(32) // 8 % 2)
CSV_TEXT = TABLE.to_csv(index=False)
HEADER, BODY = CSV_TEXT.split("\n", 1)
HEADER_FORMS = {
    "R's row names": (TABLE.set_index(np.arange(1, 33)).to_csv(sep=" ", index_label=False, quoting=2), {}),
    "R's named rows": (TABLE.set_index("r" + TABLE.index.astype(str)).to_csv(sep="\t", index_label=False), {}),
    "savetxt": (
        f"# a study\n# {HEADER}\n" + TABLE.astype(float).to_csv(index=False, header=False, float_format="%.18e"),
        {},
    ),
    "Octave": (f"% {HEADER}\n{BODY}", {}),
    "units": (f"{HEADER}\nmV,-,s,-\n{BODY}", {}),
    "two rows of units": (f"sep=,\n{HEADER}\nCAL,CAL,CAL,CAL\n[mV],,[s],\n{BODY}", {}),
    "groups above": (f"Sensor,Study,Study,Study\n{CSV_TEXT}", {}),
    "details above": (f"Rate,50\nDevice,3,4,5\n\n{CSV_TEXT}", {}),
    "aligned by spaces": (TABLE.to_string(index=False), {}),
    "a comment within": (CSV_TEXT.replace("\n", "\n# paused\n", 9).replace("\n# paused", "", 8), {}),
    "a last field on few rows": (f"{HEADER},event\n" + BODY.replace("\n", ",blink\n", 1), {}),
    "a row for an event": (f"{HEADER},event\n" + BODY.replace("\n", "\n,,0.01,1,blink\n", 1), {}),
    "a separator at the end of rows only": (f"{HEADER}\n" + BODY.replace("\n", ",\n"), {}),
    "no header": (BODY, {"columns": HEADER}),
    "no header, and semicolons at the end": (BODY.replace("\n", ";\n"), {"columns": HEADER}),
    "no header, and a column to skip": (
        TABLE.assign(x=generate_noise(32, seed=1)).to_csv(index=False, header=False),
        {"columns": f"{HEADER},_"},
    ),
    "another header": (f"a,b,c,d\n{BODY}", {"columns": HEADER}),
    "numbers for a header": (f"0,1,2,3\n{BODY}", {"columns": HEADER}),
    "dashes for units": (f"{HEADER}\n-,-,-,\n{BODY}", {}),
    "a line break in a comment": (f"{HEADER},note\n" + BODY.replace("\n", ',"one\rtwo"\n', 1).replace("\r", "\n"), {}),
    "newest first": (TABLE[::-1].to_csv(index=False), {}),
    "every row twice": (TABLE.loc[TABLE.index.repeat(2)].to_csv(index=False), {}),
    "points, though commas are stated": (CSV_TEXT, {"decimal": ","}),
    "commas, though points are stated": (TABLE.to_csv(index=False, sep=";", decimal=","), {"decimal": "."}),
}


@pytest.mark.parametrize("form", HEADER_FORMS)
def test_header_forms_give_same_windows(tmp_path, form):
    text, options = HEADER_FORMS[form]
    subjects = import_subjects(write_csv(tmp_path / "all.txt", text), tmp_path, **options)
    assert [(subject.id, subject.labels.tolist()) for subject in subjects] == [("1", ["0", "1"]), ("2", ["0", "1"])]
    np.testing.assert_allclose(
        np.concatenate([subject.signals for subject in subjects]), TABLE.emg.to_numpy().reshape(4, 1, 8)
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (BODY, {}, "no header.*--columns"),
        (BODY, {"columns": "a,b"}, "--columns names 2"),
        (f"{HEADER}\n" + BODY.replace(".", ",", 32), {}, "line"),
        (CSV_TEXT.replace("\n", "\n0.5,1\n", 3).replace("\n0.5,1", "", 2), {}, "line 4 has 2 of 4 fields"),
        ("a;label\n" + "0,5;x\n0.75;x\n" * 8, {"decimal": ","}, "data row .*--decimal"),
        ("a;b;label\n" + "0,5;1.234;x\n" * 8, {}, "'1.234'.*--decimal"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, options, message):
    with pytest.raises(BlocknasError, match=message):
        preview_import(write_csv(tmp_path / "s1.csv", text), **options)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"), [("1.234", ",", 1234), ("1,234", ",", 1.234), ("1,234", ".", 1234)]
)
def test_decimal_option_resolves_ambiguous_number(tmp_path, cell, decimal, value):
    (subject,) = import_subjects(
        write_csv(tmp_path / "s1.csv", "a;label\n" + f"{cell};x\n" * 8), tmp_path, decimal=decimal
    )
    assert subject.signals[0, 0, 0] == pytest.approx(value)


ROW_INDICES = np.arange(64)


@pytest.mark.parametrize("with_time", [False, True])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", ROW_INDICES + 1),
        ("pkt", ROW_INDICES % 16),
        ("left", 100 - ROW_INDICES),
        ("minute", 5),
        ("Sample Index", ROW_INDICES),
        ("elapsed_ms", 20 * ROW_INDICES),
        ("Zeit", ROW_INDICES / 50),
        ("k", 1.7e9 + ROW_INDICES / 50),
        ("wall", pd.date_range("2024-01-01", periods=64, freq="20ms")),
        ("trial", ROW_INDICES // 16),
        ("durchgang", ROW_INDICES // 8),
        ("heat", 40 + 6 * (ROW_INDICES // 32)),
        ("heater", 40 + 6 * (ROW_INDICES > 33)),
        ("trigger", (ROW_INDICES % 32 == 0) * (1 + ROW_INDICES // 32)),
        ("age", 31),
        ("comment", "fine"),
    ],
)
def test_metadata_column_is_not_a_channel(tmp_path, name, values, with_time):
    table = make_dataframe(64, time=ROW_INDICES / 50 if with_time else None, **{name: values})
    info = preview_import(write_csv(tmp_path / "s1.csv", table))
    assert (info.channels, info.subjects[0].windows) == (["emg"], 8)
    assert name in join_import_notes(info)


def test_channels_option_includes_counter_column(tmp_path):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(n=ROW_INDICES[:32]))
    assert preview_import(path, channels="n,emg").channels == ["n", "emg"]


def test_per_file_constant_that_leaks_label_is_rejected(tmp_path):
    for subject_number in (1, 2):
        for label, heat in (("low", 40), ("high", 46)):
            table = make_dataframe(seed=subject_number + heat, label=label, heat=heat)
            write_csv(tmp_path / f"s{subject_number}/{label}.csv", table)
    with pytest.raises(BlocknasError, match="--exclude heat"):
        preview_import(tmp_path)
    assert preview_import(tmp_path, exclude="heat").channels == ["emg"]


def test_windows_do_not_cross_trials(tmp_path):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(48, label=0, trial=np.arange(48) // 12))
    assert count_subject_windows(path) == {"s1": 4}


def test_auxiliary_tables_are_skipped_and_logged(tmp_path):
    write_csv(tmp_path / "s1/rec.csv", seed=1)
    write_csv(tmp_path / "s2/rec.csv", seed=2)
    write_csv(tmp_path / "s2/more.csv", make_dataframe(seed=3, ecg=generate_noise(32, seed=4)))
    write_csv(tmp_path / "participants.tsv", "participant_id\tage\ns1\t20\n")
    write_csv(tmp_path / "about the people.csv", "subject,height\ns1,170\ns2,180\n")
    write_csv(tmp_path / "protocol.txt", "They sat still.\n")
    info = preview_import(tmp_path)
    assert [subject.windows for subject in info.subjects] == [4, 8]
    assert "3 files (about the people.csv, participants.tsv, protocol.txt): no recording" in join_import_notes(info)
    assert "1 column (ecg): the first file lacks it" in join_import_notes(info)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("column", "names"),
    [("sensor", ["acc", "gyro"]), ("sensor_id", [1, 2]), ("kind", ["acc", "gyro"]), ("side", ["L", "R"])],
)
def test_sensors_sharing_a_column_become_channels(tmp_path, column, names, interleaved):
    sensor_tables = [
        make_dataframe(seed=seed, time=np.arange(32) / 50, **{column: name}) for seed, name in enumerate(names)
    ]
    table = pd.concat(sensor_tables)
    if interleaved:
        table = table.sort_values("time", kind="stable")
    path = write_csv(tmp_path / "s1.csv", table)
    if column == "side" and interleaved:
        with pytest.raises(BlocknasError, match="--sensor side"):
            preview_import(path)
    (subject,) = import_subjects(path, tmp_path, sensor=column if column == "side" else None)
    np.testing.assert_allclose(
        subject.signals.swapaxes(0, 1).reshape(2, -1), [sensor_table.emg for sensor_table in sensor_tables]
    )


def test_interleaved_sensors_without_sensor_column_are_rejected(tmp_path):
    table = make_dataframe(time=np.repeat(np.arange(16) / 50, 2), emg=generate_noise(32) / 10 + np.tile([9.8, 0], 16))
    with pytest.raises(BlocknasError, match="each timestamp has 2 rows"):
        preview_import(write_csv(tmp_path / "s1.csv", table))


def test_auxiliary_tables_are_skipped_among_unnumbered_files(tmp_path):
    write_csv(tmp_path / "anna.csv", seed=1)
    write_csv(tmp_path / "ben.csv", seed=2)
    write_csv(tmp_path / "people.csv", "name,age\nanna,3\n")
    write_csv(tmp_path / "about.txt", "Hi.\n")
    assert count_subject_windows(tmp_path) == {"anna": 4, "ben": 4}
    with pytest.raises(BlocknasError, match=r"cleo\.csv is empty"):
        preview_import(write_csv(tmp_path / "cleo.csv", "").parent)


@pytest.mark.parametrize("missing", ["", "NaN", "nan", "NA", "#N/A", "null", "None", "-"])
def test_missing_label_is_not_a_class(tmp_path, missing):
    info = preview_import(write_csv(tmp_path / "s1.csv", make_dataframe(24, label=np.repeat(["0", missing, "1"], 8))))
    assert info.classes == ["0", "1"]
    assert "8 samples: no label" in join_import_notes(info)


def test_none_is_a_valid_class_name(tmp_path):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(16, label=np.repeat(["None", "High"], 8)))
    assert preview_import(path).classes == ["High", "None"]


@pytest.mark.parametrize("form", ["table", "arrays"])
@pytest.mark.parametrize("pair", [("rest", "Rest "), ("left hand", "left_hand"), ("1", "01"), ("0.5", "0.50")])
def test_label_with_two_spellings_requires_rename(tmp_path, pair, form):
    labels = np.repeat([*pair, "7"], 8)
    source = (
        write_csv(tmp_path / "s1.csv", make_dataframe(24, label=labels)) if form == "table" else tmp_path / "all.npz"
    )
    np.savez(tmp_path / "all.npz", X=generate_noise(3, 1, 8), y=labels[::8], subject=[1, 2, 2])
    with pytest.raises(BlocknasError, match="--rename"):
        preview_import(source)
    assert set(preview_import(source, rename={pair[1]: pair[0]}).classes) == {pair[0], "7"}


@pytest.mark.parametrize("y", [[0, np.nan, 1], ["0", "nan", "1"], np.array([0, None, 1], object)])
def test_missing_array_label_is_rejected_or_dropped(y):
    with pytest.raises(BlocknasError, match=r"window 1.*--drop-bad"):
        blocknas.preview(generate_noise(3, 1, 8), y=y, subject=[1, 1, 1])
    assert blocknas.preview(generate_noise(3, 1, 8), y=y, subject=[1, 1, 1], drop_bad=True).classes == ["0", "1"]


@pytest.mark.parametrize("form", ["table", "arrays"])
def test_signal_with_large_offset_requires_centring(tmp_path, form):
    values = 1e9 + generate_noise(32)
    source = write_csv(tmp_path / "s1.csv", make_dataframe(emg=values)) if form == "table" else tmp_path / "all.npz"
    np.savez(tmp_path / "all.npz", X=values.reshape(4, 1, 8), y=[0, 0, 1, 1], subject=[1] * 4, channels=["emg"])
    with pytest.raises(BlocknasError, match=r"'emg'.*--centre emg"):
        preview_import(source)
    expected = values.reshape(4, 8) - values.reshape(4, 8).mean(1, keepdims=True)
    np.testing.assert_allclose(import_subjects(source, tmp_path, centre="emg")[0].signals[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("generate_labels", "error_pattern"),
    [
        (lambda rng: np.repeat(rng.uniform(5, 35, 8), 150), "measurement"),
        (lambda rng: np.repeat([61, 45, 38, 70, 52, 45, 29, 66], 150), "measurement"),
        (lambda rng: rng.normal(size=1200), "measurement"),
        (lambda rng: np.char.add("c", (np.arange(1200) % 1000).astype(str)), "1,000 classes; the limit is 200"),
        (lambda rng: np.resize([6.67, 7.5, 8.57, 10], 1200), None),
        (lambda rng: np.repeat([0, 1, 2, 0, 1, 2, 0, 1], 150), None),
    ],
)
def test_store_accepts_any_labels_and_job_requires_classes(tmp_path, generate_labels, error_pattern):
    y = generate_labels(np.random.default_rng(0))
    store = Store(
        blocknas.import_data(generate_noise(1200, 1, 8), tmp_path / "a.zarr", y=y, subject=np.arange(1200) // 150)
    )
    assert len(build_data_info(store, make_config({"classes": store.info.classes[:3]})).classes) == 3
    if error_pattern:
        with pytest.raises(BlocknasError, match=error_pattern):
            build_data_info(store, make_config({}))
    else:
        assert build_data_info(store, make_config({})).classes == store.info.classes


@pytest.mark.parametrize("sizes", [{"subjects": 10**9}, {"windows": 10**9}, {"length": 10**12}])
def test_oversized_simulation_is_rejected(tmp_path, sizes):
    with pytest.raises(BlocknasError, match="limits are"):
        blocknas.simulate(tmp_path / "a.zarr", **sizes)


def test_dry_run_lists_subjects_in_ascii_locale_and_writes_no_store(tmp_path, monkeypatch):
    write_csv(tmp_path / "in" / "zoë.csv", make_dataframe(label=np.repeat(["calme", "gêne"], [8, 24])))
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    output = run_cli_checked(
        "import", tmp_path / "in", tmp_path / "a.zarr", "--window", 8, "--dry-run", "--plot", tmp_path / "a.svg"
    )
    assert output.splitlines()[-1].split() == [r"zo\xeb", "4", "1", "3"]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".blocknas-files.json", "a.svg", "in"]
