"""The memory and the disk space that a run needs, which are checked before its work starts."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from blocknas.config import host_resources
from blocknas.config.host_resources import format_byte_size
from blocknas.errors import BlocknasError
from blocknas.storage.cache_directory import get_cache_directory, get_cache_size
from blocknas.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

# A worker's resident memory before it loads data.
CPU_PROCESS_BYTES = 700 * 10**6
GPU_PROCESS_BYTES = 2 * 10**9
_BYTES_PER_WINDOW = 300  # its label, its indices in the dataset and in subsets, and its predictions
_BUFFERED_WINDOW_COUNT = 1024  # in the batches that are in use or prefetched
_CALIBRATION_COPY_COUNT = 3
# Bounds on the features per window and crop, summed over all families and their augmented copies.
_MAX_FIXED_FEATURE_COUNT = 100_000
_MAX_FEATURES_PER_CHANNEL = 2000
_MAX_TRANSFER_WINDOWS_PER_EPOCH = 3000


def _get_window_bytes(run: RunDirectory) -> int:
    return 4 * len(run.data_info.channels) * run.data_info.stored_length


def get_signal_bytes(run: RunDirectory) -> int:
    return run.data_info.window_count * _get_window_bytes(run)


def _get_max_cache_bytes(run: RunDirectory) -> int:
    """Return a loose upper bound, which unlike the exact size does not need torch."""
    data_info = run.data_info
    feature_count = _MAX_FIXED_FEATURE_COUNT + _MAX_FEATURES_PER_CHANNEL * len(data_info.channels)
    row_count = data_info.window_count * data_info.crop_count
    if run.config.resolved_recipe.teacher_families or "composed" in run.config.family_names:
        row_count += data_info.window_count + _MAX_TRANSFER_WINDOWS_PER_EPOCH * run.config.search_epochs
        feature_count += len(data_info.channels) * data_info.window
    return 4 * row_count * feature_count


def estimate_min_worker_bytes(run: RunDirectory) -> int:
    """Return the memory that a worker needs for the data if it streams all signals and features."""
    data_info = run.data_info
    buffered_count = min(_BUFFERED_WINDOW_COUNT, data_info.window_count)
    if run.config.has_adaptation:  # a subject's calibration windows are read at once
        adapt = run.config.protocol.adapt
        max_window_count = max(subject.windows for subject in data_info.subjects.values())
        calibration_count = max_window_count if isinstance(adapt, str) else adapt
        buffered_count = max(buffered_count, _CALIBRATION_COPY_COUNT * calibration_count)
    return _BYTES_PER_WINDOW * data_info.window_count + buffered_count * _get_window_bytes(run)


def _sum_resident_sizes(table_sizes: Sequence[int], limit: int) -> int:
    total = 0
    for table_size in table_sizes:
        if total + table_size <= limit:
            total += table_size
    return total


def estimate_worker_bytes(
    run: RunDirectory, feature_sizes: Sequence[int] | None = None, generated_sizes: Sequence[int] = ()
) -> int:
    """Return the memory that a CPU worker uses for the data, with the tables that it keeps in memory on this machine.

    The sizes are the bytes of each table of features and of generated windows, in the order of first use. Without
    `feature_sizes`, an upper bound stands for them.
    """
    signal_limit, feature_limit = host_resources.get_resident_limits()
    if feature_sizes is None:
        feature_sizes = [min(feature_limit, _get_max_cache_bytes(run))]
    signal_bytes = _sum_resident_sizes([get_signal_bytes(run), *generated_sizes], signal_limit)
    return estimate_min_worker_bytes(run) + signal_bytes + _sum_resident_sizes(feature_sizes, feature_limit)


def _get_free_space(path: Path) -> int:
    path = path.resolve()
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free


def get_free_cache_space(run: RunDirectory) -> int:
    """Return the bytes that the feature cache can occupy, including those that it already does."""
    return _get_free_space(get_cache_directory(run.path)) + get_cache_size(run.path)


def check_cache_space(run: RunDirectory, uses_gpu: bool) -> None:
    """Raise BlocknasError if the feature cache would not fit on its file system. A GPU may not need it, so warn."""
    free_bytes = get_free_cache_space(run)
    if _get_max_cache_bytes(run) <= free_bytes:
        return
    from blocknas.search.cache_size import compute_cache_size

    required_bytes = compute_cache_size(run)
    if required_bytes <= free_bytes:
        return
    cache_directory = get_cache_directory(run.path)
    shortage = (
        f"The features of this run need {format_byte_size(required_bytes)} in {cache_directory}, and "
        f"{format_byte_size(free_bytes)} is free"
    )
    advice = "Free some space, make that path a symbolic link to a larger file system, or list fewer search.families."
    if not uses_gpu:
        raise BlocknasError(f"{shortage}. {advice}")
    log.warning("%s, which is enough only if the data fits in half of the GPU's memory. %s", shortage, advice)


def check_canary_space(run: RunDirectory) -> None:
    """Raise BlocknasError unless a copy of the store and two feature caches fit in the run directory."""
    free_bytes = _get_free_space(run.path)
    signal_bytes = get_signal_bytes(run)
    if signal_bytes + 2 * _get_max_cache_bytes(run) <= free_bytes:
        return
    from blocknas.search.cache_size import compute_cache_size

    required_bytes = signal_bytes + 2 * compute_cache_size(run)
    if required_bytes > free_bytes:
        raise BlocknasError(
            f"The canary needs {format_byte_size(required_bytes)} in {run.path} for a copy of the data and its "
            f"features, and {format_byte_size(free_bytes)} is free."
        )
