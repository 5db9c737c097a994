"""Timestamps, rates, events, sensors and filters."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_inputs import (
    count_subject_windows,
    generate_noise,
    import_subjects,
    join_import_notes,
    make_dataframe,
    preview_import,
    write_csv,
)

from blocknas import BlocknasError
from blocknas.data.windowing.sampling_info import infer_sampling_info

SECONDS = np.arange(1000) / 50


def format_timestamps(start, time_format, end_index=None):
    return (pd.Timestamp(start) + pd.to_timedelta(np.arange(1000) * 20, "ms")).strftime(time_format).str[:end_index]


@pytest.mark.parametrize(
    ("name", "timestamps", "options"),
    [
        ("time", SECONDS, {}),
        ("time (ms)", 1000 * SECONDS, {}),
        ("timeMs", 1000 * SECONDS, {}),
        ("time_us", 1e6 * SECONDS, {}),
        ("time [min]", SECONDS / 60, {}),
        ("time", 1000 * SECONDS, {"time_unit": "ms"}),
        ("time", 1000 * SECONDS, {"rate": 50}),
        ("time", np.arange(1000), {"rate": 50}),
        ("timestamp", 1.7e12 + 1000 * SECONDS, {}),
        ("timestamp", 1_700_000_000 * 10**9 + 20_000_000 * np.arange(1000), {}),
        ("timestamp", (1.7e9 + SECONDS).astype(int), {}),
        ("time", format_timestamps("2024-03-05 10:59:50", "%M:%S.%f", 7), {}),
        ("time", format_timestamps("2024-03-05 23:59:50", "%H:%M:%S.%f"), {}),
        ("time", format_timestamps("2024-03-05 10:00:00", "%H:%M:%S"), {}),
        ("time", format_timestamps("2024-03-05 10:00:00", "%H:%M:%S:%f", -3), {}),
        ("time", format_timestamps("2024-03-05 10:00:00", "%d/%m/%Y %H:%M:%S.%f"), {}),
        ("time", pd.to_timedelta(SECONDS, "s"), {}),
    ],
)
def test_rate_is_inferred_from_timestamp_formats(tmp_path, name, timestamps, options):
    path = write_csv(tmp_path / "s1.csv", make_dataframe(1000, **{name: timestamps}))
    info = preview_import(path, window="2s", **options)
    assert (info.rate_hz, info.window, info.subjects[0].windows) == (50, 100, 10)


@pytest.mark.parametrize(
    ("timestamps", "options", "message"),
    [
        (1000 * SECONDS, {"window": "2s"}, "--rate.*--time-unit"),
        (format_timestamps("2024-03-05", "%M:%S"), {"window": "2s"}, "--rate.*--time-unit"),
        (SECONDS, {"rate": 100}, "50 Hz and not the 100 of --rate"),
        (1000 * SECONDS, {"rate": 64}, "50 Hz and not the 64 of --rate"),
        (format_timestamps("2024-03-05", "%Y-%m-%dT%H:%M:%S.%f"), {"rate": 25}, "50 Hz and not the 25 of --rate"),
    ],
)
def test_unknown_or_conflicting_rate_is_rejected(tmp_path, timestamps, options, message):
    with pytest.raises(BlocknasError, match=message):
        preview_import(write_csv(tmp_path / "s1.csv", make_dataframe(1000, time=timestamps)), **options)


@pytest.mark.parametrize("unit", [1, 1000])
def test_mixed_rates_require_resampling(tmp_path, unit):
    for name, rate, baseline in (("s1", 100, 0), ("s2", 25, 1)):
        seconds = np.arange(8 * rate) / rate
        write_csv(
            tmp_path / f"in/{name}.csv",
            make_dataframe(8 * rate, time=unit * seconds, emg=np.sin(seconds * 6) + baseline),
        )
    with pytest.raises(BlocknasError, match=r"s2\.csv.*--resample"):
        preview_import(tmp_path / "in")
    first, second = import_subjects(
        tmp_path / "in", tmp_path, window="1s", resample=50, time_unit="s" if unit == 1 else "ms"
    )
    for subject, baseline in ((first, 0), (second, 1)):
        np.testing.assert_allclose(
            subject.signals.ravel()[25:-25], np.sin(np.arange(25, 375) / 50 * 6) + baseline, atol=5e-3
        )


@pytest.mark.parametrize(
    "gap_seconds",
    [60, 0.2, 0.02, -0.6, -10],
    ids=["a minute", "ten samples", "one sample", "back to zero", "backwards"],
)
def test_windows_do_not_cross_periodic_gaps(tmp_path, gap_seconds):
    rows = np.arange(600)
    path = write_csv(tmp_path / "s1.csv", make_dataframe(600, time=rows / 50 + gap_seconds * (rows // 30)))
    (subject,) = import_subjects(path, tmp_path, window=20)
    assert subject.rows.tolist() == list(range(1, 600, 30))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.floats(20, 4000), st.sampled_from([np.round, np.floor]), st.integers(500, 2500))
def test_rounded_timestamps_give_rate_and_gap(rate, rounding, gap_index):
    rows = np.arange(3000)
    seconds = rows / rate + np.where(rows > gap_index, 0.5, 0)
    sampling_info, is_gap = infer_sampling_info(rounding(1000 * seconds), None)
    assert np.flatnonzero(is_gap).tolist() == [gap_index]
    assert 1000 / sampling_info.mean_step == pytest.approx(rate, rel=0.005)


@pytest.mark.parametrize("max_jitter", [0.05, 0.25, 0.45])
def test_jitter_is_not_detected_as_gap(tmp_path, max_jitter):
    timestamps = (np.arange(2000) + np.random.default_rng(0).uniform(-max_jitter, max_jitter, 2000)) / 50
    path = write_csv(tmp_path / "s1.csv", make_dataframe(2000, time=timestamps))
    assert count_subject_windows(path, window="2s") == {"s1": 20}


def test_windows_at_another_rate_are_dropped_and_logged(tmp_path):
    timestamps = np.cumsum(np.repeat([0.02, 0.01, 0.02], [400, 200, 400]))
    info = preview_import(write_csv(tmp_path / "s1.csv", make_dataframe(1000, time=timestamps)), window="2s")
    assert info.subjects[0].windows == 8
    assert "2 windows: the timestamps show another rate" in join_import_notes(info)


def test_every_sample_is_windowed_or_logged(tmp_path):
    labels = np.repeat(["a", "skip", "b", "", "a"], [21, 10, 5, 4, 16])
    info = preview_import(write_csv(tmp_path / "s1.csv", make_dataframe(56, label=labels)), ignore="skip")
    skipped_sample_count = sum(int(note.split()[2]) for note in info.notes if "samples" in note)
    assert 8 * info.subjects[0].windows + skipped_sample_count == 56


def make_sensor_table(rate, start_time, seed):
    times = start_time + np.arange(20 * rate) / rate
    return pd.DataFrame(
        {"timestamp": 1.7e9 + times, "x": np.sin(times) + 30, "y": generate_noise(len(times), seed=seed)}
    )


@pytest.mark.parametrize(("names", "pattern"), [(("acc", "eda"), None), (("left", "right"), "{subject}/{sensor}.csv")])
def test_sensor_files_are_aligned_by_timestamp(tmp_path, names, pattern):
    fast_table = make_sensor_table(32, 0, seed=0)
    slow_table = make_sensor_table(8, 2, seed=1)
    write_csv(tmp_path / f"in/s1/{names[0]}.csv", fast_table.assign(label="rest"))
    write_csv(tmp_path / f"in/s1/{names[1]}.csv", slow_table.drop(index=range(64, 80)))
    (subject,) = import_subjects(tmp_path / "in", tmp_path, window="2s", pattern=pattern)
    assert subject.times.tolist() == [2, 4, 6, 8, 12, 14, 16, 18]
    np.testing.assert_allclose(subject.signals[0, 1], fast_table.y[64:128])
    np.testing.assert_allclose(subject.signals[[1, 2, 5, 6], 2], subject.signals[[1, 2, 5, 6], 0], atol=2e-3)


def test_sensor_name_selects_its_channels(tmp_path):
    write_csv(tmp_path / "s1_acc.csv", make_sensor_table(32, 0, seed=0).assign(label="rest"))
    write_csv(tmp_path / "s1_gyro.csv", make_sensor_table(32, 0, seed=1))
    assert preview_import(tmp_path, channels="gyro").channels == ["gyro_x", "gyro_y"]
    assert preview_import(tmp_path, exclude="acc").channels == ["gyro_x", "gyro_y"]


def test_sensors_without_overlap_are_rejected(tmp_path):
    write_csv(tmp_path / "s1_acc.csv", make_sensor_table(32, 0, seed=0).assign(label="rest"))
    write_csv(tmp_path / "s1_gyro.csv", make_sensor_table(32, 500, seed=1))
    with pytest.raises(BlocknasError, match="do not overlap in time"):
        preview_import(tmp_path)


def write_ramp_recordings(directory):
    """Write two unlabelled recordings of 20 s, and return the arguments that import them."""
    for number in (1, 2):
        write_csv(
            directory / f"in/s{number}.csv", make_dataframe(200, emg=1000 * number + np.arange(200) + 0.5, label=None)
        )
    return {"source": directory / "in", "rate": 10, "window": "1s", "channels": "emg"}


def test_span_events_are_tiled_and_point_events_give_one_window(tmp_path):
    rows = [
        "S01,1,2.5,rest",
        "S01,6,,tone",
        "S01,0.1,0,tone",
        "S01,10,4,rest",
        "S01,12.5,3,task",
        "s2,3,0,tone",
        "s9,1,1,x",
    ]
    events = write_csv(tmp_path / "e.csv", "\n".join(["subject,onset,duration,trial_type", *rows]))
    first, second = import_subjects(
        output_directory=tmp_path, events=events, offset=-0.2, **write_ramp_recordings(tmp_path)
    )
    assert first.times.tolist() == [0.8, 1.8, 5.8, 9.8, 10.8, 14.3]
    assert first.labels.tolist() == ["rest", "rest", "tone", "rest", "rest", "task"]
    assert (first.signals[2, 0, 0], second.signals[0, 0, 0]) == (1058.5, 2028.5)
    notes = join_import_notes(preview_import(events=events, offset=-0.2, **write_ramp_recordings(tmp_path)))
    for reason in (
        "4 windows: an event with another label",
        "1 window: beyond an end",
        "1 event: there is no recording for s9",
    ):
        assert reason in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onset,duration,label\n1,2,rest", "`subject` or `file`"),
        ("file,onset,duration,label\ns1,1000,2000,rest", "lasts 20 s.*seconds"),
        ("file,onset,duration,label\ns1.csv,,2,rest", "data row 1"),
        ("subject,group\ns1,a", "--labels"),
        ("file,onset,duration,label\ns1,1,0.5,rest", "--per-event"),
    ],
)
def test_invalid_event_table_is_rejected(tmp_path, text, message):
    with pytest.raises(BlocknasError, match=message):
        preview_import(events=write_csv(tmp_path / "e.csv", text), **write_ramp_recordings(tmp_path))


def test_label_table_assigns_one_label_per_subject(tmp_path):
    table = write_csv(tmp_path / "people.tsv", "participant_id\tage\tgroup\nsub-01\t30\till\nsub-02\t40\twell\n")
    info = preview_import(labels=table, label="Group", **write_ramp_recordings(tmp_path))
    assert [subject.class_windows for subject in info.subjects] == [{"ill": 20}, {"well": 20}]
    with pytest.raises(BlocknasError, match="no row for subject 's2'"):
        preview_import(
            labels=write_csv(tmp_path / "few.csv", "subject,label\ns1,ill\n"), **write_ramp_recordings(tmp_path)
        )


@pytest.mark.parametrize(
    ("options", "passband_frequencies"),
    [
        ({"band": "5,30"}, [12]),
        ({"band": "0,30"}, [0.5, 12]),
        ({"notch": 50}, [0.5, 12]),
        ({"resample": 62.5}, [0.5, 12]),
    ],
)
def test_filters_preserve_passband_phase_and_remove_stopband(tmp_path, options, passband_frequencies):
    def sum_sinusoids(frequencies, rate):
        return sum(np.sin(2 * np.pi * frequency * np.arange(int(20 * rate)) / rate) for frequency in frequencies)

    path = write_csv(tmp_path / "s1.csv", make_dataframe(5000, emg=sum_sinusoids([0.5, 12, 50], 250), label=0))
    (subject,) = import_subjects(path, tmp_path, window="4s", rate=250, **options)
    expected = sum_sinusoids(passband_frequencies, options.get("resample", 250)).reshape(5, -1)
    np.testing.assert_allclose(subject.signals[1:4, 0], expected[1:4], atol=0.02)


def test_filter_does_not_cross_gaps_or_spread_nan(tmp_path):
    values = np.repeat([0.0, 100.0], 200)
    values[5] = np.nan
    path = write_csv(
        tmp_path / "s1.csv", make_dataframe(400, emg=values, label=0, time=np.arange(400) / 50 + np.repeat([0, 9], 200))
    )
    (subject,) = import_subjects(path, tmp_path, window=100, band="0,2", drop_bad=True)
    np.testing.assert_allclose(subject.signals[:, 0], np.repeat([0, 100, 100], 100).reshape(3, 100), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "1,30"}, "below 25 Hz"),
        ({"band": "9,3"}, "LOW below HIGH"),
        ({"notch": 50}, "--notch"),
        ({"resample": 1e9}, "--resample"),
    ],
)
def test_invalid_filter_options_are_rejected(tmp_path, options, message):
    with pytest.raises(BlocknasError, match=message):
        preview_import(write_csv(tmp_path / "s1.csv"), rate=50, **options)
