"""Atomic writes, and reads that tolerate the caches and stale handles of network file systems."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

TEMP_FILE_PREFIX = ".partial-"
# Seconds until a change from another host is visible on NFS: the default `acdirmax`, plus a margin.
ATTRIBUTE_CACHE_TIMEOUT = 65
_CACHING_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "beegfs")
# A temporary file or directory that has not been modified for this long is stale.
_TEMP_FILE_TIMEOUT_SECONDS = 120
_TEMP_DIRECTORY_TIMEOUT_SECONDS = 86_400
STALE_HANDLE_DELAYS = (0, 0.1, 0.5, 2, 5)  # seconds before each retry
_write_guards: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("write_guards", default=())


def is_stale_handle(error: BaseException | None) -> bool:
    """Return whether `error` is ESTALE, which NFS gives for a file that another host has replaced or removed."""
    return isinstance(error, OSError) and error.errno == errno.ESTALE


def retry_stale_handle[T](path: Path, operation: Callable[[], T]) -> T:
    """Call `operation`, which must open `path` by name, and repeat it after ESTALE."""
    for delay in STALE_HANDLE_DELAYS:
        try:
            return operation()
        except OSError as error:
            if not is_stale_handle(error):
                raise
        time.sleep(delay)
        refresh_directory_cache(path.parent)
    return operation()


def read_file(path: Path) -> bytes:
    """Return the content of a file that another host may replace meanwhile."""
    return retry_stale_handle(path, path.read_bytes)


@contextmanager
def guard_writes(guard: Callable[[], None]) -> Iterator[None]:
    """Call `guard` before each atomic write in this context is committed. It cancels the write by raising."""
    token = _write_guards.set((*_write_guards.get(), guard))
    try:
        yield
    finally:
        _write_guards.reset(token)


def _check_write_guards() -> None:
    for guard in _write_guards.get():
        guard()


def get_temp_file_prefix() -> str:
    """Include the host name and the PID, so that other processes can check whether the writer is alive."""
    return f"{TEMP_FILE_PREFIX}{socket.gethostname()}-{os.getpid()}-"


def _make_temp_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(get_temp_file_prefix() + secrets.token_hex(4))


@contextmanager
def add_filename_to_errors(path: Path) -> Iterator[None]:
    """Set `path` as the filename of an OSError that has none, such as ENOSPC, or that names a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or TEMP_FILE_PREFIX in str(error.filename)):
            error.filename = str(path)
        raise


def _sync_to_disk(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def write_file_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    retry_stale_handle(path, lambda: _write_and_rename(path, content, mode))


def _write_and_rename(path: Path, content: str | bytes, mode: int) -> None:
    temp_path = _make_temp_path(path)
    try:
        with add_filename_to_errors(path):
            with open(temp_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            _check_write_guards()
            temp_path.replace(path)
            _sync_to_disk(path.parent)
    finally:
        temp_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `path` if the block ends without an error."""
    temp_path = _make_temp_path(path)
    remove_stale_temp_files(path.parent)
    try:
        with add_filename_to_errors(path):
            temp_path.mkdir()
            yield temp_path
            for written_path in [*temp_path.rglob("*"), temp_path]:
                _sync_to_disk(written_path)
            _check_write_guards()
            temp_path.rename(path)
            _sync_to_disk(path.parent)
    finally:
        shutil.rmtree(temp_path, ignore_errors=True)


def _is_stale_temp_file(path: Path, has_exclusive_access: bool) -> bool:
    local_writer = re.fullmatch(rf"{re.escape(TEMP_FILE_PREFIX + socket.gethostname())}-(\d+)-\w+", path.name)
    if local_writer:
        try:
            os.kill(int(local_writer[1]), 0)  # signal 0 only checks that the process exists
        except ProcessLookupError:
            return True
    elif has_exclusive_access:
        return True
    timeout = _TEMP_DIRECTORY_TIMEOUT_SECONDS if path.is_dir() else _TEMP_FILE_TIMEOUT_SECONDS
    return time.time() - path.stat().st_mtime > timeout


def remove_stale_temp_files(directory: Path, has_exclusive_access: bool = False) -> None:
    """Remove the temporary files of killed writers. Set `has_exclusive_access` if no other host writes there."""
    for path in directory.glob(f"{TEMP_FILE_PREFIX}*"):
        with suppress(OSError):  # the file belongs to another user, or its writer has just renamed it
            if not _is_stale_temp_file(path, has_exclusive_access):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def refresh_directory_cache(directory: Path) -> None:
    """Open `directory`, which makes NFS revalidate it and drop its cached negative lookups."""
    with suppress(OSError):
        os.close(os.open(directory, os.O_RDONLY))


def has_attribute_cache(path: Path) -> bool:
    return _is_caching_device(path.stat().st_dev)


@cache
def _is_caching_device(device_id: int) -> bool:
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for mount in mounts:
            if mount.split()[2] == f"{os.major(device_id)}:{os.minor(device_id)}":
                return mount.partition(" - ")[2].startswith(_CACHING_FILE_SYSTEMS)
    return False


def wait_until_visible(directory: Path, is_visible: Callable[[], object]) -> bool:
    """Poll `is_visible` until the attribute cache of `directory`, if any, has expired. Return its last result."""
    timeout = ATTRIBUTE_CACHE_TIMEOUT if has_attribute_cache(directory) else 0
    deadline = time.monotonic() + timeout
    while not is_visible():
        if time.monotonic() >= deadline:
            return False
        time.sleep(1)
    return True


def exists_uncached(path: Path) -> bool:
    """Like `Path.exists`, but bypass a cached negative lookup."""
    directory = path.parent
    refresh_directory_cache(directory)
    if path.exists():
        return True
    return directory.is_dir() and has_attribute_cache(directory) and path.name in os.listdir(directory)


def has_digest(path: Path, digest: str) -> bool:
    try:
        return compute_sha256(read_file(path)) == digest
    except FileNotFoundError:
        return False


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
