"""Submitting, resubmitting and cancelling a run. This runs on a login node, and imports neither torch nor numpy."""

import logging
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.prepare import lock_run_directory
from blocknas.launch.slurm import commands, sbatch, site, watchdog
from blocknas.launch.slurm.container import create_container
from blocknas.launch.slurm.job_specs import (
    ArrayTask,
    ArrayTaskSpec,
    JobKind,
    JobSpec,
    get_active_array_tasks,
    read_job_specs,
)
from blocknas.launch.slurm.node import NodeTask
from blocknas.launch.slurm.plan import Dependency, PlannedJob, SubmissionPlan, plan_submission
from blocknas.launch.slurm.preflight import run_preflight
from blocknas.results.audit.validity import read_validity
from blocknas.results.progress import describe_fit_count, describe_run
from blocknas.storage.atomic_files import wait_until_visible
from blocknas.storage.database import get_configured_database_url
from blocknas.storage.locks import acquire_lock
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import RunDirectory, read_manifest

log = logging.getLogger(__name__)

MAX_SUBMISSIONS_WITHOUT_PROGRESS = 3
_COMPLETING_TIMEOUT_SECONDS = 120
_MAX_DISPLAYED_DEPENDENCY_LENGTH = 49


class SubmittedJob(NamedTuple):
    id: str
    name: str
    task_count: int
    dependency: str


@dataclass(frozen=True)
class Submission:
    """The outcome of a submission.

    Attributes:
        description: A one-line description of the run or the analysis.
        message: What was queued, and how to monitor it.
        jobs: The submitted jobs, or in a dry run the jobs that would be submitted.
        scripts: In a dry run, the sbatch options and the commands of each job.
    """

    description: str
    message: str
    jobs: Sequence[SubmittedJob] = ()
    scripts: Sequence[str] = ()


def format_status_command(run: RunDirectory) -> str:
    return f"`blocknas status {shlex.quote(str(run.path))}`"


def _wait_for_completing_tasks(run: RunDirectory) -> list[ArrayTask]:
    """Return the active tasks once none is COMPLETING, because such a task may either end or be requeued."""
    deadline = time.monotonic() + _COMPLETING_TIMEOUT_SECONDS
    while True:
        tasks = get_active_array_tasks(run)
        if all(task.job.state != "COMPLETING" for task in tasks) or time.monotonic() > deadline:
            return tasks
        time.sleep(1)


def _plan_remaining_jobs(run: RunDirectory, is_deployment: bool, current_job_name: str | None = None) -> SubmissionPlan:
    """The job `current_job_name`, which calls this, does no more work but still counts towards the submit limit."""
    config = run.config
    active_tasks = [task for task in _wait_for_completing_tasks(run) if task.job.name != current_job_name]
    if config.has_search and config.cluster.workers_per_block > config.search.parallel:
        log.warning(
            "Only search.parallel = %d of a block's %d workers have a trial at a time; the others wait.",
            config.search.parallel,
            config.cluster.workers_per_block,
        )
    limits = site.get_submit_limits(config.cluster, commands.get_job_name_prefix(run))
    if current_job_name:
        limits = replace(limits, max_jobs=limits.max_jobs - 1)
    use_managed_server = get_configured_database_url() is None

    def make_plan(remaining_limits: site.SubmitLimits) -> SubmissionPlan:
        return plan_submission(run, active_tasks, remaining_limits, use_managed_server, is_deployment)

    return plan_with_watchdog(run, limits, make_plan)


def plan_with_watchdog(
    run: RunDirectory, limits: site.SubmitLimits, make_plan: Callable[[site.SubmitLimits], SubmissionPlan]
) -> SubmissionPlan:
    """Call `make_plan` with `limits` less the watchdog's slots, and add a watchdog to its jobs if none is pending."""
    is_pending = _has_pending_watchdog(run)
    if limits.max_jobs < watchdog.MIN_JOB_LIMIT:
        return make_plan(replace(limits, max_jobs=limits.max_jobs - int(is_pending)))
    plan = make_plan(replace(limits, max_jobs=limits.max_jobs - watchdog.WATCHDOG_SLOTS))
    if not plan.jobs or is_pending:
        return plan
    return replace(plan, jobs=[*plan.jobs, PlannedJob("watchdog")])


def _has_pending_watchdog(run: RunDirectory) -> bool:
    return any(job.is_watchdog and job.state == "PENDING" for job in commands.list_all_jobs(run))


def _run_watchdog(run: RunDirectory) -> None:
    """In the watchdog job: recover the held jobs, and submit a successor while the run has jobs."""
    with acquire_lock(run.get_lock_file("submit")):
        watchdog.recover_held_jobs(commands.create_slurm_client(run), commands.list_all_jobs(run))
        if not commands.get_active_jobs(run) or _has_pending_watchdog(run):
            return
        try:
            _submit_jobs(run, [PlannedJob("watchdog")], partial(sbatch.submit_job, run, run.config.cluster))
        except BlocknasError as error:
            log.warning("The run continues without a watchdog. %s", error)


def _build_worker_arguments(run: RunDirectory, kind: JobKind, task: ArrayTaskSpec, use_gpu: bool) -> list[str]:
    subcommand = "work" if kind in ("search", "refit") else kind
    arguments = [subcommand, str(run.path)]
    if use_gpu:
        arguments.append("--need-gpu")
    # A run without a search has no search job, so its refit tasks write the selections of their blocks.
    if kind == "search" or (kind == "refit" and not run.config.has_search):
        arguments += ["--search", *map(str, task.blocks)]
    if task.targets:
        arguments += ["--targets", *(str(run.subject_to_index[subject]) for subject in task.targets)]
    if kind == "search":
        arguments.append("--given-server" if get_configured_database_url() else "--own-server")
    return arguments


def _get_fit_log_size(run: RunDirectory) -> int:
    return run.fit_log_file.stat().st_size if run.fit_log_file.exists() else 0


def _format_dependency(job: PlannedJob, submitted_ids: dict[PlannedJob, str]) -> str:
    """Return the value of sbatch's --dependency for `job`."""

    def get_job_id(dependency: Dependency) -> str:
        return dependency if isinstance(dependency, str) else submitted_ids[dependency]

    conditions = []
    for dependency_type, dependencies in (("after", job.after_start), ("afterany", job.after_end)):
        if dependencies:
            conditions.append(":".join([dependency_type, *map(get_job_id, dependencies)]))
    return ",".join(conditions)


def _submit_jobs(
    run: RunDirectory,
    jobs: list[PlannedJob],
    submit_job: Callable[[JobSpec, str, NodeTask], str],
    idle_submission_count: int = 0,
) -> list[SubmittedJob]:
    """Call `submit_job` with the spec, dependency and task of each job. It returns the job's id."""
    prefix = commands.get_job_name_prefix(run)
    container = create_container(run.config, run.path, run.store_path)
    submission_number = 1 + max((spec.submission for spec in read_job_specs(run).values()), default=0)
    submitted_ids: dict[PlannedJob, str] = {}
    submitted_jobs = []
    for job in jobs:
        block_ids = job.array_tasks[0].blocks
        block_suffix = f"-{block_ids[0]}" if block_ids else ""
        spec = JobSpec(
            name=f"{prefix}{job.kind}{block_suffix}.{submission_number}",
            kind=job.kind,
            work=job.array_tasks,
            submission=submission_number,
            logged=_get_fit_log_size(run),
            idle_rounds=idle_submission_count,
        )
        use_gpu = spec.is_training_job and sbatch.has_gpu_request(run.config.cluster) and run.config.device != "cpu"
        task_arguments = [_build_worker_arguments(run, job.kind, task, use_gpu) for task in job.array_tasks]
        node_task = NodeTask(str(run.path), spec.name, prefix, container, task_arguments, use_gpu)
        dependency = _format_dependency(job, submitted_ids)
        submitted_ids[job] = submit_job(spec, dependency, node_task)
        if len(dependency) > _MAX_DISPLAYED_DEPENDENCY_LENGTH:
            dependency = "all of the above"
        submitted_jobs.append(SubmittedJob(submitted_ids[job], spec.name, len(job.array_tasks), dependency))
    return submitted_jobs


def dry_run_submission(config: ExperimentConfig) -> Submission:
    run = run_preflight(site.apply_site_defaults(config), "--dry-run")
    scripts = []

    def record_script(spec: JobSpec, dependency: str, task: NodeTask) -> str:
        header = sbatch.format_script_header(run, config.cluster, spec, dependency)
        task_commands = [task.container.build_command(arguments, task.gpu, "apptainer") for arguments in task.elements]
        unique_lines = dict.fromkeys(map(shlex.join, task_commands))
        scripts.append("\n".join([*header, *unique_lines]))
        return f"JOB{len(scripts)}"

    jobs = _submit_jobs(run, _plan_remaining_jobs(run, is_deployment=False).jobs, record_script)
    return Submission(describe_run(run), f"{describe_fit_count(run)} Nothing was queued.", jobs, scripts)


def submit_plan(run: RunDirectory, plan: SubmissionPlan, idle_submission_count: int = 0) -> list[SubmittedJob]:
    """Submit the jobs of `plan`. If any submission fails, cancel the jobs that this call has submitted."""
    slurm = commands.create_slurm_client(run)
    slurm.cancel_jobs(plan.jobs_to_cancel)
    run.clear_failures()
    previous_ids = {job.id for job in commands.list_all_jobs(run)}
    try:
        return _submit_jobs(run, plan.jobs, partial(sbatch.submit_job, run, run.config.cluster), idle_submission_count)
    except BaseException as error:
        slurm.cancel_jobs([job for job in commands.list_all_jobs(run) if job.id not in previous_ids])
        if not isinstance(error, BlocknasError):
            raise
        message = f"{error}\nNo job of this submission is left in the queue."
        if "Submit" in str(error):  # as in QOSMaxSubmitJobPerUserLimit
            message += " Lower cluster.max_jobs to fit the site's limit."
        raise BlocknasError(message) from None


def submit_run(config: ExperimentConfig, is_deployment: bool = False) -> Submission:
    """Submit jobs for the work of the run, or of its deployment, that is neither finished nor queued."""
    config = site.apply_site_defaults(config)
    commands.SlurmClient().run_command("sbatch", "--version")  # fails early without Slurm
    with lock_run_directory(config.output_directory, is_submission=True):
        has_active_jobs = False
        previous_manifest = read_manifest(config.output_directory)
        if previous_manifest:
            previous_run = RunDirectory(config.output_directory, previous_manifest)
            # Active jobs would stop at the old trial count, and squeue does not list those of another cluster.
            is_extension = previous_run.config.trial_count < config.trial_count
            if is_extension or previous_run.config.cluster.name != config.cluster.name:
                commands.check_no_active_jobs(config.output_directory)
            watchdog.recover_held_jobs(commands.create_slurm_client(previous_run), commands.list_all_jobs(previous_run))
            has_active_jobs = bool(commands.get_active_jobs(previous_run))
        flags = []
        if is_deployment:
            flags.append("--deployment")
        if has_active_jobs:
            flags.append("--in-use")
        run = run_preflight(config, *flags)
        plan = _plan_remaining_jobs(run, is_deployment)
        status_command = format_status_command(run)
        if plan.jobs:
            return Submission(describe_run(run), f"Queued. Follow it with {status_command}.", submit_plan(run, plan))
    if has_active_jobs:
        return Submission(describe_run(run), f"Everything that is missing is queued already. See {status_command}.")
    validity, _ = read_validity(run)
    validity.require_valid(run.path)
    return Submission(describe_run(run), f"Nothing is missing. See {status_command}.")


def resubmit_run(run: RunDirectory, job_name: str, was_interrupted: bool) -> bool:
    """In the final job `job_name`: submit the remaining work and a new final job, and return whether any was submitted.

    A submission that finished no fit is not repeated if one of its tasks failed, or after
    MAX_SUBMISSIONS_WITHOUT_PROGRESS such submissions in a row. If `job_name` is a watchdog, it recovers held jobs.
    """
    spec = read_job_specs(run)[job_name]
    if spec.kind == "watchdog":
        _run_watchdog(run)
        return True
    is_deployment = spec.kind == "deploy"

    def is_training_finished() -> bool:
        return bool(run.deployment_block.read_selection()) if is_deployment else run.is_complete()

    if not was_interrupted:
        wait_until_visible(run.path, is_training_finished)
        repair_run(run)
        if is_training_finished():
            return False
    has_new_fits = _get_fit_log_size(run) > spec.logged
    if not has_new_fits and run.read_failures():
        return False
    idle_submission_count = 0 if has_new_fits else spec.idle_rounds + 1
    if idle_submission_count >= MAX_SUBMISSIONS_WITHOUT_PROGRESS:
        raise BlocknasError(
            f"{idle_submission_count} submissions in a row finished no fit. Raise cluster.time or cluster.memory."
        )
    with lock_run_directory(run.path, is_submission=True):
        plan = _plan_remaining_jobs(run, is_deployment, current_job_name=job_name)
        for job in submit_plan(run, plan, idle_submission_count):
            log.info("Submitted %s as job %s.", job.name, job.id)
    return True


def cancel_run(run: RunDirectory) -> int:
    """Cancel the run's jobs and return their number."""
    if not run.slurm_directory.is_dir():
        return 0
    # Without the lock, jobs that a final job is resubmitting at this moment would be missed.
    with acquire_lock(run.get_lock_file("submit")):
        jobs = commands.list_all_jobs(run)
        commands.create_slurm_client(run).cancel_jobs(jobs)
    return len(jobs)
