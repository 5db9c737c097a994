"""EEG, BIDS, WFDB and E4 files with the irregularities that recorders and exports give them."""

import datetime

import mne
import numpy as np
import pytest
import recording_writers
import wfdb
from recording_writers import (
    RATE_HZ,
    Content,
    list_windows,
    make_epochs,
    make_noise,
    make_pulses,
    make_trials,
    read_windows,
    write_bids_sidecar,
    write_brainvision,
    write_edf,
    write_edf_signals,
)
from scipy.io import savemat

import blocknas
from blocknas import BlocknasError

TRIALS = make_trials(["left", "right"] * 4)
TRIAL_WINDOWS = [(onset, label) for onset, _, label in TRIALS]


def count_windows(source, **options):
    return {subject.id: subject.windows for subject in blocknas.preview(source, **options).subjects}


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def test_edf_with_latin1_annotations_and_unknown_record_count(tmp_path):
    path, _ = write_edf(tmp_path, "s1", Content(make_trials(["repos", "tXche"])))
    replace_bytes(path, b"tXche", "tâche".encode("latin-1"))
    path.write_bytes(path.read_bytes()[:236] + b"-1".ljust(8) + path.read_bytes()[244:] + bytes(10))
    assert list_windows(path)[0] == [(2, "repos"), (4, "tâche")]


def test_edf_channels_keep_their_rates_and_order(tmp_path):
    signals = [
        ("C3", make_noise(), "uV", RATE_HZ),
        ("Temp", np.linspace(30, 37, 20), "degC", 1),
        ("C4", make_noise(1), "uV", RATE_HZ),
        ("ECG", make_noise(2, 256), "mV", 256),
        ("Trigger", np.repeat(make_pulses([1, 2]), 8), "", 512),
    ]
    path = write_edf_signals(tmp_path / "s1.edf", signals, [(0, 10, "cool"), (10, 10, "warm")])
    (subject,), channels, _ = read_windows(path, exclude="ECG")
    assert (channels, subject.signals.shape) == (["C3", "Temp", "C4"], (20, 3, RATE_HZ))
    np.testing.assert_allclose(subject.signals[:, 2].ravel(), 1e-6 * make_noise(1), atol=1e-8)
    np.testing.assert_allclose(subject.signals[:, 1].ravel(), np.minimum(30 + np.arange(1280) * 7 / 1216, 37), atol=0.1)
    assert blocknas.preview(path, window="1s").rate_hz == 256
    assert list_windows(path, channels="C3", trigger="Trigger")[0] == [(2, "1"), (4, "2")]


def test_raw_object_of_an_edf_file_is_converted_to_volts(tmp_path):
    path, _ = write_edf(tmp_path, "s1", Content(TRIALS, unit="uv"))
    raw = mne.io.read_raw(path, preload=True).pick(["C4"])
    (subject,), _, _ = read_windows(raw, subject="s1")
    np.testing.assert_array_equal(subject.signals, read_windows(path, channels="C4")[0][0].signals)
    assert subject.signals.std() == pytest.approx(2e-5, rel=0.1)


def test_hypnogram_counts_from_its_own_start(tmp_path):
    signals = [("C3", make_noise(), "uV", RATE_HZ)]
    recording = write_edf_signals(tmp_path / "SC4001E0-PSG.edf", signals, starttime=datetime.time(22, 0, 0))
    stages = [(0, 1, "wake"), (1, 1, "sleep")]
    hypnogram = write_edf_signals(tmp_path / "SC4001EC-Hypnogram.edf", [], stages, starttime=datetime.time(22, 0, 5))
    write_edf_signals(tmp_path / "SC4002EC-Hypnogram.edf", [], stages)
    windows, notes = list_windows(tmp_path)
    assert windows == list_windows(recording, events=hypnogram)[0] == [(5, "wake"), (6, "sleep")]
    assert "1 file (SC4002EC-Hypnogram.edf)" in notes


@pytest.mark.parametrize("declares_length", [False, True])
def test_truncated_brainvision_file_is_rejected(tmp_path, declares_length):
    path, _ = write_brainvision(tmp_path, "s1", Content(TRIALS))
    data_file = path.with_suffix(".eeg")
    if declares_length:
        replace_bytes(path, b"NumberOfChannels=", b"DataPoints=1280\nNumberOfChannels=")
    data_file.write_bytes(data_file.read_bytes()[: 8 * 7 * RATE_HZ + (0 if declares_length else 3)])
    with pytest.raises(BlocknasError, match=r"s1\.vhdr is truncated"):
        list_windows(path)
    windows, notes = list_windows(path, drop_bad=True)
    assert windows == TRIAL_WINDOWS[:3]
    assert "5 events: outside the recording" in notes


@pytest.mark.parametrize("split_naming", ["neuromag", "bids"])
def test_split_files_are_read_once(tmp_path, split_naming):
    info = mne.create_info(100, 1000, "eeg")
    raw = mne.io.RawArray(np.random.default_rng(0).normal(size=(100, 6000)), info)
    raw.set_annotations(mne.Annotations([0, 3], 3, ["rest", "task"]))
    for directory in ("raw/s1", "epochs/s1"):
        (tmp_path / directory).mkdir(parents=True)
    raw.save(tmp_path / "raw/s1/run_eeg.fif", split_size="2MB", split_naming=split_naming)
    epochs = mne.make_fixed_length_epochs(raw, 1, preload=True)
    epochs.save(tmp_path / "epochs/s1/run_epo.fif", split_size="2MB", split_naming=split_naming)
    for directory in ("raw", "epochs"):
        assert len(list(tmp_path.glob(f"{directory}/s1/*"))) > 1
        assert count_windows(tmp_path / directory, window="1s", channels="0") == {"s1": 6}


def test_fif_files_are_told_apart_by_content(tmp_path):
    directory = tmp_path / "s1"
    directory.mkdir()
    for seed, name in enumerate(("rec.fif", "rec-1.fif", "rec-eve.fif")):
        Content(TRIALS, seed=seed).make_raw().save(directory / name)
    mne.write_events(directory / "events-eve.fif", np.array([[1, 0, 1]]))
    make_epochs().average().save(directory / "rec-ave.fif")
    mne.Annotations([1], [0], ["left"]).save(directory / "rec-annot.fif")
    windows, notes = list_windows(tmp_path)
    assert len(windows) == 24
    assert "3 files (s1/events-eve.fif, s1/rec-annot.fif, s1/rec-ave.fif)" in notes


def test_conversions_of_a_recording_are_read_once(tmp_path):
    write_edf(tmp_path, "s1", Content(TRIALS))
    recording_writers.write_fif(tmp_path, "s1", Content(TRIALS))
    make_epochs().save(tmp_path / "s1-epo.fif")
    assert blocknas.preview(tmp_path, window="1s").files == ["s1.edf"]
    assert blocknas.preview(tmp_path).files == ["s1-epo.fif"]


@pytest.mark.parametrize("labels", [("left", "right", "press"), (1.0, 2.0, 9.0)])
def test_eeglab_epochs_are_labelled_by_their_event_at_time_zero(tmp_path, labels):
    events = []
    epochs = []
    for index in range(4):
        epoch_events = [(labels[2], -125.0), (labels[index % 2], 0.0), (labels[2], 500.0)][index // 2 : 3 - index // 3]
        events += [(name, 17 + RATE_HZ * (index + ms / 1000), index + 1.0) for name, ms in epoch_events]
        epochs.append(tuple(np.array(column, object) for column in zip(*epoch_events, strict=True)))
    fields = {"data": np.random.default_rng(0).normal(size=(2, RATE_HZ, 4)), "nbchan": 2, "pnts": RATE_HZ, "trials": 4}
    fields |= {"srate": float(RATE_HZ), "xmin": -0.25, "xmax": 0.75 - 1 / RATE_HZ}
    fields["chanlocs"] = np.array([("C3",), ("C4",)], [("labels", object)])
    fields["event"] = np.array(events, [("type", object), ("latency", object), ("epoch", object)])
    fields["epoch"] = np.array(epochs, [("eventtype", object), ("eventlatency", object)])
    savemat(tmp_path / "s1.set", fields, appendmat=False)
    windows, notes = list_windows(tmp_path / "s1.set")
    names = ["left", "right"] if labels[0] == "left" else ["1", "2"]
    assert windows == list(enumerate(names * 2))
    assert "Left out 5 events" in notes


def test_metadata_names_the_subjects_of_epochs(tmp_path):
    people = np.repeat(["s1", "s2"], 4)
    epoch_sets = [make_epochs(seed=seed, participant=people, who=people[::-1]) for seed in (0, 1)]
    for name, epochs in zip(("faces", "houses"), epoch_sets, strict=True):
        epochs.save(tmp_path / f"{name}-epo.fif")
    for source in (tmp_path, epoch_sets):
        assert count_windows(source) == count_windows(source, subject="who") == {"s1": 8, "s2": 8}
    subjects, _, _ = read_windows(tmp_path, subject="who")
    np.testing.assert_allclose(subjects[0].signals[:4], epoch_sets[0].get_data()[4:], rtol=1e-6)
    with pytest.raises(BlocknasError, match="no metadata column 'id'"):
        blocknas.preview(tmp_path, subject="id")
    with pytest.raises(BlocknasError, match="several subjects in its metadata"):
        blocknas.preview(tmp_path, pattern="{subject}-epo.fif")
    with pytest.raises(BlocknasError, match="metadata names several"):
        blocknas.preview({"faces": epoch_sets[0]})


def test_epochs_that_mne_drops_on_loading_are_counted():
    raw = Content([*TRIALS, (4.2, 0.3, "BAD_blink")]).make_raw()
    epochs = mne.Epochs(raw, *mne.events_from_annotations(raw), 0, 1, baseline=None)
    info = blocknas.preview(epochs, y=list("abaabbbb"), subject=["s1"] * 4 + ["s2"] * 4)
    assert [subject.class_windows for subject in info.subjects] == [{"a": 3}, {"b": 4}]
    assert "1 epoch: already dropped by MNE" in " ".join(info.notes)


def test_channels_match_in_any_case(tmp_path):
    epochs = {"s1": make_epochs(channels=("Fp1", "Cz")), "s2": make_epochs(seed=1, channels=("FP1", "CZ"))}
    epochs["s2"].reorder_channels(["CZ", "FP1"])
    for name, subject_epochs in epochs.items():
        subject_epochs.save(tmp_path / f"{name}-epo.fif")
    for source in (epochs, tmp_path):
        subjects, channels, _ = read_windows(source)
        assert channels == ["Fp1", "Cz"]
        np.testing.assert_allclose(subjects[0].signals, subjects[1].signals, atol=0.01)


def write_bids_recording(root, subject, events, content=None, write=write_edf):
    directory = root / f"sub-{subject}/eeg"
    directory.mkdir(parents=True)
    if events:
        write_bids_sidecar(directory / f"sub-{subject}_task-cue_events.tsv", events)
    (root / "dataset_description.json").write_text("{}")
    return write(directory, f"sub-{subject}_task-cue_eeg", content or Content(seed=int(subject)))[0]


def test_bids_label_option_names_a_column(tmp_path):
    events = {
        "onset": [2, 4, 6, 6.5, 8, None],
        "duration": [0, None, 0, 0.2, 0, 0],
        "trial_type": ["cue", "cue", "cue", "BAD_blink", "fixation", "cue"],
        "hand": ["left", "right", "left", None, None, "left"],
    }
    write_bids_recording(tmp_path, "01", events)
    windows, notes = list_windows(tmp_path, label="hand")
    assert windows == [(2, "left"), (4, "right")]
    for note in ("1 event: no label", "1 event: no onset", "1 window: in a span that is marked bad"):
        assert note in notes
    with pytest.raises(BlocknasError, match=r"--label foot: .* onset, duration, trial_type, hand"):
        list_windows(tmp_path, label="foot")


def test_bids_classes_are_named_alike_for_all_subjects(tmp_path):
    for subject, types, values in (("01", "gsg", [1, 3, 1]), ("02", "gsg", [1, 3, 2]), ("03", [None] * 3, [1, 3, 1])):
        events = {"onset": [2, 4, 6], "duration": 0, "trial_type": list(types), "value": values}
        write_bids_recording(tmp_path, subject, events)
    windows, notes = list_windows(tmp_path)
    assert [label for _, label in windows] == list("gsggsg")
    assert "--label value" in notes


def test_bids_keeps_pauses_and_bad_spans_of_the_recording(tmp_path):
    content = Content([(2.5, 0, "New Segment/"), (5, 1, "BAD_move"), (1, 0, "sync")], {"Trigger": make_pulses([7])})
    events = {"onset": [0], "duration": [8], "trial_type": ["rest"]}
    write_bids_recording(tmp_path, "01", events, content, write_brainvision)
    windows, notes = list_windows(tmp_path)
    assert [time for time, _ in windows] == [0, 1, 2.5, 3.5, 6.5]
    assert "2 events (sync, 7): a separate file lists the events" in notes


def test_any_part_of_a_bids_directory_has_its_inherited_sidecars(tmp_path):
    file = write_bids_recording(tmp_path, "01", None, Content(make_trials("xy"), {"DC3": make_pulses([1])}, unit=""))
    write_bids_sidecar(tmp_path / "task-cue_events.tsv", {"onset": [3], "duration": [0], "trial_type": ["left"]})
    write_bids_sidecar(tmp_path / "task-rest_events.tsv", {"onset": [5], "duration": [0], "trial_type": ["rest"]})
    channel_table = {"name": ["C3", "C4", "DC3"], "type": ["EEG", "EEG", "TRIG"], "units": ["µV", "µV", None]}
    write_bids_sidecar(tmp_path / "sub-01/sub-01_channels.tsv", channel_table)
    for source in (tmp_path, tmp_path / "sub-01", file.parent, file):
        (subject,), channels, _ = read_windows(source)
        assert (subject.id, subject.labels.tolist(), channels) == ("01", ["left"], ["C3", "C4"])
        assert subject.signals.std() == pytest.approx(2e-5, rel=0.2)


def write_wfdb_annotations(directory, samples, symbols, notes=None):
    recording_writers.write_wfdb(directory, "s1", Content())
    annotation = wfdb.Annotation("s1", "atr", np.array(samples), list(symbols), aux_note=notes)
    annotation.write(directory / "s1.atr")


def test_wfdb_comments_do_not_replace_rhythms(tmp_path):
    notes = ["(N", "", "moved", "(AFIB", "lead off", "(see notes)"]
    write_wfdb_annotations(tmp_path, [0, 100, 200, 640, 640, 700], '+N"+""', notes)
    windows, _ = list_windows(tmp_path, label="rhythm", window="5s")
    assert windows == [(0, "N"), (5, "N"), (10, "AFIB"), (15, "AFIB")]


def test_truncated_wfdb_annotations_do_not_extend_the_last_rhythm(tmp_path):
    write_wfdb_annotations(tmp_path, [0, 320, 640], "+N+", ["(N", "", "(AFIB"])
    content = (tmp_path / "s1.atr").read_bytes()
    (tmp_path / "s1.atr").write_bytes(content[: content.index(b"(AFIB") - 4])
    with pytest.raises(BlocknasError, match=r"s1\.atr is truncated"):
        list_windows(tmp_path, label="rhythm")
    assert len(list_windows(tmp_path, label="rhythm", drop_bad=True)[0]) <= 5


def test_wfdb_annotations_are_read_beside_an_edf_copy(tmp_path):
    write_wfdb_annotations(tmp_path, [128, 256], "NV")
    write_edf(tmp_path, "s1", Content())
    assert list_windows(tmp_path)[0] == [(2, "N"), (4, "V")]
    (tmp_path / "s1.atr").rename(tmp_path / "s1.qrs")
    assert list_windows(tmp_path, annotator="qrs")[0] == [(2, "N"), (4, "V")]


def write_e4_sensor(directory, sensor, start, rows, newline="\n"):
    (directory / "s1").mkdir(exist_ok=True)
    (directory / f"s1/{sensor}.csv").write_bytes(newline.join([start, "4.0", *rows, ""]).encode())
    (directory / "e.csv").write_text("onset,duration,label\n0,10,rest\n")
    return {"events": directory / "e.csv", "window": "2s"}


@pytest.mark.parametrize(("empty_row", "newline"), [("", "\n"), ('""', "\r\n"), ("", "\r\r\n")])
def test_empty_e4_rows_are_a_gap_in_time(tmp_path, empty_row, newline):
    rows = [empty_row if 8 <= index < 20 else str(index / 4) for index in range(40)]
    options = write_e4_sensor(tmp_path, "EDA", "1600000000.0", rows, newline)
    (subject,), _, notes = read_windows(tmp_path, **options)
    assert subject.times.tolist() == subject.signals[:, 0, 0].tolist() == [0, 5, 7]
    assert "12 samples: an empty row" in notes


@pytest.mark.parametrize("start", ["2020-09-13 14:26:42+02:00", "2020-09-13T12:26:42Z", "2020-09-13 07:26:42 -0500"])
def test_e4_start_may_have_a_time_zone(tmp_path, start):
    write_e4_sensor(tmp_path, "EDA", "1600000000.0", [str(index / 4) for index in range(40)])
    options = write_e4_sensor(tmp_path, "TEMP", start, [str(2 + index / 4) for index in range(32)])
    (subject,), _, _ = read_windows(tmp_path, **options)
    assert subject.signals[:, 0, 0].tolist() == subject.signals[:, 1, 0].tolist() == [2, 4, 6, 8]
