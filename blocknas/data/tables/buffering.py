"""Collecting the parts of a table. A large table is written to a temporary file, which is memory-mapped."""

import itertools
import mmap
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from blocknas.data.temporary_files import create_temporary_file

MAX_IN_MEMORY_BYTES = 2**25


class BufferedTable(NamedTuple):
    data: pa.Table
    memory_map: mmap.mmap | None = None  # backs `data`, unless it is in memory


def buffer_tables(parts: Iterable[pa.Table], schema: pa.Schema) -> BufferedTable:
    """Concatenate `parts`, which have `schema`, holding no more than about `MAX_IN_MEMORY_BYTES` of them."""
    remaining_parts = iter(parts)
    first_parts = []
    byte_count = 0
    for part in remaining_parts:
        first_parts.append(part)
        byte_count += part.nbytes
        if byte_count > MAX_IN_MEMORY_BYTES:
            break
    else:
        return BufferedTable(pa.concat_tables(first_parts) if first_parts else schema.empty_table())

    with create_temporary_file() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for part in itertools.chain(first_parts, remaining_parts):
                writer.write_table(part)
        file.flush()
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    batches = []
    for batch in pa.ipc.open_stream(pa.py_buffer(memory_map)):
        batches.append(batch)
        memory_map.madvise(mmap.MADV_DONTNEED)  # reading a batch's header also maps the pages around it
    return BufferedTable(pa.Table.from_batches(batches, schema), memory_map)
