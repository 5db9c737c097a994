"""Compares each reader with the format's library, on generated files and on real data if it is present."""

import dataset_writers
import h5py
import mne
import mne_bids
import numpy as np
import pandas as pd
import pytest
import wfdb
from helpers import REAL_DATA_DIRECTORY, requires_real_data
from scipy.io import savemat
from table_inputs import generate_noise, import_subjects, join_import_notes, preview_import

import blocknas
from blocknas import BlocknasError
from blocknas.data.store import Store

RECORDINGS_DIRECTORY = REAL_DATA_DIRECTORY / "recordings"
mne.set_log_level("error")


def make_stimulus_raw(seed=0):
    """Return 20 s with a nonzero `first_samp`, a stimulus every 2 s, and one bad span."""
    values = 1e-5 * np.random.default_rng(seed).normal(size=(2, 2000))
    raw = mne.io.RawArray(values, mne.create_info(["C3", "C4"], 100, "eeg"), first_samp=250)
    onsets = [*range(1, 19, 2), 6.9]
    return raw.set_annotations(mne.Annotations(onsets, [0] * 9 + [0.4], [*["left", "right"] * 4, "left", "BAD_blink"]))


def make_epochs(raw):
    return mne.Epochs(raw, tmin=-0.2, tmax=0.59, baseline=None, preload=True)


def write_mne_file(raw_or_epochs, path):
    if path.suffix == ".fif":
        raw_or_epochs.save(path)
    else:
        raw_or_epochs.export(path)


@pytest.mark.parametrize("suffix", [".edf", ".bdf", ".vhdr", ".set", "_raw.fif"])
def test_eeg_windows_match_mne_epochs(tmp_path, suffix):
    path = tmp_path / f"s1{suffix}"
    raw = make_stimulus_raw()
    if suffix == ".vhdr":
        import pybv

        events = [{"onset": 100 * onset, "description": 1 + onset // 2 % 2} for onset in range(1, 19, 2)]
        pybv.write_brainvision(
            data=raw.get_data(), sfreq=100, ch_names=raw.ch_names, fname_base="s1", folder_out=tmp_path, events=events
        )
    else:
        write_mne_file(raw, path)
    expected = make_epochs(mne.io.read_raw(path))
    (subject,) = import_subjects(path, tmp_path, window=80, offset=-0.2)
    assert len(subject.signals) == (9 if suffix == ".vhdr" else 8)
    np.testing.assert_array_equal(subject.signals, expected.get_data().astype(np.float32))
    assert [expected.event_id[label] for label in subject.labels] == expected.events[:, 2].tolist()
    info = Store(tmp_path / "out.zarr").info
    assert (info.channels, info.rate_hz, info.options.facts.units) == (["C3", "C4"], 100, {"C3": "V", "C4": "V"})


def test_discontinuous_edf_is_rejected(tmp_path):
    path = tmp_path / "s1.edf"
    make_stimulus_raw().export(path)
    path.write_bytes(path.read_bytes().replace(b"EDF+C", b"EDF+D"))
    assert preview_import(path).subjects[0].windows == 8
    path.write_bytes(path.read_bytes().replace(b"+19\x14\x14", b"+79\x14\x14"))
    with pytest.raises(BlocknasError, match="with gaps"):
        preview_import(path)


def test_trigger_channel_is_read_as_events_only(tmp_path):
    triggers = np.zeros(2000)
    triggers[[300, 900]] = 3, 5
    info = mne.create_info(["C3", "STI 014"], 100, ["eeg", "stim"])
    mne.io.RawArray([generate_noise(2000), triggers], info, first_samp=70).save(tmp_path / "s1_raw.fif")
    (subject,) = import_subjects(tmp_path / "s1_raw.fif", tmp_path)
    assert (subject.labels.tolist(), subject.times.tolist(), subject.signals.shape[1]) == (["3", "5"], [3, 9], 1)


def test_windows_do_not_cross_concatenation_boundary(tmp_path):
    concatenated = mne.concatenate_raws([make_stimulus_raw(seed).set_annotations(None) for seed in (1, 2)])
    (subject,) = import_subjects(concatenated, tmp_path, window="8s", y=["rest"], subject="s1")
    assert subject.times.tolist() == [0, 8, 20, 28]


@pytest.mark.parametrize("suffix", ["-epo.fif", ".set"])
def test_epoch_files_need_no_window_option(tmp_path, suffix):
    epochs = make_epochs(make_stimulus_raw()).set_annotations(None)
    path = tmp_path / f"s1{suffix}"
    write_mne_file(epochs, path)
    (subject,) = import_subjects(path, tmp_path, window=None)
    np.testing.assert_allclose(subject.signals, epochs.get_data(), rtol=1e-6)
    assert subject.labels.tolist() == ["left", "right", "left", "left", "right", "left", "right", "left"]


def test_in_memory_raw_and_epochs_give_same_windows(tmp_path):
    raws = {name: make_stimulus_raw(seed) for seed, name in enumerate(("anna", "ben"))}
    epochs = [make_epochs(raw) for raw in raws.values()]
    concatenated = mne.concatenate_epochs([subject_epochs.copy().set_annotations(None) for subject_epochs in epochs])
    concatenated.metadata = pd.DataFrame({"subject": np.repeat(list(raws), 8)})
    inputs = [(raws, {"window": 80, "offset": -0.2}), (epochs, {"subject": list(raws)}), (concatenated, {})]
    infos = [blocknas.preview(data, **options) for data, options in inputs]
    assert infos[0].subjects == infos[1].subjects == infos[2].subjects
    for info in infos:
        assert (info.rate_hz, info.channels, info.classes) == (100, ["C3", "C4"], ["left", "right"])
    with pytest.raises(BlocknasError, match="need their subjects"):
        blocknas.preview(epochs)


def test_bids_reads_subjects_sessions_events_and_groups(tmp_path):
    root = tmp_path / "bids"
    for seed, (subject, session) in enumerate([("01", "a"), ("01", "b"), ("02", "a")]):
        path = mne_bids.BIDSPath(subject=subject, session=session, task="move", root=root, datatype="eeg")
        mne_bids.write_raw_bids(make_stimulus_raw(seed), path, allow_preload=True, format="BrainVision")
    (root / "derivatives/sub-03/eeg").mkdir(parents=True)
    make_stimulus_raw().save(root / "derivatives/sub-03/eeg/sub-03_task-move_eeg.fif")
    first, second = import_subjects(root, tmp_path, window=80, offset=-0.2)
    assert (first.id, len(first.signals), second.id) == ("01", 16, "02")
    assert first.files[-1] == "sub-01/ses-b/eeg/sub-01_ses-b_task-move_eeg.vhdr"
    np.testing.assert_array_equal(
        second.signals, make_epochs(mne_bids.read_raw_bids(path)).get_data().astype(np.float32)
    )
    (root / "participants.tsv").write_text("participant_id\tgroup\nsub-01\till\nsub-02\twell\n")
    info = preview_import(root, window="2s", labels=root / "participants.tsv")
    assert [subject.class_windows for subject in info.subjects] == [{"ill": 18}, {"well": 9}]


def write_wfdb_record(path, values, unit="mV", **options):
    annotations = wfdb.Annotation(
        path.name, "atr", np.array([0, 100, 200, 300]), list("+NVN"), aux_note=["(AFIB", "", "", ""]
    )
    names = [f"lead{number}" for number in range(len(values))]
    arguments = {"fs": 100, "kind": "physical", "formats": "16", "channel_names": names, "units": [unit] * len(names)}
    wfdb.write_signals(path, values if options else values.T, annotations={"atr": annotations}, **arguments, **options)


def test_wfdb_reads_beats_or_rhythms_in_one_unit(tmp_path):
    values = generate_noise(2, 1, 400)
    write_wfdb_record(tmp_path / "100", values[0])
    write_wfdb_record(tmp_path / "101", 1000 * values[1], "uV")
    assert preview_import(tmp_path, label="rhythm", window="1s").subjects[0].class_windows == {"AFIB": 4}
    for subject, expected in zip(import_subjects(tmp_path, tmp_path, offset=-0.04), values, strict=True):
        assert subject.labels.tolist() == list("NVN")
        np.testing.assert_allclose(subject.signals[1], expected[:, 196:204], atol=1e-3)


def test_wfdb_resamples_channels_to_highest_rate(tmp_path):
    high_rate_signal = generate_noise(800)
    write_wfdb_record(tmp_path / "100", [np.sin(np.arange(400) / 20), high_rate_signal], samples_per_frame=[1, 2])
    (subject,) = import_subjects(tmp_path, tmp_path)
    np.testing.assert_allclose(
        subject.signals[0], [np.sin(np.arange(200, 208) / 40), high_rate_signal[200:208]], atol=2e-3
    )


@pytest.mark.parametrize(
    "make_variables",
    [
        lambda X, y, subject_ids: {"X": X, "y": y[:, None], "subject": subject_ids.astype(object), "fs": 64},
        lambda X, y, subject_ids: {"data": np.moveaxis(X, 0, 2), "labels": y, "subjects": subject_ids, "srate": 64},
        lambda X, y, subject_ids: {
            "study": {"X": X, "y": y, "subject": subject_ids.astype(object), "sampling_rate_hz": 64}
        },
    ],
    ids=["cells and columns", "trials last and padded text", "a struct"],
)
def test_matlab_files_are_read_like_npz(tmp_path, make_variables):
    X = generate_noise(6, 2, 32)
    y = np.array([1.0, 2] * 3)
    subject_ids = np.repeat(["s1", "s10"], 3)
    savemat(tmp_path / "all.mat", make_variables(X, y, subject_ids))
    info = blocknas.preview(tmp_path / "all.mat")
    assert (info.subjects, info.rate_hz) == (blocknas.preview(X, y=y, subject=subject_ids).subjects, 64)


def test_matlab_version_7_3_is_read(tmp_path):
    X = generate_noise(6, 2, 32)
    with h5py.File(tmp_path / "all.mat", "w", userblock_size=512) as file:
        for name, values in {"X": X, "y": [[1.0, 2] * 3], "subject": [[1.0] * 3 + [2] * 3]}.items():
            file.create_dataset(name, data=np.transpose(values)).attrs["MATLAB_class"] = np.bytes_("double")
    with (tmp_path / "all.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_allclose(
        import_subjects(tmp_path / "all.mat", tmp_path, window=None)[1].signals, X[3:], rtol=1e-6
    )


def test_e4_sensor_with_later_start_is_aligned(tmp_path):
    dataset = dataset_writers.write_dataset("empatica", tmp_path / "in", duration_seconds=40)
    for directory in dataset.path.glob("s*"):
        np.savetxt(directory / "HR.csv", [1.6e9 + 10, 1, *range(70, 100)], fmt="%.2f")
        (directory / "IBI.csv").write_text("1600000000, IBI\n3.5,0.8\n")
    subject = import_subjects(dataset.path, tmp_path, **dataset.import_options)[0]
    assert subject.times.tolist() == list(range(10, 40))
    np.testing.assert_allclose(subject.signals[:, 2, 0], range(70, 100), atol=0.01)
    np.testing.assert_allclose(subject.signals[:, :2], dataset.expected_windows["s1"][10:], rtol=1e-6)
    assert "IBI.csv" in join_import_notes(Store(tmp_path / "out.zarr").info)
    info = preview_import(dataset.path, exclude="hr,resp", **dataset.import_options)
    assert (info.channels, info.subjects[0].windows) == (["BVP", "EDA"], 40)
    assert "--exclude names 'resp'" in join_import_notes(info)


@requires_real_data
def test_real_edf_files_match_mne(tmp_path):
    for subject in import_subjects(
        RECORDINGS_DIRECTORY / "eegmat", tmp_path, pattern="{subject}_{label}.edf", window="2s"
    ):
        for label in "12":
            expected = mne.make_fixed_length_epochs(
                mne.io.read_raw(RECORDINGS_DIRECTORY / f"eegmat/{subject.id}_{label}.edf"), 2
            )
            np.testing.assert_array_equal(
                subject.signals[subject.labels == label], expected.get_data().astype(np.float32)
            )


@requires_real_data
def test_real_wfdb_records_match_wfdb(tmp_path):
    for subject in import_subjects(RECORDINGS_DIRECTORY / "mitdb", tmp_path, window=256, offset=-0.25):
        values = wfdb.read_record(RECORDINGS_DIRECTORY / "mitdb" / subject.id, layout="uniform").signals.values
        annotations = wfdb.read_annotations(RECORDINGS_DIRECTORY / f"mitdb/{subject.id}.atr")
        beats = [
            (onset, symbol)
            for onset, symbol in zip(annotations.sample, annotations.symbol, strict=True)
            if symbol not in "+~"
        ]
        assert subject.labels.tolist() == [symbol for _, symbol in beats]
        np.testing.assert_array_equal(
            subject.signals, np.float32([values[onset - 90 : onset + 166].T for onset, _ in beats])
        )


@requires_real_data
def test_real_e4_exports_match_numpy(tmp_path):
    events = pd.read_csv(RECORDINGS_DIRECTORY / "e4_events.csv")
    for subject in import_subjects(
        RECORDINGS_DIRECTORY / "e4",
        tmp_path,
        events=RECORDINGS_DIRECTORY / "e4_events.csv",
        window="10s",
        channels="BVP,EDA",
    ):
        bvp, eda = (np.loadtxt(RECORDINGS_DIRECTORY / f"e4/{subject.id}/{name}.csv")[2:] for name in ("BVP", "EDA"))
        spans = events[events.subject == subject.id].itertuples()
        starts = []
        for span in spans:
            starts += [(onset, span.label) for onset in range(span.onset, span.onset + span.duration - 9, 10)]
        assert list(zip(subject.times, subject.labels, strict=True)) == starts
        np.testing.assert_array_equal(
            subject.signals[:, 0], np.float32([bvp[64 * onset :][:640] for onset, _ in starts])
        )
        np.testing.assert_allclose(
            subject.signals[:, 1, ::16], [eda[4 * onset :][:40] for onset, _ in starts], atol=1e-6
        )


@requires_real_data
def test_real_wisdm_files_match_pandas(tmp_path):
    names = ["subject", "label", "time", "x", "y", "z"]
    for subject in import_subjects(RECORDINGS_DIRECTORY / "wisdm", tmp_path, columns=names, window=128):
        paths = (
            RECORDINGS_DIRECTORY / f"wisdm/{sensor}/data_{subject.id}_{sensor}_watch.txt"
            for sensor in ("accel", "gyro")
        )
        merged = pd.merge(*(pd.read_csv(path, names=names, comment=";") for path in paths), on=names[:3])
        for label, rows in merged[merged.label != "S"].groupby("label"):  # part of activity S is at 100 Hz
            expected = rows.to_numpy()[: len(rows) // 128 * 128, 3:].astype(np.float32).reshape(-1, 128, 6)
            np.testing.assert_array_equal(subject.signals[subject.labels == label], expected.swapaxes(1, 2))
