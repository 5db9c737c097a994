"""The callable that submitit runs on a compute node.

It runs outside the image, where Slurm's commands are available, and supervises the worker process. An interrupted job
requeues itself if the site allows it. The run's final job, which depends on all others, resubmits any remaining work.
"""

import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from blocknas.errors import BlocknasError
from blocknas.launch.slurm.commands import SlurmClient
from blocknas.launch.slurm.container import Container
from blocknas.launch.slurm.job_specs import FINAL_JOB_KINDS, get_job_log_file, get_job_spec_file
from blocknas.launch.slurm.watchdog import cancel_idle_watchdog
from blocknas.launch.worker_process import (
    EXIT_INTERRUPTED,
    EXIT_NOT_READY,
    EXIT_TEMPORARY_FAILURE,
    WorkerProcess,
    build_local_command,
)
from blocknas.storage.locks import try_acquire_lock
from blocknas.storage.run_directory import WorkDirectory

MAX_REQUEUES = 200  # ends the requeueing of a fit that is longer than the time limit
MAX_OUTAGE_REQUEUES = 20  # ends the requeueing of a worker whose database stays unavailable


@dataclass
class NodeTask:
    """The fields are pickled into queued jobs, so their names must not change.

    Attributes:
        folder: The path of the run directory.
        name: The Slurm job name.
        prefix: The prefix of the names of all jobs of the run.
        container: The image in which the worker runs.
        elements: The arguments of `worker_main` for each array task. The first argument is the subcommand.
        gpu: Whether the container gets access to the GPU.
    """

    folder: str
    name: str
    prefix: str
    container: Container
    elements: list[list[str]]
    gpu: bool

    @property
    def _directory(self) -> WorkDirectory:
        return WorkDirectory(self.folder)

    def __call__(self) -> None:
        array_index = os.environ.get("SLURM_ARRAY_TASK_ID")
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{array_index}" if array_index else os.environ["SLURM_JOB_ID"]
        arguments = self.elements[int(array_index or 0)]
        subcommand = arguments[0]
        worker_name = f"{subcommand}-{job_id}"
        log_file = get_job_log_file(self._directory, job_id)
        self._directory.get_failure_file(worker_name).unlink(missing_ok=True)
        received_signals = _install_signal_handlers()

        if subcommand == "watchdog":
            self._resubmit_remaining(job_id)
            return
        is_final_job = subcommand in FINAL_JOB_KINDS
        if is_final_job and self._resubmit_remaining(job_id):
            return

        try:
            command = self.container.build_command(arguments, self.gpu)
            worker = WorkerProcess(self._directory, worker_name, command, self.container.build_environment(), log_file)
        except BlocknasError as error:
            self._directory.record_failure(worker_name, None, str(error), log_file)
            raise
        exit_code = self._wait_for_worker(worker, received_signals, is_database=subcommand == "database")

        if signal.SIGTERM in received_signals:  # the job was cancelled or preempted
            if is_final_job and _was_preempted(job_id):
                self._resubmit_remaining(job_id, "--interrupted")
            sys.exit(EXIT_INTERRUPTED)
        restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if exit_code is None and restart_count >= MAX_REQUEUES:
            cause = f"reached its time limit {restart_count} times; raise cluster.time"
            self._directory.record_failure(worker_name, None, cause, log_file)
        elif exit_code is None or self._should_retry_after_outage(exit_code, restart_count, arguments):
            is_requeued = _requeue_job(job_id)
            if is_final_job and not is_requeued:
                self._resubmit_remaining(job_id, "--interrupted")
            sys.exit(exit_code or 1)
        elif exit_code != EXIT_NOT_READY:
            worker.record_exit_failure(exit_code)
        if is_final_job:
            cancel_idle_watchdog(SlurmClient(), self.prefix, self.name)
        if exit_code != 0:
            sys.exit(exit_code or 1)

    def _resubmit_remaining(self, job_id: str, *flags: str) -> bool:
        """Run `submission.resubmit_run` in a subprocess, and return whether new jobs do the remaining work."""
        log_file = get_job_log_file(self._directory, job_id)
        options = ["--name", f"resubmit-{job_id}", "--job-name", self.name, "--log", str(log_file), *flags]
        return subprocess.run(build_local_command(["resubmit", self.folder, *options])).returncode == 0

    def _wait_for_worker(self, worker: WorkerProcess, received_signals: list[int], is_database: bool) -> int | None:
        """Return the worker's exit code, or None if this process received a signal first."""
        check_interval = 2.0
        next_check_time = time.monotonic()
        try:
            while not received_signals:
                exit_code = worker.poll()
                if exit_code == EXIT_INTERRUPTED:
                    time.sleep(2)  # Slurm signals the worker too, and this process's signal may still be pending
                if exit_code is not None:
                    return exit_code
                if is_database and time.monotonic() > next_check_time:
                    if self._deregister_unused_database():
                        return 0
                    check_interval = min(1.1 * check_interval, 60)
                    next_check_time = time.monotonic() + check_interval
                time.sleep(0.2)
            return None
        finally:
            worker.stop()

    def _has_queued_job(self, *kinds: str) -> bool:
        try:
            jobs = SlurmClient().list_jobs_by_prefix(self.prefix)
        except BlocknasError:
            return True  # an unresponsive controller must not stop the run
        return any(job.name.removeprefix(self.prefix).startswith(kinds) for job in jobs)

    def _should_retry_after_outage(self, exit_code: int, restart_count: int, arguments: list[str]) -> bool:
        if exit_code != EXIT_TEMPORARY_FAILURE or restart_count >= MAX_OUTAGE_REQUEUES:
            return False
        # A managed server can only become available again while its job is queued.
        return "--own-server" not in arguments or self._has_queued_job("database")

    def _deregister_unused_database(self) -> bool:
        """Delete this database job's spec and return True if no queued job needs the server."""
        if self._has_queued_job("search", "probe"):
            return False
        # Check again under the run lock, so that no concurrent submission depends on a server that is about to stop.
        with try_acquire_lock(self._directory.get_lock_file("run")) as lock:
            if not lock or self._has_queued_job("search", "probe"):
                return False
            get_job_spec_file(self._directory, self.name).unlink(missing_ok=True)
            return True


def _install_signal_handlers() -> list[int]:
    """Return a list to which SIGUSR2 (sent before the time limit) and SIGTERM are appended when they arrive.

    This replaces submitit's handlers, which ignore SIGTERM and stop requeueing after three time limits.
    """
    received_signals: list[int] = []
    for signal_number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: received_signals.append(number))
    return received_signals


def _requeue_job(job_id: str) -> bool:
    print(f"Requeueing {job_id}.", flush=True)
    try:
        SlurmClient().run_command("scontrol", "requeue", job_id)
    except BlocknasError as error:
        print(f"The site does not requeue this job, so its work will be resubmitted. {error}", flush=True)
        return False
    return True


def _was_preempted(job_id: str) -> bool:
    try:
        description = SlurmClient().run_command("scontrol", "show", "job", job_id)
    except BlocknasError:
        return False
    return bool(re.search(r"PreemptTime=\d|JobState=PREEMPTED", description))
