"""Submitting an analysis: an array whose tasks each claim pending variants, and a job that writes the report."""

import math

from blocknas.analyses.registry import describe_analysis, write_variant_plan
from blocknas.config.settings import ExperimentConfig
from blocknas.launch.prepare import lock_run_directory
from blocknas.launch.slurm import commands, site
from blocknas.launch.slurm.job_specs import ArrayTaskSpec, get_active_array_tasks
from blocknas.launch.slurm.plan import PlannedJob, SubmissionPlan
from blocknas.launch.slurm.preflight import run_preflight
from blocknas.launch.slurm.submission import Submission, format_status_command, plan_with_watchdog, submit_plan
from blocknas.results.audit.validity import read_validity
from blocknas.storage.analysis_directory import AnalysisDirectory, AnalysisKind, Variant
from blocknas.storage.run_directory import RunDirectory

_PERMUTATIONS_PER_TASK = 10  # amortizes loading the data and computing its features


def submit_analysis(config: ExperimentConfig, kind: AnalysisKind, variants: list[Variant]) -> Submission:
    config = site.apply_site_defaults(config)
    commands.SlurmClient().run_command("sbatch", "--version")  # fails early without Slurm
    with lock_run_directory(config.output_directory, is_submission=True):
        run = RunDirectory(config.output_directory)
        validity, summary = read_validity(run)
        validity.require_valid(config.output_directory)
        assert summary
        active_tasks = get_active_array_tasks(run)
        flags = ["--analysis", "--in-use"] if active_tasks else ["--analysis"]
        run = run_preflight(config, *flags)
        directory = AnalysisDirectory(run, kind)
        status_command = format_status_command(run)

        if any(task.kind == kind for task in active_tasks):
            queued_plan = directory.read_plan()
            if queued_plan:
                message = f"That is queued already, and nothing was added. See {status_command}."
                return Submission(describe_analysis(directory, queued_plan), message)

        variant_plan = write_variant_plan(directory, variants, summary)
        pending_count = len(list(directory.iter_pending_variants(variant_plan)))
        max_task_count = math.ceil(pending_count / _PERMUTATIONS_PER_TASK) if kind == "permute" else pending_count
        # The new collect job also depends on those of other analyses, so that two reports are never written at once.
        other_collect_ids = sorted({task.job.id for task in active_tasks if task.kind == "collect"})

        def make_plan(limits: site.SubmitLimits) -> SubmissionPlan:
            free_slot_count = max(1, limits.max_jobs - len(active_tasks) - 1)
            task_count = min(max_task_count, limits.max_array_size, free_slot_count)
            array_jobs = [PlannedJob(kind, [ArrayTaskSpec()] * task_count)] if task_count else []
            collect_job = PlannedJob("collect", after_end=[*array_jobs, *other_collect_ids])
            return SubmissionPlan([*array_jobs, collect_job], jobs_to_cancel=[])

        site_limits = site.get_submit_limits(run.config.cluster, commands.get_job_name_prefix(run))
        jobs = submit_plan(run, plan_with_watchdog(run, site_limits, make_plan))
        return Submission(describe_analysis(directory, variant_plan), f"Queued. Follow it with {status_command}.", jobs)
