"""The fit of one inner fold, by the solver of its family."""

import math

from blocknas.config.hyperparameters import Params
from blocknas.search.closed_form import fit_ridge_fold
from blocknas.search.fitter import FitKey, FitResult, ModelFitter
from blocknas.search.student import fit_student
from blocknas.storage.run_directory import BlockDirectory
from blocknas.training.scheduler import FitCoroutine, StreamSlot

_MAX_RUNG_COUNT = 2


def count_rungs(fold_count: int) -> int:
    """Return the number of first folds that a student trains for fewer steps, and after which it can be pruned."""
    return min(_MAX_RUNG_COUNT, fold_count - 1)


def get_student_epochs(search_epochs: int, fold: int, fold_count: int) -> int:
    """Halve `search_epochs` once for each rung from `fold` on."""
    return math.ceil(search_epochs / (1 << max(0, count_rungs(fold_count) - fold)))


def fit_inner_fold(
    fitter: ModelFitter,
    slot: StreamSlot,
    block: BlockDirectory,
    trial_number: int,
    params: Params,
    fold: int,
    pruning_threshold: float | None = None,
) -> FitCoroutine[FitResult]:
    fit_key = FitKey("search", block.id, trial_number, fold)
    subjects = (block.split.get_training_subjects(fold), block.split.folds[fold])
    epochs = block.run.config.search_epochs
    if fitter.space.is_closed_form(params):
        return fit_ridge_fold(fitter, slot, fit_key, params, *subjects)
    if fitter.space.is_student(params):
        epochs = get_student_epochs(epochs, fold, len(block.split.folds))
        return fit_student(fitter, slot, block, fit_key, params, epochs, *subjects)
    return fitter.fit(slot, fit_key, params, epochs, *subjects, pruning_threshold=pruning_threshold)
