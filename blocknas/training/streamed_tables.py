"""Tables that stay on disk and are read by row: the signals in the store, and the arrays in the feature cache.

A table has a row per window, and each row has variants: the window's crops or augmented copies.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blocknas.training.adaptation import AffineScaler
from blocknas.training.feature_cache import FeatureCache, RowRange, Values

type Indices = NDArray[np.int64]

_MAX_CHUNK_BYTES = 2**24
_MAX_CHUNK_ROWS = 1024  # small enough to divide a large subject between workers


class CacheMissError(LookupError):
    pass


class StreamedTable(Protocol):
    def read_rows(self, rows: Indices, variant_indices: Indices, can_compute: bool = True) -> Tensor:
        """Return a new host tensor. Without `can_compute` it is thread-safe, and may raise `CacheMissError`."""


type Table = Tensor | StreamedTable  # a tensor has the shape rows × variants × values


class RowChunk(NamedTuple):
    """Consecutive windows of one subject."""

    subject_index: int
    start: int  # within the subject
    rows: slice  # within the dataset

    @property
    def row_count(self) -> int:
        return int(self.rows.stop - self.rows.start)


def split_into_chunks(subject_slices: Sequence[slice], row_bytes: int, batch_size: int) -> list[RowChunk]:
    """Each chunk holds whole batches, except at the end of a subject. The boundaries depend on shapes alone."""
    max_row_count = min(_MAX_CHUNK_ROWS, _MAX_CHUNK_BYTES // row_bytes)
    row_count = batch_size * max(1, max_row_count // batch_size)
    return [
        RowChunk(subject_index, start - rows.start, slice(start, min(start + row_count, rows.stop)))
        for subject_index, rows in enumerate(subject_slices)
        for start in range(rows.start, rows.stop, row_count)
    ]


class CachedTable:
    """A table with one cache entry per chunk and variant. An entry that is missing or damaged is computed again."""

    def __init__(
        self,
        cache: FeatureCache,
        chunks: Sequence[RowChunk],
        row_shape: tuple[int, ...],
        entry_names: Sequence[Sequence[str]],
        compute_chunk: Callable[[RowChunk, int], Tensor],
    ) -> None:
        """`entry_names` has a list per chunk, with a name per variant. `compute_chunk` takes a variant's index."""
        self._cache = cache
        self._chunks = chunks
        self._first_rows = np.array([chunk.rows.start for chunk in chunks])
        self._row_shape = row_shape
        self._entry_names = entry_names
        self._compute_chunk = compute_chunk

    def _compute_values(self, chunk_index: int, variant_index: int) -> Values:
        return self._compute_chunk(self._chunks[chunk_index], variant_index).cpu().contiguous().numpy()

    def create_missing_entries(self) -> None:
        entries = {}
        for chunk_index, names in enumerate(self._entry_names):
            for variant_index, name in enumerate(names):
                entries[name] = partial(self._compute_values, chunk_index, variant_index)
        self._cache.create_missing_entries(entries)

    def _find_row_ranges(
        self, rows: Indices, variant_indices: Indices, output: Values
    ) -> dict[tuple[int, int], list[RowRange]]:
        """Group consecutive rows by the chunk index and the variant index of their entry."""
        chunk_indices = np.searchsorted(self._first_rows, rows, side="right") - 1
        chunk_rows = rows - self._first_rows[chunk_indices]
        is_boundary = (np.diff(rows) != 1) | (np.diff(variant_indices) != 0) | (chunk_rows[1:] == 0)
        boundaries = [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(rows)]
        row_ranges = defaultdict(list)
        for start, stop in itertools.pairwise(boundaries):
            entry_index = (int(chunk_indices[start]), int(variant_indices[start]))
            row_ranges[entry_index].append((int(chunk_rows[start]), output[start:stop]))
        return row_ranges

    def read_rows(self, rows: Indices, variant_indices: Indices, can_compute: bool = True) -> Tensor:
        output = torch.empty(len(rows), *self._row_shape, dtype=torch.float32)
        if len(rows) == 0:
            return output
        ranges_by_entry = self._find_row_ranges(rows, variant_indices, output.numpy())
        for (chunk_index, variant_index), row_ranges in ranges_by_entry.items():
            name = self._entry_names[chunk_index][variant_index]
            if self._cache.read_rows(name, self._chunks[chunk_index].row_count, row_ranges):
                continue
            if not can_compute:
                raise CacheMissError(name)
            values = self._compute_values(chunk_index, variant_index)
            self._cache.write_entry(name, values)
            for first_row, destination in row_ranges:
                destination[:] = values[first_row : first_row + len(destination)]
        return output


@dataclass(frozen=True)
class PerSubjectTable:
    """A table of one variant, whose rows come from a function of a subject's index and of indices within it."""

    first_rows: Indices  # of each subject
    row_shape: tuple[int, ...]
    read_subject_rows: Callable[[int, Indices], Tensor]

    def read_rows(self, rows: Indices, variant_indices: Indices, can_compute: bool = True) -> Tensor:
        output = torch.empty(len(rows), *self.row_shape, dtype=torch.float32)
        subject_indices = np.searchsorted(self.first_rows, rows, side="right") - 1
        for subject_index in np.unique(subject_indices).tolist():
            positions = np.flatnonzero(subject_indices == subject_index)
            values = self.read_subject_rows(subject_index, rows[positions] - self.first_rows[subject_index])
            output.numpy()[positions] = values.numpy()
        return output


@dataclass(frozen=True)
class ScaledTable:
    """Applies each subject's own affine scaling to its rows of `table`."""

    table: StreamedTable
    first_rows: Indices  # of each subject
    offsets: Tensor  # a row per subject
    gains: Tensor

    @classmethod
    def from_scalers(cls, table: StreamedTable, first_rows: Indices, scalers: Sequence[AffineScaler]) -> "ScaledTable":
        offsets = torch.stack([scaler.offset for scaler in scalers])
        return cls(table, first_rows, offsets, torch.stack([scaler.gain for scaler in scalers]))

    def read_rows(self, rows: Indices, variant_indices: Indices, can_compute: bool = True) -> Tensor:
        subject_indices = torch.from_numpy(np.searchsorted(self.first_rows, rows, side="right") - 1)
        values = self.table.read_rows(rows, variant_indices, can_compute)
        return values.sub_(self.offsets[subject_indices]).mul_(self.gains[subject_indices])


@dataclass(frozen=True)
class CroppedTable:
    """Presents the crops of the whole windows in `table` as variants."""

    table: StreamedTable
    crop_starts: Sequence[int]  # in samples, for each variant; a single crop stands for every variant
    crop_length: int

    def read_rows(self, rows: Indices, variant_indices: Indices, can_compute: bool = True) -> Tensor:
        windows = self.table.read_rows(rows, np.zeros_like(rows), can_compute)
        if windows.shape[2] == self.crop_length:
            return windows
        crops = windows.new_empty(*windows.shape[:2], self.crop_length)
        for crop, window, variant_index in zip(crops.numpy(), windows.numpy(), variant_indices.tolist(), strict=True):
            start = self.crop_starts[variant_index if len(self.crop_starts) > 1 else 0]
            crop[:] = window[:, start : start + self.crop_length]
        return crops


def read_row_range(table: StreamedTable, rows: slice, variant_index: int = 0) -> Tensor:
    row_indices = np.arange(rows.start, rows.stop)
    return table.read_rows(row_indices, np.full_like(row_indices, variant_index))


def get_byte_count(shape: Sequence[int]) -> int:
    """Return the size of a float32 array."""
    return 4 * math.prod(shape)
