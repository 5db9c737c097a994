"""GPU detection. A GPU that is present but unusable raises an error; training never falls back to the CPU."""

import os
import re
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from blocknas.config.host_resources import NO_GPU_VALUES, has_gpu_device_file
from blocknas.training.cuda import MAX_STREAMS


@dataclass(frozen=True)
class _TorchBuild:
    name: str
    version: str
    min_driver_version: int
    min_capability: float
    max_capability: float


# Newest first. Later versions of torch have no build for CUDA 12.
_TORCH_BUILDS = (_TorchBuild("cu132", "2.16.0", 580, 7.5, 12.9), _TorchBuild("cu126", "2.14.1", 525, 5.0, 9.9))


class GpuUnavailableError(OSError):
    pass


@dataclass(frozen=True)
class GpuInfo:
    name: str
    driver_version: int
    compute_capability: float


def _query_gpu_info() -> GpuInfo | None:
    """Query the driver, since torch may be unable to load it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        line = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.partition("\n")[0]
        name, driver, capability = line.rsplit(", ", 2)
        return GpuInfo(name, int(driver.partition(".")[0]), float(capability))
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None


def _recommend_build() -> str:
    gpu = _query_gpu_info()
    if gpu is None:
        options = ", ".join(f"{build.name} for driver {build.min_driver_version} or newer" for build in _TORCH_BUILDS)
        return f"Install the build of torch that suits the driver: {options}."
    description = f"The {gpu.name} has driver {gpu.driver_version} and compute capability {gpu.compute_capability}"
    builds = [
        build for build in _TORCH_BUILDS if build.min_capability <= gpu.compute_capability <= build.max_capability
    ]
    if not builds:
        return f"{description}, for which torch has no build."
    for build in builds:
        if gpu.driver_version >= build.min_driver_version:
            return (
                f"{description}. Install torch=={build.version}+{build.name} from PyTorch's {build.name} index, "
                f"or build the image with `make image CUDA={build.name}`."
            )
    oldest = builds[-1]
    return f"{description}. It needs torch's {oldest.name} build, and driver {oldest.min_driver_version} or newer."


def _diagnose_gpu() -> str | None:
    """Return why torch cannot use a GPU, or None if it can."""
    if torch.version.cuda is None:
        return f"this torch ({torch.__version__}) is a build without CUDA. {_recommend_build()}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in NO_GPU_VALUES:
        return "CUDA_VISIBLE_DEVICES names none."
    with warnings.catch_warnings(action="ignore"):
        is_available = torch.cuda.is_available()
    if not is_available:
        has_driver_tools = shutil.which("nvidia-smi") is not None
        # Apptainer binds the host's /dev, so without a device file the host has no GPU and `--nv` would not help.
        is_host_without_gpu = Path("/.singularity.d").exists() and not has_gpu_device_file()
        if not has_driver_tools and _is_in_container() and not is_host_without_gpu:
            return "the container was started without the driver: add `--nv` (Apptainer) or `--gpus all` (Docker)."
        if not has_driver_tools and not has_gpu_device_file():
            return "no NVIDIA device is visible on this machine."
        return f"the NVIDIA driver is missing, or too old for CUDA {torch.version.cuda}. {_recommend_build()}"
    if not _has_kernels():
        return f"this torch ({torch.__version__}) has no kernel image for it. {_recommend_build()}"
    return None


def _has_kernels() -> bool:
    """Compare each card with the architectures of this build. Running a kernel would open a context on the card."""
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))

    def is_supported(capability: tuple[int, int]) -> bool:
        # Machine code (sm) runs within its major version. PTX (compute) runs on any later card.
        return any(
            (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in architectures
        )

    return all(is_supported(torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count()))


def _is_in_container() -> bool:
    return any(Path(marker).exists() for marker in ("/.singularity.d", "/.dockerenv", "/run/.containerenv"))


def get_gpu_count(device: str, required: bool = False) -> int:
    """Return the number of GPUs to train on, without opening a CUDA context. `required`: one was allocated."""
    if device == "cpu":
        return 0
    # The driver reads this when it starts. With the default of 8 hardware queues, streams wait for each other.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_STREAMS))
    is_requested = required or device == "cuda"
    if not is_requested and os.environ.get("CUDA_VISIBLE_DEVICES") in NO_GPU_VALUES:
        return 0
    reason = _diagnose_gpu()
    if reason is None:
        return torch.cuda.device_count()
    # Under Slurm, a node's GPUs may be allocated to other jobs.
    is_installed = torch.version.cuda and has_gpu_device_file() and "SLURM_JOB_ID" not in os.environ
    if not is_requested and not is_installed:
        return 0
    expectation = "was asked for" if is_requested else "is in this machine"
    raise GpuUnavailableError(f'A GPU {expectation}, but {reason} Set device = "cpu" to train without one.')
