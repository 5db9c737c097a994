"""A trial's out-of-fold predictions for the validation subjects of each fold. The selection uses nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from blocknas.errors import BlocknasError
from blocknas.metrics import Array, Predictions, get_task_metrics
from blocknas.protocol import compute_selection_score
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.records import FitRecord
from blocknas.storage.run_directory import BlockDirectory


def serialize_predictions(logits: Array, labels: Array) -> bytes:
    if labels.dtype.kind != "f":
        labels = labels.astype(np.int16)
    return safetensors.numpy.save({"logits": np.ascontiguousarray(logits), "labels": labels})


def _load_fold_predictions(block: BlockDirectory, fit: FitRecord) -> dict[str, Array]:
    assert fit.trial is not None and fit.fold is not None
    path = block.get_predictions_file(fit.trial, fit.fold)
    if path.exists():
        content = path.read_bytes()
        if compute_sha256(content) == fit.predictions:
            return safetensors.numpy.load(content)
    raise BlocknasError(f"{path} is missing, or its SHA-256 differs from the one in the record of its fit.")


@dataclass(frozen=True)
class OutOfFoldPredictions:
    block: BlockDirectory
    logits: dict[int, Array]  # by trial number, each of shape (windows, classes)
    labels: Array
    window_counts: list[int]  # of each subject, in the order of the rows

    @classmethod
    def load_trials(
        cls, block: BlockDirectory, trial_numbers: Sequence[int], fits: Sequence[FitRecord]
    ) -> "OutOfFoldPredictions":
        """Load at least one trial. `fits` holds the records of all of their folds, and may hold others."""
        sorted_fits = sorted(fits, key=lambda fit: fit.fold or 0)
        logits = {}
        for trial_number in trial_numbers:
            folds = [_load_fold_predictions(block, fit) for fit in sorted_fits if fit.trial == trial_number]
            if len(folds) != len(block.split.folds):
                raise BlocknasError(f"Block {block.id}, trial {trial_number}: the record of a fold is missing.")
            logits[trial_number] = np.concatenate([fold["logits"] for fold in folds])
        data_info = block.run.data_info
        labels = np.concatenate([fold["labels"] for fold in folds])  # the same for every trial
        if not data_info.is_regression:
            labels = labels.astype(np.int64)
        window_counts = [data_info.subjects[subject].score_windows for fold in block.split.folds for subject in fold]
        return cls(block, logits, labels, window_counts)

    def score_ensemble(self, weights: dict[int, float]) -> float:
        """Return the selection score (Equation 1) of the ensemble that has these weights, by trial number."""
        config = self.block.run.config
        weighted_logits = [weight * self.logits[number].astype(float) for number, weight in weights.items()]
        outputs = np.sum(weighted_logits, 0)
        if not self.block.run.data_info.is_regression:
            outputs = np.exp(outputs - outputs.max(1, keepdims=True))
            outputs /= outputs.sum(1, keepdims=True)
        metric = get_task_metrics(config.task)[config.resolved_recipe.metric]
        scores = metric.compute_search_scores(Predictions(self.labels, outputs, self.window_counts))
        return compute_selection_score(scores, config.protocol.beta)
