"""The directory of a run's feature cache; see `training.feature_cache`. It may be deleted at any time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CACHE_FILENAME = re.compile(r"[0-9a-f]{32}\.f32(\.claim|\.[0-9a-f]{8}\.partial)?")


def get_cache_directory(run_path: Path) -> Path:
    return run_path / "feature-cache"


def _iter_cache_files(run_path: Path) -> Iterator[Path]:
    return (path for path in get_cache_directory(run_path).glob("*") if _CACHE_FILENAME.fullmatch(path.name))


def get_cache_size(run_path: Path) -> int:
    """Return the bytes of the cache's files."""
    byte_count = 0
    for path in _iter_cache_files(run_path):
        with suppress(OSError):
            byte_count += path.stat().st_size
    return byte_count


def remove_feature_cache(run_path: Path) -> None:
    """Delete the cache's files, and the directory unless it is a symbolic link or holds other files."""
    for path in _iter_cache_files(run_path):
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        get_cache_directory(run_path).rmdir()
