"""Refitting the best fold of a finished trial, whose checkpoint is lost or is in another run directory."""

from pathlib import Path

from blocknas.errors import BlocknasError
from blocknas.search.fitter import ModelFitter
from blocknas.search.fold_fit import fit_inner_fold
from blocknas.search.shared_fits import delete_dependent_fits
from blocknas.storage.atomic_files import write_file_atomically
from blocknas.storage.fit_log import append_to_fit_log
from blocknas.storage.records import FitRecord, TrialRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import read_record, write_record
from blocknas.training.scheduler import FitCoroutine, StreamSlot


class CheckpointRebuilder:
    """A worker runs this like a `TrialRunner` with the single pending fold `fold`."""

    def __init__(self, fitter: ModelFitter, block: BlockDirectory, trial: TrialRecord) -> None:
        self.trial_number = trial.trial
        self.fold = trial.best_fold or 0
        self._fitter = fitter
        self._block = block
        self._params = trial.params

    @property
    def is_finished(self) -> bool:
        return self.get_result_file(self.fold).exists()

    def get_result_file(self, fold: int) -> Path:
        return self._block.get_checkpoint_file(self.trial_number, fold)

    def fit_fold(self, slot: StreamSlot, fold: int) -> FitCoroutine[None]:
        block = self._block
        result = yield from fit_inner_fold(self._fitter, slot, block, self.trial_number, self._params, fold)
        fold_file = block.get_fold_file(self.trial_number, fold)
        original_fit = read_record(fold_file, FitRecord)
        if original_fit and original_fit.weights != result.record.weights:
            # Rounding differs between devices. The trial keeps its scores, and its record refers to the new weights.
            delete_dependent_fits(block, original_fit.weights)
            updated_fields = result.record.model_dump(include={"weights", "read", "hardware"})
            write_record(fold_file, original_fit.model_copy(update=updated_fields))
        assert result.serialized_weights is not None
        write_file_atomically(self.get_result_file(fold), result.serialized_weights)
        append_to_fit_log(block.run, result.record)

    def handle_failure(self, error: Exception) -> None:
        raise BlocknasError(f"The checkpoint {self.get_result_file(self.fold)} cannot be rebuilt: {error}") from error
