"""The refits for one test subject: fit each member on all other subjects, then predict the test subject once."""

import logging
from functools import cached_property, partial

import safetensors.torch

from blocknas.errors import BlocknasError
from blocknas.models.ensemble import combine_logits
from blocknas.search.baseline import BaselineEvaluator
from blocknas.search.closed_form import RidgeRefitter
from blocknas.search.fitter import Checkpoint, FitKey, FitResult, ModelFitter
from blocknas.search.student import fit_student, load_pretrained_student
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.fit_log import append_to_fit_log
from blocknas.storage.records import EnsembleMember, EnsembleSpec, SubjectPredictions, merge_selections
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import write_record
from blocknas.training.scheduler import FitCoroutine, StreamSlot

log = logging.getLogger(__name__)


def _load_checkpoint(block: BlockDirectory, member: EnsembleMember) -> Checkpoint | None:
    if member.trial is None or member.fold is None or member.checkpoint is None:
        return None
    path = block.get_checkpoint_file(member.trial, member.fold)
    if path.exists():
        content = path.read_bytes()
        if compute_sha256(content) == member.checkpoint:
            return Checkpoint(safetensors.torch.load(content), member.checkpoint)
    raise BlocknasError(f"The checkpoint {path} is missing, or its SHA-256 differs from the one in the selection.")


def _create_fit_key(block: BlockDirectory, member: EnsembleMember, test_subject: str | None) -> FitKey:
    if test_subject is None:
        return FitKey("deploy", block.id, member.trial)
    return FitKey("refit", block.id, member.trial, test_subject=test_subject)


class EnsembleRefitter:
    def __init__(self, fitter: ModelFitter) -> None:
        self._fitter = fitter
        self._ridge_refitter = RidgeRefitter(fitter)

    @cached_property
    def _baseline(self) -> BaselineEvaluator:
        return BaselineEvaluator(self._fitter)

    def needs_pretraining(self, block: BlockDirectory, selection: EnsembleSpec) -> bool:
        """Return whether the block's refits have to wait for the pretraining of a student."""
        return any(
            self._fitter.space.is_student(member.params) and not block.get_pretraining_file(member.trial).exists()
            for member in selection.all_members
        )

    def _refit_network(
        self, slot: StreamSlot, block: BlockDirectory, fit_key: FitKey, member: EnsembleMember, subjects: list[str]
    ) -> FitCoroutine[FitResult]:
        fitter = self._fitter
        checkpoint = yield from slot.run_in_background(partial(_load_checkpoint, block, member))
        if not fitter.space.is_student(member.params):
            return (yield from fitter.fit(slot, fit_key, member.params, member.refit_epochs, subjects, (), checkpoint))
        checkpoint = yield from load_pretrained_student(fitter, slot, block, member, checkpoint)
        return (
            yield from fit_student(
                fitter, slot, block, fit_key, member.params, member.refit_epochs, subjects, (), checkpoint
            )
        )

    def fit_members(
        self, slot: StreamSlot, block: BlockDirectory, selection: EnsembleSpec, test_subject: str | None
    ) -> FitCoroutine[list[FitResult]]:
        """Fit each member on all subjects except `test_subject`. Gradient descent starts from a member's checkpoint."""
        results = {}
        # All closed-form members run in one time slice, so that a refit of another block cannot evict their cache.
        for member in selection.members:
            if member.penalty is not None:
                fit_key = _create_fit_key(block, member, test_subject)
                results[member.trial] = self._ridge_refitter.refit_member(slot, fit_key, block, member)
        train_subjects = [subject for subject in block.run.subjects if subject != test_subject]
        for member in selection.members:
            if member.penalty is None:
                fit_key = _create_fit_key(block, member, test_subject)
                results[member.trial] = yield from self._refit_network(slot, block, fit_key, member, train_subjects)
        return [results[member.trial] for member in selection.members]

    def _predict_with_selections(
        self, slot: StreamSlot, block: BlockDirectory, selections: list[EnsembleSpec], test_subject: str
    ) -> FitCoroutine[list[SubjectPredictions]]:
        """Refit each trial once, and predict. The networks are freed on return, before the baseline is fitted."""
        merged_selection = merge_selections(selections)
        results = yield from self.fit_members(slot, block, merged_selection, test_subject)
        fits = {}
        logits = {}
        for member, result in zip(merged_selection.members, results, strict=True):
            fits[member.trial] = result.record.compact_subject_lists(block.run.subjects)
            test_subset, logits[member.trial] = self._fitter.predict_test_subject(
                result.network, member.params, test_subject
            )
        records = []
        for selection in selections:
            member_logits = [logits[member.trial] for member in selection.members]
            record = SubjectPredictions(
                fits=[fits[member.trial] for member in selection.members],
                windows=test_subset.window_indices.tolist(),
                labels=test_subset.get_labels().tolist(),
                probabilities=combine_logits(member_logits, [member.weight for member in selection.members]).tolist(),
            )
            records.append(record)
        return records

    def evaluate_test_subject(
        self, slot: StreamSlot, block: BlockDirectory, selections: list[EnsembleSpec], test_subject: str
    ) -> FitCoroutine[None]:
        """Write the predictions of each refitted selection for `test_subject`, together with those of the baseline.

        A size budget's record holds the baseline too, because an extended search may make its selection the block's.
        """
        records = yield from self._predict_with_selections(slot, block, selections, test_subject)
        baseline_fields = {}
        if self._fitter.baseline_enabled:
            baseline_fit, logits = self._baseline.predict_test_subject(slot, block, test_subject)
            baseline_fit = baseline_fit.compact_subject_lists(block.run.subjects)
            baseline_fields = {"baseline": combine_logits([logits], [1]).tolist(), "baseline_fit": baseline_fit}
        for selection, record in zip(selections, records, strict=True):
            write_record(block.get_refit_file(selection, test_subject), record.model_copy(update=baseline_fields))
        fits = {fit.trial: fit for record in records for fit in record.fits}
        append_to_fit_log(block.run, *fits.values())
        log.info("Block %s, subject %r: scored", block.id, test_subject)
