"""One fit, from hyperparameters and subjects to its record. Every task trains through `ModelFitter`."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from blocknas.config.hyperparameters import Params
from blocknas.metrics import Predictions, compute_class_weights, get_task_metrics
from blocknas.models.network import Network
from blocknas.protocol import BlockId, derive_seed
from blocknas.search.custom_space import create_search_space
from blocknas.search.run_dataset import create_run_dataset
from blocknas.search.spaces import SearchSpace, create_teacher_space
from blocknas.search.transfer_dataset import TransferDataset, create_transfer_dataset
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.cache_directory import get_cache_directory
from blocknas.storage.records import FitRecord
from blocknas.storage.run_directory import RunDirectory
from blocknas.training.device import get_device_name
from blocknas.training.loop import (
    TrainingConfig,
    TrainingResult,
    ValidationSet,
    convert_logits_to_predictions,
    move_logits_to_cpu,
    predict_logits,
    train_model,
)
from blocknas.training.scheduler import FitCoroutine, StreamSlot, YieldReason
from blocknas.training.subject_subset import SubjectSubset
from blocknas.training.transfer import AllocateOnDevice, download, upload
from blocknas.training.window_dataset import AccessTracker, WindowDataset


@dataclass(frozen=True)
class FitKey:
    """Identifies a fit within a run. Together with the job's seed, it determines the fit's seed."""

    stage: Literal["search", "refit", "deploy", "baseline", "teacher", "pretrain"]
    block: BlockId
    trial: int | None  # None for a model that was not searched
    fold: int | None = None  # only in the stages "search" and "teacher"
    test_subject: str | None = None  # only in the stages "refit" and "baseline"

    def to_record_fields(self) -> dict[str, Any]:
        """Return these fields of a `FitRecord`. They are hashed into the seed, so another key changes every result."""
        fields = {"stage": self.stage, "block": self.block, "trial": self.trial}
        if self.stage in ("search", "teacher"):
            return {**fields, "fold": self.fold}
        return {**fields, "target": self.test_subject}


@dataclass(frozen=True)
class Checkpoint:
    state: dict[str, Tensor]
    digest: str  # SHA-256 of its file


@dataclass(frozen=True)
class FitResult:
    record: FitRecord
    network: Network
    serialized_weights: bytes | None = None  # None for a closed-form refit, which needs only their digest
    validation_logits: Tensor | None = None


def serialize_weights(network: torch.nn.Module) -> bytes:
    return safetensors.torch.save(download(network.state_dict()))


class ModelFitter:
    def __init__(self, run: RunDirectory, device: torch.device) -> None:
        self.run = run
        self.device = device
        self.space = create_search_space(run.config, run.data_info)
        self.recipe = run.config.resolved_recipe
        self.cache_directory: Path | None = get_cache_directory(run.path)  # None keeps all features in memory
        self.baseline_enabled = True  # False in a permutation test, which needs no baseline
        self.study_persistence_enabled = True  # False in a permutation test, which deletes each run's directory
        self._metric = get_task_metrics(run.config.task)[self.recipe.metric]
        self._device_name = get_device_name(device)

    @cached_property
    def dataset(self) -> WindowDataset:
        return create_run_dataset(self.run, self.device, self.cache_directory)

    @cached_property
    def transfer_dataset(self) -> TransferDataset:
        return create_transfer_dataset(self.dataset, self.run.config)

    @cached_property
    def teacher_space(self) -> SearchSpace:
        return create_teacher_space(self.run.config, self.run.data_info)

    def copy_with_space(self, space: SearchSpace) -> "ModelFitter":
        """Return a fitter for `space` that shares this fitter's dataset."""
        fitter = copy.copy(self)
        fitter.dataset = self.dataset
        fitter.space = space
        return fitter

    def create_access_tracker(self, network: Network, params: Params) -> AccessTracker:
        use_augmentation = any(branch.use_sensor_augmentation for branch in network.get_branches())
        is_closed_form = self.space.is_closed_form(params)
        return AccessTracker(self.dataset, network.feature_extractor, is_closed_form, use_augmentation)

    def derive_fit_seed(self, fit_key: FitKey) -> int:
        return derive_seed(self.run.config.seed, sorted(fit_key.to_record_fields().items()))

    def get_class_weights(self, train_subset: SubjectSubset) -> Tensor | None:
        """Return one weight per class, or None if all classes have the same weight."""
        if self.recipe.max_imbalance:
            exponent: float | None = 1
            max_imbalance = self.recipe.max_imbalance
        else:
            exponent = self._metric.class_weight_exponent
            max_imbalance = 1
        if not exponent:
            return None
        labels = train_subset.get_labels().cpu().numpy()
        weights = compute_class_weights(labels, self.space.shape.classes, exponent, max_imbalance)
        if weights.max() == 1:
            return None
        return upload(torch.from_numpy(weights), self.device)

    def build_network(self, params: Params) -> Network:
        """Return a new network on the device.

        A custom network is initialised on the host, because the user's code may assume host tensors.
        """
        with AllocateOnDevice(self.device) if self.space.is_builtin else nullcontext():
            network = self.space.build_network(params)
        return network.to(self.device, non_blocking=True)

    def predict_test_subject(self, network: Network, params: Params, test_subject: str) -> tuple[SubjectSubset, Tensor]:
        """Return the windows of `test_subject` and their logits. Call this only when all weights are final."""
        test_subset = self.create_access_tracker(network, params).create_subset([test_subject], "score")
        return test_subset, move_logits_to_cpu(predict_logits(network, test_subset))

    def make_scorer(self, subset: SubjectSubset) -> Callable[[Tensor], dict[str, float]]:
        """Return a function that maps the logits of the windows in `subset` to each subject's search score."""
        labels = subset.get_labels().cpu().numpy()
        window_counts = list(subset.window_counts.values())

        def score_subjects(logits: Tensor) -> dict[str, float]:
            predictions = Predictions(labels, convert_logits_to_predictions(logits).numpy(), window_counts)
            return dict(zip(subset.window_counts, self._metric.compute_search_scores(predictions), strict=True))

        return score_subjects

    def initialize_network(self, fit_key: FitKey, params: Params, checkpoint: Checkpoint | None) -> Network:
        """Return a network with the weights of `checkpoint`, or with random weights from the fit's seed."""
        torch.manual_seed(derive_seed(self.derive_fit_seed(fit_key), "weights"))
        network = self.build_network(params)
        if checkpoint:
            network.load_state_dict({name: upload(tensor, self.device) for name, tensor in checkpoint.state.items()})
        return network

    def create_training_config(self, params: Params, epochs: int) -> TrainingConfig:
        overrides = dict(self.space.get_model_spec(params).training_overrides)
        learning_rate = overrides.pop("lr")
        recipe = replace(self.recipe, **overrides)
        return TrainingConfig(
            epochs=epochs,
            lr=learning_rate,
            batch_size=recipe.batch_size,
            anneal=recipe.anneal,
            weight_decay=recipe.weight_decay,
            label_smoothing=recipe.label_smoothing,
            early_stopping_epochs=recipe.patience,
        )

    def create_validation_set(self, tracker: AccessTracker, subjects: Sequence[str]) -> ValidationSet | None:
        if not subjects:
            return None
        subset = tracker.create_subset(subjects, "validate")
        return ValidationSet(subset, self.make_scorer(subset))

    def fit(
        self,
        slot: StreamSlot,
        fit_key: FitKey,
        params: Params,
        epochs: int,
        train_subjects: Sequence[str],
        validation_subjects: Sequence[str] = (),
        checkpoint: Checkpoint | None = None,
        pruning_threshold: float | None = None,
    ) -> FitCoroutine[FitResult]:
        """Train a network by gradient descent, from `checkpoint` or from random weights.

        The fit stops at its halfway epoch if its validation score is still below `pruning_threshold`.
        """
        start_time = slot.clock()
        network = self.initialize_network(fit_key, params, checkpoint)
        training_config = replace(self.create_training_config(params, epochs), pruning_threshold=pruning_threshold)
        overrides = self.space.get_model_spec(params).training_overrides
        if checkpoint and "weight_decay" not in overrides:
            training_config = replace(training_config, weight_decay=self.recipe.refit_weight_decay)
        augmentation_strength = overrides.get("augment", self.recipe.augment)
        for branch in network.get_branches():
            branch.augmentation_strength = augmentation_strength

        tracker = self.create_access_tracker(network, params)
        train_subset = tracker.create_subset(train_subjects, "fit")
        validation_set = self.create_validation_set(tracker, validation_subjects)
        # A custom network may keep state outside its parameters and buffers, which a reused CUDA graph would retain.
        graph_key = (self.space.get_architecture_key(params), augmentation_strength) if self.space.is_builtin else None
        training_result = yield from train_model(
            slot,
            network,
            train_subset,
            training_config,
            self.derive_fit_seed(fit_key),
            self.get_class_weights(train_subset),
            validation_set,
            from_checkpoint=checkpoint is not None,
            architecture=graph_key,
        )
        record_fields = {
            "read": tracker.get_accessed_subjects(),
            "trained_windows": len(train_subset) * len(training_result.losses),
            "seconds": slot.clock() - start_time,
            "started_from": checkpoint.digest if checkpoint else None,
        }
        return (yield from self.finish_fit(slot, fit_key, params, network, training_result, record_fields))

    def finish_fit(
        self,
        slot: StreamSlot,
        fit_key: FitKey,
        params: Params,
        network: Network,
        training_result: TrainingResult,
        record_fields: dict[str, Any],
    ) -> FitCoroutine[FitResult]:
        """Copy the weights to the host, then serialise and hash them in a background thread."""
        yield YieldReason.WAIT_FOR_DEVICE
        host_state = download(network.state_dict())

        def create_result() -> FitResult:
            weights = safetensors.torch.save(host_state)
            digest = compute_sha256(weights)
            record = self.create_fit_record(fit_key, params, network, training_result, digest, record_fields)
            return FitResult(record, network, weights, training_result.logits)

        return (yield from slot.run_in_background(create_result))

    def create_fit_record(
        self,
        fit_key: FitKey,
        params: Params,
        network: Network,
        training_result: TrainingResult,
        weights_digest: str,
        record_fields: dict[str, Any],
    ) -> FitRecord:
        """Build the record without using the device. `record_fields` holds the fields that depend on the solver."""
        return FitRecord(
            **fit_key.to_record_fields(),
            **record_fields,
            family=self.space.get_family_name(params),
            seed=self.derive_fit_seed(fit_key),
            parameters=network.count_parameters(),
            epochs=max(1, len(training_result.losses)),
            best_epoch=training_result.best_epoch,
            hopeless=training_result.pruned_early,
            finished=datetime.now(UTC),
            hardware=self._device_name,
            step="graph" if training_result.used_cuda_graph else "plain",
            weights=weights_digest,
            losses=training_result.losses,
            validation_curve=training_result.validation_curve,
            by_subject=training_result.subject_scores,
        )
