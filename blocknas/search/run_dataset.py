"""The `WindowDataset` of a run, which reads the run's store and shares the run's feature cache."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from blocknas import __version__
from blocknas.config import host_resources
from blocknas.data.dataset import open_subjects, split_calibration
from blocknas.data.source import Array
from blocknas.data.store import Store
from blocknas.data.stored_subject import StoredSubject
from blocknas.errors import BlocknasError
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.feature_cache import FeatureCache
from blocknas.training.streamed_tables import Indices
from blocknas.training.subject_windows import LazyWindows, SubjectWindows
from blocknas.training.table_storage import MemoryBudget, TableStorage
from blocknas.training.window_dataset import WindowDataset


class StoreReadError(BlocknasError, OSError):
    """As an OSError it stops the run. Any other error in the fit of a custom network would fail only its trial."""


def _read_signals(subject: StoredSubject, indices: Indices) -> Array:
    try:
        return subject.read_signals(indices)
    except BlocknasError as error:
        raise StoreReadError(str(error)) from None


def create_subject_windows(run: RunDirectory, subject: StoredSubject) -> SubjectWindows:
    data_info = run.data_info
    if data_info.is_regression:
        labels = subject.labels.astype(float)
    else:
        class_to_index = {label: index for index, label in enumerate(data_info.classes)}
        labels = np.array([class_to_index[label] for label in subject.labels.tolist()])
    calibration_mask, test_mask = split_calibration(subject.test_mask, run.config.protocol.adapt)
    return SubjectWindows(
        subject.id,
        LazyWindows(subject.shape, partial(_read_signals, subject)),
        labels,
        subject.window_indices,
        subject.train_mask,
        test_mask,
        calibration_mask,
        data_info.subjects[subject.id].digest,
    )


def create_table_storage(run: RunDirectory, cache_directory: Path | None) -> TableStorage:
    data_info = run.data_info
    selection = (data_info.classes, data_info.merged, data_info.channels, run.config.protocol.adapt)
    namespace = repr((__version__, torch.__version__, selection))
    cache = FeatureCache(cache_directory, namespace) if cache_directory else None
    signal_bytes, feature_bytes = host_resources.get_resident_limits()
    return TableStorage(cache, MemoryBudget(signal_bytes), MemoryBudget(feature_bytes))


def create_run_dataset(run: RunDirectory, device: torch.device, cache_directory: Path | None) -> WindowDataset:
    data_info = run.data_info
    subjects = [create_subject_windows(run, subject) for subject in open_subjects(Store(run.store_path), data_info)]
    crop = (data_info.window, data_info.shift_step)
    return WindowDataset(subjects, data_info.window_count, crop, device, create_table_storage(run, cache_directory))
