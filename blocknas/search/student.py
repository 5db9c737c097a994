"""The fits of a student: a network that is trained on the transfer set, towards its teacher and the labels.

In the search, each inner fold trains twice as long as the one before. A selected student is then pretrained once on
all subjects outside its block, and each test subject's short refit starts from that.
"""

from collections.abc import Sequence
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor

from blocknas.config.hyperparameters import Params
from blocknas.models.family import StudentSpec
from blocknas.search.fitter import Checkpoint, FitKey, FitResult, ModelFitter
from blocknas.search.shared_fits import SharedFit, delete_dependent_fits, load_or_compute_fit
from blocknas.search.teacher import Teacher, load_teacher
from blocknas.storage.records import EnsembleMember, FitRecord
from blocknas.storage.run_directory import BlockDirectory
from blocknas.storage.serialization import read_record
from blocknas.training.distillation import Student, compute_label_targets
from blocknas.training.loop import convert_logits_to_predictions, train_model
from blocknas.training.scheduler import FitCoroutine, StreamSlot
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer import upload
from blocknas.training.transfer_set import AUGMENTATIONS
from blocknas.training.window_dataset import AccessTracker

_STEPS_PER_EPOCH = 100
_LARGE_DATA_WINDOW_COUNT = 12_800  # each multiple of it adds `_STEPS_PER_EPOCH` steps
_MAX_EPOCH_MULTIPLE = 4
_MIN_WINDOWS_PER_STEP = 4
_REFIT_LEARNING_RATE_FACTOR = 0.1


def get_steps_per_epoch(window_count: int) -> int:
    """Return the length of an epoch for `window_count` real training windows. It varies only for extreme counts."""
    multiple = min(1 + window_count // _LARGE_DATA_WINDOW_COUNT, _MAX_EPOCH_MULTIPLE)
    return min(multiple * _STEPS_PER_EPOCH, 1 + window_count // _MIN_WINDOWS_PER_STEP)


def _compute_targets(
    fitter: ModelFitter,
    transfer_subset: SubjectSubset,
    class_weights: Tensor | None,
    teacher: Teacher | None,
    teacher_weight: float,
) -> Tensor:
    """Return a target for each row of the transfer set. The rows of subjects outside `transfer_subset` are zero."""
    all_labels = fitter.transfer_dataset.labels
    rows = transfer_subset.window_indices
    class_count = fitter.space.shape.classes
    if class_weights is not None:
        class_weights = class_weights.cpu()
    targets = compute_label_targets(all_labels[rows], class_count, class_weights, fitter.recipe.label_smoothing)
    if teacher:
        logits = torch.cat([teacher.logits[subject] for subject in transfer_subset.window_counts])
        targets = targets.lerp(convert_logits_to_predictions(logits).to(targets.dtype), teacher_weight)
    return upload(targets.new_zeros(len(all_labels), class_count).index_copy_(0, rows, targets), fitter.device)


def _select_positions(transfer_subset: SubjectSubset, student_spec: StudentSpec) -> Tensor:
    is_selected = torch.tensor([name in student_spec.augmentations for name in AUGMENTATIONS])
    return is_selected.repeat(len(transfer_subset) // len(AUGMENTATIONS)).nonzero()[:, 0]


def fit_student(
    fitter: ModelFitter,
    slot: StreamSlot,
    block: BlockDirectory,
    fit_key: FitKey,
    params: Params,
    epochs: int,
    train_subjects: Sequence[str],
    validation_subjects: Sequence[str] = (),
    checkpoint: Checkpoint | None = None,
) -> FitCoroutine[FitResult]:
    """Train with the teacher of `fit_key.fold`, from `checkpoint` or from random weights."""
    student_spec = fitter.space.get_model_spec(params).student
    assert student_spec
    teacher = None
    if student_spec.teacher_weight:
        teacher = yield from load_teacher(fitter, slot, block, fit_key.fold)
    transfer_tracker = AccessTracker(fitter.transfer_dataset.dataset)

    start_time = slot.clock()
    network = fitter.initialize_network(fit_key, params, checkpoint)
    tracker = fitter.create_access_tracker(network, params)
    real_subset = tracker.create_subset(train_subjects, "fit")
    transfer_subset = transfer_tracker.create_subset(train_subjects, "fit")
    with torch.no_grad():
        network.fit_preprocessing(real_subset, from_checkpoint=checkpoint is not None)
    class_weights = fitter.get_class_weights(real_subset)
    targets = _compute_targets(fitter, transfer_subset, class_weights, teacher, student_spec.teacher_weight)

    config = fitter.create_training_config(params, epochs)
    steps_per_epoch = get_steps_per_epoch(len(real_subset))
    config = replace(config, use_muon=True, anneal=True, early_stopping_epochs=None, steps_per_epoch=steps_per_epoch)
    config = replace(config, weight_decay=student_spec.weight_decay_factor * config.weight_decay)
    if fit_key.stage in ("refit", "deploy"):
        config = replace(config, lr=_REFIT_LEARNING_RATE_FACTOR * config.lr)
    training_result = yield from train_model(
        slot,
        Student(network, targets),
        transfer_subset,
        config,
        fitter.derive_fit_seed(fit_key),
        validation=fitter.create_validation_set(tracker, validation_subjects),
        architecture=fitter.space.get_architecture_key(params),
        train_positions=_select_positions(transfer_subset, student_spec),
    )

    accessed_subjects = tracker.get_accessed_subjects()
    fitted_subjects = {*accessed_subjects.get("fit", ()), *transfer_tracker.get_accessed_subjects()["fit"]}
    if teacher:
        fitted_subjects.update(teacher.record.read["fit"])
    accessed_subjects["fit"] = sorted(fitted_subjects, key=block.run.subject_to_index.__getitem__)
    record_fields = {
        "read": accessed_subjects,
        "trained_windows": epochs * steps_per_epoch * config.batch_size,
        "seconds": slot.clock() - start_time,
        "started_from": checkpoint.digest if checkpoint else None,
        "teacher": teacher.record.weights if teacher else None,
    }
    return (yield from fitter.finish_fit(slot, fit_key, params, network, training_result, record_fields))


def load_pretrained_student(
    fitter: ModelFitter, slot: StreamSlot, block: BlockDirectory, member: EnsembleMember, checkpoint: Checkpoint | None
) -> FitCoroutine[Checkpoint]:
    """Return the weights that the block's refits start from. They are trained from `checkpoint` on first use."""
    record_file = block.get_pretraining_file(member.trial)

    def compute_fit() -> FitCoroutine[SharedFit]:
        epochs = fitter.recipe.pretraining_factor * block.run.config.search_epochs
        fit_key = FitKey("pretrain", block.id, member.trial)
        result = yield from fit_student(
            fitter, slot, block, fit_key, member.params, epochs, block.search_subjects, checkpoint=checkpoint
        )
        assert result.serialized_weights is not None
        lost_fit = read_record(record_file, FitRecord)
        if lost_fit and lost_fit.weights != result.record.weights:  # rounding differs between devices
            delete_dependent_fits(block, lost_fit.weights)
        return result.record, result.serialized_weights

    files = (record_file, block.get_pretraining_weights_file(member.trial))
    record, weights = yield from load_or_compute_fit(
        slot, block.run, f"pretrain-{block.id}-{member.trial}", files, compute_fit
    )
    return Checkpoint(safetensors.torch.load(weights), record.weights)
