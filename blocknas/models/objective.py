"""The parts of a network that differ between classification and regression."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocknas.training.subject_subset import Batch, SubjectSubset

Criterion = Callable[[Tensor], Tensor]
REGRESSION_BIN_COUNT = 4


class ClassificationObjective(nn.Module):
    """The outputs are class logits."""

    def fit_preprocessing(self, subset: SubjectSubset) -> SubjectSubset:
        """Return the subset on which the branches fit their scalers. Its labels are class or bin indices."""
        return subset

    def encode_targets(self, labels: Tensor, output_count: int) -> Tensor:
        """Return the least-squares targets for `labels`, of shape (batch, output_count)."""
        return F.one_hot(labels, output_count)

    def get_criterion(self, labels: Tensor, classification_criterion: Criterion) -> Criterion:
        return classification_criterion

    def fuse_branch_outputs(self, outputs_NBK: Tensor, mixing_N: Tensor) -> Tensor:
        """Average the predictions of N branches with the weights `softmax(mixing_N)`."""
        return (outputs_NBK.log_softmax(2) + mixing_N.log_softmax(0)[:, None, None]).logsumexp(0)

    def forward(self, outputs_BK: Tensor) -> Tensor:
        return outputs_BK


class RegressionObjective(ClassificationObjective):
    """The output is the z-scored label. Scalers that need classes get the quartile bins of the training labels."""

    mean: Tensor
    spread: Tensor  # the standard deviation

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("spread", torch.ones(()))

    def fit_preprocessing(self, subset: SubjectSubset) -> SubjectSubset:
        sorted_labels = subset.get_labels().sort().values
        self.mean.copy_(sorted_labels.mean())
        self.spread.copy_(sorted_labels.std(correction=0).clamp_min(1e-30))
        bin_numbers = torch.arange(1, REGRESSION_BIN_COUNT, device=subset.device)
        bin_edges = sorted_labels[bin_numbers * len(sorted_labels) // REGRESSION_BIN_COUNT]
        # Keep the edges below the maximum, so that at least two bins are occupied even if most labels equal it.
        second_largest = sorted_labels[torch.searchsorted(sorted_labels, sorted_labels[-1]) - 1]
        bin_edges = bin_edges.minimum(second_largest)

        def read_binned_batch(positions: Tensor, variant_indices: Tensor) -> Batch:
            batch = subset.read_batch(positions, variant_indices)
            return replace(batch, load_labels=lambda: torch.bucketize(batch.labels, bin_edges))

        return replace(subset, read_batch=read_binned_batch)

    def encode_targets(self, labels: Tensor, output_count: int) -> Tensor:
        return ((labels - self.mean) / self.spread).float()[:, None]

    def get_criterion(self, labels: Tensor, classification_criterion: Criterion) -> Criterion:
        return lambda outputs_BK: F.mse_loss(outputs_BK, self.encode_targets(labels, 1))

    def fuse_branch_outputs(self, outputs_NBK: Tensor, mixing_N: Tensor) -> Tensor:
        return (outputs_NBK * mixing_N.softmax(0)[:, None, None]).sum(0)

    def forward(self, outputs_BK: Tensor) -> Tensor:
        return outputs_BK * self.spread + self.mean
