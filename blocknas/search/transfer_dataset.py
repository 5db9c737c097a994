"""The transfer set of a run as a `WindowDataset`, with each subject's augmented windows under that subject's id.

The number of a subject's transfer windows depends only on public dimensions and on that subject's own windows.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blocknas.config.settings import ExperimentConfig
from blocknas.protocol import derive_seed
from blocknas.storage.atomic_files import compute_sha256
from blocknas.training.subject_windows import LazyWindows, SubjectWindows
from blocknas.training.transfer_set import AUGMENTATIONS, generate_transfer_windows
from blocknas.training.window_dataset import WindowDataset

_WINDOWS_PER_EPOCH = 4500  # of all subjects, for each of `search.epochs`
_MAX_COPIES_PER_EPOCH = 5  # of one window
_MAX_VALUE_COUNT = 2**28  # of the transfer set, unless the data itself is larger
_GENERATION_BATCH_SIZE = 256  # a multiple of len(AUGMENTATIONS)


@dataclass(frozen=True)
class TransferDataset:
    dataset: WindowDataset  # its labels are its row numbers, by which a student looks up its targets
    labels: Tensor  # by row, the label of the window that it was generated from


class _SubjectGenerator:
    """Generates one subject's transfer windows in batches, each from its own seed.

    Under `protocol.adapt`, they are followed by the subject's calibration windows, so that they are scaled alike.
    """

    def __init__(
        self, subject: SubjectWindows, labels: Tensor, crop_starts: range, window_count: int, seed: int
    ) -> None:
        self._subject = subject
        self._labels = labels
        self._crop_starts = torch.tensor(crop_starts)
        self._crop_length = subject.signals.shape[2] - crop_starts[-1]
        self._seed = seed
        train_indices = np.flatnonzero(subject.train_mask)
        self._window_count = window_count
        rng = np.random.default_rng(seed)
        passes = [rng.permutation(train_indices) for _ in range(math.ceil(self._window_count / len(train_indices)))]
        calibration_indices = np.flatnonzero([] if subject.calibration_mask is None else subject.calibration_mask)
        self._source_indices = np.concatenate([np.concatenate(passes)[: self._window_count], calibration_indices])
        self.labels = labels[torch.from_numpy(self._source_indices)]

    def _generate_batch(self, start: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(self._seed, start))
        stop = min(start + _GENERATION_BATCH_SIZE, self._window_count)
        source_indices, copy_indices = np.unique(self._source_indices[start:stop], return_inverse=True)
        crops = torch.from_numpy(self._subject.signals[source_indices]).unfold(2, self._crop_length, 1)
        crop_starts = self._crop_starts[torch.randint(len(self._crop_starts), (len(crops),), generator=generator)]
        windows = crops[torch.arange(len(crops)), :, crop_starts]
        return generate_transfer_windows(
            windows, self._labels[torch.from_numpy(source_indices)], torch.from_numpy(copy_indices), generator
        )

    def _read_windows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        windows = np.empty((len(indices), self._subject.signals.shape[1], self._crop_length), np.float32)
        is_generated = indices < self._window_count
        offsets = indices % _GENERATION_BATCH_SIZE
        for start in np.unique((indices - offsets)[is_generated]).tolist():
            is_in_batch = is_generated & (indices - offsets == start)
            windows[is_in_batch] = _generate_batch_cached(self, start).numpy()[offsets[is_in_batch]]
        if not is_generated.all():
            calibration_windows = self._subject.signals[self._source_indices[indices[~is_generated]]]
            windows[~is_generated] = calibration_windows[..., -self._crop_length :]
        return windows

    def create_subject_windows(self, first_row: int) -> SubjectWindows:
        subject = self._subject
        indices = np.arange(len(self._source_indices))
        is_generated = indices < self._window_count
        shape = (len(indices), subject.signals.shape[1], self._crop_length)
        label_digest = compute_sha256(self._labels.numpy().tobytes())
        return SubjectWindows(
            id=subject.id,
            signals=LazyWindows(shape, self._read_windows, is_generated=True),
            labels=first_row + indices,
            window_indices=first_row + indices,
            train_mask=is_generated,
            test_mask=is_generated,
            calibration_mask=None if subject.calibration_mask is None else ~is_generated,
            digest=repr((subject.digest, label_digest, self._seed, self._window_count, self._crop_starts.tolist())),
        )


# Windows are requested in consecutive ranges, which need not end where a batch does.
_generate_batch_cached = lru_cache(maxsize=1)(_SubjectGenerator._generate_batch)


def count_transfer_windows(config: ExperimentConfig, window_size: int, subject_count: int, train_count: int) -> int:
    """Return the number of transfer windows of a subject with `train_count` training windows of `window_size` values.

    Longer training gets more of them. Subjects get equal numbers, unless theirs are too few or too many for that.
    """
    total_count = min(_WINDOWS_PER_EPOCH * config.search_epochs, _MAX_VALUE_COUNT // window_size)
    count = min(
        max(total_count // subject_count, train_count), _MAX_COPIES_PER_EPOCH * config.search_epochs * train_count
    )
    return len(AUGMENTATIONS) * math.ceil(count / len(AUGMENTATIONS))


def create_transfer_dataset(dataset: WindowDataset, config: ExperimentConfig) -> TransferDataset:
    signals = dataset.signals
    labels = dataset.labels.cpu()
    subjects = []
    transfer_labels = []
    row_count = 0
    for subject, rows in zip(signals.subjects, signals.subject_slices, strict=True):
        train_count = int(subject.train_mask.sum())
        window_count = count_transfer_windows(config, math.prod(signals.crop_shape), len(signals.subjects), train_count)
        seed = derive_seed(config.seed, "transfer", subject.id)
        generator = _SubjectGenerator(subject, labels[rows], signals.crop_starts, window_count, seed)
        subjects.append(generator.create_subject_windows(row_count))
        transfer_labels.append(generator.labels)
        row_count += len(generator.labels)
    storage = dataset.storage.create_child("transfer")
    transfer_dataset = WindowDataset(subjects, row_count, (signals.crop_shape[1], 1), dataset.device, storage)
    return TransferDataset(transfer_dataset, torch.cat(transfer_labels))
