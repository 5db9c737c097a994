"""Running a job on Slurm. These functions import no numerical library, so that they work on a login node."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas.api.result import PathLike, Result
from blocknas.api.run_setup import FRESH_DRY_RUN_MESSAGE, archive_existing_run, materialize_search_space
from blocknas.errors import BlocknasError
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.stored_job import load_config

if TYPE_CHECKING:
    from blocknas.launch.doctor.probe import CheckResult
    from blocknas.launch.slurm.submission import Submission
    from blocknas.launch.status import RunStatus


def _resolve_run_directory(run: PathLike | Result) -> RunDirectory:
    path = Path(run).expanduser()
    if path.is_file():
        path = load_config(path, {}).output_directory
    return RunDirectory(path)


def submit(job: PathLike | None = None, *, dry_run: bool = False, fresh: bool = False, **settings: Any) -> "Submission":
    """Submit a job to Slurm, or submit the remaining work of an unfinished run.

    Parameters
    ----------
    job : str | Path | None, default=None
        A TOML job file.
    dry_run : bool, default=False
        Validate the job and return its batch scripts, without submitting them.
    fresh : bool, default=False
        Move an existing run to `<directory>.old-1` instead of resuming it.
    **settings
        Job keys, which override those of `job`, such as `out="runs/first"`.

    Returns
    -------
    submission : Submission
        Its `jobs` has a tuple (id, name, task count, dependency) per Slurm job, and its `scripts` has the batch
        scripts of a dry run.
    """
    from blocknas.launch.slurm.submission import dry_run_submission, submit_run

    if dry_run and fresh:
        raise BlocknasError(FRESH_DRY_RUN_MESSAGE)
    with materialize_search_space(settings) as settings:
        config = load_config(job, settings, fresh)
        if dry_run:
            return dry_run_submission(config)
        with archive_existing_run(config, fresh, has_data=False):
            return submit_run(config)


def status(run: PathLike | Result) -> "RunStatus":
    """Get the progress of a run, and the causes of its failures.

    Parameters
    ----------
    run : str | Path | Result
        A run directory, or its job file.

    Returns
    -------
    status : RunStatus
        Has `standing.state`, `blocks`, `jobs` and `failures`. Its `summary` is None unless the run is finished and
        passes its audit.
    """
    from blocknas.launch.status import get_status

    return get_status(_resolve_run_directory(run))


def cancel(run: PathLike | Result) -> int:
    """Cancel a run's Slurm jobs. Finished work is kept.

    Parameters
    ----------
    run : str | Path | Result
        A run directory, or its job file.

    Returns
    -------
    job_count : int
        Number of cancelled jobs.
    """
    from blocknas.launch.slurm.submission import cancel_run

    return cancel_run(_resolve_run_directory(run))


def doctor(job: PathLike | None = None, *, wait: float = 15, **settings: Any) -> "list[CheckResult]":
    """Check Slurm, the image, the database and the GPU.

    Parameters
    ----------
    job : str | Path | None, default=None
        A TOML job file with the cluster settings to check.
    wait : float, default=15
        Timeout for the probe job, in minutes.
    **settings
        Job keys, which override those of `job`.

    Returns
    -------
    checks : list of CheckResult
        Each has `name`, `detail` and `passed`, which is None for a skipped check.
    """
    from blocknas.launch.doctor.site_check import run_site_checks

    with materialize_search_space(settings) as settings:
        return list(run_site_checks(load_config(job, settings), wait))
