"""Recovering the jobs that Slurm holds after a failed launch.

A held job stays pending, and so does every job that depends on it. No job of the run may be running then, so a small
job without dependencies starts at intervals, releases the held ones, and submits its own successor.
"""

import logging
from contextlib import suppress

from blocknas.errors import BlocknasError
from blocknas.launch.slurm.commands import QueuedJob, SlurmClient

log = logging.getLogger(__name__)

WATCHDOG_SLOTS = 2  # a running watchdog and its successor
MIN_JOB_LIMIT = 10  # under a lower limit on queued jobs, training gets every slot


def recover_held_jobs(slurm: SlurmClient, jobs: list[QueuedJob]) -> None:
    """Release those of `jobs` that Slurm has held. Cancel those that stay held, so that they are submitted again."""
    for job in jobs:
        if not job.is_held_after_failure:
            continue
        try:
            slurm.run_command("scontrol", "release", job.full_id)
            log.info("Released job %s, which Slurm had held (%s).", job.full_id, job.reason)
        except BlocknasError as error:
            log.warning("Cancelling job %s, which Slurm holds (%s): %s", job.full_id, job.reason, error)
            slurm.run_command("scancel", job.full_id)


def cancel_idle_watchdog(slurm: SlurmClient, prefix: str, ending_job_name: str) -> None:
    """Cancel the watchdog if the job named `ending_job_name` is the last one that it watches."""
    with suppress(BlocknasError):  # a watchdog that finds no job exits without a successor
        jobs = [job for job in slurm.list_jobs_by_prefix(prefix) if job.name != ending_job_name]
        if all(job.is_watchdog for job in jobs):
            slurm.cancel_jobs(jobs)
