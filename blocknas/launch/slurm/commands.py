"""Running Slurm's client commands. The prefix of a job's name identifies the run that it belongs to."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from blocknas.errors import BlocknasError
from blocknas.storage.run_directory import RunDirectory, read_manifest

# Environment variables with these prefixes filter the jobs that a command lists or cancels, or select another cluster.
_IGNORED_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SACCT_", "SCONTROL_", "SLURM_CLUSTERS")
_COMMAND_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class QueuedJob:
    """One row of `squeue`: a job, or one task of an array."""

    id: str  # for an array task, the id of the array
    array_task_id: str | None
    name: str
    state: str
    reason: str

    @property
    def full_id(self) -> str:
        return self.id if self.array_task_id is None else f"{self.id}_{self.array_task_id}"

    @property
    def is_watchdog(self) -> bool:
        return "-watchdog." in self.name

    @property
    def is_held_after_failure(self) -> bool:
        """Whether Slurm holds the job, as in `launch failed requeued held`. False for a user's or an admin's hold."""
        return self.state == "PENDING" and bool(re.search(r"requeued.held|JobHoldMaxRequeue", self.reason))


@dataclass(frozen=True)
class SlurmClient:
    cluster: str | None = None  # None selects the local cluster

    def run_command(self, program: str, *arguments: str) -> str:
        """Return the standard output of `program`. Raise BlocknasError if it is missing, fails or times out."""
        if shutil.which(program) is None:
            raise BlocknasError(f"{program} is not on PATH. Use a Slurm login node, or `blocknas run` without Slurm.")
        command = [program]
        if self.cluster and program != "sacctmgr":
            command.append(f"--clusters={self.cluster}")
        command += arguments
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLE_PREFIXES)
        }
        try:
            process = subprocess.run(
                command, env=environment, capture_output=True, errors="replace", timeout=_COMMAND_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise BlocknasError(f"{program} timed out after {_COMMAND_TIMEOUT_SECONDS} seconds.") from None
        if process.returncode:
            raise BlocknasError(f"{program} failed: {process.stderr.strip()}")
        return process.stdout

    def list_jobs(self, *filters: str) -> list[QueuedJob]:
        """Return the queued jobs that match the squeue options in `filters`, with one entry per array task."""
        output = self.run_command("squeue", *filters, "--all", "--noheader", "--array", "--format=%F|%K|%T|%r|%j")
        jobs = []
        for line in output.splitlines():
            if line.count("|") < 4:  # --clusters adds a line with the cluster's name
                continue
            job_id, array_task_id, state, reason, name = line.split("|", 4)
            jobs.append(QueuedJob(job_id, array_task_id if array_task_id.isdigit() else None, name, state, reason))
        return jobs

    def list_jobs_by_prefix(self, prefix: str, user_id: int | None = None) -> list[QueuedJob]:
        """Return the jobs of `user_id`, by default the current user, whose names start with `prefix`."""
        if user_id is None:
            user_id = os.getuid()
        return [job for job in self.list_jobs(f"--user={user_id}") if job.name.startswith(prefix)]

    def cancel_jobs(self, jobs: list[QueuedJob]) -> None:
        if jobs:
            # Cancel the newest first, so that no job starts because its dependency was cancelled.
            self.run_command("scancel", *sorted({job.id for job in jobs}, key=int, reverse=True))


def create_slurm_client(run: RunDirectory) -> SlurmClient:
    return SlurmClient(run.config.cluster.name)


def get_job_name_prefix(run: RunDirectory) -> str:
    return f"bn-{run.manifest.id}-"


def list_all_jobs(run: RunDirectory) -> list[QueuedJob]:
    if not run.slurm_directory.is_dir() or not shutil.which("squeue"):
        return []
    submitter_id = run.slurm_directory.stat().st_uid
    return create_slurm_client(run).list_jobs_by_prefix(get_job_name_prefix(run), submitter_id)


def get_active_jobs(run: RunDirectory) -> list[QueuedJob]:
    """Return the run's queued jobs except the watchdog, which writes no results."""
    return [job for job in list_all_jobs(run) if not job.is_watchdog]


def check_no_active_jobs(run_directory: Path) -> None:
    manifest = read_manifest(run_directory)
    if manifest is None:
        return
    jobs = get_active_jobs(RunDirectory(run_directory, manifest))
    if jobs:
        raise BlocknasError(
            f"{run_directory} has {len(jobs)} job(s) in Slurm. Wait for them, or use `blocknas cancel`."
        )


def query_failed_jobs(run: RunDirectory, job_names: list[str]) -> list[tuple[str, str, str]]:
    """Return the id, name and state of each failed job in `job_names`, or [] if the site has no job accounting."""
    start_date = run.manifest.created - timedelta(days=1)
    options = [f"--starttime={start_date:%Y-%m-%d}", f"--name={','.join(job_names)}", "--format=jobid,jobname,state"]
    try:
        output = create_slurm_client(run).run_command("sacct", "-nPX", *options)
    except BlocknasError:
        return []
    failed_jobs = []
    for line in output.splitlines():
        job_id, name, full_state = line.split("|")
        state = full_state.split()[0]  # as in "CANCELLED by 1000"
        if state not in ("COMPLETED", "PENDING", "RUNNING", "REQUEUED"):
            failed_jobs.append((job_id, name, state))
    return failed_jobs
