"""Starting and supervising worker processes.

A worker's standard input is a pipe that is never written to. The worker exits when the pipe closes, either because
the parent stops the worker or because the parent was killed. Unlike a signal, this also works through a container.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from blocknas.storage.run_directory import WorkDirectory

WORKER_MODULE_ARGUMENTS = ["-P", "-m", "blocknas.launch.worker_main"]
CONFIG_FILENAME = "job.json"  # the config of a worker whose directory has no run manifest
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

EXIT_FAILED = 3  # the worker has recorded the cause
EXIT_NOT_READY = 4  # a result that the worker depends on is missing
EXIT_STALE_HANDLE = 74  # ESTALE from NFS; a new process opens every file again
EXIT_TEMPORARY_FAILURE = 75  # the database is unavailable; the worker has recorded the cause
EXIT_INTERRUPTED = 130

_CRASH_SIGNALS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
_MAX_IDLE_CRASHES = 3
_MAX_STALE_HANDLE_RESTARTS = 10
_GRACE_PERIOD_SECONDS = 20


def build_local_command(arguments: Sequence[str]) -> list[str]:
    """Return the command that runs `worker_main` with `arguments` in the current Python environment."""
    return [sys.executable, *WORKER_MODULE_ARGUMENTS, *arguments]


def exit_with_parent() -> None:
    """In a worker: raise KeyboardInterrupt when standard input closes, so that the worker releases its locks."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with SIGINT ignored
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main_thread_id = threading.get_ident()

    def interrupt_at_end_of_input() -> None:
        while os.read(0, 1):
            pass
        signal.pthread_kill(main_thread_id, signal.SIGINT)
        time.sleep(_GRACE_PERIOD_SECONDS)
        os._exit(EXIT_INTERRUPTED)

    threading.Thread(target=interrupt_at_end_of_input, daemon=True).start()


def _is_crash(exit_code: int) -> bool:
    # A container runtime reports a signal as 128 plus its number.
    return any(exit_code in (-signal_number, 128 + signal_number) for signal_number in _CRASH_SIGNALS)


class WorkerProcess:
    """A worker process that is restarted after a crash.

    Each crash is recorded against the tasks that were active, so that a task that keeps crashing is abandoned.
    """

    def __init__(
        self,
        directory: WorkDirectory,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_file: Path,
    ) -> None:
        self.name = name
        self.log_file = log_file
        self._directory = directory
        self._environment = environment
        self._command = [*command, "--name", name, "--log", str(log_file), "--exit-with-parent"]
        self._idle_crash_count = 0
        self._stale_handle_restart_count = 0
        self._process = self._start_process()

    def _start_process(self) -> subprocess.Popen[bytes]:
        self._directory.get_active_tasks_file(self.name).unlink(missing_ok=True)
        self.log_file.parent.mkdir(exist_ok=True)
        with self.log_file.open("ab") as log:
            return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._environment)

    def poll(self) -> int | None:
        """Return the exit code, or None if the worker is running or has just been restarted."""
        exit_code = self._process.poll()
        if exit_code is None:
            return None
        if exit_code == EXIT_STALE_HANDLE:
            self._stale_handle_restart_count += 1
            should_restart = self._stale_handle_restart_count <= _MAX_STALE_HANDLE_RESTARTS
        elif _is_crash(exit_code):
            self._record_crash(exit_code)
            should_restart = self._idle_crash_count < _MAX_IDLE_CRASHES
        else:
            should_restart = False
        if not should_restart:
            return exit_code
        self.request_stop()  # closes the old pipe
        self._process = self._start_process()
        return None

    def _record_crash(self, exit_code: int) -> None:
        active_tasks_file = self._directory.get_active_tasks_file(self.name)
        task_names = active_tasks_file.read_text().split() if active_tasks_file.exists() else []
        if not task_names:
            self._idle_crash_count += 1
            return
        self._directory.failure_directory.mkdir(exist_ok=True)
        for task_name in task_names:
            with self._directory.get_crash_file(task_name).open("a") as crash_file:
                crash_file.write(f"{self.name} exited with {exit_code}\n")

    def request_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def stop(self) -> None:
        self.request_stop()
        try:
            self._process.wait(_GRACE_PERIOD_SECONDS + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def record_exit_failure(self, exit_code: int) -> None:
        """Record a failure if `exit_code` indicates one that the worker could not record itself."""
        if exit_code in (0, EXIT_FAILED, EXIT_TEMPORARY_FAILURE):
            return
        if _is_crash(exit_code):
            cause = "killed repeatedly, most likely for lack of memory"
        else:
            last_line = self.log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = f"exit code {exit_code}; its log ends: {last_line}"
        self._directory.record_failure(self.name, None, cause, self.log_file)


def supervise_processes(
    workers: Sequence[WorkerProcess],
    on_poll: Callable[[], None] = lambda: None,
    is_done: Callable[[], bool] = lambda: False,
) -> None:
    """Wait until all `workers` have exited, or until `is_done()` holds after one has. No worker outlives this call."""
    running_workers = list(workers)
    try:
        while running_workers:
            time.sleep(0.05)
            on_poll()
            for worker in list(running_workers):
                exit_code = worker.poll()
                if exit_code is None:
                    continue
                running_workers.remove(worker)
                worker.record_exit_failure(exit_code)
                if is_done():
                    return
    finally:
        for worker in workers:
            worker.request_stop()
        for worker in workers:
            worker.stop()
