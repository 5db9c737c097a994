"""`fits.jsonl`, which has one line per finished fit."""

import json

from blocknas.storage.atomic_files import add_filename_to_errors, write_file_atomically
from blocknas.storage.locks import acquire_lock
from blocknas.storage.records import FitRecord
from blocknas.storage.run_directory import RunDirectory

_OMITTED_FIELDS = {"read", "unread", "losses", "validation_curve", "by_subject", "origin"}


def _format_line(fit: FitRecord) -> str:
    return fit.model_dump_json(exclude=_OMITTED_FIELDS) + "\n"


def _get_fit_identity(line: str) -> str:
    """Return the prefix with the fit's key, seed and time. It is equal in all formats, which only add later fields."""
    return line.partition(',"hardware"')[0]


def append_to_fit_log(run: RunDirectory, *fits: FitRecord) -> None:
    # Without the lock, appends from several hosts can overwrite each other on NFS.
    with (
        acquire_lock(run.get_lock_file("fits")),
        add_filename_to_errors(run.fit_log_file),
        run.fit_log_file.open("a", encoding="utf-8") as file,
    ):
        file.writelines(map(_format_line, fits))


def _is_valid_line(line: bytes) -> bool:
    try:
        entry = json.loads(line.decode())
    except ValueError:
        return False
    return isinstance(entry, dict) and "weights" in entry


def backfill_fit_log(run: RunDirectory, fits: list[FitRecord]) -> None:
    """Drop corrupt lines, and add each of `fits` that has no line, unless it was imported from another run."""
    with acquire_lock(run.get_lock_file("fits")):
        run.fit_log_file.touch()
        raw_lines = run.fit_log_file.read_bytes().split(b"\n")
        valid_lines = [line.decode() + "\n" for line in raw_lines if _is_valid_line(line)]
        logged_identities = set(map(_get_fit_identity, valid_lines))
        expected_lines = [_format_line(fit) for fit in fits if not fit.origin]
        missing_lines = [line for line in expected_lines if _get_fit_identity(line) not in logged_identities]
        write_file_atomically(run.fit_log_file, "".join(valid_lines + missing_lines))
