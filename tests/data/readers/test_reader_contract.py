"""The contract of all readers.

A new reader needs an entry in `WRITERS` of tests/dataset_writers.py, and a format of continuous recordings also one in
`RECORDING_WRITERS` of tests/recording_writers.py.
"""

import re
import subprocess
import sys

import dataset_writers
import numpy as np
import pytest
from recording_writers import (
    RECORDING_WRITERS,
    Content,
    list_windows,
    make_noise,
    make_pulses,
    make_trials,
    read_windows,
)

import blocknas
from blocknas import BlocknasError
from blocknas.data.format_detection import open_source
from blocknas.data.options import ImportOptions
from blocknas.data.readers import FORMATS, get_reader
from blocknas.data.store import Store


@pytest.fixture(params=FORMATS)
def layout(request):
    return request.param


@pytest.fixture
def dataset(layout, tmp_path):
    return dataset_writers.write_dataset(layout, tmp_path / "in")


def test_reader_detects_format_and_returns_windows(layout, dataset, tmp_path):
    for metadata_file in ("README.txt", "LICENSE.txt", "SHA256SUMS.txt", ".DS_Store"):
        (tmp_path / "in" / metadata_file).write_text("0123 abc\n4567 def\n")
    store = Store(blocknas.import_data(dataset.path, tmp_path / "out.zarr", **dataset.import_options))
    assert (store.info.layout, len(store.info.subjects)) == (layout, 3)
    assert blocknas.preview(dataset.path, **dataset.import_options) == store.info
    if dataset.expected_windows is None:
        return
    for subject in store.to_source().subjects:
        assert subject.labels.tolist() == ["rest"] * 4 + ["task"] * 4
        np.testing.assert_allclose(subject.signals, dataset.expected_windows[subject.id], atol=5e-5 * dataset.tolerance)


def test_reader_rejects_empty_directory(layout, tmp_path):
    assert get_reader(layout).find_datasets(tmp_path) == []
    with pytest.raises(BlocknasError, match=tmp_path.name):
        blocknas.preview(tmp_path, layout=layout, window=8)


def test_reader_applies_preprocessing_options(dataset):
    def read_first_subject(**options):
        source = open_source(dataset.path, ImportOptions(**dataset.import_options, **options))
        return source, next(iter(source.subjects)).signals

    original_source, original_signals = read_first_subject()
    rate_option = {} if original_source.rate_hz else {"rate": dataset_writers.RATE_HZ}
    source, signals = read_first_subject(exclude=original_source.channels[:1], scale=2)
    assert source.channels == original_source.channels[1:]
    np.testing.assert_allclose(signals, 2 * original_signals[:, 1:], rtol=1e-6)
    source, signals = read_first_subject(
        resample=(original_source.rate_hz or dataset_writers.RATE_HZ) / 2, band="1,10", **rate_option
    )
    assert signals.shape == (*original_signals.shape[:2], original_signals.shape[2] // 2)
    assert signals[:, 1].std() < 0.7 * original_signals[:, 1].std()


def test_truncated_file_is_named_in_error_and_leaves_no_store(layout, dataset, tmp_path):
    content = dataset.file_to_truncate.read_bytes()
    truncated = content[: len(content) * 3 // 4]
    # A text file can still be valid signals truncation, so corrupt its last row.
    if layout == "empatica":
        truncated += b"\x01x"
    elif layout == "recordings":
        truncated = truncated.rpartition(b",")[0]
    dataset.file_to_truncate.write_bytes(truncated)
    with pytest.raises(BlocknasError, match=dataset.file_to_truncate.stem):
        blocknas.import_data(dataset.path, tmp_path / "out.zarr", **dataset.import_options)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("layout", "library", "extra"), [("eeg", "mne", "eeg"), ("bids", "mne_bids", "eeg"), ("wfdb", "wfdb", "wfdb")]
)
def test_missing_library_error_names_extra(dataset, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(BlocknasError, match=rf"blocknas\[{extra}\]"):
        blocknas.preview(dataset.path, **dataset.import_options)


def test_importing_readers_loads_no_large_library():
    code = "import sys; from blocknas.data.readers import *; list(map(get_reader, FORMATS)); print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mne", "wfdb", "scipy", "torch", "matplotlib"}.intersection(loaded_modules)


@pytest.mark.parametrize("format_name", RECORDING_WRITERS)
def test_each_event_ends_as_a_window_or_in_a_count(format_name, tmp_path):
    annotations = [
        (1, 0, "edges"),
        (3, 0, "badminton"),
        (5, 1, "tâche"),
        (7, 0, "edges"),  # overlaps the bad span
        (7.25, 0.25, "BAD_blink"),
        (9, 0, "edges"),  # crosses the pause
        (9.5, 0, "EDGE boundary"),
        (11, 0.5, "badminton"),  # shorter than a window
        (13, 0, "practice"),
        (15, 1 / 64, "edges"),  # a marker of one sample
        (19.5, 0, "edges"),  # too near the end
        (25, 0, "edges"),
    ]
    source, options = RECORDING_WRITERS[format_name](tmp_path, "s1", Content(annotations))
    windows, notes = list_windows(source, offset=-0.25, ignore="practice", resample=128, **options)
    assert windows == [(0.75, "edges"), (2.75, "badminton"), (4.75, "tâche"), (14.75, "edges")]
    skipped_counts = re.findall(r"Left out (\d+) (?:event|window)", notes)
    assert len(windows) + sum(map(int, skipped_counts)) == len(annotations)


@pytest.mark.parametrize("format_name", sorted(RECORDING_WRITERS.keys() - {"empatica"}))
@pytest.mark.parametrize("channel", ["STI 014", "Photo"])
def test_trigger_channel_is_no_signal(format_name, channel, tmp_path):
    if channel == "Photo" and format_name in ("wfdb", "table"):
        channel = "TRIG"  # a table of --events is not compared with the channels
    content = Content(make_trials(["left", "right"] * 4), {channel: make_pulses([1, 2] * 4)})
    source, options = RECORDING_WRITERS[format_name](tmp_path, "s1", content)
    (subject,), channels, notes = read_windows(source, **options)
    assert (channels, subject.labels.tolist()) == (["C3", "C4"], ["left", "right"] * 4)
    assert channel in notes


@pytest.mark.parametrize("format_name", sorted(RECORDING_WRITERS.keys() - {"empatica", "table"}))
def test_trigger_channel_gives_events(format_name, tmp_path):
    has_own_annotations = format_name not in ("wfdb", "bids", "hypnogram")
    stray_annotations = [(0.5, 0, "Recording starts")] if has_own_annotations else []
    content = Content(stray_annotations, {"Trigger": make_pulses([1, 2, 200] * 3, idle=255)})
    source, options = RECORDING_WRITERS[format_name](tmp_path, "s1", content)
    windows, notes = list_windows(source, **options)
    assert windows == [(onset, label) for onset, _, label in make_trials(["1", "2", "200"] * 3)]
    assert ("1 event (Recording starts)" in notes) == has_own_annotations


@pytest.mark.parametrize("format_name", ["edf", "bdf", "brainvision", "bids", "wfdb"])
def test_unit_spellings_give_equal_values(format_name, tmp_path):
    units = ["uV", "uv", "UV", "microV"] + ([] if format_name == "wfdb" else ["µV", "μV"])
    for index, unit in enumerate(units):
        RECORDING_WRITERS[format_name](tmp_path, f"s{index}", Content(unit=unit, seed=index))
    (tmp_path / "labels.csv").write_text("subject,label\n" + "".join(f"s{index},rest\n" for index in range(len(units))))
    subjects, _, _ = read_windows(tmp_path, labels=tmp_path / "labels.csv")
    assert len(subjects) == len(units)
    scale = 1 if format_name == "wfdb" else 1e-6
    for index, subject in enumerate(subjects):
        np.testing.assert_allclose(subject.signals[:, 0].ravel() / scale, make_noise(index), atol=0.01)
