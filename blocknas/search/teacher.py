"""The teacher of a distillation: a stacked ensemble of ridge models, tuned and fitted on its students' subjects alone.

Each inner fold has a teacher, and so has each block. A teacher is stored as its logits for the transfer set.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import safetensors.torch
import torch
from torch import Tensor

from blocknas.config.hyperparameters import Params
from blocknas.models.network import Network
from blocknas.protocol import partition_subjects
from blocknas.search.closed_form import apply_search_limits, fit_ridge_fold, prepare_ridge_fit
from blocknas.search.fitter import FitKey, ModelFitter
from blocknas.search.selection import compute_stacking_sample_weights
from blocknas.search.shared_fits import SharedFit, load_or_compute_fit
from blocknas.search.stacking import fit_stacking_weights
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.head_version import HEAD_VERSION
from blocknas.storage.records import FitRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.training.device import get_device_name
from blocknas.training.loop import predict_logits
from blocknas.training.ridge import DEFAULT_ALPHA
from blocknas.training.scheduler import FitCoroutine, StreamSlot, YieldReason
from blocknas.training.window_dataset import AccessTracker

_MAX_MEMBERS = 6
# The folds in which a teacher tunes its members. The block's teacher determines the result, so it gets more.
_FOLD_TEACHER_FOLD_COUNT = 2
_BLOCK_TEACHER_FOLD_COUNT = 3


@dataclass(frozen=True)
class Teacher:
    record: FitRecord
    logits: dict[str, Tensor]  # for each subject's transfer windows


@dataclass(frozen=True)
class _TeacherMember:
    params: Params
    alpha: float
    weight: float


class _TeacherFit:
    def __init__(self, fitter: ModelFitter, block: BlockDirectory, fold: int | None) -> None:
        self._fitter = fitter.copy_with_space(fitter.teacher_space)
        self._transfer_dataset = fitter.transfer_dataset.dataset
        self._run = block.run
        self._fit_key = FitKey("teacher", block.id, None, fold)
        self._train_subjects = block.search_subjects if fold is None else block.split.get_training_subjects(fold)
        # The refits of a block also train on its other test subjects, so its teacher labels the windows of everyone.
        self._labeled_subjects = block.run.subjects if fold is None else self._train_subjects
        self._accessed_subjects: set[str] = set()

    def _record_access(self, tracker: AccessTracker) -> None:
        self._accessed_subjects.update(*tracker.get_accessed_subjects().values())

    def _split_subjects(self) -> Sequence[Sequence[str]]:
        fold_count = _BLOCK_TEACHER_FOLD_COUNT if self._fit_key.fold is None else _FOLD_TEACHER_FOLD_COUNT
        labels = {subject: self._run.data_info.subjects[subject].label for subject in self._train_subjects}
        seed = self._fitter.derive_fit_seed(self._fit_key)
        return partition_subjects(self._train_subjects, min(fold_count, len(self._train_subjects)), seed, labels)

    def _cross_validate(
        self, slot: StreamSlot, params: Params, folds: Sequence[Sequence[str]]
    ) -> FitCoroutine[tuple[float, Tensor]]:
        """Return the median alpha and the out-of-fold logits."""
        alphas = []
        fold_logits = []
        for validation_subjects in folds:
            subjects = [subject for subject in self._train_subjects if subject not in validation_subjects]
            result = yield from fit_ridge_fold(self._fitter, slot, self._fit_key, params, subjects, validation_subjects)
            assert result.record.penalty is not None and result.validation_logits is not None
            self._accessed_subjects.update(*result.record.read.values())
            alphas.append(result.record.penalty)
            fold_logits.append(result.validation_logits)
        return statistics.median_high(alphas), torch.cat(fold_logits)

    def _select_members(self, slot: StreamSlot) -> FitCoroutine[list[_TeacherMember]]:
        space = self._fitter.space
        # Each family has a candidate. Variants of the others replace the families that do not suit the data.
        candidates = space.initial_trials[: len(self._fitter.recipe.teacher_families)]
        if self._fit_key.fold is not None:
            candidates = [apply_search_limits(self._fitter, params) for params in candidates]
        folds = self._split_subjects()
        if len(folds) == 1:  # one subject leaves none to validate on
            return [_TeacherMember(params, DEFAULT_ALPHA, 1 / len(candidates)) for params in candidates]
        alphas = {}
        logits = {}
        for index, params in enumerate(candidates):
            alphas[index], out_of_fold_logits = yield from self._cross_validate(slot, params, folds)
            logits[index] = out_of_fold_logits.numpy()
        tracker = AccessTracker(self._fitter.dataset)
        subset = tracker.create_subset([subject for fold in folds for subject in fold], "validate")
        labels = subset.get_labels().cpu().numpy()
        self._record_access(tracker)
        sample_weights = compute_stacking_sample_weights(self._run, labels, list(subset.window_counts.values()))
        weights = fit_stacking_weights(logits, labels, sample_weights, dict.fromkeys(logits, 0), _MAX_MEMBERS, math.inf)
        return [_TeacherMember(candidates[index], alphas[index], weight.weight) for index, weight in weights.items()]

    def _predict_transfer_windows(self, network: Network) -> FitCoroutine[list[Tensor]]:
        """No batch spans two subjects, so a test subject's windows cannot affect the rounding of another's logits."""
        tracker = AccessTracker(self._transfer_dataset, network.feature_extractor, closed_form=True)
        subject_logits = []
        for subject in self._labeled_subjects:
            subject_logits.append(predict_logits(network, tracker.create_subset([subject], "score")))
            yield YieldReason.TIME_SLICE_EXPIRED
        return subject_logits

    def compute_fit(self, slot: StreamSlot) -> FitCoroutine[SharedFit]:
        start_time = slot.clock()
        members = yield from self._select_members(slot)
        parameter_count = 0
        weighted_logits = []
        for member in members:
            network, equations, tracker = prepare_ridge_fit(self._fitter, member.params, self._train_subjects)
            equations.model.weights = equations.solve(member.alpha)
            self._record_access(tracker)
            parameter_count += network.count_parameters()
            subject_logits = yield from self._predict_transfer_windows(network)
            weighted_logits.append(member.weight * torch.cat(subject_logits))
        yield YieldReason.WAIT_FOR_DEVICE
        logits = sum(weighted_logits[1:], weighted_logits[0]).cpu().split([len(part) for part in subject_logits])
        keys = [str(self._run.subject_to_index[subject]) for subject in self._labeled_subjects]
        content = safetensors.torch.save({key: part.clone() for key, part in zip(keys, logits, strict=True)})
        accessed_subjects = sorted(self._accessed_subjects, key=self._run.subject_to_index.__getitem__)
        record = FitRecord(
            **self._fit_key.to_record_fields(),
            seed=self._fitter.derive_fit_seed(self._fit_key),
            family="+".join(self._fitter.space.get_family_name(member.params) for member in members),
            parameters=parameter_count,
            epochs=1,
            best_epoch=1,
            hopeless=False,
            trained_windows=self._run.data_info.count_training_windows(accessed_subjects),
            seconds=slot.clock() - start_time,
            finished=datetime.now(UTC),
            hardware=get_device_name(self._fitter.device),
            step="plain",
            started_from=None,
            weights=compute_sha256(content),
            read={"fit": accessed_subjects},
            losses=[],
            validation_curve=[],
            by_subject={},
            head_version=HEAD_VERSION,
        )
        return record, content


def load_teacher(
    fitter: ModelFitter, slot: StreamSlot, block: BlockDirectory, fold: int | None
) -> FitCoroutine[Teacher]:
    """Return the teacher of an inner fold, or of the block if `fold` is None. It is fitted on first use."""
    record, content = yield from load_or_compute_fit(
        slot,
        block.run,
        f"teacher-{block.id}-{fold}",
        (block.get_teacher_file(fold), block.get_teacher_outputs_file(fold)),
        lambda: _TeacherFit(fitter, block, fold).compute_fit(slot),
    )
    logits = safetensors.torch.load(content)
    return Teacher(record, {block.run.subjects[int(index)]: values for index, values in logits.items()})
