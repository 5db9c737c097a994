"""The minimum, trimmed mean, maximum and range of the statistics of half-overlapping segments of the window.

An artefact affects only the segments that contain it. In tensor names, S is the segments.
"""

import torch
from torch import Tensor

from blocknas.models.features.base import (
    AMPLITUDE,
    FeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.features.window_statistics import WindowStatisticsFeatures
from blocknas.models.modules.functional import (
    EPSILON,
)

_SEGMENT_DIVISOR = 4  # the window length divided by the segment length
_MIN_SEGMENT_LENGTH = 12


class SegmentStatisticsFeatures(FeatureExtractor):
    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        self.segment_length = sample_count // _SEGMENT_DIVISOR
        self.statistics = WindowStatisticsFeatures(channel_count, self.segment_length)
        self.register_constants(channel_count, sample_count)

    def compute_feature_groups(self, x_BCT: Tensor) -> FeatureGroups:
        segments_BSCT = x_BCT.unfold(2, self.segment_length, self.segment_length // 2).transpose(1, 2)
        segment_count = segments_BSCT.shape[1]
        for feature_type, features in self.statistics.compute_feature_groups(segments_BSCT.flatten(0, 1)):
            features_BSF = features.flatten(1).unflatten(0, (-1, segment_count))
            min_BF = features_BSF.amin(1)
            max_BF = features_BSF.amax(1)
            trimmed_mean_BF = (features_BSF.sum(1) - min_BF - max_BF) / (segment_count - 2)
            yield feature_type, torch.cat([min_BF, trimmed_mean_BF, max_BF], 1)
            if feature_type == AMPLITUDE:
                yield AMPLITUDE, max_BF / (min_BF + 1e-3 * max_BF + EPSILON)
            else:
                yield AMPLITUDE, max_BF - min_BF


class SegmentStatisticsFamily(KernelRidgeFamily):
    description = "ridge regression on statistics of the window's segments"
    extractor_class = SegmentStatisticsFeatures

    def get_incompatibility(self) -> str | None:
        return self.check_input_shape(min_samples=_SEGMENT_DIVISOR * _MIN_SEGMENT_LENGTH, max_channels=24)
