"""The Zarr store: an array of signals per subject, and the tables `windows` and `origins` with a row per window."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from blocknas.data.chunked_array import ChunkedArray, iter_chunk_slices, write_chunked_array
from blocknas.data.source import Array, DataSource, SubjectData, make_default_channel_names
from blocknas.data.store_info import STORE_FORMAT, StoreInfo, compute_label_digest, scan_source
from blocknas.data.stored_subject import StoredSubject, VerifiedSignals, report_corruption
from blocknas.errors import BlocknasError
from blocknas.storage.atomic_files import create_directory_atomically
from blocknas.storage.serialization import check_format_version

log = logging.getLogger(__name__)

_ORIGIN_ROW_BYTES = 24


def check_path_is_unused(path: Path) -> None:
    if path.exists():
        raise BlocknasError(f"{path} already exists, and is not overwritten. Remove it or choose another name.")


def write_store(
    source: DataSource, path: Path, on_subject: Callable[[SubjectData], object] = lambda _: None
) -> "Store":
    """Stream `source` into a new store, which is created atomically. `on_subject` is called after each subject."""
    import zarr

    check_path_is_unused(path)
    subject_indices = itertools.count()
    with create_directory_atomically(path) as directory:

        def write_subject(subject: SubjectData) -> None:
            write_chunked_array(directory / "signals" / str(next(subject_indices)), subject.signals)
            on_subject(subject)

        info, tables = scan_source(source, write_subject)
        for name, table in tables.items():
            write_chunked_array(directory / name, table)
        zarr.open_group(directory / "signals", mode="a")
        zarr.open_group(directory, mode="a").attrs["blocknas"] = info.model_dump(mode="json")
    return Store(path)


def is_store(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path.suffix == ".zarr" and path.is_dir())


class Store:
    """Read access to a store. Raises `BlocknasError` if the store is missing or corrupt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.exists():
            raise BlocknasError(f"The store {path} is missing. If it was moved, give its new path.")
        try:
            attributes = json.loads((path / "zarr.json").read_bytes())["attributes"]["blocknas"]
            check_format_version(path, attributes["format"], STORE_FORMAT)
            self.info = StoreInfo.model_validate(attributes)
        except (OSError, KeyError, TypeError, ValueError):
            raise BlocknasError(f"{path} is not a store made by `blocknas import`, or it is damaged.") from None
        # Subject i has the table rows from _row_offsets[i] up to _row_offsets[i + 1].
        self._row_offsets = np.cumsum([0, *(subject.windows for subject in self.info.subjects)])

    @cached_property
    def _window_table(self) -> ChunkedArray:
        """The columns are the class index, the index in the input, the train flag and the test flag."""
        return ChunkedArray(self.path / "windows", (int(self._row_offsets[-1]), 4), np.int64)

    @cached_property
    def _origin_table(self) -> ChunkedArray:
        """The columns are the index into `info.files`, the time in seconds and the data row."""
        row_count = int(self._row_offsets[-1])
        table = ChunkedArray(self.path / "origins", (row_count, 3), np.float64)
        digest = hashlib.sha256()
        for rows in iter_chunk_slices(row_count, _ORIGIN_ROW_BYTES):
            digest.update(table.read_rows(np.arange(rows.start, rows.stop))[0].data)
        if digest.hexdigest() != self.info.origins_sha256:
            raise ValueError("The SHA-256 differs.")
        return table

    def _read_window_rows(self, row_indices: Array) -> Array:
        with report_corruption(self.path, "the table of windows"):
            return self._window_table.read_rows(row_indices)[0]

    def _read_origin_rows(self, row_indices: Array) -> Array:
        with report_corruption(self.path, "the table of origins"):
            return self._origin_table.read_rows(row_indices)[0]

    def get_test_window_origins(self) -> dict[int, list[float]]:
        """Map each test window's index in the input to its index into `info.files`, its time and its data row."""
        window_rows = self._read_window_rows(np.arange(self._row_offsets[-1]))
        test_rows = np.flatnonzero(window_rows[:, 3])
        origins = self._read_origin_rows(test_rows)
        return dict(zip(window_rows[test_rows, 1].tolist(), origins.tolist(), strict=True))

    def warn_if_outdated(self) -> None:
        if self.info.layout == "biovid" and not self.info.options.facts.eda_padding:
            log.warning(
                "%s was imported by blocknas 0.1.0, whose EDA filter flattens responses late in a file. "
                "Import the download again.",
                self.path,
            )

    def open_subject(self, index: int) -> StoredSubject:
        """Read and verify the labels of the subject `info.subjects[index]`. Its signals are read on demand."""
        subject_info = self.info.subjects[index]
        stored_rows = np.arange(subject_info.windows)
        window_rows = self._read_window_rows(self._row_offsets[index] + stored_rows)
        labels = np.take(self.info.classes, window_rows[:, 0], mode="clip")
        columns = (labels, window_rows[:, 1].copy(), window_rows[:, 2] > 0, window_rows[:, 3] > 0)
        metadata = SubjectData(subject_info.id, np.empty(0), *columns)
        signals = VerifiedSignals(self.path, self.info, index, metadata)
        # Without a matching `labels_sha256`, only the SHA-256 of the whole subject can verify the labels.
        if compute_label_digest(metadata) != subject_info.labels_sha256:
            signals.verify_checksum()
        return StoredSubject(subject_info.id, *columns, signals, stored_rows)

    def read_subject(self, index: int) -> SubjectData:
        """Read all windows of the subject `info.subjects[index]`, with their origins."""
        return self._read_windows(index, self.open_subject(index), slice(None))

    def _read_windows(self, subject_index: int, subject: StoredSubject, rows: slice) -> SubjectData:
        windows = subject.read_windows(rows)
        if not self.info.files:
            return windows
        table_rows = self._row_offsets[subject_index] + subject.stored_rows[rows]
        file_indices, times, data_rows = self._read_origin_rows(table_rows).T
        files = np.array(self.info.files, object)[file_indices.astype(int)]
        return replace(windows, files=files, times=times, rows=data_rows.astype(int))

    def _iter_chunks(self) -> Iterator[SubjectData]:
        for index in range(len(self.info.subjects)):
            subject = self.open_subject(index)
            for rows in iter_chunk_slices(subject.window_count, subject.stored_signals.window_bytes):
                yield self._read_windows(index, subject, rows)

    def to_source(self, by_chunk: bool = False) -> DataSource:
        """With `by_chunk`, the source yields each subject as consecutive chunks."""
        self.warn_if_outdated()
        info = self.info
        has_default_names = info.channels == make_default_channel_names(len(info.channels))
        return DataSource(
            format=info.layout,
            channels=None if has_default_names else info.channels,
            rate_hz=info.rate_hz,
            subject_count=len(info.subjects),
            subjects=self._iter_chunks() if by_chunk else map(self.read_subject, range(len(info.subjects))),
            class_names=dict(zip(info.classes, info.class_names, strict=True)),
            window_length=info.window,
            shift_step=info.shift_step,
            options=info.options,
        )
