"""Repairing a finished run before `deploy` or an analysis uses it."""

from contextlib import suppress

from blocknas.config.settings import ExperimentConfig
from blocknas.launch.local.experiment import run_local
from blocknas.launch.prepare import lock_run_directory
from blocknas.launch.slurm.commands import check_no_active_jobs
from blocknas.results.audit.validity import read_validity, was_finished
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import CorruptRecordError


def repair_finished_run(config: ExperimentConfig, requested_worker_count: int | None, show_progress: bool) -> None:
    """Recompute the records and tables that are corrupt or missing. A run that never finished is not resumed."""
    with lock_run_directory(config.output_directory):
        check_no_active_jobs(config.output_directory)
        run = RunDirectory(config.output_directory)
        is_finished = was_finished(run)
        with suppress(CorruptRecordError):
            is_finished = is_finished or run.is_complete()
        repair_run(run)
        validity, _ = read_validity(run)
    if is_finished and validity.state != "sound":
        run_local(config, None, requested_worker_count, show_progress)
