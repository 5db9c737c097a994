"""`run --dry-run`: a run's fits, time, memory and disk space, extrapolated from a short measurement on this machine."""

import json
import time
import timeit
from dataclasses import dataclass

import torch

from blocknas.config import host_resources
from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import DataSource
from blocknas.data.store import is_store
from blocknas.launch.local import processes
from blocknas.launch.prepare import prepare_dry_run
from blocknas.launch.resource_needs import (
    GPU_PROCESS_BYTES,
    estimate_min_worker_bytes,
    estimate_worker_bytes,
    get_free_cache_space,
    get_signal_bytes,
)
from blocknas.results.progress import describe_fit_count, describe_run, get_progress
from blocknas.search.cache_size import TableSpec, list_cached_tables
from blocknas.search.timing import measure_training_times
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import configure_device, get_device_name

# The work besides fitting, on a machine where `_measure_slowdown` returns 1.
_REFERENCE_BENCHMARK_SECONDS = 0.07
_STARTUP_AND_REPORT_SECONDS = 7
_REPORT_SECONDS_PER_WINDOW = 1e-4
_SECONDS_PER_TRIAL = 0.15  # its proposal, its records, and its share of the study and the selection
_SECONDS_PER_SUBJECT = 0.04
_CHECKSUM_BYTES_PER_SECOND = 1e9
_READ_BYTES_PER_SECOND = 3e9
# A worker's memory without its tables: the libraries, and the working memory of its fits.
_CPU_BUILD_PROCESS_BYTES = 550 * 10**6
_CUDA_BUILD_PROCESS_BYTES = 850 * 10**6
_RECORD_BYTES_PER_TRIAL = 100_000
_BYTES_PER_PREDICTION = 100  # of one class of one window: in a refit's record, for the baseline, and in a table
_BYTES_PER_FOLD_PREDICTION = 15  # in a trial's file and in the study


@dataclass(frozen=True)
class RuntimeEstimate:
    """The estimated duration and size of a run.

    Attributes:
        description: A one-line description of the run.
        fit_count_description: A sentence that states the number of fits.
        seconds: The estimated wall time of the remaining work.
        workers: The number of worker processes that the estimate assumes.
        device_name: The CPU or GPU on which the fits were timed.
        memory_bytes: The estimated peak host memory of each worker.
        disk_bytes: The estimated peak size of the run directory.
        cache_bytes: The part of `disk_bytes` that is the feature cache, which is deleted when the run finishes.
        free_disk_bytes: The space that is available to the feature cache.
    """

    description: str
    fit_count_description: str
    seconds: float
    workers: int
    device_name: str
    memory_bytes: int
    disk_bytes: int
    cache_bytes: int
    free_disk_bytes: int


def _measure_slowdown() -> float:
    """Return how much slower than the reference machine this one runs Python."""

    def encode_numbers() -> None:
        json.dumps({str(number): number / 7 for number in range(1000)})

    return timeit.timeit(encode_numbers, timer=time.process_time, number=100) / _REFERENCE_BENCHMARK_SECONDS


def _estimate_memory(run: RunDirectory, tables: list[TableSpec], device: torch.device) -> int:
    if device.type == "cuda":
        return GPU_PROCESS_BYTES + estimate_min_worker_bytes(run)
    feature_sizes = [table.byte_count for table in tables if table.extractor]
    generated_sizes = [table.byte_count for table in tables if not table.extractor]
    process_bytes = _CUDA_BUILD_PROCESS_BYTES if torch.version.cuda else _CPU_BUILD_PROCESS_BYTES
    return process_bytes + estimate_worker_bytes(run, feature_sizes, generated_sizes)


def _estimate_record_bytes(run: RunDirectory) -> int:
    trial_count = run.config.trial_count
    prediction_bytes = _BYTES_PER_PREDICTION + _BYTES_PER_FOLD_PREDICTION * trial_count * (len(run.blocks) - 1)
    prediction_count = run.data_info.window_count * max(2, len(run.data_info.classes))
    return prediction_count * prediction_bytes + _RECORD_BYTES_PER_TRIAL * len(run.blocks) * max(1, trial_count)


def _estimate_worker_overhead(run: RunDirectory, tables: list[TableSpec]) -> float:
    """Return the seconds that all workers together spend on records, checksums and reads."""
    signal_bytes = get_signal_bytes(run)
    cache_bytes = sum(table.byte_count for table in tables)
    return (
        _SECONDS_PER_TRIAL * len(run.blocks) * run.config.trial_count
        + _SECONDS_PER_SUBJECT * len(run.subjects)
        + (signal_bytes + cache_bytes) / _CHECKSUM_BYTES_PER_SECOND
        + (1 + len(tables)) * signal_bytes / _READ_BYTES_PER_SECOND
    )


def estimate_runtime(
    config: ExperimentConfig, source: DataSource | None, requested_worker_count: int | None
) -> RuntimeEstimate:
    processes.check_database()
    gpu_count = processes.count_gpus(config)
    start_time = time.process_time()
    with prepare_dry_run(config, source) as run:
        preparation_seconds = time.process_time() - start_time
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        device = configure_device(0 if gpu_count else None)
        tables = list_cached_tables(run)
        memory_bytes = _estimate_memory(run, tables, device)
        initial_slowdown = _measure_slowdown()
        times = measure_training_times(run, device, tables)
    slowdown = (initial_slowdown + _measure_slowdown()) / 2  # the speed of a shared machine varies
    worker_seconds = times.feature_seconds + times.search_seconds + times.refit_seconds
    worker_seconds += slowdown * _estimate_worker_overhead(run, tables)
    remaining_seconds = worker_seconds * (1 - get_progress(run, run.blocks).completed_fraction)
    # On a GPU this overestimates the time, because each worker runs several fits concurrently.
    concurrency = min(worker_count, gpu_count or host_resources.get_cpu_count())
    serial_seconds = _STARTUP_AND_REPORT_SECONDS + _REPORT_SECONDS_PER_WINDOW * run.data_info.window_count
    cache_bytes = sum(table.byte_count for table in tables)
    store_bytes = 0 if config.data and is_store(config.data) else get_signal_bytes(run)
    return RuntimeEstimate(
        description=describe_run(run),
        fit_count_description=describe_fit_count(run),
        seconds=preparation_seconds + slowdown * serial_seconds + remaining_seconds / concurrency,
        workers=worker_count,
        device_name=get_device_name(device),
        memory_bytes=memory_bytes,
        disk_bytes=store_bytes + cache_bytes + _estimate_record_bytes(run),
        cache_bytes=cache_bytes,
        free_disk_bytes=get_free_cache_space(run),
    )
