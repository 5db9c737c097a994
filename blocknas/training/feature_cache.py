"""The files in which the workers of a run share computed arrays.

An entry is a float32 array followed by the CRC-32 of its name and values. Its name is a hash of everything that
determines the values. So an entry that is damaged, or was written for other data, reads as missing, and any worker can
compute it again. Writes are atomic, and need no lock and no fsync.
"""

import errno
import hashlib
import os
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

type Values = NDArray[np.float32]
type RowRange = tuple[int, Values]  # the first row in an entry, and the array that receives the rows from there on

_CHECKSUM_BYTES = 4
_VERIFICATION_BLOCK_BYTES = 2**20
_MIN_CLAIM_TIMEOUT_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.002


def _get_file_version(file: BinaryIO) -> tuple[int, ...]:
    """Return a value that changes whenever the file is modified or replaced."""
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _has_valid_checksum(file: BinaryIO, name: str, byte_count: int) -> bool:
    checksum = zlib.crc32(name.encode())
    for start in range(0, byte_count, _VERIFICATION_BLOCK_BYTES):
        checksum = zlib.crc32(file.read(min(_VERIFICATION_BLOCK_BYTES, byte_count - start)), checksum)
    return file.read(_CHECKSUM_BYTES + 1) == checksum.to_bytes(_CHECKSUM_BYTES)


class FeatureCache:
    def __init__(self, directory: Path, namespace: str) -> None:
        """`namespace` must identify whatever determines the values and is not in the keys, such as the release."""
        self.directory = directory
        self._namespace = namespace
        self._verified_versions: dict[str, tuple[int, ...]] = {}

    def create_child(self, namespace: str) -> "FeatureCache":
        """Return a cache in the same directory that shares no entry with this one."""
        return FeatureCache(self.directory, repr((self._namespace, namespace)))

    def get_entry_name(self, *key: object) -> str:
        return hashlib.sha256(repr((self._namespace, key)).encode()).hexdigest()[:32] + ".f32"

    def read_rows(self, name: str, row_count: int, row_ranges: Sequence[RowRange]) -> bool:
        """Fill `row_ranges` from an entry of `row_count` rows. Return False if it is missing or damaged.

        The checksum is verified on the first read, and again whenever the file has changed. It is thread-safe.
        """
        row_bytes = row_ranges[0][1][0].nbytes
        try:
            with open(os.path.join(self.directory, name), "rb", buffering=0) as file:
                version = _get_file_version(file)
                if version != self._verified_versions.get(name):
                    if not _has_valid_checksum(file, name, row_count * row_bytes):
                        return False
                    self._verified_versions[name] = version
                for first_row, destination in row_ranges:
                    file.seek(first_row * row_bytes)
                    if file.readinto(destination.data) != destination.nbytes:
                        return False
                return _get_file_version(file) == version
        except OSError:
            return False

    def write_entry(self, name: str, values: Values) -> None:
        """Create or replace an entry. It is dropped if the cache is deleted meanwhile."""
        temp_path = self.directory / f"{name}.{secrets.token_hex(4)}.partial"
        checksum = zlib.crc32(values.data, zlib.crc32(name.encode()))
        try:
            with self._translate_write_errors():
                self._create_directory()
                with temp_path.open("wb") as file:
                    file.write(values.data)
                    file.write(checksum.to_bytes(_CHECKSUM_BYTES))
                    file.flush()
                    temp_path.replace(self.directory / name)
                    self._verified_versions[name] = _get_file_version(file)
        finally:
            with suppress(OSError):
                temp_path.unlink()

    def create_missing_entries(self, entries: Mapping[str, Callable[[], Values]]) -> None:
        """Compute the entries that no other worker has written or claimed, and wait briefly for the claimed ones.

        A claim only avoids repeated work. If its worker has died, the entry's first reader computes it.
        """
        claimed_names = []
        timeout = _MIN_CLAIM_TIMEOUT_SECONDS
        for name, compute_values in entries.items():
            if (self.directory / name).exists():
                continue
            if not self._try_claim(name):
                claimed_names.append(name)
                continue
            start_time = time.monotonic()
            try:
                if not (self.directory / name).exists():  # another worker may have just released its claim
                    self.write_entry(name, compute_values())
            finally:
                self._release_claim(name)
            timeout = max(timeout, 2 * (time.monotonic() - start_time))
        deadline = time.monotonic() + timeout
        for name in claimed_names:
            while self._get_claim_path(name).exists() and time.monotonic() < deadline:
                time.sleep(_POLL_INTERVAL_SECONDS)
            self._release_claim(name)

    def _create_directory(self) -> None:
        with suppress(FileExistsError):  # `exist_ok` fails if the directory is deleted during the call
            self.directory.resolve().mkdir(parents=True)

    def _get_claim_path(self, name: str) -> Path:
        return self.directory / f"{name}.claim"

    def _try_claim(self, name: str) -> bool:
        with self._translate_write_errors():
            self._create_directory()
            try:
                self._get_claim_path(name).touch(exist_ok=False)
            except FileExistsError:
                return False
        return True

    def _release_claim(self, name: str) -> None:
        with suppress(OSError):
            self._get_claim_path(name).unlink()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Ignore the errors of a cache that has just been deleted, and name the directory in any other."""
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise OSError(
                    f"Features cannot be cached in {self.directory}: {error.strerror}. Free some space, or replace "
                    "that directory with a symbolic link to a larger file system, and resume the run."
                ) from error
