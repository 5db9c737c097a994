"""Finding corrupt or missing files in a run directory, and removing their dependents so that workers recompute them."""

import logging
from pathlib import Path

from blocknas.errors import format_list
from blocknas.storage.atomic_files import has_digest
from blocknas.storage.fit_log import backfill_fit_log
from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.records import (
    DeploymentRecord,
    EnsembleSpec,
    FailureRecord,
    FitRecord,
    SubjectPredictions,
    TrialProposal,
    TrialRecord,
)
from blocknas.storage.run_directory import BlockDirectory, RunDirectory
from blocknas.storage.serialization import CorruptRecordError, Record, read_record

log = logging.getLogger(__name__)

_BLOCK_RECORD_TYPES: dict[str, type[Record]] = {
    "teachers/*.json": FitRecord,
    "trials/*.proposal.json": TrialProposal,
    "trials/*.fold-*.json": FitRecord,
    "trials/*.result.json": TrialRecord,
    "selection.json": EnsembleSpec,
    "pretraining/*.json": FitRecord,
    "refits/*/*.json": SubjectPredictions,
    "final.json": DeploymentRecord,
}


def _archive_corrupt_records(
    owned_files: OwnedFiles, directory: Path, record_types: dict[str, type[Record]]
) -> list[Path]:
    """Move them to the backup directory instead of deleting them, since an invalid record may be a user's file."""
    corrupt_paths = []
    for pattern, record_type in record_types.items():
        for path in directory.glob(pattern):
            try:
                read_record(path, record_type)
            except CorruptRecordError:
                corrupt_paths.append(path)
    owned_files.archive_files(path.relative_to(owned_files.root).as_posix() for path in corrupt_paths)
    return corrupt_paths


def _has_valid_predictions(block: BlockDirectory, fit: FitRecord) -> bool:
    if fit.predictions is None:
        return True
    return has_digest(block.get_predictions_file(fit.trial or 0, fit.fold or 0), fit.predictions)


def find_missing_folds(block: BlockDirectory, trial: TrialRecord) -> list[Path]:
    """Return the fold records of `trial` that are missing, or whose out-of-fold predictions are missing or corrupt."""
    fitted_fold_count = len(trial.scores)
    if trial.halfway_score is not None:  # a trial that was pruned in its first fold has a record but no score
        fitted_fold_count = max(fitted_fold_count, 1)
    missing_paths = []
    for fold in range(len(block.split.folds)):
        path = block.get_fold_file(trial.trial, fold)
        fit = read_record(path, FitRecord)
        if fit is None:
            if fold < fitted_fold_count:
                missing_paths.append(path)
        elif not _has_valid_predictions(block, fit):
            missing_paths.append(path)
    return missing_paths


def find_missing_checkpoints(block: BlockDirectory, selection: EnsembleSpec) -> dict[int, Path]:
    """Return the members' checkpoints that are missing or corrupt, by trial number."""
    missing_paths = {}
    for member in selection.all_members:
        if not member.checkpoint or member.trial is None or member.fold is None:
            continue
        path = block.get_checkpoint_file(member.trial, member.fold)
        if not has_digest(path, member.checkpoint):
            missing_paths[member.trial] = path
    return missing_paths


def _remove_incomplete_folds(block: BlockDirectory) -> list[Path]:
    missing_paths = []
    for fit in block.read_fold_fits():
        if not _has_valid_predictions(block, fit):
            block.get_fold_file(fit.trial or 0, fit.fold or 0).unlink()
            missing_paths.append(block.get_predictions_file(fit.trial or 0, fit.fold or 0))
    return missing_paths


def _remove_incomplete_trials(block: BlockDirectory) -> list[Path]:
    missing_paths = []
    for trial in block.read_trials():
        missing_inputs = find_missing_folds(block, trial)
        proposal_file = block.get_proposal_file(trial.trial)
        if not proposal_file.exists():
            missing_inputs.append(proposal_file)
        if missing_inputs:
            block.get_trial_file(trial.trial).unlink()
            missing_paths += missing_inputs
    return missing_paths


def _remove_incomplete_deployment(block: BlockDirectory, selection: EnsembleSpec) -> list[Path]:
    deployment = block.read_deployment_record()
    weights_file = block.get_final_weights_file(selection)
    if deployment is None or has_digest(weights_file, deployment.weights_digest):
        return []
    block.final_fit_file.unlink()
    return [weights_file]


def _remove_incomplete_selection(block: BlockDirectory, selection: EnsembleSpec) -> list[Path]:
    enqueued_count = sum(proposal.by_hand for proposal in block.read_proposals())
    trial_files = [block.get_trial_file(number) for number in range(selection.budget + enqueued_count)]
    missing_paths = [path for path in trial_files if not path.exists()]
    missing_paths += find_missing_checkpoints(block, selection).values()
    if missing_paths:
        block.selection_file.unlink()  # its refits are kept, and are reused if the same members are selected again
    return missing_paths


def _remove_orphaned_refits(block: BlockDirectory, selection: EnsembleSpec) -> list[Path]:
    """Remove the refits whose pretraining has lost its record, since the audit cannot tell what they started from."""
    missing_paths = []
    for scored_selection in selection.distinct_selections:
        for test_subject, predictions in block.iter_subject_predictions(scored_selection):
            for fit, member in zip(predictions.fits, scored_selection.members, strict=False):
                record_file = block.get_pretraining_file(member.trial)
                if fit.started_from != member.checkpoint and not record_file.exists():
                    block.get_refit_file(scored_selection, test_subject).unlink(missing_ok=True)
                    missing_paths.append(record_file)
    return missing_paths


def _repair_block(owned_files: OwnedFiles, block: BlockDirectory) -> list[Path]:
    """Return the corrupt or missing files. The steps are in dependency order, so that each removal propagates."""
    invalid_paths = _archive_corrupt_records(owned_files, block.path, _BLOCK_RECORD_TYPES)
    invalid_paths += _remove_incomplete_folds(block)
    invalid_paths += _remove_incomplete_trials(block)
    selection = block.read_selection()
    if selection:
        if any(member.penalty is None for member in selection.all_members):
            invalid_paths += _remove_orphaned_refits(block, selection)
        invalid_paths += _remove_incomplete_deployment(block, selection)
        invalid_paths += _remove_incomplete_selection(block, selection)
    return invalid_paths


def repair_run(run: RunDirectory) -> None:
    """The caller must ensure that no worker is active in `run`."""
    owned_files = OwnedFiles(run.path)
    record_types: dict[str, type[Record]] = {"failures/*.json": FailureRecord, "canary/*.json": run.canary_type}
    invalid_paths = _archive_corrupt_records(owned_files, run.path, record_types)
    blocks = [*run.blocks, run.deployment_block]
    for block in blocks:
        invalid_paths += _repair_block(owned_files, block)
    if run.fit_log_file.exists():
        backfill_fit_log(run, [fit for block in blocks for fit in block.read_all_fits()])
    if invalid_paths:
        relative_paths = dict.fromkeys(path.relative_to(run.path) for path in invalid_paths)
        log.warning("These files are damaged or missing, and will be recomputed: %s.", format_list(relative_paths, 4))
