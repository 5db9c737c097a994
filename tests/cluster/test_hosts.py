"""Four Slurm nodes with separate host names, addresses and process namespaces, and with NFS-like attribute caching.

`make test-hosts` runs this as root, with the images that `.ci/run` builds. It starts and stops its own cluster.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from helpers import assert_same_result, wait_until
from slurm_site import (
    IMAGE_DIRECTORY,
    SLOW_SETTINGS,
    ClusterUser,
    count_logged_fits,
    get_queued_job_ids,
    wait_for_active_jobs,
    wait_for_completion,
)

import blocknas
from blocknas.storage.database import ManagedPostgres, ServerAddress
from blocknas.storage.serialization import read_record

pytestmark = pytest.mark.skipif(
    not (IMAGE_DIRECTORY and os.environ.get("BLOCKNAS_TEST_HOSTS")), reason="see `make test-hosts`"
)
SETTINGS = {**SLOW_SETTINGS, "search.trials": 10}


def control_cluster(*arguments):
    subprocess.run([Path(__file__).with_name("slurm-up.sh"), *arguments], check=True)


def get_node_name(job_id):
    return subprocess.check_output(["squeue", "-h", "-j", job_id, "-o", "%N"], text=True).strip()


@pytest.fixture
def site(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="bn ") as directory:
        settings = {"DIR": "/tmp/test-slurm-hosts", "PORT": "16917", "NODES": "4", "GPUS": "1", "HOSTS": directory}
        for key, value in settings.items():
            monkeypatch.setenv(f"TEST_SLURM_{key}", value)
        monkeypatch.setenv("SLURM_CONF", f"{settings['DIR']}/slurm.conf")
        site = ClusterUser(Path(directory))
        try:
            control_cluster("start")
            yield site
        finally:
            control_cluster("stop")


def test_run_recovers_from_worker_and_database_node_failures_under_submit_limit(site, tmp_path):
    node_exclusions = {"cluster.sbatch.exclude": "n1,n2", "cluster.cpu.sbatch.exclude": "n3,n4"}
    run_directory = site.write_job_file(
        "hosts", SETTINGS, **node_exclusions, **{"cluster.qos": "few", "cluster.workers_per_block": 2}
    )
    site.run_make("submit", "hosts")
    assert len(get_queued_job_ids(run_directory)) <= 6

    wait_until(
        lambda: (
            count_logged_fits(run_directory, "search") >= 3
            and len(get_queued_job_ids(run_directory, "search", "RUNNING")) == 2
        ),
        poll_interval=0.5,
    )
    assert {get_node_name(job_id) for job_id in get_queued_job_ids(run_directory, "search", "RUNNING")} == {"n3", "n4"}
    control_cluster("crash", get_node_name(wait_for_active_jobs(run_directory, "search")[0]))

    fit_count = count_logged_fits(run_directory, "search")
    wait_until(lambda: count_logged_fits(run_directory, "search") >= fit_count + 2, timeout=400, poll_interval=0.2)
    wait_for_active_jobs(run_directory, "search")
    first_database_host = read_record(ManagedPostgres(run_directory).address_file, ServerAddress).host
    control_cluster("crash", first_database_host)
    wait_until(lambda: "database is down" in site.run_make("status", "hosts"), poll_interval=2)

    wait_for_completion(run_directory)
    assert {first_database_host, read_record(ManagedPostgres(run_directory).address_file, ServerAddress).host} == {
        "n1",
        "n2",
    }
    assert_same_result(
        run_directory, blocknas.run(site.root / "my data.npz", out=tmp_path / "local", workers=1, **SETTINGS).path
    )
    assert "Held-out accuracy" in site.run_make("status", "hosts")
