"""Summary statistics of each window and of its octave bands."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from blocknas.models.features.base import (
    AMPLITUDE,
    SIGNED,
    WINDOW_MEAN,
    BlockFeatureExtractor,
    FeatureGroups,
)
from blocknas.models.features.octave_bands import BAND_STATISTIC_GROUPS, OctaveBandStatistics
from blocknas.models.features.ridge_family import KernelRidgeFamily
from blocknas.models.modules.functional import (
    EPSILON,
    compute_pair_correlations,
    compute_rms,
    compute_time_mean,
    make_averaging_matrix,
    multiply_by_narrow_matrix,
)
from blocknas.models.modules.stft import FrameTransform

_MAX_PAIR_DISTANCE = 16  # channels are correlated only if their indices differ by at most this
_MAX_FRAME_LENGTH = 256  # of Welch's method


def _split_groups(features_BCF: Tensor, groups: Sequence[tuple[int, int]]) -> FeatureGroups:
    """`groups` holds the feature type and the number of columns of each group."""
    feature_types, sizes = zip(*groups, strict=True)
    return zip(feature_types, features_BCF.split(sizes, 2), strict=True)


class WindowStatisticsFeatures(BlockFeatureExtractor):
    """The moments, time course, spectrum and octave band statistics of each channel, and correlations of channels."""

    quarter_averaging: Tensor
    time_averaging: Tensor
    band_averaging: Tensor
    pair_indices: Tensor

    def __init__(self, channel_count: int, sample_count: int) -> None:
        super().__init__()
        point_count = max(1, min(16, sample_count // 8))
        frame_length = min(sample_count, _MAX_FRAME_LENGTH)
        hop_length = max(1, frame_length // 2)
        frame_count = 1 + (sample_count - frame_length) // hop_length
        window_T = torch.hann_window(frame_length) / math.sqrt(frame_length * frame_count)
        self.welch_transform = FrameTransform(window_T, hop_length, frame_length, remove_mean=False)
        self.octave_bands = OctaveBandStatistics(sample_count) if sample_count >= 3 else None
        bin_count = self.welch_transform.bin_count
        band_count = min(24, 1 + bin_count // 4)
        rows, columns = torch.triu_indices(channel_count, channel_count, 1)
        self.register_constants(
            channel_count,
            sample_count,
            quarter_averaging=make_averaging_matrix(torch.linspace(0, sample_count, 5)),
            time_averaging=make_averaging_matrix(torch.linspace(0, sample_count, 1 + point_count)),
            band_averaging=make_averaging_matrix(torch.logspace(0, math.log10(bin_count + 1), 1 + band_count) - 1),
            pair_indices=(rows * channel_count + columns)[columns - rows <= _MAX_PAIR_DISTANCE],
        )

    def compute_blocks(self, x_BCT: Tensor) -> list[Tensor]:
        """Return the statistics of each channel, those of its octave bands if any, and then any correlations."""
        # As in `remove_mean`, the first sample is subtracted first to avoid rounding errors.
        first_BC1 = x_BCT[..., :1]
        shifted_BCT = x_BCT - first_BC1
        shifted_mean_BC1 = compute_time_mean(shifted_BCT)
        centered_BCT = shifted_BCT - shifted_mean_BC1
        std_BC1 = compute_rms(centered_BCT)
        zscores_BCT = centered_BCT / (std_BC1 + EPSILON)
        squares_BCT = zscores_BCT.square()
        band_power_BCF = multiply_by_narrow_matrix(self.welch_transform.compute_power(zscores_BCT), self.band_averaging)
        channel_statistics = [
            first_BC1 + shifted_mean_BC1,
            std_BC1,
            std_BC1 / (std_BC1.mean(1, keepdim=True) + EPSILON),
            compute_time_mean(squares_BCT.square()),  # kurtosis
            multiply_by_narrow_matrix(squares_BCT, self.quarter_averaging),
            compute_time_mean(squares_BCT * zscores_BCT),  # skewness
            zscores_BCT.amax(2, keepdim=True),
            zscores_BCT.amin(2, keepdim=True),
            multiply_by_narrow_matrix(zscores_BCT, self.quarter_averaging),
            multiply_by_narrow_matrix(centered_BCT, self.time_averaging),
            (band_power_BCF + 1e-5).sqrt() * std_BC1,  # the floor masks rounding errors
        ]
        blocks = [torch.cat(channel_statistics, 2)]
        correlated_signals = [zscores_BCT]
        if self.octave_bands is not None:
            band_statistics_BCF, first_band_BCT = self.octave_bands(shifted_BCT)
            blocks.append(band_statistics_BCF)
            correlated_signals.append(first_band_BCT)
        if len(self.pair_indices):
            blocks += [compute_pair_correlations(signal_BCT, self.pair_indices) for signal_BCT in correlated_signals]
        return blocks

    def split_blocks(self, blocks: Sequence[Tensor]) -> FeatureGroups:
        quarter_count = self.quarter_averaging.shape[1]
        channel_groups = [
            (WINDOW_MEAN, 1),
            *[(AMPLITUDE, 1)] * 3,
            (AMPLITUDE, quarter_count),
            (SIGNED, 3),
            (SIGNED, quarter_count),
            (SIGNED, self.time_averaging.shape[1]),
            (AMPLITUDE, self.band_averaging.shape[1]),
        ]
        yield from _split_groups(blocks[0], channel_groups)
        correlations = blocks[1 if self.octave_bands is None else 2 :]
        if correlations:
            yield SIGNED, correlations[0]
        if self.octave_bands is None:
            return
        band_count = len(self.octave_bands.band_lengths)
        for band_index in range(band_count):
            yield from _split_groups(blocks[1][..., band_index::band_count], BAND_STATISTIC_GROUPS)
            if band_index == 0 and correlations:
                yield SIGNED, correlations[1]


class ChannelGroupStatistics(nn.Module):
    """The concatenated window statistics of each group of channels."""

    channel_indices: Tensor

    def __init__(self, groups: Sequence[Sequence[int]], sample_count: int) -> None:
        super().__init__()
        extractors = [WindowStatisticsFeatures(len(group), sample_count) for group in groups]
        self.group_sizes = [len(group) for group in groups]
        channel_indices = torch.tensor([index for group in groups for index in group])
        self.register_buffer("channel_indices", channel_indices, persistent=False)
        self.extractors = nn.ModuleList(extractors)
        self.feature_types = [extractor.feature_types for extractor in extractors]  # one list per group

    def get_amplitude_mask(self) -> Tensor:
        return torch.cat([torch.tensor(group_types) for group_types in self.feature_types]) == AMPLITUDE

    def forward(self, x_BCT: Tensor) -> Tensor:
        groups = x_BCT.index_select(1, self.channel_indices).split(self.group_sizes, 1)
        return torch.cat([extractor(group) for extractor, group in zip(self.extractors, groups, strict=True)], 1)


class KernelStatisticsFamily(KernelRidgeFamily):
    description = "ridge regression on window statistics"
    extractor_class = WindowStatisticsFeatures
