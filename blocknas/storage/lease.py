"""A lease: a lock file whose owner renews its mtime periodically, and that expires if the renewals stop.

It needs only exclusive creation and rename. Cluster file systems often lack `flock`, and also `RENAME_EXCHANGE`,
without which the filelock library never takes over the file of a dead owner.
"""

import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from blocknas.errors import BlocknasError
from blocknas.storage.atomic_files import (
    ATTRIBUTE_CACHE_TIMEOUT,
    add_filename_to_errors,
    compute_sha256,
    guard_writes,
    is_stale_handle,
    retry_stale_handle,
)

log = logging.getLogger(__name__)

LEASE_TIMEOUT_SECONDS = ATTRIBUTE_CACHE_TIMEOUT + 10.0
RENEWAL_INTERVAL_SECONDS = 2.0
OWNERLESS_TIMEOUT_SECONDS = 5.0  # for a file that names no owner, after a crash or on a full disk


class LeaseLostError(BlocknasError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"The lease {path} has expired or belongs to another process.")
        self.path = path


class LockFileState(NamedTuple):
    content: bytes
    inode: int
    mtime_ns: int

    @property
    def owner(self) -> dict[str, str]:
        fields = dict(re.findall(r"^(\w+)=(.*)\n", self.content.decode(errors="replace"), re.MULTILINE))
        return fields if fields.get("pid", "").isdecimal() and "host" in fields else {}


def _get_process_identity(pid: int) -> str | None:
    """Return a string that is unique across hosts and PID reuse, or None if the process is not alive."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    if state == b"Z":  # a zombie
        return None
    start_time = int(fields[18])
    return f"{_get_pid_namespace()}/{start_time}"


@cache
def _get_pid_namespace() -> str:
    """Return a string that is equal for processes that share PIDs: the same boot of a host, and the same container."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}:{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""


def _is_dead(owner: dict[str, str]) -> bool:
    """Return False also if `owner` is in another PID namespace, where its state is unknown."""
    namespace = owner.get("process", "").rpartition("/")[0]
    if not namespace or namespace != _get_pid_namespace():
        return False
    return _get_process_identity(int(owner["pid"])) != owner["process"]


def _get_expiry_timeout(state: LockFileState) -> float:
    """Return the seconds for which the lock file must be unchanged before a takeover."""
    if not state.owner:
        return OWNERLESS_TIMEOUT_SECONDS
    return 0 if _is_dead(state.owner) else LEASE_TIMEOUT_SECONDS


class Lease:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_lost = False
        self._created_state: LockFileState | None = None
        self._release_event = threading.Event()
        # The file of another owner as it was last read, and the monotonic time of the first read in that state.
        self._observed_state: LockFileState | None = None
        self._observed_time = 0.0

    def read_state(self) -> LockFileState | None:
        try:
            return retry_stale_handle(self.path, self._read_state)
        except FileNotFoundError:
            return None

    def _read_state(self) -> LockFileState:
        with self.path.open("rb") as file:  # opening makes NFS revalidate its cached mtime
            status = os.fstat(file.fileno())
            return LockFileState(file.read(1024), status.st_ino, status.st_mtime_ns)

    def acquire(self) -> bool:
        """Try once to acquire the lease, and return whether that succeeded."""
        with add_filename_to_errors(self.path):
            if not retry_stale_handle(self.path, self._create_or_take_over):
                return False
        self.is_lost = False
        self._release_event = threading.Event()
        threading.Thread(target=self._renew_until_released, args=[self._release_event], daemon=True).start()
        return True

    def release(self) -> None:
        self._release_event.set()
        try:
            if self._owns_lock_file():
                self.path.unlink(missing_ok=True)
        except OSError as error:
            if not is_stale_handle(error):  # if the file is still there, it expires
                raise

    def is_held(self) -> bool:
        """Read the lock file, since a process that was suspended may run before its renewal thread does."""
        if not self.is_lost and not self._owns_lock_file():
            self.is_lost = True
        return not self.is_lost

    def _check_held(self) -> None:
        if not self.is_held():
            raise LeaseLostError(self.path)

    @contextmanager
    def fence_writes(self) -> Iterator[None]:
        """Leave the block at its first atomic write after the lease is lost, and discard that write."""
        try:
            with guard_writes(self._check_held):
                yield
        except LeaseLostError as error:
            if error.path != self.path:
                raise
            log.warning("%s Its task is abandoned.", error)

    def fence_coroutine[Y](self, coroutine: Generator[Y, None, None]) -> Generator[Y, None, None]:
        """Run `coroutine` until it ends or the lease is lost. The fence does not apply while it is suspended."""
        with closing(coroutine):
            while True:
                values: list[Y] = []
                with self.fence_writes(), suppress(StopIteration):
                    if self.is_lost:
                        raise LeaseLostError(self.path)
                    values.append(next(coroutine))
                if not values:
                    return
                yield values[0]

    def _create_or_take_over(self) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return self._create_lock_file(self.path) or self._take_over()

    def _create_lock_file(self, path: Path) -> bool:
        fields = {
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "process": _get_process_identity(os.getpid()) or "",
            "token": secrets.token_hex(8),
        }
        content = "".join(f"{key}={value}\n" for key, value in fields.items()).encode()
        try:
            file = path.open("xb")
        except FileExistsError:
            return False
        try:
            with file:
                file.write(content)
                self._created_state = LockFileState(content, os.fstat(file.fileno()).st_ino, 0)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        return True

    def _take_over(self) -> bool:
        state = self.read_state()
        if state is None:
            return False
        if state != self._observed_state:
            self._observed_state = state
            self._observed_time = time.monotonic()
        timeout = _get_expiry_timeout(state)
        overdue_seconds = time.monotonic() - self._observed_time - timeout
        if overdue_seconds < 0:
            return False
        # Exclusive creation of the successor file elects one process. The generation increases every
        # LEASE_TIMEOUT_SECONDS, so a winner that crashes does not block the takeover.
        state_digest = compute_sha256(repr(state).encode())[:12]
        generation = int(overdue_seconds // LEASE_TIMEOUT_SECONDS)
        successor = self.path.with_name(f"{self.path.name}.next-{state_digest}-{generation}")
        if not self._create_lock_file(successor):
            return False
        try:
            if self.read_state() != state:
                successor.unlink()
                return False
            successor.replace(self.path)
        except BaseException:
            successor.unlink(missing_ok=True)
            raise
        return True

    def _owns_lock_file(self) -> bool:
        state = self.read_state()
        if state is None or self._created_state is None:
            return False
        if state.content == self._created_state.content:
            return True
        return not state.owner and state.inode == self._created_state.inode  # the file has lost its content

    def _renew_until_released(self, release_event: threading.Event) -> None:
        renewal_time = time.monotonic()
        while not release_event.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(OSError):
                if self._owns_lock_file():
                    os.utime(self.path)
                    renewal_time = time.monotonic()
            if time.monotonic() - renewal_time > LEASE_TIMEOUT_SECONDS / 2 and not release_event.is_set():
                self.is_lost = True
                return
