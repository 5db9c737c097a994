"""Stored runs whose closed-form fits have an earlier version of the ridge head.

Head version 1 stored training windows as landmarks. Its finished runs stay as they are, but a score must not average
test subjects that were scored with different head versions.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.records import FitRecord, SubjectPredictions
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import read_record

log = logging.getLogger(__name__)

HEAD_VERSION = 2
OUTDATED_SCORE_WARNING = (
    "The run's score was measured with the ridge heads of blocknas 0.4.0 or earlier. New fits use heads that hold no "
    "training data, whose score may differ slightly. `blocknas run --fresh` measures it."
)


def has_outdated_head(fits: Iterable[FitRecord]) -> bool:
    return any(fit.penalty is not None and fit.head_version < HEAD_VERSION for fit in fits)


def has_outdated_score(run: RunDirectory) -> bool:
    for block in run.blocks:
        for _, predictions in block.iter_subject_predictions():
            if has_outdated_head(predictions.fits):
                return True
    return False


def _find_outdated_refits(run: RunDirectory) -> list[Path]:
    """Include the refits of earlier selections, because a longer search can select the same members again."""
    paths = []
    for block in run.blocks:
        for path in sorted(block.path.glob("refits/*/*.json")):
            predictions = read_record(path, SubjectPredictions)
            if predictions and has_outdated_head(predictions.fits):
                paths.append(path)
    return paths


def archive_outdated_refits(run: RunDirectory) -> None:
    """Make an unfinished run score every test subject with the current heads. No worker may be active in `run`.

    Its finished trials are kept: they only select the members, and read no test subject.
    """
    if run.is_complete():
        if has_outdated_score(run):
            log.warning("%s", OUTDATED_SCORE_WARNING)
        return
    names = [path.relative_to(run.path).as_posix() for path in _find_outdated_refits(run)]
    if not names:
        return
    owned_files = OwnedFiles(run.path)
    owned_files.archive_files(names)
    log.warning(
        "%d refits used the ridge heads of blocknas 0.4.0 or earlier. They are moved to %s and computed again, so that "
        "all test subjects are scored with the same heads.",
        len(names),
        owned_files.backup_directory,
    )
