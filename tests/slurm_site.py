"""The user of the test cluster: `nobody`, with a checkout whose path has spaces."""

import getpass
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from helpers import PROJECT_ROOT, QUICK_SETTINGS, make_dataset, read_fit_log, save_npz, wait_until

from blocknas.storage.run_directory import RunDirectory

IMAGE_DIRECTORY = os.environ.get("BLOCKNAS_TEST_IMAGES")
# A login node's Python need not be the image's.
LOGIN_PYTHON = shutil.which("python3.15", path="/usr/local/bin:/usr/bin") or os.path.realpath(sys.executable)
RUN_AS_NOBODY_PREFIX = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
# Slow enough to be interrupted in a search and in a refit.
SLOW_SETTINGS = {**QUICK_SETTINGS, "search.epochs": 100, "refit.epochs": 200}
CLUSTER_MARKS = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(not IMAGE_DIRECTORY, reason="needs the test cluster and images that .ci/run sets up"),
]


def format_toml_value(value):
    return json.dumps(str(value) if isinstance(value, Path) else value)


class ClusterUser:
    def __init__(self, root):
        self.root = root
        self.environment = {**os.environ, "HOME": str(root), "USER": "nobody", "LOGNAME": "nobody"}
        for name in ("BLOCKNAS_DATABASE_URL", "PYTHONPATH", "MAKEFLAGS", "MAKELEVEL", "ARGS"):
            self.environment.pop(name, None)
        for file in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt", "README.md"):
            shutil.copy(PROJECT_ROOT / file, root)
        shutil.copy(PROJECT_ROOT / "jobs/own_space.py", root)
        for directory in ("blocknas", "scripts", "jobs"):
            shutil.copytree(PROJECT_ROOT / directory, root / directory)
        save_npz(root / "my data.npz", make_dataset(windows_per_subject=150))
        subprocess.run(["chown", "-R", "nobody", root], check=True)

    def write_job_file(self, name, settings=SLOW_SETTINGS, **overrides):
        """Write `name`.toml and return its run directory."""
        cluster = {"cluster.image": Path(IMAGE_DIRECTORY, "docker"), "cluster.cpus": 1, "cluster.cpu.cpus": 1}
        job_settings = {"data": "my data.npz", "out": f"my runs/{name}", **cluster, **settings, **overrides}
        (self.root / f"{name}.toml").write_text(
            "".join(f"{key} = {format_toml_value(value)}\n" for key, value in job_settings.items())
        )
        return self.root / job_settings["out"]

    def run_command(self, *command, succeeds=True, **variables):
        environment = self.environment | variables
        process = subprocess.run(
            [*RUN_AS_NOBODY_PREFIX, *command], cwd=self.root, env=environment, capture_output=True, text=True
        )
        assert (process.returncode == 0) == succeeds, process.stdout + process.stderr
        return process.stdout + process.stderr

    def run_make(self, target, job_name, *arguments, **options):
        return self.run_command("make", target, f"JOB={job_name}.toml", f"PYTHON={LOGIN_PYTHON}", *arguments, **options)


@contextmanager
def create_site():
    assert getpass.getuser() == "root"
    with tempfile.TemporaryDirectory(prefix="bn ") as directory:
        root = Path(directory)
        yield ClusterUser(root)
        for manifest in root.glob("*runs/*/run.json"):
            job_ids = get_queued_job_ids(manifest.parent)
            if job_ids:
                subprocess.run(["scancel", *job_ids], check=False)


def get_queued_job_ids(run_directory, kind="", state=""):
    lines = subprocess.check_output(["squeue", "-h", "-r", "-o", "%i %j %T"], text=True).splitlines()
    prefix = f"bn-{RunDirectory(run_directory).manifest.id}-{kind}"
    rows = map(str.split, lines)
    return [job_id for job_id, name, job_state in rows if name.startswith(prefix) and job_state.startswith(state)]


def wait_for_completion(run_directory):
    wait_until(lambda: not get_queued_job_ids(run_directory), timeout=900, poll_interval=1)
    logs = "\n".join(path.read_text()[-1500:] for path in run_directory.glob("slurm/*.out"))
    assert (RunDirectory(run_directory).read_summary() or {}).get("complete"), logs


def count_logged_fits(run_directory, stage):
    return sum(fit["stage"] == stage for fit in read_fit_log(run_directory))


def find_processes(run_directory, command_fragment):
    processes = []
    for process in psutil.process_iter(["cmdline"]):
        command_line = " ".join(process.info["cmdline"] or [])
        if str(run_directory) in command_line and command_fragment in command_line:
            processes.append(process)
    return processes


def wait_for_active_jobs(run_directory, kind):
    """Wait until a job of this `kind` is fitting a model, and return the ids of all that are."""
    run = RunDirectory(run_directory)

    def get_active_job_ids():
        job_ids = get_queued_job_ids(run_directory, kind)
        return [job_id for job_id in job_ids if run.get_active_tasks_file(f"work-{job_id}").exists()]

    return wait_until(get_active_job_ids)


def send_time_limit_signal(job_ids):
    subprocess.run(["scancel", "--batch", "--signal=USR2", *job_ids], check=True)
