"""Reading the variables of a MATLAB file, with the large numeric arrays memory-mapped and not loaded.

SciPy and pymatreader load every array whole, so they read only what remains without the large ones.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from blocknas.config.host_resources import check_available_memory
from blocknas.data import mapped_arrays
from blocknas.data.chunked_array import iter_chunk_slices
from blocknas.data.readers import import_optional_dependency
from blocknas.data.source import Array
from blocknas.data.temporary_files import create_temporary_file

# The constants of the Level 5 format, which MATLAB writes up to `-v7`.
_HEADER_BYTES = 128
_TAG_BYTES = 8
_INT32_TYPE = 5
_UINT32_TYPE = 6
_MATRIX_TYPE = 14
_COMPRESSED_TYPE = 15
_UTF8_TYPE = 16
_DTYPE_BY_TYPE = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STRUCT_CLASS = 2
_CHAR_CLASS = 4
_NUMERIC_CLASSES = range(6, 16)
_COMPLEX_FLAG = 0x800
_BLOCK_BYTES = 2**20


def read_variables(path: Path) -> dict[str, Any]:
    """Return the variables by name, without axes of length 1. A struct is a dict."""
    from scipy.io import matlab

    version = matlab.matfile_version(path)[0]
    if version == 2:
        return _read_hdf5_variables(path)
    if version == 0:
        check_available_memory(str(path), path.stat().st_size)
        return dict(matlab.loadmat(path, simplify_cells=True))
    with path.open("rb") as file:
        extractor = _ArrayExtractor(path, file.read(_HEADER_BYTES))
        remainder = extractor.extract_arrays(file)
    return dict(extractor.restore_arrays(matlab.loadmat(remainder, simplify_cells=True)))


def _map_blocks(blocks: Iterator[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Write `blocks` to a temporary file, and map it as an array in MATLAB's column-major order."""
    with create_temporary_file() as file:
        file.writelines(blocks)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=shape, order="F")).squeeze()


def _read_hdf5_variables(path: Path) -> dict[str, Any]:
    """Map the large arrays that are variables, or fields of a struct."""
    pymatreader = import_optional_dependency("pymatreader", "eeg", "MATLAB 7.3 files")
    import h5py

    def is_large_array(node: Any) -> bool:
        is_numeric = isinstance(node, h5py.Dataset) and node.dtype.kind in "iuf"
        is_text = node.attrs.get("MATLAB_class") == b"char"
        return is_numeric and not is_text and node.nbytes > mapped_arrays.MAX_IN_MEMORY_BYTES

    with h5py.File(path) as file:
        groups = [node for node in file.values() if node.attrs.get("MATLAB_class") == b"struct"]
        nodes = [node for group in (file, *groups) for node in group.values()]
        # pymatreader ignores a name at every level, so all arrays of that name are mapped.
        large_names = {Path(node.name).name for node in nodes if is_large_array(node)}
        datasets = [node for node in nodes if Path(node.name).name in large_names and isinstance(node, h5py.Dataset)]
        check_available_memory(
            str(path), 3 * (path.stat().st_size - sum(node.id.get_storage_size() for node in datasets))
        )
        variables = pymatreader.read_mat(path, ignore_fields=list(large_names))
        for dataset in datasets:
            *parent_names, name = dataset.name.strip("/").split("/")
            parent = variables.setdefault(parent_names[0], {}) if parent_names else variables
            parent[name] = _map_blocks(_iter_dataset_blocks(dataset), dataset.dtype, dataset.shape[::-1])
    return dict(variables)


def _iter_dataset_blocks(dataset: Any) -> Iterator[memoryview]:
    """Read along the first axis in whole HDF5 chunks, so that each is decompressed once."""
    chunk_length = dataset.chunks[0] if dataset.chunks else 1
    chunk_count = math.ceil(len(dataset) / chunk_length)
    for chunks in iter_chunk_slices(chunk_count, dataset.nbytes // chunk_count):
        yield dataset[chunks.start * chunk_length : chunks.stop * chunk_length].data


class _CompressedElement(io.RawIOBase):
    """The content of the compressed element of `byte_count` bytes at the position of `file`."""

    def __init__(self, file: IO[bytes], byte_count: int) -> None:
        self._file = file
        self._unread_byte_count = byte_count
        self._decompressor = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._decompressor.eof:
            compressed = self._decompressor.unconsumed_tail
            if not compressed:
                compressed = self._file.read(min(self._unread_byte_count, _BLOCK_BYTES // 4))
                self._unread_byte_count -= len(compressed)
            content = self._decompressor.decompress(compressed, len(buffer))
            if content:
                buffer[: len(content)] = content
                return len(content)
            if not compressed:
                break
        return 0


def _read_exactly(stream: IO[bytes], byte_count: int) -> bytes:
    content = stream.read(byte_count)
    if len(content) < byte_count:
        raise EOFError("it ends within a variable")
    return content


class _ArrayExtractor:
    """Copies a Level 5 file to memory, with a short placeholder string for each large numeric array."""

    def __init__(self, path: Path, header: bytes) -> None:
        self._path = path
        self._header = header
        self._byte_order = "<" if header.endswith(b"IM") else ">"
        self._array_by_placeholder: dict[str, Array] = {}

    def extract_arrays(self, file: IO[bytes]) -> io.BytesIO:
        elements = [self._header]
        file_size = self._path.stat().st_size
        while file.tell() < file_size:
            start = file.tell()
            element_type, byte_count = self._read_tag(file)
            if element_type == _COMPRESSED_TYPE:
                stream = io.BufferedReader(_CompressedElement(file, byte_count))
                elements.append(self._copy_matrix(stream, self._read_tag(stream)[1]))
                stream.read()  # verifies zlib's checksum
            elif element_type == _MATRIX_TYPE:
                elements.append(self._copy_matrix(file, byte_count))
            else:
                raise ValueError(f"byte {start} does not start a variable")
            file.seek(start + _TAG_BYTES + byte_count)
        return io.BytesIO(b"".join(elements))

    def restore_arrays(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.restore_arrays(field) for name, field in value.items()}
        return self._array_by_placeholder.get(value, value) if isinstance(value, str) else value

    def _read_tag(self, stream: IO[bytes]) -> tuple[int, int]:
        element_type, byte_count = struct.unpack(f"{self._byte_order}II", _read_exactly(stream, _TAG_BYTES))
        return element_type, byte_count

    def _pack_element(self, element_type: int, content: bytes) -> bytes:
        tag = struct.pack(f"{self._byte_order}II", element_type, len(content))
        return b"".join([tag, content, bytes(-len(content) % _TAG_BYTES)])

    def _copy_element(self, stream: IO[bytes]) -> bytes:
        tag = _read_exactly(stream, _TAG_BYTES)
        element_type, byte_count = struct.unpack(f"{self._byte_order}II", tag)
        is_within_tag = element_type >> 16  # content of up to four bytes
        return tag if is_within_tag else tag + _read_exactly(stream, byte_count + -byte_count % _TAG_BYTES)

    def _copy_matrix(self, stream: IO[bytes], byte_count: int) -> bytes:
        """Copy the matrix element whose tag has just been read."""
        if byte_count <= mapped_arrays.MAX_IN_MEMORY_BYTES:
            return self._pack_element(_MATRIX_TYPE, _read_exactly(stream, byte_count))
        parts = [self._copy_element(stream)]
        (flags,) = struct.unpack_from(f"{self._byte_order}I", parts[0], _TAG_BYTES)
        matrix_class = flags & 0xFF
        is_real_array = matrix_class in _NUMERIC_CLASSES and not flags & _COMPLEX_FLAG
        shape: tuple[int, ...] = ()
        if is_real_array or matrix_class == _STRUCT_CLASS:
            dimensions = self._copy_element(stream)
            name = self._copy_element(stream)
            parts += [dimensions, name]
            (dimension_bytes,) = struct.unpack_from(f"{self._byte_order}I", dimensions, 4)
            shape = struct.unpack_from(f"{self._byte_order}{dimension_bytes // 4}i", dimensions, _TAG_BYTES)
        unread_byte_count = byte_count - sum(map(len, parts))
        if is_real_array:
            return self._pack_placeholder(name, self._map_values(stream, shape, unread_byte_count))
        if shape != (1, 1):
            check_available_memory(f"A variable in {self._path}", 4 * byte_count)
            parts.append(_read_exactly(stream, unread_byte_count))
            return self._pack_element(_MATRIX_TYPE, b"".join(parts))

        parts += [self._copy_element(stream), self._copy_element(stream)]  # the length of field names, and the names
        unread_byte_count = byte_count - sum(map(len, parts))
        while unread_byte_count > 0:
            _, field_byte_count = self._read_tag(stream)
            parts.append(self._copy_matrix(stream, field_byte_count))
            unread_byte_count -= _TAG_BYTES + field_byte_count
        return self._pack_element(_MATRIX_TYPE, b"".join(parts))

    def _map_values(self, stream: IO[bytes], shape: tuple[int, ...], element_byte_count: int) -> Array:
        element_type, byte_count = self._read_tag(stream)
        dtype = np.dtype(self._byte_order + _DTYPE_BY_TYPE[element_type])
        if byte_count != dtype.itemsize * math.prod(shape):
            raise ValueError(f"an array of shape {shape} has {byte_count} bytes")
        if stream.seekable():
            offset = stream.tell()
            values = np.asarray(np.memmap(self._path, dtype, "r", offset, shape, order="F")).squeeze()
            stream.seek(offset + byte_count)
        else:
            sizes = (min(_BLOCK_BYTES, byte_count - start) for start in range(0, byte_count, _BLOCK_BYTES))
            values = _map_blocks((_read_exactly(stream, size) for size in sizes), dtype, shape)
        stream.read(element_byte_count - _TAG_BYTES - byte_count)  # padding
        return values

    def _pack_placeholder(self, name: bytes, values: Array) -> bytes:
        placeholder = f"<mapped array {len(self._array_by_placeholder)}>"
        self._array_by_placeholder[placeholder] = values
        parts = [
            self._pack_element(_UINT32_TYPE, struct.pack(f"{self._byte_order}II", _CHAR_CLASS, 0)),
            self._pack_element(_INT32_TYPE, struct.pack(f"{self._byte_order}ii", 1, len(placeholder))),
            name,
            self._pack_element(_UTF8_TYPE, placeholder.encode()),
        ]
        return self._pack_element(_MATRIX_TYPE, b"".join(parts))
