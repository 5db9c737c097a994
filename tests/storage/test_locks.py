import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from blocknas import BlocknasError
from blocknas.storage import lease, locks


@pytest.fixture(autouse=True)
def _short_lease_timeouts(monkeypatch):
    monkeypatch.setattr(lease, "OWNERLESS_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 1)


@pytest.mark.parametrize("content", [b"", b"\0" * 80])
def test_ownerless_lock_file_expires(tmp_path, content):
    (tmp_path / "run").write_bytes(content)
    with locks.acquire_lock_or_raise(tmp_path / "run", "The run"):
        assert b"pid=" in (tmp_path / "run").read_bytes()


def test_truncated_lock_file_stays_locked_while_renewed(tmp_path):
    acquired_event = threading.Event()
    release_event = threading.Event()

    def hold_lock():
        with locks.acquire_lock(tmp_path / "run"):
            (tmp_path / "run").write_bytes(b"")
            acquired_event.set()
            release_event.wait()

    threading.Thread(target=hold_lock, daemon=True).start()
    acquired_event.wait()
    with (
        pytest.raises(BlocknasError, match="in use by another process"),
        locks.acquire_lock_or_raise(tmp_path / "run", "The run"),
    ):
        pass
    release_event.set()


def test_lock_of_killed_local_process_is_free_immediately(tmp_path):
    code = "import os, pathlib, sys; from blocknas.storage.locks import acquire_lock\n"
    code += "with acquire_lock(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "run"])
    assert (tmp_path / "run").exists()
    with locks.try_acquire_lock(tmp_path / "run") as acquired_lease:
        assert acquired_lease


def test_takeover_of_expired_lock_is_mutually_exclusive(tmp_path):
    (tmp_path / "trial").write_text("pid=1\nhost=node7\nprocess=other:1/5\n")
    with locks.try_acquire_lock(tmp_path / "trial") as acquired_lease:
        assert not acquired_lease
    active_threads = []

    def count_concurrent_owners(thread_index):
        with locks.acquire_lock(tmp_path / "trial"):
            active_threads.append(thread_index)
            time.sleep(0.01)
            owner_count = len(active_threads)
            active_threads.remove(thread_index)
            return owner_count

    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(count_concurrent_owners, range(16))) == {1}
    assert not list(tmp_path.iterdir())
