import subprocess

import pytest
from helpers import CLI_COMMAND

from blocknas import BlocknasError
from blocknas.config.memory_limit import describe_memory_error


@pytest.mark.parametrize(
    ("limit", "arguments"),
    [
        ("-v 300000", ["run", "--data", "data.npz"]),
        ("-d 100000", ["run", "--data", "data.npz", "--dry-run"]),
        ("-v 100000", ["simulate", "store.zarr"]),
    ],
)
def test_cli_reports_low_ulimit_without_traceback(tmp_path, limit, arguments):
    command = ["bash", "-c", f'ulimit {limit} && exec "$@"', "bash", *CLI_COMMAND, *arguments]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: ")
    assert f"`ulimit {limit[:2]}` allows" in process.stderr
    assert not list(tmp_path.iterdir())


def test_describe_memory_error_matches_only_allocation_failures():
    chained_error = ImportError("numpy could not be loaded")
    chained_error.__cause__ = OSError("libopenblas.so: failed to map segment from shared object")
    for error in (MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory"), chained_error):
        assert describe_memory_error(error).startswith("Out of memory")
    for error in (ImportError("No module named 'mne'"), ValueError(), BlocknasError("a worker ran out of memory")):
        assert describe_memory_error(error) is None
