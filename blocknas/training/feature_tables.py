"""The features of all windows, computed once per run and shared between its workers through the feature cache.

No batch spans two subjects, and each is a new allocation, so not even rounding depends on other subjects.
"""

import hashlib
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from blocknas.training.adaptation import fit_feature_scaler
from blocknas.training.augmentation import apply_sensor_augmentation
from blocknas.training.device import synchronize_device
from blocknas.training.signal_table import SignalTable
from blocknas.training.streamed_tables import (
    CachedTable,
    RowChunk,
    ScaledTable,
    StreamedTable,
    Table,
    get_byte_count,
    read_row_range,
    split_into_chunks,
)
from blocknas.training.table_storage import TableStorage

_PROBE_SCALES = (1e-6, 1.0, 1e4)
_SEED_MULTIPLIER = 1_000_003  # a prime above any number of subjects


class FeatureExtractorProtocol(Protocol):
    def __call__(self, windows: Tensor, /) -> Tensor:
        """Return the features of each window, which must not depend on the other windows."""

    def get_amplitude_mask(self) -> Tensor:
        """Return True for each feature that is a non-negative amplitude."""


class WindowVariant(NamedTuple):
    crop_index: int  # negative; the last crop is -1
    is_augmented: bool = False


EVALUATION_VARIANT = WindowVariant(-1)


def list_variants(crop_count: int, is_augmented: bool) -> tuple[WindowVariant, ...]:
    """Return the last `crop_count` crops or, if `is_augmented`, an augmented copy of the last crop and that crop."""
    if is_augmented:
        return WindowVariant(-1, is_augmented=True), EVALUATION_VARIANT
    return tuple(WindowVariant(crop_index) for crop_index in range(-crop_count, 0))


class ExtractorFingerprint(NamedTuple):
    digest: str
    feature_count: int


@torch.no_grad()
def _extract_features(
    extractor: FeatureExtractorProtocol, windows: Tensor, augmentation_generator: torch.Generator | None = None
) -> Tensor:
    # A cache entry that has been deleted is computed again by its reader, which may be inside an autocast context.
    with torch.autocast("cuda", enabled=False):
        if augmentation_generator:
            windows = apply_sensor_augmentation(windows, 1, augmentation_generator)
        return extractor(windows)


def compute_fingerprint(
    extractor: FeatureExtractorProtocol, crop_shape: tuple[int, int], device: torch.device
) -> ExtractorFingerprint:
    """Hash the features of a few fixed windows of noise.

    The hash changes with the extractor's code and settings, and with the rounding of a processor or a library.
    Families that compute the same features get the same hash, and so share them.
    """
    noise = np.random.default_rng(0).normal(0.5, 1, (len(_PROBE_SCALES), *crop_shape))
    windows = torch.from_numpy(noise * np.reshape(_PROBE_SCALES, (-1, 1, 1))).float()
    features = _extract_features(extractor, windows.to(device)).cpu()
    return ExtractorFingerprint(hashlib.sha256(features.numpy().tobytes()).hexdigest(), features.shape[1])


class FeatureTables:
    def __init__(self, signals: SignalTable, batch_size: int, storage: TableStorage) -> None:
        self._signals = signals
        self._device = signals.device
        self._batch_size = batch_size
        self._storage = storage
        self._has_calibration = signals.subjects[0].calibration_mask is not None
        self._fingerprints: dict[FeatureExtractorProtocol, ExtractorFingerprint] = {}
        self._tables: dict[tuple[ExtractorFingerprint, tuple[WindowVariant, ...]], Table] = {}

    def get_table(self, extractor: FeatureExtractorProtocol, variants: tuple[WindowVariant, ...]) -> Table:
        if extractor not in self._fingerprints:
            self._fingerprints[extractor] = compute_fingerprint(extractor, self._signals.crop_shape, self._device)
        fingerprint = self._fingerprints[extractor]
        for (other_fingerprint, other_variants), table in self._tables.items():
            is_suffix = other_fingerprint == fingerprint and other_variants[-len(variants) :] == variants
            if is_suffix and isinstance(table, Tensor):
                return table[:, -len(variants) :]
        if (fingerprint, variants) not in self._tables:
            self._tables[fingerprint, variants] = self._create_table(extractor, variants)
        return self._tables[fingerprint, variants]

    def _create_table(self, extractor: FeatureExtractorProtocol, variants: tuple[WindowVariant, ...]) -> Table:
        signals = self._signals
        feature_count = self._fingerprints[extractor].feature_count
        chunks = split_into_chunks(signals.subject_slices, get_byte_count([feature_count]), self._batch_size)
        shape = (chunks[-1].rows.stop, len(variants), feature_count)
        has_cache = self._storage.cache is not None
        is_resident = self._storage.feature_budget.try_reserve(self._device, get_byte_count(shape)) or not has_cache
        if not is_resident:
            cached_table = self._create_cached_table(extractor, variants, chunks)
            return self._scale_streamed_table(extractor, cached_table, len(variants))

        # A GPU that holds the signals computes their features faster than it could read them.
        is_faster_to_compute = isinstance(signals.crops, Tensor) and self._device.type == "cuda"
        load_chunk = partial(self._compute_chunk, extractor, variants)
        if has_cache and not is_faster_to_compute:
            load_chunk = partial(_read_chunk, self._create_cached_table(extractor, variants, chunks))
        table = torch.empty(shape, device=self._device)
        for chunk in chunks:
            for variant_index in range(len(variants)):
                table[chunk.rows, variant_index] = load_chunk(chunk, variant_index)
        self._scale_resident_table(extractor, table)
        synchronize_device(self._device)  # other streams read the table
        return table

    def _create_cached_table(
        self, extractor: FeatureExtractorProtocol, variants: tuple[WindowVariant, ...], chunks: list[RowChunk]
    ) -> CachedTable:
        cache = self._storage.cache
        assert cache
        signals = self._signals
        fingerprint = self._fingerprints[extractor]
        table_key = (fingerprint, self._device.type, self._batch_size, signals.crop_shape, signals.crop_starts)
        entry_names = [
            [cache.get_entry_name(table_key, signals.get_chunk_key(chunk), variant) for variant in variants]
            for chunk in chunks
        ]
        compute_chunk = partial(self._compute_chunk, extractor, variants)
        table = CachedTable(cache, chunks, (fingerprint.feature_count,), entry_names, compute_chunk)
        table.create_missing_entries()
        return table

    def _compute_chunk(
        self,
        extractor: FeatureExtractorProtocol,
        variants: tuple[WindowVariant, ...],
        chunk: RowChunk,
        variant_index: int,
    ) -> Tensor:
        variant = variants[variant_index]
        generator = None
        if variant.is_augmented:
            generator = torch.Generator(self._device).manual_seed(chunk.subject_index + _SEED_MULTIPLIER * chunk.start)
        batches = []
        for start in range(chunk.rows.start, chunk.rows.stop, self._batch_size):
            rows = slice(start, min(start + self._batch_size, chunk.rows.stop))
            windows = self._signals.read_crops(rows, variant.crop_index)
            batches.append(_extract_features(extractor, windows, generator))
        return batches[0] if len(batches) == 1 else torch.cat(batches)

    def _scale_resident_table(self, extractor: FeatureExtractorProtocol, table: Tensor) -> None:
        if not self._has_calibration:
            return
        amplitude_mask = extractor.get_amplitude_mask().to(self._device)
        for subject_index, rows in enumerate(self._signals.subject_slices):
            calibration_rows = torch.from_numpy(self._signals.get_calibration_rows(subject_index))
            scaler = fit_feature_scaler(table[calibration_rows, -1], amplitude_mask)
            table[rows] = scaler(table[rows])

    def _scale_streamed_table(
        self, extractor: FeatureExtractorProtocol, table: StreamedTable, variant_count: int
    ) -> StreamedTable:
        if not self._has_calibration:
            return table
        amplitude_mask = extractor.get_amplitude_mask()
        scalers = []
        for subject_index in range(len(self._signals.subjects)):
            rows = self._signals.get_calibration_rows(subject_index)
            features = table.read_rows(rows, np.full_like(rows, variant_count - 1))
            scalers.append(fit_feature_scaler(features, amplitude_mask))
        return ScaledTable.from_scalers(table, self._signals.first_rows, scalers)


def _read_chunk(table: StreamedTable, chunk: RowChunk, variant_index: int) -> Tensor:
    return read_row_range(table, chunk.rows, variant_index)
