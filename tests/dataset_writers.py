"""Writes the same signals in every supported format, for the readers' tests and benchmark."""

import itertools
import json
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from generated_biovid import write_biovid_dataset

RATE_HZ = 64
CHANNELS = ["C3", "C4"]


@dataclass
class GeneratedDataset:
    path: object
    import_options: dict = field(default_factory=dict)
    # One-second windows by subject id. The first half of the windows is labelled `rest`, and the second `task`.
    expected_windows: dict | None = None
    file_to_truncate: object = None
    tolerance: float = 1e-6  # the format's quantisation error, relative to the largest value


def generate_signals(subject_count, duration_seconds):
    for index in range(subject_count):
        yield (
            f"s{index + 1}",
            1e-5 * np.random.default_rng(index).normal(size=(len(CHANNELS), duration_seconds * RATE_HZ)),
        )


def split_into_windows(values):
    return values.reshape(len(values), -1, RATE_HZ).swapaxes(0, 1)


def make_expected_windows(subject_count, duration_seconds):
    return {
        subject_id: split_into_windows(values)
        for subject_id, values in generate_signals(subject_count, duration_seconds)
    }


def make_named_arrays(subject_count, duration_seconds):
    windows_by_subject = make_expected_windows(subject_count, duration_seconds)
    y = np.tile(np.repeat(["rest", "task"], duration_seconds // 2), subject_count)
    return {
        "X": np.concatenate(list(windows_by_subject.values())),
        "y": y,
        "subject": np.repeat(list(windows_by_subject), duration_seconds),
        "channels": CHANNELS,
    }


def write_arrays(directory, subject_count, duration_seconds):
    np.savez(directory / "all.npz", **make_named_arrays(subject_count, duration_seconds))
    return GeneratedDataset(
        directory / "all.npz", {}, make_expected_windows(subject_count, duration_seconds), directory / "all.npz"
    )


def write_matlab(directory, subject_count, duration_seconds):
    from scipy.io import savemat

    savemat(directory / "all.mat", make_named_arrays(subject_count, duration_seconds))
    return GeneratedDataset(
        directory / "all.mat", {}, make_expected_windows(subject_count, duration_seconds), directory / "all.mat"
    )


def write_recordings(directory, subject_count, duration_seconds):
    for subject_id, values in generate_signals(subject_count, duration_seconds):
        columns = {"time": np.arange(duration_seconds * RATE_HZ) / RATE_HZ, **dict(zip(CHANNELS, values, strict=True))}
        table = pd.DataFrame(columns | {"label": np.repeat(["rest", "task"], duration_seconds * RATE_HZ // 2)})
        table.to_csv(directory / f"{subject_id}.csv", index=False, float_format="%.10g")
    return GeneratedDataset(
        directory, {"window": "1s"}, make_expected_windows(subject_count, duration_seconds), directory / "s2.csv"
    )


def make_mne_raw(values, duration_seconds):
    import mne

    raw = mne.io.RawArray(values, mne.create_info(CHANNELS, RATE_HZ, "eeg"), verbose="error")
    return raw.set_annotations(mne.Annotations([0, duration_seconds / 2], duration_seconds / 2, ["rest", "task"]))


def write_eeg(directory, subject_count, duration_seconds):
    for subject_id, values in generate_signals(subject_count, duration_seconds):
        make_mne_raw(values, duration_seconds).export(directory / f"{subject_id}.edf", verbose="error")
    return GeneratedDataset(
        directory, {"window": "1s"}, make_expected_windows(subject_count, duration_seconds), directory / "s2.edf", 1e-4
    )


def write_bids(directory, subject_count, duration_seconds):
    (directory / "dataset_description.json").write_text(json.dumps({"Name": "generated", "BIDSVersion": "1.9.0"}))
    for subject_id, values in generate_signals(subject_count, duration_seconds):
        stem = directory / f"sub-{subject_id}/eeg/sub-{subject_id}_task-a"
        stem.parent.mkdir(parents=True)
        make_mne_raw(values, duration_seconds).set_annotations(None).export(f"{stem}_eeg.edf", verbose="error")
        events = {"onset": [0, duration_seconds / 2], "duration": duration_seconds / 2, "trial_type": ["rest", "task"]}
        pd.DataFrame(events).to_csv(f"{stem}_events.tsv", sep="\t", index=False)
    file_to_truncate = directory / "sub-s2/eeg/sub-s2_task-a_eeg.edf"
    return GeneratedDataset(
        directory, {"window": "1s"}, make_expected_windows(subject_count, duration_seconds), file_to_truncate, 1e-4
    )


def write_wfdb(directory, subject_count, duration_seconds):
    import wfdb

    for subject_id, values in generate_signals(subject_count, duration_seconds):
        annotations = wfdb.Annotation(
            subject_id, "atr", np.array([0, duration_seconds * RATE_HZ // 2]), ["+", "+"], aux_note=["(rest", "(task"]
        )
        wfdb.write_signals(
            directory / subject_id,
            values.T,
            fs=RATE_HZ,
            kind="physical",
            formats="16",
            channel_names=CHANNELS,
            units=["V", "V"],
            annotations={"atr": annotations},
        )
    return GeneratedDataset(
        directory, {"window": "1s"}, make_expected_windows(subject_count, duration_seconds), directory / "s2.dat", 1e-4
    )


def write_empatica(directory, subject_count, duration_seconds):
    events = []
    for subject_id, values in generate_signals(subject_count, duration_seconds):
        (directory / subject_id).mkdir()
        for sensor, row in zip(("BVP", "EDA"), values, strict=True):
            pd.Series([1.6e9, RATE_HZ, *row]).to_csv(
                directory / subject_id / f"{sensor}.csv", index=False, header=False, float_format="%.10g"
            )
        events += [
            (subject_id, 0, duration_seconds / 2, "rest"),
            (subject_id, duration_seconds / 2, duration_seconds / 2, "task"),
        ]
    pd.DataFrame(events, columns=["subject", "onset", "duration", "label"]).to_csv(directory / "e.csv", index=False)
    return GeneratedDataset(
        directory,
        {"window": "1s", "events": directory / "e.csv"},
        make_expected_windows(subject_count, duration_seconds),
        directory / "s2/EDA.csv",
    )


def write_biovid(directory, subject_count, duration_seconds):
    write_biovid_dataset(directory, subject_count, files_per_class=max(1, duration_seconds // 30))
    return GeneratedDataset(directory, file_to_truncate=next(directory.glob("*/*/*.csv")))


def write_biovid_authors(directory, subject_count, duration_seconds):
    rng = np.random.default_rng(0)
    for split, sensor in itertools.product(("Train", "Test"), ("GSR", "ECG", "EMG")):
        sensor_directory = directory / split / sensor
        sensor_directory.mkdir(parents=True)
        for index in range(subject_count):
            np.save(sensor_directory / f"s{index + 1}_label.npy", np.arange(duration_seconds // 2) % 5)
            np.save(sensor_directory / f"s{index + 1}_data.npy", rng.normal(size=(duration_seconds // 2, 1152, 1)))
    return GeneratedDataset(directory, file_to_truncate=directory / "Test/ECG/s2_data.npy")


def write_painmonit(directory, subject_count, duration_seconds):
    rows = np.arange(subject_count * duration_seconds)
    np.save(directory / "X.npy", np.random.default_rng(0).normal(size=(len(rows), 2500, 6, 1)))
    np.save(directory / "y_heater.npy", np.eye(6)[rows % 6])
    np.save(directory / "subjects.npy", rows // duration_seconds)
    return GeneratedDataset(directory, file_to_truncate=directory / "X.npy")


WRITERS = {
    "painmonit": write_painmonit,
    "arrays": write_arrays,
    "matlab": write_matlab,
    "biovid": write_biovid,
    "biovid-authors": write_biovid_authors,
    "bids": write_bids,
    "eeg": write_eeg,
    "wfdb": write_wfdb,
    "empatica": write_empatica,
    "recordings": write_recordings,
}


def write_dataset(layout, directory, subject_count=3, duration_seconds=8):
    directory.mkdir()
    return WRITERS[layout](directory, subject_count, duration_seconds)
