"""Removing the temporary files that killed tasks leave in a run directory."""

import os
from pathlib import Path

from blocknas.storage.atomic_files import remove_stale_temp_files


def remove_run_temp_files(run_path: Path, has_exclusive_access: bool = False) -> None:
    """Set `has_exclusive_access` only if no task on another host is running in `run_path`."""
    # Not recursive, because the subdirectories of these two include stores and PostgreSQL's data files.
    for directory in (run_path, run_path / "database"):
        remove_stale_temp_files(directory, has_exclusive_access)
    for name in ("blocks", "paper", "failures", "slurm"):
        for subdirectory, _, _ in os.walk(run_path / name):
            remove_stale_temp_files(Path(subdirectory), has_exclusive_access)
