"""Streamed and resident tables give the same bits, whatever happens to the cache's files."""

import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from blocknas.training import feature_cache, streamed_tables, table_storage
from blocknas.training.feature_cache import FeatureCache
from blocknas.training.subject_windows import LazyWindows, SubjectWindows
from blocknas.training.table_storage import MemoryBudget, TableStorage
from blocknas.training.window_dataset import AccessTracker, WindowDataset

CPU = torch.device("cpu")
WINDOW_COUNTS = {"a": 23, "b": 7, "c": 12}
CHUNK_COUNT = 3 + 1 + 2


class CountingExtractor:
    def __init__(self, exponent=2):
        self.exponent = exponent
        self.window_count = -3  # its fingerprint takes three windows

    def __call__(self, windows):
        self.window_count += len(windows)
        return torch.cat([windows.pow(self.exponent).mean(2), windows[:, :, 0]], 1)

    def get_amplitude_mask(self):
        return torch.tensor([True, True, False, False])


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(streamed_tables, "_MAX_CHUNK_ROWS", 8)
    monkeypatch.setattr("blocknas.training.window_dataset._CHUNK_VALUE_COUNTS", {"cpu": 80, "cuda": 80})


def make_subjects(has_calibration=False, seeds=(0, 1, 2)):
    subjects = []
    for (name, window_count), seed in zip(WINDOW_COUNTS.items(), seeds, strict=True):
        rng = np.random.default_rng(seed)
        signals = rng.standard_normal((window_count, 2, 17), np.float32)
        rows = np.arange(window_count)
        calibration_mask = rows % 2 == 0 if has_calibration else None
        windows = LazyWindows(signals.shape, signals.__getitem__)
        subjects.append(SubjectWindows(name, windows, rows % 2, rows, rows != 3, rows > 0, calibration_mask, str(seed)))
    return subjects


def make_dataset(cache_directory, resident_bytes=0, subjects=None, device=CPU, namespace="run"):
    cache = FeatureCache(cache_directory, namespace) if cache_directory else None
    storage = TableStorage(cache, MemoryBudget(resident_bytes), MemoryBudget(resident_bytes))
    return WindowDataset(subjects or make_subjects(), sum(WINDOW_COUNTS.values()), (10, 3), device, storage)


def read_features(dataset, extractor, subjects="abc"):
    subset = AccessTracker(dataset, extractor, closed_form=True).create_subset(subjects, "fit")
    return subset.sample_windows(len(subset)).features


def compute_expected_features(subjects=None, exponent=2):
    return read_features(make_dataset(None, math.inf, subjects), CountingExtractor(exponent))


@pytest.mark.parametrize("has_calibration", [False, True])
@pytest.mark.parametrize(("closed_form", "augment"), [(False, False), (True, False), (True, True)])
def test_streamed_batches_equal_resident_ones(tmp_path, has_calibration, closed_form, augment):
    subjects = make_subjects(has_calibration)
    subsets = []
    for cache_directory, resident_bytes in [(None, math.inf), (tmp_path, 0), (tmp_path, math.inf)]:
        dataset = make_dataset(cache_directory, resident_bytes, subjects)
        subsets.append(AccessTracker(dataset, CountingExtractor(), closed_form, augment).create_subset("ca", "fit"))
    assert [sorted(subset.host_readers) for subset in subsets] == [[], ["features", "windows"], []]
    generator = torch.Generator().manual_seed(0)
    for positions in (torch.arange(len(subsets[0])), torch.randint(len(subsets[0]), (50,), generator=generator)):
        variant_indices = torch.randint(subsets[0].variant_count, positions.shape, generator=generator)
        expected, *batches = [subset.read_batch(positions, variant_indices) for subset in subsets]
        for batch in batches:
            assert torch.equal(batch.windows, expected.windows) and torch.equal(batch.features, expected.features)
            assert batch.windows.stride() == expected.windows.stride()


def test_streamed_reads_are_tracked(tmp_path):
    tracker = AccessTracker(make_dataset(tmp_path), CountingExtractor())
    subset = tracker.create_subset("abc", "fit")
    assert tracker.get_accessed_subjects() == {}
    assert len(subset.read_batch(torch.tensor([0, len(subset) - 1]), torch.tensor([0, 0])).features) == 2
    assert tracker.get_accessed_subjects() == {"fit": ["a", "c"]}


def test_streamed_batches_reach_the_gpu(tmp_path, monkeypatch, cuda_device):
    monkeypatch.setattr(table_storage, "has_free_memory", lambda device, byte_count: False)
    features = read_features(make_dataset(tmp_path, device=cuda_device), CountingExtractor())
    assert features.device == cuda_device
    torch.testing.assert_close(features.cpu(), compute_expected_features())


@pytest.mark.parametrize("resident_bytes", [0, math.inf])
def test_second_worker_computes_nothing(tmp_path, resident_bytes):
    extractors = [CountingExtractor(), CountingExtractor()]
    for extractor in extractors:
        read_features(make_dataset(tmp_path, resident_bytes), extractor)
    assert [extractor.window_count for extractor in extractors] == [42, 0]
    assert len(list(tmp_path.iterdir())) == CHUNK_COUNT


def test_concurrent_workers_divide_the_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_MIN_CLAIM_TIMEOUT_SECONDS", 60)
    barrier = threading.Barrier(2, timeout=60)
    computed_indices = [[], []]

    def run_worker(indices):
        def compute_values(index):
            if not indices:
                barrier.wait()  # each worker holds a claim
            indices.append(index)
            return np.full((1, 1), index, np.float32)

        entries = {f"{index}.f32": lambda index=index: compute_values(index) for index in range(20)}
        FeatureCache(tmp_path, "run").create_missing_entries(entries)
        return sorted(path.name for path in tmp_path.glob("*.f32")) == sorted(entries)

    with ThreadPoolExecutor(2) as executor:
        assert all(executor.map(run_worker, computed_indices))
    assert sorted(computed_indices[0] + computed_indices[1]) == list(range(20))


def flip_bit(path, other_path):
    status = path.stat()
    content = bytearray(path.read_bytes())
    content[5] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 1))


def replace_with_dead_claim(path, other_path):
    path.rename(f"{path}.claim")


DAMAGES = {
    "deleted": lambda path, other_path: shutil.rmtree(path.parent),
    "flipped": flip_bit,
    "truncated": lambda path, other_path: os.truncate(path, 20),
    "empty": lambda path, other_path: os.truncate(path, 0),
    "extended": lambda path, other_path: os.truncate(path, 4096),
    "foreign": lambda path, other_path: other_path.replace(path),
    "claimed": replace_with_dead_claim,
}


@pytest.mark.parametrize("is_same_worker", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_entry_is_computed_again(tmp_path, monkeypatch, damage, is_same_worker):
    monkeypatch.setattr(feature_cache, "_MIN_CLAIM_TIMEOUT_SECONDS", 0)
    cache_directory = tmp_path / "cache"
    dataset = make_dataset(cache_directory)
    extractor = CountingExtractor()
    read_features(dataset, extractor)
    path, other_path = sorted(cache_directory.iterdir(), key=lambda path: path.stat().st_size)[-2:]
    DAMAGES[damage](path, other_path)
    if not is_same_worker:
        dataset = make_dataset(cache_directory)
    assert torch.equal(read_features(dataset, extractor), compute_expected_features())
    assert len(list(cache_directory.glob("*.f32"))) == CHUNK_COUNT


def test_cache_can_be_deleted_while_it_is_written(tmp_path):
    stop_event = threading.Event()

    def delete_repeatedly():
        while not stop_event.wait(1e-4):
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)

    expected = compute_expected_features()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(delete_repeatedly)
        try:
            for _ in range(20):
                assert torch.equal(read_features(make_dataset(tmp_path / "cache"), CountingExtractor()), expected)
        finally:
            stop_event.set()


def test_entries_of_other_data_code_or_namespace_are_not_used(tmp_path):
    read_features(make_dataset(tmp_path), CountingExtractor())
    subjects = make_subjects(seeds=(0, 9, 2))
    extractor = CountingExtractor()
    assert torch.equal(
        read_features(make_dataset(tmp_path, 0, subjects), extractor), compute_expected_features(subjects)
    )
    assert extractor.window_count == WINDOW_COUNTS["b"]
    assert torch.equal(read_features(make_dataset(tmp_path), CountingExtractor(4)), compute_expected_features(None, 4))
    extractor = CountingExtractor()
    read_features(make_dataset(tmp_path, namespace="other"), extractor)
    assert extractor.window_count == 42


def test_subject_changes_no_bit_of_other_subjects(tmp_path):
    features = []
    for seed in (1, 9):
        dataset = make_dataset(tmp_path / str(seed), subjects=make_subjects(True, seeds=(0, seed, 2)))
        subset = AccessTracker(dataset, CountingExtractor(), closed_form=True, augment=True).create_subset("ac", "fit")
        features.append(torch.cat([batch.features for index in (0, 1) for batch in subset.iter_batches(index)]))
    assert torch.equal(*features)


def test_generated_windows_are_generated_once(tmp_path):
    requested_counts = []

    def wrap_subject(subject):
        def generate_windows(indices):
            requested_counts.append(len(indices))
            return subject.signals[indices]

        return replace(subject, signals=LazyWindows(subject.signals.shape, generate_windows, is_generated=True))

    subjects = list(map(wrap_subject, make_subjects()))
    for resident_bytes in (0, math.inf):
        features = read_features(make_dataset(tmp_path, resident_bytes, subjects), CountingExtractor())
        assert torch.equal(features, compute_expected_features())
    assert requested_counts == [8, 8, 7, 7, 8, 4]
