"""`run` and `deploy` on this machine."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blocknas.analyses.registry import summarize_analyses
from blocknas.config.garbage_collection import pause_garbage_collection
from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import DataSource
from blocknas.errors import BlocknasError
from blocknas.launch.local import processes
from blocknas.launch.prepare import check_deployable, lock_run_directory, prepare_run_directory, reopen_searches
from blocknas.launch.progress_display import track_run_progress
from blocknas.launch.resource_needs import check_cache_space
from blocknas.launch.slurm.commands import check_no_active_jobs
from blocknas.launch.terminal import format_count, print_line
from blocknas.results.audit.validity import get_validity
from blocknas.results.progress import describe_run
from blocknas.storage.cache_directory import remove_feature_cache
from blocknas.storage.run_directory import RunDirectory

_REPORT_MODULES = ("blocknas.results.collect", "matplotlib.backends.backend_pdf", "scipy.stats", "sklearn.metrics")


def _import_report_libraries() -> None:
    """Called while the workers run, so that these imports add nothing to the run's duration if a core is idle."""
    with pause_garbage_collection():
        for name in _REPORT_MODULES:
            importlib.import_module(name)


def run_local(
    config: ExperimentConfig, source: DataSource | None, requested_worker_count: int | None, show_progress: bool
) -> tuple[Path, dict[str, Any]]:
    """Prepare the run, train and write the report. Return the run directory and the summary."""
    processes.check_database()
    gpu_count = processes.count_gpus(config)
    with lock_run_directory(config.output_directory):
        check_no_active_jobs(config.output_directory)
        run = prepare_run_directory(config, source)
        reopen_searches(run, is_deployment=False)
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        if not run.is_complete():
            check_cache_space(run, uses_gpu=gpu_count > 0)
        if show_progress:
            prefix = "Resuming: " if run.fit_log_file.exists() else ""
            devices = format_count(gpu_count, "GPU") if gpu_count else "the CPU"
            print_line(
                f"{prefix}{describe_run(run)}; {format_count(worker_count, 'worker')} on {devices}.", stderr=True
            )
        with track_run_progress(run, run.blocks, show_progress) as refresh_progress:

            def poll_run() -> None:
                _import_report_libraries()
                refresh_progress()

            processes.run_training_workers(run, worker_count, poll_run)
        if run.is_complete():
            remove_feature_cache(run.path)
        with pause_garbage_collection():
            from blocknas.results.collect import collect_results

            summary = collect_results(run, summarize_analyses)
    validity = get_validity(summary)
    if validity.state == "partial":
        raise BlocknasError(
            f"{run.path} {validity.error_message}{processes.describe_failures(run)}\n{processes.RETRY_ADVICE}"
        )
    validity.require_valid(run.path)
    return run.path, summary


def deploy_local(config: ExperimentConfig, requested_worker_count: int | None, show_progress: bool) -> Path:
    """Search and fit on all subjects, and return the model directory."""
    processes.check_database()
    gpu_count = processes.count_gpus(config)
    with open_finished_run(config, gpu_count) as run:
        reopen_searches(run, is_deployment=True)
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        with track_run_progress(run, [run.deployment_block], show_progress) as refresh_progress:
            processes.run_deployment_workers(run, worker_count, refresh_progress)
    return run.model_directory


@contextmanager
def open_finished_run(config: ExperimentConfig, gpu_count: int) -> Iterator[RunDirectory]:
    """Lock and yield the run of `config`, which must be finished, valid and without Slurm jobs.

    Its feature cache is deleted if the block ends without an error.
    """
    with lock_run_directory(config.output_directory):
        check_no_active_jobs(config.output_directory)
        check_deployable(RunDirectory(config.output_directory))
        run = prepare_run_directory(config)
        check_cache_space(run, uses_gpu=gpu_count > 0)
        yield run
        remove_feature_cache(run.path)
