"""Fits that many other fits depend on. The first that needs one computes it, and the others wait for its files."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from blocknas.storage.atomic_files import compute_sha256, exists_uncached, write_file_atomically
from blocknas.storage.fit_log import append_to_fit_log
from blocknas.storage.locks import try_acquire_lock
from blocknas.storage.records import DeploymentRecord, FitRecord, SubjectPredictions
from blocknas.storage.run_directory import BlockDirectory, RunDirectory
from blocknas.storage.serialization import read_record, write_record
from blocknas.training.scheduler import FitCoroutine, StreamSlot, YieldReason

_POLL_INTERVAL_SECONDS = 0.05

type SharedFit = tuple[FitRecord, bytes]  # the record, and the content of the file whose digest is its `weights`

_held_lock_files: set[Path] = set()  # by any lane of this process


def read_shared_fit(record_file: Path, content_file: Path) -> SharedFit | None:
    """Return None if a file is missing, or if the content does not match the record."""
    if not (exists_uncached(record_file) and exists_uncached(content_file)):
        return None
    record = read_record(record_file, FitRecord)
    content = content_file.read_bytes()
    if record is None or compute_sha256(content) != record.weights:
        return None
    return record, content


def load_or_compute_fit(
    slot: StreamSlot,
    run: RunDirectory,
    lock_name: str,
    files: tuple[Path, Path],
    compute_fit: Callable[[], FitCoroutine[SharedFit]],
) -> FitCoroutine[SharedFit]:
    """Return the fit that is stored in `files`, its record and its content. If there is none, compute it once."""
    record_file, content_file = files
    lock_file = run.get_lock_file(lock_name)
    while True:
        while lock_file in _held_lock_files:
            yield YieldReason.TIME_SLICE_EXPIRED
        stored_fit = read_shared_fit(*files)
        if stored_fit:
            return stored_fit
        with try_acquire_lock(lock_file) as lease:
            if lease and not read_shared_fit(*files):
                _held_lock_files.add(lock_file)
                try:
                    record, content = yield from compute_fit()
                finally:
                    _held_lock_files.remove(lock_file)
                with lease.fence_writes():
                    write_file_atomically(content_file, content)
                    write_record(record_file, record)
                    append_to_fit_log(run, record)
                continue
        yield from slot.run_in_background(partial(time.sleep, _POLL_INTERVAL_SECONDS))
        yield YieldReason.TIME_SLICE_EXPIRED


def delete_dependent_fits(block: BlockDirectory, checkpoint_digest: str) -> None:
    """Delete the fits that started from this checkpoint, directly or not, so that they are repeated."""
    for pretraining_fit in block.read_pretraining_fits():
        if pretraining_fit.started_from == checkpoint_digest:
            delete_dependent_fits(block, pretraining_fit.weights)
            block.get_pretraining_file(pretraining_fit.trial).unlink(missing_ok=True)
    records: dict[Path, SubjectPredictions | DeploymentRecord | None] = {
        path: read_record(path, SubjectPredictions) for path in block.path.glob("refits/*/*.json")
    }
    records[block.final_fit_file] = read_record(block.final_fit_file, DeploymentRecord)
    for path, record in records.items():
        if record and any(fit.started_from == checkpoint_digest for fit in record.fits):
            path.unlink(missing_ok=True)
