"""Planning the jobs that a run still needs, from its finished and its queued work. This module does not call Slurm."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from blocknas.config.cluster import ClusterSettings
from blocknas.errors import BlocknasError
from blocknas.launch.slurm.commands import QueuedJob
from blocknas.launch.slurm.job_specs import ArrayTask, ArrayTaskSpec, JobKind
from blocknas.launch.slurm.site import SubmitLimits
from blocknas.protocol import BlockId
from blocknas.results.audit.validity import get_stale_warning, read_validity
from blocknas.storage.run_directory import RunDirectory

type Dependency = PlannedJob | str  # a job of the same plan, or the id of a queued job


@dataclass(eq=False)
class PlannedJob:
    kind: JobKind
    array_tasks: list[ArrayTaskSpec] = field(default_factory=lambda: [ArrayTaskSpec()])
    after_start: list[Dependency] = field(default_factory=list)  # Slurm's `after`
    after_end: list[Dependency] = field(default_factory=list)  # Slurm's `afterany`


@dataclass(frozen=True)
class SubmissionPlan:
    jobs: list[PlannedJob]
    jobs_to_cancel: list[QueuedJob]  # queued jobs that need the results of new jobs, and so would start too early


@dataclass(frozen=True)
class _BlockWork:
    """The work of one block that is neither finished nor queued."""

    block_id: BlockId
    needs_search: bool
    test_subjects: list[str]


def plan_submission(
    run: RunDirectory,
    active_tasks: Sequence[ArrayTask],
    limits: SubmitLimits,
    use_managed_server: bool,
    is_deployment: bool,
) -> SubmissionPlan:
    """Return the jobs to submit, each after its dependencies: database, searches and refits, then the final job."""
    blocks = [run.deployment_block] if is_deployment else run.blocks
    final_kind: JobKind = "deploy" if is_deployment else "collect"

    queued_searches = {block_id for task in active_tasks if task.kind == "search" for block_id in task.blocks}
    unfinished_searches = {block.id for block in blocks if run.config.has_search and not block.read_selection()}
    missing_searches = unfinished_searches - queued_searches
    ids_to_cancel = _get_job_ids(active_tasks, ["refit"], missing_searches)
    retained_tasks = [task for task in active_tasks if task.job.id not in ids_to_cancel]
    queued_refits = {subject for task in retained_tasks for subject in task.test_subjects}
    missing_work = []
    for block in blocks:
        test_subjects = [subject for subject in block.find_unscored_subjects() if subject not in queued_refits]
        if block.id in missing_searches or test_subjects:
            missing_work.append(_BlockWork(block.id, block.id in missing_searches, test_subjects))

    jobs = []
    database_jobs = _get_job_ids(retained_tasks, ["database"])
    if use_managed_server and (missing_searches or queued_searches) and not database_jobs:
        jobs.append(PlannedJob("database"))
        database_jobs = [jobs[0]]

    # The final job takes one slot, whether it is queued already or is added below.
    used_slot_count = sum(task.kind != final_kind for task in retained_tasks) + len(jobs) + 1
    remaining_limits = SubmitLimits(limits.max_jobs - used_slot_count, limits.max_array_size)
    if missing_work and remaining_limits.max_jobs < 1:
        raise BlocknasError(
            f"The submit limit allows only {limits.max_jobs} job(s) of this run. Wait for other jobs to end."
        )
    training_jobs = _plan_training_jobs(
        missing_work, run.config.cluster, remaining_limits, retained_tasks, database_jobs
    )
    jobs += training_jobs

    queued_final_ids = _get_job_ids(retained_tasks, [final_kind])
    if missing_work or not (queued_final_ids or _has_current_outputs(run, is_deployment)):
        final_task = ArrayTaskSpec(blocks=[run.deployment_block.id] if is_deployment else [])
        dependencies = [*_get_job_ids(retained_tasks, ["search", "refit"]), *training_jobs]
        jobs.append(PlannedJob(final_kind, [final_task], after_end=dependencies))
        ids_to_cancel += queued_final_ids
    return SubmissionPlan(jobs, [task.job for task in active_tasks if task.job.id in ids_to_cancel])


def _plan_training_jobs(
    missing_work: list[_BlockWork],
    cluster: ClusterSettings,
    limits: SubmitLimits,
    active_tasks: Sequence[ArrayTask],
    database_jobs: list[Dependency],
) -> list[PlannedJob]:
    """Return search and refit arrays with at most `limits.max_jobs` tasks in total."""
    if not missing_work:
        return []
    all_search_ids = [work.block_id for work in missing_work if work.needs_search]
    if all_search_ids and limits.max_jobs == 1:  # a single job runs the searches and then the refits
        test_subjects = [subject for work in missing_work for subject in work.test_subjects]
        task = ArrayTaskSpec(blocks=all_search_ids, targets=test_subjects)
        return [PlannedJob("search", [task], database_jobs, after_end=_get_job_ids(active_tasks, ["search"]))]

    search_task_count = 0
    if all_search_ids:
        search_task_count = min(cluster.workers_per_block, limits.max_array_size, limits.max_jobs - 1)
    # If the limit does not allow a search array and a refit task per block, a group of blocks shares its arrays.
    group_count = min(len(missing_work), limits.max_jobs // (search_task_count + 1))
    max_refit_task_count = min(limits.max_array_size, limits.max_jobs // group_count - search_task_count)

    jobs = []
    for group in _split_evenly(missing_work, group_count):
        search_jobs = _get_job_ids(active_tasks, ["search"], {work.block_id for work in group})
        search_ids = [work.block_id for work in group if work.needs_search]
        if search_ids:
            search_tasks = [ArrayTaskSpec(blocks=search_ids)] * search_task_count
            jobs.append(PlannedJob("search", search_tasks, after_start=database_jobs))
            search_jobs.append(jobs[-1])
        refits = [(work.block_id, subject) for work in group for subject in work.test_subjects]
        if refits:
            refit_task_count = min(math.ceil(len(refits) / cluster.refits_per_task), max_refit_task_count)
            refit_tasks = [_create_refit_task(chunk) for chunk in _split_evenly(refits, refit_task_count)]
            jobs.append(PlannedJob("refit", refit_tasks, after_end=search_jobs))
    return jobs


def _split_evenly[T](items: Sequence[T], chunk_count: int) -> list[Sequence[T]]:
    bounds = [len(items) * index // chunk_count for index in range(chunk_count + 1)]
    return [items[start:stop] for start, stop in pairwise(bounds)]


def _get_job_ids(
    tasks: Sequence[ArrayTask], kinds: Collection[JobKind], block_ids: set[BlockId] | None = None
) -> list[Dependency]:
    """Return the sorted job ids of the `tasks` of these `kinds` that work on any of `block_ids`, if it is given."""
    matching_tasks = [task for task in tasks if task.kind in kinds]
    if block_ids is not None:
        matching_tasks = [task for task in matching_tasks if block_ids.intersection(task.blocks)]
    return [*sorted({task.job.id for task in matching_tasks})]


def _create_refit_task(refits: Sequence[tuple[BlockId, str]]) -> ArrayTaskSpec:
    block_ids = list(dict.fromkeys(block_id for block_id, _ in refits))
    return ArrayTaskSpec(blocks=block_ids, targets=[test_subject for _, test_subject in refits])


def _has_current_outputs(run: RunDirectory, is_deployment: bool) -> bool:
    """Return whether the final job's output, the model or the summary, is up to date."""
    if is_deployment:
        return (
            run.deployment_block.read_deployment_record() is not None
            and run.model_directory.exists()
            and not get_stale_warning(run.model_directory)
        )
    validity, _ = read_validity(run)
    return validity.state != "unchecked"
