"""BioVid in the layout of the paper's authors: windows in `Train` are for training, and those in `Test` are scored."""

import itertools
import re
from pathlib import Path

import numpy as np

from blocknas.data.numpy_files import open_npz, read_npy
from blocknas.data.options import ImportOptions
from blocknas.data.readers.arrays import convert_labels_to_strings
from blocknas.data.readers.biovid import list_part_directories
from blocknas.data.source import (
    Array,
    DataSource,
    SubjectData,
    find_child_path,
    get_natural_sort_key,
    list_visible_entries,
)
from blocknas.data.windowing.presegmented import preprocess_source
from blocknas.errors import BlocknasError, format_list

CHANNELS = ["gsr", "ecg", "emg"]
RATE_HZ = 256
_FILE_NAME_PATTERN = re.compile(r"(?P<subject>.+)_(?P<kind>data|label)\.np[yz]", re.IGNORECASE)


def _find_channel_directory(root: Path, split: str, channel: str) -> Path | None:
    return find_child_path(find_child_path(root, split) or root / split, channel)


class _ChannelFiles:
    """The files of one channel in one split, keyed by subject id and kind ("data" or "label")."""

    def __init__(self, root: Path, split: str, channel: str) -> None:
        directory = _find_channel_directory(root, split, channel)
        if directory is None:
            raise BlocknasError(f"{root} has no directory {split}/{channel.upper()}.")
        self.directory = directory
        self.files: dict[tuple[str, str], Path] = {}
        # An .npz file sorts after the .npy file of the same name, and so replaces it.
        for file in list_visible_entries(directory):
            match = _FILE_NAME_PATTERN.fullmatch(file.name)
            if match:
                self.files[match["subject"], match["kind"].lower()] = file

    def check_complete(self, subject_ids: list[str]) -> None:
        expected_keys = itertools.product(subject_ids, ("data", "label"))
        missing_names = ["_".join(key) for key in expected_keys if key not in self.files]
        if missing_names:
            raise BlocknasError(f"{self.directory} lacks {format_list(missing_names)}.")

    def read_array(self, subject_id: str, kind: str) -> Array:
        file = self.files[subject_id, kind]
        if file.suffix.lower() == ".npy":
            return read_npy(file)
        loaders = open_npz(file)
        if "data" not in loaders and len(loaders) != 1:
            raise BlocknasError(f"{file} must hold `data` or one array, but holds {format_list(loaders)}.")
        name = "data" if "data" in loaders else next(iter(loaders))
        return loaders[name]()

    def read_labels(self, subject_id: str) -> Array:
        return convert_labels_to_strings(self.read_array(subject_id, "label"), f"The label array of {subject_id}")


def _read_split(channels: list[_ChannelFiles], subject_id: str, window_length: int | None) -> tuple[Array, Array]:
    """Return windows × channels × samples, and the labels. The first channel sets `window_length` if it is None."""
    labels = channels[0].read_labels(subject_id)
    signals = []
    for channel in channels:
        data = channel.read_array(subject_id, "data")
        if not np.array_equal(channel.read_labels(subject_id), labels):
            raise BlocknasError(
                f"The labels of {subject_id} differ between {channels[0].directory} and {channel.directory}."
            )
        if not window_length:
            window_length = data.shape[1] if data.ndim > 1 else 0
        expected_shape = (len(labels), window_length)
        if data.shape not in (expected_shape, (*expected_shape, 1)) or data.dtype.kind not in "iuf":
            raise BlocknasError(
                f"{channel.files[subject_id, 'data']} holds {data.dtype} {data.shape}, not {len(labels)} windows of "
                f"{window_length} samples."
            )
        signals.append(data.reshape(expected_shape))
    return np.stack(signals, axis=1), labels


def find_datasets(path: Path) -> list[Path]:
    if any(_find_channel_directory(path, split, "GSR") for split in ("Train", "Test")):
        return [path]
    return [dataset for directory in list_part_directories(path) for dataset in find_datasets(directory)]


def read_dataset(root: Path, options: ImportOptions) -> DataSource:
    test_channels = [_ChannelFiles(root, "Test", channel) for channel in CHANNELS]
    train_channels = [_ChannelFiles(root, "Train", channel) for channel in CHANNELS]
    all_channels = test_channels + train_channels
    keys = itertools.chain.from_iterable(channel.files for channel in all_channels)
    subject_ids = sorted({subject_id for subject_id, _ in keys}, key=get_natural_sort_key)
    for channel in all_channels:
        channel.check_complete(subject_ids)

    def read_subject(subject_id: str) -> SubjectData:
        test_signals, test_labels = _read_split(test_channels, subject_id, None)
        train_signals, train_labels = _read_split(train_channels, subject_id, test_signals.shape[2])
        window_counts = [len(test_labels), len(train_labels)]
        test_mask = np.repeat([True, False], window_counts)
        files = [channels[0].files[subject_id, "data"] for channels in (test_channels, train_channels)]
        relative_paths = np.array([file.relative_to(root).as_posix() for file in files], object)
        return SubjectData(
            subject_id,
            np.concatenate([test_signals, train_signals]),
            np.concatenate([test_labels, train_labels]),
            train_mask=~test_mask,
            test_mask=test_mask,
            files=np.repeat(relative_paths, window_counts),
            rows=np.concatenate([1 + np.arange(count) for count in window_counts]),
        )

    class_names = {str(level): f"T{level}" for level in range(5)}
    subjects = map(read_subject, subject_ids)
    source = DataSource("biovid-authors", CHANNELS, RATE_HZ, len(subject_ids), subjects, class_names, options=options)
    return preprocess_source(source, len(CHANNELS))
