"""A GPU that cannot be used stops the job. The driver and the GPU are mocked."""

import subprocess
import sys

import pytest
import torch
from helpers import DEVICES, QUICK_SETTINGS

import blocknas
from blocknas.launch import gpus
from blocknas.launch.gpus import GpuInfo, GpuUnavailableError, get_gpu_count


@pytest.fixture
def mock_machine(monkeypatch):
    def configure_mocks(cuda_version, gpu, is_available=False, architectures=("sm_75", "sm_80", "sm_90")):
        for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(gpus, "_query_gpu_info", lambda: gpu)
        monkeypatch.setattr(gpus, "has_gpu_device_file", lambda: gpu is not None)
        monkeypatch.setattr(gpus, "_is_in_container", lambda: False)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda index: divmod(round(10 * gpu.compute_capability), 10)
        )

    return configure_mocks


NO_KERNELS = {"is_available": True, "architectures": ("sm_75", "sm_80")}


@pytest.mark.parametrize(
    ("cuda_version", "gpu", "options", "expected_message"),
    [
        ("13.0", GpuInfo("A100", 535, 8.0), {}, r"too old for CUDA 13.0.*torch==2\.14\.1\+cu126"),
        ("13.0", GpuInfo("V100", 580, 7.0), NO_KERNELS, r"no kernel image.*\+cu126"),
        ("12.6", GpuInfo("B200", 580, 10.0), NO_KERNELS, r"\+cu132"),
        ("12.6", GpuInfo("H100", 580, 9.0), NO_KERNELS, r"\+cu132"),
        ("12.6", GpuInfo("A100", 470, 8.0), {}, "driver 525 or newer"),
    ],
)
def test_unusable_gpu_names_the_build_to_install(mock_machine, cuda_version, gpu, options, expected_message):
    mock_machine(cuda_version, gpu, **options)
    with pytest.raises(GpuUnavailableError, match=expected_message):
        get_gpu_count("auto")
    assert get_gpu_count("cpu") == 0


@pytest.mark.parametrize(
    ("capability", "architectures"), [(8.9, ["sm_86"]), (9.0, ["sm_90a"]), (12.0, ["sm_80", "compute_90"])]
)
def test_compatible_kernels_are_accepted(mock_machine, capability, architectures):
    mock_machine("13.0", GpuInfo("card", 580, capability), is_available=True, architectures=architectures)
    assert get_gpu_count("cuda") == 2


def test_container_without_the_driver_names_the_missing_flag(mock_machine, monkeypatch):
    """Apptainer binds /dev, so the gpu's device file is there even without `--nv`."""
    mock_machine("13.0", GpuInfo("H100", 580, 9.0))
    monkeypatch.setattr(gpus, "_is_in_container", lambda: True)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(GpuUnavailableError, match="add `--nv`"):
        get_gpu_count("auto")


@pytest.mark.parametrize("device", DEVICES[1:])
def test_counting_gpus_opens_no_context(device):
    script = (
        "import torch; from blocknas.launch.gpus import get_gpu_count; "
        "print(get_gpu_count('cuda') > 0, torch._C._cuda_hasPrimaryContext(0))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "False"]


def test_build_without_cuda_is_named_as_the_cause(mock_machine):
    mock_machine(None, GpuInfo("H100", 580, 9.0))
    with pytest.raises(GpuUnavailableError, match=r"A GPU was asked for, but this torch .* without CUDA.*\+cu132"):
        get_gpu_count("auto", required=True)


def test_cpu_is_used_only_without_an_allocated_gpu(mock_machine, monkeypatch):
    mock_machine("13.0", GpuInfo("H100", 580, 9.0), is_available=True)
    assert get_gpu_count("auto") == 2
    mock_machine("13.0", None)
    assert get_gpu_count("auto") == 0
    mock_machine("13.0", GpuInfo("A100", 535, 8.0))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert get_gpu_count("auto") == 0
    with pytest.raises(GpuUnavailableError):
        get_gpu_count("auto", required=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(("device", "allocation"), [("cuda", {}), ("auto", {"SLURM_JOB_GPUS": "0"})])
def test_missing_gpu_is_reported_before_any_work(data_file, tmp_path, monkeypatch, device, allocation):
    for name, value in allocation.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(blocknas.BlocknasError, match="A GPU was asked for, but"):
        blocknas.run(data_file, out=tmp_path / "run", **{**QUICK_SETTINGS, "device": device})
    assert not (tmp_path / "run").exists()


def test_counting_gpus_without_a_driver_does_not_import_torch():
    program = """
import sys
from blocknas.config import host_resources
from blocknas.config.settings import ExperimentConfig
from blocknas.launch.local.processes import count_gpus

host_resources.has_gpu_driver = host_resources.has_gpu_device_file = host_resources.has_allocated_gpu = lambda: False
assert count_gpus(ExperimentConfig.model_construct(device="auto")) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
