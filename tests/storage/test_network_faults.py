"""Injected stale NFS handles, and leases that another host takes over."""

import errno
import os
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import assert_same_result, make_dataset, prepare_run, run_worker

import blocknas
from blocknas.launch.worker_process import WorkerProcess, supervise_processes
from blocknas.search.trial import TrialRunner
from blocknas.storage import atomic_files, lease, locks
from blocknas.storage.atomic_files import write_file_atomically
from blocknas.storage.run_directory import WorkDirectory

OTHER_HOST_LOCK = "pid=1\nhost=node7\nprocess=other:1/5\ntoken=0\n"


def test_interleaved_coroutines_are_fenced_independently(tmp_path):
    def write_steps(name):
        for step in range(3):
            write_file_atomically(tmp_path / f"{name}{step}", "")
            yield step

    with (
        locks.try_acquire_lock(tmp_path / "locks/a") as first_lease,
        locks.try_acquire_lock(tmp_path / "locks/b") as second_lease,
    ):
        first_task = first_lease.fence_coroutine(write_steps("a"))
        second_task = second_lease.fence_coroutine(write_steps("b"))
        assert (next(first_task), next(second_task)) == (0, 0)
        first_lease.path.write_text(OTHER_HOST_LOCK)
        assert next(second_task) == 1
        write_file_atomically(tmp_path / "unfenced", "")
        assert (list(first_task), list(second_task)) == ([], [2])
    assert sorted(os.listdir(tmp_path)) == ["a0", "b0", "b1", "b2", "locks", "unfenced"]
    assert [path.read_text() for path in (tmp_path / "locks").iterdir()] == [OTHER_HOST_LOCK]


def test_inner_fence_propagates_loss_of_outer_lease(tmp_path):
    reached_statements = []
    with (
        locks.try_acquire_lock(tmp_path / "outer") as outer_lease,
        locks.try_acquire_lock(tmp_path / "inner") as inner_lease,
        outer_lease.fence_writes(),
    ):
        with inner_lease.fence_writes():
            outer_lease.path.write_text(OTHER_HOST_LOCK)
            write_file_atomically(tmp_path / "result", "")
        reached_statements.append("after the inner fence")
    assert reached_statements == []
    assert os.listdir(tmp_path) == ["outer"]


@pytest.mark.parametrize("fit_error", [None, RuntimeError("a fault on the host that lost the lease")])
def test_worker_discards_fold_after_losing_lease(tmp_path, monkeypatch, finished_run, fit_error):
    monkeypatch.setattr(lease, "LEASE_TIMEOUT_SECONDS", 0.2)  # the other host never renews, so the fold is retried
    run = prepare_run(tmp_path / "run", make_dataset())
    original_fit = TrialRunner.fit_fold
    result_existed = []

    def fit_after_takeover(trial, stream_slot, fold):
        if (trial.get_result_file(fold), fold) == (run.blocks[0].get_fold_file(0, 0), 0):
            result_existed.append(trial.get_result_file(fold).exists())
            if len(result_existed) == 1:
                run.get_lock_file("trial-0-0-0").write_text(OTHER_HOST_LOCK)
                if fit_error:
                    raise fit_error
        yield from original_fit(trial, stream_slot, fold)

    monkeypatch.setattr(TrialRunner, "fit_fold", fit_after_takeover)
    run_worker(run)
    assert result_existed == [False, False]
    assert_same_result(blocknas.report(run.path).path, finished_run)


def test_stale_read_handles_do_not_change_result(tmp_path, monkeypatch, finished_run):
    run = prepare_run(tmp_path / "run", make_dataset())
    original_open = Path.open
    read_counts = Counter()

    def fail_every_third_open(path, mode="r", *arguments, **options):
        if mode == "rb" and path.is_relative_to(run.path) and not path.is_relative_to(run.store_path):
            file_type = "lock" if path.parent.name == "locks" else path.suffix
            read_counts[file_type] += 1
            if file_type in ("lock", ".json") and read_counts[file_type] % 3 == 0:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return original_open(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", fail_every_third_open)
        run_worker(run)
    assert min(read_counts["lock"], read_counts[".json"]) > 30
    assert_same_result(blocknas.report(run.path).path, finished_run)


def test_write_retries_stale_handle_up_to_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_files, "STALE_HANDLE_DELAYS", (0, 0))
    errors = [OSError(errno.ESTALE, "Stale file handle")] * 5

    def raise_next_error(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", raise_next_error)
    with pytest.raises(OSError, match="Stale file handle"):
        write_file_atomically(tmp_path / "record", "first")
    write_file_atomically(tmp_path / "record", "second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["second"]


@pytest.mark.parametrize(("error_count", "expected_start_count", "expected_failure_count"), [(1, 2, 0), (99, 11, 1)])
def test_unhandled_stale_handle_restarts_task(tmp_path, error_count, expected_start_count, expected_failure_count):
    code = f"""
import sys
from blocknas.launch import worker_main

def raise_stale_handle(arguments):
    with open(sys.argv[2] + "/starts", "a") as starts:
        starts.write("x")
        if starts.tell() <= {error_count}:
            raise OSError({errno.ESTALE}, "Stale file handle")
    return 0

worker_main._TASKS["collect"] = raise_stale_handle
worker_main.os._exit(worker_main.main())
"""
    directory = WorkDirectory(tmp_path)
    command = [sys.executable, "-c", code, "collect", tmp_path]
    supervise_processes([WorkerProcess(directory, "task", command, os.environ, tmp_path / "log")])
    assert len((tmp_path / "starts").read_text()) == expected_start_count
    failures = directory.read_failures()
    assert len(failures) == expected_failure_count
    assert all("Stale file handle" in failure.cause for failure in failures)
