"""The files of a finished trial as one string, which the study stores and any run directory can restore."""

import base64
import zlib

from pydantic import ConfigDict

from blocknas.storage.atomic_files import write_file_atomically
from blocknas.storage.records import FitRecord, TrialRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import Record, read_record, write_record


class _TrialArchive(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    result: TrialRecord
    fits: dict[int, FitRecord]  # by fold
    predictions: dict[int, bytes]  # by fold


def serialize_trial(block: BlockDirectory, result: TrialRecord) -> str:
    fits = {}
    predictions = {}
    for fold in range(len(block.split.folds)):
        fit = read_record(block.get_fold_file(result.trial, fold), FitRecord)
        if fit is None:
            continue
        fits[fold] = fit.model_copy(update={"origin": fit.origin or block.run.manifest.id})
        if fit.predictions:
            predictions[fold] = block.get_predictions_file(result.trial, fold).read_bytes()
    content = _TrialArchive(result=result, fits=fits, predictions=predictions).model_dump_json()
    return base64.b64encode(zlib.compress(content.encode(), level=1)).decode()


def restore_trial(block: BlockDirectory, text: str) -> TrialRecord | None:
    """Write the trial's files and return its result. Return None if `text` is corrupt, which zlib's checksum shows."""
    try:
        archive = _TrialArchive.model_validate_json(zlib.decompress(base64.b64decode(text)))
    except (ValueError, zlib.error):
        return None
    trial_number = archive.result.trial
    for fold, content in archive.predictions.items():
        write_file_atomically(block.get_predictions_file(trial_number, fold), content)
    for fold, fit in archive.fits.items():
        fold_file = block.get_fold_file(trial_number, fold)
        local_fit = read_record(fold_file, FitRecord)
        if local_fit and local_fit.by_subject == fit.by_subject and local_fit.predictions == fit.predictions:
            continue  # the local record may hold the digest of a rebuilt checkpoint
        origin = None if fit.origin == block.run.manifest.id else fit.origin
        write_record(fold_file, fit.model_copy(update={"origin": origin}))
    write_record(block.get_trial_file(trial_number), archive.result)
    return archive.result
