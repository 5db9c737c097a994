"""The deployment's search and final fit in the calling process, for an estimator or a notebook."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import torch
from threadpoolctl import threadpool_limits

from blocknas.config.settings import ExperimentConfig
from blocknas.data.source import DataSource
from blocknas.errors import BlocknasError
from blocknas.launch.local import processes
from blocknas.launch.local.experiment import open_finished_run
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.launch.progress_display import track_run_progress
from blocknas.launch.resource_needs import check_cache_space
from blocknas.search.final_model import fit_final_network
from blocknas.search.worker import Worker
from blocknas.storage.cache_directory import remove_feature_cache
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import configure_device

_MIN_PARALLEL_SEARCH_SECONDS = 15  # a shorter search does not make up for the start-up time of worker processes
_GLOBAL_STATE_LOCK = threading.RLock()  # torch's random state and settings are shared by all threads


@contextmanager
def use_worker_settings(gpu_count: int = 0) -> Iterator[torch.device]:
    """Apply a worker's global settings, so that results match a worker's, and restore the caller's on exit."""
    with _GLOBAL_STATE_LOCK, torch.random.fork_rng([0] if gpu_count else []), torch.enable_grad():
        thread_count = torch.get_num_threads()
        allow_tf32 = torch.backends.cudnn.allow_tf32
        default_dtype = torch.get_default_dtype()
        verbosity = optuna.logging.get_verbosity()
        flushes_denormals = torch.tensor(1e-40, dtype=torch.float32).mul(2).item() == 0  # torch has no getter
        try:
            with threadpool_limits(1):
                torch.set_default_dtype(torch.float32)
                yield configure_device(0 if gpu_count else None, is_dedicated_process=False)
        finally:
            torch.set_flush_denormal(flushes_denormals)
            torch.set_num_threads(thread_count)
            torch.set_default_dtype(default_dtype)
            torch.backends.cudnn.allow_tf32 = allow_tf32
            optuna.logging.set_verbosity(verbosity)


@contextmanager
def _poll_in_background(on_poll: processes.PollCallback) -> Iterator[None]:
    stop_event = threading.Event()

    def poll_until_stopped() -> None:
        while not stop_event.wait(0.5):
            on_poll()

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _search_and_fit(
    run: RunDirectory, gpu_count: int, worker_count: int, show_progress: bool
) -> tuple[torch.nn.Module, torch.Tensor]:
    """If `worker_count` is 1, the search runs in this process, which saves the seconds of importing torch again."""
    block = run.deployment_block
    run.clear_failures()
    with track_run_progress(run, [block], show_progress) as refresh_progress:
        if worker_count > 1 and run.config.has_search:
            processes.run_deployment_search(run, worker_count, refresh_progress)
        # The GPU is opened after the workers have exited, because exclusive-process mode allows only one context.
        with _poll_in_background(refresh_progress), use_worker_settings(gpu_count) as device:
            if worker_count == 1 and not block.read_selection():
                Worker(run, device, "fit", use_managed_server=False, log_file=None).run_tasks([block], [])
                gc.collect()  # reference cycles keep the worker's tables, and the final fit loads its own
            if run.config.has_search and not block.read_selection():
                raise BlocknasError(f"The search failed.{processes.describe_failures(run)}")
            return fit_final_network(run, device)


def fit_on_all_subjects(
    config: ExperimentConfig, source: DataSource, requested_worker_count: int | None, show_progress: bool
) -> RunDirectory:
    processes.check_database()
    gpu_count = processes.count_gpus(config)
    with lock_run_directory(config.output_directory), use_worker_settings():
        run = prepare_run_directory(config, source)
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        check_cache_space(run, uses_gpu=gpu_count > 0)
        _search_and_fit(run, gpu_count, worker_count, show_progress)
        remove_feature_cache(run.path)
    return run


def deploy_without_onnx(config: ExperimentConfig, search_seconds: float, show_progress: bool) -> None:
    """Deploy without the ONNX export, which takes longer than a small search.

    `search_seconds` is the duration of one block's search, and decides whether worker processes are started.
    """
    from blocknas.inference.export import write_model

    processes.check_database()
    gpu_count = processes.count_gpus(config)
    with use_worker_settings(), open_finished_run(config, gpu_count) as run:
        requested_worker_count = 1 if search_seconds < _MIN_PARALLEL_SEARCH_SECONDS else None
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        write_model(run, *_search_and_fit(run, gpu_count, worker_count, show_progress), include_onnx=False)
