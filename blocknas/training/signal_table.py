"""The signals of all subjects, as a table of crops."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from blocknas.training.adaptation import fit_signal_scaler
from blocknas.training.streamed_tables import (
    CachedTable,
    CroppedTable,
    Indices,
    PerSubjectTable,
    RowChunk,
    ScaledTable,
    StreamedTable,
    Table,
    get_byte_count,
    read_row_range,
    split_into_chunks,
)
from blocknas.training.subject_windows import LazyWindows, SubjectWindows
from blocknas.training.table_storage import TableStorage


class SignalTable:
    """`crops` has the shape windows × crops × channels × time. `last_crops` has only the crop that ends the window."""

    def __init__(
        self, subjects: Sequence[SubjectWindows], crop: tuple[int, int], device: torch.device, storage: TableStorage
    ) -> None:
        crop_length, crop_stride = crop
        self.subjects = subjects
        self.device = device
        boundaries = [0, *accumulate(subject.signals.shape[0] for subject in subjects)]
        self.subject_slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self.first_rows = np.array(boundaries[:-1])
        self._window_shape = subjects[0].signals.shape[1:]
        channel_count, stored_length = self._window_shape
        self.crop_shape = (channel_count, crop_length)
        last_crop_start = stored_length - crop_length
        self.crop_starts = range(last_crop_start % crop_stride, last_crop_start + 1, crop_stride)
        self._chunks = split_into_chunks(self.subject_slices, get_byte_count(self._window_shape), batch_size=1)

        is_generated = isinstance(subjects[0].signals, LazyWindows) and subjects[0].signals.is_generated
        windows: StreamedTable = PerSubjectTable(self.first_rows, self._window_shape, self._read_subject_rows)
        if is_generated and storage.cache:
            windows = self._cache_windows(windows, storage)
        if subjects[0].calibration_mask is not None:
            windows = self._scale_windows(windows)
        shape = (boundaries[-1], *self._window_shape)
        self.crops: Table = CroppedTable(windows, self.crop_starts, crop_length)
        self.last_crops: Table = CroppedTable(windows, self.crop_starts[-1:], crop_length)
        if storage.signal_budget.try_reserve(device, get_byte_count(shape)) or (is_generated and not storage.cache):
            signals = torch.empty(shape, device=device)
            for chunk in self._chunks:
                signals[chunk.rows] = read_row_range(windows, chunk.rows)
            self.crops = signals[..., self.crop_starts[0] :].unfold(2, crop_length, crop_stride).transpose(1, 2)
            self.last_crops = self.crops[:, -1:]

    def _read_subject_rows(self, subject_index: int, indices: Indices) -> Tensor:
        return torch.from_numpy(self.subjects[subject_index].signals[indices])

    def _cache_windows(self, windows: StreamedTable, storage: TableStorage) -> CachedTable:
        assert storage.cache
        names = [[storage.cache.get_entry_name(self.get_chunk_key(chunk), "windows")] for chunk in self._chunks]
        table = CachedTable(
            storage.cache, self._chunks, self._window_shape, names, lambda chunk, _: read_row_range(windows, chunk.rows)
        )
        table.create_missing_entries()
        return table

    def _scale_windows(self, windows: StreamedTable) -> ScaledTable:
        last_crops = CroppedTable(windows, self.crop_starts[-1:], self.crop_shape[1])
        scalers = []
        for subject_index in range(len(self.subjects)):
            rows = self.get_calibration_rows(subject_index)
            scalers.append(fit_signal_scaler(last_crops.read_rows(rows, np.zeros_like(rows))))
        return ScaledTable.from_scalers(windows, self.first_rows, scalers)

    def get_calibration_rows(self, subject_index: int) -> Indices:
        calibration_mask = self.subjects[subject_index].calibration_mask
        assert calibration_mask is not None
        return np.flatnonzero(calibration_mask) + int(self.first_rows[subject_index])

    def get_chunk_key(self, chunk: RowChunk) -> tuple[object, ...]:
        """Return what identifies the windows of `chunk` in a cache."""
        subject = self.subjects[chunk.subject_index]
        return subject.id, subject.digest, chunk.subject_index, chunk.start, chunk.row_count

    def read_crops(self, rows: slice, crop_index: int) -> Tensor:
        """Return a new contiguous tensor on the device."""
        if isinstance(self.crops, Tensor):
            return self.crops[rows, crop_index].clone(memory_format=torch.contiguous_format)
        return read_row_range(self.crops, rows, crop_index).to(self.device)
