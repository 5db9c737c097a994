"""Copying rows out of memory-mapped arrays, so that resident memory does not grow with the file."""

import itertools
import math
import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from blocknas.data.chunked_array import iter_chunk_slices
from blocknas.data.source import Array
from blocknas.data.temporary_files import create_temporary_file

# A larger array in an archive or a MATLAB file is memory-mapped, from a temporary file if it is compressed.
MAX_IN_MEMORY_BYTES = 2**23
# The most of a file that is mapped between two releases of its pages.
_MAX_MAPPED_BYTES = 2**25


def _find_memory_map(array: Array) -> mmap.mmap | None:
    """Return the read-only map behind `array`. Releasing the pages of any other map could discard changes."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_read_only = isinstance(array, np.memmap) and array.mode == "r"
    return array.base if is_read_only and isinstance(array.base, mmap.mmap) else None


def _copy_rows(array: Array, row_indices: Array, memory_map: mmap.mmap) -> Array:
    rows = np.empty((len(row_indices), *array.shape[1:]), array.dtype)
    regions = row_indices * abs(array.strides[0]) // _MAX_MAPPED_BYTES
    boundaries = [0, *(np.flatnonzero(np.diff(regions)) + 1).tolist(), len(row_indices)]
    for start, stop in itertools.pairwise(boundaries):
        rows[start:stop] = array[row_indices[start:stop]]
        memory_map.madvise(mmap.MADV_DONTNEED)
    return rows


def _iter_transposed_groups(array: Array, index_groups: Sequence[Array], memory_map: mmap.mmap) -> Iterator[Array]:
    """Each row is spread over the whole file, so the file is read once and regrouped into a temporary file."""
    outer_axis = int(np.argmax(np.abs(array.strides) * (np.array(array.shape) > 1)))
    outer_first = np.moveaxis(array, (outer_axis, 0), (0, -1))  # the rows are its last axis
    blocks = list(iter_chunk_slices(len(outer_first), outer_first[0].nbytes))
    offsets = np.empty((len(index_groups), len(blocks)), np.int64)
    with create_temporary_file() as file:
        for block_index, block in enumerate(blocks):
            values = np.ascontiguousarray(outer_first[block])
            for group_index, row_indices in enumerate(index_groups):
                offsets[group_index, block_index] = file.tell()
                file.write(values.take(row_indices, axis=-1).data)
            memory_map.madvise(mmap.MADV_DONTNEED)
        for group_offsets, row_indices in zip(offsets.tolist(), index_groups, strict=True):
            rows = np.empty((*outer_first.shape[:-1], len(row_indices)), array.dtype)
            for offset, block in zip(group_offsets, blocks, strict=True):
                file.seek(offset)
                file.readinto(rows[block].data)
            yield np.moveaxis(rows, (0, -1), (outer_axis, 0))


def iter_row_groups(array: Array, index_groups: Sequence[Array]) -> Iterator[Array]:
    """Yield a copy of the rows at each of `index_groups`, which are ascending."""
    memory_map = _find_memory_map(array)
    if memory_map is None:
        return (array[row_indices] for row_indices in index_groups)
    is_row_major = len(array) == 1 or abs(array.strides[0]) >= array.itemsize * math.prod(array.shape[1:])
    if is_row_major or array.nbytes <= _MAX_MAPPED_BYTES:
        return (_copy_rows(array, row_indices, memory_map) for row_indices in index_groups)
    return _iter_transposed_groups(array, index_groups, memory_map)
