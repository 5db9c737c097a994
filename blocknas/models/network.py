"""The base classes of all networks. A network takes raw windows, and its input scaling is part of its state.

A tensor's name ends in its axes: B is the batch, C the channels, T time, F the features and K the classes. Further
letters are defined where they are used. The names of submodules and of persistent buffers are keys of the stored
safetensors files, so they must not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from blocknas.models.modules.functional import remove_mean
from blocknas.models.objective import REGRESSION_BIN_COUNT, ClassificationObjective, Criterion
from blocknas.training.loop import convert_logits_to_predictions
from blocknas.training.subject_subset import Batch, SubjectSubset
from blocknas.training.window_dataset import FeatureExtractorProtocol


@dataclass(frozen=True)
class DataShape:
    """The public dimensions of the dataset, from which a network is built."""

    channels: int
    samples: int  # per window
    classes: int  # the number of outputs, which is 1 in a regression

    @property
    def label_bin_count(self) -> int:
        """The number of classes, or in a regression the number of quantile bins of the labels."""
        return self.classes if self.classes > 1 else REGRESSION_BIN_COUNT


class BatchInputs(Protocol):
    """The inputs of a network. Each property is loaded on first access."""

    @property
    def windows(self) -> Tensor: ...
    @property
    def features(self) -> Tensor: ...


@dataclass
class InferenceBatch:
    """`BatchInputs` for windows that are not in the dataset, and so have no cached features."""

    windows: Tensor
    feature_extractor: Callable[[Tensor], Tensor] | None

    @cached_property
    def features(self) -> Tensor:
        assert self.feature_extractor is not None
        return self.feature_extractor(self.windows)


class Branch(nn.Module):
    """Maps a group of channels to logits."""

    augmentation_strength = 0.0
    use_sensor_augmentation = False  # whether it is also fitted on the features of an augmented copy of each window

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def resize_for_training_set(self, window_count: int, subject_count: int) -> None:
        """Resize any buffers whose shape depends on the training set, so that `count_parameters` matches a fit."""

    def apply_augmentation(self, scaled: Tensor) -> Tensor:
        """In training mode, apply a log-normal gain to each window and add Gaussian noise to each value."""
        if not (self.training and self.augmentation_strength):
            return scaled
        gain_shape = (len(scaled),) + (1,) * (scaled.ndim - 1)
        log_gain = 0.25 * self.augmentation_strength * torch.randn(gain_shape, device=scaled.device)
        noise = 0.1 * self.augmentation_strength * torch.randn_like(scaled)
        return scaled * log_gain.exp() + noise

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        """Fit the input scaling on `subset`. `from_checkpoint` is True if trained weights have been loaded."""
        raise NotImplementedError


class ChannelScaler(nn.Module):
    """Selects channels and z-scores them. With `center_windows`, it first subtracts the mean of each window."""

    channel_indices: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, channel_indices: Sequence[int], center_windows: bool = False) -> None:
        super().__init__()
        self.center_windows = center_windows
        self.register_buffer("channel_indices", torch.tensor(list(channel_indices)), persistent=False)
        self.register_buffer("mean", torch.zeros(len(channel_indices), 1))
        self.register_buffer("scale", torch.ones(len(channel_indices), 1))

    def _select_channels(self, inputs: BatchInputs) -> Tensor:
        x_BCT = inputs.windows.index_select(1, self.channel_indices)
        return remove_mean(x_BCT) if self.center_windows else x_BCT

    def fit_preprocessing(self, subset: SubjectSubset) -> None:
        sums_C1 = torch.zeros_like(self.mean).double()
        square_sums_C1 = torch.zeros_like(self.mean).double()
        value_count = 0
        for batch in subset.iter_batches():
            x_BCT = self._select_channels(batch).double()
            sums_C1 += x_BCT.sum((0, 2))[:, None]
            square_sums_C1 += x_BCT.square_().sum((0, 2))[:, None]
            value_count += x_BCT.shape[0] * x_BCT.shape[2]
        mean_C1 = sums_C1 / value_count
        std_C1 = (square_sums_C1 / value_count - mean_C1.square()).clamp_min(0).sqrt()
        self.mean.copy_(mean_C1)
        # A channel that is constant in training gets a scale of 0, so it is ignored even if it varies in a new subject.
        self.scale.copy_(torch.where(std_C1 > 1e-6 * mean_C1.abs() + 1e-30, 1 / std_C1, 0))

    def forward(self, inputs: BatchInputs) -> Tensor:
        return (self._select_channels(inputs) - self.mean) * self.scale


class StandardizedBranch(Branch):
    """Applies the module `body` to z-scored windows."""

    def __init__(self, channel_indices: Sequence[int], body: nn.Module, center_windows: bool = False) -> None:
        super().__init__()
        self.scaler = ChannelScaler(channel_indices, center_windows)
        self.body = body

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        self.scaler.fit_preprocessing(subset)

    def forward(self, inputs: BatchInputs) -> Tensor:
        return torch.as_tensor(self.body(self.apply_augmentation(self.scaler(inputs))))


class Network(nn.Module):
    """One branch (early fusion), or several whose probabilities are mixed with learned weights (late fusion).

    `feature_extractor` has no fitted state and processes each window independently, so its output can be cached.
    """

    FUSED_LOSS_WEIGHT = 0.4  # the remaining weight goes to the mean loss of the branches

    def __init__(self, branches: Sequence[Branch], feature_extractor: FeatureExtractorProtocol | None = None) -> None:
        super().__init__()
        self.feature_extractor = feature_extractor
        self.objective = ClassificationObjective()
        self.branches = nn.ModuleList(branches)
        self.mixing = nn.Parameter(torch.zeros(len(branches))) if len(branches) > 1 else None

    def count_parameters(self) -> int:
        mixing_count = 0 if self.mixing is None else len(self.mixing)
        return mixing_count + sum(branch.count_parameters() for branch in self.get_branches())

    def get_branches(self) -> list[Branch]:
        return cast(list[Branch], list(self.branches))

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        subset = self.objective.fit_preprocessing(subset)
        for branch in self.get_branches():
            branch.fit_preprocessing(subset, from_checkpoint)

    def _compute_outputs(self, inputs: BatchInputs) -> tuple[Tensor, list[Tensor]]:
        """Return the fused output, and the output of each branch if there are several."""
        branch_outputs = [branch(inputs).float() for branch in self.branches]
        if self.mixing is None:
            return branch_outputs[0], []
        return self.objective.fuse_branch_outputs(torch.stack(branch_outputs), self.mixing), branch_outputs

    def compute_logits(self, inputs: BatchInputs) -> Tensor:
        """Return the logits, or in a regression the predictions in the units of the labels."""
        fused_BK, _ = self._compute_outputs(inputs)
        return torch.as_tensor(self.objective(fused_BK))

    def compute_loss(self, inputs: Batch, criterion: Criterion) -> Tensor:
        criterion = self.objective.get_criterion(inputs.labels, criterion)
        fused_BK, branch_outputs = self._compute_outputs(inputs)
        if not branch_outputs:
            return criterion(fused_BK)
        branch_loss = torch.stack([criterion(output_BK) for output_BK in branch_outputs]).mean()
        return self.FUSED_LOSS_WEIGHT * criterion(fused_BK) + (1 - self.FUSED_LOSS_WEIGHT) * branch_loss

    def forward(self, windows_BCT: Tensor) -> Tensor:
        """Map raw windows to class probabilities, or in a regression to predicted values."""
        return convert_logits_to_predictions(self.compute_logits(InferenceBatch(windows_BCT, self.feature_extractor)))
