"""Building a job's sbatch options, and submitting the job through submitit."""

import logging
import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import submitit

from blocknas.config.cluster import ClusterSettings, ResourceSettings
from blocknas.errors import BlocknasError
from blocknas.launch.slurm.job_specs import JobSpec, get_job_log_file, get_job_spec_file
from blocknas.launch.slurm.node import NodeTask
from blocknas.storage.database import DATABASE_URL_VARIABLE, get_configured_database_url
from blocknas.storage.run_directory import WorkDirectory
from blocknas.storage.serialization import write_record

WATCHDOG_INTERVAL_MINUTES = 30
_RESERVED_OPTIONS = {"array", "dependency", "job-name", "signal", "output", "error", "wrap", "wait"}
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES")


def parse_time_limit(time_limit: str) -> int:
    """Return the minutes, rounded up, of a Slurm time: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    days, _, clock_time = time_limit.rpartition("-")
    fields = [int(field) for field in clock_time.split(":")]
    if not days and len(fields) < 3:
        fields.insert(0, 0)  # M and M:S have no hours
    hours, minutes, seconds = [*fields, 0, 0][:3]
    return int(days or 0) * 1440 + hours * 60 + minutes + math.ceil(seconds / 60)


def _has_gpu_option(resources: ResourceSettings) -> bool:
    """Return whether the user's `sbatch` options request GPUs."""
    gres_entries = str(resources.sbatch.get("gres", "")).split(",")
    gres_names = [entry.removeprefix("gres/").partition(":")[0] for entry in gres_entries]
    return "gpu" in gres_names or any(key.startswith("gpus") and value for key, value in resources.sbatch.items())


def has_gpu_request(cluster: ClusterSettings) -> bool:
    return cluster.gpus != "0" or _has_gpu_option(cluster)


def _get_resources(cluster: ClusterSettings, spec: JobSpec) -> ResourceSettings:
    if spec.is_training_job:
        return cluster
    resources = cluster.get_cpu_resources()
    if spec.kind != "watchdog":
        return resources
    options = resources.sbatch | {"begin": f"now+{WATCHDOG_INTERVAL_MINUTES}minutes"}
    time_limit = str(min(parse_time_limit(resources.time), 10))  # Slurm's backfill starts a short job sooner
    return resources.model_copy(update={"time": time_limit, "cpus": 1, "sbatch": options})


def _add_database_export(export_option: str) -> str:
    """Return a value of --export that also passes on the database URL."""
    if export_option.upper() == "ALL":
        return export_option
    if export_option.upper() in ("NONE", "NIL"):
        return DATABASE_URL_VARIABLE
    return f"{export_option},{DATABASE_URL_VARIABLE}"


def _build_options(
    directory: WorkDirectory, cluster: ClusterSettings, spec: JobSpec, dependency: str
) -> dict[str, Any]:
    """Return the job's sbatch options. The user's options take precedence, and a false value omits an option."""
    if {"%", "\\", "\n", "'"}.intersection(str(directory.path)):
        raise BlocknasError(f"Slurm cannot write logs to {directory.path}: the path has a %, \\, ' or line break.")
    resources = _get_resources(cluster, spec)
    user_options = resources.sbatch
    conflicts = _RESERVED_OPTIONS.intersection(user_options)
    if conflicts:
        raise BlocknasError(f"cluster.sbatch cannot set {min(conflicts)}: blocknas reserves this option.")
    limit_minutes = parse_time_limit(resources.time)
    warning_seconds = 120 if limit_minutes > 15 else 20
    has_per_unit_memory = any(key.startswith("mem-per") and value for key, value in user_options.items())
    options: dict[str, Any] = {
        "job-name": spec.name,
        "time": str(limit_minutes),
        "signal": f"B:USR2@{warning_seconds}",
        "cpus-per-task": None if user_options.get("cpus-per-gpu") else resources.cpus,
        "mem": None if has_per_unit_memory else resources.memory,
        "requeue": cluster.requeue and not user_options.get("no-requeue"),
        "export": "ALL",
        "dependency": dependency,
        "kill-on-invalid-dep": "yes" if dependency else None,
        **resources.model_dump(include={"partition", "account", "qos"}),
        **user_options,
    }
    if spec.is_array:
        # This replaces submitit's --array, which limits an array to 256 concurrent tasks.
        options["array"] = f"0-{len(spec.work) - 1}"
        options["output"] = str(get_job_log_file(directory, "%A_%a"))
    if spec.is_training_job and cluster.gpus != "0" and not _has_gpu_option(cluster):
        options["gres"] = ",".join(filter(None, [f"gpu:{cluster.gpus}", options.get("gres")]))
    if get_configured_database_url() and options["export"]:
        options["export"] = _add_database_export(str(options["export"]))
    return {key: value for key, value in options.items() if value}


def format_script_header(
    directory: WorkDirectory, cluster: ClusterSettings, spec: JobSpec, dependency: str
) -> list[str]:
    """Return the #SBATCH lines and the setup lines of the job's script."""
    lines = []
    for key, value in sorted(_build_options(directory, cluster, spec, dependency).items()):
        if value is True:
            lines.append(f"#SBATCH --{key}")
        else:
            lines.append(f"#SBATCH --{key}={shlex.quote(str(value))}")
    return lines + _get_resources(cluster, spec).setup


@contextmanager
def _clean_environment() -> Iterator[None]:
    """Unset the variables that would override the script's options, or pass on the current job's id and GPUs."""
    connection_variables = {name: os.environ[name] for name in _CONNECTION_VARIABLES if name in os.environ}
    with submitit.helpers.clean_env(_GPU_VARIABLES):
        os.environ.update(connection_variables)
        yield


def submit_job(
    directory: WorkDirectory, cluster: ClusterSettings, spec: JobSpec, dependency: str, task: NodeTask
) -> str:
    """Submit a job or an array that runs `task`, and return its id. `dependency` is the value of --dependency."""
    options = _build_options(directory, cluster, spec, dependency)
    write_record(get_job_spec_file(directory, spec.name), spec)
    logging.getLogger("submitit").setLevel(logging.CRITICAL)
    try:
        # `exec` replaces the batch shell, so that Python receives the signal that Slurm sends to that shell.
        executor = submitit.SlurmExecutor(directory.slurm_directory, python=f"exec {shlex.quote(sys.executable)} -P")
        executor.update_parameters(
            setup=_get_resources(cluster, spec).setup or None,
            stderr_to_stdout=True,
            use_srun=False,
            wckey=None,
            # The keys must have underscores to replace submitit's defaults.
            additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
        )
        # submitit submits a single callable as a plain job. The `array` option decides how many callables run.
        callable_count = max(2, len(spec.work)) if spec.is_array else 1
        with _clean_environment():
            jobs = executor.submit_array([task] * callable_count)
    except RuntimeError as error:
        raise BlocknasError(f"Slurm refused the {spec.kind} job: {str(error).strip()}") from None
    return jobs[0].job_id.partition("_")[0]
