"""Running a job on this machine, and reporting, auditing, comparing and deploying a run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from blocknas.analyses.registry import summarize_analyses
from blocknas.api.data import open_in_memory_data
from blocknas.api.result import PathLike, Result
from blocknas.api.run_setup import FRESH_DRY_RUN_MESSAGE, archive_existing_run, materialize_search_space
from blocknas.config.host_resources import check_process_limits
from blocknas.errors import BlocknasError
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.stored_job import load_config

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from blocknas.config.settings import ExperimentConfig
    from blocknas.data.source import DataSource
    from blocknas.launch.local.runtime_estimate import RuntimeEstimate
    from blocknas.launch.slurm.submission import Submission
    from blocknas.results.audit.checks import AuditResult
    from blocknas.results.compare import Comparison


@contextmanager
def _load_experiment(
    data: Any,
    y: Any,
    subject: Any,
    job_file: PathLike | None,
    /,
    fresh: bool = False,
    channel_names: list[str] | None = None,
    rate: float | None = None,
    axes: str | None = None,
    **settings: Any,
) -> "Iterator[tuple[ExperimentConfig, DataSource | None]]":
    """Yield the configuration for the arguments of `run`, and the data source if `data` is in memory."""
    with materialize_search_space(settings) as settings:
        if data is None or isinstance(data, str | Path):
            if data:
                settings["data"] = data
            yield load_config(job_file, settings, fresh), None
        else:
            array_options = {"channels": channel_names, "rate": rate, "axes": axes}
            source, settings = open_in_memory_data(data, y, subject, array_options, settings)
            yield load_config(job_file, settings | {"data": None}), source


def run(
    data: "PathLike | ArrayLike | None" = None,
    y: "ArrayLike | None" = None,
    subject: "ArrayLike | None" = None,
    *,
    job: PathLike | None = None,
    workers: int | None = None,
    progress: bool = True,
    fresh: bool = False,
    channel_names: list[str] | None = None,
    rate: float | None = None,
    axes: str | None = None,
    **settings: Any,
) -> Result:
    """Run a job on this machine, or resume it.

    For example, `blocknas.run(X, y, subject, out="runs/first", search={"trials": 20}).mean_accuracy`.

    Parameters
    ----------
    data : str | Path | array-like | mne.Epochs | mne.io.Raw | None, default=None
        A store, an `.npz` file, an array of shape (n_windows, n_channels, n_times), or MNE objects. None uses the
        data of `job`, or of the run that is resumed.
    y : array-like, shape (n_windows,), default=None
        Label of each window, for data in memory.
    subject : array-like, shape (n_windows,), default=None
        Subject id of each window, for data in memory.
    job : str | Path | None, default=None
        A TOML job file.
    workers : int | None, default=None
        Number of worker processes. None derives it from the CPUs, the GPUs and the memory. It does not affect the
        result.
    progress : bool, default=True
        Show a progress bar.
    fresh : bool, default=False
        Move an existing run to `<directory>.old-1` instead of resuming it.
    channel_names : list of str, length n_channels, default=None
        Names of the channels of an array.
    rate : float | None, default=None
        Sampling rate of an array, in Hz.
    axes : {"channels-first", "channels-last"} | None, default=None
        Order of an array's last two axes, if its shape is ambiguous.
    **settings
        Job keys, which override those of `job`. `search.space` may also be a function of `(trial, shape)`, a torch
        module or its class. Data in memory also accepts the options of `import_data`, such as `window="2s"`.

    Returns
    -------
    result : Result
        The scores, tables and figures of the finished run.

    Raises
    ------
    BlocknasError
        If the input is invalid, a subject has no score, or the audit fails.
    """
    check_process_limits()
    from blocknas.launch.local import experiment

    with (
        _load_experiment(data, y, subject, job, fresh, channel_names, rate, axes, **settings) as (config, source),
        archive_existing_run(config, fresh, has_data=source is not None),
    ):
        run_path, summary = experiment.run_local(config, source, workers, progress)
        return Result(run_path, summary)


def dry_run(
    data: "PathLike | ArrayLike | None" = None,
    y: "ArrayLike | None" = None,
    subject: "ArrayLike | None" = None,
    *,
    job: PathLike | None = None,
    workers: int | None = None,
    **settings: Any,
) -> "RuntimeEstimate":
    """Validate a job, count its fits and estimate its time, memory and disk space. No run is written.

    Parameters
    ----------
    data : str | Path | array-like | mne.Epochs | mne.io.Raw | None, default=None
        The data, as for `run`. An array has the shape (n_windows, n_channels, n_times).
    y, subject : array-like, shape (n_windows,), default=None
        Label and subject id of each window, for data in memory.
    job : str | Path | None, default=None
        A TOML job file.
    workers : int | None, default=None
        Number of worker processes to assume, as for `run`.
    **settings
        The other keyword arguments of `run`. `fresh=True` is an error.

    Returns
    -------
    estimate : RuntimeEstimate
        Has the expected wall time in `seconds`, the number of `workers`, each worker's `memory_bytes`, and the run
        directory's `disk_bytes`.
    """
    check_process_limits()
    from blocknas.launch.local.runtime_estimate import estimate_runtime

    if settings.get("fresh"):
        raise BlocknasError(FRESH_DRY_RUN_MESSAGE)
    settings.pop("progress", None)
    with _load_experiment(data, y, subject, job, **settings) as (config, source):
        return estimate_runtime(config, source, workers)


def report(run: PathLike | Result, studies: bool = False) -> Result:
    """Regenerate the tables and the report of a finished or partial run.

    Parameters
    ----------
    run : str | Path | Result
        A run directory.
    studies : bool, default=False
        Also write `study.db`, a SQLite copy of the Optuna studies.

    Returns
    -------
    result : Result
        The run's result.
    """
    from blocknas.results.collect import collect_results

    run_directory = RunDirectory(Path(run))
    if studies:
        from blocknas.search.study_sync import write_sqlite_copy

        write_sqlite_copy(run_directory)
    return Result(run_directory.path, collect_results(run_directory, summarize_analyses))


def audit(run: PathLike | Result, canary: str | None = None) -> "AuditResult":
    """Check that no test subject influenced the model that scores it.

    Parameters
    ----------
    run : str | Path | Result
        A run directory.
    canary : str | None, default=None
        A subject id. Its model is fitted again with the subject's data scrambled, and must have the same weights.

    Returns
    -------
    audit_result : AuditResult
        Has `passed`, which is true if the audit found no violation.
    """
    from blocknas.results.audit.checks import audit_run
    from blocknas.results.run_results import RunResults

    run_directory = RunDirectory(Path(run))
    if canary is not None:
        from blocknas.launch.local.canary import run_canary

        run_canary(run_directory, canary)
        if run_directory.summary_file.exists():
            report(run)  # a failed canary invalidates the stored result
    return audit_run(RunResults(run_directory), run_directory.read_summary())


def compare(run: PathLike | Result, *others: Any, metric: str | None = None) -> "list[Comparison]":
    """Compare a run with other runs or tables of scores, paired over their common subjects.

    Parameters
    ----------
    run : str | Path | Result
        A finished run.
    *others : str | Path | Result | pandas.DataFrame
        Runs, CSV files or data frames. A table has one row per subject, the column `subject`, and a column that is
        named after a metric.
    metric : str | None, default=None
        The metric to compare. The default is the run's metric, or else one that the tables have.

    Returns
    -------
    comparisons : list of Comparison, length len(others)
        Each has the `difference` (`run` minus the other, in the metric's unit), its 95% `interval`, `p`, the
        Holm-corrected `p_holm`, and the subject counts `wins`, `ties` and `losses`.
    """
    from blocknas.results.compare import compare_results

    return compare_results(Path(run), others, metric)


@overload
def deploy(run: PathLike | Result, *, slurm: Literal[False] = False, **settings: Any) -> Path: ...
@overload
def deploy(run: PathLike | Result, *, slurm: Literal[True], **settings: Any) -> "Submission": ...
def deploy(
    run: PathLike | Result, *, slurm: bool = False, workers: int | None = None, progress: bool = True, **settings: Any
) -> "Path | Submission":
    """Repeat the search and the fit on all subjects, and write the model to `RUN/model`.

    Parameters
    ----------
    run : str | Path | Result
        A finished run.
    slurm : bool, default=False
        Submit the work to Slurm, with the run's cluster settings.
    workers : int | None, default=None
        Number of local worker processes, as for `run`.
    progress : bool, default=True
        Show a progress bar.
    **settings
        The job keys `device` and `cluster`, which override those of the run.

    Returns
    -------
    model : Path | Submission
        The model directory, or with `slurm=True` the submitted `jobs`.
    """
    from blocknas.launch.prepare import make_deployment_config

    config = make_deployment_config(Path(run), settings)
    if slurm:
        from blocknas.launch.slurm.submission import submit_run

        _log_run_warnings(config)
        return submit_run(config, is_deployment=True)
    check_process_limits()
    from blocknas.launch.local.experiment import deploy_local
    from blocknas.launch.local.recovery import repair_finished_run

    repair_finished_run(config, workers, progress)
    _log_run_warnings(config)
    return deploy_local(config, workers, progress)


def _log_run_warnings(config: "ExperimentConfig") -> None:
    """The model card repeats these warnings, but the user should see them before the deployment starts."""
    summary = RunDirectory(config.output_directory).read_summary() or {}
    for warning in summary.get("warnings") or ():
        logging.getLogger(__name__).warning("%s", warning)
