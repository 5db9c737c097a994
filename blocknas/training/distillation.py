"""Training on soft targets (Hinton et al., 2015): a teacher's predictions, blended with the labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.training.step import TrainableModel
from blocknas.training.subject_subset import Batch, SubjectSubset


def compute_label_targets(
    labels: Tensor, class_count: int, class_weights: Tensor | None, label_smoothing: float
) -> Tensor:
    """Return one row per label: the label itself in a regression, and otherwise a weighted, smoothed one-hot vector."""
    if labels.is_floating_point():
        return labels[:, None]
    targets_BK = (1 - label_smoothing) * F.one_hot(labels, class_count) + label_smoothing / class_count
    if class_weights is None:
        return targets_BK
    sample_weights = class_weights[labels]
    return targets_BK * (sample_weights / sample_weights.mean())[:, None]


class Student(nn.Module):
    """Trains `network` on a transfer set whose labels are row numbers, with the row of `targets` as each target.

    The targets are a buffer, so that a CUDA graph that is reused for another fit gets that fit's targets.
    """

    targets: Tensor

    def __init__(self, network: nn.Module, targets: Tensor) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("targets", targets, persistent=False)

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        """Do nothing, since the network's scalers are fitted on the real windows and labels beforehand."""

    def compute_logits(self, inputs: Batch) -> Tensor:
        return cast(TrainableModel, self.network).compute_logits(inputs)

    def compute_loss(self, inputs: Batch, criterion: Callable[[Tensor], Tensor]) -> Tensor:
        """`criterion` is not used. A regression network reads its targets as the batch's labels."""
        targets_BK = self.targets.index_select(0, inputs.labels)

        def compute_cross_entropy(logits_BK: Tensor) -> Tensor:
            return torch.neg(targets_BK * logits_BK.log_softmax(1)).sum() / len(targets_BK)

        batch = replace(inputs, load_windows=lambda: inputs.windows, load_labels=lambda: targets_BK[:, 0])
        return cast(TrainableModel, self.network).compute_loss(batch, compute_cross_entropy)
