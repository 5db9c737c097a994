"""A subject of a store, whose signals stay on disk and are read by window."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from blocknas.config.host_resources import check_available_memory
from blocknas.data.chunked_array import MAX_CHUNK_BYTES, ChunkedArray, FileVersion, iter_chunk_slices
from blocknas.data.source import Array, SubjectData
from blocknas.data.store_info import StoreInfo, compute_subject_digest
from blocknas.errors import BlocknasError


@contextmanager
def report_corruption(store_path: Path, description: str) -> Iterator[None]:
    """Convert the errors of reading `description` from a damaged store to a `BlocknasError`."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        raise BlocknasError(
            f"{store_path} is damaged: a chunk of {description} is missing or altered. Import it again."
        ) from None


class VerifiedSignals:
    """All stored signals of one subject. No value is returned before the subject's SHA-256 has been verified.

    The first read verifies it, one chunk at a time. A later read does so again only if a file has changed.
    """

    def __init__(self, store_path: Path, info: StoreInfo, subject_index: int, metadata: SubjectData) -> None:
        """`metadata` has the subject's labels, window indices and masks, which the SHA-256 also covers."""
        self._store_path = store_path
        self._subject_index = subject_index
        self._subject_info = info.subjects[subject_index]
        self._metadata = metadata
        self._description = f"subject {metadata.id}"
        self._verified_versions: set[FileVersion] = set()
        self.shape = (self._subject_info.windows, len(info.channels), info.length)
        self.window_bytes = 4 * len(info.channels) * info.length

    @cached_property
    def _array(self) -> ChunkedArray:
        return ChunkedArray(self._store_path / "signals" / str(self._subject_index), self.shape, np.float32)

    def verify_checksum(self) -> None:
        file_versions: set[FileVersion] = set()

        def read_chunk(rows: slice) -> Array:
            signals, chunk_versions = self._array.read_rows(np.arange(rows.start, rows.stop))
            file_versions.update(chunk_versions)
            return signals

        chunks = map(read_chunk, iter_chunk_slices(self.shape[0], self.window_bytes))
        with report_corruption(self._store_path, self._description):
            if compute_subject_digest(self._metadata, chunks) != self._subject_info.sha256:
                raise ValueError("The SHA-256 differs.")
        self._verified_versions = file_versions

    def read_rows(self, row_indices: Array) -> Array:
        with report_corruption(self._store_path, self._description):
            signals, file_versions = self._array.read_rows(row_indices)
        if not file_versions <= self._verified_versions:
            self.verify_checksum()
        return signals


@dataclass(frozen=True)
class StoredSubject:
    """A selection of a subject's windows and channels. Every array attribute has one entry per selected window."""

    id: str
    labels: Array  # strings
    window_indices: Array  # in the input
    train_mask: Array
    test_mask: Array
    stored_signals: VerifiedSignals
    stored_rows: Array  # in `stored_signals`
    channel_indices: Sequence[int] | None = None  # in `stored_signals`; None selects all

    @property
    def window_count(self) -> int:
        return len(self.stored_rows)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of windows, channels and samples."""
        _, stored_channel_count, sample_count = self.stored_signals.shape
        channel_count = stored_channel_count if self.channel_indices is None else len(self.channel_indices)
        return self.window_count, channel_count, sample_count

    def select_windows(self, selection: Array | slice) -> "StoredSubject":
        """Apply `selection`, a boolean mask, an index array or a slice. No signals are read."""
        return replace(
            self,
            labels=self.labels[selection],
            window_indices=self.window_indices[selection],
            train_mask=self.train_mask[selection],
            test_mask=self.test_mask[selection],
            stored_rows=self.stored_rows[selection],
        )

    def read_signals(self, selection: Array | slice = slice(None)) -> Array:
        """Read the windows in `selection`, in its order, into a new float32 array of windows × channels × samples."""
        row_indices = self.stored_rows[selection]
        window_bytes = self.stored_signals.window_bytes
        if len(row_indices) * window_bytes > MAX_CHUNK_BYTES:
            check_available_memory(f"Subject {self.id}", len(row_indices) * window_bytes)
        if self.channel_indices is None:
            return self.stored_signals.read_rows(row_indices)
        signals = np.empty((len(row_indices), *self.shape[1:]), np.float32)
        for rows in iter_chunk_slices(len(row_indices), window_bytes):
            signals[rows] = self.stored_signals.read_rows(row_indices[rows])[:, self.channel_indices]
        return signals

    def read_windows(self, selection: Array | slice = slice(None)) -> SubjectData:
        """Read the windows in `selection`, with their labels, indices and masks."""
        selected = self.select_windows(selection)
        return SubjectData(
            self.id,
            selected.read_signals(),
            selected.labels,
            selected.window_indices,
            selected.train_mask,
            selected.test_mask,
        )

    def iter_chunks(self) -> Iterator[SubjectData]:
        """Read all windows in order, at most `MAX_CHUNK_BYTES` of signals at a time."""
        return map(self.read_windows, iter_chunk_slices(self.window_count, self.stored_signals.window_bytes))
