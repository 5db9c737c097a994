"""The data classes that readers return, and the helpers for paths and names that readers share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.metrics import Array


@dataclass(frozen=True)
class SubjectData:
    """One subject's windows, in the order of the input."""

    id: str
    signals: Array  # windows × channels × samples
    labels: Array | None  # strings; None or empty strings if inference data has no labels
    window_indices: Array | None = None  # each window's index in the input; by default numbered in reading order
    train_mask: Array | None = None  # by default every window is in both masks
    test_mask: Array | None = None
    files: Array | None = None  # each window's file, relative to the imported directory
    times: Array | None = None  # each window's start, in seconds from the recording's start; NaN if unknown
    rows: Array | None = None  # each window's first data row in a table, counted from 1; 0 in other formats

    def select_windows(self, selection: Array) -> "SubjectData":
        """Apply `selection`, a boolean mask or an index array, to every per-window array."""
        arrays: dict[str, Any] = {
            name: value[selection] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def describe_window(self, index: int) -> str:
        """Describe where the window at `index` is located in the input."""
        if self.files is None:
            input_index = index if self.window_indices is None else self.window_indices[index]
            return f"window {input_index}"
        if self.rows is not None and self.rows[index]:
            return f"{self.files[index]} from data row {self.rows[index]}"
        if self.times is not None and np.isfinite(self.times[index]):
            return f"{self.files[index]} from {self.times[index]:.10g} s"
        return str(self.files[index])


@dataclass
class DataSource:
    """An opened input, whose subjects are read lazily."""

    format: str
    channels: list[str] | None  # None if the input does not name them
    rate_hz: float | None
    subject_count: int
    # Can be iterated only once. In inference, a subject may be split into consecutive chunks with the same id.
    subjects: Iterable[SubjectData]
    class_names: dict[str, str] = field(default_factory=dict)  # by label
    window_length: int | None = None  # if shorter than the stored windows, shifted crops use the remaining samples
    shift_step: int = 1
    options: ImportOptions = field(default_factory=ImportOptions)
    dropped_window_count: int = 0
    import_log: ImportLog = field(default_factory=ImportLog)  # complete only after all subjects are read


def get_natural_sort_key(text: object) -> list[tuple[int, str]]:
    """Return a key that sorts s2 before s10."""
    return [(int(part), part) if part.isdecimal() else (-1, part) for part in re.split(r"(\d{1,18})", str(text))]


def list_visible_entries(directory: Path) -> list[Path]:
    """List `directory` in natural order, without hidden files, Office lock files and macOS metadata."""
    entries = [path for path in directory.iterdir() if not path.name.startswith((".", "~$", "__MACOSX"))]
    return sorted(entries, key=lambda path: get_natural_sort_key(path.name))


def find_files(path: Path, *suffixes: str) -> list[Path]:
    """Recursively list the files with one of `suffixes`, or all files if none is given. Zarr stores are skipped."""
    if not path.is_dir():
        is_match = not suffixes or path.name.lower().endswith(suffixes)
        return [path] if is_match else []
    if (path / "zarr.json").exists():
        return []
    files = []
    for entry in list_visible_entries(path):
        files.extend(find_files(entry, *suffixes))
    return files


def find_child_path(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` that exists in `directory`, ignoring case."""
    if not directory.is_dir():
        return None
    entries = {path.name.lower(): path for path in list_visible_entries(directory)}
    return next((entries[name.lower()] for name in names if name.lower() in entries), None)


def make_default_channel_names(channel_count: int) -> list[str]:
    return [str(index) for index in range(channel_count)]


def group_indices_by_value(values: Array) -> dict[str, Array]:
    """Map each distinct value, as a string and in natural order, to the indices at which it occurs."""
    unique_values, codes = np.unique(values, return_inverse=True)
    group_ends = np.cumsum(np.bincount(codes))
    index_groups = np.split(np.argsort(codes, kind="stable"), group_ends[:-1])
    groups = dict(zip(map(str, unique_values), index_groups, strict=True))
    return {value: groups[value] for value in sorted(groups, key=get_natural_sort_key)}


@lru_cache(4096)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.strip().casefold())


def find_name_index(requested_name: str, names: Sequence[str]) -> int | None:
    """Return the index of an exact match, or else of the only name that differs just in case or word separators."""
    if requested_name in names:
        return names.index(requested_name)
    key = _normalize_name(requested_name)
    matches = [index for index, name in enumerate(names) if _normalize_name(name) == key]
    return matches[0] if len(matches) == 1 else None
