"""Process-wide settings for training, and queries about the training device."""

import ctypes
import os
import platform
import re
from pathlib import Path

import torch

from blocknas.training import cuda

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MAX_TABLE_FRACTION = 0.5  # of a GPU's free memory; the rest is left for the fits
# How the CPU allocator, the CUDA runtime, cuBLAS and cuDNN report a failed allocation.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "can't allocate memory|not enough memory|std::bad_alloc|CUDA (error: )?out of memory|_ALLOC(ATION)?_FAILED"
)


def configure_device(gpu: int | None, deterministic: bool = False, is_dedicated_process: bool = True) -> torch.device:
    """Use one CPU thread, since the order of a parallel sum would make results depend on the number of cores."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if is_dedicated_process and platform.libc_ver()[0] == "glibc":
        # By default each large activation is mapped afresh, and its pages fault in on every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    if gpu is None:
        return torch.device("cpu")
    if deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.allow_tf32 = False  # features and test scores should match a deployed model on a CPU
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.machine()} (CPU)"


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def has_free_memory(device: torch.device, byte_count: int) -> bool:
    """Return whether a table of `byte_count` bytes should be kept on `device`."""
    return device.type != "cuda" or byte_count <= _MAX_TABLE_FRACTION * cuda.get_free_gpu_memory(device)


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
