"""Memory and CPU limits, from simulated cgroup files and from real `ulimit` settings."""

import resource
import subprocess
import sys

import pytest
from helpers import QUICK_FLAGS, run_cli

from blocknas import BlocknasError
from blocknas.config import cgroups, host_resources

MEGABYTE = 10**6
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS_DIRECTORY", tmp_path)

    def write_files(membership, file_system, files, mount_root="/"):
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
            f"30 22 0:26 {mount_root} {tmp_path}/mount rw shared:4 - {file_system}\n"
        )
        for name, content in files.items():
            path = tmp_path / "mount" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return write_files


def test_cgroup_v2_job_limit_applies_to_task(write_cgroups):
    files = {
        "job_7/memory.max": 100 * MEGABYTE,
        "job_7/memory.current": 90 * MEGABYTE,
        "job_7/memory.stat": f"anon {30 * MEGABYTE}\nactive_file {20 * MEGABYTE}\ninactive_file {40 * MEGABYTE}",
        "job_7/cpu.max": "50000 100000",
        "job_7/step/task_0/memory.max": "max",
        "job_7/step/task_0/cpu.max": "max 100000",
        "job_8/memory.max": 1,
    }
    write_cgroups("0::/job_7/step/task_0\n", "cgroup2 cgroup2 rw", files)
    assert host_resources.get_available_memory() == 70 * MEGABYTE
    assert cgroups.get_cpu_quotas() == [1]
    assert host_resources.get_cpu_count() == 1
    with pytest.raises(BlocknasError, match=r"needs 80\.0 MB of memory, and 70\.0 MB is free"):
        host_resources.check_available_memory("The data", 80 * MEGABYTE)


@pytest.mark.parametrize(("mount_root", "job_directory"), [("/", "slurm/job_7"), ("/slurm/job_7", ".")])
def test_cgroup_v1_limit_applies_on_host_and_in_container(write_cgroups, mount_root, job_directory):
    files = {
        "memory.limit_in_bytes": 100 * MEGABYTE,
        "memory.usage_in_bytes": 50 * MEGABYTE,
        "memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MEGABYTE}",
        "step/memory.limit_in_bytes": V1_UNLIMITED,
        "step/memory.usage_in_bytes": 0,
        "step/memory.stat": "rss 0",
        "cpu.cfs_quota_us": 300_000,
        "cpu.cfs_period_us": 100_000,
        "step/cpu.cfs_quota_us": -1,
        "step/cpu.cfs_period_us": 100_000,
    }
    files = {f"{job_directory}/{name}": content for name, content in files.items()}
    membership = "4:cpu,memory:/slurm/job_7/step\n3:pids:/\n0::/\n"
    write_cgroups(membership, "cgroup cgroup rw,cpu,memory", files, mount_root)
    assert host_resources.get_available_memory() == 60 * MEGABYTE
    assert cgroups.get_cpu_quotas() == [3]


def make_limit_setter(kind, limit_bytes):
    return lambda: resource.setrlimit(kind, (limit_bytes, limit_bytes))


parametrize_limits = pytest.mark.parametrize(
    ("kind", "flag"), [(resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")]
)


@parametrize_limits
def test_available_memory_respects_ulimit(kind, flag):
    code = """
from blocknas.config.host_resources import check_available_memory, get_available_memory
available_bytes = get_available_memory()
bytearray(available_bytes - 10**7)
print(available_bytes)
check_available_memory("The data", available_bytes + 10**7)
"""
    set_limit = make_limit_setter(kind, 200 * MEGABYTE)
    process = subprocess.run([sys.executable, "-c", code], preexec_fn=set_limit, capture_output=True, text=True)
    assert 100 * MEGABYTE < int(process.stdout) < 200 * MEGABYTE
    assert f"`ulimit {flag}` allows 200.0 MB" in process.stderr


@parametrize_limits
def test_run_rejects_low_ulimit_before_creating_output(kind, flag, data_file, tmp_path):
    arguments = ["run", "--data", data_file, "--out", tmp_path / "run", *QUICK_FLAGS]
    process = run_cli(*arguments, preexec_fn=make_limit_setter(kind, 400 * MEGABYTE))
    assert process.stderr.startswith("Error: Training needs at least")
    assert f"`ulimit {flag}` allows 400.0 MB" in process.stderr
    assert not (tmp_path / "run").exists()
