"""Writes one continuous recording, with its annotations and trigger channels, in each format that can hold one."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import edfio
import mne
import numpy as np
import pandas as pd
import wfdb

from blocknas.data.format_detection import open_data
from blocknas.data.options import ImportOptions

RATE_HZ = 64
SECONDS = 20
mne.set_log_level("error")


def make_noise(seed=0, rate_hz=RATE_HZ):
    """Return a channel in microvolts."""
    return 20 * np.random.default_rng(seed).normal(size=SECONDS * rate_hz)


def make_trials(labels, duration=0):
    """Return (onset, duration, label) at 2 s, 4 s and so on."""
    return [(2 * index, duration, label) for index, label in enumerate(labels, 1)]


def make_pulses(codes, idle=0):
    """Return a trigger channel with a pulse of four samples at 2 s, 4 s and so on."""
    samples = np.full(SECONDS * RATE_HZ, float(idle))
    for index, code in enumerate(codes, 1):
        samples[2 * index * RATE_HZ :][:4] = code
    return samples


@dataclass
class Content:
    annotations: list = field(default_factory=list)
    triggers: dict = field(default_factory=dict)  # samples by channel name
    unit: str = "uV"  # how the file spells microvolts
    seed: int = 0

    @property
    def signals(self):
        return {"C3": make_noise(self.seed), "C4": make_noise(self.seed + 1000)}

    def make_raw(self, trigger_type="stim"):
        types = ["eeg", "eeg", *[trigger_type] * len(self.triggers)]
        values = [*(1e-6 * values for values in self.signals.values()), *self.triggers.values()]
        raw = mne.io.RawArray(values, mne.create_info(["C3", "C4", *self.triggers], RATE_HZ, types))
        if self.annotations:
            # Unlike `set_annotations`, this keeps an annotation after the end.
            raw.annotations.append(*zip(*self.annotations, strict=True))
        return raw


def write_edf_signals(path, signals, annotations=(), **header):
    """`signals` has (name, values, unit, rate_hz) for each channel."""
    signal_class, file_class = (edfio.BdfSignal, edfio.Bdf) if path.suffix == ".bdf" else (edfio.EdfSignal, edfio.Edf)
    file_signals = [
        signal_class(values, rate_hz, label=name, physical_dimension="x" * len(unit.encode()))
        for name, values, unit, rate_hz in signals
    ]
    file_annotations = [edfio.EdfAnnotation(onset, duration or None, label) for onset, duration, label in annotations]
    path.parent.mkdir(parents=True, exist_ok=True)
    file_class(file_signals, annotations=file_annotations or None, **header).write(path)
    # edfio writes only ASCII units.
    content = bytearray(path.read_bytes())
    start = 256 + 96 * int(content[252:256])
    content[start : start + 8 * len(signals)] = b"".join(unit.encode().ljust(8) for _, _, unit, _ in signals)
    path.write_bytes(content)
    return path


def write_edf(directory, name, content, suffix=".edf"):
    signals = [(channel, values, content.unit, RATE_HZ) for channel, values in content.signals.items()]
    signals += [(channel, values, "", RATE_HZ) for channel, values in content.triggers.items()]
    return write_edf_signals(directory / f"{name}{suffix}", signals, content.annotations), {}


def write_bdf(directory, name, content):
    return write_edf(directory, name, content, ".bdf")


def write_hypnogram(directory, name, content):
    if content.annotations:
        write_edf_signals(directory / f"{name}-Hypnogram.edf", [], content.annotations)
    write_edf(directory, f"{name}-PSG", Content([], content.triggers, content.unit, content.seed))
    return directory, {}


def write_brainvision(directory, name, content):
    """As MNE exports it: each annotation is a comment, and a trigger channel has no type."""
    path = directory / f"{name}.vhdr"
    with warnings.catch_warnings(action="ignore"):
        Content([], content.triggers, seed=content.seed).make_raw().export(path)
    path.write_text(path.read_text("utf-8").replace(",µV\n", f",{content.unit}\n", 2), "utf-8")
    lines = [
        f"Mk{number}=Comment,{label},{round(onset * RATE_HZ) + 1},{max(round(duration * RATE_HZ), 1)},0\n"
        for number, (onset, duration, label) in enumerate(content.annotations, 2)
    ]
    with path.with_suffix(".vmrk").open("a", encoding="utf-8") as markers:
        markers.writelines(lines)
    return path, {}


def write_eeglab(directory, name, content):
    from eeglabio.raw import export_set

    raw = content.make_raw()
    columns = [list(column) for column in zip(*content.annotations, strict=True)]
    annotations = [columns[2], np.array(columns[0], float), np.array(columns[1], float)] if columns else None
    export_set(str(directory / f"{name}.set"), raw.get_data(), RATE_HZ, raw.ch_names, annotations=annotations)
    return directory / f"{name}.set", {}


def write_fif(directory, name, content):
    content.make_raw().save(directory / f"{name}_raw.fif")
    return directory / f"{name}_raw.fif", {}


def make_raw_object(directory, name, content):
    return content.make_raw(), {"subject": name}


def write_bids_sidecar(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, sep="\t", index=False, na_rep="n/a")


def write_bids(directory, name, content):
    (directory / "dataset_description.json").write_text("{}")
    stem = directory / f"sub-{name}/eeg/sub-{name}_task-cue"
    events = pd.DataFrame(content.annotations, columns=["onset", "duration", "trial_type"])
    write_bids_sidecar(stem.with_name(f"{stem.name}_events.tsv"), events)
    write_edf(stem.parent, f"{stem.name}_eeg", Content([], content.triggers, content.unit, content.seed))
    return directory, {}


def write_event_table(directory, content):
    if not content.annotations:
        return {}
    pd.DataFrame(content.annotations, columns=["onset", "duration", "label"]).to_csv(directory / "e.csv", index=False)
    return {"events": directory / "e.csv"}


def write_wfdb(directory, name, content):
    channels = content.signals | content.triggers
    units = [content.unit] * 2 + ["NU"] * len(content.triggers)
    values = np.column_stack(list(channels.values()))
    wfdb.write_signals(
        directory / name, values, fs=RATE_HZ, kind="physical", formats="16", channel_names=list(channels), units=units
    )
    return directory / f"{name}.hea", write_event_table(directory, content)


def write_table(directory, name, content):
    table = pd.DataFrame({"time": np.arange(SECONDS * RATE_HZ) / RATE_HZ, **content.signals, **content.triggers})
    table.to_csv(directory / f"{name}.csv", index=False)
    return directory / f"{name}.csv", write_event_table(directory, content)


def write_empatica(directory, name, content):
    (directory / name).mkdir()
    for sensor, values in zip(("BVP", "EDA"), content.signals.values(), strict=True):
        np.savetxt(directory / name / f"{sensor}.csv", [1.6e9, RATE_HZ, *values], fmt="%.4f")
    return directory / name, write_event_table(directory, content)


# Each writer returns the source to import and the options that it needs.
RECORDING_WRITERS = {
    "edf": write_edf,
    "bdf": write_bdf,
    "hypnogram": write_hypnogram,
    "brainvision": write_brainvision,
    "eeglab": write_eeglab,
    "fif": write_fif,
    "raw": make_raw_object,
    "bids": write_bids,
    "wfdb": write_wfdb,
    "table": write_table,
    "empatica": write_empatica,
}


def read_windows(source, subject=None, **options):
    """Return the subjects, the channels and the notes of an import, without writing a store."""
    if isinstance(source, Path) and subject:
        options["subject"] = subject
    opened = open_data(source, ImportOptions(**{"window": "1s"} | options), subject=subject)
    subjects = list(opened.subjects)
    return subjects, opened.channels, " ".join(opened.import_log.format_messages())


def list_windows(source, **options):
    """Return (time, label) of each window, and the notes."""
    subjects, _, notes = read_windows(source, **options)
    pairs = [pair for data in subjects for pair in zip(data.times.tolist(), data.labels.tolist(), strict=True)]
    return pairs, notes


def make_epochs(tmin=0.0, sample_count=RATE_HZ, seed=0, channels=("C3", "C4"), **metadata):
    """Return eight epochs, `left` and `right` in turn. Channel 0 holds the time from the event, plus noise."""
    events = np.column_stack([np.arange(1, 9) * 4 * RATE_HZ, np.zeros(8, int), 1 + np.arange(8) % 2])
    values = 1e-3 * np.random.default_rng(seed).normal(size=(8, len(channels), sample_count))
    values[:, 0] += tmin + np.arange(sample_count) / RATE_HZ
    info = mne.create_info(list(channels), RATE_HZ, "eeg")
    table = pd.DataFrame(metadata) if metadata else None
    return mne.EpochsArray(values, info, events, tmin, {"left": 1, "right": 2}, metadata=table)
