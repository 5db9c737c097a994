"""Memory requests, container commands and the release of held jobs, tested without Slurm."""

import pytest

from blocknas import BlocknasError
from blocknas.config.job_file import make_config
from blocknas.launch.slurm.commands import QueuedJob
from blocknas.launch.slurm.container import Container
from blocknas.launch.slurm.memory import check_memory_request, get_requested_memory
from blocknas.launch.slurm.watchdog import recover_held_jobs

GIBIBYTE = 2**30


@pytest.mark.parametrize(
    ("cluster", "expected_bytes"),
    [
        ({}, 8 * GIBIBYTE),
        ({"memory": "2048"}, 2 * GIBIBYTE),
        ({"memory": "1tb"}, 1024 * GIBIBYTE),
        ({"memory": "0"}, None),
        ({"memory": False}, None),
        ({"sbatch": {"mem": False}}, None),
        ({"sbatch": {"mem": "3G"}}, 3 * GIBIBYTE),
        ({"cpus": 4, "sbatch": {"mem-per-cpu": "3G"}}, 12 * GIBIBYTE),
        ({"sbatch": {"mem-per-gpu": "3G"}}, None),
    ],
)
def test_requested_memory_follows_sbatch_syntax(cluster, expected_bytes):
    assert get_requested_memory(make_config({"cluster": cluster}).cluster) == expected_bytes


@pytest.mark.parametrize("gpus", ["0", "1"])
def test_insufficient_memory_request_raises(gpus):
    config = make_config({"cluster.gpus": gpus})
    check_memory_request(config, 7 * GIBIBYTE)
    with pytest.raises(BlocknasError, match=r'requests 8\.6 GB\. Raise cluster\.memory to "11G"'):
        check_memory_request(config, 8 * GIBIBYTE)


@pytest.mark.parametrize("name", ["absent", "a,b"])
def test_unbindable_tmpdir_falls_back_to_tmp(tmp_path, monkeypatch, name):
    (tmp_path / "a,b").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    command = Container("image.sif").build_command(["work"], program="apptainer")
    assert "TMPDIR=/tmp" in command
    assert "--bind" not in command


def test_jobs_held_after_failure_are_released_or_else_cancelled():
    calls = []

    class MockSlurm:
        def run_command(self, *command):
            calls.append(" ".join(command))
            if command == ("scontrol", "release", "4"):
                raise BlocknasError("Access/permission denied")

    reasons = ["launch failed requeued held", "user_env_retrieval_failed_requeued_held", "JobHeldUser", "JobHeldAdmin"]
    reasons += ["JobHoldMaxRequeue", "Dependency"]
    jobs = [
        QueuedJob(str(index), "3" if index == 0 else None, "", "PENDING", reason)
        for index, reason in enumerate(reasons)
    ]
    recover_held_jobs(MockSlurm(), jobs)
    assert calls == ["scontrol release 0_3", "scontrol release 1", "scontrol release 4", "scancel 4"]
