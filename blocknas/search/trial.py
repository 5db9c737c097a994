"""One trial: a new network per inner fold, scored by Equation 1. Its state is derived from the records of its folds."""

import logging
import statistics
from functools import partial
from pathlib import Path
from typing import Any, Literal

from blocknas.errors import BlocknasError
from blocknas.protocol import compute_selection_score, is_promotable, is_rung
from blocknas.search.fitter import FitResult, ModelFitter
from blocknas.search.fold_fit import count_rungs, fit_inner_fold
from blocknas.search.out_of_fold import serialize_predictions
from blocknas.search.sampler import is_resource_error
from blocknas.storage.atomic_files import compute_sha256, write_file_atomically
from blocknas.storage.fit_log import append_to_fit_log
from blocknas.storage.records import FitRecord, TrialProposal, TrialRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import read_record, write_record
from blocknas.training.loop import DivergenceError, get_halfway_epoch
from blocknas.training.scheduler import FitCoroutine, FitOutOfMemoryError, StreamSlot
from blocknas.training.window_dataset import AccessTracker

log = logging.getLogger(__name__)


def _compute_mean_score(fit: FitRecord) -> float:
    return statistics.fmean(fit.by_subject.values())


class TrialRunner:
    """Fits the folds of one trial. `finished_trials` must include all trials of the earlier batches."""

    def __init__(
        self, fitter: ModelFitter, block: BlockDirectory, proposal: TrialProposal, finished_trials: list[TrialRecord]
    ) -> None:
        self.trial_number = proposal.trial
        self._fitter = fitter
        self._block = block
        self._proposal = proposal
        self._config = block.run.config
        self._fold_count = len(block.split.folds)
        self._family_name = fitter.space.get_family_name(proposal.params)
        self._is_closed_form = fitter.space.is_closed_form(proposal.params)
        self._is_student = fitter.space.is_student(proposal.params)
        self._competing_trials = self._select_competing_trials(finished_trials)

    def _select_competing_trials(self, finished_trials: list[TrialRecord]) -> list[TrialRecord]:
        """Return the trials that this one is pruned against.

        They are of the same family, because a family with a low score can still improve an ensemble.
        """
        if self._proposal.by_hand:  # an enqueued trial is never pruned, since the user has asked for its score
            return []
        space = self._fitter.space
        history_length = space.get_history_length(self.trial_number)
        return [
            trial
            for trial in finished_trials
            if trial.trial < history_length
            and trial.state != "failed"
            and space.get_family_name(trial.params) == self._family_name
            and space.can_prune(trial.params, self._proposal.params)
        ]

    @property
    def is_finished(self) -> bool:
        return self._block.get_trial_file(self.trial_number).exists()

    def get_result_file(self, fold: int) -> Path:
        return self._block.get_fold_file(self.trial_number, fold)

    def _read_fold(self, fold: int) -> FitRecord | None:
        return read_record(self.get_result_file(fold), FitRecord)

    def _get_competing_scores(self, fold: int) -> list[float]:
        """Return the scores that the trial is pruned against after `fold`, or none if that is no rung."""
        if fold == self._fold_count - 1:  # nothing is left to prune after the last fold
            return []
        if self._is_student:
            is_at_rung = fold < count_rungs(self._fold_count)
        else:
            is_at_rung = is_rung(fold + 1, self._config.resolved_recipe.halving)
        if not is_at_rung:
            return []
        return [trial.scores[fold] for trial in self._competing_trials if len(trial.scores) > fold]

    def _get_pruning_threshold(self, fold: int) -> float | None:
        """Return the validation score below which `fold` stops at its halfway epoch, or None if it never does."""
        margin = self._config.resolved_recipe.hopeless_margin
        if fold != 0 or margin is None or self._is_closed_form or self._is_student:
            return None
        halfway_scores = [trial.halfway_score or 0 for trial in self._competing_trials if trial.state == "complete"]
        return min(halfway_scores) - margin if halfway_scores else None

    def _can_prune_at(self, fold: int) -> bool:
        return bool(self._get_competing_scores(fold)) or self._get_pruning_threshold(fold) is not None

    def _find_required_folds(self, first_missing_fold: int) -> list[int]:
        """Return the missing folds up to the next fold at which the trial can be pruned."""
        folds = []
        for fold in range(first_missing_fold, self._fold_count):
            if fold == first_missing_fold or self._read_fold(fold) is None:
                folds.append(fold)
            if self._can_prune_at(fold):
                break
        return folds

    def get_pending_folds(self) -> list[int]:
        """Return the folds that must be fitted whatever the others score. If there are none, finish the trial."""
        if self._proposal.skipped:
            self._write_result("pruned", self._proposal.skipped, fits=[], scores=[])
            return []
        halving = self._config.resolved_recipe.halving
        fits: list[FitRecord] = []
        subject_scores: list[float] = []
        scores: list[float] = []  # the selection score after each fold
        for fold in range(self._fold_count):
            fit = self._read_fold(fold)
            if fit is None:
                return self._find_required_folds(fold)
            fits.append(fit)
            if fit.hopeless:
                self._write_result("pruned", "hopeless half-way through its first fold", fits, scores)
                return []
            subject_scores.extend(fit.by_subject.values())
            scores.append(compute_selection_score(subject_scores, self._config.protocol.beta))
            if not is_promotable(scores[-1], self._get_competing_scores(fold), halving):
                self._write_result("pruned", f"behind after fold {fold + 1}", fits, scores)
                return []
        self._write_result("complete", None, fits, scores)
        return []

    def fit_fold(self, slot: StreamSlot, fold: int) -> FitCoroutine[None]:
        """Fit one fold, and write its record, with its checkpoint and predictions where the selection needs them."""
        block = self._block
        result = yield from fit_inner_fold(
            self._fitter, slot, block, self.trial_number, self._proposal.params, fold, self._get_pruning_threshold(fold)
        )
        if self._may_be_best_fold(result.record, fold) and not self.is_finished:
            assert result.serialized_weights is not None
            checkpoint_file = block.get_checkpoint_file(self.trial_number, fold)
            yield from slot.run_in_background(
                partial(write_file_atomically, checkpoint_file, result.serialized_weights)
            )
        if self.is_finished:  # another fold has failed, or another run directory has finished the trial
            return
        record = result.record
        if self._config.has_ensemble_weights:
            record = record.model_copy(update={"predictions": self._write_predictions(result, fold)})
        write_record(self.get_result_file(fold), record)
        append_to_fit_log(block.run, record)

    def _may_be_best_fold(self, fit: FitRecord, fold: int) -> bool:
        """Return whether a refit may start from `fit`. That of a student starts from its last, longest fit."""
        if self._is_closed_form:
            return False
        if self._is_student:
            return fold == self._fold_count - 1
        earlier_fits = [self._read_fold(earlier_fold) for earlier_fold in range(fold)]
        return all(_compute_mean_score(fit) > _compute_mean_score(other) for other in earlier_fits if other)

    def _write_predictions(self, result: FitResult, fold: int) -> str:
        """Write the fold's out-of-fold predictions, and return the digest of their file."""
        assert result.validation_logits is not None
        subset = AccessTracker(self._fitter.dataset).create_subset(self._block.split.folds[fold], "validate")
        content = serialize_predictions(result.validation_logits.numpy(), subset.get_labels().cpu().numpy())
        write_file_atomically(self._block.get_predictions_file(self.trial_number, fold), content)
        return compute_sha256(content)

    def handle_failure(self, error: Exception) -> None:
        """Record the trial as failed if its network caused `error`. Otherwise raise, which stops the worker."""
        if isinstance(error, DivergenceError):
            note = f"diverged: {error}"
        elif isinstance(error, FitOutOfMemoryError | ChildProcessError):
            # A chained error is reported as a failed allocation, which a killed worker need not be.
            cause = error if isinstance(error, FitOutOfMemoryError) else None
            raise BlocknasError(
                f"Trial {self.trial_number} of block {self._block.id} ({self._family_name}) could not be fitted: "
                f"{error}. Resume the run with more memory or fewer workers to retry the trial."
            ) from cause
        elif self._fitter.space.is_builtin or is_resource_error(error):
            raise error
        else:
            log.warning("The network of trial %d failed.", self.trial_number, exc_info=error)
            note = str(error) if isinstance(error, BlocknasError) else repr(error)
        # No scores are recorded, because the set of finished folds depends on timing.
        self._write_result("failed", note, fits=[], scores=[])

    def _write_result(
        self,
        state: Literal["complete", "pruned", "failed"],
        note: str | None,
        fits: list[FitRecord],
        scores: list[float],
    ) -> None:
        block = self._block
        params = self._proposal.params
        fields: dict[str, Any] = {"family": self._family_name, "scores": scores, "note": note}
        if fits:
            if self._is_closed_form:  # its size depends on the amount of training data
                fields["parameters"] = self._fitter.space.count_parameters(params, block.search_subjects)
            else:
                fields["parameters"] = fits[0].parameters
            fields["macs"] = self._fitter.space.count_macs(params, block.search_subjects)
            fields["halfway_score"] = max(fits[0].validation_curve[: get_halfway_epoch(self._config.search_epochs)])
        if state == "complete":
            fields["by_subject"] = {subject: score for fit in fits for subject, score in fit.by_subject.items()}
            fields["best_fold"] = fits[-1].fold if self._is_student else max(fits, key=_compute_mean_score).fold
            fields["median_best_epoch"] = int(statistics.median(fit.best_epoch for fit in fits) + 0.5)
            fields["penalty"] = statistics.median_high(fit.penalty or 0 for fit in fits) or None
        result = TrialRecord(
            trial=self.trial_number, state=state, params=params, by_hand=self._proposal.by_hand, **fields
        )
        write_record(block.get_trial_file(self.trial_number), result)
        # The best checkpoint is kept, because an extended search may still select any complete trial.
        for fold in range(self._fold_count):
            if fold != result.best_fold:
                block.get_checkpoint_file(self.trial_number, fold).unlink(missing_ok=True)
        log.info("Block %s, trial %d: %s", block.id, self.trial_number, f"{state} ({note})" if note else state)
