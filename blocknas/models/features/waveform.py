"""The downsampled waveform, for responses that are time-locked to the start of the window."""

import torch
from torch import Tensor

from blocknas.models.features.base import (
    SIGNED,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    make_averaging_matrix,
    remove_mean,
)

_FEATURE_BUDGET = 1024  # summed over all channels
_MIN_POINTS_PER_CHANNEL = 16
_MAX_POINTS_PER_CHANNEL = 128


class WaveformFeatures(FeatureExtractor):
    time_averaging: Tensor

    def __init__(self, channel_count: int, sample_count: int, point_count: int | None = None) -> None:
        super().__init__()
        if point_count is None:
            point_count = min(_MAX_POINTS_PER_CHANNEL, max(_MIN_POINTS_PER_CHANNEL, _FEATURE_BUDGET // channel_count))
        edges = torch.linspace(0, sample_count, 1 + min(sample_count, point_count))
        self.register_constants(channel_count, sample_count, time_averaging=make_averaging_matrix(edges))

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        yield SIGNED, remove_mean(x_BCT) @ self.time_averaging


class WaveformFamily(KernelRidgeFamily):
    description = "ridge regression on the down-sampled waveform"
    extractor_class = WaveformFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=2)
