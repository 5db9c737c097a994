"""A bounded stand-in for a run's data, on which fits take as long as they would on as many real windows."""

import math
import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from blocknas.data.dataset import open_subjects
from blocknas.data.source import Array
from blocknas.data.store import Store
from blocknas.search.fitter import ModelFitter
from blocknas.search.run_dataset import create_subject_windows
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import synchronize_device
from blocknas.training.feature_tables import (
    EVALUATION_VARIANT,
    FeatureExtractorProtocol,
    WindowVariant,
)
from blocknas.training.subject_windows import LazyWindows, SubjectWindows
from blocknas.training.table_storage import MemoryBudget, TableStorage
from blocknas.training.window_dataset import WindowDataset

# Enough windows for a ridge head to reach its default number of landmarks, beyond which its cost is linear.
_MAX_WINDOW_COUNT = 9000
_MAX_SUBJECT_COUNT = 60
_MAX_RESIDENT_SIGNAL_BYTES = 2**28
_MAX_READ_BYTES = 2**25  # of real windows, which the sample repeats


def read_clock(device: torch.device) -> float:
    """On a CPU, return CPU time, which other programs disturb less than wall time."""
    synchronize_device(device)
    return time.process_time() if device.type == "cpu" else time.perf_counter()


class SampleDataset(WindowDataset):
    """Computes the features of one batch only. Every row of a feature table is a noisy copy of one of those."""

    def __init__(self, subjects: list[SubjectWindows], crop: tuple[int, int], device: torch.device) -> None:
        window_count = sum(len(subject.labels) for subject in subjects)
        storage = TableStorage(signal_budget=MemoryBudget(_MAX_RESIDENT_SIGNAL_BYTES))
        super().__init__(subjects, window_count, crop, device, storage)
        self.last_extractor: FeatureExtractorProtocol | None = None
        self._last_table = torch.empty(0)

    @torch.no_grad()
    def get_features(
        self, extractor: FeatureExtractorProtocol, variants: tuple[WindowVariant, ...] = (EVALUATION_VARIANT,)
    ) -> Tensor:
        if extractor is not self.last_extractor:
            self._last_table = self._create_table(extractor)
            self.last_extractor = extractor
        return self._last_table[:, None].expand(-1, len(variants), -1)

    def _read_typical_batch(self) -> Tensor:
        subject_size = len(self.labels) / len(self.subject_rows)
        return self.signals.read_crops(slice(0, min(self.chunk_size, round(subject_size))), -1)

    def _create_table(self, extractor: FeatureExtractorProtocol) -> Tensor:
        features = extractor(self._read_typical_batch())
        table = features.index_select(0, torch.arange(len(self.labels), device=self.device) % len(features))
        return table.mul_(torch.empty_like(table).uniform_(0.5, 1.5))

    @torch.no_grad()
    def time_extractor(self, extractor: FeatureExtractorProtocol) -> float:
        """Return the seconds per window."""
        windows = self._read_typical_batch()
        extractor(windows)  # the first call also allocates memory and plans kernels
        start_time = read_clock(self.device)
        extractor(windows)
        return (read_clock(self.device) - start_time) / len(windows)


def _resize_subject(subject: SubjectWindows, window_count: int, real_windows: Array) -> SubjectWindows:
    indices = np.arange(window_count) * len(subject.labels) // window_count
    mask = np.ones(window_count, bool)
    _, channel_count, length = subject.signals.shape
    signals = LazyWindows((window_count, channel_count, length), lambda rows: real_windows[rows % len(real_windows)])
    return replace(
        subject,
        signals=signals,
        labels=subject.labels[indices],
        window_indices=subject.window_indices[indices],
        train_mask=mask,
        test_mask=mask,
        calibration_mask=None,
    )


def create_sample_fitter(run: RunDirectory, device: torch.device) -> tuple[ModelFitter, SampleDataset]:
    """Return a fitter for a run like `run`, with fewer subjects and windows if it has many. It writes no file."""
    data_info = run.data_info
    subject_count = min(len(run.subjects), _MAX_SUBJECT_COUNT)
    subject_ids = [run.subjects[index * len(run.subjects) // subject_count] for index in range(subject_count)]
    fraction = min(1, _MAX_WINDOW_COUNT / data_info.count_training_windows(subject_ids))
    subject_infos = {}
    for subject_id in subject_ids:
        subject_info = data_info.subjects[subject_id]
        counts = dict.fromkeys(("windows", "fit_windows"), math.ceil(fraction * subject_info.fit_windows))
        subject_infos[subject_id] = subject_info.model_copy(update=counts)
    sample_info = data_info.model_copy(update={"subjects": subject_infos})

    stored_subjects = list(open_subjects(Store(run.store_path), sample_info))
    read_count = 1 + _MAX_READ_BYTES // stored_subjects[0].stored_signals.window_bytes
    real_windows = stored_subjects[0].read_signals(slice(read_count))
    subjects = [
        _resize_subject(create_subject_windows(run, subject), subject_infos[subject.id].windows, real_windows)
        for subject in stored_subjects
    ]
    dataset = SampleDataset(subjects, (data_info.window, data_info.shift_step), device)
    fitter = ModelFitter(RunDirectory(run.path, run.manifest.model_copy(update={"data": sample_info})), device)
    fitter.dataset = dataset
    return fitter, dataset
