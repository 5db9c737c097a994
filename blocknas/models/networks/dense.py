"""A small dense network on window statistics, optionally with learned convolutional filters as further inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from blocknas.config.hyperparameters import Hyperparameter, make_categorical
from blocknas.models.family import ModelFamily, ModelSpec, SuggestFunction
from blocknas.models.features.window_statistics import ChannelGroupStatistics
from blocknas.models.modules.feature_scaler import INPUT_SCALE, FeatureScaler
from blocknas.models.modules.layers import FastDropout
from blocknas.models.network import BatchInputs, Branch, ChannelScaler, DataShape, Network
from blocknas.training.subject_subset import SubjectSubset

_HEAD_DROPOUT_RATE = 0.3


@dataclass(frozen=True)
class DenseSpec:
    feature_count: int
    feature_weight_exponent: float
    use_window_mean: bool  # a window's mean often identifies only the subject
    filter_count: int
    use_shared_filters: bool  # whether the same filters are applied to each channel separately
    hidden_size: int
    dropout_rate: float


class LearnedFilters(nn.Module):
    """Two strided convolutions, followed by the logarithm of the mean over time."""

    MAX_CHANNELS = 8  # more input channels are first mixed down to this number
    FRAME_COUNT = 32  # the approximate length of the first convolution's output
    MAX_STRIDE = 16

    def __init__(self, spec: DenseSpec, channel_indices: Sequence[int], sample_count: int) -> None:
        super().__init__()
        self.scaler = ChannelScaler(channel_indices, center_windows=True)
        input_count = len(channel_indices)
        channel_count = min(input_count, self.MAX_CHANNELS)
        self.mix = (
            nn.Identity() if input_count == channel_count else nn.Conv1d(input_count, channel_count, 1, bias=False)
        )
        self.shared_channel_count = channel_count if spec.use_shared_filters else 1
        filter_count = spec.filter_count // 2 if spec.use_shared_filters else spec.filter_count
        stride = min(self.MAX_STRIDE, max(1, sample_count // self.FRAME_COUNT))
        kernel_size = 2 * stride + 3
        in_channels = channel_count // self.shared_channel_count
        self.first = nn.Conv1d(in_channels, filter_count, kernel_size, stride, padding=kernel_size // 2)
        self.second = nn.Conv1d(filter_count, filter_count, kernel_size=5, stride=2, padding=2)
        self.output_count = filter_count * self.shared_channel_count
        self.norm = nn.BatchNorm1d(self.output_count, affine=False)

    def forward(self, inputs: BatchInputs) -> Tensor:
        x_BCT = self.mix(self.scaler(inputs))
        if self.shared_channel_count > 1:
            x_BCT = x_BCT.flatten(0, 1)[:, None]
        x_BCT = self.first(x_BCT).relu()
        x_BCT = self.second(x_BCT).relu()
        pooled_BF = x_BCT.mean(2).reshape(-1, self.output_count)
        return INPUT_SCALE * torch.as_tensor(self.norm((pooled_BF + 0.01).log()))


class DenseBranch(Branch):
    """Reads the features of types `feature_types`, which start at `first_column` of the extractor's output."""

    def __init__(
        self,
        spec: DenseSpec,
        channel_indices: Sequence[int],
        shape: DataShape,
        feature_types: Sequence[int],
        first_column: int,
    ) -> None:
        super().__init__()
        self.statistics = FeatureScaler(
            feature_types,
            first_column,
            spec.feature_count,
            spec.feature_weight_exponent,
            spec.use_window_mean,
            shape.label_bin_count,
        )
        self.filters = LearnedFilters(spec, channel_indices, shape.samples) if spec.filter_count else None
        input_count = spec.feature_count
        if self.filters is not None:
            input_count += self.filters.output_count
        self.head = nn.Sequential(
            FastDropout(spec.dropout_rate),
            nn.Linear(input_count, spec.hidden_size),
            nn.ReLU(inplace=True),
            FastDropout(_HEAD_DROPOUT_RATE),
            nn.Linear(spec.hidden_size, shape.classes),
        )

    def fit_preprocessing(self, subset: SubjectSubset, from_checkpoint: bool) -> None:
        self.statistics.fit_preprocessing(subset, from_checkpoint)
        if self.filters is not None:
            self.filters.scaler.fit_preprocessing(subset)

    def forward(self, inputs: BatchInputs) -> Tensor:
        x_BF = self.statistics(inputs)
        if self.filters is not None:
            x_BF = torch.cat([x_BF, self.filters(inputs)], 1)
        return torch.as_tensor(self.head(self.apply_augmentation(x_BF)))


class DenseStatisticsFamily(ModelFamily):
    """In late fusion, all branches share the hyperparameters, and `statistics` and `hidden` are divided among them."""

    description = "a dense network on window statistics"
    supports_late_fusion = True
    smallest_params = {"statistics": 224, "hidden": 32}
    hyperparameters = {
        "statistics": make_categorical(224, 448, 896, default=896),
        "emphasis": make_categorical(1.0, 1.5, 2.5, default=1.5),
        "levels": make_categorical(False, True, default=False),
        "filters": make_categorical(0, 16, default=0),
        "shared_filters": make_categorical(False, True, default=False),
        "hidden": make_categorical(32, 64, default=64),
        "dropout": make_categorical(0.3, 0.45, default=0.45),
        "lr": Hyperparameter((0.01, 0.02), default=0.01, unbounded=True),
    }

    @cached_property
    def feature_extractor(self) -> ChannelGroupStatistics:
        return ChannelGroupStatistics(self.channel_groups.groups, self.shape.samples)

    def suggest_model_spec(self, suggest: SuggestFunction) -> ModelSpec:
        groups = self.channel_groups.groups
        types_by_group = self.feature_extractor.feature_types
        filter_count = suggest("filters")
        shared_spec = DenseSpec(
            filter_count=filter_count,
            feature_weight_exponent=suggest("emphasis"),
            use_window_mean=suggest("levels"),
            dropout_rate=suggest("dropout"),
            use_shared_filters=suggest("shared_filters") if filter_count else False,
            hidden_size=max(16, suggest("hidden") // len(groups)),
            feature_count=max(4, suggest("statistics") // len(groups)),
        )
        specs = tuple(
            replace(shared_spec, feature_count=min(shared_spec.feature_count, len(feature_types)))
            for feature_types in types_by_group
        )

        def build_network() -> Network:
            branches = []
            first_column = 0
            for spec, group, feature_types in zip(specs, groups, types_by_group, strict=True):
                branches.append(DenseBranch(spec, group, self.shape, feature_types, first_column))
                first_column += len(feature_types)
            return Network(branches, self.feature_extractor)

        return ModelSpec(build_network, specs, {"lr": suggest("lr")})
