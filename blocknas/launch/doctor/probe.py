"""The checks that `doctor` runs in a worker's environment: on a compute node, inside the image."""

import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from blocknas import __version__
from blocknas.config.host_resources import format_byte_size, get_available_memory
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.storage.database import DatabaseUnavailableError, ManagedPostgres, get_configured_database_url
from blocknas.storage.serialization import Record, write_record

PROBE_FILENAME = "probe.json"
_SERVER_STARTUP_TIMEOUT_SECONDS = 120


class CheckResult(Record):
    name: str
    passed: bool | None  # None if the check was skipped
    detail: str


class ProbeResult(Record):
    checks: list[CheckResult]


def run_check(name: str, check: Callable[[], str]) -> CheckResult:
    """Call `check`, which returns the detail of a passed check or raises an error."""
    try:
        return CheckResult(name=name, passed=True, detail=check())
    except (BlocknasError, OSError, RuntimeError) as error:
        return CheckResult(name=name, passed=False, detail=str(error))


def _check_database(directory: Path, use_managed_server: bool) -> str:
    from blocknas.search.study_database import check_server_connection

    server_name = "a database job" if use_managed_server else "your server"
    timeout = _SERVER_STARTUP_TIMEOUT_SECONDS if use_managed_server else 0
    deadline = time.monotonic() + timeout
    while True:
        try:
            check_server_connection(get_configured_database_url() or ManagedPostgres(directory).get_url())
            return f"reached {server_name} from {socket.gethostname()}"
        except DatabaseUnavailableError:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _describe_free_memory() -> str:
    temporary_directory = tempfile.gettempdir()
    free_disk_space = format_byte_size(shutil.disk_usage(temporary_directory).free)
    return f"{format_byte_size(get_available_memory())} free, and {free_disk_space} in {temporary_directory}"


def run_probe_checks(
    config: ExperimentConfig, directory: Path, is_gpu_required: bool, use_managed_server: bool
) -> None:
    """Run the checks, and write their results to PROBE_FILENAME in `directory`."""
    import torch

    from blocknas.launch.doctor.self_test import check_fast_step
    from blocknas.launch.gpus import get_gpu_count
    from blocknas.training.device import configure_device, get_device_name

    versions = f"blocknas {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    checks = [
        CheckResult(name="software", passed=True, detail=f"{versions} on {socket.gethostname()}"),
        run_check("memory", _describe_free_memory),
    ]
    if use_managed_server or get_configured_database_url():
        checks.append(run_check("database", lambda: _check_database(directory, use_managed_server)))
    device = configure_device(None)

    def select_device() -> str:
        nonlocal device
        device = configure_device(0 if get_gpu_count(config.device, is_gpu_required) else None)
        return get_device_name(device)

    gpu_check = run_check("GPU", select_device)
    if gpu_check.passed and device.type == "cpu":
        gpu_check = CheckResult(name="GPU", passed=None, detail=f"not requested; training runs on {gpu_check.detail}")
    checks.append(gpu_check)
    checks.append(run_check("fast step", lambda: check_fast_step(device)))
    write_record(directory / PROBE_FILENAME, ProbeResult(checks=checks))
