"""The CPUs, GPUs and memory that are available to this process."""

import ctypes
import os
import resource
from pathlib import Path

from blocknas.config import cgroups
from blocknas.errors import BlocknasError

NO_GPU_VALUES = ("", "-1", "NoDevFiles")  # values of CUDA_VISIBLE_DEVICES that hide all GPUs

# Each per-process limit: the `ulimit` flag that sets it, and the field of psutil's `memory_info` that it applies to.
_PROCESS_LIMITS = {resource.RLIMIT_AS: ("-v", "vms"), resource.RLIMIT_DATA: ("-d", "data")}
# The bytes that a worker maps before it loads data. Most of the address space is the CUDA libraries.
_CUDA_BUILD_BYTES = {resource.RLIMIT_AS: 4 * 10**9, resource.RLIMIT_DATA: 12 * 10**8}
_CPU_BUILD_BYTES = {resource.RLIMIT_AS: 10**9, resource.RLIMIT_DATA: 5 * 10**8}
# The most that a CPU worker keeps in memory. Larger signals are read from the store, and features from the cache.
MAX_RESIDENT_SIGNAL_BYTES = 2**30
MAX_RESIDENT_FEATURE_BYTES = 160 * 2**20
_MAX_RESIDENT_FRACTION = 0.2  # of the available memory, for the signals and again for the features


def get_cpu_count() -> int:
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpu_count or 1, *cgroups.get_cpu_quotas()])


def has_allocated_gpu() -> bool:
    """Return whether Slurm or the parent process has assigned a GPU through the environment."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in NO_GPU_VALUES:
        return False
    return any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES"))


def has_gpu_device_file() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def has_gpu_driver() -> bool:
    """Return whether the library through which torch reaches any NVIDIA GPU can be loaded."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _get_process_limits() -> dict[int, int]:
    """Return the soft limit in bytes of each resource in `_PROCESS_LIMITS` that has one."""
    limits = {kind: resource.getrlimit(kind)[0] for kind in _PROCESS_LIMITS}
    return {kind: limit for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}


def get_shared_memory() -> int:
    """Return the bytes that this process and its children can allocate together, given the machine and its cgroups."""
    import psutil  # the login node's environment imports this module and lacks psutil

    return min([int(psutil.virtual_memory().available), *cgroups.get_memory_headrooms()])


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, given the machine, its cgroups and `ulimit`."""
    import psutil

    headrooms = [get_shared_memory()]
    for kind, limit in _get_process_limits().items():
        usage = getattr(psutil.Process().memory_info(), _PROCESS_LIMITS[kind][1])
        headrooms.append(max(0, limit - usage))
    return min(headrooms)


def get_resident_limits() -> tuple[int, int]:
    """Return the bytes of signals and of features that a CPU worker keeps in memory. They change no result."""
    max_bytes = int(_MAX_RESIDENT_FRACTION * get_available_memory())
    return min(max_bytes, MAX_RESIDENT_SIGNAL_BYTES), min(max_bytes, MAX_RESIDENT_FEATURE_BYTES)


def describe_process_limits() -> str:
    """Return a sentence, with a leading space, for each `ulimit` on memory that is set."""
    limits = _get_process_limits().items()
    return "".join(f" `ulimit {_PROCESS_LIMITS[kind][0]}` allows {format_byte_size(limit)}." for kind, limit in limits)


def check_process_limits() -> None:
    """Raise BlocknasError if `ulimit` leaves too little to load torch, which would crash with an unrelated error."""
    from importlib.metadata import version  # slow to import, and `--help` must start quickly

    for kind, limit in _get_process_limits().items():
        is_cpu_build = version("torch").endswith("+cpu")
        required_bytes = _CPU_BUILD_BYTES[kind] if is_cpu_build else _CUDA_BUILD_BYTES[kind]
        if limit < required_bytes:
            flag = _PROCESS_LIMITS[kind][0]
            raise BlocknasError(
                f"Training needs at least {format_byte_size(required_bytes)} of memory, and `ulimit {flag}` "
                f"allows {format_byte_size(limit)}. Raise that limit, or use `blocknas submit` on a login node."
            )


def format_byte_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"


def check_available_memory(consumer_name: str, required_bytes: float) -> None:
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        raise BlocknasError(
            f"{consumer_name} needs {format_byte_size(required_bytes)} of memory, and "
            f"{format_byte_size(available_bytes)} is free.{describe_process_limits()}"
        )
