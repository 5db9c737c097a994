"""Locks between processes and hosts.

If the owner of a lock dies, the lock is free immediately on the same host, and on other hosts after
`LEASE_TIMEOUT_SECONDS` without a renewal.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from blocknas.errors import BlocknasError
from blocknas.storage.lease import LEASE_TIMEOUT_SECONDS, RENEWAL_INTERVAL_SECONDS, Lease, LockFileState

log = logging.getLogger(__name__)

_TAKEOVER_NOTICE_DELAY_SECONDS = 10


@cache  # a Lease measures how long the lock file has been unchanged, so it must persist between attempts
def _get_lease(path: Path, thread_id: int) -> Lease:
    return Lease(path)


@contextmanager
def _release_on_exit(lease: Lease) -> Iterator[None]:
    try:
        yield
    finally:
        lease.release()


@contextmanager
def acquire_lock(path: Path) -> Iterator[Lease]:
    """Block until the lock is acquired, with exponential backoff."""
    lease = _get_lease(path, threading.get_ident())
    delay_seconds = 0.005
    while not lease.acquire():
        delay_seconds = min(1.3 * delay_seconds, 0.25)
        time.sleep(delay_seconds)
    with _release_on_exit(lease):
        yield lease


@contextmanager
def try_acquire_lock(path: Path) -> Iterator[Lease | None]:
    """Acquire the lock without blocking. Yield its lease, or None if another process holds it."""
    lease = _get_lease(path, threading.get_ident())
    if lease.acquire():
        with _release_on_exit(lease):
            yield lease
    else:
        yield None


def is_lock_held(path: Path) -> bool:
    """Estimate from the file's mtime whether a live process holds the lock. Clock skew gives false negatives."""
    try:
        return abs(time.time() - path.stat().st_mtime) < 2 * RENEWAL_INTERVAL_SECONDS
    except OSError:  # the file is absent, or its NFS handle is stale
        return False


def _was_renewed(previous_state: LockFileState, state: LockFileState) -> bool:
    return state.content == previous_state.content and state.mtime_ns != previous_state.mtime_ns


@contextmanager
def acquire_lock_or_raise(path: Path, resource_name: str) -> Iterator[None]:
    """Block until the lock is acquired, but raise BlocknasError as soon as another process renews it."""
    lease = _get_lease(path, threading.get_ident())
    notice_time = time.monotonic() + _TAKEOVER_NOTICE_DELAY_SECONDS
    previous_state = None
    while not lease.acquire():
        state = lease.read_state()
        if previous_state and state and _was_renewed(previous_state, state):
            owner = "process {pid} on {host}".format_map(state.owner) if state.owner else "another process"
            raise BlocknasError(f"{resource_name} is in use by {owner}. Wait for it to end, or stop it.")
        if time.monotonic() > notice_time:
            log.info(
                "The lock on %s is not being renewed; it expires within %d s.", resource_name, LEASE_TIMEOUT_SECONDS
            )
            notice_time = math.inf
        previous_state = state
        time.sleep(0.1)
    with _release_on_exit(lease):
        yield
