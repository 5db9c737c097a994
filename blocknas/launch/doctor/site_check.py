"""Checking a site with a small probe job. Without Slurm, the probe runs on this machine."""

import logging
import secrets
import shutil
import time
from collections.abc import Iterator

from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.doctor.probe import PROBE_FILENAME, CheckResult, ProbeResult, run_check
from blocknas.launch.slurm import sbatch, site
from blocknas.launch.slurm.commands import SlurmClient
from blocknas.launch.slurm.container import Container, create_container
from blocknas.launch.slurm.job_specs import ArrayTaskSpec, JobKind, JobSpec
from blocknas.launch.slurm.node import NodeTask
from blocknas.launch.slurm.runtime import check_runtime_version, find_container_runtime
from blocknas.launch.worker_process import CONFIG_FILENAME, WorkerProcess, supervise_processes
from blocknas.storage.atomic_files import wait_until_visible
from blocknas.storage.database import get_configured_database_url
from blocknas.storage.locks import acquire_lock
from blocknas.storage.run_directory import WorkDirectory
from blocknas.storage.serialization import read_record, write_record

log = logging.getLogger(__name__)


def _get_job_name_prefix(directory: WorkDirectory) -> str:
    return f"bn-{directory.path.name}-"


def _run_local_probe(directory: WorkDirectory, container: Container, config: ExperimentConfig) -> None:
    command = container.build_command(["probe", str(directory.path)], use_gpu=config.device != "cpu")
    log_file = directory.log_directory / "probe.log"
    supervise_processes([WorkerProcess(directory, "probe", command, container.build_environment(), log_file)])


def _submit_probe(directory: WorkDirectory, container: Container, config: ExperimentConfig) -> str:
    """Submit the probe job, after a database job if no server is configured, and return the probe's id."""
    prefix = _get_job_name_prefix(directory)
    time_limit = {"time": "15"}  # Slurm's backfill starts a short job sooner
    cluster = config.cluster.model_copy(update={**time_limit, "cpu": config.cluster.cpu.model_copy(update=time_limit)})

    def submit_job(kind: JobKind, flags: list[str], dependency: str = "") -> str:
        spec = JobSpec(name=prefix + kind, kind=kind, work=[ArrayTaskSpec()])
        arguments = [kind, str(directory.path), *flags]
        task = NodeTask(str(directory.path), spec.name, prefix, container, [arguments], gpu="--need-gpu" in flags)
        return sbatch.submit_job(directory, cluster, spec, dependency, task)

    gpu_flags = ["--need-gpu"] if sbatch.has_gpu_request(cluster) and config.device != "cpu" else []
    # The lock keeps the database job from exiting as unused before the probe is queued.
    with acquire_lock(directory.get_lock_file("run")):
        if get_configured_database_url():
            return submit_job("probe", ["--given-server", *gpu_flags])
        database_job_id = submit_job("database", [])
        return submit_job("probe", ["--own-server", *gpu_flags], f"after:{database_job_id}")


def _run_slurm_probe(
    directory: WorkDirectory, container: Container, config: ExperimentConfig, timeout_minutes: float
) -> str:
    """Submit the probe, wait until it has ended, and return its job id."""
    slurm = SlurmClient(config.cluster.name)
    prefix = _get_job_name_prefix(directory)
    try:
        job_id = _submit_probe(directory, container, config)
        log.info("Waiting for the probe, Slurm job %s.", job_id)
        deadline = time.monotonic() + 60 * timeout_minutes
        poll_interval = 1.0
        while jobs := slurm.list_jobs_by_prefix(prefix + "probe"):
            if time.monotonic() > deadline:
                raise BlocknasError(
                    f"The probe job is still {jobs[0].state.lower()} ({jobs[0].reason}) after {timeout_minutes:g} "
                    "minutes. Try a longer --wait."
                )
            poll_interval = min(1.2 * poll_interval, 15)
            time.sleep(poll_interval)
    finally:
        slurm.cancel_jobs(slurm.list_jobs_by_prefix(prefix))
    return job_id


def _run_probe(directory: WorkDirectory, config: ExperimentConfig, has_slurm: bool, timeout_minutes: float) -> str:
    container = create_container(config, directory.path)
    if has_slurm:
        job_id = _run_slurm_probe(directory, container, config, timeout_minutes)
        outcome = f"Slurm job {job_id} has ended"
    else:
        _run_local_probe(directory, container, config)
        outcome = "ran on this machine"
    if not wait_until_visible(directory.path, (directory.path / PROBE_FILENAME).exists):
        failures = directory.read_failures()
        cause = failures[0].cause if failures else f"check that the nodes can access {directory.path} and this Python."
        raise BlocknasError(f"The probe wrote no result: {cause}")
    return f"{outcome}, in {container.image or 'this environment'}"


def _describe_slurm(config: ExperimentConfig) -> str:
    version = SlurmClient(config.cluster.name).run_command("scontrol", "--version").strip()
    limits = site.get_submit_limits(config.cluster, "bn-doctor-")
    return f"{version}, which allows {limits.max_jobs} jobs in arrays of up to {limits.max_array_size}"


def run_site_checks(config: ExperimentConfig, timeout_minutes: float) -> Iterator[CheckResult]:
    config = site.apply_site_defaults(config)
    has_slurm = shutil.which("sbatch") is not None
    if has_slurm:
        slurm_check = run_check("Slurm", lambda: _describe_slurm(config))
        yield slurm_check
        if not slurm_check.passed:
            return
    else:
        yield CheckResult(name="Slurm", passed=None, detail="sbatch is not on PATH; `blocknas run` does not need it")
    # A runtime that is not on PATH here is no error, because cluster.setup may load it.
    if config.cluster.image and (shutil.which("apptainer") or shutil.which("singularity")):
        yield run_check("runtime", lambda: check_runtime_version(find_container_runtime()))

    # The probe's directory is next to the run directory, because the compute nodes must be able to access it.
    directory = WorkDirectory(config.output_directory.parent / f"doctor-{secrets.token_hex(4)}")
    write_record(directory.path / CONFIG_FILENAME, config)
    checks = [run_check("probe", lambda: _run_probe(directory, config, has_slurm, timeout_minutes))]
    probe_result = read_record(directory.path / PROBE_FILENAME, ProbeResult)
    if probe_result:
        checks += probe_result.checks
    yield from checks

    has_failed = any(check.passed is False for check in checks)
    has_logs = directory.slurm_directory.exists() or directory.log_directory.exists()
    if has_failed and has_logs:
        yield CheckResult(name="logs", passed=None, detail=f"kept in {directory.path}")
        return
    while has_slurm and SlurmClient(config.cluster.name).list_jobs_by_prefix(_get_job_name_prefix(directory)):
        time.sleep(1)
    shutil.rmtree(directory.path, ignore_errors=True)
