"""Reading `.npy` and `.npz` files. Headers are validated before any data is read, and pickles are never loaded."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from blocknas.config.host_resources import check_available_memory, format_byte_size
from blocknas.data import mapped_arrays
from blocknas.data.source import Array
from blocknas.errors import BlocknasError


@contextmanager
def _wrap_numpy_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BlocknasError(f"{path} is truncated, corrupt or not a NumPy file: {error}") from None


def _check_header(file: IO[bytes], array_name: str, file_size: int) -> None:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise BlocknasError(
            f"{array_name} holds pickled Python objects, which are never loaded. "
            "Save text with `.astype(str)`, and signals as one numeric array of equal-length windows."
        )
    data_size = math.prod(shape) * dtype.itemsize
    if data_size > file_size - file.tell():
        raise BlocknasError(
            f"{array_name} is truncated: shape {shape} takes {format_byte_size(data_size)}, "
            f"not {format_byte_size(file_size)}."
        )


def read_npy(path: Path) -> Array:
    """Return a read-only, memory-mapped array."""
    with _wrap_numpy_errors(path), path.open("rb") as file:
        _check_header(file, str(path), path.stat().st_size)
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _read_npz_member(path: Path, member: zipfile.ZipInfo) -> Array:
    with _wrap_numpy_errors(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
        array_name = f"{member.filename.removesuffix('.npy')} in {path}"
        _check_header(file, array_name, member.file_size)
        file.seek(0)
        if mapped_arrays.MAX_IN_MEMORY_BYTES < member.file_size < shutil.disk_usage(tempfile.gettempdir()).free / 2:
            # The memory map remains valid after the temporary file is unlinked.
            with tempfile.NamedTemporaryFile() as temp_file:
                shutil.copyfileobj(file, temp_file, 2**20)
                temp_file.flush()
                return read_npy(Path(temp_file.name))
        check_available_memory(f"{array_name}, which is too large for {tempfile.gettempdir()},", member.file_size)
        return np.lib.format.read_array(file, allow_pickle=False)


def open_npz(path: Path) -> dict[str, Callable[[], Array]]:
    """Return a loader for each array by name, so that unused arrays are never read."""
    with _wrap_numpy_errors(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return {member.filename.removesuffix(".npy"): partial(_read_npz_member, path, member) for member in members}
