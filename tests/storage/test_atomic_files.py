import os
import subprocess
import sys

import pytest

from blocknas.storage import atomic_files
from blocknas.storage.atomic_files import create_directory_atomically, remove_stale_temp_files, write_file_atomically


def test_atomic_write_syncs_parent_directory_after_rename(tmp_path, monkeypatch):
    sync_calls = []

    def record_sync(descriptor):
        sync_calls.append((os.fstat(descriptor).st_ino, sorted(os.listdir(tmp_path))))

    monkeypatch.setattr(os, "fsync", record_sync)
    write_file_atomically(tmp_path / "a", "x")
    assert sync_calls[-1] == (tmp_path.stat().st_ino, ["a"])
    with create_directory_atomically(tmp_path / "b") as directory:
        (directory / "inner").write_text("x")
    assert (tmp_path / "b/inner").stat().st_ino in [inode for inode, _ in sync_calls]
    assert sync_calls[-1] == (tmp_path.stat().st_ino, ["a", "b"])


def test_full_disk_error_names_file_and_removes_temp_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*/result\.json"):
        write_file_atomically(tmp_path / "result.json", "x")
    assert not os.listdir(tmp_path)


def test_cleanup_removes_only_temp_files_of_dead_writers(tmp_path):
    code = "import os, sys, pathlib; from blocknas.storage.atomic_files import *\n"
    code += "with create_directory_atomically(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "store"])
    (killed_writer_path,) = tmp_path.iterdir()
    other_host_path = tmp_path / ".partial-node7-12-ab"
    other_host_path.touch()
    with create_directory_atomically(tmp_path / "store") as active_path:
        assert not killed_writer_path.exists()
        assert other_host_path.exists()
        remove_stale_temp_files(tmp_path, has_exclusive_access=True)
        assert list(tmp_path.iterdir()) == [active_path]


@pytest.mark.parametrize("has_attribute_cache", [False, True])
def test_wait_until_visible_polls_only_with_attribute_cache(tmp_path, monkeypatch, has_attribute_cache):
    monkeypatch.setattr(atomic_files, "has_attribute_cache", lambda _: has_attribute_cache)
    assert atomic_files.wait_until_visible(tmp_path, iter([False, True]).__next__) == has_attribute_cache
