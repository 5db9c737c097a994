"""Writing the output file of `predict`, which may only replace earlier predictions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from blocknas.data.source import find_files
from blocknas.errors import BlocknasError
from blocknas.inference.model_card import WEIGHTS_FILENAME
from blocknas.results.formatting import format_csv
from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.run_directory import MANIFEST_FILENAME

_HEADER_PREFIX = b"window,predicted"
_RUN_TABLES = ("predictions.csv", "subjects.csv")


def _has_predictions_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_HEADER_PREFIX) + 1).rstrip(b",\r\n") == _HEADER_PREFIX


def _is_reserved(path: Path) -> bool:
    """Check whether a run, model or store may write `path`, even if it has not done so yet."""
    is_in_run = (path.parent / MANIFEST_FILENAME).exists()
    if path.suffix.lower() == ".csv":
        return is_in_run and path.name.lower() in _RUN_TABLES
    return is_in_run or (path.parent / WEIGHTS_FILENAME).exists() or (path.parent / "zarr.json").exists()


def _get_conflict(path: Path, input_paths: Iterable[Path]) -> str | None:
    if path.is_dir():
        return "is a directory"
    if _is_reserved(path):
        return "is reserved for the run, model or store in that directory"
    if not path.exists():
        existing_parent = next(parent for parent in path.parents if parent.exists())
        return None if existing_parent.is_dir() else f"is below {existing_parent}, which is not a directory"
    input_files = (file for input_path in input_paths for file in find_files(input_path) if file.exists())
    if any(path.samefile(file) for file in input_files):
        return "is an input of this prediction"
    # An empty file, such as one from mktemp, has no content to lose.
    if not path.is_file() or (path.stat().st_size and not _has_predictions_header(path)):
        return "exists, and `predict` did not write it"
    return None


def check_destination(output_path: Path, input_paths: Iterable[Path]) -> None:
    """Refuse an `output_path` that exists and is not an earlier output, or is in `input_paths` at any depth."""
    conflict = _get_conflict(output_path.resolve(), input_paths)
    if conflict:
        raise BlocknasError(f"--out {output_path} {conflict}. Name a new CSV file.")


def write_predictions(table: pd.DataFrame, output_path: Path) -> None:
    """Write `table` atomically. Earlier predictions that a user has edited are backed up first."""

    def format_column(name: str) -> Any:
        column = table[name]
        if name.startswith("p_"):
            return column.to_numpy().astype(str).tolist()
        return column.astype(object).fillna("")

    columns = [format_column(name) for name in table.columns]
    text = format_csv([list(table.columns), *zip(*columns, strict=True)])
    path = output_path.resolve()
    OwnedFiles(path.parent).write_files({path.name: text})
