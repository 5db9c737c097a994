"""The store's Zarr arrays, which are uncompressed and chunked along their first axis only.

Zarr decodes a whole chunk for every read. In this layout a row is a byte range of a chunk's file, so `ChunkedArray`
reads just the requested rows, however large the chunks are.
"""

import itertools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from blocknas.data.source import Array

MAX_CHUNK_BYTES = 2**24


class FileVersion(NamedTuple):
    """Changes whenever a chunk's file is modified or replaced."""

    chunk_index: int
    inode: int
    modification_time_ns: int


def get_chunk_length(row_count: int, row_bytes: int) -> int:
    """Return the rows per chunk. The chunks are about equally full, since Zarr pads the last one."""
    max_chunk_length = max(1, MAX_CHUNK_BYTES // row_bytes)
    chunk_count = max(1, math.ceil(row_count / max_chunk_length))
    return max(1, math.ceil(row_count / chunk_count))


def iter_chunk_slices(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yield consecutive ranges of rows. Each has at most `MAX_CHUNK_BYTES`, or else one row."""
    chunk_length = get_chunk_length(row_count, row_bytes)
    for start in range(0, row_count, chunk_length):
        yield slice(start, min(start + chunk_length, row_count))


def write_chunked_array(path: Path, values: Array) -> None:
    import zarr

    row_bytes = values[0].nbytes
    array = zarr.create_array(
        path,
        shape=values.shape,
        dtype=values.dtype,
        chunks=(get_chunk_length(len(values), row_bytes), *values.shape[1:]),
        compressors=None,
        config={"write_empty_chunks": True},
    )
    for rows in iter_chunk_slices(len(values), row_bytes):
        array[rows] = values[rows]


class ChunkedArray:
    """Thread-safe read access by row. A missing or truncated file raises `OSError` or `ValueError`."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        metadata = json.loads((path / "zarr.json").read_bytes())
        self._chunk_length = int(metadata["chunk_grid"]["configuration"]["chunk_shape"][0])
        if tuple(metadata["shape"]) != shape or self._chunk_length < 1:
            raise ValueError(f"{path} does not describe an array of shape {shape}.")
        self._path = path
        self._row_shape = shape[1:]
        self._dtype = np.dtype(dtype).newbyteorder("<")
        self._row_bytes = self._dtype.itemsize * math.prod(self._row_shape)

    def read_rows(self, row_indices: Array) -> tuple[Array, set[FileVersion]]:
        """Return a new array of the rows at `row_indices`, in that order, and the versions of the files read."""
        values = np.empty((len(row_indices), *self._row_shape), self._dtype)
        file_versions = set()
        for chunk_index, row_ranges in self._find_row_ranges(row_indices).items():
            chunk_path = self._path.joinpath("c", str(chunk_index), *["0" for _ in self._row_shape])
            with chunk_path.open("rb") as file:
                for first_row, output_rows in row_ranges:
                    file.seek(first_row * self._row_bytes)
                    destination = values[output_rows]
                    if file.readinto(destination.data) != destination.nbytes:
                        raise ValueError(f"{chunk_path} is truncated.")
                status = os.fstat(file.fileno())
            if status.st_size != self._chunk_length * self._row_bytes:
                raise ValueError(f"{chunk_path} has {status.st_size} bytes, which is not the size of a chunk.")
            file_versions.add(FileVersion(chunk_index, status.st_ino, status.st_mtime_ns))
        return values, file_versions

    def _find_row_ranges(self, row_indices: Array) -> dict[int, list[tuple[int, slice]]]:
        """Group consecutive rows by chunk, as pairs of the first row in the chunk and the rows of the output."""
        chunk_indices, chunk_rows = np.divmod(row_indices, self._chunk_length)
        is_start = (np.diff(row_indices, prepend=-2) != 1) | (chunk_rows == 0)
        boundaries = [*np.flatnonzero(is_start).tolist(), len(row_indices)]
        row_ranges: dict[int, list[tuple[int, slice]]] = {}
        for start, stop in itertools.pairwise(boundaries):
            row_ranges.setdefault(int(chunk_indices[start]), []).append((int(chunk_rows[start]), slice(start, stop)))
        return row_ranges
