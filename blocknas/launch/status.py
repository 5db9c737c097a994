"""The status of a run, from its directory and from Slurm. This runs on a login node."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blocknas.analyses.registry import describe_unfinished_analyses
from blocknas.errors import BlocknasError, format_list
from blocknas.launch.slurm.job_specs import ArrayTask, get_active_array_tasks, get_failed_jobs
from blocknas.results.audit.validity import RunValidity, get_stale_warning, read_validity
from blocknas.results.progress import BlockStatus, describe_run, get_block_status
from blocknas.storage.database import get_outage_reason
from blocknas.storage.records import FailureRecord
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import CorruptRecordError


@dataclass(frozen=True)
class RunStatus:
    """The progress of a run.

    Attributes:
        path: The run directory.
        description: A one-line description of the run.
        standing: Whether the run is finished and valid.
        summary: The contents of `summary.json` if the run is finished and valid, and None otherwise.
        is_active: Whether a local process or a Slurm job is working on the run.
        metric: The name of the metric that the search optimizes.
        trial_count: The number of trials per block.
        blocks: The progress of each block, followed by that of the deployment if it has started.
        jobs: The run's queued Slurm jobs, with one entry per array task.
        failures: The recorded failures of unfinished work.
        failed_jobs: The label, Slurm state and log file of each failed job, if the run is incomplete and inactive.
        messages: Further notes for the user.
    """

    path: Path
    description: str
    standing: RunValidity
    summary: dict[str, Any] | None
    is_active: bool
    metric: str
    trial_count: int
    blocks: list[BlockStatus]
    jobs: list[ArrayTask]
    failures: list[FailureRecord]
    failed_jobs: list[tuple[str, str, Path]]
    messages: list[str]


def _query_slurm(run: RunDirectory) -> tuple[list[ArrayTask], list[str]]:
    """Return the run's active tasks and any messages about them."""
    try:
        tasks = get_active_array_tasks(run)
    except BlocknasError as error:
        return [], [f"The Slurm query failed, so queued jobs are not shown: {error}"]
    held_ids = [task.job.full_id for task in tasks if task.job.is_held_after_failure]
    if not held_ids:
        return tasks, []
    return tasks, [f"Slurm holds job(s) {format_list(held_ids)} after a failed launch. `submit` releases them at once."]


def get_status(run: RunDirectory) -> RunStatus:
    stale_warning = get_stale_warning(run.model_directory)
    messages = [stale_warning] if stale_warning else []
    tasks, slurm_messages = _query_slurm(run)
    messages += slurm_messages
    deployment_block = run.deployment_block
    has_deployment = deployment_block.path.exists() or any(deployment_block.id in task.blocks for task in tasks)
    blocks = [*run.blocks, deployment_block] if has_deployment else run.blocks
    is_active = bool(tasks) or run.has_active_driver()
    try:
        validity, summary = read_validity(run)
        block_statuses = [get_block_status(block) for block in blocks]
        analysis_messages = describe_unfinished_analyses(run)
        failures = run.read_failures() if not summary or has_deployment or analysis_messages else []
    except CorruptRecordError as error:
        raise BlocknasError(f"{error} The run has no result until `run` or `submit` has repaired it.") from None
    for message in analysis_messages:
        messages.append(message if is_active else f"{message} Repeat the command to resume.")

    is_unfinished = not summary or (has_deployment and is_active)
    has_open_search = not all(status.parameter_count for status in block_statuses)
    outage_reason = get_outage_reason(run, is_active) if is_unfinished and has_open_search else None
    if outage_reason:
        messages.append(
            f"The database is down: {outage_reason}. Workers finish their current trials, and report them when it is "
            "available again."
        )
    return RunStatus(
        path=run.path,
        description=describe_run(run),
        standing=validity,
        summary=summary,
        is_active=is_active,
        metric=run.config.resolved_recipe.metric,
        trial_count=run.config.trial_count,
        blocks=block_statuses,
        jobs=tasks,
        failures=failures,
        failed_jobs=get_failed_jobs(run) if validity.state == "partial" and not is_active else [],
        messages=messages,
    )
