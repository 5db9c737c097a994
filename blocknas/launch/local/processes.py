"""Choosing the number of local worker processes, and running them."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from blocknas.config import host_resources
from blocknas.config.host_resources import format_byte_size
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.resource_needs import (
    CPU_PROCESS_BYTES,
    GPU_PROCESS_BYTES,
    estimate_min_worker_bytes,
    estimate_worker_bytes,
)
from blocknas.launch.worker_process import (
    SINGLE_THREAD_ENVIRONMENT,
    WorkerProcess,
    build_local_command,
    supervise_processes,
)
from blocknas.protocol import DEPLOYMENT_BLOCK_ID
from blocknas.storage.database import get_configured_database_url
from blocknas.storage.run_directory import RunDirectory, WorkDirectory

RETRY_ADVICE = "Finished work is kept. Repeat the command to retry the rest."
_MAX_LISTED_FAILURES = 8

type PollCallback = Callable[[], None]


def check_database() -> None:
    url = get_configured_database_url()
    if url:
        from blocknas.search.study_database import check_server_connection

        check_server_connection(url)


def count_gpus(config: ExperimentConfig) -> int:
    """Return the number of GPUs to use. Raise BlocknasError if a required GPU is unavailable."""
    # The early returns avoid importing torch, which takes a second or two.
    if config.device == "cpu":
        return 0
    if config.device == "auto" and not host_resources.has_allocated_gpu():
        may_have_gpu = host_resources.has_gpu_device_file() or host_resources.has_gpu_driver()
        if not may_have_gpu or version("torch").endswith("+cpu"):
            return 0
    from blocknas.launch.gpus import GpuUnavailableError, get_gpu_count

    try:
        return get_gpu_count(config.device, host_resources.has_allocated_gpu())
    except GpuUnavailableError as error:
        raise BlocknasError(str(error)) from None


def resolve_worker_count(run: RunDirectory, gpu_count: int, requested_count: int | None) -> int:
    """Return `requested_count`, or else the largest count that the devices, the memory and the run's tasks allow."""
    if requested_count is not None and requested_count < 1:
        raise BlocknasError(f"workers must be 1 or more, not {requested_count}.")
    min_bytes = estimate_min_worker_bytes(run)
    host_resources.check_available_memory("Reading this data in batches", min_bytes)
    data_bytes = min_bytes if gpu_count else estimate_worker_bytes(run)
    shared_bytes = host_resources.get_shared_memory()
    if requested_count and requested_count * data_bytes > shared_bytes:
        raise BlocknasError(
            f"{requested_count} worker(s) need {format_byte_size(requested_count * data_bytes)} of memory for this "
            f"data, and {format_byte_size(shared_bytes)} is free. Use fewer workers."
        )
    if requested_count:
        return requested_count
    process_bytes = GPU_PROCESS_BYTES if gpu_count else CPU_PROCESS_BYTES
    memory_limit = shared_bytes // (data_bytes + process_bytes)
    device_limit = gpu_count or host_resources.get_cpu_count()  # one worker's concurrent fits saturate a GPU
    concurrent_trial_count = len(run.blocks) * min(run.config.trial_count, run.config.search.parallel)
    task_limit = max(concurrent_trial_count, len(run.subjects))
    return max(1, min(device_limit, memory_limit, task_limit))


def start_worker_process(
    directory: WorkDirectory,
    name: str,
    subcommand: str,
    options: Sequence[str] = (),
    extra_environment: Mapping[str, str] = {},
) -> WorkerProcess:
    command = build_local_command([subcommand, str(directory.path), *options])
    environment = {**os.environ, **SINGLE_THREAD_ENVIRONMENT, **extra_environment}
    return WorkerProcess(directory, name, command, environment, directory.log_directory / f"{name}.log")


def start_workers(
    run: RunDirectory, name_prefix: str, worker_count: int, subcommand: str, options: Sequence[str]
) -> list[WorkerProcess]:
    return [
        start_worker_process(run, f"{name_prefix}-{index}", subcommand, ["--worker-index", str(index), *options])
        for index in range(worker_count)
    ]


def run_training_workers(run: RunDirectory, worker_count: int, on_poll: PollCallback) -> None:
    run.clear_failures()
    if not run.is_complete():
        block_ids = [str(block.id) for block in run.blocks]
        workers = start_workers(run, "worker", worker_count, "work", ["--all-subjects", "--search", *block_ids])
        supervise_processes(workers, on_poll, run.is_complete)
    if run.is_complete():
        run.clear_failures()


def run_deployment_search(run: RunDirectory, worker_count: int, on_poll: PollCallback) -> None:
    run.clear_failures()
    config = run.config
    concurrent_fit_count = config.protocol.inner_folds * config.search.parallel if config.has_search else 1
    worker_count = min(worker_count, concurrent_fit_count)
    supervise_processes(start_workers(run, "worker", worker_count, "work", ["--search", DEPLOYMENT_BLOCK_ID]), on_poll)


def run_deployment_workers(run: RunDirectory, worker_count: int, on_poll: PollCallback) -> None:
    run_deployment_search(run, worker_count, on_poll)
    if run.deployment_block.read_selection():
        run.clear_failures()
        supervise_processes([start_worker_process(run, name="deploy", subcommand="deploy")], on_poll)
    if run.read_failures():
        raise BlocknasError(f"The deployment failed.{describe_failures(run)}")


def describe_failures(run: RunDirectory) -> str:
    """Return a list of the distinct failure causes with their logs, to append to an error message."""
    log_by_cause = {failure.cause: failure.log for failure in run.read_failures()}
    entries = [f"\n  - {cause}\n    log: {log_file}" for cause, log_file in log_by_cause.items()]
    return "".join(entries[:_MAX_LISTED_FAILURES])
